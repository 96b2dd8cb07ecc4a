//! Whom a leak hurts, and when it begins to.

use std::collections::BTreeSet;

use super::Ledger;
use crate::ledger::state::{Claim, KnownHarm, LeakRecord, LedgerChange, OpenLeak};
use crate::model::{Blocked, Change, Harm, Owner, Pod, Port, PortRange, Time, socket_covers};

const MAX_BLOCKED: usize = 8;

impl Ledger {
    /// Tells of each leak that has turned harmful, once for each harm. With a port, only of those on it.
    pub(super) fn note_harm(&mut self, port: Option<Port>, changes: &mut Vec<LedgerChange>) {
        let is_asked = |ports: PortRange, leak: &OpenLeak| {
            port.is_none_or(|port| {
                ports.contains(port) && leak.known_harm.is_none_or(|known| !known.blocking)
            })
        };
        let asked = self.leaks.iter().filter(|(ports, leak)| is_asked(**ports, leak));
        for (ports, leak) in Vec::from_iter(asked.map(|(ports, leak)| (*ports, *leak))) {
            let claims = self.claims_of_leak(ports);
            let known = leak.known_harm.unwrap_or_default();
            let now = KnownHarm {
                blocking: known.blocking || self.is_blocking(leak, &claims),
                misrouting: known.misrouting
                    || claims.iter().any(|claim| claim.attribution.misroutes_to.is_some()),
                turning_away: known.turning_away || self.turned_away_by(ports, leak) > 0,
            };
            // A leak's first announcement has the harm that it began with.
            if leak.known_harm.is_some_and(|known| known != now) {
                let harm = match () {
                    _ if now.misrouting != known.misrouting => Harm::Misrouting,
                    _ if now.blocking != known.blocking => Harm::Blocking,
                    _ => Harm::TurningAway,
                };
                let claims = claims.into_iter().cloned().collect();
                changes.push(Change::LeakWorsened(Box::new(LeakRecord { ports, leak, claims }), harm));
            }
            self.leaks.insert(ports, OpenLeak { known_harm: Some(now), ..leak });
        }
    }

    pub(super) fn turned_away_by(&self, ports: PortRange, leak: OpenLeak) -> u64 {
        self.losses.of_leak(ports, leak.since.time, self.look.started.time)
    }

    pub(super) fn is_blocking(&self, leak: OpenLeak, claims: &[&Claim]) -> bool {
        leak.blocked_a_bind
            || claims.iter().any(|claim| claim.blocked_a_bind || self.shadowed_by(claim).is_some())
    }

    /// Those whose traffic these leaked claims take, whose binds they have refused, or whose pod asks for the port.
    pub(super) fn blocked_by(&self, claims: &[&Claim]) -> Vec<Blocked> {
        let mut blocked = BTreeSet::new();
        for claim in claims {
            let shadowed = self.shadowed_by(claim).and_then(|live| self.owner_of(live)).cloned();
            let refused = self.failed_binds.refused_by(claim).filter_map(|(container, time)| {
                Some(self.identify(container)).filter(|owner| !self.pod_has_gone_since(owner, time))
            });
            blocked.extend(shadowed.into_iter().chain(refused).map(|owner| Blocked::from(&owner)));
            blocked.extend(self.pods.iter().filter(|pod| self.waits_for(pod, claim)).map(|pod| Blocked {
                namespace: Some(pod.namespace.clone()),
                pod: Some(pod.name.clone()),
                container: None,
            }));
        }
        blocked.into_iter().take(MAX_BLOCKED).collect()
    }

    /// A list that is older than `time` may never have had the pod.
    fn pod_has_gone_since(&self, owner: &Owner, time: Time) -> bool {
        owner.namespace.is_some()
            && self.pods_listed > Some(time)
            && !self.pods.iter().any(|pod| is_in_pod(owner, pod))
    }

    /// A pod that has the port all the same is blocked only if it is shadowed.
    fn waits_for(&self, pod: &Pod, leaked: &Claim) -> bool {
        let is_its = |owner: &Owner| is_in_pod(owner, pod);
        pod.host_ports.iter().any(|(port, address)| {
            leaked.resource.ports().contains(*port)
                && (address.is_unspecified() || socket_covers(leaked.resource.address(), *address))
                && !self
                    .claims_on(*port)
                    .any(|claim| claim.is_live() && self.owner_of(claim).is_some_and(is_its))
        })
    }
}

fn is_in_pod(owner: &Owner, pod: &Pod) -> bool {
    owner.pod.as_deref() == Some(&pod.name) && owner.namespace.as_deref() == Some(&pod.namespace)
}
