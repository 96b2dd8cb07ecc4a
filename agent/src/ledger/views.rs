//! The ledger's answers to questions.

use std::collections::BTreeMap;

use super::Ledger;
use super::claim::{Claim, Standing, Thing};
use crate::model::{
    Answer, BlindSpot, ClaimReport, Health, Holder, Owner, Port, Ports, Process, Protocol, Query, SCHEMA,
    Scan, State, Subject, Time, source,
};
use crate::text;

pub(super) fn holder(process: &Process) -> Holder {
    Holder { pid: process.key.pid, comm: process.comm.clone(), unit: process.unit.clone() }
}

impl Ledger {
    /// Only a look that began at `fresh_since` or later can give a plan.
    pub fn answer(&self, query: &Query, fresh_since: Time) -> Answer {
        let node = self.node.clone();
        match query {
            Query::Scan => Answer::Scan(self.scan()),
            Query::Ports => Answer::Ports(Ports {
                schema: SCHEMA,
                node,
                ports: self.claims.values().map(|claim| self.report_claim(claim)).collect(),
                blind_spots: self.blind_spots(),
            }),
            Query::Why { subject: Subject::Container(name), .. }
                if !self.runs.iter().any(|(_, run)| run.owner.answers_to(name)) =>
            {
                let names = self.runs.iter().flat_map(|(_, run)| [&run.owner.name, &run.owner.pod]).flatten();
                Answer::NoSuchContainer {
                    nearest: text::nearest(name, names.map(String::as_str)).map(str::to_owned),
                }
            }
            Query::Why { subject, connections } => Answer::Why(self.story(subject, connections)),
            Query::Plan(subject) => Answer::Plans { node, plans: self.plans(subject, fresh_since) },
            Query::Health => Answer::Health { node, sources: self.sources().cloned().collect() },
        }
    }

    pub fn scan(&self) -> Scan {
        let list = |is_wanted: fn(&Claim) -> bool| -> Vec<ClaimReport> {
            self.claims
                .values()
                .filter(|claim| is_wanted(claim))
                .map(|claim| self.report_claim(claim))
                .collect()
        };
        let unknown = list(|claim| claim.state == State::Unknown);
        Scan {
            schema: SCHEMA,
            node: self.node.clone(),
            leaks: self.leaks.keys().filter_map(|port| self.leak(*port)).collect(),
            blind: self.is_blind() || !unknown.is_empty(),
            unknown,
            releasing: list(|claim| claim.state == State::Releasing),
            ignored: list(|claim| claim.ignored_by.is_some()),
            blind_spots: self.blind_spots(),
            ports_checked: self.port_states().len(),
        }
    }

    pub fn node(&self) -> &str {
        &self.node
    }

    pub fn sources(&self) -> impl Iterator<Item = &Health> {
        self.health.values()
    }

    /// Each taken port, with the worst state among its claims.
    pub fn port_states(&self) -> BTreeMap<Port, State> {
        let mut states = BTreeMap::new();
        for (key, claim) in &self.claims {
            let state = states.entry(key.port).or_insert(claim.state);
            *state = claim.state.max(*state);
        }
        states
    }

    /// All that is known of a container that an event names.
    pub fn identify(&self, container: &Owner) -> Owner {
        self.runs.of(&container.id).next().map_or(container, |(_, run)| &run.owner).clone()
    }

    /// The container that a port's sockets are held for.
    pub fn owner_of_port(&self, port: Port) -> Option<&Owner> {
        self.claims_on(port)
            .filter(|claim| matches!(claim.thing, Thing::Socket(_)))
            .find_map(|claim| self.owner_of(claim))
    }

    pub(super) fn owner_of(&self, claim: &Claim) -> Option<&Owner> {
        Some(&self.runs.get(claim.finding.standing.run()?)?.owner)
    }

    pub(super) fn is_down(&self, source: &str) -> bool {
        self.health.get(source).is_some_and(|health| health.failure.is_some())
    }

    /// Whether a whole class of claims, or a rule, is out of sight.
    pub(super) fn is_blind(&self) -> bool {
        let complete = self.look.complete;
        !(complete.processes && complete.sockets && complete.forwards && complete.flows)
            || [source::PROCESSES, source::SOCKETS, source::NAT].into_iter().any(|name| self.is_down(name))
            || self.health.get(source::NAT).is_some_and(|health| !health.unreadable.is_empty())
    }

    pub(super) fn blind_spots(&self) -> Vec<BlindSpot> {
        const SHOWN: usize = 3;
        let mut spots = Vec::new();
        for health in self.health.values() {
            let more = health.unreadable.len().checked_sub(SHOWN).filter(|more| *more > 0);
            let reasons = (health.failure.iter().chain(health.unreadable.iter().take(SHOWN)).cloned())
                .chain(more.map(|more| format!("and {more} more that cannot be read")));
            spots.extend(reasons.map(|reason| BlindSpot { source: health.source.clone(), reason }));
        }
        spots
    }

    pub(super) fn report_claim(&self, claim: &Claim) -> ClaimReport {
        let (port, finding) = (claim.thing.port(), &claim.finding);
        let run = finding.standing.run().and_then(|key| self.runs.get(key));
        let reason = match (&finding.standing, claim.ignored_by) {
            (_, Some(setting)) => Some(format!("ignored by {setting}")),
            (Standing::Unknown(reason), _) => Some(reason.clone()),
            _ if claim.state == State::Unknown => {
                Some(finding.doubt.clone().unwrap_or_else(|| "the last look was not complete".to_owned()))
            }
            _ => None,
        };
        let (listening, rule, target) = match &claim.thing {
            Thing::Socket(socket) => {
                ((port.protocol == Protocol::Tcp).then_some(socket.listening), None, finding.target)
            }
            Thing::Forward(forward) => (None, Some(forward.rule.place.clone()), Some(forward.mapping.target)),
            Thing::Flows(flows) => (None, None, Some(flows.mapping.target)),
        };
        ClaimReport {
            protocol: port.protocol,
            port: port.number,
            state: claim.state,
            reason,
            r#type: claim.thing.claim_type(),
            address: claim.thing.address(),
            target,
            owner: run.map(|run| run.owner.clone()),
            owner_died: run
                .and_then(|run| run.witnessed_death())
                .map(|at| self.look.started.at(at).rfc3339()),
            holders: claim.thing.holders().iter().map(|process| holder(process)).collect(),
            listening,
            rule,
            evidence: finding.evidence.to_string(),
        }
    }
}
