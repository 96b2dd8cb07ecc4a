//! Every port that a client outside can reach, and from which addresses.
//!
//! Nothing is sampled. One walk settles all the clients and ports that the rules treat alike, and the next
//! walk takes the first of those that are left.

mod doors;
mod places;

use std::net::{IpAddr, SocketAddr};

pub use self::doors::Door;
pub use self::places::{search_host, search_neighbours};
use super::connection::{
    self, Alike, Client, Ending, Leg, Manner, Obstacle, Prediction, Question, Step, Stopped, Unsettled,
};
use super::numbers::{self, Numbers};
use crate::model::ruleset::{Family, Network};
use crate::model::stack::{HOST, Link, Node};
use crate::model::{PathOutcome, Protocol};

const MAX_WALKS: usize = 200_000;
/// The kinds of client that the rules tell apart on one port.
const MAX_KINDS: usize = 4096;
const MAX_OPENINGS: usize = 16_384;
/// In one list of clients.
const MAX_NETWORKS: usize = 1024;
/// A longer run of ports that all fare alike stays one opening.
const MAX_SPELLED_OUT: u128 = 1024;
const MAX_GAPS: usize = 8;

pub struct Opening<'a> {
    pub link: &'a Link,
    /// For one of its clients, and its first port.
    pub question: Question,
    pub last_port: u16,
    pub open_to: Vec<Network>,
    /// `open_to` has more than the clients, who would have taken too many networks to name.
    pub is_widened: bool,
    /// Its first ending is one that gets in.
    pub prediction: Prediction<'a>,
    pub bypass: Option<Bypass<'a>>,
}

/// The clients of a forwarded port that the host's rules would stop on their way to a daemon.
pub struct Bypass<'a> {
    pub question: Question,
    pub stopped: Stopped<'a>,
    pub barred: Vec<Network>,
    /// Its other clients.
    pub welcome: Vec<Network>,
}

pub struct Search<'a> {
    node: &'a dyn Node,
    walks: usize,
    pub openings: Vec<Opening<'a>>,
    /// Why an opening may be missing.
    pub gaps: Vec<(Question, Unsettled<'a>)>,
}

/// The clients that fare alike on a port.
struct Kind<'a> {
    question: Question,
    clients: Numbers,
    prediction: Prediction<'a>,
}

/// What the host has let through counts, also if the rest of its way is out of sight.
fn gets_in(ending: &Ending) -> bool {
    use Unsettled::{Closed, OtherWayBack, OutOfSight, Relay};
    matches!(ending.outcome, PathOutcome::Served | PathOutcome::Forwarded)
        || matches!(ending.unsettled, Some(Closed(_) | OtherWayBack(_) | OutOfSight { .. } | Relay))
}

/// Whether NAT has sent it past the host's input hook.
fn passes_input_by(ending: &Ending) -> bool {
    let is_hosts = |step: &Step| matches!(step, Step::Balanced { .. } | Step::Relayed { .. });
    ending.steps.iter().any(|step| matches!(step, Step::Translated { .. }))
        && !ending.steps.iter().any(is_hosts)
        && ending.reached.as_ref().is_none_or(|reached| reached.stack != Some(HOST))
}

impl<'a> Search<'a> {
    fn new(node: &'a dyn Node) -> Self {
        Self { node, walks: 0, openings: Vec::new(), gaps: Vec::new() }
    }

    /// `known` are the ports that are taken. Trying those one by one first only saves work.
    fn try_all_ports(&mut self, door: &Door<'a>, protocol: Protocol, known: impl Iterator<Item = u16>) {
        let known: Numbers = known.map(|port| port.into()..=port.into()).collect();
        known.ranges().flatten().for_each(|port| self.try_port(door, protocol, port as u16));
        let mut left = Numbers::from(1..=u16::MAX.into());
        left.remove(known.ranges());
        while let Some(first) = left.first() {
            let mut ports = left.clone();
            let openings = self.openings(door, protocol, first as u16, &mut ports);
            left.remove(ports.ranges());
            for run in ports.ranges().filter(|_| !openings.is_empty()) {
                if run.end() - run.start() < MAX_SPELLED_OUT {
                    run.for_each(|port| self.try_port(door, protocol, port as u16));
                    continue;
                }
                let known = self.openings.len();
                self.try_port(door, protocol, *run.start() as u16);
                self.openings[known..].iter_mut().for_each(|opening| opening.last_port = *run.end() as u16);
            }
        }
    }

