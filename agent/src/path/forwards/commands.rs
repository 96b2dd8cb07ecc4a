//! A forward's rule in the words of the tool that has written it, and the commands that delete and restore it.

use super::leaf::Leaf;
use crate::model::ruleset::{Action, Entry, IPTABLES_TABLE, TableId};
use crate::path::syntax::{Sets, iptables, nft, place};

#[derive(Clone, Copy)]
pub enum Syntax<'a> {
    Iptables(&'a TableId),
    Nft(&'a TableId),
}

/// Where a deleted rule has to go back to, because a later rule matches the same packets.
#[derive(Clone, Copy)]
pub struct Ahead {
    /// Counted from 1.
    pub position: usize,
    /// The later rule's handle.
    pub of: u64,
}

impl<'a> Syntax<'a> {
    pub fn for_table(table: &'a TableId) -> Self {
        if table.name == IPTABLES_TABLE { Self::Iptables(table) } else { Self::Nft(table) }
    }

    /// A ruleset that nft has saved and restored has native rules in iptables' tables, which
    /// iptables can no longer read.
    pub fn for_entry(table: &'a TableId, dnat: &Entry) -> Self {
        if dnat.by_iptables { Self::for_table(table) } else { Self::Nft(table) }
    }

    pub fn place(self, chain: &str) -> String {
        match self {
            Self::Iptables(table) => place(table, true, chain),
            Self::Nft(table) => place(table, false, chain),
        }
    }

    pub fn text(self, entry: &Entry) -> String {
        match self {
            Self::Iptables(_) => iptables::rule(entry, &Sets::NONE),
            Self::Nft(table) => nft::rule(table, entry, &Sets::NONE),
        }
    }

    pub fn leaf_text(self, leaf: &Leaf<'_>) -> String {
        leaf.element.map_or_else(|| self.text(leaf.entry), nft::element)
    }

    pub fn delete_command(self, leaf: &Leaf<'_>) -> String {
        let Leaf { chain, entry, .. } = *leaf;
        match (self, &entry.action, leaf.element) {
            (_, Action::DnatByMap { map, .. }, Some(element)) => {
                let table = nft::table(&leaf.table.id);
                nft::command(&format!("delete element {table} {map} {{ {} }}", nft::key(element)))
            }
            (Self::Iptables(table), ..) => iptables::command(table, &format!("-D {chain}"), entry),
            (Self::Nft(table), ..) => {
                format!("nft delete rule {} {chain} handle {}", nft::table(table), entry.handle)
            }
        }
    }

    /// Inserting fails once the later rule has gone too, and then the place no longer matters.
    pub fn restore_command(self, leaf: &Leaf<'_>, ahead: Option<Ahead>) -> String {
        let Leaf { chain, entry, .. } = *leaf;
        let (insert, append) = match (self, &entry.action, leaf.element) {
            (_, Action::DnatByMap { map, .. }, Some(element)) => {
                let table = nft::table(&leaf.table.id);
                (None, nft::command(&format!("add element {table} {map} {{ {} }}", nft::element(element))))
            }
            (Self::Iptables(table), ..) => (
                ahead.map(|ahead| iptables::command(table, &format!("-I {chain} {}", ahead.position), entry)),
                iptables::command(table, &format!("-A {chain}"), entry),
            ),
            (Self::Nft(id), ..) => {
                let (table, rule) = (nft::table(id), nft::rule(id, entry, &Sets::NONE));
                let insert =
                    |ahead: Ahead| format!("insert rule {table} {chain} position {} {rule}", ahead.of);
                (
                    ahead.map(|ahead| nft::command(&insert(ahead))),
                    nft::command(&format!("add rule {table} {chain} {rule}")),
                )
            }
        };
        insert.map_or_else(|| append.clone(), |insert| format!("{insert} || {append}"))
    }
}
