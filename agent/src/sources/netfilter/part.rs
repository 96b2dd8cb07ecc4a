//! Reads only the part of a table that its hooks lead to.

use std::collections::BTreeMap;
use std::io;

use crate::model::ruleset::{Action, Entry, Hook, Table, TableId};

/// Over all the chains that are read from one table.
pub const MAX_ENTRIES: usize = 100_000;

/// Whether a chain of a table is worth reading.
pub type Follows = fn(&str, &str) -> bool;

/// Follows jumps from the hooks, so a chain that nothing leads to is never fetched.
pub fn load(
    id: TableId,
    hooks: Vec<Hook>,
    follows: Follows,
    mut fetch: impl FnMut(&str) -> io::Result<Vec<Entry>>,
) -> io::Result<Table> {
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
                && follows(&id.name, next)
            {
                wanted.push(next.clone());
            }
        }
        chains.insert(name, entries);
    }
    Ok(Table::new(id, hooks, chains))
}

pub fn too_many_entries() -> io::Error {
    io::Error::other(format!("a table has over {MAX_ENTRIES} rules besides kube-proxy's, which is the limit"))
}
