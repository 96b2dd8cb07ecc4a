//! Leaks: all the leaked claims on one port, as one thing with a start and an end. A range is one
//! leak too, with whatever else its owner has left on those ports.
//!
//! The same dead owner's sockets and flows stay in a range's leak if the rule goes first. Another owner's
//! leak inside the range is a leak of its own.

use std::collections::{BTreeMap, BTreeSet};

use super::{EndedClaims, Ledger};
use crate::ledger::state::{Claim, LeakRecord, LedgerChange, OpenLeak, Resource};
use crate::model::{
    Change, Forward, LeakSummary, Mapping, Moment, PastLeak, Port, PortRange, Protocol, Reservation, Span,
    Timestamp, addresses_overlap, socket_covers,
};

const MAX_PAST_LEAKS: usize = 256;
/// Fewer neighbours may well have been published one by one, such as 8080 and 8081.
pub(super) const FEWEST_RULES_IN_A_RANGE: usize = 10;

impl Ledger {
    pub(super) fn update_leaks(&mut self, ended: EndedClaims, changes: &mut Vec<LedgerChange>) {
        self.join_rules_of_a_range();
        let leaked = self.assign_claims_to_leaks();
        let mut ended_by_leak: BTreeMap<Option<PortRange>, Vec<Claim>> = BTreeMap::new();
        for claim in ended {
            ended_by_leak.entry(claim.leak).or_insert_with(|| Vec::with_capacity(1)).push(*claim);
        }
        for (ports, leak) in self.leaks.extract_if(.., |ports, _| !leaked.contains(ports)).collect::<Vec<_>>()
        {
            let claims = ended_by_leak.remove(&Some(ports)).unwrap_or_default();
            changes.extend(self.end_leak(LeakRecord { ports, leak, claims }));
        }
        for ports in leaked {
            let (is_new, since) = (!self.leaks.contains_key(&ports), self.look.started);
            let blocked = self.claims_of_leak(ports).iter().any(|claim| claim.blocked_a_bind);
            let leak = self.leaks.entry(ports).or_insert(OpenLeak {
                since,
                blocked_a_bind: false,
                known_harm: None,
            });
            leak.blocked_a_bind |= blocked;
            if is_new {
                let (leak, claims) = (*leak, self.claims_of_leak(ports).into_iter().cloned().collect());
                changes.push(Change::LeakStarted(Box::new(LeakRecord { ports, leak, claims })));
            }
        }
    }

    /// Docker, and netavark under nftables, publish a range as one rule or record for each port.
    fn join_rules_of_a_range(&mut self) {
        let mut rules: Vec<(&Mapping, &Claim)> = (self.claims())
            .filter(|claim| claim.is_leaked() && claim.leak.is_none())
            .filter_map(|claim| match &claim.resource {
                Resource::Forward(Forward { mapping, .. })
                | Resource::Reservation(Reservation { mapping, .. }) => Some((mapping, claim)),
                _ => None,
            })
            .filter(|(rule, _)| !rule.ports().has_several() && !self.leaks.contains_key(&rule.ports()))
            .collect();
        rules.sort_by_key(|(rule, claim)| {
            (claim.resource.claim_type(), rule.protocol, rule.target.ip(), rule.host)
        });
        let goes_on = |(rule, claim): &(&Mapping, &Claim), (next, other): &(&Mapping, &Claim)| {
            claim.same_dead_owner(other) && Mapping::clone(rule).extend_with(next)
        };
        let mut joined = Vec::new();
        for range in rules.chunk_by(goes_on).filter(|range| range.len() >= FEWEST_RULES_IN_A_RANGE) {
            let ports = range.iter().map(|(rule, _)| rule.ports()).reduce(PortRange::widened_to);
            joined.extend(range.iter().map(|(_, claim)| (claim.resource.key(), ports)));
        }
        for (key, ports) in joined {
            self.claims.entry(key).and_modify(|claim| claim.leak = ports);
        }
    }

    /// Returns the leaks. A claim stays in its own, or a range's sockets would each be announced when its rule goes.
    pub(super) fn assign_claims_to_leaks(&mut self) -> BTreeSet<PortRange> {
        let leak_for = |claim: &Claim| {
            let own = claim.resource.ports();
            let others = self.claims_on(own.first_port());
            let others = others.filter(|other| other.is_leaked() && other.same_dead_owner(claim));
            let mut leaks = others.map(|other| other.leak.unwrap_or(other.resource.ports()));
            let range = leaks.find(|ports| ports.has_several());
            range.filter(|_| !own.has_several() && !self.leaks.contains_key(&own)).unwrap_or(own)
        };
        let leaks: Vec<Option<PortRange>> = (self.claims())
            .map(|claim| claim.is_leaked().then(|| claim.leak.unwrap_or_else(|| leak_for(claim))))
            .collect();
        self.claims.values_mut().zip(&leaks).for_each(|(claim, leak)| claim.leak = *leak);
        leaks.into_iter().flatten().collect()
    }

