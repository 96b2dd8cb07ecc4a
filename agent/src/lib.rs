//! The inside of the `portleak` binary. Its command line is the public contract; this API is not.
//!
//! Data flows one way: [`sources`] observe, the ledger judges, outputs format.

pub mod ledger;
pub mod model;
pub mod sources;
pub mod text;
