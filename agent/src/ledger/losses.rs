//! The real clients that have been turned away, by the host port that they dialled.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::Ledger;
use crate::ledger::state::{Claim, Resource};
use crate::model::{Dialled, LossKind, Port, PortRange, Protocol, Time, TurnedAway};

pub const RECENT: Duration = Duration::from_secs(5 * 60);
/// Counts that come within this time of one another are kept as one.
const GRAIN: Duration = Duration::from_secs(10);
/// How long a port is still watched after its last claim has gone.
const LATELY: Duration = Duration::from_secs(15 * 60);
const MAX_PORTS: usize = 2048;
/// Of one range.
const MAX_OF_A_CLAIM: usize = 128;
const FIRST_EPHEMERAL_PORT: u16 = 32_768;

/// The kernel's map is the bound on `by_port`.
#[derive(Default)]
pub(super) struct Losses {
    /// The ports that are watched, with the time at which one was found without a claim.
    watched: BTreeMap<Port, Option<Time>>,
    by_port: BTreeMap<Port, BTreeMap<String, Tally>>,
}

struct Tally {
    kind: LossKind,
    total: u64,
    last: Time,
    recent: VecDeque<(Time, u64)>,
}

impl Tally {
    fn since(&self, earliest: Time, now: Time) -> u64 {
        let counts = self.recent.iter().filter(|(time, _)| *time + GRAIN > earliest && now < *time + RECENT);
        counts.filter(|_| self.last >= earliest).map(|(_, count)| count).sum()
    }
}

impl Losses {
    pub fn take(&mut self, new: Vec<(TurnedAway, LossKind)>, now: Time) {
        for (TurnedAway { protocol, port, reason, count }, kind) in new {
            let of_port = self.by_port.entry(Port { number: port, protocol }).or_default();
            let tally =
                of_port.entry(reason).or_insert(Tally { kind, total: 0, last: now, recent: VecDeque::new() });
            tally.total += count;
            tally.last = now;
            tally.recent.retain(|(time, _)| now < *time + RECENT);
            match tally.recent.back_mut().filter(|(time, _)| now < *time + GRAIN) {
                Some((_, known)) => *known += count,
                None => tally.recent.push_back((now, count)),
            }
        }
    }

    fn tallies(&self, ports: PortRange) -> impl Iterator<Item = (Port, &String, &Tally)> {
        let last = Port { number: ports.last(), protocol: ports.protocol };
        let own =
            self.by_port.range(ports.first_port()..=last).filter(move |(port, _)| ports.contains(**port));
        own.flat_map(|(port, all)| all.iter().map(|(reason, tally)| (*port, reason, tally)))
    }

    /// When a client was last lost in a way that `fits`.
    pub fn last(&self, port: Port, fits: impl Fn(LossKind) -> bool) -> Option<Time> {
        self.tallies(port.into()).filter(|(.., tally)| fits(tally.kind)).map(|(.., tally)| tally.last).max()
    }

    /// Of the recent ones, those since a leak began. What a rule drops is not the leak's doing.
    pub fn of_leak(&self, ports: PortRange, began: Time, now: Time) -> u64 {
        let tallies = self.tallies(ports).filter(|(.., tally)| tally.kind != LossKind::Netfilter);
        tallies.map(|(.., tally)| tally.since(began, now)).sum()
    }
}

/// An unconnected UDP socket on a high port is a client's own.
pub(super) fn takes_clients(claim: &Claim) -> bool {
    match &claim.resource {
        Resource::Socket(socket) if socket.protocol == Protocol::Udp => {
            socket.address.port() < FIRST_EPHEMERAL_PORT
                || socket.holders.is_empty()
                || claim.attribution.target.is_some()
        }
        Resource::Socket(socket) => socket.listening || claim.is_of_a_container(),
        Resource::Forward(_) => true,
        _ => false,
    }
}

impl Ledger {
    /// Brings up to date which ports are watched. Containers' come first.
    pub fn dialled(&mut self, now: Time) -> Dialled {
        let mut claims = Vec::from_iter(self.claims().filter(|claim| takes_clients(claim)));
        claims.sort_by_key(|claim| !claim.is_of_a_container());
        let mut dialled = Dialled::default();
        for claim in claims {
            let room = MAX_OF_A_CLAIM.min(MAX_PORTS.saturating_sub(dialled.ports.len()));
            let ports = claim.resource.ports().each().take(room);
            let of_rule =
                claim.resource.mapping().into_iter().flat_map(|mapping| mapping.each()).map(|one| one.target);
            for (port, target) in
                claim.resource.ports().each().take(room).zip(of_rule.chain(claim.attribution.target))
            {
                let (lowest, is_proxied) =
                    dialled.targets.entry((port.protocol, target)).or_insert((port.number, false));
                *lowest = port.number.min(*lowest);
                *is_proxied |= claim.is_socket();
            }
            dialled.ports.extend(ports);
        }
        let mut lately = std::mem::take(&mut self.losses.watched);
        lately.retain(|port, gone| !dialled.ports.contains(port) && now < *gone.get_or_insert(now) + LATELY);
        let claimed = dialled.ports.iter().map(|port| (*port, None));
        self.losses.watched = claimed.chain(lately.into_iter().take(MAX_PORTS)).collect();
        let Losses { watched, by_port } = &mut self.losses;
        by_port.retain(|port, _| watched.contains_key(port));
        dialled.ports.extend(watched.keys());
        dialled
    }

    /// In the last five minutes.
    pub fn turned_away(&self, ports: PortRange) -> impl Iterator<Item = TurnedAway> {
        let now = self.look.started.time;
        let each = self.losses.tallies(ports).map(move |(port, reason, tally)| TurnedAway {
            protocol: port.protocol,
            port: port.number,
            reason: reason.clone(),
            count: tally.since(Time::ANY, now),
        });
        each.filter(|it| it.count > 0)
    }

    pub fn ever_turned_away(&self) -> impl Iterator<Item = (Port, &str, u64)> {
        let each = self.losses.by_port.iter();
        each.flat_map(|(port, all)| all.iter().map(|(reason, tally)| (*port, reason.as_str(), tally.total)))
    }
}
