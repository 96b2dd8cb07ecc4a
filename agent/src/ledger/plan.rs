//! The narrowest way to free a leaked port.

use std::collections::BTreeSet;

use super::Ledger;
use super::claim::{Claim, Thing};
use super::confirm::ConfirmedLeak;
use crate::model::{
    Dialect, Kind, Mapping, Operation, Plan, Port, Process, Protocol, Refusal, Remedy, Runtime, Step,
    Subject, Time, addresses_overlap, socket_covers,
};
use crate::text::{count, shell_word};

/// `reclaim` asks again after each step, and so gets to the rest.
const MAX_PLANS: usize = 100;

impl Ledger {
    /// The ports that a question is about.
    pub(super) fn ports_of(&self, subject: &Subject) -> BTreeSet<Port> {
        match subject {
            Subject::Port(pattern) => pattern.ports().collect(),
            Subject::Container(name) => self.claims_of(name).map(|claim| claim.thing.port()).collect(),
        }
    }

    pub(super) fn claims_of(&self, name: &str) -> impl Iterator<Item = &Claim> {
        self.claims
            .values()
            .filter(move |claim| self.owner_of(claim).is_some_and(|owner| owner.answers_to(name)))
    }

    /// The claims on a port that a question is about.
    fn claims_about(&self, port: Port, subject: &Subject) -> Vec<&Claim> {
        let mut claims: Vec<&Claim> = self.claims_on(port).collect();
        claims.sort_by_key(|claim| claim.thing.precedence());
        let Some(address) = (if let Subject::Port(pattern) = subject { pattern.one_address() } else { None })
        else {
            return claims;
        };
        let is_socket = |claim: &Claim| matches!(claim.thing, Thing::Socket(_));
        let overlaps = |claim: &Claim| addresses_overlap(claim.thing.address(), address);
        // A socket on `::` serves IPv4 too, unless another could be bound there beside it.
        let may_be_dual_stack = !claims.iter().any(|claim| is_socket(claim) && overlaps(claim));
        let covers = |claim: &Claim| is_socket(claim) && socket_covers(claim.thing.address(), address);
        claims.retain(|claim| overlaps(claim) || (may_be_dual_stack && covers(claim)));
        claims
    }

    /// One plan for each leaked port; if there is none, a refusal for each port that is taken.
    pub(super) fn plans(&self, subject: &Subject, fresh_since: Time) -> Vec<Plan> {
        let rank = |port: &Port| {
            let claims = self.claims_about(*port, subject);
            (claims.iter().any(|claim| claim.is_leaked()), !claims.is_empty())
        };
        let ports = self.ports_of(subject);
        let worst = ports.iter().map(rank).max();
        let most = if worst == Some((false, false)) { 1 } else { MAX_PLANS };
        ports
            .into_iter()
            .filter(|port| Some(rank(port)) == worst)
            .take(most)
            .map(|port| self.plan(port, subject, fresh_since))
            .collect()
    }

    fn plan(&self, port: Port, subject: &Subject, fresh_since: Time) -> Plan {
        let claims = self.claims_about(port, subject);
        let mut leaked: Vec<&Claim> = claims.iter().copied().filter(|claim| claim.is_leaked()).collect();
        if let Subject::Container(name) = subject {
            leaked.retain(|claim| self.owner_of(claim).is_some_and(|owner| owner.answers_to(name)));
        }
        let (steps, notes, refusal) = match leaked.is_empty() {
            true => (Vec::new(), Vec::new(), Some(self.refuse_non_leak(port, &claims))),
            false => match self.safe_steps(&leaked, fresh_since) {
                Ok(steps) => (steps, self.notes(port, &leaked), None),
                Err(refusal) => (Vec::new(), Vec::new(), Some(refusal)),
            },
        };
        let owner = leaked.iter().find_map(|claim| self.owner_of(claim)).cloned();
        Plan { port, leaked: !leaked.is_empty(), owner, steps, notes, refusal }
    }

    /// The one way to steps, for `reclaim` and for advice alike.
    fn safe_steps(&self, leaked: &[&Claim], fresh_since: Time) -> Result<Vec<Step>, Refusal> {
        let leak = self.confirm(leaked, fresh_since).map_err(|why| self.refuse_unconfirmed(why))?;
        if let Some(refusal) = self.refuse_unsafe(&leak).or_else(|| self.refuse_collateral(&leak)) {
            return Err(refusal);
        }
        // A live rule to the same target has the same flows.
        let is_shared = |flows: &Mapping| {
            self.claims_on(flows.port())
                .any(|claim| claim.is_live() && claim.finding.target == Some(flows.target))
        };
        let mut steps = steps(&leak);
        steps.retain(|step| !matches!(&step.operation, Operation::DeleteFlows(flows) if is_shared(flows)));
        Ok(steps)
    }

    pub(super) fn remedy(&self, port: Port, kind: Kind, claims: &[&Claim]) -> Remedy {
        let steps = match self.safe_steps(claims, self.look.started.time) {
            Ok(steps) => steps,
            Err(Refusal { instead, would_stop, .. }) => {
                let summary =
                    would_stop.map_or(instead.clone(), |what| format!("{instead}. That stops {what}"));
                let commands = vec![format!("portleak reclaim {port}")];
                return Remedy { summary, commands, by_hand: Vec::new(), reclaimable: false };
            }
        };
        let has_rule = claims.iter().any(|claim| matches!(claim.thing, Thing::Forward(_)));
        let summary = match kind {
            Kind::OrphanedProxy if has_rule => "End the orphaned proxy and delete its rule",
            Kind::OrphanedProxy => "End the orphaned proxy",
            Kind::SurvivingProcess | Kind::InheritedSocket => "End the process that outlived its container",
            Kind::StaleForward => "Delete the stale rule",
            Kind::StaleConntrack => "Delete the stale conntrack entries",
        };
        let mut by_hand: Vec<String> = Vec::new();
        for command in steps.into_iter().flat_map(|step| step.commands) {
            if !by_hand.contains(&command) {
                by_hand.push(command);
            }
        }
        let commands = vec![format!("portleak reclaim {port} --yes")];
        Remedy { summary: summary.to_owned(), commands, by_hand, reclaimable: true }
    }

