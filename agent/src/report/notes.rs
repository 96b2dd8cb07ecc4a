//! What else someone who asks `why` should know, and the next step where there is no leak.

use std::net::IpAddr;
use std::time::Duration;

use super::Reporter;
use super::evidence::stray_holder;
use super::refusals::end_holders;
use super::why::is_in_the_way;
use crate::ledger::state::{Claim, Fault, Resource, Run};
use crate::model::text::shell_word;
use crate::model::{
    BindFailure, Connection, FailedBind, Owner, PortFacts, PortPattern, Protocol, Role, Subject,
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
        if has(|claim| {
            claim.is_live()
                && claim.resource.holders().iter().any(|holder| holder.role == Role::ServiceManager)
        }) {
            notes.push("To see which socket unit has it: systemctl list-sockets".to_owned());
        }
        if let Some(claim) = claims.iter().find(|claim| stray_holder(claim).is_some()) {
            let end = end_holders(claim);
            notes.push(format!(
                "A child keeps the sockets of the program that started it. If it is not needed: {end}"
            ));
        }
        let leaked: Vec<&Claim> = claims.iter().copied().filter(|claim| claim.is_leaked()).collect();
        // The fix says it all where the engine has a record.
        notes.extend(self.after_reclaim(&leaked).filter(|_| !has(|claim| claim.reservation().is_some())));
        notes.extend(self.other_failures(subject).take(2));
        notes.extend(about_connections(&facts.connections));
        if let Subject::Port(pattern) = subject {
            notes.extend(self.about_addresses(*pattern, facts));
            if claims.is_empty() && pattern.number < facts.first_unprivileged_port {
                notes.push(format!(
                    "Ports below {} take root or CAP_NET_BIND_SERVICE; without, a bind fails with EACCES. The sysctl \
                     net.ipv4.ip_unprivileged_port_start sets that limit.",
                    facts.first_unprivileged_port
                ));
            }
        }
        notes.extend(self.unheard_engine(subject).filter(|_| claims.is_empty()));
        notes.dedup();
        notes
    }

    /// Recent binds that failed although nothing here was in their way.
    fn other_failures(self, subject: &Subject) -> impl Iterator<Item = String> {
        self.ledger.other_failed_binds().filter_map(move |(failure, pid, age)| {
            let FailedBind { port, comm, cause, .. } = failure;
            let container = failure.container.as_ref().map(|container| self.ledger.identify(container));
            (age < RECENT && subject.is_about((*port).into(), container.as_ref())).then_some(())?;
            let of = container.as_ref().map(|container| format!(" of {container}")).unwrap_or_default();
            let (who, ago) = (format!("{comm} {pid}{of}"), age.as_secs());
            // A pod's network outlasts the container that failed in it.
            let place = container.map_or(pid.to_string(), |it| if it.pod.is_some() { it.label() } else { it.short_id().to_owned() });
            Some(match cause {
                BindFailure::NotAllowed => format!("{who} was not allowed to bind {port} {ago} s ago (EACCES)."),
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
        let dual_stack = facts.dual_stack.iter().find(|(own, _)| pattern.overlaps((*own).into()));
        Some(match (dual_stack, pattern.one_address()) {
            (Some((_, true)), _) => {
                format!(
                    "The socket on [::] takes IPv4 too, so a bind to 0.0.0.0:{port} fails unless it sets IPV6_V6ONLY."
                )
            }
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

fn about_connections(connections: &[Connection]) -> Option<String> {
    let Connection { local, accepted, reusable, seconds_left, .. } = connections.first()?;
    let reuse = match (reusable, seconds_left) {
        (Some(true), _) => "A server that sets SO_REUSEADDR can bind it now. Any other has to wait.",
        (Some(false), Some(_)) => {
            "SO_REUSEADDR does not help, since the closed socket had not set it too. Wait, and set it in the server for the next time."
        }
        (Some(false), None) => "SO_REUSEADDR does not help, since this socket has not set it too.",
        (None, _) => "SO_REUSEADDR lets a server bind it only if the socket before it had set that too.",
    };
    Some(match (accepted, seconds_left) {
        (_, Some(_)) => reuse.to_owned(),
        (Some(true), None) => {
            format!("The port is free once that process closes the connection, or ends. {reuse}")
        }
        (_, None) => format!(
            "To keep outgoing connections off it, add {} to the sysctl net.ipv4.ip_local_reserved_ports. {reuse}",
            local.port()
        ),
    })
}
