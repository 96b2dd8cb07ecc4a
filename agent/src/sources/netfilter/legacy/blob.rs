//! The layout of a legacy table: entries end to end, with jumps given as offsets. A chain of the
//! user's starts with an ERROR entry that holds its name, and every chain ends with its policy.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::decode::{self, Layout, Raw};
use crate::model::KernelRule;
use crate::model::ruleset::{
    Backend, ChainKind, DNAT_PRIORITY, Entry, Family, Hook, IPTABLES_TABLE, Scope, Stage, Table, TableId,
    until_nul,
};
use crate::profiles;
use crate::sources::netfilter::part;
use crate::sources::netfilter::{MAX_RULES, too_many_rules};
use crate::sources::netlink::array;

const HOOKS: usize = 5;
const BUILT_IN: [&str; HOOKS] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

/// `ipt_getinfo`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Info {
    pub valid_hooks: u32,
    pub starts: [u32; HOOKS],
    pub policies: [u32; HOOKS],
    pub count: u32,
    pub size: u32,
}

impl Info {
    pub const BYTES: usize = 84;

    pub fn parse(bytes: &[u8; Self::BYTES]) -> Self {
        let word = |index: usize| array(bytes, 32 + 4 * index).map_or(0, u32::from_ne_bytes);
        Self {
            valid_hooks: word(0),
            starts: std::array::from_fn(|hook| word(1 + hook)),
            policies: std::array::from_fn(|hook| word(1 + HOOKS + hook)),
            count: word(11),
            size: word(12),
        }
    }

    fn has(&self, hook: usize) -> bool {
        self.valid_hooks & (1 << hook) != 0
    }
}

/// A new table, and for each of its entries which of the old one's that is.
pub type Edited = (Blob, Vec<Option<usize>>);

struct Addition<'a> {
    entry: Raw<'a>,
    /// The offsets in the old table of its chain's policy, and of the chain that it jumps to.
    before: usize,
    leads_to: Option<usize>,
}

pub struct Blob {
    pub family: Family,
    pub info: Info,
    pub buffer: Vec<u8>,
    /// Where the entries begin. Megabytes of kube-proxy's rules are not moved to drop a header.
    pub start: usize,
}

impl Blob {
    pub fn bytes(&self) -> &[u8] {
        self.buffer.get(self.start..).unwrap_or_default()
    }

    /// Only the chains that `Table::load` asks for are decoded.
    pub fn table(&self) -> io::Result<Table> {
        self.table_with(profiles::may_lead_to_a_port)
    }

    pub fn table_with(&self, follows: part::Follows) -> io::Result<Table> {
        let names = self.chain_names()?;
        let mut hooks = self.hooks(IPTABLES_TABLE)?;
        hooks.retain(Hook::may_dnat);
        let starts = BTreeMap::from_iter(names.iter().map(|(start, name)| (name.as_str(), *start)));
        part::load(self.id(IPTABLES_TABLE), hooks, follows, |chain| {
            self.chain(*starts.get(chain).ok_or_else(malformed)?, &names, part::MAX_ENTRIES)
        })
    }

    pub fn whole_table(&self, name: &str) -> io::Result<Table> {
        if self.info.count as usize > 2 * MAX_RULES {
            return Err(too_many_rules());
        }
        let names = self.chain_names()?;
        let chain =
            |(start, name): (&usize, &String)| Ok((name.clone(), self.chain(*start, &names, usize::MAX)?));
        let chains = names.iter().map(chain).collect::<io::Result<_>>()?;
        Ok(Table::new(self.id(name), self.hooks(name)?, chains))
    }

    fn id(&self, name: &str) -> TableId {
        TableId { backend: Backend::Legacy, scope: Scope::One(self.family), name: name.to_owned() }
    }

    /// By the offset at which each starts.
    fn chain_names(&self) -> io::Result<BTreeMap<usize, String>> {
        let built_in = (0..HOOKS).filter(|hook| self.info.has(*hook));
        let mut names = BTreeMap::from_iter(
            built_in.map(|hook| (self.info.starts[hook] as usize, BUILT_IN[hook].to_owned())),
        );
        for entry in self.entries(0) {
            let entry = entry?;
            let start = entry.offset + entry.bytes.len();
            // The table's last entry looks like the head of a chain.
            if let Some(name) = entry.chain_name().filter(|_| start < self.bytes().len()) {
                names.insert(start, String::from_utf8_lossy(until_nul(name)).into_owned());
            }
        }
        Ok(names)
    }

    fn hooks(&self, table: &str) -> io::Result<Vec<Hook>> {
        let hook = |number: usize| {
            let stage = Stage::OF_IP[number];
            let (priority, kind) = match (table, stage) {
                ("raw", _) => (-300, ChainKind::Filter),
                ("mangle", Stage::Output) => (-150, ChainKind::Route),
                ("mangle", _) => (-150, ChainKind::Filter),
                ("nat", Stage::Prerouting | Stage::Output) => (DNAT_PRIORITY, ChainKind::Nat),
                ("nat", _) => (-DNAT_PRIORITY, ChainKind::Nat),
                ("security", _) => (50, ChainKind::Filter),
                _ => (0, ChainKind::Filter),
            };
            let policy = self.entries(self.info.policies[number] as usize).next().ok_or_else(malformed)??;
            Ok(Hook { drops: policy.drops(), ..Hook::new(BUILT_IN[number], stage, priority, kind) })
        };
        (0..HOOKS).filter(|number| self.info.has(*number)).map(hook).collect()
    }

