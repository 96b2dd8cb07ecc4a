//! Which rules a packet reaches, in what order, and what happens at the limits.

use super::written::{iptables, table};
use super::{mappings, read};
use crate::model::ruleset::{Action, Backend, Dnat, Span, Table};
use crate::path::forwards::ranking::{Summary, merge};
use crate::path::forwards::walk::walk;

const WEB: &str = "DOCKER tcp=80 dnat=172.17.0.2:80";

fn ports(rules: &str) -> Vec<u16> {
    let rules = read(&[iptables(rules)]);
    assert_eq!(rules.unreadable, [""; 0]);
    rules.forwards.iter().flat_map(|forward| forward.mapping.each()).map(|one| one.host.port()).collect()
}

#[test]
fn a_rule_counts_only_if_some_packet_gets_to_it() {
    for (way, is_reached) in [
        ("", false),
        ("PREROUTING jump=DOCKER", true),
        ("OUTPUT !to=127.0.0.0/8 jump=DOCKER", true),
        ("PREROUTING strange jump=DOCKER", true),
        ("PREROUTING jump=MINE \n MINE goto=DOCKER", true),
        ("PREROUTING udp jump=DOCKER", false),
        ("PREROUTING tcp=79,81 jump=DOCKER", false),
        ("PREROUTING return \n PREROUTING jump=DOCKER", false),
        ("PREROUTING return \n OUTPUT jump=DOCKER", true),
        ("PREROUTING goto=MINE \n PREROUTING jump=DOCKER", false),
        ("PREROUTING jump=MINE \n MINE return \n PREROUTING jump=DOCKER", true),
        ("PREROUTING jump=MINE \n MINE tcp=80 accept \n PREROUTING jump=DOCKER", false),
        ("PREROUTING in=eth0 jump=MINE \n MINE tcp=80 accept \n PREROUTING jump=DOCKER", true),
        ("PREROUTING jump=DOCKER \n DOCKER in=docker0 return", true),
        ("PREROUTING jump=DOCKER \n DOCKER tcp=70-90 return", false),
    ] {
        assert_eq!(ports(&format!("{way}\n{WEB}")), if is_reached { vec![80] } else { vec![] }, "{way}");
    }
}

#[test]
fn a_jump_for_part_of_a_range_lets_that_part_through() {
    let rules = "PREROUTING jump=NETAVARK-HOSTPORT-DNAT
        NETAVARK-HOSTPORT-DNAT tcp=81-82 jump=NETAVARK-DN-A
        NETAVARK-HOSTPORT-DNAT tcp=82-83 jump=NETAVARK-DN-A
        NETAVARK-DN-A tcp=80-85 dnat=10.88.0.2:80";
    assert_eq!(ports(rules), [81, 82, 83]);
}

#[test]
fn rules_that_are_no_engines_are_neither_forwards_nor_unreadable() {
    let rules = "PREROUTING strange tcp=1 dnat=10.0.0.1:1
        PREROUTING jump=DOCKER-INGRESS
        DOCKER-INGRESS tcp=2 dnat=172.18.0.2:2
        PREROUTING jump=NETAVARK-HOSTPORT-DNAT
        NETAVARK-HOSTPORT-DNAT to=10.89.0.1 udp=53 dnat=10.89.0.1:1053";
    assert_eq!(ports(rules), [0; 0]);
}

#[test]
fn a_rule_that_is_not_understood_is_named_once_and_hides_no_other() {
    for (rule, complaint) in [
        ("DOCKER strange tcp=1 dnat=10.0.0.1:1", "this use of the strange match"),
        ("DOCKER strange jump=MINE", "this use of the strange match"),
        ("DOCKER from=10.0.0.0/8 tcp=1 dnat=10.0.0.1:1", "a DNAT for some senders only"),
        ("DOCKER to=10.0.0.0/8 tcp=1 dnat=10.0.0.1:1", "a DNAT for several addresses"),
        ("DOCKER tcp=1,3 dnat=10.0.0.1:1", "a DNAT for a list of ports"),
        ("DOCKER tcp dnat=10.0.0.1:1", "a DNAT for every port"),
        ("DOCKER dnat=10.0.0.1:1", "a DNAT for every protocol"),
    ] {
        let rules =
            read(&[iptables(&format!("PREROUTING jump=DOCKER \n OUTPUT jump=DOCKER \n {rule} \n {WEB}"))]);
        assert_eq!(
            rules.unreadable,
            [format!("iptables nat DOCKER, rule 1: portleak does not understand {complaint}")]
        );
        assert_eq!(mappings(&rules), ["tcp 0.0.0.0:80 172.17.0.2:80"]);
    }
}

