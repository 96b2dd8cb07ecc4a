//! What `reclaim` will not do, why, and what a person can do in its place.

use super::Ledger;
use super::claim::{Claim, Standing, Thing};
use super::confirm::{ConfirmedLeak, Unconfirmed};
use crate::model::{Kind, Port, Process, Refusal, Role, Runtime, State};
use crate::text::{count, shell_word};

fn refusal(reason: String, instead: &str, commands: Vec<String>, would_stop: Option<String>) -> Refusal {
    Refusal { reason, instead: instead.to_owned(), commands, would_stop }
}

impl Ledger {
    pub(super) fn refuse_non_leak(&self, port: Port, claims: &[&Claim]) -> Refusal {
        let why = vec![format!("portleak why {port}")];
        let Some(claim) = claims.iter().max_by_key(|claim| (claim.state, claim.is_of_a_container())) else {
            let reason = match self.is_blind() {
                true => "nothing that portleak can see takes it, but portleak cannot see everything",
                false => "no socket or rule takes it, so there is nothing to reclaim",
            };
            return refusal(reason.to_owned(), "See what else can make a bind fail", why, None);
        };
        let evidence = &claim.finding.evidence;
        match (claim.state, claim.ignored_by, &claim.finding.standing, claim.thing.holders().first()) {
            (_, Some(setting), ..) => refusal(
                format!("the {setting} setting keeps it from being judged"),
                "Remove that setting",
                Vec::new(),
                None,
            ),
            (State::Releasing, ..) => {
                let left = self.seconds_of_grace_left(claim);
                let reason =
                    format!("its owner is dead, but it may yet be released: the grace has {left} s to go");
                refusal(reason, "Wait, and try again", why, None)
            }
            (State::Unknown | State::Leaked, ..) => {
                let reason =
                    self.report_claim(claim).reason.unwrap_or_else(|| "it has another owner".to_owned());
                refusal(
                    format!("it is not a confirmed leak: {reason}"),
                    "See what portleak cannot see",
                    vec!["portleak doctor".into()],
                    None,
                )
            }
            (_, _, Standing::Live(key), _) => {
                let owner = self.runs.get(*key).map(|run| run.owner.clone()).unwrap_or_default();
                let command = match (&owner.namespace, &owner.pod, owner.runtime) {
                    (Some(namespace), Some(pod), _) => Some(format!(
                        "kubectl delete pod --namespace={} -- {}",
                        shell_word(namespace),
                        shell_word(pod)
                    )),
                    (.., Some(Runtime::Docker)) => {
                        Some(format!("docker stop {}", shell_word(owner.short_id())))
                    }
                    (.., Some(Runtime::Podman)) => {
                        Some(format!("podman stop {}", shell_word(owner.short_id())))
                    }
                    _ => None,
                };
                let reason = format!("it is no leak, because its owner is alive: {evidence}");
                refusal(
                    reason,
                    "Use another port, or stop the owner",
                    command.into_iter().collect(),
                    Some(owner.to_string()),
                )
            }
            (.., Some(holder)) if holder.role != Role::ServiceManager => {
                let (command, stops) = stop_command(holder, "stop");
                let reason = format!("it is no leak: {holder} holds it, and is alive outside any container");
                refusal(reason, "Use another port, or stop the holder", vec![command], Some(stops))
            }
            _ => refusal(format!("it is no leak: {evidence}"), "Use another port", why, None),
        }
    }

    pub(super) fn refuse_unconfirmed(&self, why: Unconfirmed) -> Refusal {
        let see_doctor = |reason: &str| {
            let reason = format!("it is not a confirmed leak: {reason}");
            refusal(reason, "See what portleak cannot see", vec!["portleak doctor".into()], None)
        };
        match why {
            Unconfirmed::StaleLook => see_doctor("the look is stuck, so what is known may be out of date"),
            Unconfirmed::IncompleteLook => see_doctor("the last look was not complete"),
            Unconfirmed::Doubted(doubt) => see_doctor(doubt),
            Unconfirmed::NoWitness(claim) => refusal(
                format!(
                    "nobody saw its owner die, and it leads to something alive: {}",
                    claim.finding.evidence
                ),
                "If nobody has added this forward on purpose, remove it by hand",
                if let Thing::Forward(forward) = &claim.thing {
                    forward.rule.delete_commands.clone()
                } else {
                    Vec::new()
                },
                Some("the traffic that it carries".to_owned()),
            ),
            Unconfirmed::SuccessorStarting(proxy) => refusal(
                format!("a container that is starting may need the same rule: {}", proxy.finding.evidence),
                "Wait, and try again",
                Vec::new(),
                None,
            ),
        }
    }

