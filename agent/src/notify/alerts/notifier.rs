//! Turns changes into alerts for every sink, and knows what is still owed.

use std::sync::Arc;

use anyhow::Result;

use super::announcer::Announcer;
use super::messages::Messenger;
use super::queues::Queues;
use super::sink::{Bulletin, Sink};
use crate::model::{Change, Time, Unfinished};
use crate::report::Reporter;

pub struct Notifier {
    pub queues: Queues,
    /// Set when calls have been queued, and until the caller has arranged to save and send them.
    pub has_new_calls: bool,
    node: String,
    boot_id: String,
    announcer: Announcer,
    messenger: Messenger,
}

impl Notifier {
    /// Goes on with what an earlier agent left, and ends those of its incidents that the ledger does not have.
    pub fn start(
        sinks: Vec<Arc<dyn Sink>>,
        mut earlier: Unfinished,
        boot_id: String,
        reporter: Reporter,
        now: Time,
    ) -> Result<Self> {
        let node = reporter.node().to_owned();
        let leaks = Vec::from_iter(reporter.open_leaks());
        let mut messenger = Messenger::new(node.clone(), &leaks, &Vec::from_iter(reporter.broken_ports()));
        let mut queues = Queues::start(sinks, std::mem::take(&mut earlier.outbox))?;
        queues.enqueue(&earlier.settle(&mut messenger, &boot_id, now));
        queues.send();
        Ok(Self { queues, has_new_calls: false, node, boot_id, announcer: Announcer::default(), messenger })
    }

    pub fn tell_changes(&mut self, changes: &[Change], now: Time) {
        let announcements = self.announcer.announce(&self.node, changes, now);
        if announcements.is_empty() {
            return;
        }
        let messages = self.messenger.messages(changes);
        self.messenger.keep_calls(&announcements);
        let chat = self.messenger.folded(&messages, now);
        self.queues.enqueue(&Bulletin { announcements, messages, chat });
        self.has_new_calls = true;
    }

    pub fn unfinished(&self) -> Unfinished {
        Unfinished {
            boot_id: self.boot_id.clone(),
            node: self.node.clone(),
            open: self.messenger.open().take_while(|_| self.queues.has_sinks()).cloned().collect(),
            outbox: self.queues.outbox(),
        }
    }
}
