//! All that is known of one port or one container, for `why`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::Reporter;
use super::evidence::stray_holder;
use super::unmet::own_cause;
use super::words::{dead_owner, ports_are};
use crate::ledger::state::{Claim, ClaimKey, Evidence, Ownership, Resource};
use crate::model::text::count;
use crate::model::{
    Answer, Breakage, BrokenPort, ClaimNote, Conflict, Connection, Explanation, Fate, Leak, Owner, Port,
    PortFacts, PortPattern, PortRange, PortSet, Role, SCHEMA, Span, State, Subject, Unserved, Verdict,
    addresses_overlap,
};

impl Reporter<'_> {
    pub fn why(self, subject: &Subject, facts: &PortFacts) -> Answer {
        // A container that could not start has no run, and is known only by the port that it wanted.
        let mut ports = self.ledger.ports_of(subject);
        let failed = self.ledger.failed_binds(|port, owner| subject.is_about(port.into(), owner));
        let unserved = self.unserved_about(subject);
        if let Subject::Container(name) = subject {
            if failed.is_empty()
                && unserved.is_empty()
                && ports.is_empty()
                && !self.ledger.runs().iter().any(|(_, run)| run.owner.answers_to(name))
            {
                return self.no_such_container(name);
            }
            ports.extend(failed.iter().map(|it| PortRange::new(it.protocol, it.port, it.port)));
            ports.extend(
                unserved
                    .iter()
                    .filter(|it| it.fate == Fate::InUse)
                    .map(|it| PortRange::from(it.wanted.port())),
            );
        }
        let ports = PortSet::from_iter(ports);
        let claims = ports.ranges().iter().flat_map(|ports| self.ledger.claims_in(*ports));
        let claims: BTreeMap<ClaimKey, &Claim> = claims.map(|claim| (claim.resource.key(), claim)).collect();
        let mut claims: Vec<&Claim> = claims.into_values().collect();
        let patterns = subject.patterns();
        claims.retain(|claim| {
            patterns.is_empty() || patterns.iter().any(|pattern| is_in_the_way(claim, pattern, facts))
        });
        claims.sort_by_key(|claim| (port_asked(subject, claim), claim.resource.precedence()));
        let is_about = |ports: PortRange, owner: Option<&Owner>| subject.is_about(ports, owner);
        let leaks: BTreeSet<PortRange> = claims.iter().filter_map(|claim| claim.leak).collect();
        let leaks: Vec<Leak> = leaks.into_iter().filter_map(|ports| self.leak_on(ports)).collect();
        // The connections that a server has accepted are not what takes its port.
        let is_served = |connection: &Connection| {
            let port = Port { number: connection.local.port(), protocol: connection.protocol };
            claims
                .iter()
                .any(|claim| matches!(&claim.resource, Resource::Socket(socket) if socket.port() == port))
        };
        let connections: Vec<Connection> =
            facts.connections.iter().filter(|it| !is_served(it)).cloned().collect();
        let facts = PortFacts { connections: connections.clone(), ..facts.clone() };

        let worst = claims.iter().copied().rev().max_by_key(|claim| claim.gravity());
        let faults = || self.ledger.faults().filter(|fault| self.ledger.is_about(fault, subject));
        let broken: Vec<BrokenPort> = faults().filter_map(|fault| self.broken_port(fault)).collect();
        let is_unlisted = ports.ranges().iter().any(|ports| self.ledger.unlisted_ports().overlaps(*ports));
        let verdict = match self.verdict(worst, &connections) {
            Verdict::Free if faults().next().is_some() => Verdict::InUse,
            Verdict::Free if is_unlisted => Verdict::Unknown,
            verdict => verdict,
        };
        let is_free = verdict == Verdict::Free;
        let own_cause = unserved.iter().find_map(|it| own_cause(it));
        let leading_cause =
            own_cause.clone().filter(|_| is_free || (leaks.is_empty() && subject.patterns().is_empty()));
        let missing = facts.missing_addresses.first().map(|address| lacks_address(subject, *address));
        let last_holder =
            self.ledger.last_holder(|port| subject.patterns().iter().any(|it| it.overlaps(port.into())));
        let last_holder = last_holder.filter(|_| claims.is_empty() && matches!(subject, Subject::Port(_)));
        let mut notes = self.notes(subject, &claims, &facts);
        notes.splice(
            ..0,
            own_cause.filter(|_| leading_cause.is_none()).or(missing.clone().filter(|_| !is_free)),
        );
        notes.extend(last_holder.as_ref().filter(|_| !is_free).map(|last| self.last_holder_in_words(last)));
        let summary = match (subject, leaks.first(), worst) {
            _ if let Some(cause) = leading_cause.or(missing.filter(|_| is_free)) => cause,
            (Subject::Port(pattern), ..) if let Some(last) = last_holder.as_ref().filter(|_| is_free) => {
                format!("Port {pattern} is free. {}", self.last_holder_in_words(last))
            }
            (.., None) if is_unlisted => {
                format!("A socket takes {subject}, and cannot be judged: its user or container has too many.")
            }
            (Subject::Ports(_) | Subject::AllLeaks, ..) => {
                self.summarise_ports(subject, &claims, &connections, verdict)
            }
            (_, None, _) if let Some(broken) = broken.first() => summarise_broken(broken),
            (Subject::Port(_), None, None) if let Some(fault) = faults().next() => {
                format!(
                    "{} published by {}, which is alive.",
                    ports_are(fault.ports),
                    self.label(Some(fault.run))
                )
            }
            (Subject::Container(name), ..) => {
                self.summarise_container(name, &leaks, &claims, &failed, &unserved)
            }
            (_, Some(leak), _) => summarise_leak(leak),
            (_, None, Some(claim)) => self.summarise_claim(port_asked(subject, claim), claim),
            (Subject::Port(pattern), None, None) => self.summarise_unclaimed(*pattern, &connections),
        };
        let past = self.ledger.past_leaks().filter(|past| {
            is_about(
                Span::ports(past.range, Port { number: past.port, protocol: past.protocol }),
                past.owner.as_ref(),
            )
        });
        let explanation = Explanation {
            schema: SCHEMA,
            node: self.ledger.node().to_owned(),
            verdict,
            summary,
            notes,
            unmet: unserved.iter().filter_map(|it| self.unmet(it)).collect(),
            missing_addresses: facts.missing_addresses.clone(),
            last_holder,
            remedy: self.freeing(worst, &facts).filter(|_| match subject {
                Subject::Container(name) => worst.is_some_and(|claim| !self.ledger.is_owned_by(claim, name)),
                _ => matches!(subject, Subject::Port(_)),
            }),
            engine_unheard: claims.is_empty() && self.unheard_engine(subject).is_some(),
            claims: claims.iter().map(|claim| self.claim(claim)).collect(),
            leaks,
            broken,
            paths: Vec::new(),
            turned_away: ports.ranges().iter().flat_map(|ports| self.ledger.turned_away(*ports)).collect(),
            unpublished: Vec::new(),
            connections,
            conflicts: self
                .ledger
                .failed_binds(|port, owner| ports.covers(port) || is_about(port.into(), owner)),
            recent_leaks: past.cloned().collect(),
            blind_spots: self.blind_spots(),
            blind: self.ledger.is_blind() || verdict == Verdict::Unknown,
        };
        Answer::Why(explanation, self.claim_notes(subject, &claims))
    }

    fn verdict(self, worst: Option<&Claim>, connections: &[Connection]) -> Verdict {
        match worst.map(|claim| claim.state) {
            Some(State::Leaked) => Verdict::Leaked,
            Some(State::Unknown) => Verdict::Unknown,
            Some(State::Releasing) => Verdict::Releasing,
            Some(State::Healthy) => Verdict::InUse,
            None if !connections.is_empty() => Verdict::InUse,
            None if self.ledger.is_blind() => Verdict::Unknown,
            None => Verdict::Free,
        }
    }

    fn summarise_ports(
        self,
        subject: &Subject,
        claims: &[&Claim],
        connections: &[Connection],
        verdict: Verdict,
    ) -> String {
        let asked = PortSet::from_iter(self.ledger.ports_of(subject));
        let shared = |ports: PortRange| asked.ranges().iter().filter_map(move |own| own.shared_with(ports));
        let in_state = |state: State| {
            claims.iter().filter(move |claim| claim.state == state).map(|claim| claim.resource.ports())
        };
        let of_connections =
            connections.iter().map(|it| PortRange::new(it.protocol, it.local.port(), it.local.port()));
        let faults = self.ledger.faults().map(|fault| fault.ports);
        let groups: [(&str, Vec<PortRange>); 4] = [
            ("Leaked", in_state(State::Leaked).collect()),
            ("Cannot be judged", in_state(State::Unknown).collect()),
            ("Being released", in_state(State::Releasing).collect()),
            ("In use", in_state(State::Healthy).chain(of_connections).chain(faults).collect()),
        ];
        let sentence = |(label, ports): (&str, Vec<PortRange>)| {
            let ports = PortSet::from_iter(ports.into_iter().flat_map(shared));
            (!ports.is_empty()).then(|| format!("{label}: {ports}."))
        };
        match verdict {
            Verdict::Free => format!("All of the {subject} are free."),
            _ if claims.is_empty() && self.ledger.is_blind() => {
                format!("Nothing in sight takes the {subject}, but not all is in sight.")
            }
            _ => format!(
                "Not all of the {subject} are free. {}",
                Vec::from_iter(groups.into_iter().filter_map(sentence)).join(" ")
            ),
        }
    }

    fn summarise_unclaimed(self, pattern: PortPattern, connections: &[Connection]) -> String {
        match summarise_connections(connections) {
            Some(what) => format!("Port {pattern} is in use: {what}."),
            None if self.ledger.is_blind() => {
                format!("Nothing in sight takes port {pattern}, but not all is in sight.")
            }
            None => format!(
                "Port {pattern} is free: nothing takes it, neither a socket nor a rule nor a connection."
            ),
        }
    }

    fn summarise_claim(self, port: Port, claim: &Claim) -> String {
        let owner =
            claim.attribution.ownership.run().map_or("its container".to_owned(), |run| self.label(Some(run)));
        match (claim.state, &claim.attribution.ownership, claim.resource.holders().first()) {
            (State::Releasing, ..) => {
                let left = self.ledger.seconds_of_grace_left(claim);
                format!("Port {port} is being released: {owner} has died, and the grace has {left} s to go.")
            }
            (State::Unknown, ..) => {
                format!("Port {port} cannot be judged: {}.", self.reason(claim).unwrap_or_default())
            }
            _ if claim.ignored_by.is_some() => {
                format!("Port {port} is taken, and an ignore rule keeps it from being judged.")
            }
            _ if let Evidence::Starting { container, since } = &claim.attribution.evidence => {
                format!("Port {port} is taken for {}.", self.starting(container.as_ref(), *since))
            }
            (_, Ownership::Live(_), _) => {
                format!("Port {port} is in use by {owner}.")
            }
            _ if let Some(child) = stray_holder(claim) => {
                let binder = self
                    .ledger
                    .departed_binder(claim)
                    .map(|it| format!("{} {} bound it and", it.comm, it.pid));
                let binder = binder.unwrap_or("The program that started it".to_owned());
                format!(
                    "Port {port} is in use by {child}, which has inherited the socket. {binder} has exited."
                )
            }
            (_, _, Some(holder)) if holder.role != Role::ServiceManager => {
                let unit = holder.unit.as_ref().map(|unit| format!(" of {unit}")).unwrap_or_default();
                format!("Port {port} is in use by {holder}{unit}.")
            }
            _ => format!("Port {port} is in use: {}.", self.evidence(claim)),
        }
    }

    fn summarise_container(
        self,
        name: &str,
        leaks: &[Leak],
        claims: &[&Claim],
        failed: &[Conflict],
        unserved: &[&Unserved],
    ) -> String {
        let ports: PortSet = claims
            .iter()
            .filter(|claim| self.ledger.is_owned_by(claim, name))
            .map(|claim| claim.resource.ports())
            .collect();
        let refused =
            unserved.iter().find(|it| it.fate == Fate::InUse).map(|it| (&it.container, it.wanted.port()));
        let failed = failed
            .first()
            .and_then(|it| Some((it.container.as_ref()?, Port { number: it.port, protocol: it.protocol })));
        if let Some((container, port)) = refused.or(failed).filter(|_| ports.is_empty()) {
            let now = match claims.iter().copied().max_by_key(|claim| claim.gravity()) {
                _ if let Some(leak) = leaks.first() => summarise_leak(leak),
                Some(claim) => self.summarise_claim(claim.resource.ports().first_port(), claim),
                None => "That port is free now.".to_owned(),
            };
            return format!("The {container} could not have port {port}. {now}");
        }
        if let Some(claim) = claims.iter().find(|it| it.is_of_a_start() && self.ledger.is_owned_by(it, name))
        {
            return self.summarise_claim(claim.resource.ports().first_port(), claim);
        }
        let runs =
            || self.ledger.runs().iter().rev().map(|(_, run)| run).filter(|run| run.owner.answers_to(name));
        let Some(run) = runs().find(|run| run.is_alive()).or_else(|| runs().next()) else {
            return match unserved.first() {
                Some(Unserved { container, fate: Fate::Exited(status), .. }) => {
                    format!("The {container} has exited with status {status}, and takes no port.")
                }
                _ => format!("No container is called {name}."),
            };
        };
        let life = if run.is_alive() { "alive" } else { "dead" };
        match (leaks, ports.count()) {
            ([leak], _) => summarise_leak(leak),
            ([], 0) => format!("The {} is {life} and takes no port.", run.owner),
            ([], 1) => format!("The {} is {life} and takes port {ports}.", run.owner),
            ([], taken) => format!("The {} is {life} and takes {}.", run.owner, count(taken, "port")),
            (leaks, _) => format!("{} of {} are leaked.", count(Leak::count_ports(leaks), "port"), run.owner),
        }
    }

    /// `claims` are sorted by port, and then in the order in which a packet meets them.
    fn claim_notes(self, subject: &Subject, claims: &[&Claim]) -> Vec<ClaimNote> {
        let note = |(at, claim): (usize, &&Claim)| {
            let (port, address) = (port_asked(subject, claim), claim.resource.address());
            let same_port = |other: &&&Claim| port_asked(subject, other) == port;
            let is_rival = |other: &&Claim| {
                other.reservation().is_none() && addresses_overlap(other.resource.address(), address)
            };
            let is_first = !claims[..at].iter().rev().take_while(same_port).any(is_rival);
            let named = claim.attribution.evidence.holder().map(|holder| holder.key);
            ClaimNote {
                gets_traffic_first: !claim.is_socket()
                    && is_first
                    && claims[at + 1..].iter().take_while(same_port).any(is_rival),
                is_of_previous_run: self.ledger.run_of(claim).is_some_and(|run| self.ledger.runs_again(run)),
                evidence_names_all_holders: claim
                    .resource
                    .holders()
                    .iter()
                    .all(|holder| Some(holder.key) == named),
            }
        };
        claims.iter().enumerate().map(note).collect()
    }
}

