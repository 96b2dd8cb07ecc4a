//! What is asked for: metrics, the control socket and the plugin's route.

mod connection_limit;
pub mod control;
pub mod counters;
pub mod http;
pub mod metrics;
pub mod readers;
pub mod reading;
pub mod remote;
pub mod watch;
