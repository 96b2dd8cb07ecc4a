//! What takes a port.

use std::net::{IpAddr, SocketAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::kinds::{Breakage, ClaimType, State};
use crate::owner::Owner;
use crate::path::PathOutcome;
use crate::port::{Port, Protocol};
use crate::ranges::PortRange;
use crate::timestamp::Timestamp;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Holder {
    pub pid: u32,
    pub comm: String,
    /// Its systemd service.
    pub unit: Option<String>,
}

/// The ports of a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Span {
    pub first: u16,
    pub last: u16,
}

impl Span {
    pub fn of(ports: PortRange) -> Option<Self> {
        ports.has_several().then(|| Self { first: ports.first, last: ports.last() })
    }

    pub fn ports(span: Option<Self>, port: Port) -> PortRange {
        span.map_or(port.into(), |span| PortRange::new(port.protocol, span.first, span.last))
    }
}

/// The ports of a rule that forwards several, and where they lead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ForwardedSpan {
    pub first: u16,
    pub last: u16,
    /// True if all of them go to one port of the target, and false if each goes to the next.
    pub one_target: bool,
}

/// Something that takes a port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClaimReport {
    pub protocol: Protocol,
    pub port: u16,
    /// Null unless the port is one of a rule's range.
    pub range: Option<ForwardedSpan>,
    /// It is written as it is, and not once for each port of its range.
    #[serde(skip)]
    pub is_one_entry: bool,
    pub state: State,
    /// Set if its owner is alive, so that the state is healthy, and traffic does not reach it.
    pub broken: Option<Breakage>,
    /// Why the state is unknown, or which rule has it ignored.
    pub reason: Option<String>,
    pub r#type: ClaimType,
    pub address: IpAddr,
    pub target: Option<SocketAddr>,
    pub owner: Option<Owner>,
    /// Null while the owner lives, and if it died before anyone looked.
    pub owner_died: Option<Timestamp>,
    pub holders: Vec<Holder>,
    /// False for a TCP socket that is only bound; null for what is no TCP socket.
    pub listening: Option<bool>,
    /// Where a forward's rule is.
    pub rule: Option<String>,
    /// The rule is no engine's, and is never judged.
    #[serde(default)]
    pub foreign: bool,
    pub evidence: String,
    /// Null but for `portleak ports --details`.
    pub details: Option<Box<Details>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Details {
    /// The first holder's user and command line.
    pub user: Option<String>,
    pub command: Option<String>,
    pub image: Option<String>,
    /// When it was first seen. For what was there before portleak looked, when its process started.
    pub since: Option<Timestamp>,
    pub accept_queue: Option<AcceptQueue>,
    /// Whether a client outside may be served at its address and port: `outside` is neither null nor a failure.
    pub reachable_from_outside: bool,
    /// What such a client gets, as `why` tells it. Null if no client outside can dial it.
    #[serde(default)]
    pub outside: Option<PathOutcome>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AcceptQueue {
    pub waiting: u32,
    pub limit: u32,
}

/// A connected socket. It is never a claim, but it can make a bind fail.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Connection {
    pub protocol: Protocol,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// As `ss` writes it: `ESTAB`, `TIME-WAIT`.
    pub state: String,
    /// Until the kernel lets go of a connection that has been closed.
    pub seconds_left: Option<u32>,
    pub holders: Vec<Holder>,
    /// True if it came in through a listener, and false if it went out. Null if its ports do not tell.
    pub accepted: Option<bool>,
    /// Whether a server that sets SO_REUSEADDR can bind the port in spite of it. Null if that was not tried.
    pub reusable: Option<bool>,
}
