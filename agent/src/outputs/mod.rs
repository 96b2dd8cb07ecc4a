//! Outputs format what the ledger has judged, and never judge.

pub mod alerts;
pub mod control;
mod crowd;
pub mod http;
pub mod logging;
pub mod metrics;
pub mod state;
pub mod watch;
pub mod webhook;
