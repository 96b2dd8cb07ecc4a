//! What an agent still owes its receivers, and what it has delivered.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::{About, PortRange};

/// The bodies not yet delivered, by a digest of their sink's identity.
pub type Outbox = BTreeMap<String, VecDeque<Arc<str>>>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub delivered: u64,
    pub failed: u64,
    pub dropped: u64,
}

/// A leak or a broken port whose start has been announced, and its end not yet.
#[derive(Clone, Debug, PartialEq)]
pub struct Open {
    pub is_broken: bool,
    pub ports: PortRange,
    pub incident: String,
    /// What its own call said, if it had one.
    pub call: Option<Arc<About>>,
}

/// What an agent still owes its receivers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Unfinished {
    pub boot_id: String,
    pub node: String,
    pub open: Vec<Open>,
    pub outbox: Outbox,
}

impl Unfinished {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.outbox.is_empty()
    }
}
