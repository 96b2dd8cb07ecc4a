//! The text of each command, laid out on a screen.

pub mod doctor;
pub mod exposed;
pub mod history;
mod paths;
pub mod ports;
pub mod reclaim;
pub mod scan;
pub mod watch;
pub mod why;
