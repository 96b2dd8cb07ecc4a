//! Events, counted and rationed as client-go does it, as writes for the API server. It has no clock and no I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;

use super::api::ApiWrite;
use super::notices::{self, Notice, Object};
use crate::model::{Allowance, Moment, digest};

/// The API server deletes an Event after an hour.
const REFRESH: Duration = Duration::from_secs(30 * 60);
const FORGOTTEN: Duration = Duration::from_secs(60 * 60);
const MAX_EVENTS: usize = 512;
/// An Event that the API server refuses must not hold up the others for ever.
const MAX_REFUSALS: u32 = 5;

struct Event {
    notice: Notice,
    first: Moment,
    last: Moment,
    count: u32,
    /// The count that the API server has.
    sent: u32,
    exists: bool,
    refusals: u32,
}

/// Tells which Event a write was for, and which count it had.
pub struct Receipt(String, u32);

#[derive(Default)]
pub struct Events {
    node: String,
    by_name: BTreeMap<String, Event>,
    /// client-go's budget: for each object, a burst of 25 and then one in five minutes.
    budgets: BTreeMap<Object, Allowance<25, 300>>,
    pub dropped: u64,
}

impl Events {
    pub fn new(node: String) -> Self {
        Self { node, ..Self::default() }
    }

    /// The same name after a restart, so that a repeat is no new Event.
    fn name(Notice { object, reason, topic, .. }: &Notice) -> String {
        let start = object.name[..object.name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
        format!("{start}.{}", digest(&format!("{} {reason} {topic}", object.uid)))
    }

    /// For something that has happened.
    pub fn record(&mut self, notice: Notice, now: Moment) {
        if !self.try_record(notice, now) {
            self.dropped += 1;
        }
    }

    /// For something that is so. It is recorded again when it changes, and before it would expire.
    pub fn keep_up(&mut self, notice: Notice, now: Moment) {
        let known = self.by_name.get(&Self::name(&notice));
        if known.is_none_or(|event| {
            event.last.time + REFRESH <= now.time || event.notice.message != notice.message
        }) {
            self.try_record(notice, now);
        }
    }

    fn try_record(&mut self, notice: Notice, now: Moment) -> bool {
        self.budgets.retain(|_, budget| !budget.is_full(now.time));
        self.by_name.retain(|_, event| {
            let is_kept = now.time < event.last.time + FORGOTTEN;
            self.dropped += u64::from(!is_kept && event.sent < event.count);
            is_kept
        });
        let name = Self::name(&notice);
        let has_room = self.by_name.len() < MAX_EVENTS || self.by_name.contains_key(&name);
        if !(has_room && self.budgets.entry(notice.object.clone()).or_default().take(now.time)) {
            return false;
        }
        let new = Event {
            notice: notice.clone(),
            first: now,
            last: now,
            count: 0,
            sent: 0,
            exists: false,
            refusals: 0,
        };
        let event = self.by_name.entry(name).or_insert(new);
        event.notice = notice;
        event.last = now;
        event.count += 1;
        event.refusals = 0;
        true
    }

    /// The oldest of those that have been refused least.
    pub fn next_write(&self) -> Option<(ApiWrite, Receipt)> {
        let waiting = self.by_name.iter().filter(|(_, event)| event.sent < event.count);
        let (name, event) = waiting.min_by_key(|(_, event)| (event.refusals, event.last.time))?;
        Some((self.write(name, event), Receipt(name.clone(), event.count)))
    }

    /// A write that the API server checks and does not store.
    pub fn trial(&self, now: Moment) -> ApiWrite {
        let notice = notices::trial(&self.node);
        let event = Event { first: now, last: now, count: 1, sent: 0, exists: false, refusals: 0, notice };
        let write = self.write(&Self::name(&event.notice), &event);
        ApiWrite { path: write.path + "?dryRun=All", ..write }
    }

    fn write(&self, name: &str, Event { notice, first, last, count, exists, .. }: &Event) -> ApiWrite {
        let Notice { object, reason, is_warning, message, .. } = notice;
        let namespace = object.namespace.as_deref().unwrap_or("default");
        let path = format!("/api/v1/namespaces/{namespace}/events");
        if *exists {
            let body = json!({"count": count, "lastTimestamp": last.timestamp(), "message": message});
            return ApiWrite { is_patch: true, path: format!("{path}/{name}"), body: body.to_string() };
        }
        let kind = if object.namespace.is_some() { "Pod" } else { "Node" };
        let body = json!({
            "metadata": {"name": name, "namespace": namespace},
            "involvedObject": {"apiVersion": "v1", "kind": kind, "namespace": object.namespace, "name": object.name, "uid": object.uid},
            "source": {"component": "portleak", "host": self.node},
            "type": if *is_warning { "Warning" } else { "Normal" },
            "reason": reason,
            "message": message,
            "count": count,
            "firstTimestamp": first.timestamp(),
            "lastTimestamp": last.timestamp(),
        });
        ApiWrite { is_patch: false, path, body: body.to_string() }
    }

    /// `refusal` is the HTTP status of a write that has failed, or 0 if no answer came. Returns whether
    /// that only showed that the other kind of write is needed.
    pub fn note_result(&mut self, Receipt(name, count): Receipt, refusal: Option<u16>) -> bool {
        let Some(event) = self.by_name.get_mut(&name) else { return false };
        let was_wrong_verb = matches!((refusal, event.exists), (Some(404), true) | (Some(409), false));
        event.exists ^= was_wrong_verb;
        match refusal {
            None => {
                event.exists = true;
                event.sent = count;
            }
            Some(400..=428 | 430..=499) => event.refusals += 1,
            Some(_) => {}
        }
        if event.refusals >= MAX_REFUSALS && event.sent < event.count {
            event.sent = event.count;
            self.dropped += 1;
        }
        was_wrong_verb
    }

    pub fn has_waiting(&self) -> bool {
        self.by_name.values().any(|event| event.sent < event.count)
    }
}
