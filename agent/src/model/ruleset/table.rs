//! A table in one form, whichever backend it came from.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use super::{Entry, Family, Ipset, Set};

pub const IPTABLES_TABLE: &str = "nat";
/// Where iptables hooks its DNAT, and what every engine asks of nf_tables.
pub const DNAT_PRIORITY: i32 = -100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Legacy,
    Nftables,
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Legacy => "iptables-legacy",
            Self::Nftables => "nf_tables",
        }
    }
}

/// Whose packets a table sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    One(Family),
    Inet,
    Bridge,
    Netdev,
}

impl Scope {
    pub const ALL: [Self; 5] =
        [Self::One(Family::V4), Self::One(Family::V6), Self::Inet, Self::Bridge, Self::Netdev];

    /// Its NFPROTO_ number.
    pub fn number(self) -> u8 {
        match self {
            Self::One(family) => family.number(),
            Self::Inet => 1,
            Self::Netdev => 5,
            Self::Bridge => 7,
        }
    }

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|scope| scope.number() == number)
    }

    /// As nft writes it.
    pub fn name(self) -> &'static str {
        match self {
            Self::One(Family::V4) => "ip",
            Self::One(Family::V6) => "ip6",
            Self::Inet => "inet",
            Self::Bridge => "bridge",
            Self::Netdev => "netdev",
        }
    }

    pub fn family(self) -> Option<Family> {
        if let Self::One(family) = self { Some(family) } else { None }
    }

    pub fn sees(self, family: Family) -> bool {
        self.family().is_none_or(|own| own == family)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableId {
    pub backend: Backend,
    pub scope: Scope,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Ingress,
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
    Egress,
}

impl Stage {
    /// In the order of netfilter's numbers.
    pub const OF_IP: [Self; 5] =
        [Self::Prerouting, Self::Input, Self::Forward, Self::Output, Self::Postrouting];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChainKind {
    Filter,
    /// It sees only a connection's first packet.
    Nat,
    /// A packet that it changes is routed again.
    Route,
}

/// A chain that the kernel hands packets to.
#[derive(Clone, Debug)]
pub struct Hook {
    pub chain: String,
    pub stage: Stage,
    pub priority: i32,
    pub kind: ChainKind,
    /// Its policy.
    pub drops: bool,
    /// At ingress and egress, the links that it is on.
    pub links: Vec<String>,
}

impl Hook {
    pub fn new(chain: &str, stage: Stage, priority: i32, kind: ChainKind) -> Self {
        Self { chain: chain.to_owned(), stage, priority, kind, drops: false, links: Vec::new() }
    }

    /// Packets from other hosts meet DNAT at the first, and the host's own packets at the second.
    pub fn may_dnat(&self) -> bool {
        matches!(self.stage, Stage::Prerouting | Stage::Output)
    }
}

/// All the rules of one network namespace.
#[derive(Clone, Debug, Default)]
pub struct Ruleset {
    pub tables: Vec<Table>,
    /// By the index under which rules know them.
    pub ipsets: BTreeMap<u16, Ipset>,
}

/// One published port in a map.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Element {
    /// As the kernel holds it, which is how it is deleted.
    pub key: Vec<u8>,
    pub address: Option<IpAddr>,
    pub protocol: u8,
    pub port: u16,
    pub target: SocketAddr,
    pub comment: Option<String>,
}

/// A table, or the part of it that can lead a packet to a published port.
#[derive(Clone, Debug)]
pub struct Table {
    pub id: TableId,
    /// Larger for a table that was made later.
    pub serial: u64,
    pub hooks: Vec<Hook>,
    pub chains: BTreeMap<String, Vec<Entry>>,
    /// Of a part, the maps that publish ports. `None` stands for an element of another shape.
    pub maps: BTreeMap<String, Vec<Option<Element>>>,
    /// Of a whole table, its sets and maps.
    pub sets: BTreeMap<String, Set>,
}

impl Table {
    pub fn new(id: TableId, hooks: Vec<Hook>, chains: BTreeMap<String, Vec<Entry>>) -> Self {
        Self { id, serial: 0, hooks, chains, maps: BTreeMap::new(), sets: BTreeMap::new() }
    }

    /// iptables has its built-in chains in capitals, and nft's own examples have tables of the same names.
    pub fn is_of_iptables(&self) -> bool {
        let is_built_in = |hook: &Hook| hook.chain.bytes().all(|byte| byte.is_ascii_uppercase());
        ["raw", "mangle", "nat", "filter", "security"].contains(&&*self.id.name)
            && self.id.scope.family().is_some()
            && self.hooks.iter().all(is_built_in)
    }

    pub fn entries(&self, chain: &str) -> &[Entry] {
        self.chains.get(chain).map_or(&[], Vec::as_slice)
    }
}
