//! Plans, remedies and what was done, in words.

use std::net::SocketAddr;

use super::Reporter;
use super::claim_types::fix_summary;
use crate::ledger::state::{Claim, Decision, Obstacle, Run};
use crate::model::text::{count, shell_word};
use crate::model::{
    Done, Effect, Forward, Kind, Mapping, Operation, Plan, Port, PortIndex, PortRange, PortSet, Protocol,
    Refusal, Remedy, Removed, Reservation, Runtime, Step, Time,
};
use crate::profiles;
use crate::profiles::profile::{Aftermath, Fix, Profile};

/// The JSON repeats a range's remedy for each of its ports.
const MAX_STEPS_BY_HAND: usize = 100;

impl Reporter<'_> {
    pub fn plan(self, Decision { port, ports, leaked, broken, outcome, other_ports }: Decision) -> Plan {
        let owner = leaked.iter().find_map(|claim| self.ledger.owner_of(claim));
        let owner = owner.or_else(|| self.owner_at_fault(broken?)).cloned();
        let plan = Plan {
            port,
            ports,
            leaked: !leaked.is_empty(),
            broken: broken.is_some(),
            owner,
            steps: Vec::new(),
            refusal: None,
            notes: Vec::new(),
            kept_down: if leaked.is_empty() { Vec::new() } else { self.kept_down(ports, &leaked) },
            is_engine_unheard: leaked.iter().any(|claim| {
                claim
                    .attribution
                    .engine
                    .is_some_and(|it| self.ledger.is_silent(it, self.ledger.run_of(claim)))
            }),
        };
        let operations = match outcome {
            Ok(operations) => operations,
            Err(obstacle) => return Plan { refusal: Some(self.refusal(port, obstacle)), ..plan },
        };
        let first: Vec<String> = other_ports.iter().take(4).map(PortRange::to_string).collect();
        let rest = if other_ports.len() > first.len() { ", …" } else { "" };
        let also = format!(
            "The same steps touch {} of the dead container: {}{rest}.",
            count(PortSet::from_iter(other_ports).count(), "other port"),
            first.join(", ")
        );
        let notes =
            (!first.is_empty()).then_some(also).into_iter().chain(self.after_reclaim(&leaked)).collect();
        let by_port: PortIndex<&Claim> =
            leaked.iter().map(|claim| (claim.resource.ports(), *claim)).collect();
        let with_owner = |operation: Operation| {
            let claim = match &operation {
                Operation::DeleteRule(Forward { mapping, .. }) | Operation::DeleteFlows(mapping) => {
                    by_port.on(mapping.first_port()).find(|claim| claim.mapping() == Some(*mapping))
                }
                Operation::EndProcess { key, .. } => {
                    leaked.iter().find(|claim| claim.attribution.own_holders.contains(key))
                }
                Operation::DeleteUntranslatedFlows(_) => None,
            };
            let owner = claim.and_then(|claim| self.ledger.owner_of(claim)).or(plan.owner.as_ref());
            Step { owner: owner.map(|owner| owner.id.clone()), ..step(operation) }
        };
        Plan { steps: operations.into_iter().map(with_owner).collect(), notes, ..plan }
    }

    pub(super) fn remedy(self, port: Port, kind: Kind, claims: &[&Claim]) -> Remedy {
        let reserved = lasting_reservation(claims);
        let planned = (self.planner)(self.ledger, claims, Time::ANY);
        if let Err(obstacle @ Obstacle::SupervisorStopped(_)) = planned {
            let Refusal { instead, commands, .. } = self.refusal(port, obstacle);
            let summary = format!("{instead} ({})", commands.join("; "));
            return Remedy { by_hand: commands, ..only_words(summary, format!("portleak reclaim {port}")) };
        }
        if let Some(reserved) = reserved.filter(|it| planned.is_err() || !it.record.kept.may_be_released()) {
            return only_words(in_one_sentence(self.release(reserved)), format!("portleak reclaim {port}"));
        }
        let operations = match planned {
            Ok(operations) => operations,
            Err(obstacle) => {
                let Refusal { instead, would_stop, .. } = self.refusal(port, obstacle);
                let summary =
                    would_stop.map_or(instead.clone(), |what| format!("{instead}. That stops {what}"));
                return only_words(summary, format!("portleak reclaim {port}"));
            }
        };
        let mut by_hand: Vec<String> = Vec::new();
        if operations.len() <= MAX_STEPS_BY_HAND {
            for command in operations.into_iter().flat_map(|operation| step(operation).commands) {
                if !by_hand.contains(&command) {
                    by_hand.push(command);
                }
            }
        }
        Remedy {
            by_hand,
            reclaimable: true,
            ..only_words(fix_summary(kind, port, claims).to_owned(), format!("portleak reclaim {port} --yes"))
        }
    }

    /// What the engine will still want done.
    pub(super) fn after_reclaim(self, leaked: &[&Claim]) -> Option<String> {
        if leaked.iter().any(|claim| self.ledger.stopped_supervisor(claim).is_some()) {
            return None;
        } else if let Some(reserved) = lasting_reservation(leaked) {
            let fix = in_one_sentence(self.release(reserved));
            return Some(format!(
                "For as long as {} keeps its own record, it refuses the port. {fix}",
                reserved.engine
            ));
        }
        let profile = profiles::of(leaked.iter().find_map(|claim| claim.attribution.engine)?);
        self.still_to_do(profile, leaked.iter().find_map(|claim| self.ledger.run_of(claim)))
    }

    pub(super) fn still_to_do(self, profile: &Profile, run: Option<&Run>) -> Option<String> {
        // By id, because a new container may have the name by now.
        let gone = run.filter(|run| self.ledger.runs().live(&run.owner.id).is_none());
        (profile.after_reclaim)(&Aftermath {
            id: gone.map(|run| shell_word(run.owner.short_id()).into_owned()),
            is_listed_running: run.is_some_and(|run| run.engine.listed_running),
            tool: self.ledger.tool_of(run),
            is_engine_down: profile.runtime.is_some_and(|engine| self.ledger.is_silent(engine, run)),
        })
    }

    /// How many containers root's engine runs.
    pub(super) fn running(self, engine: Runtime) -> usize {
        let is_its = |run: &Run| run.is_alive() && run.user.is_none() && run.owner.runtime == Some(engine);
        self.ledger.runs().iter().filter(|(_, run)| is_its(run)).count()
    }

    /// What makes an engine drop a reservation.
    pub(super) fn release(self, Reservation { record, engine, .. }: &Reservation) -> Fix {
        let run = record.container.as_ref().and_then(|id| self.ledger.runs().of(id).next());
        let tool = self.ledger.tool_of(run.map(|(_, run)| run));
        (profiles::of(*engine).release)(record, self.running(*engine), &tool).unwrap_or_else(|| Fix {
            summary: format!("Restart {engine}"),
            commands: Vec::new(),
            would_stop: None,
        })
    }
}

