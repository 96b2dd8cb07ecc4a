//! Leaks: all the leaked claims on one port, as one thing with a start and an end.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Ledger;
use super::claim::{Claim, ClaimKey, Thing};
use super::conflicts::count_binds;
use crate::model::{
    Change, Kind, Leak, Moment, Owner, PastLeak, Port, State, Time, addresses_overlap, socket_covers,
};

const MAX_PAST_LEAKS: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenLeak {
    pub since: Moment,
    /// Outlasts the claim that the bind failed on.
    pub blocked_a_bind: bool,
}

/// As much of a leak as the metrics show.
pub struct LeakGauge<'a> {
    pub port: Port,
    pub kind: Kind,
    pub since: Moment,
    pub owner: Option<&'a Owner>,
    pub holder: Option<&'a str>,
    pub blocking: bool,
    pub misroutes_to: Option<&'a Owner>,
}

impl Ledger {
    pub(super) fn update_leaks(&mut self, ended: Vec<Claim>, changes: &mut Vec<Change>) {
        let leaked: BTreeSet<Port> =
            self.claims.iter().filter(|(_, claim)| claim.is_leaked()).map(|(key, _)| key.port).collect();
        for port in &leaked {
            self.join_same_owner(*port);
        }
        for claim in self.claims.values_mut().filter(|claim| claim.state != State::Releasing) {
            changes.extend(count_binds(claim, claim.is_leaked()));
        }

        let mut ended_by_port: BTreeMap<Port, Vec<&Claim>> = BTreeMap::new();
        for claim in &ended {
            ended_by_port.entry(claim.thing.port()).or_default().push(claim);
        }
        let over: Vec<Port> = self.leaks.keys().filter(|port| !leaked.contains(port)).copied().collect();
        for port in over {
            let report = self.report_leak(port, ended_by_port.remove(&port).unwrap_or_default());
            self.leaks.remove(&port);
            let Some(report) = report else { continue };
            self.past_leaks.truncate(MAX_PAST_LEAKS - 1);
            self.past_leaks.push_front(PastLeak {
                id: report.id.clone(),
                kind: report.kind,
                protocol: port.protocol,
                port: port.number,
                owner: report.owner.clone(),
                since: report.since.clone(),
                until: self.look.started.rfc3339(),
            });
            changes.push(Change::LeakEnded(Box::new(Leak {
                remedy: super::plan::nothing_to_do(port),
                ..report
            })));
        }

        for port in leaked {
            let is_new = !self.leaks.contains_key(&port);
            let blocked = self.leaked_on(port).iter().any(|claim| claim.blocked_a_bind);
            let leak = self
                .leaks
                .entry(port)
                .or_insert(OpenLeak { since: self.look.started, blocked_a_bind: false });
            leak.blocked_a_bind |= blocked;
            if is_new && let Some(mut report) = self.leak(port) {
                // An alert may be read hours later, when a pid or a rule has become someone else's.
                report.remedy.by_hand.clear();
                changes.push(Change::LeakStarted(Box::new(report)));
            }
        }
    }

    /// A dead owner's rule need not sit out its longer grace once its proxy has been judged.
    fn join_same_owner(&mut self, port: Port) {
        let leaked = self.leaked_on(port);
        // What came after the death may be a successor's, which leads to the same address.
        let was_there_with = |claim: &Claim, leaked: &Claim| {
            claim.pulse.is_some() || Some(claim.first_seen) <= leaked.suspect_since
        };
        let joins = |claim: &Claim| {
            claim.state == State::Releasing
                && claim.finding.doubt.is_none()
                && claim.pulse.is_none_or(|pulse| pulse.refreshed_after.is_some())
                && self.is_in_full_view(claim)
                && !self.may_be_starting(claim)
                && leaked.iter().any(|other| other.same_dead_owner(claim) && was_there_with(claim, other))
        };
        let joining: Vec<bool> = self.claims_on(port).map(joins).collect();
        for ((_, claim), joins) in self.claims.range_mut(ClaimKey::all_on(port)).zip(joining) {
            if joins {
                claim.state = State::Leaked;
            }
        }
    }

