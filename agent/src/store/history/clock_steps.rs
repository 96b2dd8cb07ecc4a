//! Keeps the times of one boot in order when its clock was set.
//!
//! A clock that was set back had been wrong, so what it stamped is moved back too. One that was set
//! forward may only have caught up with a paused machine, so what it stamped before stays.

use std::collections::BTreeMap;

use crate::model::Moment;

/// Less than this is not a step.
const DRIFT_MILLIS: u64 = 2000;

/// When the machine booted, by that moment's wall clock.
pub fn booted(moment: Moment) -> i64 {
    (moment.unix_millis as i64).saturating_sub(moment.time.0 as i64)
}

/// How far the clock was set between two values of [`booted`].
pub fn step(before: i64, after: i64) -> i64 {
    if before.abs_diff(after) > DRIFT_MILLIS { after.saturating_sub(before) } else { 0 }
}

#[derive(Default)]
pub struct Corrections {
    /// By boot, what its last chapter says.
    last: BTreeMap<String, i64>,
    /// By boot, the latest that a chapter so far has said.
    latest: BTreeMap<String, i64>,
}

impl Corrections {
    /// To be called for every chapter, before any is corrected.
    pub fn survey(&mut self, boot: String, booted: i64) {
        self.last.insert(boot, booted);
    }

    /// What to add to the times of the next chapter.
    pub fn next(&mut self, boot: &str, booted: i64) -> i64 {
        let latest = self.latest.entry(boot.to_owned()).or_insert(booted);
        *latest = booted.max(*latest);
        step(booted, self.last.get(boot).map_or(booted, |last| *last.min(latest)))
    }
}
