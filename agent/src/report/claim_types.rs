//! The words for each type of claim and each kind of leak.

use crate::ledger::state::{Claim, Resource};
use crate::model::{
    ClaimReport, ClaimType, Forward, Kept, Kind, Port, Process, Reservation, RuleOwner, State, text,
};

/// What `why` puts before it.
pub fn heading(claim_type: ClaimType) -> &'static str {
    match claim_type {
        ClaimType::Socket => "Socket",
        ClaimType::Forward => "Rule",
        ClaimType::Conntrack => "Flows",
        ClaimType::Reservation => "Record",
    }
}

/// For a table.
pub fn held_by(claim: &ClaimReport) -> String {
    match (&claim.holders[..], claim.r#type, claim.target) {
        ([holder], ..) => [&holder.comm, " ", &holder.pid.to_string()].concat(),
        ([holder, others @ ..], ..) => format!("{} {} +{}", holder.comm, holder.pid, others.len()),
        (_, ClaimType::Forward, Some(target)) => format!("rule to {target}"),
        (_, ClaimType::Forward, None) => format!("rule in {}", claim.rule.as_deref().unwrap_or_default()),
        (_, ClaimType::Conntrack, Some(target)) => format!("flows to {target}"),
        (_, ClaimType::Reservation, _) => "the engine's records".to_owned(),
        _ if claim.state == State::Unknown => "no visible process".to_owned(),
        _ => "no process".to_owned(),
    }
}

/// For the history, where no process is known.
pub fn held_through(claim_type: Option<ClaimType>, target: &str) -> String {
    match claim_type {
        Some(ClaimType::Forward) => format!("a rule to {target}"),
        Some(ClaimType::Conntrack) => format!("flows to {target}"),
        Some(ClaimType::Reservation) => "the engine's records".to_owned(),
        Some(ClaimType::Socket) | None => "a socket without a process".to_owned(),
    }
}

/// The start of a sentence about where its traffic goes.
pub fn what_leads(claim: &Claim, proxy: Option<&Process>) -> String {
    match &claim.resource {
        Resource::Socket(_) => format!("{} forwards", proxy.map(Process::to_string).unwrap_or_default()),
        Resource::Flows(flows) => {
            format!("conntrack pins {}", text::count(flows.entries as usize, "UDP flow"))
        }
        Resource::Reservation(_) => "a record leads".to_owned(),
        Resource::Forward(Forward { rule, .. }) => match &rule.owner {
            Some(RuleOwner::Crio { pod: Some(pod), .. }) => {
                format!("a rule for pod {}/{} in {} forwards", pod.namespace, pod.name, rule.place)
            }
            Some(RuleOwner::Text(id)) => format!("a rule for {id} in {} forwards", rule.place),
            _ => format!("a rule in {} forwards", rule.place),
        },
    }
}

pub fn recorded(Reservation { record, engine, .. }: &Reservation) -> String {
    let network = record.network.as_ref().map(|network| network.name.as_ref().unwrap_or(&network.id));
    let on = network.map(|name| format!(" on the network {name}")).unwrap_or_default();
    let named = record.name.as_ref().map(|name| format!(" {name}")).unwrap_or_default();
    let source = match record.kept {
        Kept::InMemory => "from its memory, though its store no longer has the container".to_owned(),
        Kept::Binding => format!("for a binding{on}, which its store has kept without the container"),
        Kept::Endpoint => {
            format!("for the endpoint{named}{on}, which its store has kept without the container")
        }
        Kept::Sandbox => format!("for the endpoint{named}{on}, which it has not taken down"),
        Kept::Container => "for a dead container that it lists as running".to_owned(),
    };
    format!("{engine} refuses the port {source}")
}

/// What `reclaim` would do about a leak that begins at `port`.
pub fn fix_summary(kind: Kind, port: Port, claims: &[&Claim]) -> &'static str {
    let rules = || claims.iter().filter(|claim| matches!(claim.resource, Resource::Forward(_)));
    let has_rule = rules().next().is_some();
    let has_rule_per_port = rules().any(|rule| rule.resource.ports().first > port.number);
    match kind {
        Kind::OrphanedProxy if has_rule_per_port => "End what holds the ports and delete their rules",
        Kind::OrphanedProxy if has_rule => "End the orphaned proxy and delete its rule",
        Kind::OrphanedProxy => "End the orphaned proxy",
        Kind::SurvivingProcess | Kind::InheritedSocket => "End the process that outlived its container",
        Kind::StaleForward if has_rule_per_port => "Delete the stale rules",
        Kind::StaleForward => "Delete the stale rule",
        Kind::StaleConntrack | Kind::EngineReservation => "Delete the stale conntrack entries",
    }
}
