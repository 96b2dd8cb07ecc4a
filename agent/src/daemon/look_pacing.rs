//! When to look. One look costs as much as thousands of binds, so events share them.

use std::time::Duration;

use crate::ledger::Ledger;
use crate::model::Time;

const SHORTEST_REST: Duration = Duration::from_millis(200);
const LONGEST_REST: Duration = Duration::from_secs(2);

pub struct LookPacing {
    pub interval: Duration,
    /// The start of the last look that has ended.
    pub last_started: Option<Time>,
    pub last_took: Duration,
}

impl LookPacing {
    pub fn next_look(&self, ledger: &Ledger) -> Time {
        let Some(started) = self.last_started else { return Time(0) };
        let ended = started + self.last_took;
        // However many events come, looks take a quarter of the time, or half if they are very slow.
        let rested = ended + (3 * self.last_took).clamp(SHORTEST_REST, LONGEST_REST).max(self.last_took);
        let wanted =
            ledger.next_look().map_or(started + self.interval, |wanted| wanted.min(started + self.interval));
        // The end of a grace does not wait for the rest, since an alert is due.
        let deadline =
            ledger.next_deadline().map(|deadline| deadline.max(ended + self.last_took.min(SHORTEST_REST)));
        let wanted = wanted.max(rested);
        // A look that would still be running at the deadline is put off until then.
        deadline.filter(|deadline| *deadline <= wanted + self.last_took).unwrap_or(wanted)
    }
}
