//! Why `reclaim` will not act, and what a person can do in its place.

use super::Reporter;
use super::claim_types::recorded;
use super::evidence::stray_holder;
use crate::ledger::state::{Claim, Obstacle, Protection, Resource, Run};
use crate::model::text::{count, shell_word};
use crate::model::{Breakage, Keeper, Owner, Port, Process, Refusal, Role, State};
use crate::profiles;
use crate::profiles::profile::{Fix, Part};

fn refusal(reason: impl Into<String>, instead: &str, commands: &[&str]) -> Refusal {
    let commands = commands.iter().map(|command| (*command).to_owned()).collect();
    Refusal { reason: reason.into(), instead: instead.to_owned(), commands, would_stop: None }
}

fn stopping(what: impl Into<String>, refusal: Refusal) -> Refusal {
    Refusal { would_stop: Some(what.into()), ..refusal }
}

fn with_fix(reason: String, Fix { summary, commands, would_stop }: Fix) -> Refusal {
    Refusal { reason, instead: summary, commands, would_stop }
}

fn by_hand(port: Port, reason: String) -> Refusal {
    refusal(reason, "Read the plan, and carry it out yourself", &[&format!("portleak reclaim {port}")])
}

fn unconfirmed(reason: &str) -> Refusal {
    refusal(
        format!("it is not a confirmed leak: {reason}"),
        "See what portleak cannot see",
        &["portleak doctor"],
    )
}