    fn try_port(&mut self, door: &Door<'a>, protocol: Protocol, port: u16) {
        let found = self.openings(door, protocol, port, &mut (port.into()..=port.into()).into());
        self.openings.extend(found);
    }

    /// One for each place that the port leads to. `ports` is narrowed to those that fare as `port` does.
    fn openings(
        &mut self,
        door: &Door<'a>,
        protocol: Protocol,
        port: u16,
        ports: &mut Numbers,
    ) -> Vec<Opening<'a>> {
        let client = Client::Remote { address: door.address, link: door.link.index };
        let question = Question { client, protocol, destination: SocketAddr::new(door.address, port) };
        let mut open: Vec<Kind<'a>> = Vec::new();
        for mut kind in self.kinds(question, door.clients.clone(), ports, false) {
            let endings = &mut kind.prediction.endings;
            endings.sort_by_key(|ending| !gets_in(ending));
            let place = |ending: &Ending| ending.reached.as_ref().map(|reached| reached.address);
            let is_like = |other: &&mut Kind| {
                other.prediction.outcome == kind.prediction.outcome
                    && place(&other.prediction.endings[0]) == place(&kind.prediction.endings[0])
            };
            if !gets_in(&kind.prediction.endings[0]) {
                let doubt = kind.prediction.endings.into_iter().find_map(|ending| ending.unsettled);
                doubt.into_iter().for_each(|why| self.note_gap(kind.question, why));
            } else if let Some(other) = open.iter_mut().find(is_like) {
                other.clients.extend(kind.clients.ranges());
            } else {
                open.push(kind);
            }
        }
        let opening = |Kind { question, clients, prediction }: Kind<'a>| {
            let (open_to, is_widened) = door.networks(&clients, MAX_NETWORKS);
            let is_forwarded = passes_input_by(&prediction.endings[0]);
            let bypass = is_forwarded.then(|| self.bypass(door, question, clients, ports)).flatten();
            Opening { link: door.link, question, last_port: port, open_to, is_widened, prediction, bypass }
        };
        open.into_iter().map(opening).collect()
    }

    fn bypass(
        &mut self,
        door: &Door,
        question: Question,
        clients: Numbers,
        ports: &mut Numbers,
    ) -> Option<Bypass<'a>> {
        let mut barred = Numbers::default();
        let mut first = None;
        for Kind { question, clients, prediction } in self.kinds(question, clients.clone(), ports, true) {
            if let Some(Obstacle::Filtered(stopped)) = &prediction.endings[0].obstacle
                && prediction.outcome.is_failure()
                && stopped.leg == Leg::Request
            {
                barred.extend(clients.ranges());
                first.get_or_insert_with(|| (question, stopped.clone()));
            }
        }
        let (question, stopped) = first?;
        let mut welcome = clients;
        welcome.remove(barred.ranges());
        let [barred, welcome] = [barred, welcome].map(|clients| door.networks(&clients, MAX_NETWORKS).0);
        Some(Bypass { question, stopped, barred, welcome })
    }

    fn kinds(
        &mut self,
        asked: Question,
        mut left: Numbers,
        ports: &mut Numbers,
        is_for_a_daemon: bool,
    ) -> Vec<Kind<'a>> {
        let Client::Remote { link, .. } = asked.client else { return Vec::new() };
        let mut kinds = Vec::new();
        while let Some(first) = left.first() {
            let address: IpAddr = numbers::address(Family::of(asked.destination.ip()), first);
            let question = Question { client: Client::Remote { address, link }, ..asked };
            self.walks += 1;
            if self.walks > MAX_WALKS || kinds.len() >= MAX_KINDS || self.openings.len() >= MAX_OPENINGS {
                self.note_gap(question, Unsettled::TooMuch);
                break;
            }
            let alike = Alike::new(address, asked.destination.port(), left.clone(), std::mem::take(ports));
            let manner = Manner { alike: Some(&alike), is_for_a_daemon, lifted: &[] };
            let prediction = connection::follow(self.node, question, manner);
            let [clients, alike_ports] = alike.finish();
            *ports = alike_ports;
            left.remove(clients.ranges());
            kinds.push(Kind { question, clients, prediction });
        }
        kinds
    }

    fn note_gap(&mut self, question: Question, why: Unsettled<'a>) {
        if self.gaps.len() < MAX_GAPS && self.gaps.iter().all(|(_, known)| *known != why) {
            self.gaps.push((question, why));
        }
    }
}
