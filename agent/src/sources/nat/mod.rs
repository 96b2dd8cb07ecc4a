//! The DNAT rules that publish containers' ports.
//!
//! `netfilter` reads only the chains that can lead to a port, and `path::forwards` follows them. The
//! census needs the result, to know which addresses and flows to look at.

mod removal;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;

pub use self::removal::{put_back, remove};
use super::netfilter::legacy::{self, Legacy};
use super::netfilter::nftables::kernel::{Kernel, Nftables, Query};
use super::netfilter::{explain, modules, nftables, retrying};
use super::routing::Routing;
use crate::model::ruleset::{Backend, Family, IPTABLES_TABLE, Table};
use crate::model::{ForeignRule, Forward, Problem};
use crate::path::forwards::foreign;
use crate::path::forwards::ranking::{self, NatRules, Summary};
use crate::profiles;

#[derive(Default)]
pub struct NatReader {
    /// What nf_tables held at `generation`.
    nftables: Vec<Summary>,
    generation: Option<u32>,
    /// Of those tables. A rule that is written again has a new handle, and kube-proxy's are not among them.
    handles: Option<Vec<u64>>,
    /// A commit changes the generation an instant before the rules, so only a second read is kept.
    settled: bool,
    /// For each family, what the last read found of its legacy table.
    legacy: [LegacyAge; 2],
    /// The last answer, and what the legacy tables were like before it was read.
    last: Option<(LegacyState, NatRules)>,
}

/// Which families have a legacy table, and how often the probes have seen one replaced.
type LegacyState = ([bool; 2], Option<u64>);

/// The kernel does not show whether a legacy table is older than nf_tables' are, so the reader
/// notes when it appears.
#[derive(Clone, Copy, Default)]
enum LegacyAge {
    #[default]
    NotLookedFor,
    Absent,
    After(u64),
}

impl NatReader {
    /// Unless it is to read `anew`, it reads only tables that may have changed. `legacy_changes` is
    /// the probes' count.
    pub fn read(&mut self, legacy_changes: Option<u64>, anew: bool) -> NatRules {
        self.settled &= !anew;
        let in_use = Family::ALL.map(|family| legacy::is_in_use(family, IPTABLES_TABLE).unwrap_or(true));
        let legacy = (in_use, legacy_changes);
        let is_countable = legacy_changes.is_some() || in_use == [false; 2];
        let handles = self.handles.clone();
        let forwards = self.last.as_ref().map(|(_, rules)| rules.forwards.clone());
        let refreshed = retrying(|| self.refresh());
        let known = self.last.take().filter(|(then, rules)| {
            matches!(refreshed, Ok(false))
                && !anew
                && is_countable
                && *then == legacy
                && rules.failure.is_none()
        });
        let may_have_changed = known.is_none();
        let last = known.unwrap_or_else(|| (legacy, self.add_legacy(refreshed.err())));
        let has_stayed = !anew
            && in_use == [false; 2]
            && handles.is_some()
            && handles == self.handles
            && forwards.as_ref() == Some(&last.1.forwards);
        let may_have_been_away = may_have_changed && !has_stayed;
        NatRules { may_have_changed, may_have_been_away, ..self.last.insert(last).1.clone() }
    }

    fn add_legacy(&mut self, nftables_error: Option<io::Error>) -> NatRules {
        let mut failure = None;
        let mut fail = |backend: Backend, error: io::Error| {
            failure.get_or_insert(explain(&format!("read {}", backend.name()), &error));
        };
        if let Some(error) = nftables_error {
            self.forget_nftables();
            fail(Backend::Nftables, error);
        }
        let newest = self.nftables.iter().map(|table| table.serial).max().unwrap_or(0);
        let mut legacy = Vec::new();
        for (family, age) in Family::ALL.into_iter().zip(&mut self.legacy) {
            match retrying(|| read_legacy(family)) {
                Ok(Some(mut table)) => {
                    table.serial = match *age {
                        LegacyAge::After(serial) => serial,
                        LegacyAge::NotLookedFor if !modules::legacy_nat_is_newer() => 0,
                        LegacyAge::NotLookedFor | LegacyAge::Absent => newest,
                    };
                    *age = LegacyAge::After(table.serial);
                    legacy.push(table);
                }
                Ok(None) => *age = LegacyAge::Absent,
                Err(error) => fail(Backend::Legacy, error),
            }
        }
        let rules = ranking::merge(&self.nftables.iter().chain(&legacy).collect::<Vec<_>>());
        NatRules { failure: failure.or(rules.failure), ..rules }
    }

    /// Says whether nf_tables may hold something else than at the last read.
    fn refresh(&mut self) -> io::Result<bool> {
        let Some(mut kernel) = Nftables::open()? else {
            let had_tables = self.generation.is_some();
            if had_tables {
                self.forget_nftables();
            }
            return Ok(had_tables);
        };
        let unchanged = self.generation == Some(kernel.generation);
        if unchanged && self.settled {
            return Ok(false);
        }
        let tables = kernel.consistently(nftables::tables)?;
        self.handles = handles(&tables);
        self.nftables = tables.iter().map(Summary::of).collect::<io::Result<_>>()?;
        (self.generation, self.settled) = (Some(kernel.generation), unchanged);
        Ok(true)
    }

    fn forget_nftables(&mut self) {
        *self = Self { legacy: self.legacy, ..Self::default() };
    }
}

/// `None` if a map publishes ports, since its elements have no handles.
fn handles(tables: &[Table]) -> Option<Vec<u64>> {
    let mut handles = Vec::new();
    for table in tables {
        handles.push(table.serial);
        handles.extend(table.chains.values().flatten().map(|entry| entry.handle));
    }
    tables.iter().all(|table| table.maps.is_empty()).then_some(handles)
}

/// The rules as they are now.
pub fn forwards() -> Result<Arc<[Forward]>, Problem> {
    let rules = NatReader::default().read(None, true);
    rules.failure.map_or(Ok(rules.forwards), Err)
}

/// The rules that take a port and are no engine's, in the order in which a packet meets them.
pub fn foreign_rules() -> Result<Vec<ForeignRule>, Problem> {
    let read = || {
        let mut tables = match Nftables::open()? {
            Some(mut kernel) => kernel.consistently(nftables::foreign::tables)?,
            None => Vec::new(),
        };
        for family in Family::ALL {
            let Some(kernel) = Legacy::open(family, IPTABLES_TABLE)? else { continue };
            let table = kernel.read()?.table_with(profiles::may_take_a_port)?;
            let serial = if modules::legacy_nat_is_newer() { u64::MAX } else { 0 };
            tables.push(Table { serial, ..table });
        }
        let mut own = Vec::new();
        for family in [libc::AF_INET, libc::AF_INET6].into_iter().filter(|_| !tables.is_empty()) {
            own.extend(Routing::open()?.own_addresses(family)?);
        }
        foreign::find(&tables, &own)
    };
    retrying(read).map_err(|error| explain("read the rules that are no engine's", &error))
}

/// Whether the calling thread's network namespace has any table in nf_tables.
pub fn has_nftables() -> io::Result<bool> {
    let mut has_table = false;
    if let Some(mut kernel) = Nftables::open()? {
        kernel.ask(Query::Tables, &mut |_, _| has_table = true)?;
    }
    Ok(has_table)
}

fn read_legacy(family: Family) -> io::Result<Option<Summary>> {
    Legacy::open(family, IPTABLES_TABLE)?.map(|kernel| Summary::of(&kernel.read()?.table()?)).transpose()
}
