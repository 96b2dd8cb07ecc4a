//! Decoding, against a real kernel's bytes and the real tools' listing of the same rules.

use super::{mappings, read, replay};
use crate::model::ruleset::{Action, Family, IPTABLES_TABLE, Table};
use crate::model::{Forward, PodName, RuleOwner, Runtime};
use crate::path::forwards::plan::plan;
use crate::path::forwards::ranking::NatRules;
use crate::path::syntax;
use crate::sources::netfilter::nftables;

fn nftables() -> Vec<Table> {
    nftables::tables(&mut replay::nftables()).unwrap()
}

fn legacy() -> Vec<Table> {
    Family::ALL.map(|family| replay::legacy(family).table().unwrap()).into()
}

fn only(name: &str) -> NatRules {
    read(&nftables().into_iter().filter(|table| table.id.name == name).collect::<Vec<_>>())
}

fn sorted(mut lines: Vec<String>) -> Vec<String> {
    lines.sort();
    lines
}

#[test]
fn legacy_iptables_gives_the_engines_ports_and_no_others() {
    let rules = read(&legacy());
    assert_eq!(
        mappings(&rules),
        [
            "tcp 0.0.0.0:8001 172.17.0.2:80",
            "udp 127.0.0.1:8002 172.17.0.2:53",
            "tcp 0.0.0.0:8201 10.92.0.2:80",
            "udp 127.0.0.1:8202 10.92.0.2:90",
            "udp 127.0.0.1:8203 10.92.0.2:91",
            "udp 127.0.0.1:8204 10.92.0.2:92",
            "tcp 0.0.0.0:8301 10.93.0.2:80",
            "tcp 127.0.0.1:8302 10.93.0.2:81",
            "udp 0.0.0.0:8303 10.93.0.2:53",
            "tcp 0.0.0.0:8501 10.95.0.2:80",
            "tcp [::]:8001 [fd00:d::242:ac11:2]:80",
            "tcp [::]:8201 [fd00:92::2]:80",
            "tcp [::]:8301 [fd00:93::2]:80",
        ]
    );
    assert_eq!(rules.forwards[3].rule.ports, 8202..=8204);
    assert_eq!((rules.failure, rules.unreadable, rules.backends), (None, vec![], vec!["iptables-legacy"]));
}

#[test]
fn a_table_that_is_being_replaced_is_not_taken_for_empty() {
    const RULE: u8 = 6;
    for read in [nftables::tables, nftables::foreign::tables, nftables::whole::tables] {
        let mut kernel = replay::nftables();
        kernel.messages.retain(|(kind, ..)| *kind != RULE);
        assert_eq!(read(&mut kernel).err().map(|error| error.kind()), Some(std::io::ErrorKind::Interrupted));
    }
}

#[test]
fn iptables_nft_gives_the_same_forwards_as_legacy() {
    let describe = |rules: NatRules| {
        let forwards = rules.forwards.iter();
        sorted(forwards.map(|f| format!("{:?} {:?} {}", f.mapping, f.rule.owner, f.rule.text)).collect())
    };
    assert_eq!(describe(only(IPTABLES_TABLE)), describe(read(&legacy())));
}

#[test]
fn native_tables_give_their_ports() {
    let expected: [(&str, &[&str]); 4] = [
        (
            "netavark",
            &[
                "tcp 0.0.0.0:8101 10.91.0.2:80",
                "tcp [::]:8101 [fd00:91::2]:80",
                "udp 127.0.0.1:8102 10.91.0.2:90",
                "udp 127.0.0.1:8103 10.91.0.2:91",
            ],
        ),
        (
            "cni_hostport",
            &[
                "tcp 0.0.0.0:8401 10.94.0.2:80",
                "tcp 127.0.0.1:8402 10.94.0.2:81",
                "tcp [::]:8401 [fd00:94::2]:80",
                "udp 0.0.0.0:8403 10.94.0.2:53",
            ],
        ),
        (
            "crio-hostports",
            &[
                "tcp 0.0.0.0:8601 10.96.0.2:80",
                "tcp [::]:8601 [fd00:96::2]:80",
                "udp 127.0.0.1:8602 10.96.0.2:53",
                "udp [::1]:8602 [fd00:96::2]:53",
            ],
        ),
        (
            "docker-bridges",
            &[
                "tcp 0.0.0.0:8701 10.97.0.2:80",
                "tcp [::]:8701 [fd00:97::2]:80",
                "udp 127.0.0.1:8702 10.97.0.2:53",
            ],
        ),
    ];
    for (table, forwards) in expected {
        assert_eq!(sorted(mappings(&only(table))), forwards, "{table}");
    }
}

#[test]
fn only_the_strange_rule_is_unreadable() {
    assert_eq!(
        read(&nftables()).unreadable,
        [
            "nft ip6 docker-bridges nat-prerouting-and-output, rule 2: portleak does not understand this use of the numgen expression"
        ]
    );
}

