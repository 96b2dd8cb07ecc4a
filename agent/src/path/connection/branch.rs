//! One of the ways that the connection may go, as far as it has been followed.

use std::net::{IpAddr, SocketAddr};

use super::ending::{Ending, Fork, Forked, Obstacle, Reached, Step, Unsettled};
use super::packet::{CLIENTS_PORT, Flow, Leg, Packet};
use super::{Client, Question};
use crate::model::PathOutcome;
use crate::model::ruleset::{Doubt, Family};
use crate::model::stack::{Route, StackId};

/// All that decides what happens next.
#[derive(Clone, Debug, PartialEq)]
pub struct State<'a> {
    pub packet: Packet,
    pub route: Option<Route>,
    pub connections: Vec<Connection>,
    /// The sets that the connection's own packets have changed.
    pub edited: Vec<(StackId, &'a str)>,
    pub balanced: Vec<Balanced>,
}

/// An entry of conntrack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    pub stack: StackId,
    pub original: Flow,
    pub reply: Flow,
    pub status: u32,
    /// `None` once a rule has set it to what cannot be told.
    pub mark: Option<u32>,
    /// Whether the NAT chains have had their say on its source, and on its destination.
    pub is_bound: [bool; 2],
}

impl Connection {
    pub fn has(&self, status: u32) -> bool {
        self.status & status != 0
    }
}

/// A choice that IPVS has made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Balanced {
    pub stack: StackId,
    pub service: SocketAddr,
    pub backend: SocketAddr,
}

#[derive(Clone, Debug)]
pub struct Branch<'a> {
    pub state: State<'a>,
    /// The connection that is being followed: the client's, or then a proxy's.
    pub question: Question,
    /// As whoever has dialled sees it.
    pub dialled: Flow,
    pub is_relayed: bool,
    /// As the server sees it.
    pub accepted: Option<Flow>,
    /// What has refused it, while the error is on its way back.
    pub refusal: Option<Obstacle<'a>>,
    pub reached: Option<Reached>,
    /// A namespace on its way that could not be entered.
    pub closed: Option<StackId>,
    pub source: Option<IpAddr>,
    pub hops: usize,
    pub steps: Vec<Step<'a>>,
    pub forks: Vec<Fork<'a>>,
}

impl<'a> Branch<'a> {
    pub fn new(question: Question) -> Self {
        let every = Family::of(question.destination.ip()).every_address();
        let dialled =
            Flow { source: SocketAddr::new(every, CLIENTS_PORT), destination: question.destination };
        let state = State {
            packet: Packet::new(question.protocol, dialled, Leg::Request),
            route: None,
            connections: Vec::new(),
            edited: Vec::new(),
            balanced: Vec::new(),
        };
        Self {
            state,
            question,
            dialled,
            is_relayed: false,
            accepted: None,
            refusal: None,
            reached: None,
            closed: None,
            source: None,
            hops: 0,
            steps: Vec::new(),
            forks: Vec::new(),
        }
    }

    /// The second connection, which a proxy makes from this namespace.
    pub fn relayed(self, stack: StackId, destination: SocketAddr) -> Self {
        let question =
            Question { client: Client::Local { stack, address: None }, destination, ..self.question };
        let Self { closed, source, hops, steps, forks, .. } = self;
        Self { is_relayed: true, closed, source, hops, steps, forks, ..Self::new(question) }
    }

    pub fn start_packet(&mut self, flow: Flow, leg: Leg) {
        self.state.packet = Packet::new(self.question.protocol, flow, leg);
        self.state.route = None;
    }

    pub fn note(&mut self, step: Step<'a>) {
        if self.state.packet.leg == Leg::Request {
            self.steps.push(step);
        }
    }

    /// A copy that has gone this way.
    pub fn forked(&self, what: Forked<'a>, doubt: Doubt, way: usize) -> Self {
        let mut copy = self.clone();
        copy.forks.push(Fork { what, doubt, way });
        copy
    }

    /// Takes in a branch that has come to the same state. What they have done differently has not mattered.
    pub fn absorb(&mut self, other: &Self) {
        self.forks.retain(|fork| other.forks.contains(fork));
    }

    pub fn ended(self, outcome: PathOutcome, obstacle: Option<Obstacle<'a>>) -> Ending<'a> {
        let Self { reached, source, steps, forks, .. } = self;
        Ending { outcome, obstacle, unsettled: None, reached, source, steps, forks }
    }

    pub fn unsettled(mut self, why: Unsettled<'a>) -> Ending<'a> {
        let obstacle = self.refusal.take();
        Ending { unsettled: Some(why), ..self.ended(PathOutcome::Unknown, obstacle) }
    }
}

pub fn merge<'a>(into: &mut Vec<Branch<'a>>, branch: Branch<'a>) {
    match into.iter_mut().find(|other| other.state == branch.state) {
        Some(other) => other.absorb(&branch),
        None => into.push(branch),
    }
}
