//! Format 1 of the history: files of JSON lines. What is stored here never changes its name or its
//! meaning. A new field needs a default, and any other change needs files of a format 2.
//!
//! A record is written when it begins, and again under the same id when it changes or ends. A
//! chapter begins with all that is open, so no file needs an older one.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::model::{ClaimType, HistoryEvent, Holder, Owner, PathCause, PathRule, PortRange, Protocol};

const PREFIX: &str = "history-";
pub const FORMAT: u32 = 1;

/// The number is the time at which the file was begun, in seconds.
pub fn file_name(number: u64) -> String {
    format!("{PREFIX}{FORMAT}-{number}.jsonl")
}

/// The format and the number of a file of any version.
pub fn parse_file_name(name: &str) -> Option<(u32, u64)> {
    let (format, rest) = name.strip_prefix(PREFIX)?.split_once('-')?;
    Some((format.parse().ok()?, rest.split('.').next()?.parse().ok()?))
}

/// Times are milliseconds since 1970.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    /// `gap` is true if something before it was not recorded.
    Chapter {
        at: u64,
        boot: String,
        gap: bool,
        /// When the machine booted, by the clock of this chapter's times. It changes when the clock is set.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        booted: Option<i64>,
    },
    /// All that happened until then has been recorded.
    Seen(u64),
    Record(Record),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// With `from`, it tells this record from all others.
    pub id: u64,
    pub event: HistoryEvent,
    pub from: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub to: Option<u64>,
    /// The protocol, the first port and the last.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ports: Option<(Protocol, u16, u16)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub r#type: Option<ClaimType>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<Owner>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<Holder>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reach: Option<Box<Reach>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reach {
    pub cause: Option<PathCause>,
    pub rule: Option<PathRule>,
    pub program: Option<String>,
}

impl Record {
    pub fn new(id: u64, event: HistoryEvent, from: u64, ports: Option<PortRange>) -> Self {
        let ports = ports.map(|ports| (ports.protocol, ports.first, ports.last()));
        Self {
            id,
            event,
            from,
            to: None,
            ports,
            address: None,
            r#type: None,
            owner: None,
            process: None,
            count: None,
            detail: None,
            reach: None,
        }
    }

    pub fn moved_by(self, millis: i64) -> Self {
        let to = self.to.map(|to| to.saturating_add_signed(millis));
        Self { from: self.from.saturating_add_signed(millis), to, ..self }
    }

    pub fn ports(&self) -> Option<PortRange> {
        self.ports.map(|(protocol, first, last)| PortRange::new(protocol, first, last))
    }
}
