//! A range is one entry until it is written as JSON, where a script must find each of its ports.

use std::borrow::Cow;
use std::net::SocketAddr;

use serde::Serializer;

use crate::answers::Explanation;
use crate::claim::{ClaimReport, Span};
use crate::leak::{BrokenPort, Leak, leak_id_on};
use crate::port::Port;
use crate::ranges::{PortIndex, PortRange, PortSet};

impl ClaimReport {
    pub fn ports(&self) -> PortRange {
        let (first, last) = self.range.map_or((self.port, self.port), |range| (range.first, range.last));
        PortRange::new(self.protocol, first, last)
    }

    /// The entry for one of its ports.
    fn on(&self, number: u16) -> Self {
        let step = number.saturating_sub(self.port);
        let shift = if self.range.is_some_and(|range| range.one_target) { 0 } else { step };
        let shifted = |target: SocketAddr| SocketAddr::new(target.ip(), target.port().saturating_add(shift));
        Self { port: number, target: self.target.map(shifted), is_one_entry: true, ..self.clone() }
    }

    fn per_port(&self) -> impl Iterator<Item = Cow<'_, Self>> {
        let is_range = self.range.is_some() && !self.is_one_entry;
        let last = if is_range { self.ports().last() } else { self.port };
        (self.port..=last)
            .map(move |number| if is_range { Cow::Owned(self.on(number)) } else { Cow::Borrowed(self) })
    }
}

impl Leak {
    pub fn ports(&self) -> PortRange {
        Span::ports(self.range, self.key())
    }

    /// Fewer than its range has, once the rule has gone and only some sockets or flows are left.
    pub fn leaked_ports(&self) -> PortSet {
        self.claims.iter().map(ClaimReport::ports).collect()
    }

    /// Two leaks may share a port if one is a range.
    pub fn count_ports(leaks: &[Self]) -> usize {
        PortSet::from_iter(leaks.iter().flat_map(|leak| &leak.claims).map(ClaimReport::ports)).count()
    }

    /// The entry for one of its ports.
    pub fn on(&self, port: Port) -> Self {
        self.with_claims(port, self.claims.iter().filter(|claim| claim.ports().contains(port)))
    }

    fn with_claims<'a>(&self, port: Port, claims: impl Iterator<Item = &'a ClaimReport>) -> Self {
        let mut claims: Vec<ClaimReport> = claims.map(|claim| claim.on(port.number)).collect();
        claims.sort_by_key(|claim| claim.r#type.place_in_leak());
        Self {
            id: leak_id_on(&self.id, port),
            port: port.number,
            owner: self.owner.clone(),
            misroutes_to: self.misroutes_to.clone(),
            blocked: self.blocked.clone(),
            claims,
            remedy: self.remedy.clone(),
            kept_down: self.kept_down.clone(),
            is_one_entry: true,
            ..*self
        }
    }

    fn per_port(&self) -> impl Iterator<Item = Cow<'_, Self>> {
        let spelled_out = (!self.is_one_entry).then(|| {
            let claims: PortIndex<&ClaimReport> =
                self.claims.iter().map(|claim| (claim.ports(), claim)).collect();
            let leaks = self.ports().each().map(move |port| self.with_claims(port, claims.on(port).copied()));
            leaks.filter(|leak| !leak.claims.is_empty()).map(Cow::Owned)
        });
        spelled_out.into_iter().flatten().chain(self.is_one_entry.then_some(Cow::Borrowed(self)))
    }
}

impl Explanation {
    /// Leaves out the other ports of the ranges that have this one.
    pub fn narrow_to(&mut self, number: u16) {
        for claim in &mut self.claims {
            *claim = claim.on(number);
        }
        for leak in &mut self.leaks {
            *leak = leak.on(Port { number, protocol: leak.protocol });
        }
        for broken in &mut self.broken {
            broken.port = number;
            broken.is_one_entry = true;
        }
        for past in &mut self.recent_leaks {
            past.id = leak_id_on(&past.id, Port { number, protocol: past.protocol });
            past.port = number;
        }
    }
}

/// Entries are made as they are written, so a range takes no memory.
pub(crate) fn claims<S: Serializer>(claims: &[ClaimReport], out: S) -> Result<S::Ok, S::Error> {
    out.collect_seq(claims.iter().flat_map(ClaimReport::per_port))
}

pub(crate) fn leaks<S: Serializer>(leaks: &[Leak], out: S) -> Result<S::Ok, S::Error> {
    out.collect_seq(leaks.iter().flat_map(Leak::per_port))
}

pub(crate) fn broken<S: Serializer>(broken: &[BrokenPort], out: S) -> Result<S::Ok, S::Error> {
    out.collect_seq(broken.iter().flat_map(|broken| {
        let last = if broken.is_one_entry { broken.port } else { broken.ports().last() };
        (broken.port..=last).map(|port| BrokenPort { port, ..broken.clone() })
    }))
}
