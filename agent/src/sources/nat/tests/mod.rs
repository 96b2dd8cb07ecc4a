//! Tests of the whole source, short of the system calls. The guest tests cover those.

mod captured;
mod connection;
mod fuzz;
mod reach;
mod removal;
mod replay;
mod written;

use crate::model::ruleset::Table;
use crate::path::forwards::ranking::{NatRules, Summary, merge};

fn read(tables: &[Table]) -> NatRules {
    let summaries: Vec<_> = tables.iter().map(|table| Summary::of(table).unwrap()).collect();
    merge(&summaries.iter().collect::<Vec<_>>())
}

/// In order of rank.
fn mappings(rules: &NatRules) -> Vec<String> {
    let mappings = rules.forwards.iter().flat_map(|forward| forward.mapping.each());
    mappings.map(|mapping| format!("{} {} {}", mapping.protocol, mapping.host, mapping.target)).collect()
}
