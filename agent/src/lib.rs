//! The inside of the `portleak` binary. Its command line is the public contract; this API is not.
//!
//! Data flows one way: [`sources`] observe, the [`ledger`] judges, [`report`] words it, and [`notify`], [`store`]
//! and [`serve`] deliver it. `CONTRIBUTING.md` has the map.

pub mod cli;
pub mod daemon;
pub mod ledger;
pub mod logging;
pub mod model;
pub mod notify;
pub mod path;
pub mod profiles;
pub mod reclaim;
pub mod report;
pub mod serve;
pub mod settings;
pub mod sources;
pub mod store;
#[cfg(test)]
mod tests;
