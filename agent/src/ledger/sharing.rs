//! What goes with a leak, because it has the same process or the same rule.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Ledger;
use crate::ledger::state::{Claim, Resource};
use crate::model::{Forward, PortRange, ProcessKey, State};

fn is_dead_beyond_doubt(claim: &Claim) -> bool {
    matches!(claim.state, State::Leaked | State::Releasing)
        && claim.attribution.doubt.is_none()
        && !claim.attribution.lacks_witness
}

fn holders_of(claims: &[&Claim]) -> impl Iterator<Item = ProcessKey> {
    claims.iter().flat_map(|claim| claim.resource.holders()).map(|holder| holder.key)
}

impl Ledger {
    /// The claims that share a holder or a rule with these. With a holder, that takes a walk over all claims.
    pub fn going_with(&self, leaked: &[&Claim]) -> Vec<&Claim> {
        let holders = BTreeSet::from_iter(holders_of(leaked));
        let is_theirs = |claim: &&Claim| claim.resource.holders().iter().any(|it| holders.contains(&it.key));
        let held = self.claims().take_while(|_| !holders.is_empty()).filter(is_theirs);
        held.chain(self.of_the_same_rules(leaked)).collect()
    }

    /// One that goes with these, and is not dead beyond doubt. Each leak's advice asks this, so it walks nothing.
    pub fn living_beside(&self, leaked: &[&Claim]) -> Option<&Claim> {
        let by_holder = || {
            let living = self.claims.iter().rev().filter(|(_, claim)| !is_dead_beyond_doubt(claim));
            living
                .flat_map(|(key, claim)| claim.resource.holders().iter().map(|it| (it.key, key.clone())))
                .collect()
        };
        let held =
            holders_of(leaked).filter_map(|key| self.living_by_holder.get_or_init(by_holder).get(&key)).min();
        (held.and_then(|key| self.claim(key)))
            .or_else(|| self.of_the_same_rules(leaked).find(|claim| !is_dead_beyond_doubt(claim)))
    }

    fn of_the_same_rules<'a>(&'a self, leaked: &[&Claim]) -> impl Iterator<Item = &'a Claim> {
        let rules = leaked.iter().filter_map(|claim| match &claim.resource {
            Resource::Forward(forward) => Some(forward),
            _ => None,
        });
        rules.flat_map(|Forward { mapping, rule, .. }| {
            let ports = PortRange::new(mapping.protocol, *rule.ports.start(), *rule.ports.end());
            let is_its = |other: &&Claim| matches!(&other.resource, Resource::Forward(it) if Arc::ptr_eq(&it.rule, rule));
            self.claims_in(ports).filter(is_its)
        })
    }
}
