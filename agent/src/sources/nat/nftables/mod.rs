//! nf_tables over netlink. Every request names its table and chain, so the size of kube-proxy's
//! ruleset never matters.

mod expressions;
pub mod foreign;
pub mod kernel;
mod registers;
mod sets;

use std::io::{self, ErrorKind};

use self::expressions::Decoded;
use self::kernel::{Kernel, Query, be_u32, be_u64, text_attribute};
use super::entry::{Action, Entry, until_nul};
use super::family::Family;
use super::table::{self, Backend, Hook, Stage, Table, TableId, TableName};
use crate::profiles;
use crate::profiles::dialect::{ChainRole, Home};
use crate::sources::netlink::attribute;

const TABLE_NAME: u16 = 1;
const TABLE_FLAGS: u16 = 2;
const TABLE_HANDLE: u16 = 4;
const DORMANT: u32 = 1;
const CHAIN_HOOK: u16 = 4;
const HOOK_NUMBER: u16 = 1;
const HOOK_PRIORITY: u16 = 2;

/// Every awake table in which some engine publishes ports.
pub fn tables(kernel: &mut impl Kernel) -> io::Result<Vec<Table>> {
    let mut found: Vec<(TableId, Home, u64)> = Vec::new();
    kernel.ask(Query::Tables, &mut |family, attributes| {
        let is_awake = be_u32(attributes, TABLE_FLAGS).unwrap_or(0) & DORMANT == 0;
        if let Some(home) =
            attribute(attributes, TABLE_NAME).and_then(|name| profiles::nat_table(until_nul(name)))
            && is_awake
        {
            let id =
                TableId { backend: Backend::Nftables, family: Family::from_number(family), name: home.table };
            let is_iptables_own = id.name == table::IPTABLES_TABLE;
            if id.family.is_some() || (family == kernel::INET && !is_iptables_own) {
                found.push((id, home, be_u64(attributes, TABLE_HANDLE).unwrap_or(0)));
            }
        }
    })?;
    found.into_iter().map(|(id, home, serial)| Ok(Table { serial, ..load(kernel, id, home)? })).collect()
}

fn load(kernel: &mut impl Kernel, id: TableId, home: Home) -> io::Result<Table> {
    let mut hooks = Vec::new();
    for chain in home.base_chains {
        match kernel.ask(Query::Chain(id, chain), &mut |_, attributes| hooks.extend(hook(chain, attributes)))
        {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            other => other?,
        }
    }
    let mut table = Table::load(id, hooks, profiles::may_lead_to_a_port, |chain| entries(kernel, id, chain))?;
    for (chain, entries) in &table.chains {
        let publishes =
            profiles::chain(id.name, chain).is_some_and(|known| known.role == ChainRole::Publishes);
        for entry in entries.iter().filter(|_| publishes) {
            if let Action::DnatByMap { map, family, keyed_by_address } = &entry.action
                && !table.maps.contains_key(map)
            {
                table.maps.insert(map.clone(), sets::elements(kernel, id, map, *family, *keyed_by_address)?);
            }
        }
    }
    Ok(table)
}

fn hook(chain: &str, attributes: &[u8]) -> Option<Hook> {
    let hook = attribute(attributes, CHAIN_HOOK)?;
    let stage = match be_u32(hook, HOOK_NUMBER)? {
        0 => Stage::Prerouting,
        3 => Stage::Output,
        _ => return None,
    };
    Some(Hook { chain: chain.to_owned(), stage, priority: be_u32(hook, HOOK_PRIORITY)?.cast_signed() })
}

fn entries(kernel: &mut impl Kernel, id: TableId, chain: &str) -> io::Result<Vec<Entry>> {
    // One socket serves one dump at a time, so sets are fetched afterwards.
    rules(kernel, id, chain)?
        .into_iter()
        .map(|rule| rule.finish(|set| sets::ports(kernel, id, set)))
        .collect()
}

fn rules(kernel: &mut impl Kernel, id: TableName, chain: &str) -> io::Result<Vec<Decoded>> {
    let mut decoded = Vec::new();
    kernel.ask(Query::Rules(id, chain), &mut |_, attributes| {
        if decoded.len() <= table::MAX_ENTRIES
            && text_attribute(attributes, kernel::RULE_CHAIN) == Some(chain)
        {
            decoded.push(expressions::rule(attributes, id.family));
        }
    })?;
    Ok(decoded)
}
