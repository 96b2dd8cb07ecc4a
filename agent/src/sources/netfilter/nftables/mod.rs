//! nf_tables over netlink. For the engines' forwards every request names its table and chain, so the size
//! of kube-proxy's ruleset never matters.

mod expressions;
pub mod foreign;
pub mod kernel;
mod loads;
mod recognise;
mod registers;
mod sets;
pub mod whole;

use std::io::{self, ErrorKind};

use self::kernel::{Kernel, Query, be_u32, be_u64, text_attribute};
use crate::model::ruleset::{
    Action, Backend, ChainKind, Clause, Entry, Hook, IPTABLES_TABLE, Logic, Scope, Stage, Table, TableId,
    Test, until_nul,
};
use crate::profiles;
use crate::profiles::dialect::{ChainRole, Home};
use crate::sources::netfilter::part;
use crate::sources::netlink::{attribute, attributes};

const TABLE_FLAGS: u16 = 2;
const TABLE_HANDLE: u16 = 4;
const DORMANT: u32 = 1;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
pub const CHAIN_USES: u16 = 6;
const CHAIN_TYPE: u16 = 7;
const HOOK_NUMBER: u16 = 1;
const HOOK_PRIORITY: u16 = 2;
const HOOK_LINK: u16 = 3;
const HOOK_LINKS: u16 = 4;
const MAX_TABLES: usize = 1024;

/// Every table that is awake, with nothing in it yet.
fn empty_tables(kernel: &mut impl Kernel) -> io::Result<Vec<Table>> {
    let mut found = Vec::new();
    kernel.ask(Query::Tables, &mut |family, attributes| {
        if be_u32(attributes, TABLE_FLAGS).unwrap_or(0) & DORMANT == 0
            && found.len() <= MAX_TABLES
            && let Some(scope) = Scope::from_number(family)
            && let Some(name) = text_attribute(attributes, kernel::TABLE)
        {
            let id = TableId { backend: Backend::Nftables, scope, name: name.to_owned() };
            let serial = be_u64(attributes, TABLE_HANDLE).unwrap_or(0);
            found.push(Table { serial, ..Table::new(id, Vec::new(), Default::default()) });
        }
    })?;
    if found.len() > MAX_TABLES {
        return Err(io::Error::other(format!("there are over {MAX_TABLES} tables, which is the limit")));
    }
    Ok(found)
}

/// The table that a chain, a rule or a set is in.
fn table_of<'a>(tables: &'a mut [Table], family: u8, attributes: &[u8]) -> Option<&'a mut Table> {
    let name = text_attribute(attributes, kernel::TABLE)?;
    tables.iter_mut().find(|table| table.id.scope.number() == family && table.id.name == name)
}

/// Every awake table in which some engine publishes ports.
pub fn tables(kernel: &mut impl Kernel) -> io::Result<Vec<Table>> {
    let mut tables = Vec::new();
    for Table { id, serial, .. } in empty_tables(kernel)? {
        let is_for_ports =
            id.scope.family().is_some() || (id.scope == Scope::Inet && id.name != IPTABLES_TABLE);
        if let Some(home) = profiles::nat_table(id.name.as_bytes()).filter(|_| is_for_ports) {
            tables.push(Table { serial, ..load(kernel, &id, home)? });
        }
    }
    Ok(tables)
}

fn load(kernel: &mut impl Kernel, id: &TableId, home: Home) -> io::Result<Table> {
    let mut hooks = Vec::new();
    for chain in home.base_chains {
        describe_chain(kernel, id, chain, |attributes| {
            hooks.extend(hook(id.scope, attributes).filter(Hook::may_dnat))
        })?;
    }
    let mut table =
        part::load(id.clone(), hooks, profiles::may_lead_to_a_port, |chain| entries(kernel, id, chain))?;
    for (chain, entries) in &table.chains {
        let publishes =
            profiles::chain(&id.name, chain).is_some_and(|known| known.role == ChainRole::Publishes);
        for entry in entries.iter().filter(|_| publishes) {
            if let Action::DnatByMap { map, family, keyed_by_address, .. } = &entry.action
                && !table.maps.contains_key(map)
            {
                table.maps.insert(map.clone(), sets::elements(kernel, id, map, *family, *keyed_by_address)?);
            }
        }
    }
    Ok(table)
}

