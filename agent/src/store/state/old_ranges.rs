//! A migration. 0.1.0 saved a claim and a leak for each port of a rule's range. They become one, so
//! that an upgrade neither repeats the leak nor forgets its owner.

use std::collections::BTreeMap;

use crate::ledger::state::{Claim, Resource, Saved};

pub fn migrate(saved: &mut Saved) {
    saved.claims = join(std::mem::take(&mut saved.claims));
    let mut leaks = BTreeMap::from_iter(std::mem::take(&mut saved.leaks));
    for claim in saved.claims.iter().filter(|claim| claim.leak.is_none()) {
        let ports = claim.resource.ports();
        if let Some(of_first_port) = leaks.get(&ports.first_port().into()).copied() {
            leaks.entry(ports).or_insert(of_first_port);
        }
    }
    saved.leaks = leaks.into_iter().collect();
}

/// `claims` are in order of port.
fn join(claims: Vec<Claim>) -> Vec<Claim> {
    let (mut joined, mut latest_of_rule): (Vec<Claim>, _) = (Vec::new(), BTreeMap::new());
    for claim in claims {
        let Resource::Forward(next) = &claim.resource else {
            joined.push(claim);
            continue;
        };
        let rule = (next.rule.place.clone(), next.rule.text.clone(), next.mapping.host.ip());
        if let Some(range) = latest_of_rule.get(&rule).and_then(|at: &usize| joined.get_mut(*at))
            && (range.state, range.leak, claim.leak) == (claim.state, None, None)
            && let Resource::Forward(forward) = &mut range.resource
            && !next.mapping.ports().has_several()
            && forward.mapping.extend_with(&next.mapping)
        {
            range.blocked_a_bind |= claim.blocked_a_bind;
            continue;
        }
        latest_of_rule.insert(rule, joined.len());
        joined.push(claim);
    }
    joined
}
