//! The places that a rule or a proxy can lead to.

use std::net::IpAddr;

use super::Time;

/// A network namespace that has a live process.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    pub inode: u64,
    /// Those that a rule of this host could lead to: none for a rootless or nested container.
    pub addresses: Vec<IpAddr>,
    /// The start of its oldest process that has a cgroup of its own, and is in no container.
    pub oldest_service: Option<Time>,
}

/// What is at an address that no [`Network`] shows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Target {
    #[default]
    Nothing,
    /// The host itself, a virtual machine on it, or a namespace on it that the route goes through.
    OnHost,
    /// Another machine has answered for it.
    OtherMachine,
    /// Its route leaves this host, and nothing has answered for it here.
    OffHost,
    /// The network with this inode has it in a stack of its own, as under gVisor.
    Sandbox(u64),
    Empty(EmptyNetwork),
    /// These are on its bridge, and do not show the kernel their addresses.
    Unclear {
        sandboxes: Vec<u64>,
        has_virtual_machine: bool,
    },
    Unreadable,
}

/// A network namespace that has no process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EmptyNetwork {
    /// Known if it is mounted somewhere.
    pub inode: Option<u64>,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// By its name, Docker or Podman made it for one container.
    OneContainer,
    /// It routes between links, or has rules or sockets.
    Forwarding,
    Idle,
    /// It cannot be entered, to see which.
    Unknown,
}
