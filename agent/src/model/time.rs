//! Time as the ledger knows it: a number that it is told.

use std::ops::Add;
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// Milliseconds since boot. It outlives the agent, and no change of the wall clock moves it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Time {
    /// Zero if `earlier` is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis().try_into().unwrap_or(u64::MAX)))
    }
}

/// One instant on both clocks. The wall clock is only ever shown, never compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moment {
    pub time: Time,
    pub unix_millis: u64,
}

impl Moment {
    /// The same two clocks at another time.
    pub fn at(self, time: Time) -> Self {
        Self { time, unix_millis: self.unix_millis.saturating_add(time.0).saturating_sub(self.time.0) }
    }

    /// `2026-03-01T10:15:02Z`
    pub fn rfc3339(self) -> String {
        const END_OF_YEAR_9999: u64 = 253_402_300_799;
        let seconds = Duration::from_secs((self.unix_millis / 1000).min(END_OF_YEAR_9999));
        humantime::format_rfc3339_seconds(UNIX_EPOCH + seconds).to_string()
    }
}
