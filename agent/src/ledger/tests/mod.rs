//! Stories and seeded simulations. Time is a number here, so nothing sleeps.

mod deaths;
mod forwards;
mod golden;
mod grace;
mod living;
pub mod node;
pub mod nodes;
mod plans;
mod simulation;
mod sockets;
mod world;
