//! The plain data that passes between the rooms, and the JSON contract.

mod claim;
mod container;
mod event;
mod evidence;
mod forward;
mod health;
mod leak;
mod net;
mod network;
mod plan;
mod process;
mod query;
mod report;
mod run;
mod snapshot;
pub mod text;
mod time;

pub use claim::*;
pub use container::*;
pub use event::*;
pub use evidence::*;
pub use forward::*;
pub use health::*;
pub use leak::*;
pub use net::*;
pub use network::*;
pub use plan::*;
pub use process::*;
pub use query::*;
pub use report::*;
pub use run::*;
pub use snapshot::*;
pub use time::*;
