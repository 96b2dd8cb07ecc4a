//! Who had a port and when, who failed to bind it, its leaks and reclaims. It outlasts a reboot.
//!
//! `recorder` makes the records, `writer` stores them in the format of `v1`, and `reader` puts them together.

mod clock_steps;
mod failures;
mod holdings;
pub mod reader;
mod recorder;
mod shares;
#[cfg(test)]
mod tests;
mod v1;
mod writer;

use std::path::PathBuf;
use std::time::Duration;

pub use self::recorder::Recorder;
pub use self::writer::{Then, Writer};

#[derive(Clone, Debug)]
pub struct Retention {
    pub directory: PathBuf,
    pub bytes: u64,
    pub age: Duration,
}

impl Retention {
    /// What is oldest is deleted a file at a time.
    fn file_bytes(&self) -> u64 {
        self.bytes / 16
    }

    fn file_age(&self) -> Duration {
        self.age / 16
    }
}
