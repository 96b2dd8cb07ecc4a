//! Keeps the history, where the agent has a directory for it.

use anyhow::{Context, Result};

use super::answers::reporter;
use super::follower::Follower;
use crate::ledger::{Digests, Ledger};
use crate::model::{Change, Event, Health, Moment, Time};
use crate::store::history::{Recorder, Retention, Then, Writer};

pub struct History {
    pub recorder: Recorder,
    pub writer: Writer,
    pub directory: String,
    /// The claims as they were last recorded.
    digest: Option<(u64, (usize, Option<Time>))>,
    binds_over_quota: u64,
}

impl History {
    pub fn start(retention: Retention, boot_id: String) -> Result<Self> {
        Ok(Self {
            recorder: Recorder::new(boot_id, &retention),
            directory: retention.directory.display().to_string(),
            writer: Writer::start(retention).context("cannot start a thread")?,
            digest: None,
            binds_over_quota: 0,
        })
    }

    pub fn health(history: Option<&Self>) -> Health {
        let outcome = match history {
            Some(it) => it.writer.failure().map_or(Ok(format!("kept in {}", it.directory)), Err),
            None => Ok("it is switched off".to_owned()),
        };
        Health::new("history", outcome)
    }

    pub fn note_over_quota(&mut self, total: u64, now: Moment) {
        let new = total.saturating_sub(std::mem::replace(&mut self.binds_over_quota, total));
        if new > 0 {
            self.recorder.note_storm(new, now);
        }
    }

    pub fn write(&mut self, ledger: &Ledger, now: Moment, then: Option<Then>) {
        if self.writer.take_need_for_chapter() {
            self.recorder.end_chapter();
        }
        let batch = self.recorder.batch(reporter(ledger), ledger.now(), now);
        if !self.writer.write(batch, then) {
            self.recorder.note_loss();
        }
    }
}

/// It writes nothing before the first look, since a chapter begins with what that has shown.
impl Follower for History {
    fn take_event(&mut self, event: &Event, _: &Ledger, now: Moment) {
        if self.recorder.take_event(event, now) {
            // The next look is compared even if it shows nothing new.
            self.digest = None;
        }
    }

    fn take_changes(&mut self, changes: &[Change], ledger: &Ledger, now: Moment) {
        for change in changes {
            self.recorder.take_change(change, ledger.now(), now);
        }
    }

    fn take_round(&mut self, ledger: &Ledger, digests: Digests, _: Moment) {
        let digest = (digests.ports, ledger.claims_digest());
        if ledger.has_looked() && self.digest.replace(digest) != Some(digest) {
            self.recorder.take_look(reporter(ledger), ledger.now());
        }
    }

    fn do_what_is_due(&mut self, ledger: &Ledger, now: Moment) -> Option<Time> {
        if self.recorder.next_due() <= now.time || self.writer.needs_chapter() {
            self.prove(ledger, now);
        }
        ledger.has_looked().then(|| self.recorder.next_due())
    }

    fn prove(&mut self, ledger: &Ledger, now: Moment) {
        if ledger.has_looked() {
            self.write(ledger, now, None);
        }
    }
}
