//! What a walk finds, as facts. `report` has the words.

use std::net::{IpAddr, SocketAddr};

use super::packet::{Flow, Leg};
use crate::model::ruleset::{Doubt, Entry, Family, Member, Stage, Table};
use crate::model::stack::{ConntrackUse, Link, Listener, NoRoute, Server, StackId};
use crate::model::{PathOutcome, Problem};

/// A rule, or the policy of a base chain.
#[derive(Clone, Debug)]
pub struct At<'a> {
    pub stack: StackId,
    pub table: &'a Table,
    pub chain: &'a str,
    /// That of the policy is the chain's length.
    pub index: usize,
    /// The jumps that have led to it, from the base chain on.
    pub trail: Vec<(&'a str, &'a Entry)>,
    /// The last member of a verdict map that was followed.
    pub member: Option<&'a Member>,
}

impl<'a> At<'a> {
    pub fn entry(&self) -> Option<&'a Entry> {
        self.table.entries(self.chain).get(self.index)
    }
}

impl PartialEq for At<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.table, other.table) && self.chain == other.chain && self.index == other.index
    }
}

/// A packet that a rule has dropped or rejected.
#[derive(Clone, Debug, PartialEq)]
pub struct Stopped<'a> {
    pub at: At<'a>,
    pub stage: Stage,
    pub leg: Leg,
    pub flow: Flow,
    pub rejects: bool,
    /// What the client has dialled, as the conntrack of this namespace knows it.
    pub original: Option<Flow>,
    /// Conntrack has it as translated by DNAT.
    pub is_translated: bool,
}

impl Stopped<'_> {
    /// Whether the exception that would let it pass goes by its connection, and so covers both directions.
    pub fn is_excepted_by_connection(&self) -> bool {
        self.original.is_some()
            && (self.is_translated || self.stage == Stage::Forward || !self.leg.is_clients())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle<'a> {
    Filtered(Stopped<'a>),
    NoForwarding {
        stack: StackId,
        link: &'a Link,
        family: Family,
    },
    NoRoute {
        stack: StackId,
        to: IpAddr,
        why: NoRoute,
    },
    /// The packet has come in on `link`, and the route to its sender is another or none.
    ReversePath {
        stack: StackId,
        link: &'a Link,
        sender: IpAddr,
        back: Option<&'a Link>,
    },
    /// A loopback address on a link that is not loopback.
    Martian {
        stack: StackId,
        link: Option<&'a Link>,
    },
    /// The route to `address` leads to `link`, where nothing has it.
    NobodyThere {
        stack: StackId,
        link: &'a Link,
        address: IpAddr,
        found_on: Option<&'a Link>,
    },
    /// A bridge does not send a frame back out of the port that it came in on.
    NoHairpin {
        port: &'a Link,
    },
    /// A packet comes to its end with other addresses than that expects.
    Untranslated {
        flow: Flow,
        bridge: Option<&'a Link>,
    },
    ConntrackFull(ConntrackUse),
    NoBackend {
        service: SocketAddr,
    },
    NoListener {
        stack: StackId,
        address: SocketAddr,
    },
    QueueFull(Listener),
    Paused,
    Reserved,
}

impl Obstacle<'_> {
    /// Whether a walk can go on as if it were mended.
    pub(super) fn can_be_lifted(&self) -> bool {
        matches!(self, Self::Filtered(_) | Self::NoForwarding { .. } | Self::ConntrackFull(_))
    }
}

/// Why a branch cannot be followed to its end.
#[derive(Clone, Debug, PartialEq)]
pub enum Unsettled<'a> {
    /// What this rule does is not understood.
    Action(At<'a>),
    Unread(&'a Problem),
    RoutesUnread,
    /// All is well as far as can be seen, but this namespace could not be entered.
    Closed(StackId),
    /// Something on this link may have the address, and cannot be looked into.
    OutOfSight {
        link: &'a Link,
        address: IpAddr,
    },
    /// The reply leaves by another link than the client's.
    OtherWayBack(&'a Link),
    /// A program passes the connection on, and portleak cannot follow.
    Relay,
    /// Cilium's or Calico's programs handle packets before any rule does.
    BpfDataPlane,
    TooMuch,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Forked<'a> {
    Rule(At<'a>),
    /// Two base chains have one priority, and the kernel does not show which runs first.
    Order(At<'a>, At<'a>),
    Backend,
    /// Several sockets share the port.
    Listener,
    /// Whether a socket on `::` takes IPv4.
    DualStack,
    Xdp(&'a Link),
    /// A full conntrack table may make room.
    Eviction,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fork<'a> {
    pub what: Forked<'a>,
    pub doubt: Doubt,
    /// Which of the ways this branch has gone.
    pub way: usize,
}

/// Where the first packet has been.
#[derive(Clone, Debug)]
pub enum Step<'a> {
    Arrives(&'a Link),
    Translated { at: At<'a>, to: SocketAddr },
    Balanced { to: SocketAddr },
    Relayed { by: Server, to: SocketAddr },
    Leaves(&'a Link),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reached {
    /// `None` is another machine.
    pub stack: Option<StackId>,
    pub address: SocketAddr,
    pub server: Option<Server>,
}

#[derive(Clone, Debug)]
pub struct Ending<'a> {
    /// Never `depends`.
    pub outcome: PathOutcome,
    pub obstacle: Option<Obstacle<'a>>,
    pub unsettled: Option<Unsettled<'a>>,
    pub reached: Option<Reached>,
    /// The client's own address.
    pub source: Option<IpAddr>,
    pub steps: Vec<Step<'a>>,
    pub forks: Vec<Fork<'a>>,
}

impl<'a> Ending<'a> {
    /// The fork at which the two have gone different ways. Merging can have blurred it, and then it is
    /// the gravest that only one of them has.
    pub(super) fn parts_from<'e>(&'e self, other: &'e Self) -> Option<&'e Fork<'a>> {
        let own = || self.forks.iter().filter(|fork| !other.forks.contains(fork));
        let others = other.forks.iter().filter(|fork| !self.forks.contains(fork));
        let shared = own().find(|fork| other.forks.iter().any(|it| it.what == fork.what));
        shared.or_else(|| own().chain(others).max_by_key(|fork| fork.doubt))
    }
}
