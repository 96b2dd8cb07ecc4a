//! Leaks, broken ports, and what to do about them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::causes::UnmetPort;
use crate::claim::{ClaimReport, Span};
use crate::kinds::{Breakage, Kind};
use crate::owner::Owner;
use crate::port::{Port, Protocol};
use crate::ranges::{PortRange, PortSet};
use crate::timestamp::Timestamp;

/// A pod or a container that a leak keeps from its port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Blocked {
    pub namespace: Option<String>,
    pub pod: Option<String>,
    /// Null for a pod.
    pub container: Option<String>,
}

impl From<&Owner> for Blocked {
    fn from(owner: &Owner) -> Self {
        let (namespace, pod) = (owner.namespace.as_deref(), owner.pod.as_deref());
        let container = namespace.and(pod).is_none().then(|| owner.label());
        Self { namespace: namespace.map(str::to_owned), pod: pod.map(str::to_owned), container }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Leak {
    /// Stable while the leak lasts.
    pub id: String,
    pub kind: Kind,
    pub protocol: Protocol,
    pub port: u16,
    /// Null unless the port is one of a range that has leaked as a whole, and that one fix frees.
    pub range: Option<Span>,
    /// It is written as it is, and not once for each port of its range.
    #[serde(skip)]
    pub is_one_entry: bool,
    /// When it was first judged leaked.
    pub since: Timestamp,
    pub owner: Option<Owner>,
    /// The owner has been started again, and the leak is its previous run's.
    pub owner_restarted: bool,
    pub blocking: bool,
    /// Up to 8 pods or containers that want the port.
    pub blocked: Vec<Blocked>,
    pub misroutes_to: Option<Owner>,
    /// How many clients it has turned away in the last five minutes.
    #[serde(default)]
    pub turned_away: u64,
    /// The containers whose last start has failed on it. Docker does not try them again.
    #[serde(default)]
    pub kept_down: Vec<UnmetPort>,
    /// When automatic reclaim will try to free it. Only in `scan` and `why`.
    #[serde(default)]
    pub reclaims_at: Option<Timestamp>,
    pub claims: Vec<ClaimReport>,
    pub remedy: Remedy,
}

impl Leak {
    pub fn key(&self) -> Port {
        Port { number: self.port, protocol: self.protocol }
    }
}

/// A published port of a live container that traffic does not reach. It is no leak.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BrokenPort {
    pub kind: Breakage,
    pub protocol: Protocol,
    pub port: u16,
    /// Null unless the port is one of a range that is broken as a whole.
    pub range: Option<Span>,
    /// It is written as it is, and not once for each port of its range.
    #[serde(skip)]
    pub is_one_entry: bool,
    pub owner: Owner,
    /// When it was first judged broken.
    pub since: Timestamp,
    pub evidence: String,
    pub remedy: Remedy,
}

impl BrokenPort {
    pub fn ports(&self) -> PortRange {
        Span::ports(self.range, Port { number: self.port, protocol: self.protocol })
    }

    pub fn count_ports(broken: &[Self]) -> usize {
        PortSet::from_iter(broken.iter().map(Self::ports)).count()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Remedy {
    pub summary: String,
    /// Safe to paste into a root shell on the node at any later time, because they judge anew.
    pub commands: Vec<String>,
    /// What `portleak reclaim` would do now, without its checks. Empty in a webhook call.
    pub by_hand: Vec<String>,
    /// Whether `portleak reclaim` will do it.
    pub reclaimable: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PastLeak {
    pub id: String,
    pub kind: Kind,
    pub protocol: Protocol,
    pub port: u16,
    #[serde(default)]
    pub range: Option<Span>,
    pub owner: Option<Owner>,
    pub since: Timestamp,
    pub until: Timestamp,
}

/// The id that a leak has on one of its ports. What follows the last dash is the same on all.
pub fn leak_id_on(id: &str, port: Port) -> String {
    format!("{}-{}-{}", port.protocol, port.number, id.rsplit('-').next().unwrap_or_default())
}