fn hook(scope: Scope, chain: &[u8]) -> Option<Hook> {
    let hook = attribute(chain, CHAIN_HOOK)?;
    let stage = match (scope, be_u32(hook, HOOK_NUMBER)?) {
        (Scope::Netdev, 0) | (_, 5) => Stage::Ingress,
        (Scope::Netdev, _) => Stage::Egress,
        (_, number) => *Stage::OF_IP.get(number as usize)?,
    };
    let kind = match text_attribute(chain, CHAIN_TYPE) {
        Some("nat") => ChainKind::Nat,
        Some("route") => ChainKind::Route,
        _ => ChainKind::Filter,
    };
    let several = attributes(attribute(hook, HOOK_LINKS).unwrap_or_default()).map(|(_, name)| name);
    let links = several.chain(attribute(hook, HOOK_LINK));
    Some(Hook {
        chain: text_attribute(chain, kernel::CHAIN_NAME)?.to_owned(),
        stage,
        priority: be_u32(hook, HOOK_PRIORITY)?.cast_signed(),
        kind,
        drops: be_u32(chain, CHAIN_POLICY) == Some(0),
        links: links.map(|name| String::from_utf8_lossy(until_nul(name)).into_owned()).collect(),
    })
}

/// A rule's own list of ports becomes a clause. A named set can change without a transaction, which the
/// reader would not notice.
fn entries(kernel: &mut impl Kernel, id: &TableId, chain: &str) -> io::Result<Vec<Entry>> {
    // One socket serves one dump at a time, so sets are fetched afterwards.
    let mut entries = rules(kernel, id, chain)?;
    for clause in entries.iter_mut().flat_map(|entry| &mut entry.clauses) {
        if let Clause::Other(other) = clause
            && let Logic::Test(Test::Member { lookup, negated: false }) = &other.meaning
            && lookup.set.starts_with("__set")
            && lookup.key.first().is_some_and(|(value, _)| *value == recognise::DESTINATION_PORT)
            && let Some(spans) = sets::ports(kernel, id, &lookup.set)?
        {
            *clause = Clause::PortList(spans);
        }
    }
    Ok(entries.into_iter().map(Entry::finished).collect())
}

fn rules(kernel: &mut impl Kernel, id: &TableId, chain: &str) -> io::Result<Vec<Entry>> {
    let mut decoded = Vec::new();
    visit_rules(kernel, id, chain, |attributes| {
        if decoded.len() <= part::MAX_ENTRIES {
            decoded.push(expressions::rule(attributes, id.scope.family()));
        }
    })?;
    Ok(decoded)
}

/// Returns how many rules the chain has.
fn visit_rules(
    kernel: &mut impl Kernel,
    id: &TableId,
    chain: &str,
    mut visit: impl FnMut(&[u8]),
) -> io::Result<usize> {
    let mut count = 0;
    kernel.ask(Query::Rules(id, chain), &mut |_, attributes| {
        if text_attribute(attributes, kernel::RULE_CHAIN) == Some(chain) {
            count += 1;
            visit(attributes);
        }
    })?;
    if count == 0 && is_hook_with_rules(kernel, id, chain)? {
        return Err(ErrorKind::Interrupted.into());
    }
    Ok(count)
}

/// A commit that replaces a table shows its generation before it has removed the old table. Until then the kernel
/// looks for a chain's rules in the old one, and finds none. Nothing can jump to a hook, so its uses are its rules.
fn is_hook_with_rules(kernel: &mut impl Kernel, id: &TableId, chain: &str) -> io::Result<bool> {
    let mut has_rules = false;
    describe_chain(kernel, id, chain, |attributes| {
        has_rules = attribute(attributes, CHAIN_HOOK).is_some() && be_u32(attributes, CHAIN_USES) > Some(0);
    })?;
    Ok(has_rules)
}

/// `visit` is not called if there is no such chain.
fn describe_chain(
    kernel: &mut impl Kernel,
    id: &TableId,
    chain: &str,
    mut visit: impl FnMut(&[u8]),
) -> io::Result<()> {
    match kernel.ask(Query::Chain(id, chain), &mut |_, attributes| visit(attributes)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
