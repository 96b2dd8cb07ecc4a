//! What goes with a stale rule, and what must stay for the containers that are alive.

use super::read;
use super::written::{iptables, table};
use crate::model::ruleset::Table;
use crate::model::{Forward, RuleOwner};
use crate::path::forwards::plan::plan;

fn forwards(table: &Table) -> Vec<Forward> {
    read(std::slice::from_ref(table)).forwards.to_vec()
}

/// The lines that go with the forward of this rank, counted from 1.
fn deleted(table: &Table, rank: usize) -> Vec<u64> {
    plan(table, &forwards(table)[rank]).unwrap().iter().map(|step| step.at.entry.handle).collect()
}

fn restores(table: &Table, rank: usize) -> Vec<String> {
    plan(table, &forwards(table)[rank])
        .unwrap()
        .into_iter()
        .map(|step| step.removed.restore_command)
        .collect()
}

fn owners(table: &Table) -> Vec<Option<RuleOwner>> {
    forwards(table).iter().map(|forward| forward.rule.owner.clone()).collect()
}

fn container(letter: char) -> Option<RuleOwner> {
    Some(RuleOwner::ContainerId(letter.to_string().repeat(64)))
}

/// Line 1 leads in, then come a jump for each container, one hairpin mark, and a DNAT for each address.
fn netavark(containers: &str, addresses: &[u8]) -> Table {
    let jump = |letter: char| {
        format!(
            "NETAVARK-HOSTPORT-DNAT tcp=80 jump=NETAVARK-DN-A # dnat name: n id: {}\n",
            letter.to_string().repeat(64)
        )
    };
    let dnat = |address: &u8| format!("NETAVARK-DN-A tcp=80 dnat=10.88.0.{address}:80\n");
    iptables(&format!(
        "PREROUTING jump=NETAVARK-HOSTPORT-DNAT\n{}NETAVARK-DN-A from=127.0.0.1 tcp=80 jump=NETAVARK-HOSTPORT-SETMARK\n{}",
        containers.chars().map(jump).collect::<String>(),
        addresses.iter().map(dnat).collect::<String>()
    ))
}

#[test]
fn netavark_rules_are_named_only_when_they_pair_with_the_jumps() {
    assert_eq!(owners(&netavark("ab", &[2, 3])), [container('a'), container('b')]);
    assert_eq!(owners(&netavark("b", &[2, 3])), [None, None]);
    assert_eq!(owners(&netavark("ab", &[2])), [None]);
}

#[test]
fn netavarks_last_rule_for_a_port_takes_its_mark_and_jumps_along() {
    assert_eq!(deleted(&netavark("a", &[2]), 0), [3, 4, 2]);
    assert_eq!(deleted(&netavark("ab", &[2]), 0), [4, 5, 2, 3]);
}

#[test]
fn netavarks_successor_keeps_the_shared_mark_and_a_jump() {
    assert_eq!(deleted(&netavark("ab", &[2, 3]), 0), [5, 2]);
    assert_eq!(deleted(&netavark("b", &[2, 3]), 0), [4]);
}

#[test]
fn a_jump_for_a_range_stays_until_its_last_port_goes() {
    let rules = |more: &str| {
        let range = "PREROUTING jump=NETAVARK-HOSTPORT-DNAT
            NETAVARK-HOSTPORT-DNAT udp=80-81 jump=nv_a_dnat
            nv_a_dnat from=127.0.0.1 udp=80-81 jump=NETAVARK-HOSTPORT-SETMARK
            nv_a_dnat udp=80 dnat=10.88.0.2:80";
        table("netavark", &format!("{range}\n{more}"))
    };
    assert_eq!(deleted(&rules("nv_a_dnat udp=81 dnat=10.88.0.2:81"), 0), [4]);
    assert_eq!(deleted(&rules("nv_a_dnat strange udp=81 dnat=10.88.0.2:81"), 0), [4]);
    assert_eq!(deleted(&rules("nv_a_dnat tcp=81 dnat=10.88.0.2:81"), 0), [3, 4, 2]);
}

#[test]
fn portmap_keeps_the_containers_other_ports() {
    let table = iptables(
        "PREROUTING jump=CNI-HOSTPORT-DNAT
        CNI-HOSTPORT-DNAT tcp=80,443 jump=CNI-DN-A
        CNI-HOSTPORT-DNAT udp=80 jump=CNI-DN-A
        CNI-DN-A from=127.0.0.1 tcp=80 jump=CNI-HOSTPORT-SETMARK
        CNI-DN-A tcp=80 dnat=10.22.0.2:80
        CNI-DN-A from=127.0.0.1 tcp=443 jump=CNI-HOSTPORT-SETMARK
        CNI-DN-A tcp=443 dnat=10.22.0.2:443
        CNI-DN-A udp=80 dnat=10.22.0.2:80
        CNI-HOSTPORT-DNAT tcp=80 jump=CNI-DN-B
        CNI-DN-B tcp=80 dnat=10.22.0.3:80",
    );
    assert_eq!(deleted(&table, 0), [4, 5]);
    assert_eq!(deleted(&table, 2), [8, 3]);
}

#[test]
fn a_rule_that_has_changed_is_never_hit() {
    let docker = |rule: &str| iptables(&format!("PREROUTING jump=DOCKER\n{rule}"));
    let stale = &forwards(&docker("DOCKER tcp=80 dnat=172.17.0.2:80"))[0];
    for now in [
        "",
        "DOCKER tcp=80 dnat=172.17.0.3:80",
        "DOCKER tcp=80-81 dnat=172.17.0.2:80",
        "DOCKER tcp=80 dnat=172.17.0.2:80 # mine",
    ] {
        assert!(plan(&docker(now), stale).unwrap().is_empty(), "{now}");
    }
    assert_eq!(deleted(&docker(&"DOCKER tcp=80 dnat=172.17.0.2:80\n".repeat(2)), 0), [2, 3]);

    let stale = &forwards(&netavark("a", &[2]))[0];
    assert!(plan(&netavark("ab", &[2]), stale).is_err());
    assert!(plan(&netavark("b", &[2]), stale).is_err());
}

#[test]
fn a_rule_goes_back_ahead_of_the_one_that_it_shadowed() {
    let table = iptables(
        "PREROUTING jump=DOCKER \n DOCKER tcp=80 dnat=10.0.0.2:80 \n DOCKER tcp=80 dnat=10.0.0.3:80",
    );
    let command = |operation, address| {
        format!(
            "iptables-nft -w -t nat {operation} -p tcp -m tcp --dport 80 -j DNAT --to-destination 10.0.0.{address}:80"
        )
    };
    assert_eq!(
        restores(&table, 0),
        [format!("{} || {}", command("-I DOCKER 1", 2), command("-A DOCKER", 2))]
    );
    assert_eq!(restores(&table, 1), [command("-A DOCKER", 3)]);
}

#[test]
fn a_comment_cannot_add_to_a_command() {
    let table = table(
        "cni_hostport",
        "PREROUTING jump=hostports \n hostports tcp=80 dnat=10.0.0.2:80 # \"; flush ruleset; $(id)\x1b'",
    );
    let script = format!("nft() {{ printf '%s|' \"$@\"; }}; {}", restores(&table, 0)[0]);
    let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
    assert_eq!(
        String::from_utf8(output.stdout).unwrap(),
        r#"add rule ip cni_hostport hostports tcp dport 80 dnat to 10.0.0.2:80 comment "'; flush ruleset; $(id)\u{1b}'"|"#
    );
}
