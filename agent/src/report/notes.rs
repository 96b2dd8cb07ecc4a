//! What else someone who asks `why` should know, and the next step where there is no leak.

use std::net::IpAddr;
use std::time::Duration;

use super::Reporter;
use super::evidence::stray_holder;
use super::why::is_in_the_way;
use crate::ledger::state::{Claim, Fault, Resource, Run};
use crate::model::text::shell_word;
use crate::model::{
    BindFailure, Connection, FailedBind, Holder, Owner, PortFacts, PortPattern, Protocol, Role, Subject,
};
use crate::profiles;

const RECENT: Duration = Duration::from_secs(60 * 60);

impl Reporter<'_> {
    pub(super) fn notes(self, subject: &Subject, claims: &[&Claim], facts: &PortFacts) -> Vec<String> {
        let suspected =
            self.ledger.faults().filter(|it| it.since.is_none() && self.ledger.is_about(it, subject));
        let suspicion = |fault: &Fault| {
            format!("Port {} will be called broken if this lasts: {}.", fault.ports, self.symptom(fault))
        };
        let mut notes: Vec<String> = suspected.map(suspicion).collect();
        for claim in claims.iter().filter(|claim| !claim.is_live()) {
            if let Some(live) = self.ledger.shadowed_by(claim) {
                let loser = self.ledger.owner_of(live).map_or("the live holder".to_owned(), Owner::to_string);
                notes.push(format!(
                    "The stale {} wins: it takes traffic that is meant for {loser}.",
                    claim.resource.claim_type().name()
                ));
            }
        }
        let has = |is_it: fn(&Claim) -> bool| claims.iter().any(|claim| is_it(claim));
        if has(
            |claim| matches!(&claim.resource, Resource::Socket(socket) if socket.protocol == Protocol::Tcp && !socket.listening),
        ) {
            notes.push("The socket is only bound, and not listening: ss -l and netstat do not show it, but other binds fail.".to_owned());
        }
        notes.extend(claims.iter().find_map(|claim| self.about_daemon(claim)));
        for claim in claims.iter().filter(|claim| claim.is_live() && stray_holder(claim).is_none()).take(1) {
            // systemd binds through a helper that ends at once.
            let is_other = |binder: &&Holder| {
                claim
                    .resource
                    .holders()
                    .iter()
                    .all(|it| it.comm != binder.comm && it.role != Role::ServiceManager)
            };
            let binder =
                self.ledger.departed_binder(claim).filter(is_other).filter(|_| !claim.is_of_a_container());
            notes.extend(binder.map(|it| format!("{} {} bound it, and has exited.", it.comm, it.pid)));
        }
        let leaked: Vec<&Claim> = claims.iter().copied().filter(|claim| claim.is_leaked()).collect();
        // The fix says it all where the engine has a record.
        notes.extend(self.after_reclaim(&leaked).filter(|_| !has(|claim| claim.reservation().is_some())));
        notes.extend(self.other_failures(subject, facts).take(2));
        notes.extend(about_connections(&facts.connections));
        if let Subject::Port(pattern) = subject {
            notes.extend(self.about_addresses(*pattern, facts));
        }
        notes.extend(self.unheard_engine(subject).filter(|_| claims.is_empty()));
        notes.dedup();
        notes
    }

    /// With two, `docker` may reach the other one.
    fn about_daemon(self, claim: &Claim) -> Option<String> {
        let run = self.ledger.run_of(claim).filter(|_| self.ledger.count_dockers() > 1)?;
        let daemon = self.ledger.tool_of(Some(run)).daemon?;
        let (daemons, pid, socket) = (self.ledger.count_dockers(), daemon.pid, daemon.socket);
        Some(format!(
            "{daemons} Docker daemons run here. The {} is of dockerd {pid}, at {socket}.",
            run.owner
        ))
    }

    /// Recent binds that failed although nothing here was in their way.
    fn other_failures(self, subject: &Subject, facts: &PortFacts) -> impl Iterator<Item = String> {
        self.ledger.other_failed_binds().filter_map(move |(failure, pid, age)| {
            let FailedBind { port, comm, cause, .. } = failure;
            let container = failure.container.as_ref().map(|container| self.ledger.identify(container));
            (age < RECENT && subject.is_about((*port).into(), container.as_ref())).then_some(())?;
            let of = container.as_ref().map(|container| format!(" of {container}")).unwrap_or_default();
            let (who, ago) = (format!("{comm} {pid}{of}"), age.as_secs());
            // A pod's network outlasts the container that failed in it.
            let place = container.map_or(pid.to_string(), |it| if it.pod.is_some() { it.label() } else { it.short_id().to_owned() });
            Some(match cause {
                BindFailure::NotAllowed => {
                    let cause = privileged(port.number, facts).unwrap_or_default();
                    format!("{who} was not allowed to bind {port} {ago} s ago (EACCES). {cause}").trim_end().to_owned()
                }
                BindFailure::NoSuchAddress => {
                    format!("{who} could not bind {port} {ago} s ago: this host did not have the address {}.", failure.address)
                }
                _ => format!(
                    "{who} found {port} in use {ago} s ago, in another network namespace: portleak why {port} --in {}",
                    shell_word(&place)
                ),
            })
        })
    }

    /// How the address of a live socket bears on a bind to another one.
    fn about_addresses(self, pattern: PortPattern, facts: &PortFacts) -> Option<String> {
        let claims: Vec<&Claim> = pattern.ports().flat_map(|port| self.ledger.claims_on(port)).collect();
        let first = claims.first().filter(|_| claims.iter().all(|claim| claim.is_live()))?;
        let (port, address) = (pattern.number, first.resource.address());
        let has = |is_it: fn(IpAddr) -> bool| claims.iter().any(|claim| is_it(claim.resource.address()));
        let failed = self.ledger.failed_binds(|port, _| pattern.overlaps(port.into()));
        let has_failed = |is_ipv4: bool| failed.iter().any(|it| it.address.is_ipv4() == is_ipv4);
        let dual_stack = facts.dual_stack.iter().find(|(own, _)| pattern.overlaps((*own).into()));
        Some(match (dual_stack, pattern.one_address()) {
            (Some((_, true)), _) if pattern.address.is_some_and(|it| it.is_ipv4()) || has_failed(true) => {
                format!(
                    "The socket on [::] takes IPv4 too, so 0.0.0.0:{port} cannot be bound. For both to run, its holder must set IPV6_V6ONLY."
                )
            }
            (Some((_, true)), _) => return None,
            (None, _) if has_failed(false) && !has(|it| it.is_ipv6()) => format!(
                "A bind to [::]:{port} asks for IPv4 too, and so fails. For both to run, that program must set IPV6_V6ONLY."
            ),
            (Some(_), _) if !has(|it| it.is_ipv4()) => {
                format!("The socket on [::] takes only IPv6, so 0.0.0.0:{port} can still be bound.")
            }
            (_, Some(asked))
                if has(|it| it.is_unspecified())
                    && !claims.iter().any(|it| is_in_the_way(it, &pattern, facts)) =>
            {
                let family = if asked.is_ipv4() { "IPv6" } else { "IPv4" };
                format!("The port is taken on every {family} address, which does not include {asked}.")
            }
            (_, Some(asked)) if has(|it| it.is_unspecified()) => {
                format!("The port is taken on every address, and that includes {asked}.")
            }
            _ if has(|it| it.is_unspecified()) || !first.is_socket() => return None,
            _ => {
                let reach = if has(|it| !it.is_loopback()) { "" } else { ", which other hosts cannot reach" };
                let every = if address.is_ipv4() { "0.0.0.0" } else { "[::]" };
                format!(
                    "It is taken only on {address}{reach}. A bind to {every}:{port} fails, and one to another single address works."
                )
            }
        })
    }

    /// An engine that last had the port for a dead container may refuse it, and cannot be asked.
    pub(super) fn unheard_engine(self, subject: &Subject) -> Option<String> {
        let lists_port = |run: &Run| run.listed_ports().any(|it| subject.is_about(it.port().into(), None));
        let mut dead = self.ledger.runs().iter().rev().map(|(_, run)| run).filter(|run| !run.is_alive());
        let run = dead.find(|run| run.engine.listed_running && lists_port(run))?;
        self.still_to_do(profiles::of(run.owner.runtime?), Some(run))
    }
}

pub(super) fn privileged(port: u16, facts: &PortFacts) -> Option<String> {
    let limit = facts.first_unprivileged_port;
    (port < limit).then(|| {
        format!(
            "A port below {limit} takes root or CAP_NET_BIND_SERVICE. To let every user have those from {port} on: \
             sysctl -w net.ipv4.ip_unprivileged_port_start={port}"
        )
    })
}

fn about_connections(connections: &[Connection]) -> Option<String> {
    let Connection { reusable, seconds_left, .. } = connections.first()?;
    let reuse = match (reusable, seconds_left) {
        (Some(true), _) => "A server that sets SO_REUSEADDR can bind it now. Any other has to wait.",
        (Some(false), Some(_)) => {
            "SO_REUSEADDR does not help, since the closed socket had not set it too. Wait, and set it in the server for the next time."
        }
        (Some(false), None) => "SO_REUSEADDR does not help, since this socket has not set it too.",
        (None, _) => "SO_REUSEADDR lets a server bind it only if the socket before it had set that too.",
    };
    Some(match seconds_left {
        Some(_) => reuse.to_owned(),
        None => format!("The port is free once that process closes the connection, or ends. {reuse}"),
    })
}
