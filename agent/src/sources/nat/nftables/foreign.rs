//! Every table that has a NAT hook, whoever has made it.

use std::collections::BTreeMap;
use std::io;

use super::expressions::PortLookup;
use super::kernel::{self, Kernel, Query, be_u32, be_u64, text_attribute};
use super::{DORMANT, TABLE_FLAGS, TABLE_HANDLE, TABLE_NAME, hook, rules, sets};
use crate::profiles;
use crate::sources::nat::entry::{Action, Clause, Entry};
use crate::sources::nat::family::Family;
use crate::sources::nat::table::{Backend, Hook, Table, TableId, TableName};

const CHAIN_TYPE: u16 = 7;
const MAX_TABLES: usize = 1024;

/// Each with its name. A table that no profile knows has none in its id.
pub fn tables(kernel: &mut impl Kernel) -> io::Result<Vec<(String, Table)>> {
    let mut found: BTreeMap<(u8, String), (u64, Vec<Hook>)> = BTreeMap::new();
    kernel.ask(Query::Tables, &mut |family, attributes| {
        let is_awake = be_u32(attributes, TABLE_FLAGS).unwrap_or(0) & DORMANT == 0;
        let has_ports = family == kernel::INET || Family::from_number(family).is_some();
        if let Some(name) = text_attribute(attributes, TABLE_NAME).filter(|_| is_awake && has_ports) {
            found.insert(
                (family, name.to_owned()),
                (be_u64(attributes, TABLE_HANDLE).unwrap_or(0), Vec::new()),
            );
        }
    })?;
    if found.len() > MAX_TABLES {
        return Err(io::Error::other(format!("there are over {MAX_TABLES} tables, which is the limit")));
    } else if !found.is_empty() {
        kernel.ask(Query::Chains, &mut |family, attributes| {
            if text_attribute(attributes, CHAIN_TYPE) == Some("nat")
                && let Some(table) = text_attribute(attributes, TABLE_NAME)
                && let Some(chain) = text_attribute(attributes, kernel::CHAIN_NAME)
                && let Some((_, hooks)) = found.get_mut(&(family, table.to_owned()))
            {
                hooks.extend(hook(chain, attributes));
            }
        })?;
    }
    let mut tables = Vec::new();
    for ((family, name), (serial, hooks)) in found.into_iter().filter(|(_, (_, hooks))| !hooks.is_empty()) {
        let known = profiles::nat_table(name.as_bytes()).map_or("", |home| home.table);
        let id = TableId { backend: Backend::Nftables, family: Family::from_number(family), name: known };
        let own = TableName { name: &name, ..id };
        let table = Table::load(id, hooks, profiles::may_take_a_port, |chain| entries(kernel, own, chain))?;
        tables.push((name, Table { serial, ..table }));
    }
    Ok(tables)
}

/// A rule that looks the port up in a set or map becomes one for each of its keys.
fn entries(kernel: &mut impl Kernel, table: TableName, chain: &str) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for rule in rules(kernel, table, chain)? {
        let lookup = rule.lookup.clone();
        let entry = rule.finish(|_| Ok(None))?;
        let Some(PortLookup { set, clause, has_protocol, is_map }) = lookup else {
            entries.push(entry);
            continue;
        };
        let keys: Vec<Vec<Clause>> = if has_protocol {
            let services = sets::services(kernel, table, &set)?.into_iter();
            services.map(|(protocol, ports)| vec![Clause::Protocol(protocol), Clause::Ports(ports)]).collect()
        } else {
            let ports = sets::ports(kernel, table, &set)?.into_iter().flatten();
            ports.map(|ports| vec![Clause::Ports(ports)]).collect()
        };
        let action = if is_map { Action::Divert { name: set, to_own_port: None } } else { entry.action };
        let others = entry.clauses.into_iter().enumerate();
        let others = others.filter(|(index, it)| *index != clause || !matches!(it, Clause::Unknown(_)));
        let others = Vec::from_iter(others.map(|(_, it)| it));
        for key in keys {
            entries.push(Entry::new(
                entry.handle,
                [key, others.clone()].concat(),
                action.clone(),
                entry.by_iptables,
            ));
        }
    }
    Ok(entries)
}
