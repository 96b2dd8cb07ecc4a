//! A live container's published port that traffic does not reach, as the ledger keeps it.

use std::sync::Arc;

use crate::model::{Breakage, Flows, Moment, PathCause, PortRange, Process, RunKey, Time};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub ports: PortRange,
    pub kind: Breakage,
    pub run: RunKey,
    pub first_seen: Time,
    /// Set once it has outlasted its grace, and the port is called broken.
    pub since: Option<Moment>,
    pub symptom: Symptom,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Symptom {
    /// The rule is there, and only the host's own packets are led to it.
    pub lacks_jump: bool,
    /// A look has shown the rule, so the engine need not say that there should be one.
    pub had_rule: bool,
    /// No rule is called for, and the process that forwarded the port has gone.
    pub lacks_forwarder: bool,
    /// It keeps the port for the container, and takes no traffic.
    pub idle_holder: Option<Arc<Process>>,
    /// The untranslated entries, by the address that they are sent to.
    pub flows: Vec<Flows>,
    /// Those reach the container through its proxy, which hides who has sent them.
    pub is_proxied: bool,
    /// What stops the clients of an unreachable port.
    pub cause: Option<PathCause>,
    /// One of the flows has had a packet since this time, or a client was last lost then.
    pub refreshed_after: Option<Time>,
}

impl Fault {
    pub fn key(&self) -> FaultKey {
        (self.ports, self.kind, self.run)
    }
}

pub type FaultKey = (PortRange, Breakage, RunKey);
