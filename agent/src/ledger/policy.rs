//! What the operator has decided.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::model::text::matches_pattern;
use crate::model::{ClaimType, Forward, Owner, PortRange, PortSet, Protocol};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub grace: Duration,
    pub forward_grace: Duration,
    pub ignore: Ignore,
    /// These are meant to get past the firewall.
    pub allow_exposed: PortSet,
}

impl Policy {
    pub fn grace_for(&self, claim: ClaimType) -> Duration {
        match claim {
            ClaimType::Socket => self.grace,
            _ => self.forward_grace,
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
    /// Cuts a range where the ignored ports begin and end, so that each part is ignored whole or not at all.
    pub(super) fn split(&self, forward: &Forward) -> impl Iterator<Item = Forward> {
        let ports = forward.mapping.ports();
        let ignored =
            self.ports.iter().filter(move |(_, protocol)| protocol.is_none_or(|own| own == ports.protocol));
        let last_of_parts =
            ignored.flat_map(|(numbers, _)| [numbers.start().saturating_sub(1), *numbers.end()]);
        let mut next = Some(ports.first);
        std::iter::from_fn(move || {
            let first = next?;
            let last = last_of_parts.clone().filter(|last| *last >= first).fold(ports.last(), u16::min);
            next = last.checked_add(1).filter(|_| last < ports.last());
            let mapping = forward.mapping.part(PortRange::new(ports.protocol, first, last))?;
            Some(Forward { mapping, ..forward.clone() })
        })
    }

    /// The setting that has this claim ignored.
    pub(super) fn rule_for(&self, ports: PortRange, owner: Option<&Owner>) -> Option<&'static str> {
        let any = |patterns: &[String], text: Option<&str>| {
            text.is_some_and(|text| patterns.iter().any(|pattern| matches_pattern(pattern, text)))
        };
        if self.ports.iter().any(|(numbers, protocol)| {
            numbers.contains(&ports.first) && protocol.is_none_or(|protocol| protocol == ports.protocol)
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
