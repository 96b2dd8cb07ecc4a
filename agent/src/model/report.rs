//! The ledger's answers. Their JSON is the public contract: fields are added, never changed.

use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::per_port::{broken_per_port, claims_per_port, leaks_per_port};
use super::{Connection, Owner, Port, PortRange, PortSet, Process, Protocol, Runtime};

pub const SCHEMA: u32 = 1;

/// Declares an enum whose JSON name is also its name in metrics and tables.
macro_rules! named_enum {
    ($(#[$meta:meta])* $enum:ident { $($variant:ident = $name:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
        pub enum $enum {
            $(#[serde(rename = $name)] $variant,)+
        }

        impl $enum {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }
    };
}

pub(super) use named_enum;

named_enum! {
    /// A leak's kind is the first of these that one of its claims has.
    Kind {
        OrphanedProxy = "orphaned_proxy",
        SurvivingProcess = "surviving_process",
        InheritedSocket = "inherited_socket",
        StaleForward = "stale_forward",
        StaleConntrack = "stale_conntrack",
        EngineReservation = "engine_reservation",
    }
}

named_enum! {
    /// Why traffic does not reach a live container's published port.
    Breakage {
        LostForward = "lost_forward",
        BypassingFlow = "bypassing_flow",
    }
}

named_enum! {
    /// In the order in which an arriving packet meets them. None meets a reservation.
    ClaimType {
        Conntrack = "conntrack",
        Forward = "forward",
        Socket = "socket",
        Reservation = "reservation",
    }
}

impl ClaimType {
    /// A leak lists its claims in the order of the kinds that they give it.
    pub fn place_in_leak(self) -> impl Ord {
        (self == Self::Reservation, Reverse(self))
    }
}

named_enum! {
    /// The worst comes last.
    State {
        Healthy = "healthy",
        Releasing = "releasing",
        Unknown = "unknown",
        Leaked = "leaked",
    }
}

named_enum! {
    Verdict {
        Free = "free",
        InUse = "in_use",
        Releasing = "releasing",
        Unknown = "unknown",
        Leaked = "leaked",
    }
}

named_enum! {
    /// What a leak does to the living.
    Harm {
        Blocking = "blocking",
        Misrouting = "misrouting",
    }
}

named_enum! {
    Activity {
        Bind = "bind",
        Listen = "listen",
        Release = "release",
        Exit = "exit",
        Death = "death",
        Leak = "leak",
        Resolved = "resolved",
        Lost = "lost",
        Broken = "broken",
        Recovered = "recovered",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Holder {
    pub pid: u32,
    pub comm: String,
    /// Its systemd service.
    pub unit: Option<String>,
}

impl From<&Process> for Holder {
    fn from(process: &Process) -> Self {
        Self { pid: process.key.pid, comm: process.comm.clone(), unit: process.unit.clone() }
    }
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
    #[serde(skip)]
    pub is_for_one_port: bool,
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
    pub owner_died: Option<String>,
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
    pub since: Option<String>,
    pub accept_queue: Option<AcceptQueue>,
    /// Whether another host's packets get to it, firewall filters aside.
    pub reachable_from_outside: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AcceptQueue {
    pub waiting: u32,
    pub limit: u32,
}

/// A pod or a container that a leak keeps from its port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Blocked {
    pub namespace: Option<String>,
    pub pod: Option<String>,
    /// Null for a pod.
    pub container: Option<String>,
}

impl Blocked {
    pub fn label(&self) -> String {
        match self {
            Self { namespace: Some(namespace), pod: Some(pod), .. } => format!("pod {namespace}/{pod}"),
            _ => format!("container {}", self.container.as_deref().unwrap_or_default()),
        }
    }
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
    #[serde(skip)]
    pub is_for_one_port: bool,
    /// When it was first judged leaked.
    pub since: String,
    pub owner: Option<Owner>,
    /// The owner has been started again, and the leak is its previous run's.
    pub owner_restarted: bool,
    pub blocking: bool,
    /// Up to 8 pods or containers that want the port.
    pub blocked: Vec<Blocked>,
    pub misroutes_to: Option<Owner>,
    pub claims: Vec<ClaimReport>,
    pub remedy: Remedy,
}

impl Leak {
    pub fn owner_in_words(&self) -> String {
        match &self.owner {
            Some(owner) if self.owner_restarted => format!("the previous run of {owner}"),
            Some(owner) => owner.to_string(),
            None => "a container that was never seen".to_owned(),
        }
    }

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
    #[serde(skip)]
    pub is_for_one_port: bool,
    pub owner: Owner,
    /// When it was first judged broken.
    pub since: String,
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
    #[serde(serialize_with = "leaks_per_port")]
    pub leaks: Vec<Leak>,
    #[serde(serialize_with = "broken_per_port")]
    pub broken: Vec<BrokenPort>,
    #[serde(serialize_with = "claims_per_port")]
    pub unknown: Vec<ClaimReport>,
    /// Claims of dead containers that are still within their grace.
    #[serde(serialize_with = "claims_per_port")]
    pub releasing: Vec<ClaimReport>,
    /// Claims that an ignore rule keeps from being judged.
    #[serde(serialize_with = "claims_per_port")]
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
    #[serde(serialize_with = "claims_per_port")]
    pub ports: Vec<ClaimReport>,
    /// As in `scan`. Such a port may have no claim at all.
    #[serde(serialize_with = "broken_per_port")]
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
    #[serde(serialize_with = "claims_per_port")]
    pub claims: Vec<ClaimReport>,
    #[serde(serialize_with = "leaks_per_port")]
    pub leaks: Vec<Leak>,
    #[serde(serialize_with = "broken_per_port")]
    pub broken: Vec<BrokenPort>,
    pub connections: Vec<Connection>,
    pub conflicts: Vec<Conflict>,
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
    pub time: String,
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PastLeak {
    pub id: String,
    pub kind: Kind,
    pub protocol: Protocol,
    pub port: u16,
    #[serde(default)]
    pub range: Option<Span>,
    pub owner: Option<Owner>,
    pub since: String,
    pub until: String,
}

/// One line of `portleak watch -o json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WatchLine {
    pub schema: u32,
    pub time: String,
    pub event: Activity,
    pub protocol: Option<Protocol>,
    pub port: Option<u16>,
    /// Set when a range of ports leaks or is resolved.
    pub range: Option<Span>,
    pub address: Option<IpAddr>,
    pub pid: Option<u32>,
    pub comm: Option<String>,
    pub container: Option<Owner>,
    /// Why a bind or a listen failed, such as `EADDRINUSE`.
    pub error: Option<String>,
    pub text: String,
}
