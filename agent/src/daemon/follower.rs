//! What the loop tells of the ledger, and to whom.

use super::answers::reporter;
use crate::ledger::{Digests, Ledger};
use crate::logging::HealthLog;
use crate::model::{Change, Event, Moment, Time};
use crate::notify::alerts::notifier::Notifier;
use crate::notify::kubernetes::Cluster;
use crate::serve::counters::Counters;
use crate::serve::watch::Watchers;

/// It runs on the event loop, so it waits for nothing.
pub trait Follower {
    /// Before the ledger has it.
    fn take_event(&mut self, _: &Event, _: &Ledger, _now: Moment) {}

    fn take_changes(&mut self, _: &[Change], _: &Ledger, _now: Moment) {}

    /// After a look or an engine's answer, and the changes that came of it.
    fn take_round(&mut self, _: &Ledger, _: Digests, _now: Moment) {}

    /// Returns when there will be more to do.
    fn do_what_is_due(&mut self, _: &Ledger, _now: Moment) -> Option<Time> {
        None
    }

    /// For `doctor`. Only a write or a call shows whether one works.
    fn prove(&mut self, _: &Ledger, _now: Moment) {}
}

impl Follower for Counters {
    fn take_event(&mut self, event: &Event, _: &Ledger, _: Moment) {
        self.count_event(event);
    }

    fn take_changes(&mut self, changes: &[Change], _: &Ledger, _: Moment) {
        changes.iter().for_each(|change| self.count(change));
    }
}

impl Follower for Watchers {
    fn take_event(&mut self, event: &Event, ledger: &Ledger, now: Moment) {
        self.tell_event(event, reporter(ledger), now);
    }

    fn take_changes(&mut self, changes: &[Change], _: &Ledger, _: Moment) {
        changes.iter().for_each(|change| self.tell_change(change));
    }

    fn take_round(&mut self, ledger: &Ledger, _: Digests, now: Moment) {
        self.tell_newly_named(reporter(ledger), now);
    }
}

impl Follower for HealthLog {
    fn take_round(&mut self, ledger: &Ledger, _: Digests, _: Moment) {
        self.update(ledger.sources().values());
    }
}

impl Follower for Notifier {
    fn take_changes(&mut self, changes: &[Change], _: &Ledger, now: Moment) {
        self.tell_changes(changes, now.time);
    }
}

impl Follower for Cluster {
    fn take_changes(&mut self, changes: &[Change], ledger: &Ledger, now: Moment) {
        self.tell_changes(changes, reporter(ledger), now);
    }

    fn take_round(&mut self, ledger: &Ledger, _: Digests, _: Moment) {
        if ledger.has_looked() {
            self.follow(reporter(ledger));
        }
    }

    fn do_what_is_due(&mut self, ledger: &Ledger, now: Moment) -> Option<Time> {
        self.call_if_due(reporter(ledger), now)
    }

    fn prove(&mut self, _: &Ledger, _: Moment) {
        self.call_anew();
    }
}
