//! A NAT table in one form, whichever backend it came from.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};

use super::entry::{Action, Entry};
use super::family::Family;
pub use crate::profiles::dialect::IPTABLES_TABLE;

/// Over all the chains that are read from one table.
pub const MAX_ENTRIES: usize = 100_000;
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableName<'a> {
    pub backend: Backend,
    /// `None` is nf_tables' `inet`, which sees both.
    pub family: Option<Family>,
    pub name: &'a str,
}

/// That of a table which the profiles know.
pub type TableId = TableName<'static>;

/// Whether a chain of a table is worth reading.
pub type Follows = fn(&str, &str) -> bool;

/// Packets from other hosts meet the first, and the host's own packets the second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Prerouting,
    Output,
}

/// A chain that the kernel hands packets to.
#[derive(Clone, Debug)]
pub struct Hook {
    pub chain: String,
    pub stage: Stage,
    pub priority: i32,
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

/// The part of a table that can lead a packet to a published port.
#[derive(Clone, Debug)]
pub struct Table {
    pub id: TableId,
    /// Larger for a table that was made later.
    pub serial: u64,
    pub hooks: Vec<Hook>,
    pub chains: BTreeMap<String, Vec<Entry>>,
    /// `None` stands for an element of another shape.
    pub maps: BTreeMap<String, Vec<Option<Element>>>,
}

impl Table {
    /// Follows jumps from the hooks, so a chain that nothing leads to is never fetched.
    pub fn load(
        id: TableId,
        hooks: Vec<Hook>,
        follows: Follows,
        mut fetch: impl FnMut(&str) -> io::Result<Vec<Entry>>,
    ) -> io::Result<Self> {
        let mut wanted: Vec<String> = hooks.iter().map(|hook| hook.chain.clone()).collect();
        let mut chains = BTreeMap::new();
        let mut total = 0;
        while let Some(name) = wanted.pop() {
            if chains.contains_key(&name) {
                continue;
            }
            let entries = fetch(&name)?;
            total += entries.len();
            if total > MAX_ENTRIES {
                return Err(too_many_entries());
            }
            for entry in &entries {
                if let Action::Jump(next) | Action::Goto(next) = &entry.action
                    && follows(id.name, next)
                {
                    wanted.push(next.clone());
                }
            }
            chains.insert(name, entries);
        }
        Ok(Self { id, serial: 0, hooks, chains, maps: BTreeMap::new() })
    }

    pub fn entries(&self, chain: &str) -> &[Entry] {
        self.chains.get(chain).map_or(&[], Vec::as_slice)
    }
}

pub fn too_many_entries() -> io::Error {
    io::Error::other(format!("a table has over {MAX_ENTRIES} rules besides kube-proxy's, which is the limit"))
}
