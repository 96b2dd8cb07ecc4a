//! What the agent learns of whether clients reach the ports.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use super::{Owner, Path, PathRule, Port, Protocol, Time};

/// The ports whose failed attempts are counted.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Dialled {
    pub ports: BTreeSet<Port>,
    /// For each place in a container, the lowest host port that leads there, and whether a proxy dials it.
    pub targets: BTreeMap<(Protocol, SocketAddr), (u16, bool)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LossKind {
    /// A rule, or a full conntrack table.
    Netfilter,
    NoSocket,
    QueueFull,
    Other,
    /// The kernel gives no reason.
    Untold,
}

/// A program has changed the rules.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Commit {
    /// Empty if its name was lost.
    pub program: String,
    pub is_legacy: bool,
    /// `None` stands for any change of its.
    pub chain: Option<String>,
}

/// Each with the last time.
pub type Commits = BTreeMap<Commit, Time>;

/// What clients of each port get.
#[derive(Clone, Debug, Default)]
pub struct Followed {
    pub started: Time,
    pub ports: BTreeMap<Port, PortPaths>,
    /// `None` if the host's rules or routes could not be read.
    pub bypassed: Option<BTreeSet<Port>>,
    /// Those since the time before.
    pub commits: Commits,
    /// How many the host has.
    pub rules: usize,
}

#[derive(Clone, Debug, Default)]
pub struct PortPaths {
    pub owner: Option<Owner>,
    pub paths: Vec<Path>,
    /// Its server is frozen or stopped, which someone has meant.
    pub is_paused: bool,
}

/// A port has stopped being reached, or is reached again.
#[derive(Clone, Debug, PartialEq)]
pub struct ReachChange {
    pub time: Time,
    pub owner: Option<Owner>,
    /// As it is now.
    pub path: Path,
    /// The rule that stops it, or that did.
    pub rule: Option<PathRule>,
    pub program: Option<String>,
}
