//! What the operator has decided.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::model::text::matches_pattern;
use crate::model::{ClaimType, Owner, Port, Protocol};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub grace: Duration,
    pub forward_grace: Duration,
    pub ignore: Ignore,
}

impl Policy {
    pub fn grace_for(&self, claim: ClaimType) -> Duration {
        match claim {
            ClaimType::Socket => self.grace,
            ClaimType::Forward | ClaimType::Conntrack => self.forward_grace,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ignore {
    pub ports: Vec<(RangeInclusive<u16>, Option<Protocol>)>,
    /// Patterns, in which `*` stands for any text.
    pub containers: Vec<String>,
    pub namespaces: Vec<String>,
}

impl Ignore {
    /// The setting that has this claim ignored.
    pub(super) fn rule_for(&self, port: Port, owner: Option<&Owner>) -> Option<&'static str> {
        let any = |patterns: &[String], text: Option<&str>| {
            text.is_some_and(|text| patterns.iter().any(|pattern| matches_pattern(pattern, text)))
        };
        if self.ports.iter().any(|(numbers, protocol)| {
            numbers.contains(&port.number) && protocol.is_none_or(|protocol| protocol == port.protocol)
        }) {
            return Some("ignore_port");
        }
        let owner = owner?;
        let names = [owner.name.as_deref(), owner.pod.as_deref(), Some(&owner.id), Some(owner.short_id())];
        if names.into_iter().any(|name| any(&self.containers, name)) {
            return Some("ignore_container");
        }
        any(&self.namespaces, owner.namespace.as_deref()).then_some("ignore_namespace")
    }
}
