//! Rules as their own tool spells them.

pub mod iptables;
pub mod nft;
mod values;

use crate::model::ruleset::{Backend, Dnat, Entry, Family, Ipset, Ruleset, Scope, Set, Table, TableId};
use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::model::Protocol;

/// What is needed to spell a rule that searches a set.
pub struct Sets<'a> {
    own: Option<&'a BTreeMap<String, Set>>,
    ipsets: Option<&'a BTreeMap<u16, Ipset>>,
}

impl Sets<'_> {
    pub const NONE: Self = Self { own: None, ipsets: None };
}

/// Any rule, for people to recognise. What portleak does not read of it is left as `...`.
pub fn quote(rules: &Ruleset, table: &Table, entry: &Entry) -> String {
    let sets = Sets { own: Some(&table.sets), ipsets: Some(&rules.ipsets) };
    if table.is_of_iptables() { iptables::rule(entry, &sets) } else { nft::rule(&table.id, entry, &sets) }
}

/// The program that changes a table of iptables'. It names the backend, because plain `iptables` may be either.
pub fn iptables_program(table: &TableId) -> String {
    format!("{}-{}", tool(table), if table.backend == Backend::Legacy { "legacy" } else { "nft" })
}

pub fn place(table: &TableId, by_iptables: bool, chain: &str) -> String {
    match table.backend {
        Backend::Legacy => format!("{}-legacy {} {chain}", tool(table), table.name),
        Backend::Nftables if by_iptables => format!("{} {} {chain}", tool(table), table.name),
        Backend::Nftables => format!("nft {} {chain}", nft::table(table)),
    }
}

fn tool(table: &TableId) -> &'static str {
    if table.scope == Scope::One(Family::V6) { "ip6tables" } else { "iptables" }
}

fn protocol_name(number: u8) -> String {
    match number {
        1 => "icmp".to_owned(),
        58 => "ipv6-icmp".to_owned(),
        _ => Protocol::from_number(number)
            .map_or_else(|| number.to_string(), |protocol| protocol.name().to_owned()),
    }
}

fn destination(dnat: &Dnat) -> String {
    let Some(ports) = dnat.ports.map(|ports| ports.spell('-')) else { return dnat.address.to_string() };
    let base = dnat.base.map(|base| format!("/{base}")).unwrap_or_default();
    match dnat.address {
        IpAddr::V4(address) => format!("{address}:{ports}{base}"),
        IpAddr::V6(address) => format!("[{address}]:{ports}{base}"),
    }
}
