//! One census: what was true at about one moment.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    ContainerId, Flows, Forward, Moment, Network, Port, Process, ProcessKey, Protocol, Runtime, Sighting,
    Target,
};

/// What a look reads only when it is asked to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extras {
    /// The UDP ports to search conntrack for.
    pub flow_ports: BTreeSet<u16>,
    pub engine_load: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub started: Moment,
    pub complete: Completeness,
    pub sockets: Vec<Socket>,
    pub forwards: Vec<Forward>,
    pub flows: Vec<Flows>,
    /// The UDP ports that `flows` covers.
    pub flow_ports: BTreeSet<u16>,
    pub containers: Vec<Sighting>,
    /// The other network namespaces that have a live process.
    pub networks: Vec<Network>,
    /// The addresses that rules and proxies lead to, and that none of `networks` shows.
    pub targets: BTreeMap<IpAddr, Target>,
    /// The ids that CNI has given an address to. Read for the rules that name no container in sight.
    pub leases: BTreeMap<IpAddr, Vec<String>>,
    /// The Nomad allocations with a task that has exited, and that no client has attended to.
    pub unattended_allocations: BTreeSet<String>,
    /// Since the look before, how much of one CPU each engine has used or waited for.
    pub engine_load_percent: Option<BTreeMap<Runtime, u32>>,
    pub alive: HashSet<ProcessKey>,
    pub health: Vec<Health>,
}

/// Which parts of a snapshot can be trusted to have missed nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Completeness {
    pub processes: bool,
    pub sockets: bool,
    pub forwards: bool,
    pub flows: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Socket {
    pub protocol: Protocol,
    pub address: SocketAddr,
    pub inode: u64,
    pub listening: bool,
    pub origin: Origin,
    pub holders: Vec<Arc<Process>>,
    /// The user who made it.
    #[serde(skip)]
    pub uid: Option<u32>,
    /// No process holds it, and nothing shows whether it is the kernel's or in flight.
    #[serde(skip)]
    pub may_be_kernels: bool,
}

impl Socket {
    pub fn port(&self) -> Port {
        Port { number: self.address.port(), protocol: self.protocol }
    }
}

/// Where a socket was made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Container {
        id: ContainerId,
        runtime: Option<Runtime>,
        cgroup_removed: bool,
    },
    Host,
    Kernel,
    /// In a cgroup that is gone, and whose name only an iterator could read.
    RemovedCgroup,
    Unknown,
}

/// Whether one source works.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    pub source: String,
    /// The cause and the next step, if it does not work.
    pub failure: Option<String>,
    /// What it met and could not understand, one line each.
    pub unreadable: Vec<String>,
    /// How it works, for `doctor`.
    pub detail: String,
}

impl Health {
    pub fn new(source: &str, outcome: Result<String, String>) -> Self {
        let (detail, failure) = match outcome {
            Ok(detail) => (detail, None),
            Err(failure) => (String::new(), Some(failure)),
        };
        Self { source: source.to_owned(), failure, unreadable: Vec::new(), detail }
    }
}

/// The names of the sources that the ledger's verdicts depend on.
pub mod source {
    pub const PROCESSES: &str = "processes";
    pub const SOCKETS: &str = "sockets";
    pub const NAT: &str = "nat";
    pub const CONNTRACK: &str = "conntrack";
    pub const ITERATOR: &str = "iterator";
    pub const DOCKER: &str = "docker";
    pub const PODMAN: &str = "podman";
    pub const CONTAINERD: &str = "containerd";
    pub const CRI: &str = "cri";
}

/// A connected socket. It is never a claim, but it can make a bind fail.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Connection {
    pub protocol: Protocol,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// As `ss` writes it: `ESTAB`, `TIME-WAIT`.
    pub state: String,
    /// Until the kernel lets go of a connection that has been closed.
    pub seconds_left: Option<u32>,
    pub holders: Vec<super::Holder>,
}
