//! When the state is saved: only after a change, and the sooner the more the change matters.

use std::time::Duration;

use crate::ledger::Digests;
use crate::model::{Time, Unfinished};
use crate::store::state::{State, StateWriter};

const AFTER_PORTS_CHANGE: Duration = Duration::from_millis(500);
/// On a busy node some container that has no port is always coming or going.
const AFTER_CONTAINERS_CHANGE: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(5);
const HUNG: Duration = Duration::from_secs(10);
/// How long a call waits for the state file.
const PATIENCE_WITH_DISK: Duration = Duration::from_secs(2);

/// A state with fewer claims is saved after each call that is delivered, so that not even a kill repeats one.
const MANY_CLAIMS: u32 = 500;
/// A larger one costs too much for that. It is saved later, by this much for each claim.
const DELAY_PER_CLAIM: Duration = Duration::from_micros(250);

pub struct Saving {
    pub writer: StateWriter,
    saved: Digests,
    saved_claims: u32,
    due: Option<Time>,
    hung_at: Option<Time>,
    calls_held_until: Option<Time>,
}

impl Saving {
    pub fn new(writer: StateWriter) -> Self {
        Self {
            writer,
            saved: Digests::default(),
            saved_claims: 0,
            due: None,
            hung_at: None,
            calls_held_until: None,
        }
    }

    pub fn compare(&mut self, digests: Digests, now: Time) {
        if digests.ports != self.saved.ports {
            self.save_by(now + AFTER_PORTS_CHANGE);
        } else if digests != self.saved {
            self.save_by(now + AFTER_CONTAINERS_CHANGE);
        }
    }

    pub fn save_by(&mut self, time: Time) {
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }

    /// Whether something that was to be saved by `now` is not yet in the file, nor has failed to get there.
    pub fn is_behind(&self, now: Time) -> bool {
        self.writer.is_writing() || self.due.is_some_and(|due| due <= now)
    }

    /// Calls leave once they are saved, so that an agent that is killed neither forgets one nor announces its leak anew.
    pub fn hold_calls(&mut self, now: Time) {
        self.save_by(now);
        self.calls_held_until.get_or_insert(now + PATIENCE_WITH_DISK);
    }

    /// A call has left the outbox. Says whether the next one may go at once.
    pub fn note_delivery(&mut self, now: Time) -> bool {
        if self.saved_claims < MANY_CLAIMS {
            self.hold_calls(now);
        }
        self.save_by(now + DELAY_PER_CLAIM * self.saved_claims);
        self.calls_held_until.is_none()
    }

    pub fn releases_calls(&mut self, now: Time) -> bool {
        let is_saved = !self.is_behind(now);
        self.calls_held_until.take_if(|until| is_saved || *until <= now).is_some()
    }

    pub fn next_due(&self) -> Option<Time> {
        let own = if self.writer.is_writing() { self.hung_at } else { self.due };
        own.into_iter().chain(self.calls_held_until).min()
    }

    pub fn do_what_is_due(&mut self, now: Time, state: impl FnOnce() -> (State, Unfinished, Digests)) {
        if self.hung_at.take_if(|at| *at <= now).is_some() {
            self.writer.note_hang();
        }
        if !self.writer.is_writing() && self.due.take_if(|due| *due <= now).is_some() {
            let (state, unfinished, digests) = state();
            self.saved = digests;
            self.saved_claims = state.ledger.claims.len().try_into().unwrap_or(u32::MAX);
            self.hung_at = Some(now + HUNG);
            self.writer.write(state, unfinished);
        }
    }

    pub fn note_write(&mut self, has_worked: bool, now: Time) {
        self.hung_at = None;
        if !has_worked {
            self.save_by(now + RETRY);
        }
    }
}