pub(super) fn lacks_address(subject: &Subject, address: IpAddr) -> String {
    format!("Nothing can have {subject}: this host does not have the address {address}.")
}

pub(super) fn is_in_the_way(claim: &Claim, pattern: &PortPattern, facts: &PortFacts) -> bool {
    let ports = claim.resource.ports();
    let is_ipv6_only = || facts.dual_stack.contains(&(ports.first_port(), false));
    pattern.is_blocked_by(claim.resource.claim_type(), ports, claim.resource.address(), is_ipv6_only)
}

/// Of a claim's ports, the one that the question is about, or else the first.
fn port_asked(subject: &Subject, claim: &Claim) -> Port {
    let first = claim.resource.ports().first_port();
    if let Subject::Port(pattern) = subject { Port { number: pattern.number, ..first } } else { first }
}

fn summarise_leak(leak: &Leak) -> String {
    let (ports, kind, owner) = (leak.ports(), leak.kind.name(), dead_owner(leak));
    let it_was = if ports.has_several() { "they were" } else { "it was" };
    let whose = match leak.owner.as_ref().filter(|_| leak.owner_restarted) {
        Some(owner) => format!("{owner} is alive, but {it_was} taken for its previous run"),
        None => format!("{it_was} taken for {owner}, which is dead"),
    };
    format!("{} leaked ({kind}): {whose}.", ports_are(ports))
}

