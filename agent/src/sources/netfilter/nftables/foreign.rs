//! Every table that has a NAT hook, whoever has made it.

use std::io;

use super::kernel::{Kernel, Query};
use super::recognise::{DESTINATION_PORT, is_protocol};
use super::{empty_tables, hook, rules, sets, table_of};
use crate::model::ruleset::{
    Action, ChainKind, Clause, Deed, End, Entry, Logic, Lookup, Other, Table, TableId, Test, Translation,
    Value,
};
use crate::profiles;
use crate::sources::netfilter::part;

pub fn tables(kernel: &mut impl Kernel) -> io::Result<Vec<Table>> {
    let mut tables = empty_tables(kernel)?;
    if !tables.is_empty() {
        kernel.ask(Query::Chains, &mut |family, attributes| {
            if let Some(table) = table_of(&mut tables, family, attributes) {
                let hook = hook(table.id.scope, attributes);
                table.hooks.extend(hook.filter(|hook| hook.kind == ChainKind::Nat && hook.may_dnat()));
            }
        })?;
    }
    let load = |Table { id, serial, hooks, .. }: Table| {
        let table =
            part::load(id.clone(), hooks, profiles::may_take_a_port, |chain| entries(kernel, &id, chain))?;
        Ok(Table { serial, ..table })
    };
    tables.into_iter().filter(|table| !table.hooks.is_empty()).map(load).collect()
}

/// A rule that looks the port up in a set or map becomes one for each of its keys.
fn entries(kernel: &mut impl Kernel, table: &TableId, chain: &str) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for mut entry in rules(kernel, table, chain)? {
        let Some(lookup) = take_port_lookup(&mut entry, table) else {
            entries.push(entry);
            continue;
        };
        let keys: Vec<Vec<Clause>> = if lookup.key[0].0 == DESTINATION_PORT {
            let ports = sets::ports(kernel, table, &lookup.set)?.into_iter().flatten();
            ports.map(|ports| vec![Clause::Ports(ports)]).collect()
        } else {
            let services = sets::services(kernel, table, &lookup.set)?.into_iter();
            services.map(|(protocol, ports)| vec![Clause::Protocol(protocol), Clause::Ports(ports)]).collect()
        };
        for key in keys {
            entries
                .push(Entry { clauses: [key, entry.clauses.clone()].concat(), ..entry.clone() }.finished());
        }
    }
    Ok(entries)
}

/// Takes out of a rule its search for the port, or for the protocol and the port. Where a map gives the
/// target or the verdict, the rule is taken to send the port elsewhere.
fn take_port_lookup(entry: &mut Entry, table: &TableId) -> Option<Lookup> {
    let is_by_port = |lookup: &&Lookup| match &lookup.key[..] {
        [(port, _), ..] if *port == DESTINATION_PORT => true,
        [(protocol, _), (port, _), ..] => {
            is_protocol(protocol, table.scope.family()) && *port == DESTINATION_PORT
        }
        _ => false,
    };
    if let Some(lookup) = map_of(&entry.action).filter(is_by_port).cloned() {
        let elsewhere = Translation { end: End::Destination, family: None, address: None, port: None };
        entry.action = Action::Other(Other::expression("lookup", None, Deed::Translate(elsewhere)));
        return Some(lookup);
    }
    let (index, lookup) = entry.clauses.iter().enumerate().find_map(|(index, clause)| {
        let Clause::Other(other) = clause else { return None };
        let Logic::Test(Test::Member { lookup, negated: false }) = &other.meaning else { return None };
        is_by_port(&lookup).then(|| (index, lookup.clone()))
    })?;
    entry.clauses.remove(index);
    Some(lookup)
}

fn map_of(action: &Action) -> Option<&Lookup> {
    let translation = match (action, action.deed()) {
        (_, Some(Deed::ByMap(lookup))) => return Some(lookup),
        (_, Some(Deed::Translate(translation))) if translation.end == End::Destination => translation,
        (Action::DnatByMap { translation, .. }, _) => translation,
        _ => return None,
    };
    translation.address.iter().chain(&translation.port).find_map(|value| match value {
        Value::Mapped { lookup, .. } => Some(&**lookup),
        _ => None,
    })
}
