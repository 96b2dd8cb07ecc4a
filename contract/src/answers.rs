//! What `scan`, `ports` and `why` print.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::causes::{LastHolder, UnmetPort};
use crate::claim::{ClaimReport, Connection, Holder};
use crate::kinds::Verdict;
use crate::leak::{BrokenPort, Leak, PastLeak, Remedy};
use crate::owner::{Owner, Runtime};
use crate::path::{Path, TurnedAway, Unpublished};
use crate::port::Protocol;
use crate::timestamp::Timestamp;

pub const SCHEMA: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BlindSpot {
    pub source: String,
    pub reason: String,
}

/// `portleak scan -o json`
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Scan {
    pub schema: u32,
    pub node: String,
    #[serde(serialize_with = "crate::per_port::leaks")]
    pub leaks: Vec<Leak>,
    #[serde(serialize_with = "crate::per_port::broken")]
    pub broken: Vec<BrokenPort>,
    /// Only with `--strict`: the clients that do not reach a live container's published port.
    #[serde(default)]
    pub unreachable: Vec<Path>,
    #[serde(serialize_with = "crate::per_port::claims")]
    pub unknown: Vec<ClaimReport>,
    /// Claims of dead containers that are still within their grace.
    #[serde(serialize_with = "crate::per_port::claims")]
    pub releasing: Vec<ClaimReport>,
    /// Claims that an ignore rule keeps from being judged.
    #[serde(serialize_with = "crate::per_port::claims")]
    pub ignored: Vec<ClaimReport>,
    pub blind_spots: Vec<BlindSpot>,
    /// Whether a leak could be missing from `leaks`.
    pub blind: bool,
    /// How many ports are taken.
    pub ports_checked: usize,
}

/// `portleak ports -o json`
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ports {
    pub schema: u32,
    pub node: String,
    #[serde(serialize_with = "crate::per_port::claims")]
    pub ports: Vec<ClaimReport>,
    /// As in `scan`. Such a port may have no claim at all.
    #[serde(serialize_with = "crate::per_port::broken")]
    pub broken: Vec<BrokenPort>,
    pub blind_spots: Vec<BlindSpot>,
}

/// `portleak why -o json`
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Story")]
pub struct Explanation {
    pub schema: u32,
    pub node: String,
    pub verdict: Verdict,
    pub summary: String,
    /// For each port, in the order in which an arriving packet meets them.
    #[serde(serialize_with = "crate::per_port::claims")]
    pub claims: Vec<ClaimReport>,
    #[serde(serialize_with = "crate::per_port::leaks")]
    pub leaks: Vec<Leak>,
    #[serde(serialize_with = "crate::per_port::broken")]
    pub broken: Vec<BrokenPort>,
    /// What becomes of clients' connections to the ports.
    #[serde(default)]
    pub paths: Vec<Path>,
    /// In the last five minutes. Only an agent counts them.
    #[serde(default)]
    pub turned_away: Vec<TurnedAway>,
    /// Only for a container or a pod.
    #[serde(default)]
    pub unpublished: Vec<Unpublished>,
    pub connections: Vec<Connection>,
    pub conflicts: Vec<Conflict>,
    #[serde(default)]
    pub unmet: Vec<UnmetPort>,
    /// Those of the question that this host does not have, so that nothing can bind them.
    #[serde(default)]
    pub missing_addresses: Vec<IpAddr>,
    /// Only for a free port.
    #[serde(default)]
    pub last_holder: Option<LastHolder>,
    /// How to have a port that something alive has.
    #[serde(default)]
    pub remedy: Option<Remedy>,
    pub recent_leaks: Vec<PastLeak>,
    pub notes: Vec<String>,
    /// An engine last had the port for a dead container and does not answer, so it may still refuse it.
    pub engine_unheard: bool,
    pub blind_spots: Vec<BlindSpot>,
    /// Whether a leak could be missing from `leaks`.
    pub blind: bool,
}

/// Binds of one program that were refused with EADDRINUSE, or a start that an engine refused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Conflict {
    pub protocol: Protocol,
    pub port: u16,
    pub address: IpAddr,
    /// The last of them.
    pub time: Timestamp,
    pub count: u64,
    pub pid: u32,
    pub comm: String,
    pub container: Option<Owner>,
    /// The engine that refused to start `container` before any bind. Null if the kernel refused a bind.
    pub refused_by: Option<Runtime>,
    /// Null if what had the port was gone by the next look.
    pub blocker: Option<Blocker>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Blocker {
    pub holders: Vec<Holder>,
    pub owner: Option<Owner>,
    pub leak: bool,
}
