//! Only for tests: a ledger that calls every claim leaked, with a witness, so that the veto stands alone.

use crate::ledger::state::{Attribution, Claim, Evidence, Ownership, Resource};
use crate::model::{Forward, Kind, Owner, RuleOwner};

pub fn accuse(claim: &Claim, sound: Attribution) -> Attribution {
    let named = match &claim.resource {
        Resource::Forward(Forward { rule, .. }) => match &rule.owner {
            Some(RuleOwner::ContainerId(id) | RuleOwner::Text(id)) => {
                Some(Owner::new(id.as_str().into(), None))
            }
            _ => None,
        },
        _ => None,
    };
    let ownership = match (sound.ownership.clone(), sound.evidence.clone()) {
        (Ownership::Live(key), _) => Ownership::Dead(Some(key)),
        (dead, _) if dead.is_dead() => dead,
        (_, Evidence::Starting { container: Some(owner), .. }) => Ownership::Gone(owner),
        _ => named.map_or(Ownership::Dead(None), Ownership::Gone),
    };
    Attribution {
        ownership,
        kind: sound.kind.or(Some(if claim.is_socket() {
            Kind::SurvivingProcess
        } else {
            Kind::StaleForward
        })),
        target: sound.target,
        own_holders: claim.resource.holders().iter().map(|holder| holder.key).collect(),
        ..Attribution::new(
            Ownership::Unowned,
            Evidence::InWords("this build calls everything leaked".to_owned()),
        )
    }
}