/// Of a leak's reservations, the one that is least likely to go by itself.
fn lasting_reservation<'a>(claims: &[&'a Claim]) -> Option<&'a Reservation> {
    claims.iter().filter_map(|claim| claim.reservation()).min_by_key(|reservation| reservation.record.kept)
}

fn in_one_sentence(Fix { summary, commands, would_stop }: Fix) -> String {
    let commands = if commands.is_empty() { String::new() } else { format!(" ({})", commands.join("; ")) };
    let stops = would_stop.map(|what| format!(". That stops {what}")).unwrap_or_default();
    format!("{summary}{commands}{stops}")
}

fn only_words(summary: String, command: String) -> Remedy {
    Remedy { summary, commands: vec![command], by_hand: Vec::new(), reclaimable: false }
}

pub fn nothing_to_do(port: Port) -> Remedy {
    only_words("Nothing is left to do".to_owned(), format!("portleak why {port}"))
}

fn step(operation: Operation) -> Step {
    let (action, commands) = match &operation {
        Operation::DeleteRule(Forward { mapping, rule, .. }) => {
            let (host, target) = (mapping.host_in_words(), mapping.target_in_words());
            let dialect = rule.maker.and_then(|maker| profiles::of(maker).dialect.as_ref());
            let is_alone = dialect.is_some_and(|dialect| dialect.iptables_chains.len() == 1);
            let companions = if is_alone { "" } else { ", and any jump or mark that serves only it" };
            (
                format!("delete the rule in {} that forwards {host} to {target}{companions}", rule.place),
                rule.delete_commands.clone(),
            )
        }
        Operation::DeleteFlows(mapping) => {
            let (host, target) = (mapping.host_in_words(), mapping.target_in_words());
            (
                format!("delete the conntrack entries that pin {host} to {target}"),
                vec![flows_command(mapping)],
            )
        }
        Operation::DeleteUntranslatedFlows(host) => (
            format!("delete the conntrack entries for {host} that were never translated"),
            vec![untranslated_flows_command(*host)],
        ),
        Operation::EndProcess { key, comm, is_stopped } => {
            let stopped = if *is_stopped { ", which is stopped" } else { "" };
            (format!("end {comm} {}{stopped}", key.pid), vec![format!("kill -KILL {}", key.pid)])
        }
    };
    Step { operation, owner: None, action, commands }
}

