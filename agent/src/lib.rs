//! The inside of the `portleak` binary. Its command line is the public contract; this API is not.
//!
//! Data flows one way: [`sources`] observe, the [`ledger`] judges, [`outputs`] format. [`daemon`]
//! joins them for `portleak run`, and [`cli`] for the other commands.

pub mod cli;
pub mod daemon;
#[cfg(test)]
mod fuzz;
pub mod ledger;
pub mod model;
pub mod outputs;
pub mod settings;
pub mod sources;
pub mod text;
