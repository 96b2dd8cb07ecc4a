//! Ends the incidents of an earlier agent that this one's ledger knows nothing of, as after a reboot.

use std::collections::{BTreeMap, BTreeSet};

use super::announcer::ending;
use super::messages::{Message, Messenger, News};
use super::sink::Bulletin;
use crate::model::{About, Announcement, Open, Time, Unfinished};
use crate::report::alerts::{AFTER_LOSS, AFTER_REBOOT, earlier_incident, finish};

impl Unfinished {
    /// Hands `messenger` what goes on, and returns the end of the rest.
    pub fn settle(&self, messenger: &mut Messenger, boot_id: &str, now: Time) -> Bulletin<'_> {
        let (over, remark) = match self.boot_id == boot_id {
            true => (messenger.resume(self.open.clone()), AFTER_LOSS),
            false => (self.open.clone(), AFTER_REBOOT),
        };
        let going_on = BTreeSet::from_iter(messenger.open().map(|it| &it.incident));
        let mut incidents = BTreeMap::<&String, Vec<&Open>>::new();
        for open in over.iter().filter(|it| !going_on.contains(&it.incident)) {
            incidents.entry(&open.incident).or_default().push(open);
        }
        let messages = Vec::from_iter(incidents.values().filter_map(|parts| self.message(parts, remark)));
        let announcements = [false, true].into_iter().flat_map(|is_broken| {
            self.announcements(&Vec::from_iter(over.iter().filter(|it| it.is_broken == is_broken)), remark)
        });
        Bulletin { announcements: announcements.collect(), chat: messenger.folded(&messages, now), messages }
    }

    /// What had a call of its own gets one again, and the last stands for the rest.
    fn announcements(&self, over: &[&Open], remark: &str) -> Vec<Announcement<'_>> {
        let rest = over.iter().filter(|it| it.call.is_none()).map(|it| it.ports.count()).sum();
        let calls = Vec::from_iter(over.iter().filter_map(|it| it.call.as_deref()));
        let end = |(call, number): (&&About, usize)| {
            ending(&self.node, (*call).clone(), remark, if number == calls.len() { rest } else { 0 })
        };
        calls.iter().zip(1..).map(end).collect()
    }

    fn message(&self, parts: &[&Open], remark: &str) -> Option<Message> {
        let first = parts.first()?;
        Some(Message {
            news: News::Over,
            incident: first.incident.clone(),
            node: self.node.clone(),
            text: finish(earlier_incident(&self.node, parts, remark), 0),
            is_harmful: false,
            is_about_broken: first.is_broken,
        })
    }
}
