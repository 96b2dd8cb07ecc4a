//! Processes that hold a socket.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::{ContainerId, Runtime, Time};

/// Pids are reused; a pid with its start time is not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessKey {
    pub pid: u32,
    pub started: Time,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub key: ProcessKey,
    pub comm: String,
    pub role: Role,
    /// The container whose cgroup it is in.
    pub container: Option<ContainerId>,
    /// Outside any container's cgroup, it still has a container's root and namespaces.
    pub isolated: bool,
    /// The container that an isolated process's mounts were made for.
    pub mounts_of: Option<ContainerId>,
    /// Its systemd service.
    pub unit: Option<String>,
    /// Stopped by a signal.
    pub stopped: bool,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.comm, self.key.pid)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    #[default]
    Plain,
    /// The process that took this census.
    Observer,
    /// PID 1, or a user's systemd.
    ServiceManager,
    /// An engine's own process, which all its containers need.
    Daemon(Runtime),
    /// Forwards the ports of all of one user's rootless containers.
    PortDriver,
    /// Holds the published ports of one container.
    Proxy(Proxy),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proxy {
    pub runtime: Runtime,
    pub serves: Serves,
    /// The engine that started it is still its parent.
    pub child_of_engine: bool,
}

/// What ties a proxy to its container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Serves {
    Target(SocketAddr),
    Container {
        id: ContainerId,
        /// Tells one run of the container from the next.
        supervisor: Option<ProcessKey>,
    },
    /// A network namespace, by inode.
    Network(u64),
    /// The tie was there to read, and its other end is gone.
    Nobody,
    Unreadable,
}
