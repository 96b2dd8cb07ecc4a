//! The narrowest way to free a leaked port.

use std::collections::BTreeSet;

use super::safety;
use crate::ledger::state::{Claim, Decision, Fault, Obstacle, Resource};
use crate::ledger::{ConfirmedBypass, ConfirmedLeak, Ledger};
use crate::model::{
    ClaimType, Kind, Mapping, Operation, Port, PortPattern, PortRange, Protocol, Reservation, Subject, Time,
    addresses_overlap, socket_covers,
};

/// `reclaim` asks again after each step, and so gets to the rest.
pub const MAX_PLANS: usize = 100;
/// Those that only delete rules are carried out together.
const MAX_PLANS_FOR_RULES: usize = 20_000;

/// What `reclaim` is asked for.
pub struct Request<'a> {
    pub subject: &'a Subject,
    pub begun: &'a [PortRange],
    pub automatic: Option<&'a [Kind]>,
}

/// One decision for each leaked port or range; if there is none, one for each port that is taken.
pub fn decide<'a>(ledger: &'a Ledger, request: &Request, fresh_since: Time) -> Vec<Decision<'a>> {
    let mut decisions: Vec<Decision> = Vec::new();
    let (mut known, mut others) = (BTreeSet::new(), 0);
    for subject in single_subjects(ledger, request.subject) {
        if others >= MAX_PLANS || decisions.len() >= MAX_PLANS_FOR_RULES {
            break;
        }
        for decision in decide_single(ledger, &subject, request.begun, fresh_since) {
            let claims = decision.leaked.iter().map(|claim| Some(claim.resource.key())).chain([None]);
            if claims.filter(|claim| known.insert((decision.ports, claim.clone()))).count() > 0 {
                let is_for_rules =
                    decision.outcome.is_ok() && !decision.leaked.iter().any(|it| it.is_socket());
                others += usize::from(!is_for_rules);
                decisions.push(decision);
            }
        }
    }
    for decision in decisions.iter_mut().filter(|decision| decision.outcome.is_ok()) {
        if let Some(Err(obstacle)) =
            request.automatic.map(|kinds| safety::check_automatic(ledger, decision, kinds))
        {
            decision.outcome = Err(obstacle);
        }
    }
    decisions
}

/// A range stands for the leaks and broken ports in it, or for its first port if it has none.
fn single_subjects(ledger: &Ledger, subject: &Subject) -> Vec<Subject> {
    let leaked = || ledger.claims().filter(|claim| claim.is_leaked()).map(|claim| claim.resource.ports());
    let within = |pattern: &PortPattern| {
        let troubled = leaked().chain(ledger.broken().map(|fault| fault.ports));
        let shared = troubled.filter_map(|ports| pattern.ranges().find_map(|own| own.shared_with(ports)));
        let mut found: Vec<PortPattern> = shared
            .map(|ports| PortPattern { address: pattern.address, ..ports.first_port().into() })
            .collect();
        if found.is_empty() {
            found.push(PortPattern { last: pattern.number, ..*pattern });
        }
        found
    };
    let mut patterns: Vec<PortPattern> = match subject {
        Subject::Port(_) | Subject::Container(_) => return vec![subject.clone()],
        Subject::Ports(patterns) => patterns.iter().flat_map(within).collect(),
        Subject::AllLeaks => leaked().map(|ports| ports.first_port().into()).collect(),
    };
    // Each leak once, however many claims it has.
    let mut seen = BTreeSet::new();
    patterns.retain(|pattern| {
        let leaks = pattern.ports().flat_map(|port| ledger.claims_on(port)).filter_map(|claim| claim.leak);
        let leaks = BTreeSet::from_iter(leaks);
        leaks.is_empty() || seen.insert((leaks, pattern.address))
    });
    patterns.into_iter().map(Subject::Port).collect()
}

