//! One census: what was true at about one moment.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::{
    ContainerId, Flows, ForeignRule, Forward, Health, Holder, Moment, Network, Owner, Port, PortSet, Process,
    ProcessKey, Protocol, Runtime, Sighting, StartSeen, Target,
};

/// How much a look reads anew. Each depth includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// What the kernel shows to have changed.
    Changes,
    /// Every socket's holders, since nothing shows when one of them closes its descriptor.
    Holders,
    /// The list of containers.
    Containers,
    /// Nothing is taken from an earlier look. Only such a look can start a leak.
    #[default]
    Full,
}

/// What the ledger wants of a look.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extras {
    pub depth: Depth,
    /// The UDP ports to search conntrack for.
    pub flow_ports: PortSet,
    /// Search for flows that pass a rule by, even if no rule has changed.
    pub untranslated_flows: bool,
    pub engine_load: bool,
    /// One of them may serve a port whose own rule has gone.
    pub foreign_rules: bool,
}

/// What has not changed is shared with the snapshot before.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub started: Moment,
    pub depth: Depth,
    pub complete: Completeness,
    pub sockets: Arc<[Socket]>,
    /// The ports of the sockets that are left out, because their user or container has too many.
    pub unlisted_ports: PortSet,
    pub forwards: Arc<[Forward]>,
    /// Empty unless they were asked for.
    pub foreign_rules: Arc<[ForeignRule]>,
    pub flows: Vec<Flows>,
    /// The UDP ports that `flows` covers.
    pub flow_ports: PortSet,
    /// The UDP flows to a forwarded port that end on the host. `None` if they were not searched for.
    pub untranslated_flows: Option<Vec<Flows>>,
    pub containers: Arc<BTreeMap<ContainerId, Sighting>>,
    pub starts: BTreeMap<ContainerId, StartSeen>,
    /// The other network namespaces that have a live process.
    pub networks: Arc<[Network]>,
    /// The addresses that rules and proxies lead to, and that none of `networks` shows.
    pub targets: BTreeMap<IpAddr, Target>,
    /// The ids that CNI has given an address to. Read for the rules that name no container in sight.
    pub leases: BTreeMap<IpAddr, Vec<String>>,
    /// The Nomad allocations with a task that has exited, and that no client has attended to.
    pub unattended_allocations: BTreeSet<String>,
    /// Since the look before, how much of one CPU each engine has used or waited for.
    pub engine_load_percent: Option<BTreeMap<Runtime, u32>>,
    /// Root runs one dockerd and no second, whether it answers or not.
    pub has_sole_docker: bool,
    /// Sorted.
    pub alive: Vec<ProcessKey>,
    pub health: Vec<Health>,
}

impl Snapshot {
    pub fn is_alive(&self, process: ProcessKey) -> bool {
        self.alive.binary_search(&process).is_ok()
    }
}

/// Which parts of a snapshot can be trusted to have missed nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Completeness {
    pub processes: bool,
    pub sockets: bool,
    pub forwards: bool,
    pub flows: bool,
    /// Cilium's host ports are missing from the forwards. Nothing else depends on them.
    pub lacks_cilium: bool,
    /// They were asked for, and could not be read.
    pub lacks_foreign_rules: bool,
}

impl Completeness {
    /// Flows aside.
    pub fn shows_all_claims(self) -> bool {
        self.processes && self.sockets && self.forwards
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Socket {
    pub protocol: Protocol,
    pub address: SocketAddr,
    pub inode: u64,
    pub listening: bool,
    pub origin: Origin,
    pub holders: Vec<Arc<Process>>,
    /// The user who made it.
    pub uid: Option<u32>,
    /// No process holds it, and nothing shows whether it is the kernel's or in flight.
    pub may_be_kernels: bool,
    /// No process in sight holds it, and there are others that may.
    pub may_be_held_out_of_sight: bool,
    /// Only for a socket of the kernel's.
    pub tunnel: Option<Arc<Tunnel>>,
}

/// A socket as someone who is not root sees it.
pub struct OpenSocket {
    pub protocol: Protocol,
    pub address: SocketAddr,
    pub is_listening: bool,
    pub user: String,
    /// Empty if they are another user's.
    pub holders: Vec<Holder>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tunnel {
    pub device: Option<TunnelDevice>,
    /// The container that brought the device up.
    pub maker: Option<Owner>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TunnelDevice {
    pub kind: &'static str,
    pub name: String,
    /// The device itself shows the port.
    pub is_certain: bool,
}

impl Socket {
    pub fn port(&self) -> Port {
        Port { number: self.address.port(), protocol: self.protocol }
    }
}

/// Where a socket was made.
#[derive(Clone, Debug, PartialEq, Eq)]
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