/// An entry that was never translated expects its replies from where the packets were sent.
pub(super) fn untranslated_flows_command(host: SocketAddr) -> String {
    flows_command(&Mapping::new(Protocol::Udp, host, host))
}

fn flows_command(mapping: &Mapping) -> String {
    let (Mapping { host, target, .. }, ports) = (mapping, mapping.ports());
    let family = if target.is_ipv6() { " -f ipv6" } else { "" };
    let only_to =
        if host.ip().is_unspecified() { String::new() } else { format!(" --orig-dst {}", host.ip()) };
    let delete = |port: &str, target_port: &str| {
        let reply = format!("--reply-src {} --reply-port-src {target_port}", target.ip());
        format!("conntrack -D{family} -p udp{only_to} --orig-port-dst {port} {reply}")
    };
    if !ports.has_several() {
        return delete(&host.port().to_string(), &target.port().to_string());
    }
    let target_port = match mapping.has_one_target {
        true => target.port().to_string(),
        false => format!("$((port - {} + {}))", host.port(), target.port()),
    };
    // conntrack takes no range, and fails for a port that has no entry.
    format!(
        "for port in $(seq {} {}); do {} || true; done",
        ports.first,
        ports.last(),
        delete("$port", &target_port)
    )
}

pub fn done(operation: &Operation, effect: &Effect) -> Vec<Done> {
    let what = match (effect, operation) {
        (Effect::DeletedRules(rules, _), _) => {
            let done = |rule: &Removed| Done {
                what: format!("deleted {}", rule.what),
                restore_command: Some(rule.restore_command.clone()),
            };
            return rules.iter().map(done).collect();
        }
        (Effect::DeletedFlows(flows), Operation::DeleteFlows(mapping)) => {
            format!("deleted {} to {}", count(*flows, "UDP flow"), mapping.target_in_words())
        }
        (Effect::DeletedFlows(flows), Operation::DeleteUntranslatedFlows(host)) => {
            format!("deleted {} to {host}", count(*flows, "untranslated UDP flow"))
        }
        (Effect::Ended(Some(signal)), Operation::EndProcess { key, comm, .. }) => {
            format!("ended {comm} {} with {signal}", key.pid)
        }
        (_, Operation::EndProcess { key, comm, .. }) => format!("{comm} {} had already ended", key.pid),
        _ => return Vec::new(),
    };
    vec![Done { what, restore_command: None }]
}
