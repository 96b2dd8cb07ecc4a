//! The plain data that sources hand to the ledger, and the ledger to the outputs.

mod container;
mod event;
mod forward;
mod net;
mod network;
mod process;
mod query;
mod report;
mod snapshot;
mod time;

pub use container::*;
pub use event::*;
pub use forward::*;
pub use net::*;
pub use network::*;
pub use process::*;
pub use query::*;
pub use report::*;
pub use snapshot::*;
pub use time::*;
