//! A range of ports is one leak, and a leak for each port in the JSON.

use serde_json::{Value, json, to_value};

use super::node::*;
use crate::daemon::answers::reporter;
use crate::model::{
    About, Announcement, Answer, ClaimReport, Flows, Forward, Leak, Mapping, Operation, Port, PortFacts,
    PortRange, Protocol, Query, RuleOwner, State, Subject,
};
use crate::notify::alerts::announcer::Announcer;
use crate::store::state;

/// Host ports 1000 to 1099 go to ports 80 to 179.
fn range(container: &Container, protocol: Protocol) -> Mapping {
    Mapping { more_ports: 99, ..container.mapping(Port { number: 1000, protocol }) }
}

fn node_with_a_range(protocol: Protocol) -> (Node, Container) {
    let mut node = Node::new();
    let media = node.start("media", 2);
    node.rule(range(&media, protocol), Some(RuleOwner::ContainerId(media.id.to_string())));
    node.pass(0);
    (node, media)
}

fn leaked_range(protocol: Protocol) -> (Node, Container) {
    let (mut node, media) = node_with_a_range(protocol);
    node.kill("media");
    node.pass(FORWARD_GRACE);
    (node, media)
}

fn why(node: &Node, port: u16) -> Value {
    let subject = Subject::Port(tcp(port).into());
    let Answer::Why(mut why, _) = node.ask(&Query::Why { subject, facts: PortFacts::default() }) else {
        panic!()
    };
    why.narrow_to(port);
    to_value(why).unwrap()
}

fn leak_in<'a>(call: &'a Announcement) -> &'a Leak {
    let About::Leak(leak) = &call.about else { panic!() };
    leak
}

#[test]
fn a_range_is_one_leak_and_the_json_has_each_port() {
    let (node, media) = leaked_range(Protocol::Tcp);
    assert_eq!((node.leaks(), node.ledger.claims().count()), (vec!["1000 stale_forward media".into()], 1));
    assert_eq!((node.states(), node.scan().ports_checked), (vec![State::Leaked; 100], 100));

    let scan = to_value(node.scan()).unwrap();
    let leaks = scan["leaks"].as_array().unwrap();
    assert!(leaks.iter().map(|leak| leak["port"].as_u64().unwrap()).eq(1000..1100));
    assert_eq!(leaks[50]["range"], json!({"first": 1000, "last": 1099}));
    assert!(leaks[50]["id"].as_str().unwrap().starts_with("tcp-1050-"));
    let [claim] = &leaks[50]["claims"].as_array().unwrap()[..] else { panic!() };
    assert_eq!((&claim["port"], &claim["target"]), (&json!(1050), &json!(format!("{}:130", media.address))));
    assert_eq!(why(&node, 1050)["leaks"], json!([leaks[50]]));
    assert_eq!(why(&node, 1050)["claims"], json!([claim]));
    assert_eq!((&why(&node, 999)["verdict"], &why(&node, 1100)["verdict"]), (&json!("free"), &json!("free")));
}

#[test]
fn a_range_is_announced_once_each_way() {
    let (mut node, _) = leaked_range(Protocol::Tcp);
    node.restart_agent();
    node.pass(5);
    node.forwards.clear();
    node.pass(60);
    let calls = Announcer::default().announce("worker-3", &node.changes, node.now);
    assert_eq!(Vec::from_iter(calls.iter().map(|call| (leak_in(call).port, call.others))), [(1000, 99); 2]);
    assert!(calls.iter().all(|call| call.text.starts_with("Ports 1000-1099/tcp on worker-3 are")));
    assert_eq!(why(&node, 1099)["recent_leaks"][0]["port"], 1099);
}

#[test]
fn the_owners_sockets_stay_in_its_leak_when_the_rule_goes() {
    let (mut node, media) = node_with_a_range(Protocol::Tcp);
    let survivor = node.escapee(&media);
    (1010..1020).for_each(|port| node.socket(tcp(port), made_in(&media), vec![survivor.clone()]));
    node.pass(1);
    node.kill("media");
    node.pass(GRACE + 2);
    assert_eq!((node.announced(), node.plan("1099").steps.len()), ((1, 0), 2));
    assert_eq!(node.plans(Subject::Container("media".into())).len(), 1);

    node.forwards.clear();
    node.pass(60);
    assert_eq!((node.announced(), Leak::count_ports(&node.scan().leaks)), ((1, 0), 10));
    assert_eq!(node.scan().leaks[0].remedy.commands, ["portleak reclaim 1010/tcp --yes"]);
    assert!(!node.plan("1099").leaked);
}

/// As Docker and netavark's nftables driver publish the ports from 1000 on.
fn node_with_a_rule_per_port(ports: u16) -> (Node, Container) {
    let mut node = Node::new();
    let media = node.start("media", 2);
    for mapping in (Mapping { more_ports: ports - 1, ..range(&media, Protocol::Tcp) }).each() {
        node.rule(mapping, Some(RuleOwner::ContainerId(media.id.to_string())));
    }
    (node, media)
}

