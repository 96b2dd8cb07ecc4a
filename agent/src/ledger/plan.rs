//! The narrowest way to free a leaked port.

use std::collections::BTreeSet;

use super::Ledger;
use super::claim::{Claim, Thing};
use crate::model::{
    Dialect, Kind, Mapping, Operation, Plan, Port, Process, Protocol, Refusal, Remedy, Runtime, Step, Subject,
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

    /// One plan for each leaked port; if there is none, a refusal for each port that is taken.
    pub(super) fn plans(&self, subject: &Subject) -> Vec<Plan> {
        let rank = |port: &Port| (self.leaks.contains_key(port), self.claims_on(*port).next().is_some());
        let ports = self.ports_of(subject);
        let worst = ports.iter().map(rank).max();
        let most = if worst == Some((false, false)) { 1 } else { MAX_PLANS };
        ports
            .into_iter()
            .filter(|port| Some(rank(port)) == worst)
            .take(most)
            .map(|port| self.plan(port, subject))
            .collect()
    }

    fn plan(&self, port: Port, subject: &Subject) -> Plan {
        let mut leaked = self.leaked_on(port);
        if let Subject::Container(name) = subject {
            leaked.retain(|claim| self.owner_of(claim).is_some_and(|owner| owner.answers_to(name)));
        }
        let refusal = match leaked.is_empty() {
            true => Some(self.refuse_non_leak(port)),
            false => self.refuse_unsafe(&leaked).or_else(|| self.refuse_collateral(&leaked)),
        };
        Plan {
            port,
            leaked: !leaked.is_empty(),
            owner: leaked.iter().find_map(|claim| self.owner_of(claim)).cloned(),
            steps: if refusal.is_none() { steps(&leaked) } else { Vec::new() },
            notes: if refusal.is_none() { self.notes(port, &leaked) } else { Vec::new() },
            refusal,
        }
    }

    pub(super) fn remedy(&self, kind: Kind, claims: &[&Claim]) -> Remedy {
        if let Some(Refusal { instead, commands, would_stop, .. }) = self.refuse_unsafe(claims) {
            let summary = would_stop.map_or(instead.clone(), |what| format!("{instead}. That stops {what}"));
            return Remedy { summary, commands, reclaimable: false };
        }
        let has_rule = claims.iter().any(|claim| matches!(claim.thing, Thing::Forward(_)));
        let summary = match kind {
            Kind::OrphanedProxy if has_rule => "End the orphaned proxy and delete its rule",
            Kind::OrphanedProxy => "End the orphaned proxy",
            Kind::SurvivingProcess | Kind::InheritedSocket => "End the process that outlived its container",
            Kind::StaleForward => "Delete the stale rule",
            Kind::StaleConntrack => "Delete the stale conntrack entries",
        };
        let mut commands: Vec<String> = Vec::new();
        for command in steps(claims).into_iter().flat_map(|step| step.commands) {
            if !commands.contains(&command) {
                commands.push(command);
            }
        }
        Remedy { summary: summary.to_owned(), commands, reclaimable: true }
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

/// Rules go first, so that nothing makes new flows once the old ones are deleted.
fn steps(leaked: &[&Claim]) -> Vec<Step> {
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