    fn chain(&self, start: usize, names: &BTreeMap<usize, String>, limit: usize) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for raw in self.entries(start) {
            let raw = raw?;
            let starts_hook =
                |hook: usize| self.info.has(hook) && self.info.starts[hook] as usize == raw.offset;
            if raw.chain_name().is_some() || (raw.offset != start && (0..HOOKS).any(starts_hook)) {
                break;
            }
            if entries.len() > limit {
                return Err(part::too_many_entries());
            }
            entries.push(
                decode::entry(&raw, self.family, |offset| names.get(&offset).cloned())
                    .ok_or_else(malformed)?,
            );
        }
        entries.pop();
        Ok(entries)
    }

    /// One rule of a chain, for [`Self::with`].
    pub fn copy(&self, chain: &str, entry: &Entry) -> io::Result<KernelRule> {
        let raw = self.entries(entry.handle as usize).next().ok_or_else(malformed)??;
        let leads_to = entry.leads_to().map(str::to_owned);
        Ok(KernelRule::Legacy { chain: chain.to_owned(), leads_to, bytes: raw.bytes.to_vec() })
    }

    /// A copy without the entries at these offsets.
    pub fn without(&self, offsets: &[u64]) -> io::Result<Edited> {
        self.edited(offsets, &[])
    }

    /// A copy with these rules at the end of their chains, which are an engine's and so never built in.
    pub fn with(&self, copies: &[KernelRule]) -> io::Result<Edited> {
        let entries = self.entries(0).collect::<io::Result<Vec<_>>>()?;
        let find = |name: &str| {
            let is_head = |entry: &Raw<'_>| entry.chain_name().map(until_nul) == Some(name.as_bytes());
            let gone = || io::Error::other(format!("the chain {name} has gone"));
            let rules = &entries[entries.iter().position(is_head).ok_or_else(gone)? + 1..];
            let rules = rules.split(|entry| entry.chain_name().is_some()).next().unwrap_or_default();
            rules
                .first()
                .zip(rules.last())
                .map(|(first, policy)| (first.offset, policy.offset))
                .ok_or_else(malformed)
        };
        let mut additions = Vec::new();
        for copy in copies {
            let KernelRule::Legacy { chain, leads_to, bytes } = copy else { return Err(malformed()) };
            additions.push(Addition {
                entry: Raw::parse(bytes, 0, Layout::of(self.family)).ok_or_else(malformed)?,
                before: find(chain)?.1,
                leads_to: leads_to.as_deref().map(find).transpose()?.map(|(start, _)| start),
            });
        }
        self.edited(&[], &additions)
    }

    fn edited(&self, deleted: &[u64], additions: &[Addition]) -> io::Result<Edited> {
        let entries = self.entries(0).collect::<io::Result<Vec<_>>>()?;
        let deleted = BTreeSet::from_iter(deleted);
        let is_kept = |entry: &Raw<'_>| !deleted.contains(&(entry.offset as u64));
        // By the offset of each deleted entry, the bytes that have gone up to its end.
        let (mut gone, mut total) = (BTreeMap::new(), 0);
        for entry in entries.iter().filter(|entry| !is_kept(entry)) {
            total += entry.bytes.len() as u32;
            gone.insert(entry.offset, total);
        }
        // An offset that was a deleted entry's becomes that of the entry after it. One that was a policy's
        // becomes that of the first rule that is added before it.
        let moved = |offset: u32| {
            let less = gone.range(..offset as usize).next_back().map_or(0, |(_, bytes)| *bytes);
            let more = additions.iter().filter(|addition| addition.before < offset as usize);
            let more: u32 = more.map(|addition| addition.entry.bytes.len() as u32).sum();
            (offset + more).saturating_sub(less)
        };
        let mut buffer = Vec::with_capacity(self.bytes().len());
        let mut write = |entry: &Raw<'_>, destination: Option<u32>| {
            let start = buffer.len();
            buffer.extend_from_slice(entry.bytes);
            if let Some(destination) = destination {
                buffer[start + entry.payload_offset()..][..4]
                    .copy_from_slice(&moved(destination).to_ne_bytes());
            }
        };
        let mut origins = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            for addition in additions.iter().filter(|addition| addition.before == entry.offset) {
                write(&addition.entry, addition.leads_to.map(|start| start as u32));
                origins.push(None);
            }
            if is_kept(entry) {
                write(entry, entry.verdict().and_then(|verdict| u32::try_from(verdict).ok()));
                origins.push(Some(index));
            }
        }
        let hooks = |old: [u32; HOOKS]| {
            std::array::from_fn(|hook| if self.info.has(hook) { moved(old[hook]) } else { old[hook] })
        };
        let info = Info {
            valid_hooks: self.info.valid_hooks,
            starts: hooks(self.info.starts),
            policies: hooks(self.info.policies),
            count: origins.len() as u32,
            size: buffer.len() as u32,
        };
        Ok((Self { family: self.family, info, buffer, start: 0 }, origins))
    }

    fn entries(&self, mut offset: usize) -> impl Iterator<Item = io::Result<Raw<'_>>> {
        let (bytes, layout) = (self.bytes(), Layout::of(self.family));
        std::iter::from_fn(move || {
            let rest = bytes.get(offset..).filter(|rest| !rest.is_empty())?;
            let entry = Raw::parse(rest, offset, layout);
            offset += entry.as_ref().map_or(rest.len(), |entry| entry.bytes.len());
            Some(entry.ok_or_else(malformed))
        })
    }
}

fn malformed() -> io::Error {
    io::Error::other("the kernel's table has a layout that portleak does not know")
}
