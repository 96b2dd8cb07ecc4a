//! What the history tells.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::Serialize;

use crate::claim::{Holder, Span};
use crate::kinds::ClaimType;
use crate::named_enum;
use crate::owner::Owner;
use crate::path::{PathCause, PathRule};
use crate::port::Protocol;
use crate::timestamp::Timestamp;

named_enum! {
    HistoryEvent {
        Held = "held",
        FailedBind = "failed_bind",
        Leak = "leak",
        Broken = "broken",
        Reach = "reach",
        Reclaim = "reclaim",
        Storm = "storm",
        Gap = "gap",
    }
}

/// `portleak history -o json`
#[derive(Debug, Serialize, JsonSchema)]
pub struct Timeline {
    pub schema: u32,
    pub node: String,
    /// The time of the oldest record. Nothing is known of what came before.
    pub begins: Option<Timestamp>,
    /// Until when everything has been recorded.
    pub ends: Option<Timestamp>,
    /// In the order of their starts.
    pub entries: Vec<TimelineEntry>,
    /// Files and lines that could not be read.
    pub unreadable: Vec<String>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct TimelineEntry {
    /// A `storm` sums up binds that were too many to record. In a `gap` nothing was recorded, or
    /// if it has a `count`, so many holdings were not.
    pub event: HistoryEvent,
    pub since: Timestamp,
    /// Null while it lasts.
    pub until: Option<Timestamp>,
    /// It ended at some time in the gap that begins at `until`.
    pub ended_unseen: bool,
    pub protocol: Option<Protocol>,
    pub port: Option<u16>,
    pub range: Option<Span>,
    pub address: Option<IpAddr>,
    pub r#type: Option<ClaimType>,
    /// The container that had the port, or that failed to bind it.
    pub owner: Option<Owner>,
    pub process: Option<Holder>,
    /// How many failed binds, or in a storm how many socket events, it stands for.
    pub count: Option<u64>,
    /// A leak's kind, a bind's error, a rule's target, what clients get, or what `reclaim` did.
    pub detail: Option<String>,
    /// For `reach`: what stops clients from then on. Null if they get through again.
    pub cause: Option<PathCause>,
    /// The rule that stops them, or that did.
    pub rule: Option<PathRule>,
    /// The name of the process that changed the rules, if that shows.
    pub program: Option<String>,
}