fn decide_single<'a>(
    ledger: &'a Ledger,
    subject: &Subject,
    begun: &[PortRange],
    fresh_since: Time,
) -> Vec<Decision<'a>> {
    let rank = |port: &Port| {
        let is_leaked = !leaks_about(ledger, *port, subject, begun).is_empty();
        let claims = claims_about(ledger, (*port).into(), subject);
        let has_leak = is_leaked || claims.iter().any(|claim| claim.is_leaked());
        (has_leak, !has_leak && fault_on(ledger, *port, subject).is_some(), is_leaked || !claims.is_empty())
    };
    let mut ports: Vec<Port> = ledger.ports_of(subject).into_iter().map(PortRange::first_port).collect();
    ports.dedup();
    let worst = ports.iter().map(rank).max();
    let most = if worst == Some((false, false, false)) { 1 } else { MAX_PLANS };
    let mut decisions: Vec<Decision> = Vec::new();
    for port in ports.into_iter().filter(|port| Some(rank(port)) == worst) {
        let leaks = leaks_about(ledger, port, subject, begun);
        let is_decided = |leak: &PortRange| {
            let mut earlier = decisions.iter().filter(|decision| decision.ports.covers(*leak));
            earlier.any(|decision| decision.leaked.iter().any(|claim| claim.leak == Some(*leak)))
        };
        if decisions.len() < most && (leaks.is_empty() || !leaks.iter().all(is_decided)) {
            decisions.push(decide_port(ledger, port, subject, &leaks, fresh_since));
        }
    }
    decisions
}

fn decide_port<'a>(
    ledger: &'a Ledger,
    port: Port,
    subject: &Subject,
    leaks: &BTreeSet<PortRange>,
    fresh_since: Time,
) -> Decision<'a> {
    let ports = leaks.iter().copied().fold(port.into(), PortRange::widened_to);
    let mut leaked = claims_about(ledger, ports, subject);
    leaked.retain(|claim| {
        claim.leak.is_some_and(|leak| leaks.contains(&leak)) && is_meant(ledger, claim, subject)
    });
    let broken = fault_on(ledger, port, subject).filter(|_| leaked.is_empty());
    let outcome = match broken {
        Some(fault) => ledger.confirm_bypass(fault, fresh_since).map(|bypass| deletions(&bypass)),
        None if leaked.is_empty() => {
            let claims = claims_about(ledger, ports, subject);
            Err(Obstacle::NoLeak(claims.into_iter().max_by_key(|claim| claim.gravity())))
        }
        None => operations(ledger, &leaked, fresh_since),
    };
    let other_ports = ledger.going_with(&leaked).into_iter().map(|claim| claim.resource.ports());
    let other_ports = other_ports.filter(|other| !ports.covers(*other)).collect();
    Decision { port, ports, leaked, broken, outcome, other_ports }
}

fn fault_on<'a>(ledger: &'a Ledger, port: Port, subject: &Subject) -> Option<&'a Fault> {
    let faults =
        ledger.broken().filter(|fault| fault.ports.contains(port) && ledger.is_about(fault, subject));
    faults.max_by_key(|fault| fault.kind)
}

fn deletions(bypass: &ConfirmedBypass) -> Vec<Operation> {
    bypass.flows().iter().map(|flows| Operation::DeleteUntranslatedFlows(flows.mapping.host)).collect()
}

fn is_meant(ledger: &Ledger, claim: &Claim, subject: &Subject) -> bool {
    !matches!(subject, Subject::Container(name) if !ledger.is_owned_by(claim, name))
}

fn leaks_about(ledger: &Ledger, port: Port, subject: &Subject, begun: &[PortRange]) -> BTreeSet<PortRange> {
    let range = begun.iter().find(|ports| matches!(subject, Subject::Port(_)) && ports.contains(port));
    let claims = claims_about(ledger, range.map_or(port.into(), |ports| *ports), subject).into_iter();
    let leaks = claims.filter(|claim| is_meant(ledger, claim, subject)).filter_map(|claim| claim.leak);
    leaks.filter(|leak| leak.contains(port)).collect()
}

