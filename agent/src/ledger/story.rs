//! The story of one port or one container, for `why`.

use super::Ledger;
use super::claim::{Claim, Standing, Thing};
use crate::model::{
    Connection, Leak, Owner, Port, Protocol, Role, Runtime, SCHEMA, State, Story, Subject, Verdict,
    socket_covers, source,
};
use crate::text::{count, shell_word};

impl Ledger {
    pub(super) fn story(&self, subject: &Subject, connections: &[Connection]) -> Story {
        let ports = self.ports_of(subject);
        let mut claims: Vec<&Claim> = ports.iter().flat_map(|port| self.claims_on(*port)).collect();
        if let Subject::Port(pattern) = subject
            && let Some(address) = pattern.one_address()
        {
            claims.retain(|claim| socket_covers(claim.thing.address(), address));
        }
        claims.sort_by_key(|claim| (claim.thing.port(), claim.thing.precedence()));
        let is_about = |port: Port, owner: Option<&Owner>| match subject {
            Subject::Port(pattern) => pattern.matches(port),
            Subject::Container(name) => owner.is_some_and(|owner| owner.answers_to(name)),
        };
        let leaks: Vec<Leak> = (ports.iter().copied())
            .filter(|port| claims.iter().any(|claim| claim.is_leaked() && claim.thing.port() == *port))
            .filter_map(|port| self.leak(port))
            .collect();
        // The connections that a server has accepted are not what takes its port.
        let is_served = |protocol: Protocol| {
            claims
                .iter()
                .any(|claim| matches!(&claim.thing, Thing::Socket(socket) if socket.protocol == protocol))
        };
        let connections: Vec<Connection> =
            connections.iter().filter(|connection| !is_served(connection.protocol)).cloned().collect();

        let worst = claims.iter().copied().rev().max_by_key(|claim| (claim.state, claim.is_of_a_container()));
        let verdict = match worst.map(|claim| claim.state) {
            Some(State::Leaked) => Verdict::Leaked,
            Some(State::Unknown) => Verdict::Unknown,
            Some(State::Releasing) => Verdict::Releasing,
            Some(State::Healthy) => Verdict::InUse,
            None if !connections.is_empty() => Verdict::InUse,
            None if self.is_blind() => Verdict::Unknown,
            None => Verdict::Free,
        };
        let summary = match (subject, leaks.first(), worst) {
            (Subject::Container(name), ..) => self.summarise_container(name, &leaks, &claims),
            (_, Some(leak), _) => summarise_leak(leak),
            (_, None, Some(claim)) => self.summarise_claim(claim),
            (Subject::Port(pattern), None, None) => match summarise_connections(&connections) {
                Some(what) => format!("Port {pattern} is no leak: {what}."),
                None if self.is_blind() => {
                    format!("Nothing in sight takes port {pattern}, but not all is in sight.")
                }
                None => format!(
                    "Port {pattern} is free: nothing takes it, neither a socket nor a rule nor a connection."
                ),
            },
        };
        let past = self.past_leaks.iter().filter(|past| {
            is_about(Port { number: past.port, protocol: past.protocol }, past.owner.as_ref())
        });
        Story {
            schema: SCHEMA,
            node: self.node.clone(),
            verdict,
            summary,
            notes: self.story_notes(subject, &claims, &connections),
            claims: claims.iter().map(|claim| self.report_claim(claim)).collect(),
            leaks,
            connections,
            conflicts: self.conflicts_on(|port, owner| ports.contains(&port) || is_about(port, owner)),
            recent_leaks: past.cloned().collect(),
            blind_spots: self.blind_spots(),
            blind: self.is_blind() || verdict == Verdict::Unknown,
        }
    }

    fn summarise_claim(&self, claim: &Claim) -> String {
        let port = claim.thing.port();
        let owner = self.owner_of(claim).map_or("its container".to_owned(), Owner::to_string);
        match (claim.state, &claim.finding.standing, claim.thing.holders().first()) {
            (State::Releasing, ..) => {
                let left = self.seconds_of_grace_left(claim);
                format!("Port {port} is being released: {owner} has died, and the grace has {left} s to go.")
            }
            (State::Unknown, ..) => {
                format!(
                    "Port {port} cannot be judged: {}.",
                    self.report_claim(claim).reason.unwrap_or_default()
                )
            }
            _ if claim.ignored_by.is_some() => {
                format!("Port {port} is taken, and an ignore rule keeps it from being judged.")
            }
            (_, Standing::Live(_), _) => {
                format!("Port {port} is in use by {owner}, which is alive. This is no leak.")
            }
            (_, _, Some(holder)) if holder.role != Role::ServiceManager => {
                let unit = holder.unit.as_ref().map(|unit| format!(" of {unit}")).unwrap_or_default();
                format!("Port {port} is in use by {holder}{unit}. This is no leak.")
            }
            _ => format!("Port {port} is in use: {}. This is no leak.", claim.finding.evidence),
        }
    }