    /// What goes along with the port, and what the engine will still want done.
    fn notes(&self, port: Port, leaked: &[&Claim]) -> Vec<String> {
        let mut notes = Vec::new();
        let also: BTreeSet<Port> =
            self.going_with(leaked).map(|claim| claim.thing.port()).filter(|other| *other != port).collect();
        if !also.is_empty() {
            let first: Vec<String> = also.iter().take(4).map(Port::to_string).collect();
            let rest = if also.len() > first.len() { ", …" } else { "" };
            notes.push(format!(
                "The same steps touch {} of the dead container: {}{rest}.",
                count(also.len(), "other port"),
                first.join(", ")
            ));
        }
        notes.extend(self.reservation(leaked));
        notes
    }

    /// The claims that share a holder or a rule with these.
    pub(super) fn going_with<'a>(&'a self, leaked: &'a [&Claim]) -> impl Iterator<Item = &'a Claim> {
        let holders: BTreeSet<_> =
            leaked.iter().flat_map(|claim| claim.thing.holders()).map(|holder| holder.key).collect();
        self.claims.values().filter(move |other| match &other.thing {
            Thing::Socket(socket) => socket.holders.iter().any(|holder| holders.contains(&holder.key)),
            Thing::Forward(theirs) => leaked.iter().any(|claim| {
                matches!(&claim.thing, Thing::Forward(ours) if std::sync::Arc::ptr_eq(&ours.rule, &theirs.rule))
            }),
            Thing::Flows(_) => false,
        })
    }

    pub(super) fn reservation(&self, leaked: &[&Claim]) -> Option<String> {
        let engine = leaked.iter().find_map(|claim| claim.finding.engine)?;
        let run = leaked.iter().find_map(|claim| self.runs.get(claim.finding.standing.run()?));
        // By id, because a new container may have the name by now; and never one that runs again.
        let id = run
            .filter(|run| self.runs.live(&run.owner.id).is_none())
            .map(|run| shell_word(run.owner.short_id()));
        match (engine, id) {
            (Runtime::Docker, Some(id)) if run.is_some_and(|run| run.listed_running) => Some(format!(
                "Docker has not noticed the death, and keeps its own reservation of the port. To drop that: docker rm -f {id}"
            )),
            (Runtime::Docker, _) if self.is_down(crate::model::source::DOCKER) => Some(
                "Docker does not answer, and may keep its own reservation of the port. If it stays so: systemctl restart docker"
                    .to_owned(),
            ),
            (Runtime::Podman, Some(id)) => {
                Some(format!("If Podman still lists the container, have it drop its own record: podman rm -f {id}"))
            }
            _ => None,
        }
    }
}

pub(super) fn nothing_to_do(port: Port) -> Remedy {
    let commands = vec![format!("portleak why {port}")];
    Remedy { summary: "Nothing is left to do".to_owned(), commands, by_hand: Vec::new(), reclaimable: false }
}

/// Rules go first, so that nothing makes new flows once the old ones are deleted.
fn steps(leak: &ConfirmedLeak) -> Vec<Step> {
    let leaked = leak.claims();
    let mut steps: Vec<Step> = Vec::new();
    let mut add = |step: Step| {
        if !steps.iter().any(|known| known.operation.same_as(&step.operation)) {
            steps.push(step);
        }
    };
    for claim in leaked {
        if let Thing::Forward(forward) = &claim.thing {
            let Mapping { host, target, .. } = forward.mapping;
            let companions = if forward.rule.dialect == Dialect::Docker {
                ""
            } else {
                ", and any jump or mark that serves only it"
            };
            add(Step {
                operation: Operation::DeleteRule(forward.clone()),
                action: format!(
                    "delete the rule in {} that forwards {host} to {target}{companions}",
                    forward.rule.place
                ),
                commands: forward.rule.delete_commands.clone(),
            });
        }
    }
    // A rule's flows outlive it, whether or not a look has caught them yet.
    for claim in leaked.iter().filter(|claim| !matches!(claim.thing, Thing::Socket(_))) {
        if let Some(mapping) = claim.mapping().filter(|mapping| mapping.protocol == Protocol::Udp) {
            add(delete_flows(mapping));
        }
    }
    for holder in leaked.iter().flat_map(|claim| claim.thing.holders()) {
        add(end_process(holder));
    }
    steps
}

fn end_process(process: &Process) -> Step {
    Step {
        operation: Operation::EndProcess(process.key),
        action: format!("end {process}{}", if process.stopped { ", which is stopped" } else { "" }),
        commands: vec![format!("kill -KILL {}", process.key.pid)],
    }
}

fn delete_flows(mapping: Mapping) -> Step {
    let Mapping { host, target, .. } = mapping;
    let family = if target.is_ipv6() { " -f ipv6" } else { "" };
    let only_to =
        if host.ip().is_unspecified() { String::new() } else { format!(" --orig-dst {}", host.ip()) };
    Step {
        operation: Operation::DeleteFlows(mapping),
        action: format!("delete the conntrack entries that pin {host} to {target}"),
        commands: vec![format!(
            "conntrack -D{family} -p udp{only_to} --orig-port-dst {} --reply-src {} --reply-port-src {}",
            host.port(),
            target.ip(),
            target.port()
        )],
    }
}
