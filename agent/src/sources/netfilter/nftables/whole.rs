//! All of nf_tables: every table with its chains, rules and sets.

use std::io;

use super::kernel::{self, Kernel, Query, be_u32, text_attribute};
use super::{empty_tables, expressions, hook, sets, table_of, visit_rules};
use crate::model::ruleset::{Set, Table};
use crate::sources::netfilter::{MAX_RULES, too_many_rules};

const SET_NAME: u16 = 2;
const SET_FLAGS: u16 = 3;
const SET_KEY_LENGTH: u16 = 5;
const INTERVALS: u32 = 4;
/// In all sets together. A set that would pass it is left unread.
const MAX_MEMBERS: usize = 250_000;

pub fn tables(kernel: &mut impl Kernel) -> io::Result<Vec<Table>> {
    let mut tables = empty_tables(kernel)?;
    if tables.is_empty() {
        return Ok(tables);
    }
    kernel.ask(Query::Chains, &mut |family, attributes| {
        if let Some(table) = table_of(&mut tables, family, attributes) {
            table.hooks.extend(hook(table.id.scope, attributes));
        }
    })?;
    // A dump skips rules if an old table is removed meanwhile. A hook's rules show only once that is over.
    for table in &tables {
        for hook in &table.hooks {
            if visit_rules(kernel, &table.id, &hook.chain, |_| {})? > 0 {
                break;
            }
        }
    }
    let mut count = 0;
    kernel.ask(Query::AllRules, &mut |family, attributes| {
        count += 1;
        if count <= MAX_RULES
            && let Some(table) = table_of(&mut tables, family, attributes)
            && let Some(chain) = text_attribute(attributes, kernel::RULE_CHAIN)
        {
            let entry = expressions::rule(attributes, table.id.scope.family());
            match table.chains.get_mut(chain) {
                Some(entries) => entries.push(entry),
                None => drop(table.chains.insert(chain.to_owned(), vec![entry])),
            }
        }
    })?;
    if count > MAX_RULES {
        return Err(too_many_rules());
    }
    let mut room = MAX_MEMBERS;
    for table in &mut tables {
        let mut found = Vec::new();
        kernel.ask(Query::Sets(&table.id), &mut |_, attributes| {
            let has_intervals = be_u32(attributes, SET_FLAGS).unwrap_or(0) & INTERVALS != 0;
            let key_bytes = be_u32(attributes, SET_KEY_LENGTH).unwrap_or(0) as usize;
            found.extend(
                text_attribute(attributes, SET_NAME).map(|name| (name.to_owned(), key_bytes, has_intervals)),
            );
        })?;
        for (name, key_bytes, has_intervals) in found {
            let members = sets::members(kernel, &table.id, &name, has_intervals, room)?;
            room -= members.as_ref().map_or(0, Vec::len);
            table.sets.insert(name, Set { key_bytes, members });
        }
    }
    Ok(tables)
}