    fn end_leak(&mut self, mut record: LeakRecord) -> Option<LedgerChange> {
        record.claims.sort_by_key(|claim| claim.resource.precedence());
        let summary = self.summarise(record.ports, record.leak, &record.claims.iter().collect::<Vec<_>>())?;
        let past = PastLeak {
            id: summary.id(),
            kind: summary.kind,
            protocol: record.ports.protocol,
            port: record.ports.first,
            range: Span::of(record.ports),
            owner: summary.owner.cloned(),
            since: summary.since.timestamp(),
            until: self.look.started.timestamp(),
        };
        self.past_leaks.truncate(MAX_PAST_LEAKS - 1);
        self.past_leaks.push_front(past);
        Some(Change::LeakEnded(Box::new(record)))
    }

    /// Keeps the ages of past leaks right if the wall clock has been set since the last look.
    pub(super) fn follow_clock(&mut self, now: Moment) {
        let (before, after) = (self.look.started, self.look.started.as_of(now));
        let step = after.unix_millis.checked_signed_diff(before.unix_millis).unwrap_or(0);
        let moved =
            |time: Timestamp| Timestamp::from_unix_millis(time.unix_millis().saturating_add_signed(step));
        for past in self.past_leaks.iter_mut().filter(|_| step != 0) {
            past.since = moved(past.since);
            past.until = moved(past.until);
        }
    }

    /// In the order in which traffic meets them.
    pub fn claims_of_leak(&self, ports: PortRange) -> Vec<&Claim> {
        let mut claims: Vec<&Claim> =
            self.claims_in(ports).filter(|claim| claim.leak == Some(ports)).collect();
        claims.sort_by_key(|claim| claim.resource.precedence());
        claims
    }

    /// `claims` are in the order in which traffic meets them.
    pub fn summarise<'a>(
        &'a self,
        ports: PortRange,
        leak: OpenLeak,
        claims: &[&'a Claim],
    ) -> Option<LeakSummary<'a>> {
        let first = claims.first()?;
        // A rule that names nobody is still its proxy's container's.
        let named =
            claims.iter().filter(|claim| claim.same_dead_owner(first)).find_map(|claim| self.owner_of(claim));
        let misrouted = claims.iter().find_map(|claim| self.runs.get(claim.attribution.misroutes_to?));
        Some(LeakSummary {
            ports,
            leaked_ports: claims.iter().map(|claim| claim.resource.ports()).collect(),
            kind: claims.iter().filter_map(|claim| claim.attribution.kind).min()?,
            began: leak.since,
            since: leak.since.as_of(self.look.started),
            owner: self.owner_of(first).or(named),
            holder: claims
                .iter()
                .find_map(|claim| claim.resource.holders().first())
                .map(|holder| holder.comm.as_str()),
            blocking: self.is_blocking(leak, claims),
            blocked: self.blocked_by(claims),
            turned_away: self.turned_away_by(ports, leak),
            misroutes_to: misrouted.map(|run| &run.owner),
        })
    }

    /// A live claim whose traffic this dead owner's claim takes.
    pub fn shadowed_by(&self, stale: &Claim) -> Option<&Claim> {
        let ports = stale.resource.ports();
        let live = self.claims_in(ports).filter(|claim| claim.is_live() && stale.reservation().is_none());
        let mut shared = live.filter_map(|claim| claim.resource.ports().shared_with(ports));
        shared.find_map(|shared| self.shadowed_on(shared.first_port(), stale))
    }

    fn shadowed_on(&self, port: Port, stale: &Claim) -> Option<&Claim> {
        let address = stale.resource.address();
        let rivals = || {
            self.claims_on(port).filter(move |claim| {
                claim.is_live()
                    && match (&claim.resource, &stale.resource) {
                        // Sockets on one address share a port only by SO_REUSEPORT, and then share its traffic.
                        (Resource::Socket(_), Resource::Socket(socket)) => {
                            addresses_overlap(claim.resource.address(), address)
                                && (socket.listening || socket.protocol == Protocol::Udp)
                        }
                        (Resource::Socket(socket), _) => socket_covers(socket.address.ip(), address),
                        _ => addresses_overlap(claim.resource.address(), address),
                    }
            })
        };
        let beats_it = |claim: &Claim| {
            claim.resource.precedence() < stale.resource.precedence()
                && (claim.resource.address().is_unspecified() || claim.resource.address() == address)
        };
        if rivals().any(beats_it) {
            return None;
        }
        rivals()
            .filter(|claim| claim.resource.precedence() >= stale.resource.precedence())
            .min_by_key(|claim| claim.resource.precedence())
    }
}
