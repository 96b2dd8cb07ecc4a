//! Stories and seeded simulations. Time is a number here, so nothing sleeps.

mod deaths;
mod forwards;
mod golden;
mod grace;
mod living;
mod node;
mod plans;
mod simulation;
mod sockets;
mod world;
