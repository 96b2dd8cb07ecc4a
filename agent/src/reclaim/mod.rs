//! Frees a confirmed leak: `plan` decides how, `safety` whether, and `execute` does it.

pub mod execute;
pub mod plan;
mod safety;
