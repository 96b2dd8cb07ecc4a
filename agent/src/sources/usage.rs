//! What the agent itself costs.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub cpu: Duration,
    pub resident_bytes: u64,
    pub started_unix: u64,
}

impl Usage {
    pub fn now(started_unix: u64) -> Self {
        let memory = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
        let pages: u64 = memory.split(' ').nth(1).and_then(|pages| pages.parse().ok()).unwrap_or(0);
        Self {
            cpu: clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default(),
            resident_bytes: pages * rustix::param::page_size() as u64,
            started_unix,
        }
    }
}
