//! Whose is a conntrack flow, and is anyone still sending on it?

use std::time::Duration;

use super::index::AttributionIndex;
use crate::ledger::state::{Attribution, Basis, Claim, Destination, Evidence, FlowTimer, Ownership, Run};
use crate::model::{Flows, Kind, Time};

/// The kernel reports whole seconds, and reads them some time after the snapshot began.
const TIMER_NOISE: Duration = Duration::from_millis(2500);

/// The first rule that fits decides. The entries belong:
///
/// 1. To nobody, if they lead where a live container, rule or proxy on that port leads. Then they are not
///    listed.
/// 2. To the dead owner that they had at an earlier look.
/// 3. To the dead owner whose rule or proxy on that port leads there.
/// 4. To the dead container that last published the mapping, or else to nobody.
pub fn attribute(index: &AttributionIndex, claim: &Claim, flows: &Flows) -> Attribution {
    let (port, target) = (flows.mapping.first_port(), flows.mapping.target);
    let did_publish = |run: &Run| {
        run.ports.past_mappings.iter().any(|mapping| mapping.target_of(port) == Some(target))
            || (run.has_address(target.ip())
                && run.listed_on(port).any(|published| published.container_port == target.port()))
    };
    let siblings = || index.siblings(port).filter(|sibling| sibling.target_of(port) == Some(target));
    let is_adopted = siblings().any(|sibling| !sibling.ownership.is_dead())
        || index.publishers(port).any(|(_, run)| run.is_alive() && did_publish(run));
    let ownership = match siblings().next() {
        _ if is_adopted => Ownership::Unowned,
        _ if claim.attribution.ownership.is_dead() => claim.attribution.ownership.clone(),
        Some(sibling) => sibling.ownership.clone(),
        // Without a dead publisher, the flow is kube-proxy's or the administrator's.
        None => index
            .last_publisher(port, did_publish)
            .map_or(Ownership::Unowned, |key| Ownership::Dead(Some(key))),
    };
    let to = index
        .containers_at(target.ip())
        .next()
        .map_or(Destination::NoContainer, |(key, _)| Destination::OtherContainer(key));
    Attribution {
        basis: Basis::Engine,
        kind: Some(Kind::StaleConntrack),
        target: Some(target),
        misroutes_to: index.stranger_at(target.ip(), &ownership),
        ..Attribution::new(ownership, Evidence::Leads { proxy: None, to })
    }
}

/// A packet resets the entry's timer, so it expires later than it was going to.
pub fn read_timer(last: Option<FlowTimer>, flows: &Flows, now: Time) -> FlowTimer {
    let expires = now + Duration::from_secs(flows.seconds_left.into());
    match last {
        None => FlowTimer { sampled: now, expires, refreshed_after: None },
        Some(last) if expires > last.expires + TIMER_NOISE => {
            FlowTimer { sampled: now, expires, refreshed_after: Some(last.sampled) }
        }
        // Too close to the last sample to tell.
        Some(last) if now.since(last.sampled) < 2 * TIMER_NOISE => last,
        Some(last) => FlowTimer { sampled: now, ..last },
    }
}