#[test]
fn a_rule_for_each_port_of_a_range_is_one_leak_with_the_sockets_beside_them() {
    let (mut node, media) = node_with_a_rule_per_port(200);
    let survivor = node.escapee(&media);
    (1000..1200).for_each(|port| node.socket(tcp(port), made_in(&media), vec![survivor.clone()]));
    node.pass(1);
    node.kill("media");
    node.pass(GRACE + 2);
    node.restart_agent();
    node.pass(5);
    assert_eq!((node.announced(), node.plan("1100").steps.len()), ((1, 0), 201));
    let scan = to_value(node.scan()).unwrap();
    let leaks = scan["leaks"].as_array().unwrap();
    assert!(leaks.iter().map(|leak| leak["port"].as_u64().unwrap()).eq(1000..1200));
    assert_eq!(leaks[50]["range"], json!({"first": 1000, "last": 1199}));
    assert_eq!(
        (leaks[50]["claims"].as_array().unwrap().len(), &leaks[50]["remedy"]["by_hand"]),
        (2, &json!([]))
    );

    node.forwards.drain(..100);
    node.pass(60);
    assert_eq!(node.announced(), (1, 0));
    node.sockets.clear();
    node.pass(60);
    let steps = |begun: &[PortRange]| {
        let query = Query::Plan {
            subject: Subject::Port("1000".parse().unwrap()),
            begun: begun.to_vec(),
            automatic: None,
        };
        let Answer::Plans { plans, .. } = node.ask(&query) else { panic!() };
        plans[0].steps.len()
    };
    assert_eq!((steps(&[]), steps(&[PortRange::new(Protocol::Tcp, 1000, 1199)])), (0, 100));
    node.forwards.clear();
    node.pass(60);
    let calls = Announcer::default().announce("worker-3", &node.changes, node.now);
    assert_eq!(Vec::from_iter(calls.iter().map(|call| (leak_in(call).port, call.others))), [(1000, 199); 2]);
    assert_eq!(leak_in(&calls[0]).id, leak_in(&calls[1]).id);
}

#[test]
fn a_few_neighbours_and_another_owners_ports_are_leaks_of_their_own() {
    for (ports, leaks) in [(9, 10), (10, 2)] {
        let (mut node, _) = node_with_a_rule_per_port(ports);
        let web = node.start("web", 3);
        node.rule(web.mapping(tcp(1000 + ports)), Some(RuleOwner::ContainerId(web.id.to_string())));
        node.pass(1);
        node.kill("media");
        node.kill("web");
        node.pass(FORWARD_GRACE * 2);
        assert_eq!(node.announced(), (leaks, 0), "{ports}");
    }
}

#[test]
fn another_owners_leak_inside_a_range_is_its_own() {
    let (mut node, _) = leaked_range(Protocol::Tcp);
    let web = node.start("web", 3);
    node.rule(web.mapping(tcp(1000)), Some(RuleOwner::ContainerId(web.id.to_string())));
    node.pass(60);
    assert_eq!(node.leaks(), ["1000 stale_forward media blocking"]);
    node.kill("web");
    node.pass(FORWARD_GRACE);
    assert_eq!(node.leaks(), ["1000 stale_forward web", "1000 stale_forward media"]);
    assert_eq!(Leak::count_ports(&node.scan().leaks), 100);
    assert_eq!((node.plan("1000").steps.len(), node.plan("1001").steps.len()), (2, 1));
}

#[test]
fn an_ignored_port_cuts_a_range_and_keeps_its_rule_from_being_deleted() {
    let (mut node, _) = node_with_a_range(Protocol::Tcp);
    node.ignore(1050);
    node.pass(0);
    node.kill("media");
    node.pass(FORWARD_GRACE);
    let scan = node.scan();
    assert_eq!(
        Vec::from_iter(scan.leaks.iter().map(|leak| leak.ports().to_string())),
        ["1000-1049/tcp", "1051-1099/tcp"]
    );
    assert_eq!(Vec::from_iter(scan.ignored.iter().map(ClaimReport::ports)), [tcp(1050).into()]);
    assert!(node.refusal("1000").contains("also serves 1050/tcp"));
}

#[test]
fn a_udp_range_and_its_flows_go_in_two_steps() {
    let (mut node, media) = leaked_range(Protocol::Udp);
    let mapping = range(&media, Protocol::Udp);
    node.flows = mapping.each().map(|mapping| Flows { mapping, entries: 1, seconds_left: 30 }).collect();
    node.pass(FORWARD_GRACE * 2);
    assert_eq!(
        (node.ledger.claims().filter(|claim| claim.is_leaked()).count(), node.announced()),
        (101, (1, 0))
    );
    let operations = Vec::from_iter(node.plan("1050/udp").steps.into_iter().map(|step| step.operation));
    assert_eq!(
        operations,
        [Operation::DeleteRule(node.forwards[0].clone()), Operation::DeleteFlows(mapping)]
    );
}

#[test]
fn an_upgrade_joins_the_leaks_that_an_older_agent_kept_for_each_port() {
    let (mut node, _) = node_with_a_range(Protocol::Tcp);
    let whole = node.forwards.remove(0);
    node.forwards = whole.mapping.each().map(|mapping| Forward { mapping, ..whole.clone() }).collect();
    node.pass(60);
    node.kill("media");
    node.pass(FORWARD_GRACE);
    let ids = |node: &Node| {
        let scan = to_value(node.scan()).unwrap();
        Vec::from_iter(scan["leaks"].as_array().unwrap().iter().map(|leak| leak["id"].clone()))
    };
    let mut saved = reporter(&node.ledger).saved();
    saved.claims.iter_mut().for_each(|claim| claim.leak = None);
    let (ports, leak) = saved.leaks.remove(0);
    saved.leaks = ports.each().map(|port| (port.into(), leak)).collect();

    let mut upgraded = Node { forwards: vec![whole], now: node.now, ..Node::new() };
    let mut file = Vec::new();
    state::State { ledger: saved, ..Default::default() }.write("boot", &mut file).unwrap();
    upgraded.ledger.restore(state::State::parse(&file, "boot", upgraded.now).unwrap().ledger);
    upgraded.pass(FORWARD_GRACE * 2);
    assert_eq!((upgraded.leaks(), upgraded.announced()), (vec!["1000 stale_forward media".into()], (0, 0)));
    assert_eq!(ids(&upgraded), ids(&node));
}
