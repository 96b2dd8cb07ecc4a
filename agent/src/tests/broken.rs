use super::node::*;
use crate::model::{Followed, LossKind, Observation, Port, PortPaths, Protocol, Reach, TurnedAway};

fn served(port: Port) -> (Node, Container) {
    let mut node = Node::new();
    let dockerd = node.start_dockerd();
    let vault = node.publish_through(&dockerd, "vault", 2, port);
    node.pass(5);
    (node, vault)
}

#[test]
fn a_lost_rule_is_broken_after_the_forward_grace_and_until_it_is_back() {
    let (mut node, vault) = served(tcp(80));
    node.forwards.clear();
    node.pass(FORWARD_GRACE - 1);
    assert_eq!(node.broken(), NONE);
    node.pass(1);
    assert_eq!(node.broken(), ["80 lost_forward vault"]);
    node.restart_agent();
    node.pass(1);
    assert_eq!(node.broken(), ["80 lost_forward vault"]);
    node.rule(vault.mapping(tcp(80)), None);
    node.pass(1);
    assert_eq!((node.broken().len(), node.announced(), node.changes.len()), (0, (0, 0), 2));
}

#[test]
fn a_rule_that_only_the_hosts_own_packets_meet_is_lost() {
    let (mut node, _) = served(tcp(80));
    node.forwards[0].reach = Reach::HostOnly;
    node.pass(FORWARD_GRACE);
    assert_eq!(node.broken(), ["80 lost_forward vault"]);
}

#[test]
fn a_missing_rule_is_not_always_a_fault() {
    let stops: fn(&mut Node) = |node| {
        node.kill("vault");
        node.close(tcp(80));
    };
    let is_disconnected: fn(&mut Node) =
        |node| node.containers.get_mut("vault").unwrap().address = [0; 4].into();
    let is_out_of_sight: fn(&mut Node) = |node| node.complete.forwards = false;
    let has_a_proxy: fn(&mut Node) = |node| {
        node.close(tcp(80));
        node.proxy(node.containers["vault"].mapping(tcp(80)), true);
    };
    for (number, excuse) in
        [stops, is_disconnected, is_out_of_sight, has_a_proxy, |node| node.ignore(80)].iter().enumerate()
    {
        let (mut node, _) = served(tcp(80));
        node.forwards.clear();
        node.pass(2);
        excuse(&mut node);
        node.pass(2 * FORWARD_GRACE);
        assert_eq!(node.broken(), NONE, "excuse {number}");
    }
}

#[test]
fn a_blind_look_does_not_end_a_fault() {
    let (mut node, _) = served(tcp(80));
    node.forwards.clear();
    node.pass(FORWARD_GRACE);
    node.complete.forwards = false;
    node.pass(5);
    assert_eq!(node.broken(), ["80 lost_forward vault"]);
}

#[test]
fn an_untranslated_flow_is_a_fault_only_while_someone_sends_on_it() {
    for (is_sent_on, expected) in [(true, &["514 bypassing_flow vault"][..]), (false, &NONE)] {
        let (mut node, _) = served(udp(514));
        node.leave_untranslated(udp(514));
        for _ in 0..2 * GRACE {
            node.now.0 += 1000;
            node.untranslated_flows[0].seconds_left -= u32::from(!is_sent_on);
            node.look();
        }
        assert_eq!(node.broken(), expected);
        assert_eq!(node.plan("514/udp").steps.len(), expected.len());
    }
}

#[test]
fn a_flow_that_the_proxy_takes_loses_its_sender_if_the_rule_would_take_it() {
    for (reach, is_broken) in [(Reach::Everyone, true), (Reach::Outsiders, true), (Reach::SomeSenders, false)]
    {
        let mut node = Node::new();
        node.publish("statsd", 2, udp(514));
        node.forwards[0].reach = reach;
        node.leave_untranslated(udp(514));
        node.pass(2 * FORWARD_GRACE);
        let said =
            Vec::from_iter(node.scan().broken.into_iter().map(|it| it.evidence.contains("address is lost")));
        assert_eq!(said, Vec::from_iter(is_broken.then_some(true)));
    }
}

#[test]
fn a_port_that_only_a_forwarder_served_is_lost_with_it() {
    let mut node = Node::new();
    node.publish("feed", 2, tcp(80));
    node.forwards.clear();
    node.pass(2 * FORWARD_GRACE);
    assert_eq!(node.broken(), NONE);
    node.close(tcp(80));
    node.restart_agent();
    node.pass(FORWARD_GRACE + 2);
    assert_eq!(node.broken(), ["80 lost_forward feed"]);
    assert!(node.scan().broken[0].remedy.commands[0].starts_with("docker restart "));
}

#[test]
fn an_obstacle_that_can_no_longer_be_seen_breaks_no_port() {
    let (mut node, _) = served(tcp(80));
    let follow = |node: &mut Node, outcome: &str, cause: Option<&str>| {
        let path = serde_json::json!({"protocol": "tcp", "port": 80, "from": "outside", "to": "192.0.2.1",
            "outcome": outcome, "cause": cause, "steps": [], "notes": [], "behind": [], "backends": []});
        let paths = vec![serde_json::from_value(path).unwrap()];
        let own = PortPaths { owner: node.owner_of(tcp(80)).cloned(), paths, is_paused: false };
        let followed = Followed { started: node.now, ports: [(tcp(80), own)].into(), ..Followed::default() };
        node.tell(Observation::Followed(Box::new(followed)));
    };
    for _ in 0..=FORWARD_GRACE + 1 {
        follow(&mut node, "dropped", Some("no_route"));
        let lost = TurnedAway { protocol: Protocol::Tcp, port: 80, reason: "neigh_failed".into(), count: 1 };
        node.tell(Observation::TurnedAway(vec![(lost, LossKind::Other)]));
        node.pass(1);
    }
    assert_eq!(node.broken(), ["80 unreachable vault"]);
    follow(&mut node, "unknown", None);
    node.pass(1);
    assert_eq!(node.broken(), NONE);
}