#[test]
fn each_dialect_names_its_owner() {
    let rules = read(&nftables());
    let forward = |port| {
        let has_it = |forward: &&Forward| forward.mapping.each().any(|one| one.host.port() == port);
        rules.forwards.iter().find(has_it).unwrap()
    };
    let signed = |port| (forward(port).rule.maker, forward(port).rule.owner.clone());
    assert_eq!(signed(8001), (Some(Runtime::Docker), None));
    assert_eq!(signed(8701), (Some(Runtime::Docker), None));
    assert_eq!(signed(8101), (Some(Runtime::Podman), None));
    assert_eq!(signed(8303), (None, Some(RuleOwner::ContainerId("a".repeat(64)))));
    assert_eq!(signed(8402), (None, Some(RuleOwner::ContainerId("b".repeat(64)))));
    let (Some(Runtime::Podman), Some(RuleOwner::ContainerId(id))) = signed(8203) else { panic!() };
    assert!(include_str!("captures/nftables.txt").contains(&format!("dnat name: compat id: {id}\"")));
    let (Some(Runtime::CriO), Some(RuleOwner::Crio { pod, .. })) = signed(8501) else { panic!() };
    assert_eq!(pod, Some(PodName { name: "shop".into(), namespace: "prod".into() }));
    for (port, sandbox) in [(8501, "c"), (8601, "d"), (8602, "d")] {
        let Some(RuleOwner::Crio { hash, .. }) = signed(port).1 else { panic!() };
        assert!(crate::profiles::crio::names(&hash, &sandbox.repeat(64), &forward(port).mapping), "{port}");
    }
}

#[test]
fn kube_proxys_chains_are_never_dumped() {
    let mut kernel = replay::nftables();
    nftables::tables(&mut kernel).unwrap();
    let mut kube = sorted(kernel.dumped_chains);
    kube.retain(|chain| chain.starts_with("KUBE-"));
    assert_eq!(kube, ["KUBE-HOSTPORTS", "KUBE-HP-ZC4Y5OQAFNCY55P3"]);
}

#[test]
fn rules_are_spelled_as_their_own_tools_spell_them() {
    let legacy_listing =
        [include_str!("captures/iptables-legacy.txt"), include_str!("captures/ip6tables-legacy.txt")]
            .concat();
    let unquoted = |text: &str| text.replace(['"', '\'', '\\'], "");
    for (tables, listing) in
        [(nftables(), include_str!("captures/nftables.txt")), (legacy(), &legacy_listing)]
    {
        let listing = unquoted(listing);
        let mut checked = 0;
        for table in &tables {
            for entry in table.chains.values().flatten().filter(|entry| entry.other_clause().is_none()) {
                if matches!(entry.action, Action::Dnat(_) | Action::Jump(_) | Action::Goto(_)) {
                    let text = unquoted(&syntax::quote(&Default::default(), table, entry));
                    assert!(listing.contains(&format!("{text}\n")), "{text}");
                    checked += 1;
                }
            }
        }
        assert!(checked > 40, "{checked}");
    }
}

#[test]
fn a_legacy_table_keeps_every_other_rule_when_one_forward_is_cut_out_and_put_back() {
    let listing = |table: &Table, skip: &[u64]| -> Vec<_> {
        let entries =
            table.chains.iter().flat_map(|(chain, entries)| entries.iter().map(move |entry| (chain, entry)));
        let kept =
            entries.filter(|(chain, entry)| !skip.contains(&entry.handle) && !chain.starts_with("KUBE-HP-"));
        kept.map(|(chain, entry)| (chain.clone(), entry.clauses.clone(), entry.action.clone())).collect()
    };
    let blob = replay::legacy(Family::V4);
    let table = blob.table().unwrap();
    for forward in read(std::slice::from_ref(&table)).forwards.iter() {
        let offsets: Vec<_> =
            plan(&table, forward).unwrap().iter().map(|step| step.at.entry.handle).collect();
        let (smaller, origins) = blob.without(&offsets).unwrap();
        assert!(!offsets.is_empty());
        assert_eq!(origins.len(), smaller.info.count as usize);
        assert_eq!(origins.len(), blob.info.count as usize - offsets.len());
        assert_eq!(listing(&smaller.table().unwrap(), &[]), listing(&table, &offsets));

        let steps = plan(&table, forward).unwrap();
        let copies = Vec::from_iter(steps.iter().map(|it| blob.copy(it.at.chain, it.at.entry).unwrap()));
        let whole = smaller.with(&copies).unwrap().0.table().unwrap();
        let (before, after) = (listing(&table, &[]), listing(&whole, &[]));
        assert!(before.len() == after.len() && before.iter().all(|rule| after.contains(rule)));
    }
}

#[test]
fn a_map_element_is_deleted_and_restored_by_its_key() {
    let tables = nftables();
    let table = tables.iter().find(|table| table.id.name == "crio-hostports").unwrap();
    let forward = &read(std::slice::from_ref(table)).forwards[0];
    assert_eq!(
        forward.rule.delete_commands,
        ["nft 'delete element ip crio-hostports hostipports { 127.0.0.1 . udp . 8602 }'"]
    );
    let restores: Vec<_> =
        plan(table, forward).unwrap().into_iter().map(|step| step.removed.restore_command).collect();
    assert_eq!(
        restores,
        [
            r#"nft 'add element ip crio-hostports hostipports { 127.0.0.1 . udp . 8602 comment "3EJSHJJJR45Z7AKN" : 10.96.0.2 . 53 }'"#
        ]
    );
}
