//! How to have a port that something alive has.

use super::Reporter;
use crate::ledger::state::Claim;
use crate::model::text::shell_word;
use crate::model::{ClaimReport, Explanation, Owner, PortFacts, Refusal, Remedy, Role, SocketUnit, State};

pub fn as_remedy(Refusal { instead, commands, would_stop, .. }: Refusal) -> Remedy {
    let stops = would_stop.map(|what| format!(". That stops {what}")).unwrap_or_default();
    Remedy { summary: instead + &stops, commands: Vec::new(), by_hand: commands, reclaimable: false }
}

impl Reporter<'_> {
    pub(super) fn freeing(self, claim: Option<&Claim>, facts: &PortFacts) -> Option<Remedy> {
        let Some(claim) = claim else { return reserving(facts) };
        let is_plain = claim.state == State::Healthy && claim.ignored_by.is_none() && !claim.is_of_a_start();
        let holder = claim.resource.holders().first().filter(|it| it.role != Role::ServiceManager);
        let can_be_stopped = self.ledger.owner_of(claim).is_some() || holder.is_some();
        let refusal = (is_plain && can_be_stopped)
            .then(|| self.no_leak(claim.resource.ports().first_port(), Some(claim)))?;
        (!refusal.commands.is_empty()).then(|| as_remedy(refusal))
    }
}

/// Only if it was the kernel that picked the port, and would again. The sysctl is one list, so what it has stays.
fn reserving(facts: &PortFacts) -> Option<Remedy> {
    let ephemeral = &facts.ephemeral;
    let port = facts.connections.iter().find(|it| it.accepted != Some(true))?.local.port();
    let is_reserved = ephemeral.reserved.iter().any(|it| (it.number..=it.last).contains(&port));
    ((ephemeral.first..=ephemeral.last).contains(&port) && !is_reserved).then_some(())?;
    let list = Vec::from_iter(ephemeral.reserved.iter().map(ToString::to_string).chain([port.to_string()]));
    Some(Remedy {
        summary: "Keep later outgoing connections off the port. It lasts until a reboot, so set it in /etc/sysctl.d too".to_owned(),
        commands: Vec::new(),
        by_hand: vec![format!("sysctl -w net.ipv4.ip_local_reserved_ports={}", list.join(","))],
        reclaimable: false,
    })
}

/// Stopping only the service would leave the port with systemd, which starts it again.
pub fn of_socket_unit(unit: &SocketUnit, claim: &ClaimReport) -> Refusal {
    let running = unit.service.iter().filter(|_| claim.holders.iter().any(|it| it.pid != 1));
    let units = Vec::from_iter([&unit.name].into_iter().chain(running));
    let quoted = Vec::from_iter(units.iter().map(|name| shell_word(name)));
    Refusal {
        reason: format!("systemd holds it for {}", unit.name),
        instead: "Use another port, or stop the socket unit".to_owned(),
        commands: vec![format!("systemctl stop -- {}", quoted.join(" "))],
        would_stop: Some(Vec::from_iter(units.into_iter().cloned()).join(" and ")),
    }
}

pub fn of_lost_container(owner: &Owner, init: u32, claim: &ClaimReport) -> Refusal {
    let helpers = claim.holders.iter().filter(|it| it.pid != init).map(|it| format!(" {}", it.pid));
    Refusal {
        reason: format!("{owner} still runs, but Podman has lost its run state and can no longer stop it"),
        instead: "End the container's init, and what holds the port for it".to_owned(),
        commands: vec![format!("kill -KILL {init}{}", String::from_iter(helpers))],
        would_stop: Some(owner.to_string()),
    }
}

/// With `is_answer`, the reason is the story's first line.
pub fn add_refusal(story: &mut Explanation, refusal: Refusal, is_answer: bool) {
    match story.claims.first().filter(|_| is_answer) {
        Some(claim) => story.summary = format!("Port {} is in use: {}.", claim.ports(), refusal.reason),
        None => story.notes.insert(0, format!("The port is in use: {}.", refusal.reason)),
    }
    story.remedy = Some(as_remedy(refusal));
}
