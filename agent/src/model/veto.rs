//! What the veto finds: the signs of life that stop a step of `reclaim`.

use std::net::SocketAddr;

use super::{ContainerId, Mapping, Owner, SignKind};

/// All that the veto is told of a step: what it would end or cut off, and whose that is supposed to be.
#[derive(Clone, Debug)]
pub struct Intent {
    pub object: Object,
    pub owner: Option<ContainerId>,
}

#[derive(Clone, Copy, Debug)]
pub enum Object {
    Process(u32),
    /// A rule, or flows.
    Traffic(Mapping),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sign {
    /// The process is the service manager, an engine's daemon, or portleak itself.
    Needed {
        process: String,
    },
    OwnCgroup {
        process: String,
        cgroup: String,
    },
    /// It is no engine's helper, and made its sockets outside any container.
    HostProcess {
        process: String,
    },
    /// The container has the process, or the process works for it.
    Runs(Owner),
    /// The container runs, and publishes the port to the target.
    Publishes(Owner),
    /// Its engine has forgotten it, and its init still runs.
    InitRuns(Owner),
    /// `None` while nothing names the container.
    Starting(Option<Owner>),
    Answers {
        target: SocketAddr,
        reply: Reply,
    },
    /// With the reason.
    Unchecked(String),
}

/// How a target has shown that it is there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Connection,
    Reset,
    Neighbour,
    Flows,
    Container(Owner),
    /// The host, or a process, router or virtual machine on it, has the address.
    OnHost,
    /// The network of a Nomad allocation has the address, and waits for a task.
    Allocation,
}

impl Sign {
    pub fn kind(&self) -> SignKind {
        match self {
            Self::Needed { .. } | Self::OwnCgroup { .. } | Self::HostProcess { .. } => SignKind::Supervised,
            Self::Runs(_) | Self::Publishes(_) | Self::InitRuns(_) => SignKind::Running,
            Self::Starting(_) => SignKind::Starting,
            Self::Answers { .. } => SignKind::Answers,
            Self::Unchecked(_) => SignKind::Unchecked,
        }
    }
}
