//! UDP flows that began while a rule was away. Only a flow's first packet meets the rules.

use std::collections::BTreeMap;

use super::{is_placeholder, suspect};
use crate::ledger::Ledger;
use crate::ledger::attribution::flows::read_timer;
use crate::ledger::state::{Claim, Fault, FlowTimer, Ownership, Resource, Symptom};
use crate::model::{Breakage, Flows, Mapping, Port, Reach, RunKey, Time, addresses_overlap, socket_covers};

/// What the last search of conntrack found.
#[derive(Default)]
pub struct UntranslatedFlows {
    searched: Option<Time>,
    found: BTreeMap<Mapping, (Flows, FlowTimer)>,
}

impl UntranslatedFlows {
    pub fn take_search(&mut self, found: Vec<Flows>, now: Time) {
        let timed = |flows: Flows| {
            let last = self.found.get(&flows.mapping).map(|(_, timer)| *timer);
            (flows.mapping, (flows, read_timer(last, &flows, now)))
        };
        self.found = found.into_iter().map(timed).collect();
        self.searched = Some(now);
    }

    pub fn was_ever_searched(&self) -> bool {
        self.searched.is_some()
    }

    pub fn was_searched_since(&self, time: Time) -> bool {
        self.searched >= Some(time)
    }
}

impl Ledger {
    pub(super) fn bypassing_flows(&self) -> Vec<Fault> {
        let mut symptoms: BTreeMap<(Port, RunKey), Symptom> = BTreeMap::new();
        for (flows, timer) in self.untranslated.found.values() {
            let Some((key, is_proxied)) = self.bypassed_container(&flows.mapping) else { continue };
            let symptom = symptoms.entry((flows.mapping.first_port(), key)).or_default();
            symptom.flows.push(*flows);
            symptom.is_proxied |= is_proxied;
            symptom.refreshed_after = symptom.refreshed_after.max(timer.refreshed_after);
        }
        let fault = |((port, key), symptom): ((Port, RunKey), Symptom)| {
            suspect(port.into(), Breakage::BypassingFlow, key, symptom)
        };
        symptoms.into_iter().map(fault).collect()
    }

    /// The live container that these flows would reach if they began now, and whether its proxy takes them
    /// meanwhile. Any other socket that takes them may want them.
    fn bypassed_container(&self, flow: &Mapping) -> Option<(RunKey, bool)> {
        let (address, claims) = (flow.host.ip(), || self.claims_on(flow.first_port()));
        let rules = claims().filter_map(|claim| match &claim.resource {
            Resource::Forward(rule) if addresses_overlap(rule.mapping.host.ip(), address) => {
                Some((rule, claim))
            }
            _ => None,
        });
        let (rule, claim) = rules.min_by_key(|(rule, _)| rule.rank)?;
        let Ownership::Live(key) = claim.attribution.ownership else { return None };
        // The kernel forwards nothing that was sent to ::1. The search has left out the senders that the rule spares.
        let would_take_them = match rule.reach {
            Reach::Everyone => address.is_ipv4() || !address.is_loopback(),
            Reach::Outsiders => !address.is_loopback(),
            Reach::SomeSenders | Reach::HostOnly => false,
        };
        let receivers = Vec::from_iter(claims().filter(|claim| {
            claim.is_socket() && socket_covers(claim.resource.address(), address) && !is_placeholder(claim)
        }));
        let is_its_proxy =
            |it: &&Claim| it.attribution.ownership == Ownership::Live(key) && it.attribution.target.is_some();
        (would_take_them && receivers.iter().all(is_its_proxy)).then_some((key, !receivers.is_empty()))
    }
}
