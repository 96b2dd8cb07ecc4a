//! Broken ports, and their fixes, in words.

use super::Reporter;
use super::advice::untranslated_flows_command;
use super::path::headline::fate;
use crate::ledger::state::{Claim, Fault, Resource};
use crate::model::text::count;
use crate::model::{
    Breakage, BrokenPort, Owner, PathCause, PortRange, Protocol, Reach, Remedy, Runtime, Span,
};
use crate::profiles::profile::{Fix, LostRule};
use crate::profiles::{self, kubernetes};

/// What the metrics show of a fault.
pub struct BrokenSummary<'a> {
    pub ports: PortRange,
    pub kind: Breakage,
    pub owner: &'a Owner,
}

impl<'a> Reporter<'a> {
    pub(super) fn broken_summaries(self) -> Vec<BrokenSummary<'a>> {
        let summarise = |fault: &Fault| {
            Some(BrokenSummary { ports: fault.ports, kind: fault.kind, owner: self.owner_at_fault(fault)? })
        };
        self.ledger.broken().filter_map(summarise).collect()
    }

    pub(super) fn owner_at_fault(self, fault: &Fault) -> Option<&'a Owner> {
        Some(&self.ledger.runs().get(fault.run)?.owner)
    }

    pub(super) fn broken_port(self, fault: &Fault) -> Option<BrokenPort> {
        let port = fault.ports.first_port();
        let remedy = match fault.kind {
            Breakage::LostForward => {
                let Fix { summary, commands, would_stop } = self.republish(fault);
                let stops = would_stop.map(|what| format!(". That stops {what}")).unwrap_or_default();
                Remedy { summary: summary + &stops, commands, by_hand: Vec::new(), reclaimable: false }
            }
            Breakage::Unreachable => {
                self.ledger.path_at_fault(fault).and_then(|path| path.remedy.clone()).unwrap_or(Remedy {
                    summary: "Find out what keeps its clients from the server, and restart that if it hangs"
                        .to_owned(),
                    commands: vec![format!("portleak why {port}")],
                    by_hand: Vec::new(),
                    reclaimable: false,
                })
            }
            Breakage::BypassingFlow => Remedy {
                summary: "Delete those conntrack entries, so that their next packets are translated"
                    .to_owned(),
                commands: vec![format!("portleak reclaim {port} --yes")],
                by_hand: fault
                    .symptom
                    .flows
                    .iter()
                    .map(|it| untranslated_flows_command(it.mapping.host))
                    .collect(),
                reclaimable: true,
            },
        };
        Some(BrokenPort {
            kind: fault.kind,
            protocol: port.protocol,
            port: port.number,
            range: Span::of(fault.ports),
            is_one_entry: false,
            owner: self.owner_at_fault(fault)?.clone(),
            since: fault.since?.as_of(self.ledger.now()).timestamp(),
            evidence: self.symptom(fault),
            remedy,
        })
    }

    pub(super) fn symptom(self, fault @ Fault { kind, symptom, ports, run, .. }: &Fault) -> String {
        let owner = self.label(Some(*run));
        if *kind == Breakage::Unreachable {
            return match (self.ledger.path_at_fault(fault), symptom.cause) {
                (Some(path), _) => fate(path),
                (None, Some(PathCause::QueueFull)) => {
                    format!("clients time out: the accept queue of {owner} is full")
                }
                (None, _) => format!("clients of {owner} were being turned away"),
            };
        } else if *kind == Breakage::BypassingFlow {
            let flows = count(symptom.flows.iter().map(|flows| flows.entries as usize).sum(), "UDP flow");
            let fate = match symptom.is_proxied {
                true => format!("reach {owner} only through its proxy, so the sender's address is lost"),
                false => format!("end on the host and never reach {owner}"),
            };
            return format!("conntrack has {flows} from before the rule, whose packets {fate}");
        } else if symptom.lacks_forwarder {
            return format!(
                "its engine publishes it for {owner}, but the process that forwarded it has gone"
            );
        }
        let cause = match (symptom.lacks_jump, symptom.had_rule) {
            (true, _) => format!("no jump leads other hosts' packets to the rule for {owner}"),
            (_, true) => {
                format!("the rule that forwarded it to {owner} has gone, or the jump to that rule has")
            }
            _ => format!(
                "its engine publishes it for {owner}, but no rule that a packet can reach forwards it"
            ),
        };
        let effect = if ports.protocol == Protocol::Tcp { "never accepts" } else { "never reads" };
        match &symptom.idle_holder {
            Some(holder) if holder.stopped => format!("{cause}; {holder} holds the port, and is stopped"),
            Some(holder) => format!("{cause}; {holder} holds the port, and {effect}"),
            None => cause,
        }
    }

    /// What makes the engine write a live container's rules again.
    pub(super) fn republish(self, fault: &Fault) -> Fix {
        let anew = Fix {
            summary: "Have its engine set its network up again, by restarting it".to_owned(),
            commands: Vec::new(),
            would_stop: Some(self.label(Some(fault.run))),
        };
        let Some(owner) = self.owner_at_fault(fault) else { return anew };
        let run = self.ledger.runs().get(fault.run);
        if fault.symptom.lacks_forwarder {
            return Fix {
                summary: "Have its engine start a new forwarder, by restarting it".to_owned(),
                commands: run.and_then(|run| self.engine_command(run, "restart")).into_iter().collect(),
                ..anew
            };
        }
        let is_reachable_rule = |claim: &Claim| matches!(&claim.resource, Resource::Forward(it) if it.rule.maker == owner.runtime && it.reach != Reach::HostOnly && it.mapping.host.is_ipv4());
        let of_engine = |engine: Runtime| {
            let (has_other_rules, running) =
                (self.ledger.claims().any(is_reachable_rule), self.running(engine));
            (profiles::of(engine).republish)(&LostRule {
                owner,
                has_other_rules,
                running,
                tool: self.ledger.tool_of(run),
            })
        };
        kubernetes::republish(owner).or_else(|| of_engine(owner.runtime?)).unwrap_or(anew)
    }
}