fn summarise_broken(broken: &BrokenPort) -> String {
    let (it_is, kind, owner) = (ports_are(broken.ports()), broken.kind.name(), &broken.owner);
    let harm = match broken.kind {
        Breakage::BypassingFlow => "some traffic passes its rule by",
        Breakage::LostForward => "traffic does not reach it",
        Breakage::Unreachable => &broken.evidence,
    };
    format!("{it_is} broken ({kind}): {owner} is alive, but {harm}.")
}

fn summarise_connections(connections: &[Connection]) -> Option<String> {
    if let Some(open) = connections.iter().find(|connection| connection.seconds_left.is_none()) {
        let holder = open
            .holders
            .first()
            .map(|holder| format!(" of {} {}", holder.comm, holder.pid))
            .unwrap_or_default();
        let peer = open.peer;
        return Some(match open.accepted {
            Some(true) => {
                format!("a connection{holder} from {peer} has outlived the listener that accepted it")
            }
            Some(false) => format!("a connection{holder} to {peer} has it as its source port"),
            None => format!(
                "a connection{holder} with {peer} has it, as its source port or from a listener that has closed"
            ),
        });
    }
    let longest = connections.iter().filter_map(|connection| connection.seconds_left).max()?;
    Some(format!("closed connections keep it in TIME_WAIT for {longest} s more"))
}
