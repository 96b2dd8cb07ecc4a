//! Containers, as the kernel shows them and as their engines describe them.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::{EngineStore, Mapping, Owner, Port, ProcessKey, Protocol, Runtime, Time, same_host_address};

/// What a supervisor (a containerd shim or conmon) shows of a container's first process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Init {
    #[default]
    Unknown,
    Running(ProcessKey),
    Exited,
    /// It runs in a virtual machine, where only the supervisor sees it.
    Hidden,
}

/// A container that has a process or a supervisor right now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sighting {
    pub owner: Owner,
    pub init: Init,
    pub supervisor: Option<ProcessKey>,
    /// The oldest live process in its cgroup.
    pub oldest: Option<ProcessKey>,
    /// Its network namespace, unless it shares the agent's.
    pub netns: Option<u64>,
    /// The user whose rootless engine runs it.
    pub user: Option<u32>,
    /// It runs inside another container, under an engine that the host does not know.
    pub nested: bool,
    /// Root's engine runs it from another network namespace, and publishes its ports there.
    pub in_other_network: bool,
    /// Tells which engine started it: the device and inode of Docker's data directory, or containerd's socket.
    pub engine_home: Option<Arc<str>>,
    /// Its oldest process has lost its parent, so no supervisor of any kind has it.
    pub is_orphan: bool,
    /// Its supervisor is stopped by a signal.
    pub is_supervisor_stopped: bool,
}

/// A container that a shim, a conmon or a `podman` is at work on starting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StartSeen {
    pub owner: Owner,
    pub since: Time,
    /// As in [`Sighting`].
    pub user: Option<u32>,
}

/// A port mapping as an engine lists it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
pub struct Published {
    pub protocol: Protocol,
    pub host: SocketAddr,
    pub container_port: u16,
}

impl Published {
    pub fn port(&self) -> Port {
        Port { number: self.host.port(), protocol: self.protocol }
    }

    /// Whether this is the mapping of one port, leaving the container's address aside.
    pub fn is(&self, one: &Mapping) -> bool {
        // netavark's firewalld driver adds a rule for loopback to that for every address.
        let is_for_loopback = one.host.ip().is_loopback() && self.host.ip().is_unspecified();
        self.port() == one.first_port()
            && self.container_port == one.target.port()
            && (is_for_loopback || same_host_address(self.host.ip(), one.host.ip()))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EngineState {
    Running,
    /// The engine is starting it, or is about to again. Its ports are those that it will have.
    Starting,
    Exited,
    /// It is not listed, or has no task, which is also so before its start.
    Absent,
    /// On its way up or down, or the engine does not say.
    #[default]
    Unclear,
}

impl EngineState {
    pub fn is_down(self) -> bool {
        matches!(self, Self::Exited | Self::Absent)
    }
}

/// One container in an engine's answer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ListedContainer {
    pub owner: Owner,
    pub state: EngineState,
    pub image: Option<Arc<str>>,
    pub compose: Option<Compose>,
    /// `None` where the engine does not tell, which is not the same as no ports.
    pub published: Option<Vec<Published>>,
    /// Its engine writes a NAT rule for each of those, in a place that portleak reads.
    pub has_rules: bool,
    pub addresses: Vec<IpAddr>,
    /// A pod sandbox that may have no process of its own.
    pub lives_without_process: bool,
}

impl ListedContainer {
    /// For one whose ports and addresses are in another network namespace than the one that is looked at.
    pub fn leave_out_network(&mut self) {
        self.published = None;
        self.has_rules = false;
        self.addresses.clear();
    }
}

/// One whole answer of one engine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EngineReport {
    /// Tells this engine from others on the node, across its restarts.
    pub engine: Arc<str>,
    /// When the question was put.
    pub asked: Time,
    /// The user that a rootless engine runs as. It speaks only for that user's containers.
    pub user: Option<u32>,
    /// Whether a container that is missing from the answer is not running.
    pub lists_all_running: bool,
    /// Set if no other engine could have started a container of this runtime for this user.
    pub sole_engine_of: Option<Runtime>,
    /// As in [`Sighting::engine_home`].
    pub home: Option<Arc<str>>,
    pub containers: Vec<ListedContainer>,
    /// `None` if it has none, or that cannot be read.
    pub store: Option<EngineStore>,
    /// `None` unless it was asked for.
    pub unserved: Option<Vec<Unserved>>,
    pub docker: Option<DockerDaemon>,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct DockerDaemon {
    pub pid: u32,
    /// As root reaches it from the host.
    pub socket: String,
    pub unit: Option<String>,
}

/// A container's place in a Compose project.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Compose {
    pub project: Arc<str>,
    pub service: Arc<str>,
}

/// A port that a container's settings ask for, and that it does not have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unserved {
    pub container: Owner,
    pub compose: Option<Compose>,
    pub wanted: Published,
    pub fate: Fate,
    pub unix_millis: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fate {
    /// With these three, its last start has failed.
    InUse,
    NoSuchAddress,
    AskedTwice,
    /// It runs in a network that publishes nothing: `host`, `none`, or another of this name.
    Ignored {
        network: String,
        is_internal: bool,
    },
    Exited(u8),
}

/// One run of a container. A restart under the same id is another run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RunKey(pub u64);

/// A pod on this node that is neither finished nor being deleted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub host_ports: Vec<(Port, IpAddr)>,
}