/// The claims on these ports that a question is about.
fn claims_about<'a>(ledger: &'a Ledger, ports: PortRange, subject: &Subject) -> Vec<&'a Claim> {
    let mut claims: Vec<&Claim> = ledger.claims_in(ports).collect();
    claims.sort_by_key(|claim| claim.resource.precedence());
    let Some(address) = (if let Subject::Port(pattern) = subject { pattern.one_address() } else { None })
    else {
        return claims;
    };
    let overlaps = |claim: &Claim| addresses_overlap(claim.resource.address(), address);
    // A socket on `::` serves IPv4 too, unless another could be bound there beside it.
    let may_be_dual_stack = !claims.iter().any(|claim| claim.is_socket() && overlaps(claim));
    let covers = |claim: &Claim| claim.is_socket() && socket_covers(claim.resource.address(), address);
    claims.retain(|claim| overlaps(claim) || (may_be_dual_stack && covers(claim)));
    claims
}

/// The one way to operations, for `reclaim` and for advice alike.
pub fn operations<'a>(
    ledger: &'a Ledger,
    leaked: &[&'a Claim],
    fresh_since: Time,
) -> Result<Vec<Operation>, Obstacle<'a>> {
    let leak = ledger.confirm(leaked, fresh_since)?;
    let reserved = leaked.iter().filter_map(|claim| claim.reservation()).min_by_key(|it| it.record.kept);
    if let Some(shim) = reserved.and(leaked.iter().find_map(|claim| ledger.stopped_supervisor(claim))) {
        return Err(Obstacle::SupervisorStopped(shim));
    }
    // Where the port cannot be had in any case, only traffic that goes astray is a reason to act.
    let is_harmful = leaked.iter().any(|claim| claim.attribution.misroutes_to.is_some());
    let is_of_use = |reserved: &Reservation| {
        leaked.iter().any(|claim| claim.reservation().is_none())
            && (is_harmful || reserved.record.kept.may_be_released())
    };
    match (reserved, safety::check(ledger, &leak)) {
        (Some(reserved), checked) if checked.is_err() || !is_of_use(reserved) => {
            Err(Obstacle::Reserved(reserved))
        }
        (None, Ok(())) if !is_harmful && leaked.iter().any(|claim| ledger.awaits_new_daemon(claim)) => {
            Err(Obstacle::DaemonUnheard)
        }
        (_, checked) => checked.map(|()| operations_for(ledger, &leak)),
    }
}

/// Rules go first, so that nothing makes new flows once the old ones are deleted.
fn operations_for(ledger: &Ledger, leak: &ConfirmedLeak) -> Vec<Operation> {
    let claims = || leak.claims().iter();
    let rules = claims().filter_map(|claim| match &claim.resource {
        Resource::Forward(forward) => Some(Operation::DeleteRule(forward.clone())),
        _ => None,
    });
    // A rule's flows outlive it, whether or not a look has caught them yet. A live rule may have the same ones.
    let is_shared = |flows: &Mapping| {
        ledger.claims_in(flows.ports()).any(|claim| claim.is_live() && claim.shares_target_with(flows))
    };
    let flows = claims().filter(|claim| claim.resource.claim_type() < ClaimType::Socket);
    let flows = flows.filter_map(|claim| claim.mapping());
    let flows = flows.filter(|flows| flows.protocol == Protocol::Udp && !is_shared(flows));
    let ranges: Vec<Mapping> = flows.clone().filter(|flows| flows.ports().has_several()).collect();
    let is_in_a_range =
        |flows: &Mapping| !flows.ports().has_several() && ranges.iter().any(|range| range.carries(flows));
    let flows = flows.filter(|flows| !is_in_a_range(flows)).take(MAX_PLANS).map(Operation::DeleteFlows);
    let holders = claims().flat_map(|claim| claim.resource.holders());
    let holders = holders.map(|holder| Operation::EndProcess {
        key: holder.key,
        comm: holder.comm.clone(),
        is_stopped: holder.stopped,
    });
    let mut known = BTreeSet::new();
    rules.chain(flows).chain(holders).filter(|operation| known.insert(operation.key())).collect()
}
