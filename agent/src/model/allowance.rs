//! A rate limit that lets a burst through.

use std::time::Duration;

use super::Time;

/// A bucket of tokens, kept as the time at which it will be full again.
#[derive(Default)]
pub struct Allowance<const BURST: u32, const REFILL_SECONDS: u64>(Time);

impl<const BURST: u32, const REFILL_SECONDS: u64> Allowance<BURST, REFILL_SECONDS> {
    const REFILL: Duration = Duration::from_secs(REFILL_SECONDS);

    pub fn take(&mut self, now: Time) -> bool {
        let is_allowed = self.0.since(now) <= Self::REFILL * (BURST - 1);
        if is_allowed {
            self.0 = self.0.max(now) + Self::REFILL;
        }
        is_allowed
    }

    pub fn is_full(&self, now: Time) -> bool {
        self.0 <= now
    }
}
