//! Frees a confirmed leak: `plan` decides how, `safety` what the ledger rules out, `veto` whether the node
//! itself shows a sign of life, and `execute` does it. `automatic` chooses when the agent does that by itself.

pub mod automatic;
pub mod execute;
pub mod plan;
mod safety;
pub mod start;
pub mod veto;
