//! The plain data that sources hand to the ledger, and the ledger to the outputs.

mod forward;
mod net;

pub use forward::*;
pub use net::*;
