//! Holds the advice that a command prints to the checks of `reclaim`, but for those that send a packet.

use crate::model::{ClaimReport, ClaimType, Intent, Leak, Mapping, Object, Refusal};
use crate::reclaim::veto::Veto;
use crate::report;
use crate::settings::Settings;

pub fn vet(settings: &Settings, leaks: &mut [Leak]) {
    let mut leaks = Vec::from_iter(leaks.iter_mut().filter(|leak| leak.remedy.reclaimable));
    let veto = Veto::by_hand(&settings.engines, false);
    let intents = |leak: &&mut Leak| leak.claims.iter().flat_map(|claim| intents(leak, claim)).collect();
    let signs = veto.check(&Vec::from_iter(leaks.iter().map(intents)));
    for (leak, sign) in leaks.iter_mut().zip(signs) {
        if let Some(sign) = sign {
            leak.remedy = report::veto::withheld(&report::veto::refusal(&sign, leak.key()), leak.key());
        }
    }
}

pub fn withhold_all(leaks: &mut [Leak], refusal: &Refusal) {
    for leak in leaks.iter_mut().filter(|leak| leak.remedy.reclaimable) {
        leak.remedy = report::veto::withheld(refusal, leak.key());
    }
}

fn intents(leak: &Leak, claim: &ClaimReport) -> Vec<Intent> {
    let objects = match (claim.r#type, claim.target) {
        (ClaimType::Forward | ClaimType::Conntrack, Some(target)) => vec![Object::Traffic(Mapping {
            more_ports: claim.ports().more_ports,
            has_one_target: claim.range.is_some_and(|range| range.one_target),
            ..Mapping::new(claim.protocol, (claim.address, claim.port).into(), target)
        })],
        _ => claim.holders.iter().map(|holder| Object::Process(holder.pid)).collect(),
    };
    let owner = claim.owner.as_ref().or(leak.owner.as_ref()).map(|owner| &owner.id);
    objects.into_iter().map(|object| Intent { object, owner: owner.cloned() }).collect()
}
