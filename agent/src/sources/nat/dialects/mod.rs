//! Where each engine writes its published ports, and how it signs them. Rules anywhere else are
//! kube-proxy's or the administrator's, and are never forwards.

mod crio;
mod docker;
mod netavark;
mod portmap;

use super::entry::Entry;
use super::table::{Element, IPTABLES_TABLE, Table};
use crate::model::{Dialect, RuleOwner, is_hex_id};
use crate::text;

const WRITERS: [&Writer; 4] = [&docker::WRITER, &portmap::WRITER, &netavark::WRITER, &crio::WRITER];
const IPTABLES: Home = Home { table: IPTABLES_TABLE, base_chains: ["PREROUTING", "OUTPUT"] };

pub struct Writer {
    pub dialect: Dialect,
    /// Its own table, where it has an nftables backend.
    home: Home,
    /// What a chain of iptables' `nat` table is to it.
    iptables_role: fn(chain: &str) -> Option<Role>,
    /// What a chain of its own table is to it.
    nftables_role: fn(chain: &str) -> Option<Role>,
    pub owner: fn(&Leaf<'_>) -> Option<RuleOwner>,
    /// Whether a DNAT in a dispatching chain is a known one that publishes nothing.
    pub is_plumbing: fn(&Entry) -> bool,
}

#[derive(Clone, Copy)]
pub struct Home {
    pub table: &'static str,
    pub base_chains: [&'static str; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Jumps to the chains that publish.
    Dispatches,
    /// Holds the DNAT rules.
    Publishes,
    /// Marks hairpin traffic for masquerading.
    Marks,
}

/// A DNAT rule in a publishing chain, and how a packet came to it.
#[derive(Clone, Copy)]
pub struct Leaf<'a> {
    pub table: &'a Table,
    pub chain: &'a str,
    pub index: usize,
    pub entry: &'a Entry,
    pub element: Option<&'a Element>,
    pub jump: Option<&'a Entry>,
}

pub fn home(table: &[u8]) -> Option<Home> {
    WRITERS.iter().map(|writer| writer.home).chain([IPTABLES]).find(|home| home.table.as_bytes() == table)
}

pub fn recognise(table: &str, chain: &str) -> Option<(&'static Writer, Role)> {
    // A recognised name goes into suggested commands, and nft has no way to quote one.
    if !chain.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_') {
        return None;
    }
    WRITERS.into_iter().find_map(|writer| {
        let role = match table {
            IPTABLES_TABLE => (writer.iptables_role)(chain),
            _ if table == writer.home.table => (writer.nftables_role)(chain),
            _ => None,
        };
        Some((writer, role?))
    })
}

/// An administrator's chain may pass packets on to an engine's. kube-proxy's never do, and are huge.
pub fn may_lead_to_a_port(table: &str, chain: &str) -> bool {
    match recognise(table, chain) {
        Some((_, role)) => role != Role::Marks,
        None => !chain.starts_with("KUBE-"),
    }
}

/// nerdctl writes `NAMESPACE-ID`.
fn owner_from_id(id: &str) -> Option<RuleOwner> {
    let last = id.rsplit('-').next().unwrap_or(id);
    if is_hex_id(last) {
        return Some(RuleOwner::ContainerId(last.to_owned()));
    }
    (!id.is_empty()).then(|| RuleOwner::Text(text::name(id.as_bytes())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_a_container_only_if_it_ends_in_64_hex_digits() {
        let id = "a".repeat(64);
        assert_eq!(owner_from_id(&format!("my-ns-{id}")), Some(RuleOwner::ContainerId(id)));
        let allocation = "5b1e7c0a-9d2f-4c11-8e3b-0f6a7d9c2e41";
        assert_eq!(owner_from_id(allocation), Some(RuleOwner::Text(allocation.into())));
        assert_eq!(owner_from_id(""), None);
    }

    #[test]
    fn lookalike_chains_are_not_recognised() {
        for (table, chain) in [
            ("nat", "DOCKER-INGRESS"),
            ("nat", "DOCKER_OUTPUT"),
            ("nat", "KUBE-SEP-QX2KGH6VJ3WBZ5RM"),
            ("nat", "hostports"),
            ("netavark", "DOCKER"),
            ("netavark", "nv_2f259bab_10_88_0_0_nm16"),
            ("netavark", "nv_; flush ruleset #_dnat"),
        ] {
            assert!(recognise(table, chain).is_none(), "{table} {chain}");
        }
    }
}
