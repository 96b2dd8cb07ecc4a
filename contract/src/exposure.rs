//! What `exposed` prints.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::Serialize;

use crate::answers::BlindSpot;
use crate::leak::Remedy;
use crate::path::{PathObstacle, PathOutcome, Reaches};
use crate::port::Protocol;

/// `portleak exposed -o json`
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Exposure {
    pub schema: u32,
    pub node: String,
    /// The surprises come first.
    pub exposed: Vec<OpenPort>,
    /// What only a neighbour on the link can reach: containers' own addresses, and ports on 127.0.0.1.
    pub neighbours: Vec<OpenPort>,
    pub blind_spots: Vec<BlindSpot>,
    /// Whether an open port could be missing from `exposed`.
    pub blind: bool,
}

/// A port that clients outside reach, at one address and over one link.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct OpenPort {
    pub protocol: Protocol,
    pub port: u16,
    /// The same as `port`, unless over 1,024 ports in a row are open alike.
    pub last_port: u16,
    pub link: String,
    /// The address that they dial.
    pub to: IpAddr,
    /// Their networks, as CIDRs. These may span addresses that no client on the link can have.
    pub open_to: Vec<String>,
    /// They would have taken over 1,024 networks to name, so `open_to` has wider ones.
    pub widened: bool,
    /// Never a failure. With `unknown`, nothing that portleak can read stops them.
    pub outcome: PathOutcome,
    /// For `depends` and `unknown`.
    pub reason: Option<String>,
    pub reaches: Option<Reaches>,
    pub service: Option<String>,
    /// It is forwarded, and the host's rules would stop some of these clients on their way to a daemon.
    pub bypasses_firewall: bool,
    /// The first such rule.
    pub firewall: Option<PathObstacle>,
    /// It is outside `--allow` or, without that flag, it bypasses the firewall.
    pub surprise: bool,
    /// It closes the port. If it is only a bypass that surprises, then to the clients that the firewall would stop.
    pub remedy: Remedy,
}
