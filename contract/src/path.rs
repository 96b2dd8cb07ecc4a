//! What becomes of a client's connection.

use std::net::{IpAddr, SocketAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::claim::Holder;
use crate::leak::Remedy;
use crate::named_enum;
use crate::owner::Owner;
use crate::port::Protocol;

named_enum! {
    /// What the client gets.
    PathOutcome {
        Served = "served",
        Refused = "refused",
        Dropped = "dropped",
        Forwarded = "forwarded",
        Depends = "depends",
        Unknown = "unknown",
    }
}

impl PathOutcome {
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Refused | Self::Dropped)
    }
}

named_enum! {
    PathCause {
        Filtered = "filtered",
        NoForwarding = "no_forwarding",
        NoRoute = "no_route",
        ConntrackFull = "conntrack_full",
        QueueFull = "queue_full",
        WrongAddress = "wrong_address",
        WrongPort = "wrong_port",
        WrongProtocol = "wrong_protocol",
        Paused = "paused",
        NoListener = "no_listener",
    }
}

/// One client's new connection to one address and port. It is worked out, and no packet is sent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Path {
    pub protocol: Protocol,
    pub port: u16,
    /// `outside`, `host`, or the address or container that was asked for.
    pub from: String,
    /// The address that the client is taken to have.
    pub source: Option<IpAddr>,
    /// The address that it dials.
    pub to: IpAddr,
    pub outcome: PathOutcome,
    /// Null when served. For `depends` and `unknown`, what stops it if it is stopped.
    pub cause: Option<PathCause>,
    /// Why, in a few words. Null when served.
    pub reason: Option<String>,
    /// The rule or policy that has stopped it or leaves it in doubt, or else the one that has sent it elsewhere.
    pub rule: Option<PathRule>,
    pub reaches: Option<Reaches>,
    /// Its way, in words. The last says how it ends.
    pub steps: Vec<String>,
    pub notes: Vec<String>,
    /// What would stop it next, once the first obstacle is out of the way.
    pub behind: Vec<PathObstacle>,
    /// The Kubernetes Service whose rules it meets.
    pub service: Option<String>,
    /// Each place that it may be sent to, if there are several.
    pub backends: Vec<PathBackend>,
    pub remedy: Option<Remedy>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PathRule {
    /// `nftables`, `iptables-nft` or `iptables-legacy`.
    pub backend: String,
    /// nftables' own have their family in front, as `inet firewalld`.
    pub table: String,
    pub chain: String,
    /// What portleak does not read of a rule stands as `...`.
    pub text: String,
    /// Such as `ufw`, `firewalld`, `fail2ban`, `kube-proxy` or `Docker`. Null if that does not show.
    pub writer: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Reaches {
    /// The destination after NAT.
    pub address: SocketAddr,
    pub owner: Option<Owner>,
    pub holders: Vec<Holder>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PathObstacle {
    pub cause: PathCause,
    pub reason: String,
    pub rule: Option<PathRule>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PathBackend {
    pub reaches: Reaches,
    pub outcome: PathOutcome,
    pub cause: Option<PathCause>,
}

/// What a container listens on, and has not published.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Unpublished {
    pub protocol: Protocol,
    pub port: u16,
    pub address: IpAddr,
}

/// Real clients' attempts to connect that have failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TurnedAway {
    pub protocol: Protocol,
    /// The host port that they dialled.
    pub port: u16,
    /// The kernel's own, such as `netfilter_drop` or `no_socket`; or `queue_full`; or `unknown` if it gives none.
    pub reason: String,
    pub count: u64,
}
