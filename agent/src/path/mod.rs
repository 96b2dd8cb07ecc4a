//! Walks rules: which ports they forward, and what becomes of one connection. It has no I/O, and nothing
//! that it predicts makes anything reclaimable.

pub mod connection;
pub mod exposure;
pub mod forwards;
mod numbers;
pub mod syntax;