    fn summarise_container(&self, name: &str, leaks: &[Leak], claims: &[&Claim]) -> String {
        let runs = || self.runs.iter().rev().map(|(_, run)| run).filter(|run| run.owner.answers_to(name));
        let Some(run) = runs().find(|run| run.is_alive()).or_else(|| runs().next()) else {
            return format!("No container is called {name}.");
        };
        let life = if run.is_alive() { "alive" } else { "dead" };
        let mut ports: Vec<Port> = claims.iter().map(|claim| claim.thing.port()).collect();
        ports.dedup();
        match (leaks, ports.len()) {
            ([leak], _) => summarise_leak(leak),
            ([], 0) => format!("The {} is {life} and takes no port.", run.owner),
            ([], taken) => {
                format!("The {} is {life} and takes {}. None is leaked.", run.owner, count(taken, "port"))
            }
            (leaks, _) => format!("{} of {} are leaked.", count(leaks.len(), "port"), run.owner),
        }
    }

    fn story_notes(&self, subject: &Subject, claims: &[&Claim], connections: &[Connection]) -> Vec<String> {
        let mut notes = Vec::new();
        for claim in claims.iter().filter(|claim| !claim.is_live()) {
            if let Some(live) = self.shadowed_by(claim) {
                let loser = self.owner_of(live).map_or("the live holder".to_owned(), Owner::to_string);
                notes.push(format!(
                    "The stale {} wins: it takes traffic that is meant for {loser}.",
                    claim.thing.claim_type().name()
                ));
            }
        }
        let has = |is_it: fn(&Claim) -> bool| claims.iter().any(|claim| is_it(claim));
        if has(
            |claim| matches!(&claim.thing, Thing::Socket(socket) if socket.protocol == Protocol::Tcp && !socket.listening),
        ) {
            notes.push("The socket is only bound, and not listening: ss -l and netstat do not show it, but other binds fail.".to_owned());
        }
        if has(|claim| {
            claim.is_live() && claim.thing.holders().iter().any(|holder| holder.role == Role::ServiceManager)
        }) {
            notes.push("To see which socket unit has it: systemctl list-sockets".to_owned());
        }
        let leaked: Vec<&Claim> = claims.iter().copied().filter(|claim| claim.is_leaked()).collect();
        notes.extend(self.reservation(&leaked));
        let Subject::Port(pattern) = subject else { return notes };
        if connections.iter().any(|connection| connection.seconds_left.is_none()) {
            notes.push(format!(
                "To keep outgoing connections off it, add {} to the sysctl net.ipv4.ip_local_reserved_ports.",
                pattern.number
            ));
        } else if !connections.is_empty() {
            notes.push(
                "A server that sets SO_REUSEADDR, as the last one must have too, can bind it now.".to_owned(),
            );
        }
        if claims.is_empty() && connections.is_empty() {
            notes.extend(self.docker_reservation(pattern.ports().collect()));
        }
        notes.dedup();
        notes
    }

    /// Docker's allocator refuses a port before any bind, so the kernel knows nothing of it.
    fn docker_reservation(&self, ports: Vec<Port>) -> Option<String> {
        let believer = self.runs.iter().rev().map(|(_, run)| run).find(|run| {
            run.owner.runtime == Some(Runtime::Docker)
                && run.listed_running
                && !run.is_alive()
                && ports.iter().any(|port| run.listed_on(*port).next().is_some())
        });
        match believer {
            Some(run) => Some(format!(
                "Docker says \"port is already allocated\" because it counts it as {}'s, which is dead. To drop that: docker rm -f {}",
                run.owner,
                shell_word(run.owner.short_id())
            )),
            None => self.health.contains_key(source::DOCKER).then(|| {
                "If Docker still says \"port is already allocated\", it has a stale endpoint in its own memory, which the \
                 kernel cannot show. Find it with `docker network inspect NETWORK`, and remove it with `docker network \
                 disconnect -f NETWORK NAME`. If there is none, only a restart of dockerd clears it."
                    .to_owned()
            }),
        }
    }
}

fn summarise_leak(leak: &Leak) -> String {
    let owner = leak.owner_in_words();
    format!("Port {} is leaked ({}): it was taken for {owner}, which is dead.", leak.key(), leak.kind.name())
}

fn summarise_connections(connections: &[Connection]) -> Option<String> {
    if let Some(open) = connections.iter().find(|connection| connection.seconds_left.is_none()) {
        let holder = open
            .holders
            .first()
            .map(|holder| format!(" of {} {}", holder.comm, holder.pid))
            .unwrap_or_default();
        return Some(format!("a connection{holder} to {} has it as its source port", open.peer));
    }
    let longest = connections.iter().filter_map(|connection| connection.seconds_left).max()?;
    Some(format!("closed connections keep it in TIME_WAIT for {longest} s more"))
}
