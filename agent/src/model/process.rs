//! Processes that hold a socket.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::{ContainerId, Holder, Port, Runtime, Time};

/// Pids are reused; a pid with its start time is not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessKey {
    pub pid: u32,
    pub started: Time,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Process {
    pub key: ProcessKey,
    pub comm: String,
    pub role: Role,
    /// The container whose cgroup it is in.
    pub container: Option<ContainerId>,
    /// Its cgroup, unless that is a container's, the root's or an engine's.
    pub own_cgroup: Option<OwnCgroup>,
    /// Set if it has a root directory and mounts of its own, outside any container's cgroup.
    pub isolation: Option<Isolation>,
    /// Read only for a process that has to do with a container.
    pub account: Option<Account>,
    /// Its systemd service.
    pub unit: Option<String>,
    /// Stopped by a signal.
    pub stopped: bool,
    /// The program that started it has exited, and it is no running service's main process.
    pub is_stray: bool,
}

pub struct SocketUnit {
    pub port: Port,
    pub name: String,
    /// The one that it starts.
    pub service: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnCgroup {
    /// The last part of its path.
    pub name: String,
    /// It is a virtual machine's or a system container's.
    pub is_guest: bool,
    /// The process was born elsewhere, as one is that a container has put here.
    pub was_moved_in: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Isolation {
    /// The container that its mounts were made for.
    pub mounts_of: Option<ContainerId>,
    /// The files that name that container have been deleted, or are where an engine keeps them
    /// that always makes a cgroup.
    pub had_cgroup: bool,
    /// Its `/dev` is the one that OCI runtimes mount.
    pub made_by_runtime: bool,
    /// It has a PID namespace of its own, or a parent outside its mounts that did not merely adopt it.
    pub is_supervised: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Account {
    pub uid: u32,
    /// The user who made its user namespace, or else `uid`.
    pub user: u32,
}

impl Process {
    pub fn is_daemon(&self) -> bool {
        matches!(self.role, Role::Daemon(_) | Role::PortDriver | Role::UserForwarder { .. })
    }

    pub fn is_child_of_engine(&self) -> bool {
        matches!(&self.role, Role::Proxy(proxy) if proxy.child_of_engine)
    }

    pub fn mounts_of(&self) -> Option<&ContainerId> {
        self.isolation.as_ref()?.mounts_of.as_ref()
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.comm, self.key.pid)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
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
    /// The same, but it is told of each port while it runs, and no engine lists those.
    UserForwarder { user: u32 },
    /// Holds the published ports of one container.
    Proxy(Proxy),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proxy {
    pub runtime: Runtime,
    pub serves: Serves,
    /// The engine that started it is still its parent.
    pub child_of_engine: bool,
}

/// What ties a proxy to its container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Serves {
    Target(SocketAddr),
    Container {
        id: ContainerId,
        /// Tells one run of the container from the next.
        supervisor: Option<ProcessKey>,
    },
    /// A system container, which is known only by this name and by its init.
    Instance {
        name: ContainerId,
        is_running: bool,
    },
    /// A network namespace, by inode.
    Network(u64),
    /// The command that launched it is still starting its container.
    Starting,
    /// It had a pipe to a conmon, and the other end is gone.
    Nobody,
    Unreadable,
}

impl From<&Process> for Holder {
    fn from(process: &Process) -> Self {
        Self { pid: process.key.pid, comm: process.comm.clone(), unit: process.unit.clone() }
    }
}
