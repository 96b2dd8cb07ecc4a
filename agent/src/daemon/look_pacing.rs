//! When to look, and when to read everything anew. A look costs as much as hundreds of binds, so events share them.

use std::time::Duration;

use crate::ledger::Ledger;
use crate::model::{Depth, Time};

const SHORTEST_REST: Duration = Duration::from_millis(200);
const LONGEST_REST: Duration = Duration::from_secs(2);
/// Full looks are a safety net, for a change that nothing shows. They get this fraction of the time.
const FULL_LOOKS_SHARE: u32 = 5000;
const SOONEST_FULL_LOOK: Duration = Duration::from_secs(10 * 60);
const LATEST_FULL_LOOK: Duration = Duration::from_secs(2 * 60 * 60);

pub struct LookPacing {
    pub interval: Duration,
    /// The start of the last look that has ended.
    last_started: Option<Time>,
    last_took: Duration,
    full_look_due: Time,
    engines_asked: Time,
}

impl LookPacing {
    pub fn new(interval: Duration) -> Self {
        Self {
            interval,
            last_started: None,
            last_took: Duration::ZERO,
            full_look_due: Time(0),
            engines_asked: Time(0),
        }
    }

    pub fn looked(&mut self, started: Time, depth: Depth, now: Time) {
        self.last_started = Some(started);
        self.last_took = now.since(started);
        if depth == Depth::Full {
            self.full_look_due =
                now + (self.last_took * FULL_LOOKS_SHARE).clamp(SOONEST_FULL_LOOK, LATEST_FULL_LOOK);
        }
    }

    /// Whether to ask the engines after this look. With no need, they are asked once in an interval.
    pub fn take_turn_of_engines(&mut self, started: Time, is_needed: bool) -> bool {
        let is_due = is_needed || self.engines_asked + self.interval <= started;
        if is_due {
            self.engines_asked = started;
        }
        is_due
    }

    pub fn depth(&self, now: Time) -> Depth {
        if self.full_look_due <= now { Depth::Full } else { Depth::Changes }
    }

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
