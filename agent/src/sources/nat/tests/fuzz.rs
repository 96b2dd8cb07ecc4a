//! Damaged copies of the captures, through every parser. PROPTEST_CASES makes the run longer.

use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::replay;
use crate::model::ruleset::{Action, Clause, Entry, Family, Table};
use crate::model::text;
use crate::path::forwards::plan::plan;
use crate::path::forwards::ranking::{Summary, merge};
use crate::sources::netfilter::nftables;
use crate::sources::netfilter::xt::Extension;

/// Small numbers are lengths, registers and kinds, so they get further than random bytes.
fn byte() -> impl Strategy<Value = u8> {
    prop_oneof![0..24_u8, Just(0xff), any::<u8>()]
}

/// Whatever was decoded makes sense, can be planned for, and prints as plain text. It gives the
/// offsets or handles of one forward's rules.
fn exercise(table: &Table, pick: Index) -> Vec<u64> {
    let Ok(summary) = Summary::of(table) else { return Vec::new() };
    let rules = merge(&[&summary]);
    assert!(rules.forwards.iter().all(|forward| forward.rule.ports.contains(&forward.mapping.host.port())));
    if rules.forwards.is_empty() {
        return Vec::new();
    }
    let forward = pick.get(&rules.forwards);
    let steps = plan(table, forward).unwrap_or_default();
    let restores = steps.iter().map(|step| &step.removed.restore_command);
    for line in restores.chain(&forward.rule.delete_commands).chain(&rules.unreadable) {
        assert_eq!(text::plain(line), *line);
    }
    steps.iter().map(|step| step.at.entry.handle).collect()
}

proptest! {
    #![proptest_config(crate::tests::fuzz::config())]

    #[test]
    fn damaged_netlink_replies(damage in prop::collection::vec((any::<Index>(), any::<Index>(), byte()), 1..120), pick: Index) {
        let mut kernel = replay::damaged(damage);
        for table in nftables::tables(&mut kernel).unwrap() {
            exercise(&table, pick);
        }
    }

    #[test]
    fn damaged_legacy_tables(
        family in select(&Family::ALL[..]),
        damage in prop::collection::vec((any::<Index>(), byte()), 1..60),
        pick: Index,
    ) {
        let mut bytes = replay::legacy_bytes(family);
        for (offset, byte) in damage {
            *offset.get_mut(&mut bytes) = byte;
        }
        let blob = replay::blob(family, bytes);
        if let Ok(table) = blob.table() {
            let (smaller, origins) = blob.without(&exercise(&table, pick)).unwrap();
            prop_assert_eq!(smaller.info.count as usize, origins.len());
        }
    }

    #[test]
    fn extension_payloads(
        name in select(&["tcp", "udp", "multiport", "addrtype", "comment", "conntrack", "set", "limit", "recent", "iprange", "DNAT", "SNAT", "CONNMARK", "REJECT"][..]),
        revision in 0..4_u32,
        family in select(&Family::ALL[..]),
        payload in prop::collection::vec(prop_oneof![4 => Just(0), 2 => Just(1), 1 => byte()], 0..256),
    ) {
        let extension = Extension { name: name.as_bytes(), revision, payload: &payload };
        let mut entry = Entry::new(0, Vec::new(), Action::Continue, false);
        extension.add_match(&mut entry, Some(family));
        extension.add_target(&mut entry, Some(family));
        if let Clause::PortList(spans) = &entry.clauses[0] {
            prop_assert!(spans.iter().all(|span| span.first <= span.last));
        }
        if let Action::Dnat(dnat) = entry.action
            && let (Some(ports), Some(port)) = (dnat.ports, dnat.target_port(80))
        {
            prop_assert!(ports.contains(port));
        }
    }
}
