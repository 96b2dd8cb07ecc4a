//! The two clocks.

use std::time::{SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};

use crate::model::{Moment, Time};
use crate::sources::host;

pub fn now() -> Time {
    let time = clock_gettime(ClockId::Boottime);
    Time(time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000)
}

pub fn moment() -> Moment {
    let unix = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Moment { time: now(), unix_millis: unix.as_millis() as u64 }
}

/// Changes with every boot, as the meaning of [`Time`] does.
pub fn boot_id() -> String {
    host::read_text("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}