impl Reporter<'_> {
    pub(super) fn refusal(self, port: Port, obstacle: Obstacle) -> Refusal {
        match obstacle {
            Obstacle::NoLeak(claim) => self.no_leak(port, claim),
            Obstacle::StaleLook => unconfirmed("the look is stuck, so what is known may be out of date"),
            Obstacle::IncompleteLook => unconfirmed("the last look was not complete"),
            Obstacle::Doubted(doubt) => unconfirmed(&self.doubt(doubt)),
            Obstacle::DeathUnseen => by_hand(port, "nothing witnessed its owner's death".to_owned()),
            Obstacle::KindIsManual(kind) => {
                by_hand(port, format!("it is not switched on for {}", kind.name()))
            }
            Obstacle::NoWitness(claim) => {
                let reason = format!(
                    "nobody saw its owner die, and it leads to something alive: {}",
                    self.evidence(claim)
                );
                let mut refusal =
                    refusal(reason, "If nobody has added this forward on purpose, remove it by hand", &[]);
                if let Resource::Forward(forward) = &claim.resource {
                    refusal.commands.clone_from(&forward.rule.delete_commands);
                }
                stopping("the traffic that it carries", refusal)
            }
            Obstacle::SuccessorStarting(proxy) => refusal(
                format!("a container that is starting may need the same rule: {}", self.evidence(proxy)),
                "Wait, and try again",
                &[],
            ),
            Obstacle::SupervisorStopped(shim) => refusal(
                format!("the dead container's shim, pid {shim}, is stopped, and its engine waits for it"),
                &format!(
                    "Let the container's stopped shim {shim} go on, so that its engine finishes the teardown"
                ),
                &[&format!("kill -CONT {shim}")],
            ),
            Obstacle::InFlight => {
                let reason =
                    "no process holds the socket: it is in flight in a Unix socket that nobody has read";
                let instead = "Find the Unix socket with a queue, and restart its process";
                stopping("that process", refusal(reason, instead, &["ss -xap | awk '$3 > 0'"]))
            }
            Obstacle::Protected(holder, protection) => self.protected(holder, protection),
            Obstacle::KeptBy(keeper, claim) => self.kept_by(keeper, claim),
            Obstacle::Reserved(reservation) => {
                let reason =
                    format!("{}, and portleak never edits an engine's records", recorded(reservation));
                with_fix(reason, self.release(reservation))
            }
            Obstacle::DaemonUnheard => refusal(
                "Docker has restarted, and has not yet shown whether it has taken the port again",
                "Wait until Docker answers, and try again",
                &["portleak doctor"],
            ),
            Obstacle::LostForward(fault) if fault.kind == Breakage::Unreachable => with_fix(
                format!("it is no leak: {}", self.symptom(fault)),
                Fix {
                    summary: "See what stops its clients".to_owned(),
                    commands: vec![format!("portleak why {}", fault.ports)],
                    would_stop: None,
                },
            ),
            Obstacle::LostForward(fault) => with_fix(
                format!("it is no leak, and portleak writes no rules: {}", self.symptom(fault)),
                self.republish(fault),
            ),
            Obstacle::AlsoServes(other) => {
                let (port, state, evidence) =
                    (other.resource.ports(), other.state.name(), self.evidence(other));
                let reason =
                    format!("the same process or rule also serves {port}, which is {state}: {evidence}");
                let instead = format!("End what serves both ports by hand, if {port} is not needed");
                stopping(
                    format!("port {port} too"),
                    refusal(reason, &instead, &[&format!("portleak why {}", port.first_port())]),
                )
            }
        }
    }

    fn kept_by(self, keeper: Keeper, claim: &Claim) -> Refusal {
        let leaked = self.ledger.claims_in(claim.resource.ports()).filter(|other| other.leak == claim.leak);
        let commands = leaked.flat_map(|other| match &other.resource {
            Resource::Forward(forward) if forward.rule.keeper == Some(keeper) => {
                &forward.rule.delete_commands[..]
            }
            _ => &[],
        });
        match keeper {
            Keeper::Firewalld => Refusal {
                commands: commands.cloned().collect(),
                ..refusal(
                    "the rule is in firewalld's table, which only firewalld may change",
                    "Have firewalld delete the rule",
                    &[],
                )
            },
            Keeper::Cilium => with_fix(
                "the entry is in Cilium's maps, which only its agent may change".to_owned(),
                profiles::cilium::restart(self.ledger.node()),
            ),
        }
    }

    /// `verb` is one that Docker's and Podman's command lines share.
    pub(super) fn engine_command(self, run: &Run, verb: &str) -> Option<String> {
        let plain = format!(
            "{} {verb} {}",
            profiles::of(run.owner.runtime?).client?,
            shell_word(run.owner.short_id())
        );
        Some(self.ledger.tool_of(Some(run)).command(&plain))
    }

    fn stop_owner(self, claim: &Claim, owner: &Owner) -> Option<String> {
        profiles::kubernetes::delete_command(owner)
            .or_else(|| self.engine_command(self.ledger.run_of(claim)?, "stop"))
    }

    pub(super) fn no_leak(self, port: Port, claim: Option<&Claim>) -> Refusal {
        let why = format!("portleak why {port}");
        let why = [why.as_str()];
        let Some(claim) = claim else {
            let reason = match self.ledger.is_blind() {
                true => "nothing that portleak can see takes it, but portleak cannot see everything",
                false => "no socket or rule takes it, so there is nothing to reclaim",
            };
            return refusal(reason, "See what else can make a bind fail", &why);
        };
        match (claim.ignored_by, claim.state, self.ledger.owner_of(claim), claim.resource.holders().first()) {
            (Some(setting), ..) => refusal(
                format!("the {setting} setting keeps it from being judged"),
                "Remove that setting",
                &[],
            ),
            (_, State::Releasing, ..) => {
                let left = self.ledger.seconds_of_grace_left(claim);
                refusal(
                    format!("its owner is dead, but it may yet be released: the grace has {left} s to go"),
                    "Wait, and try again",
                    &why,
                )
            }
            (_, State::Unknown | State::Leaked, ..) => {
                unconfirmed(self.reason(claim).as_deref().unwrap_or("it has another owner"))
            }
            _ if claim.is_of_a_start() => refusal(
                format!("it is no leak: {}", self.evidence(claim)),
                "Wait until the start has ended",
                &why,
            ),
            (.., Some(owner), _) => {
                let reason = format!("it is no leak, because its owner is alive: {}", self.evidence(claim));
                stopping(
                    owner.to_string(),
                    refusal(
                        reason,
                        "Use another port, or stop the owner",
                        self.stop_owner(claim, owner).as_deref().as_slice(),
                    ),
                )
            }
            _ if let Some(child) = stray_holder(claim) => {
                let reason = format!("it is no leak: {child} holds it, a child of a program that has exited");
                let refusal =
                    refusal(reason, "If that process is not needed, end it", &[&end_holders(claim)]);
                stopping(format!("{child} and whatever else it serves"), refusal)
            }
            (.., Some(holder)) if holder.role != Role::ServiceManager => {
                let reason = format!("it is no leak: {holder} holds it, and is alive outside any container");
                with_holder(holder, "stop", reason, "Use another port, or stop the holder")
            }
            _ => refusal(format!("it is no leak: {}", self.evidence(claim)), "Use another port", &why),
        }
    }

    fn protected(self, holder: &Process, protection: Protection) -> Refusal {
        let reason = match protection {
            Protection::ServiceManager => {
                let reason = format!("{holder} is the service manager, which is never signalled");
                let instead = "Find the service whose descriptor store has the socket, and stop it";
                let find = "systemctl show '*.service' --property=Id,NFileDescriptorStore | grep -B1 -A1 'Store=[1-9]'";
                return stopping("that service", refusal(reason, instead, &[find]));
            }
            Protection::Daemon => return self.held_by_daemon(holder),
            Protection::OnlyReceived => {
                format!("{holder} only received the socket, and is not the dead container's process")
            }
            Protection::NotProvenOwn => {
                format!("nothing proves that {holder} was the dead container's process")
            }
            Protection::OtherUser => format!("{holder} belongs to another user than the dead container did"),
        };
        let verb = if holder.unit.is_some() { "restart" } else { "end" };
        with_holder(holder, "restart", reason, &format!("Have {holder} close the socket, or {verb} it"))
    }

    fn held_by_daemon(self, holder: &Process) -> Refusal {
        let running = match holder.role {
            Role::Daemon(_)
                if profiles::daemon(&holder.comm).is_some_and(|(_, it)| it.part == Part::Client) =>
            {
                let reason = format!("{holder} holds it, and every other pod needs that");
                let refusal = with_holder(holder, "restart", reason, &format!("Restart {}", holder.comm));
                return stopping("no container, but no pod starts or stops until it is back", refusal);
            }
            Role::UserForwarder { user } => {
                let reason = format!("{holder} holds it, and all of that user's containers need it");
                let instead = format!(
                    "Stop all the containers of user {user} that are on a bridge network, which ends it"
                );
                return stopping("those containers", refusal(reason, &instead, &[]));
            }
            Role::Daemon(engine) => self.running(engine),
            _ => self.ledger.runs().iter().filter(|(_, run)| run.is_alive() && run.user.is_some()).count(),
        };
        let reason =
            format!("{holder} holds it, and that is the engine's daemon, which every other container needs");
        let instead = if holder.stopped {
            "The daemon is stopped: let it go on, or else restart it"
        } else {
            "Restart the daemon"
        };
        let mut refusal = with_holder(holder, "restart", reason, instead);
        refusal.commands.splice(..0, holder.stopped.then(|| format!("kill -CONT {}", holder.key.pid)));
        stopping(format!("its {}, unless live restore is on", count(running, "running container")), refusal)
    }
}

pub(super) fn end_holders(claim: &Claim) -> String {
    const MOST: usize = 16;
    claim
        .resource
        .holders()
        .iter()
        .take(MOST)
        .fold("kill".to_owned(), |command, it| format!("{command} {}", it.key.pid))
}

/// With the command that stops or restarts a process, and what goes down with it.
fn with_holder(holder: &Process, verb: &str, reason: String, instead: &str) -> Refusal {
    let (command, stops) = match &holder.unit {
        Some(unit) => (format!("systemctl {verb} -- {}", shell_word(unit)), format!("all of {unit}")),
        None => (format!("kill {}", holder.key.pid), format!("{holder} and whatever else it serves")),
    };
    stopping(stops, refusal(reason, instead, &[&command]))
}
