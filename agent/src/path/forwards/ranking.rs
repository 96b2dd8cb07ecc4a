//! Puts the forwards of all tables in the order in which a packet meets them.

use std::cmp::Reverse;
use std::io;
use std::sync::Arc;

use super::walk::{MAX_FORWARDS, walk};
use crate::model::ruleset::{Backend, Stage, Table};
use crate::model::{Forward, Problem};

const MAX_UNREADABLE: usize = 100;

/// One look at the ruleset.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NatRules {
    /// In order of rank.
    pub forwards: Arc<[Forward]>,
    /// Set when `forwards` is not complete.
    pub failure: Option<Problem>,
    /// Rules in a recognised chain that could not be understood, one line each.
    pub unreadable: Vec<String>,
    /// The interfaces whose packets pass some rule by, which are the engines' own bridges.
    pub spared: Arc<[String]>,
    /// Those in use: `nf_tables`, `iptables-legacy`.
    pub backends: Vec<&'static str>,
    /// Any rule, whoever's it is, since the last read.
    pub may_have_changed: bool,
    /// A rule on the way to a forward may have gone and come back since then.
    pub may_have_been_away: bool,
}

/// What is kept of a table.
pub struct Summary {
    backend: Backend,
    /// A legacy table has that of the newest nf_tables table that is older than it.
    pub serial: u64,
    /// In the table's own order, each with the stage and priority of the hook that leads to it.
    forwards: Vec<(Stage, i32, Forward)>,
    unreadable: Vec<String>,
    spared: Vec<String>,
}

impl Summary {
    pub fn of(table: &Table) -> io::Result<Self> {
        let findings = walk(table)?;
        let forwards = findings.routes.into_iter().map(|route| {
            (
                route.stage,
                route.priority,
                Forward { mapping: route.mapping, rank: 0, reach: route.reach, rule: route.rule },
            )
        });
        Ok(Self {
            backend: table.id.backend,
            serial: table.serial,
            forwards: forwards.collect(),
            unreadable: findings.unreadable.into_iter().take(MAX_UNREADABLE + 1).collect(),
            spared: findings.spared.into_iter().map(str::to_owned).collect(),
        })
    }
}

/// Of two hooks with one priority, the kernel runs the one that was added later first.
pub fn merge(tables: &[&Summary]) -> NatRules {
    let mut order = Vec::new();
    for table in tables {
        let recency = Reverse((table.serial, table.backend == Backend::Legacy));
        order.extend(
            table.forwards.iter().map(|(stage, priority, forward)| ((*stage, *priority, recency), forward)),
        );
    }
    order.sort_by_key(|(key, _)| *key);

    let mut unreadable: Vec<String> = tables.iter().flat_map(|table| table.unreadable.clone()).collect();
    let failure = if order.len() > MAX_FORWARDS {
        Some(Problem::without_fix(format!("there are over {MAX_FORWARDS} forwards, which is the limit")))
    } else {
        (unreadable.len() > MAX_UNREADABLE).then(|| {
            Problem::new(
                format!("over {MAX_UNREADABLE} rules are not understood"),
                "move rules that are no engine's to another chain",
            )
        })
    };
    unreadable.truncate(MAX_UNREADABLE);
    let ranked = order.into_iter().take(MAX_FORWARDS).zip(0..);
    let in_use = [Backend::Nftables, Backend::Legacy]
        .into_iter()
        .filter(|backend| tables.iter().any(|table| table.backend == *backend));
    NatRules {
        forwards: ranked.map(|((_, forward), rank)| Forward { rank, ..forward.clone() }).collect(),
        failure,
        unreadable,
        spared: tables.iter().flat_map(|table| table.spared.iter().cloned()).collect(),
        backends: in_use.map(Backend::name).collect(),
        may_have_changed: true,
        may_have_been_away: true,
    }
}
