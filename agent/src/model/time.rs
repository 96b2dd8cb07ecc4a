//! Time as the ledger knows it: a number that it is told.

use std::ops::Add;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Timestamp;

/// Milliseconds since boot. It outlives the agent, and no change of the wall clock moves it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Time {
    /// As the earliest time for something, it rules nothing out.
    pub const ANY: Self = Self(0);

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

/// The two clocks may drift this far apart before the wall clock counts as having been set.
const DRIFT_MILLIS: u64 = 2000;

/// One instant on both clocks. The wall clock is only ever shown, never compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Moment {
    pub time: Time,
    pub unix_millis: u64,
}

impl Moment {
    /// The same two clocks at another time.
    pub fn at(self, time: Time) -> Self {
        Self { time, unix_millis: self.unix_millis.saturating_add(time.0).saturating_sub(self.time.0) }
    }

    /// The same instant by the wall clock of `now`, if that has been set since.
    pub fn as_of(self, now: Self) -> Self {
        let moved = now.at(self.time);
        if moved.unix_millis.abs_diff(self.unix_millis) > DRIFT_MILLIS { moved } else { self }
    }

    pub fn timestamp(self) -> Timestamp {
        Timestamp::from_unix_millis(self.unix_millis)
    }
}
