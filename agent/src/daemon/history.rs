//! Keeps the history, where the agent has a directory for it.

use anyhow::{Context, Result};

use super::answers::reporter;
use crate::ledger::Ledger;
use crate::model::{Health, Time};
use crate::sources::clock;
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
    pub fn start(retention: Retention) -> Result<Self> {
        Ok(Self {
            recorder: Recorder::new(clock::boot_id(), &retention),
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

    /// After an event, the next look is compared even if it shows nothing new.
    pub fn expect_change(&mut self) {
        self.digest = None;
    }

    pub fn follow(&mut self, ledger: &Ledger, digest_of_ports: u64) {
        let digest = (digest_of_ports, ledger.claims_digest());
        if self.digest.replace(digest) != Some(digest) {
            self.recorder.take_look(reporter(ledger), ledger.now());
        }
    }

    pub fn note_over_quota(&mut self, total: u64) {
        let new = total.saturating_sub(std::mem::replace(&mut self.binds_over_quota, total));
        if new > 0 {
            self.recorder.note_storm(new, clock::moment());
        }
    }

    pub fn write(&mut self, ledger: &Ledger, then: Option<Then>) {
        if self.writer.take_need_for_chapter() {
            self.recorder.end_chapter();
        }
        let batch = self.recorder.batch(reporter(ledger), ledger.now(), clock::moment());
        if !self.writer.write(batch, then) {
            self.recorder.note_loss();
        }
    }
}
