//! A claim: something that takes a port, what we remember of it, and what we make of it.

use std::borrow::Cow;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::run::RunKey;
use crate::model::{
    ClaimType, Flows, Forward, Kind, Mapping, Owner, Port, Process, ProcessKey, RuleOwner, Runtime, Socket,
    State, Time,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Thing {
    Socket(Socket),
    Forward(Forward),
    Flows(Flows),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClaimKey {
    pub port: Port,
    identity: Identity,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Identity {
    BeforeAll,
    Flows(Mapping),
    /// With a hash of the rule's place and text. A firewall reload changes every handle.
    Forward(Mapping, u64),
    Socket(IpAddr, u64),
    AfterAll,
}

impl ClaimKey {
    pub fn all_on(port: Port) -> Range<Self> {
        Self { port, identity: Identity::BeforeAll }..Self { port, identity: Identity::AfterAll }
    }
}

impl Thing {
    pub fn key(&self) -> ClaimKey {
        let identity = match self {
            Self::Socket(socket) => Identity::Socket(socket.address.ip(), socket.inode),
            Self::Forward(Forward { mapping, rule, .. }) => Identity::Forward(
                *mapping,
                BuildHasherDefault::<DefaultHasher>::new().hash_one((&rule.place, &rule.text)),
            ),
            Self::Flows(flows) => Identity::Flows(flows.mapping),
        };
        ClaimKey { port: self.port(), identity }
    }

    pub fn port(&self) -> Port {
        match self {
            Self::Socket(socket) => socket.port(),
            Self::Forward(Forward { mapping, .. }) | Self::Flows(Flows { mapping, .. }) => mapping.port(),
        }
    }

    pub fn address(&self) -> IpAddr {
        match self {
            Self::Socket(socket) => socket.address.ip(),
            Self::Forward(Forward { mapping, .. }) | Self::Flows(Flows { mapping, .. }) => mapping.host.ip(),
        }
    }

    pub fn claim_type(&self) -> ClaimType {
        match self {
            Self::Socket(_) => ClaimType::Socket,
            Self::Forward(_) => ClaimType::Forward,
            Self::Flows(_) => ClaimType::Conntrack,
        }
    }

    pub fn holders(&self) -> &[Arc<Process>] {
        match self {
            Self::Socket(socket) => &socket.holders,
            _ => &[],
        }
    }

    /// The lowest gets an arriving packet.
    pub fn precedence(&self) -> (ClaimType, u32) {
        (self.claim_type(), if let Self::Forward(forward) = self { forward.rank } else { 0 })
    }
}

/// Whose a claim is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// It never had a container.
    #[default]
    Unowned,
    Live(RunKey),
    /// `None` for an owner that was never seen.
    Dead(Option<RunKey>),
    /// A dead run of this container. It becomes `Dead` once the run has been looked up or made.
    Gone(Owner),
    Unknown(String),
}

impl Standing {
    pub fn run(&self) -> Option<RunKey> {
        match self {
            Self::Live(key) | Self::Dead(Some(key)) => Some(*key),
            _ => None,
        }
    }

    pub fn is_dead(&self) -> bool {
        matches!(self, Self::Dead(_) | Self::Gone(_))
    }
}

/// How a claim is tied to its owner, which decides what the tie proves after the owner's death.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tie {
    /// The container's processes made or hold the socket.
    #[default]
    Workload,
    /// An engine made it for the container.
    Engine,
    /// The container has the address that it leads to, and nothing says more.
    Address,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Finding {
    pub standing: Standing,
    pub tie: Tie,
    /// The kind of leak that it is or would be.
    pub kind: Option<Kind>,
    pub evidence: Cow<'static, str>,
    pub target: Option<SocketAddr>,
    pub misroutes_to: Option<RunKey>,
    /// Keeps a dead owner's claim from being called a leak: after the grace it is unknown.
    pub doubt: Option<String>,
    /// The engine whose job it is to release it.
    pub engine: Option<Runtime>,
    /// When an engine launched it, if its container may be yet to start.
    pub launched: Option<Time>,
    /// The holders that are the owner's processes or its proxies.
    pub own_holders: Vec<ProcessKey>,
    /// It leads to something alive, and its owner's death has no witness: enough to alert, and not to act.
    #[serde(skip)]
    pub lacks_witness: bool,
}

impl Finding {
    pub fn new(standing: Standing, evidence: impl Into<Cow<'static, str>>) -> Self {
        Self { standing, evidence: evidence.into(), ..Self::default() }
    }
}

/// What was true of a claim while its owner lived.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub owner: Option<RunKey>,
    pub tie: Tie,
    pub own_holders: Vec<ProcessKey>,
    pub made_in: Option<RunKey>,
    /// A process has been seen to hold the socket, so it is not the kernel's own.
    pub was_held: bool,
    pub network: NetworkMemory,
}

/// What has been seen of the network namespace that a rule leads into.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NetworkMemory {
    #[default]
    Unseen,
    /// With its inode, if that is known.
    Seen(Option<u64>),
    /// It has gone, so whatever has the address now is something else.
    Ended,
}