    /// Whether it is a proxy that its engine has only just launched.
    pub(super) fn may_be_starting(&self, claim: &Claim) -> bool {
        let is_young = |launched: Time| self.look.started.time < launched + self.policy.forward_grace;
        claim.state == State::Releasing && claim.finding.launched.is_some_and(is_young)
    }

    /// In the order in which traffic meets them.
    pub(super) fn leaked_on(&self, port: Port) -> Vec<&Claim> {
        let mut claims: Vec<&Claim> = self.claims_on(port).filter(|claim| claim.is_leaked()).collect();
        claims.sort_by_key(|claim| claim.thing.precedence());
        claims
    }

    pub(super) fn leak(&self, port: Port) -> Option<Leak> {
        self.report_leak(port, self.leaked_on(port))
    }

    fn report_leak(&self, port: Port, mut claims: Vec<&Claim>) -> Option<Leak> {
        claims.sort_by_key(|claim| claim.thing.precedence());
        let gauge = self.gauge(port, &claims)?;
        let remedy = self.remedy(port, gauge.kind, &claims);
        // Sockets come first in the report, because the kind is theirs.
        claims.sort_by_key(|claim| std::cmp::Reverse(claim.thing.claim_type()));
        Some(Leak {
            id: format!("{}-{}-{:x}", port.protocol, port.number, gauge.since.unix_millis),
            kind: gauge.kind,
            protocol: port.protocol,
            port: port.number,
            since: gauge.since.rfc3339(),
            owner: gauge.owner.cloned(),
            blocking: gauge.blocking,
            misroutes_to: gauge.misroutes_to.cloned(),
            remedy,
            claims: claims.iter().map(|claim| self.report_claim(claim)).collect(),
        })
    }

    fn gauge<'a>(&'a self, port: Port, claims: &[&'a Claim]) -> Option<LeakGauge<'a>> {
        let leak = self.leaks.get(&port)?;
        let first = claims.first()?;
        // A rule that names nobody is still its proxy's container's.
        let named =
            claims.iter().filter(|claim| claim.same_dead_owner(first)).find_map(|claim| self.owner_of(claim));
        let misrouted = claims.iter().find_map(|claim| self.runs.get(claim.finding.misroutes_to?));
        Some(LeakGauge {
            port,
            kind: claims.iter().filter_map(|claim| claim.finding.kind).min()?,
            since: leak.since,
            owner: self.owner_of(first).or(named),
            holder: claims
                .iter()
                .find_map(|claim| claim.thing.holders().first())
                .map(|holder| holder.comm.as_str()),
            blocking: leak.blocked_a_bind
                || claims.iter().any(|claim| claim.blocked_a_bind || self.shadowed_by(claim).is_some()),
            misroutes_to: misrouted.map(|run| &run.owner),
        })
    }

    pub fn leak_gauges(&self) -> impl Iterator<Item = LeakGauge<'_>> {
        self.leaks.keys().filter_map(|port| self.gauge(*port, &self.leaked_on(*port)))
    }

    /// A live claim whose traffic this dead owner's claim takes.
    pub(super) fn shadowed_by(&self, stale: &Claim) -> Option<&Claim> {
        let address = stale.thing.address();
        let rivals = || {
            self.claims_on(stale.thing.port()).filter(move |claim| {
                claim.is_live()
                    && match (&claim.thing, &stale.thing) {
                        // Sockets on one address share a port only by SO_REUSEPORT, and then share its traffic.
                        (Thing::Socket(_), Thing::Socket(socket)) => {
                            addresses_overlap(claim.thing.address(), address)
                                && (socket.listening || socket.protocol == crate::model::Protocol::Udp)
                        }
                        (Thing::Socket(socket), _) => socket_covers(socket.address.ip(), address),
                        _ => addresses_overlap(claim.thing.address(), address),
                    }
            })
        };
        let beats_it = |claim: &Claim| {
            claim.thing.precedence() < stale.thing.precedence()
                && (claim.thing.address().is_unspecified() || claim.thing.address() == address)
        };
        if rivals().any(beats_it) {
            return None;
        }
        rivals()
            .filter(|claim| claim.thing.precedence() >= stale.thing.precedence())
            .min_by_key(|claim| claim.thing.precedence())
    }
}
