//! NAT rules that publish a port, and the conntrack flows they leave behind.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Mapping, Runtime};

/// What a rule itself says about whose it is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RuleOwner {
    /// 64 hex digits, with nerdctl's namespace prefix taken off.
    ContainerId(String),
    /// Whatever else the caller of a CNI plugin passed as an id, such as a Nomad allocation.
    Text(String),
    /// CRI-O keeps only a hash of the sandbox's id, and under iptables the pod's name.
    Crio { hash: String, pod: Option<PodName> },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PodName {
    pub name: String,
    pub namespace: String,
}

/// One DNAT rule or map element. It has several forwards only if other rules cut its range in parts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    /// The engine that writes such rules, where only one does.
    pub maker: Option<Runtime>,
    pub owner: Option<RuleOwner>,
    /// Every host port that goes when the rule is deleted.
    pub ports: RangeInclusive<u16>,
    /// The interface whose traffic it leaves alone, which in Docker's rules is the container's bridge.
    pub bridge: Option<String>,
    /// Where it is, for people: `iptables nat DOCKER`, `nft inet netavark nv_2f259bab_dnat`.
    pub place: String,
    /// The whole rule, as its tool spells it. With `place`, this tells one rule from another.
    pub text: String,
    /// Shell commands that delete it by hand, safe to paste.
    pub delete_commands: Vec<String>,
    pub keeper: Option<Keeper>,
}

/// A program that has its own copy of a rule and would write it again, so only it may delete the rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Keeper {
    Firewalld,
    Cilium,
}

/// A host port, or a range, that a reachable rule sends to a container's address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forward {
    pub mapping: Mapping,
    /// The order in which an arriving packet meets the rules: the lowest rank that matches wins.
    pub rank: u32,
    pub reach: Reach,
    pub rule: Arc<Rule>,
}

/// Whose packets come to a rule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reach {
    /// Conntrack translates every new flow to the port.
    Everyone,
    /// All but those that come from the engine's own bridges, or over loopback.
    Outsiders,
    #[default]
    SomeSenders,
    /// Nothing leads a packet from another host to it.
    HostOnly,
}

/// The UDP conntrack entries that one mapping's DNAT has pinned to one target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flows {
    /// `host` is the address and port that the clients send to.
    pub mapping: Mapping,
    pub entries: u32,
    /// The longest time that any of the entries has left. A packet resets it.
    pub seconds_left: u32,
}

/// A rule that takes a port and is in no engine's chain: an administrator's, kube-proxy's or Swarm's.
/// Commands read these for themselves, and the ledger never judges one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ForeignRule {
    /// What is not known of the target is unspecified.
    pub mapping: Mapping,
    pub place: String,
    pub comment: Option<String>,
    pub reach: Reach,
    /// The one network that it takes packets from.
    pub source: Option<String>,
    /// The one interface that it takes packets from.
    pub interface: Option<String>,
    /// A packet meets it before any engine's rule for the port.
    pub is_before_engines: bool,
}
