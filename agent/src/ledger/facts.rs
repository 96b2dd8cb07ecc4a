//! What the other rooms may read of the ledger.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Ledger, Policy, Runs};
use crate::ledger::state::{Claim, ClaimKey, Fault, OpenLeak, Resource, Run};
use crate::model::{
    Health, Mapping, Moment, Owner, PastLeak, Port, PortRange, PortSet, Protocol, RuleOwner, Runtime, State,
    Subject, source,
};
use crate::profiles;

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

    pub fn has_looked(&self) -> bool {
        self.look.is_own
    }

    pub fn runs(&self) -> &Runs {
        &self.runs
    }

    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.claims.values().map(Box::as_ref)
    }

    pub(super) fn claim(&self, key: &ClaimKey) -> Option<&Claim> {
        self.claims.get(key).map(Box::as_ref)
    }

    pub fn count_claims(&self) -> usize {
        self.claims.len()
    }

    pub fn claims_on(&self, port: Port) -> impl Iterator<Item = &Claim> {
        self.claims_in(port.into())
    }

    /// Those that take any of these ports.
    pub fn claims_in(&self, ports: PortRange) -> impl Iterator<Item = &Claim> {
        let earlier =
            self.ranges.iter().filter(move |(own, _)| own.first < ports.first && own.overlaps(ports));
        let within = self.claims.range(ClaimKey::all_from(ports));
        (earlier.filter_map(|(_, key)| self.claim(key))).chain(
            within.filter(move |(key, _)| key.port.protocol == ports.protocol).map(|(_, claim)| &**claim),
        )
    }

    pub fn leaks(&self) -> &BTreeMap<PortRange, OpenLeak> {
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

    /// Whether it is dead, and its container has been started again.
    pub fn runs_again(&self, run: &Run) -> bool {
        !run.is_alive() && self.runs.live(&run.owner.id).is_some()
    }

    pub fn is_owned_by(&self, claim: &Claim, name: &str) -> bool {
        self.owner_of(claim).or(claim.starting_container()).is_some_and(|owner| owner.answers_to(name))
    }

    /// The live container that a rule with this mapping and mark would serve, once it has started.
    pub fn needs_rule(&self, mapping: &Mapping, mark: Option<&RuleOwner>) -> Option<&Owner> {
        let is_named = |run: &Run| match mark {
            Some(RuleOwner::ContainerId(id) | RuleOwner::Text(id)) => *run.owner.id == **id,
            Some(RuleOwner::Crio { hash, .. }) => profiles::crio::names(hash, &run.owner.id, mapping),
            None => false,
        };
        let needs_it = |run: &&Run| {
            run.is_alive()
                && run.is_on_this_network()
                && run.has_address(mapping.target.ip())
                && (run.publishes(mapping) || is_named(run))
                && self.starts.get(&run.owner.id).is_none()
        };
        Some(&self.runs.iter().map(|(_, run)| run).find(needs_it)?.owner)
    }

    /// `None` if the last look could not read the rules.
    pub fn has_rule_for(&self, mapping: &Mapping) -> Option<bool> {
        let is_it =
            |claim: &Claim| matches!(&claim.resource, Resource::Forward(it) if it.mapping.carries(mapping));
        self.look.complete.forwards.then(|| self.claims_in(mapping.ports()).any(is_it))
    }

    /// All that is known of a container that an event names.
    pub fn identify(&self, container: &Owner) -> Owner {
        self.runs.of(&container.id).next().map_or(container, |(_, run)| &run.owner).clone()
    }

    /// The ports that a question is about.
    pub fn ports_of(&self, subject: &Subject) -> BTreeSet<PortRange> {
        match subject {
            Subject::Port(_) | Subject::Ports(_) => {
                subject.patterns().iter().flat_map(|it| it.ranges()).collect()
            }
            Subject::AllLeaks => self.leaks.keys().copied().collect(),
            Subject::Container(name) => {
                let claims = self.claims().filter(|claim| self.is_owned_by(claim, name));
                let broken = self.broken().filter(|fault| self.is_about(fault, subject));
                claims.map(|claim| claim.resource.ports()).chain(broken.map(|fault| fault.ports)).collect()
            }
        }
    }

    pub fn is_about(&self, fault: &Fault, subject: &Subject) -> bool {
        subject.is_about(fault.ports, self.runs.get(fault.run).map(|run| &run.owner))
    }

    /// How many ports are taken, by the worst state among their claims.
    pub fn port_counts(&self) -> BTreeMap<(Protocol, State), usize> {
        let mut counts = BTreeMap::new();
        for protocol in Protocol::ALL {
            // Claims are in order of their first port. For each state: the ports that are as bad or worse.
            let (mut as_bad, mut counted_below) = ([0; 5], [0; 4]);
            for claim in self.claims() {
                let ports = claim.resource.ports();
                let (start, end) = (usize::from(ports.first), usize::from(ports.last()) + 1);
                for state in (0..=claim.state as usize).filter(|_| ports.protocol == protocol) {
                    as_bad[state] += end.saturating_sub(start.max(counted_below[state]));
                    counted_below[state] = end.max(counted_below[state]);
                }
            }
            let exactly = |state: State| as_bad[state as usize] - as_bad[state as usize + 1];
            counts.extend(State::ALL.iter().map(|state| ((protocol, *state), exactly(*state))));
        }
        counts
    }

    pub fn is_down(&self, source: &str) -> bool {
        self.health.get(source).is_some_and(|health| health.failure.is_some())
    }

    /// One daemon may answer while another does not. A run goes by the one that has listed it.
    pub fn is_silent(&self, engine: Runtime, run: Option<&Run>) -> bool {
        let health = profiles::of(engine).source().and_then(|source| self.health.get(source));
        let is_its = |name: &Arc<str>| {
            run.is_none_or(|run| run.engine.listed_by.is_empty() || run.engine.listed_by.contains(name))
        };
        health.is_some_and(|health| health.failure.is_some() && !health.answering.iter().any(is_its))
    }

    /// The ports of the sockets that were left out, because their user or container has too many.
    pub fn unlisted_ports(&self) -> &PortSet {
        &self.look.unlisted_ports
    }

    /// Whether a whole class of claims, or a rule, is out of sight.
    pub fn is_blind(&self) -> bool {
        let complete = self.look.complete;
        !(complete.shows_all_claims() && complete.flows)
            || [source::PROCESSES, source::SOCKETS, source::NAT].into_iter().any(|name| self.is_down(name))
            || self.has_unread_rules()
    }

    pub(super) fn has_unread_rules(&self) -> bool {
        self.look.complete.lacks_cilium
            || self.health.get(source::NAT).is_some_and(|health| !health.unreadable.is_empty())
    }
}