impl Memory {
    /// The owner, if it was an engine that held the claim for it.
    pub fn owner_through_engine(&self) -> Option<RunKey> {
        self.owner.filter(|_| self.tie != Tie::Workload)
    }
}

/// A conntrack entry's timer, from one look to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pulse {
    pub sampled: Time,
    pub expires: Time,
    /// A packet came some time after this.
    pub refreshed_after: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub thing: Thing,
    pub first_seen: Time,
    pub memory: Memory,
    pub finding: Finding,
    pub state: State,
    /// When its grace began.
    pub suspect_since: Option<Time>,
    /// A bind has failed on it since its owner died.
    pub blocked_a_bind: bool,
    pub pulse: Option<Pulse>,
    #[serde(skip)]
    pub in_last_look: bool,
    /// The last look that had it was the first.
    #[serde(skip)]
    pub is_new: bool,
    #[serde(skip)]
    pub ignored_by: Option<&'static str>,
    #[serde(skip)]
    pub released_at: Option<Time>,
    /// Binds refused during its grace, to be counted once it is known whether a leak refused them.
    #[serde(skip)]
    pub uncounted_binds: u64,
    /// It was not there at an earlier look of ours.
    #[serde(skip)]
    pub was_seen_to_appear: bool,
    /// Since when its traffic has gone to another container.
    #[serde(skip)]
    pub misrouting_since: Option<Time>,
    /// When its engine last released a port of a container that died at about the same time.
    #[serde(skip)]
    pub engine_progressed: Option<Time>,
    #[serde(skip)]
    pub engine_needs: EngineNeeds,
}

/// The time that its engine has earned by being hard at work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EngineNeeds {
    pub until: Time,
    pub is_measured: bool,
}

impl Claim {
    pub fn new(thing: Thing, now: Time) -> Self {
        Self {
            thing,
            first_seen: now,
            memory: Memory::default(),
            finding: Finding::default(),
            state: State::Healthy,
            suspect_since: None,
            blocked_a_bind: false,
            pulse: None,
            in_last_look: true,
            is_new: true,
            ignored_by: None,
            released_at: None,
            uncounted_binds: 0,
            was_seen_to_appear: false,
            misrouting_since: None,
            engine_progressed: None,
            engine_needs: EngineNeeds::default(),
        }
    }

    pub fn is_leaked(&self) -> bool {
        self.state == State::Leaked
    }

    /// Healthy on its own merits, and not by an ignore rule.
    pub fn is_live(&self) -> bool {
        matches!(self.finding.standing, Standing::Live(_) | Standing::Unowned)
    }

    pub fn is_of_a_container(&self) -> bool {
        self.finding.standing != Standing::Unowned
    }

    /// The container that a rule names, while the rule is healthy for want of a witness.
    pub fn awaited_id(&self) -> Option<&str> {
        match &self.thing {
            Thing::Forward(forward) if let Some(RuleOwner::ContainerId(id)) = &forward.rule.owner => {
                (!self.is_of_a_container()).then_some(id)
            }
            _ => None,
        }
    }

    pub fn mapping(&self) -> Option<Mapping> {
        let port = self.thing.port();
        let host = SocketAddr::new(self.thing.address(), port.number);
        Some(Mapping { protocol: port.protocol, host, target: self.finding.target? })
    }

    /// Two owners that were never seen are one if they had one address.
    pub fn same_dead_owner(&self, other: &Self) -> bool {
        let address = |claim: &Self| claim.finding.target.map(|target| target.ip());
        match (&self.finding.standing, &other.finding.standing) {
            (Standing::Dead(Some(mine)), Standing::Dead(Some(theirs))) => mine == theirs,
            (Standing::Dead(_), Standing::Dead(_)) => {
                address(self).is_some() && address(self) == address(other)
            }
            _ => false,
        }
    }

    /// The runs that must be kept for its sake.
    pub fn runs(&self) -> impl Iterator<Item = RunKey> + use<> {
        let (memory, finding) = (&self.memory, &self.finding);
        [memory.owner, memory.made_in, finding.standing.run(), finding.misroutes_to].into_iter().flatten()
    }
}
