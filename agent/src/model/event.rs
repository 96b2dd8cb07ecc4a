//! What goes into the ledger, and what comes out.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::{
    AutoReclaim, BrokenPort, ClaimType, Conflict, EngineReport, Followed, Harm, Health, Leak, LossKind,
    Owner, Pod, Port, PortRange, Protocol, ReachChange, Snapshot, Time, TurnedAway,
};

#[derive(Clone, Debug)]
pub enum Observation {
    Snapshot(Box<Snapshot>),
    Event(Event),
    /// The probes dropped events, and anything may have happened.
    EventsLost,
    Report(EngineReport),
    Health(Health),
    /// This node's pods, by the API server.
    Pods(Arc<[Pod]>),
    Followed(Box<Followed>),
    /// Since the last time.
    TurnedAway(Vec<(TurnedAway, LossKind)>),
    /// An engine is no longer on the node.
    SourceGone(String),
}

/// One thing that a probe saw.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub time: Time,
    pub happening: Happening,
    pub pid: u32,
    pub comm: String,
    /// The container that the process is in, or that the cgroup is for.
    pub container: Option<Owner>,
    /// As a shell gives it, if the process is exiting.
    pub exit_status: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Happening {
    Socket {
        call: Call,
        protocol: Protocol,
        address: SocketAddr,
        errno: Option<i32>,
    },
    /// A bind in another network namespace failed with EADDRINUSE.
    RefusedElsewhere {
        protocol: Protocol,
        address: SocketAddr,
    },
    LegacyRulesReplaced,
    Exit,
    CgroupFilled,
    CgroupEmptied,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Bind,
    Listen,
    Release,
}

impl Event {
    pub fn port(&self) -> Option<Port> {
        match self.happening {
            Happening::Socket { protocol, address, .. } => Some(Port { number: address.port(), protocol }),
            _ => None,
        }
    }

    /// `None` unless it is a bind or a listen that failed for one of these causes.
    pub fn failure(&self) -> Option<FailedBind> {
        let (cause, protocol, address) = match self.happening {
            Happening::Socket { errno: Some(libc::EADDRINUSE), protocol, address, .. } => {
                (BindFailure::InUse, protocol, address)
            }
            Happening::Socket { errno: Some(libc::EACCES), protocol, address, .. } => {
                (BindFailure::NotAllowed, protocol, address)
            }
            Happening::Socket { errno: Some(libc::EADDRNOTAVAIL), protocol, address, .. } => {
                (BindFailure::NoSuchAddress, protocol, address)
            }
            Happening::RefusedElsewhere { protocol, address } => {
                (BindFailure::InUseElsewhere, protocol, address)
            }
            _ => return None,
        };
        let (port, comm, container) =
            (Port { number: address.port(), protocol }, self.comm.clone(), self.container.clone());
        Some(FailedBind { port, address: address.ip(), cause, comm, container })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BindFailure {
    InUse,
    NotAllowed,
    NoSuchAddress,
    /// In another network namespace than the agent's.
    InUseElsewhere,
}

/// What the tries of one program have in common.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FailedBind {
    pub port: Port,
    pub address: IpAddr,
    pub cause: BindFailure,
    pub comm: String,
    pub container: Option<Owner>,
}

/// The name of the thread with which a command tries whether a port can be bound. Its tries are no events.
pub const TRIAL_THREAD: &str = "portleak-trial";

#[derive(Clone, Debug, PartialEq)]
pub enum Change<L = Leak, B = BrokenPort> {
    Died {
        owner: Owner,
        ports: Vec<PortRange>,
    },
    LeakStarted(Box<L>),
    LeakWorsened(Box<L>, Harm),
    LeakEnded(Box<L>),
    AutoReclaim(Box<AutoReclaim>),
    PortBroke(Box<B>),
    PortRecovered(Box<B>),
    Reach(Box<ReachChange>),
    /// An engine would not start a container, since its port was taken.
    StartRefused(Box<Conflict>),
    /// A dead container's claim went away.
    Released {
        claim: ClaimType,
        after: Duration,
    },
    BindsRefused {
        protocol: Protocol,
        by_leak: bool,
        count: u64,
    },
}
