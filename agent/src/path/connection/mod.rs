//! Follows one new connection to its end, as the kernel would: the first packet, the reply or the error, and
//! the last ACK.
//!
//! Where nobody can tell beforehand what a rule does, the walk forks and goes both ways. Branches that come
//! to the same state are one again, so a doubt outlasts the walk only if it changes the result.

mod alike;
mod arrival;
mod branch;
mod chains;
pub mod clients;
mod conntrack;
mod ending;
mod hooks;
mod ipvs;
mod links;
pub mod neighbours;
mod packet;
mod place;
mod reading;
mod routing;
mod sets;
mod truth;

use std::net::{IpAddr, SocketAddr};

pub use self::alike::Alike;
pub use self::ending::{At, Ending, Fork, Forked, Obstacle, Reached, Step, Stopped, Unsettled};
pub use self::packet::{Flow, Leg};
use crate::model::ruleset::Doubt;
use crate::model::stack::{Node, StackId};
use crate::model::{PathOutcome, Protocol};

/// Rules tried and values read, for one connection.
const MAX_STEPS: usize = 5_000_000;
/// The ways that one connection may go.
const MAX_BRANCHES: usize = 1024;
/// Links crossed by a connection's packets, all together.
const MAX_HOPS: usize = 48;
const MAX_OBSTACLES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Client {
    /// Another machine, whose packets arrive on this link of the host's.
    Remote { address: IpAddr, link: u32 },
    /// A program in this namespace. Without an address, the kernel picks one.
    Local { stack: StackId, address: Option<IpAddr> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Question {
    pub client: Client,
    pub protocol: Protocol,
    pub destination: SocketAddr,
}

#[derive(Clone, Copy, Default)]
pub struct Manner<'a, 'b> {
    /// The obstacles that are taken to be mended.
    pub lifted: &'b [Obstacle<'a>],
    pub alike: Option<&'b Alike>,
    /// As if no rule sent the port elsewhere, and a daemon of the host's listened on it.
    pub is_for_a_daemon: bool,
}

pub struct Prediction<'a> {
    pub outcome: PathOutcome,
    /// Each way that it may go. The first is the one to tell of: a failure, if there is any.
    pub endings: Vec<Ending<'a>>,
    /// What decides between the endings, if their outcomes differ.
    pub decider: Option<Fork<'a>>,
    /// How it ends once the first obstacle is out of the way, then the second too, and so on.
    pub behind: Vec<Ending<'a>>,
}

pub fn predict<'a>(node: &'a dyn Node, question: Question) -> Prediction<'a> {
    let mut prediction = settle(Walk::run(node, question, Manner::default()));
    let mut lifted: Vec<Obstacle> = Vec::new();
    while lifted.len() < MAX_OBSTACLES {
        let last = prediction.behind.last().unwrap_or(&prediction.endings[0]);
        let Some(obstacle) = last.obstacle.clone().filter(|it| it.can_be_lifted() && !lifted.contains(it))
        else {
            break;
        };
        lifted.push(obstacle);
        let manner = Manner { lifted: &lifted, ..Manner::default() };
        prediction.behind.push(settle(Walk::run(node, question, manner)).endings.swap_remove(0));
    }
    prediction
}

/// Without what lies behind the first obstacle, which costs less.
pub fn follow<'a>(node: &'a dyn Node, question: Question, manner: Manner<'a, '_>) -> Prediction<'a> {
    settle(Walk::run(node, question, manner))
}

/// `endings` is not empty.
fn settle(mut endings: Vec<Ending<'_>>) -> Prediction<'_> {
    let rank = |outcome: PathOutcome| match outcome {
        PathOutcome::Dropped | PathOutcome::Refused => 0,
        PathOutcome::Unknown | PathOutcome::Depends => 1,
        PathOutcome::Forwarded => 2,
        PathOutcome::Served => 3,
    };
    endings.sort_by_key(|ending| (rank(ending.outcome), ending.forks.len()));
    let first = &endings[0];
    // A client does not mind whether it is this machine or another that a Service chooses.
    let differs = |other: &&Ending| other.outcome != first.outcome && rank(first.outcome) < 2;
    let deciders = endings.iter().filter(differs).filter_map(|other| first.parts_from(other));
    let decider = deciders.max_by_key(|fork| fork.doubt).cloned();
    let outcome = match &decider {
        _ if endings.iter().any(|ending| ending.outcome == PathOutcome::Unknown) => PathOutcome::Unknown,
        Some(fork) if fork.doubt != Doubt::Unread => PathOutcome::Depends,
        _ if endings.iter().any(|other| differs(&other)) => PathOutcome::Unknown,
        _ => first.outcome,
    };
    Prediction { outcome, endings, decider, behind: Vec::new() }
}

/// One walk. Its methods are spread over the files of this directory, by the part of the kernel that they follow.
struct Walk<'a, 'b> {
    node: &'a dyn Node,
    manner: Manner<'a, 'b>,
    endings: Vec<Ending<'a>>,
    steps: std::cell::Cell<usize>,
}

impl<'a, 'b> Walk<'a, 'b> {
    fn run(node: &'a dyn Node, question: Question, manner: Manner<'a, 'b>) -> Vec<Ending<'a>> {
        let mut walk = Self { node, manner, endings: Vec::new(), steps: 0.into() };
        walk.dial(branch::Branch::new(question));
        if walk.is_spent() || walk.endings.is_empty() {
            return vec![branch::Branch::new(question).unsettled(Unsettled::TooMuch)];
        }
        walk.endings
    }

    /// Says whether the walk may go on.
    fn spend(&self, steps: usize) -> bool {
        self.steps.set(self.steps.get().saturating_add(steps));
        !self.is_spent()
    }

    fn is_spent(&self) -> bool {
        self.steps.get() > MAX_STEPS || self.endings.len() > MAX_BRANCHES
    }
}
