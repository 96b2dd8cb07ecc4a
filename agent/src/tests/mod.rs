//! The rooms together, on made-up nodes. Time is a number here, so nothing sleeps.

mod alerts;
mod automatic;
mod bounds;
mod broken;
mod deaths;
mod forwards;
pub mod fuzz;
mod golden;
mod grace;
mod living;
mod many;
pub mod node;
pub mod nodes;
mod plans;
mod ranges;
mod reservations;
mod rooms;
mod simulation;
mod sockets;
mod starts;
mod upkeep;
mod witnesses;
mod world;
