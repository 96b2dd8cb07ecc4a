//! Whose is a conntrack flow, and is anyone still sending on it?

use std::time::Duration;

use super::claim::{Claim, Finding, Pulse, Standing, Tie};
use super::run::Run;
use super::scene::Scene;
use crate::model::{Flows, Kind, Time};
use crate::text;

/// The kernel reports whole seconds, and reads them some time after the snapshot began.
const TIMER_NOISE: Duration = Duration::from_millis(2500);

pub fn judge(scene: &Scene, claim: &Claim, flows: &Flows) -> Finding {
    let (port, target) = (flows.mapping.port(), flows.mapping.target);
    let did_publish = |run: &Run| {
        run.past_mappings.iter().any(|mapping| mapping.port() == port && mapping.target == target)
            || (run.known_addresses().contains(&target.ip())
                && run.listed_on(port).any(|published| published.container_port == target.port()))
    };
    let siblings = || scene.siblings(port).iter().filter(|sibling| sibling.target == Some(target));
    let is_adopted = siblings().any(|sibling| !sibling.standing.is_dead())
        || scene.publishers(port).any(|(_, run)| run.is_alive() && did_publish(run));
    let standing = match siblings().next() {
        _ if is_adopted => Standing::Unowned,
        _ if claim.finding.standing.is_dead() => claim.finding.standing.clone(),
        Some(sibling) => sibling.standing.clone(),
        // Without a dead publisher, the flow is kube-proxy's or the administrator's.
        None => {
            scene.last_publisher(port, did_publish).map_or(Standing::Unowned, |key| Standing::Dead(Some(key)))
        }
    };
    let tenant = scene.tenants(target.ip()).next();
    let which = tenant.map_or("which no container has".to_owned(), |(_, run)| {
        format!("which now belongs to {}", run.owner)
    });
    let evidence =
        format!("conntrack pins {} to {target}, {which}", text::count(flows.entries as usize, "UDP flow"));
    Finding {
        tie: Tie::Engine,
        kind: Some(Kind::StaleConntrack),
        target: Some(target),
        misroutes_to: scene.receiver(target.ip()),
        ..Finding::new(standing, evidence)
    }
}

/// A packet resets the entry's timer, so it expires later than it was going to.
pub fn take_pulse(last: Option<Pulse>, flows: &Flows, now: Time) -> Pulse {
    let expires = now + Duration::from_secs(flows.seconds_left.into());
    match last {
        None => Pulse { sampled: now, expires, refreshed_after: None },
        Some(last) if expires > last.expires + TIMER_NOISE => {
            Pulse { sampled: now, expires, refreshed_after: Some(last.sampled) }
        }
        // Too close to the last sample to tell.
        Some(last) if now.since(last.sampled) < 2 * TIMER_NOISE => last,
        Some(last) => Pulse { sampled: now, ..last },
    }
}