    /// Refuses if any one holder may not be signalled, since ending the others would free nothing.
    pub(super) fn refuse_unsafe(&self, leak: &ConfirmedLeak) -> Option<Refusal> {
        leak.claims().iter().find_map(|claim| match &claim.thing {
            Thing::Socket(socket) if socket.holders.is_empty() => Some(refusal(
                "no process holds the socket: it is in flight in a Unix socket that nobody has read"
                    .to_owned(),
                "Find the Unix socket with a queue, and restart its process",
                vec!["ss -xap | awk '$3 > 0'".to_owned()],
                Some("that process".to_owned()),
            )),
            thing => thing.holders().iter().find_map(|holder| self.refuse_to_signal(claim, holder)),
        })
    }

    fn refuse_to_signal(&self, claim: &Claim, holder: &Process) -> Option<Refusal> {
        let (restart, stops) = stop_command(holder, "restart");
        let live_run = holder.container.as_ref().and_then(|id| self.runs.live(id));
        let is_of_live_run =
            live_run.is_some_and(|(_, run)| run.init.is_none_or(|init| init.started <= holder.key.started));
        Some(match &holder.role {
            _ if holder.key.pid == 1 || holder.role == Role::ServiceManager => refusal(
                format!("{holder} is the service manager, which is never signalled"),
                "Find the service whose descriptor store has the socket, and stop it",
                vec!["systemctl show '*.service' --property=Id,NFileDescriptorStore | grep -B1 -A1 'Store=[1-9]'".to_owned()],
                Some("that service".to_owned()),
            ),
            Role::Daemon(_) | Role::PortDriver => {
                let engine = if let Role::Daemon(runtime) = holder.role { Some(runtime) } else { None };
                let is_served = |run: &super::run::Run| engine.map_or(run.user.is_some(), |_| run.owner.runtime == engine);
                let running = self.runs.iter().filter(|(_, run)| run.is_alive() && is_served(run)).count();
                let resume = holder.stopped.then(|| format!("kill -CONT {}", holder.key.pid));
                refusal(
                    format!("{holder} holds it, and that is the engine's daemon, which every other container needs"),
                    if holder.stopped { "The daemon is stopped: let it go on, or else restart it" } else { "Restart the daemon" },
                    resume.into_iter().chain([restart]).collect(),
                    Some(format!("its {}, unless live restore is on", count(running, "running container"))),
                )
            }
            _ => {
                let reason = if !claim.finding.own_holders.contains(&holder.key) || is_of_live_run {
                    match claim.finding.kind == Some(Kind::SurvivingProcess) && holder.isolation.is_some() {
                        true => format!("nothing proves that {holder} was the dead container's process"),
                        false => format!("{holder} only received the socket, and is not the dead container's process"),
                    }
                } else if !self.is_same_user(claim, holder) {
                    format!("{holder} belongs to another user than the dead container did")
                } else {
                    return None;
                };
                let verb = if holder.unit.is_some() { "restart" } else { "end" };
                refusal(reason, &format!("Have {holder} close the socket, or {verb} it"), vec![restart], Some(stops))
            }
        })
    }

    /// Any user can make up a container, so what a user's container has left may cost only that user's
    /// processes. Where the container was never seen, the socket says whose it was.
    fn is_same_user(&self, claim: &Claim, holder: &Process) -> bool {
        let run = claim.finding.standing.run().and_then(|key| self.runs.get(key));
        match (run.filter(|run| run.last_seen.is_some()), &claim.thing, holder.account) {
            (Some(run), ..) if run.user.is_none() => true,
            (Some(run), _, Some(account)) => run.user == Some(account.user),
            (None, Thing::Socket(socket), Some(account)) => {
                socket.uid.map_or(matches!(holder.role, Role::Proxy(_)), |uid| {
                    [0, account.uid, account.user].contains(&uid)
                })
            }
            _ => false,
        }
    }

    /// Refuses to take away a process or a rule that also serves a port that is not dead beyond doubt.
    pub(super) fn refuse_collateral(&self, leak: &ConfirmedLeak) -> Option<Refusal> {
        let is_dead = |claim: &Claim| {
            matches!(claim.state, State::Leaked | State::Releasing)
                && claim.finding.doubt.is_none()
                && !claim.finding.lacks_witness
        };
        let other = self.going_with(leak.claims()).find(|claim| !is_dead(claim))?;
        let port = other.thing.port();
        Some(refusal(
            format!(
                "the same process or rule also serves {port}, which is {}: {}",
                other.state.name(),
                other.finding.evidence
            ),
            &format!("End what serves both ports by hand, if {port} is not needed"),
            vec![format!("portleak why {port}")],
            Some(format!("port {port} too")),
        ))
    }
}

/// The command that stops or restarts a process, and what goes down with it.
fn stop_command(process: &Process, verb: &str) -> (String, String) {
    match &process.unit {
        Some(unit) => (format!("systemctl {verb} -- {}", shell_word(unit)), format!("all of {unit}")),
        None => (format!("kill {}", process.key.pid), format!("{process} and whatever else it serves")),
    }
}
