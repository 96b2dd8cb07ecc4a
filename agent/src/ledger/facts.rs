//! What the other rooms may read of the ledger.

use std::collections::{BTreeMap, BTreeSet};

use super::{Ledger, Policy, Runs};
use crate::model::*;

impl Ledger {
    pub fn node(&self) -> &str {
        &self.node
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// The start of the last look.
    pub fn now(&self) -> Moment {
        self.look.started
    }

    pub fn runs(&self) -> &Runs {
        &self.runs
    }

    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.claims.values()
    }

    pub fn claims_on(&self, port: Port) -> impl Iterator<Item = &Claim> {
        self.claims.range(ClaimKey::all_on(port)).map(|(_, claim)| claim)
    }

    pub fn leaks(&self) -> &BTreeMap<Port, OpenLeak> {
        &self.leaks
    }

    /// The newest first.
    pub fn past_leaks(&self) -> impl Iterator<Item = &PastLeak> {
        self.past_leaks.iter()
    }

    pub fn sources(&self) -> &BTreeMap<String, Health> {
        &self.health
    }

    pub fn run_of(&self, claim: &Claim) -> Option<&Run> {
        self.runs.get(claim.attribution.ownership.run()?)
    }

    pub fn owner_of(&self, claim: &Claim) -> Option<&Owner> {
        Some(&self.run_of(claim)?.owner)
    }

    pub fn is_owned_by(&self, claim: &Claim, name: &str) -> bool {
        self.owner_of(claim).is_some_and(|owner| owner.answers_to(name))
    }

    /// All that is known of a container that an event names.
    pub fn identify(&self, container: &Owner) -> Owner {
        self.runs.of(&container.id).next().map_or(container, |(_, run)| &run.owner).clone()
    }

    /// The ports that a question is about.
    pub fn ports_of(&self, subject: &Subject) -> BTreeSet<Port> {
        match subject {
            Subject::Port(pattern) => pattern.ports().collect(),
            Subject::Container(name) => self
                .claims()
                .filter(|claim| self.is_owned_by(claim, name))
                .map(|claim| claim.resource.port())
                .collect(),
        }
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

    pub fn is_down(&self, source: &str) -> bool {
        self.health.get(source).is_some_and(|health| health.failure.is_some())
    }

    /// Whether a whole class of claims, or a rule, is out of sight.
    pub fn is_blind(&self) -> bool {
        let complete = self.look.complete;
        !(complete.processes && complete.sockets && complete.forwards && complete.flows)
            || [source::PROCESSES, source::SOCKETS, source::NAT].into_iter().any(|name| self.is_down(name))
            || self.health.get(source::NAT).is_some_and(|health| !health.unreadable.is_empty())
    }
}