#[test]
fn rank_follows_the_jumps_and_puts_arriving_packets_first() {
    let rules = "OUTPUT jump=KUBE-HOSTPORTS
        KUBE-HOSTPORTS tcp=4 jump=KUBE-HP-A
        KUBE-HP-A tcp dnat=10.0.0.4:80
        PREROUTING jump=CNI-HOSTPORT-DNAT
        PREROUTING jump=DOCKER
        DOCKER tcp=3 dnat=10.0.0.3:80
        CNI-DN-A tcp=2 dnat=10.0.0.2:80
        CNI-DN-B tcp=1 dnat=10.0.0.1:80
        CNI-HOSTPORT-DNAT tcp=1 jump=CNI-DN-B
        CNI-HOSTPORT-DNAT tcp=2 jump=CNI-DN-A";
    assert_eq!(ports(rules), [1, 2, 3, 4]);
}

#[test]
fn between_tables_priority_wins_and_then_the_newer() {
    let publishing = |port: u16, backend, serial, priority| {
        let mut table = iptables(&format!("PREROUTING jump=DOCKER \n DOCKER tcp={port} dnat=10.0.0.1:80"));
        (table.id.backend, table.serial, table.hooks[0].priority) = (backend, serial, priority);
        Summary::of(&table).unwrap()
    };
    let tables = [
        publishing(1, Backend::Nftables, 2, -100),
        publishing(2, Backend::Nftables, 3, -100),
        publishing(3, Backend::Nftables, 1, -101),
    ];
    for (legacy_serial, expected) in [(0, [3, 2, 1, 4]), (2, [3, 2, 4, 1]), (3, [3, 4, 2, 1])] {
        let legacy = publishing(4, Backend::Legacy, legacy_serial, -100);
        let forwards = merge(&tables.iter().chain([&legacy]).collect::<Vec<_>>()).forwards;
        assert_eq!(forwards.iter().map(|forward| forward.mapping.host.port()).collect::<Vec<_>>(), expected);
        assert!(forwards.iter().map(|forward| forward.rank).eq(0..4));
    }
}

#[test]
fn a_target_range_is_followed_only_where_the_kernel_has_no_choice() {
    let dnat = |base| Dnat { address: [10, 0, 0, 1].into(), ports: Span::new(90, 92), base };
    assert_eq!(
        [8000, 8002, 8003].map(|port| dnat(Some(8000)).target_port(port)),
        [Some(90), Some(92), Some(90)]
    );
    assert_eq!([91, 8000].map(|port| dnat(None).target_port(port)), [Some(91), None]);
}

#[test]
fn each_limit_ends_in_a_failure() {
    let failure = |table: &Table| walk(table).err().unwrap().to_string();
    let wide =
        "PREROUTING jump=DOCKER \n DOCKER tcp=1-65535 dnat=10.0.0.1:1 \n DOCKER udp=1-65535 dnat=10.0.0.1:1";
    assert_eq!(read(&[iptables(wide)]).forwards.len(), 2);
    // Each pair of ports starts again at the first target port, so this one rule is 32,768 forwards.
    let mut wrapping =
        iptables(&format!("PREROUTING jump=DOCKER\n{}", "DOCKER tcp=1-65535 dnat=10.0.0.1:1\n".repeat(4)));
    for entry in wrapping.chains.get_mut("DOCKER").unwrap() {
        entry.action =
            Action::Dnat(Dnat { address: [10, 0, 0, 1].into(), ports: Span::new(90, 91), base: Some(1) });
    }
    assert!(failure(&wrapping).contains("over 100000 forwards"));
    assert!(failure(&iptables("PREROUTING jump=A \n A jump=A")).contains("nested over 16"));
    let fan = |level: u32| format!("L{level} jump=L{}\n", level + 1).repeat(8);
    let explosive = format!("PREROUTING jump=L0\n{}", (0..12).map(fan).collect::<String>());
    assert!(failure(&table("netavark", &explosive)).contains("steps"));

    let rules =
        read(&[iptables(&format!("PREROUTING jump=DOCKER\n{}", "DOCKER dnat=10.0.0.1:1\n".repeat(101)))]);
    assert_eq!(rules.unreadable.len(), 100);
    assert!(rules.failure.unwrap().cause.contains("over 100 rules"));
}
