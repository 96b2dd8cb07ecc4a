use std::time::Duration;

use super::node::*;
use crate::model::{
    Answer, AutoMemory, AutoPolicy, Backup, DeletedRule, Kind, Leak, Mode, PastLeak, PortFacts, Query, Stop,
    Subject,
};
use crate::reclaim::automatic::Automatic;

const DELAY: u64 = 30;
const HOUR: u64 = 3_600_000;

fn automatic(modes: &[(Kind, Mode)], breaker: usize) -> Automatic {
    let policy = AutoPolicy {
        modes: modes.iter().copied().collect(),
        delay: Duration::from_secs(DELAY),
        per_hour: 3,
        breaker,
        starts: false,
    };
    Automatic::new(policy, AutoMemory::default())
}

fn leak(node: &mut Node, ports: &[u16]) {
    let names = Vec::from_iter(ports.iter().map(|port| format!("{port}-{}", node.serial)));
    for (name, port) in names.iter().zip(ports) {
        node.publish(name, *port as u8, tcp(*port));
    }
    node.pass(2);
    names.iter().for_each(|name| node.kill(name));
    node.pass(2 * GRACE);
}

/// Frees what is due and not stopped, and returns those ports.
fn run(automatic: &mut Automatic, node: &mut Node) -> Vec<u16> {
    automatic.follow(&node.ledger, node.now);
    let mut freed = Vec::new();
    while let Some(due) = automatic.take_due(&node.ledger).filter(|_| automatic.stop(false).is_none()) {
        automatic.note_attempt(due.ports, node.now);
        node.free(due.ports.first_port());
        freed.push(due.ports.first);
    }
    node.pass(1);
    freed
}

fn refusal(node: &Node, port: u16, kinds: &[Kind]) -> Option<String> {
    let query = Query::Plan {
        subject: Subject::Port(tcp(port).into()),
        begun: Vec::new(),
        automatic: Some(kinds.to_vec()),
    };
    let Answer::Plans { mut plans, .. } = node.ask(&query) else { panic!() };
    plans.remove(0).refusal.map(|refusal| refusal.reason)
}

const PROXIES: [(Kind, Mode); 1] = [(Kind::OrphanedProxy, Mode::On)];

#[test]
fn it_waits_for_the_delay_and_keeps_to_its_kinds_and_its_budget() {
    let (mut node, mut automatic, mut off) =
        (Node::new(), automatic(&PROXIES, 10), automatic(&[(Kind::StaleForward, Mode::On)], 10));
    for port in 1..=4 {
        leak(&mut node, &[port]);
        assert!(run(&mut automatic, &mut node).is_empty());
        node.pass(DELAY);
        assert!(run(&mut off, &mut node).is_empty());
        assert_eq!(run(&mut automatic, &mut node), Vec::from_iter((port <= 3).then_some(port)));
    }
    assert_eq!((automatic.stop(false), automatic.stop(true)), (Some(Stop::Budget), Some(Stop::Paused)));
    node.now.0 += HOUR;
    node.look();
    assert_eq!(run(&mut automatic, &mut node), [4]);
}

#[test]
fn many_leaks_at_once_trip_the_breaker_for_an_hour_and_until_they_are_gone() {
    let (mut node, mut automatic) = (Node::new(), automatic(&PROXIES, 3));
    leak(&mut node, &[1, 2, 3]);
    for (freed, later, expected) in
        [(1, 0, Some(Stop::ManyLeaks)), (2, HOUR, Some(Stop::ManyLeaks)), (3, 0, None)]
    {
        node.pass(DELAY);
        assert!(run(&mut automatic, &mut node).is_empty());
        node.free(tcp(freed));
        node.now.0 += later;
        node.look();
        automatic.follow(&node.ledger, node.now);
        assert_eq!(automatic.stop(false), expected);
    }
}

#[test]
fn leaks_that_come_in_turn_trip_it_though_each_has_ended() {
    for (pause, expected) in [(0, Some(Stop::ManyLeaks)), (200, None)] {
        let (mut node, mut automatic) = (Node::new(), automatic(&PROXIES, 3));
        for port in 1..=3 {
            assert_eq!(automatic.stop(false), None);
            leak(&mut node, &[port]);
            automatic.follow(&node.ledger, node.now);
            node.free(tcp(port));
            node.pass(pause);
        }
        assert_eq!(automatic.stop(false), expected);
    }
}

#[test]
fn a_deleted_rule_is_wanted_back_only_by_a_live_container_that_goes_without_it() {
    // Seconds until the container is back, whether it has a rule then, and whether the old one is wanted.
    for (away, has_rule, is_wanted) in [(5, false, true), (5, true, false), (600, false, false)] {
        let (mut node, mut automatic) = (Node::new(), automatic(&PROXIES, 3));
        let mapping = node.publish("web", 2, tcp(80)).mapping(tcp(80));
        node.pass(2);
        node.kill("web");
        node.pass(GRACE);
        let Leak { id, kind, protocol, port, range, owner, since, .. } = node.scan().leaks.remove(0);
        let leak = PastLeak { id, kind, protocol, port, range, owner, until: since, since };
        let (at, backup) = (node.now, Backup::default());
        automatic.note_deleted(vec![DeletedRule {
            at,
            leak,
            mapping,
            mark: None,
            backup,
            needed_since: None,
        }]);
        node.free(tcp(80));
        node.publish("stranger", 2, tcp(81));
        node.pass(away);
        assert!(automatic.take_needed(&node.ledger).is_none());

        node.kill("stranger");
        node.publish("web", 2, tcp(80));
        node.forwards.retain(|_| has_rule);
        node.pass(1);
        assert!(automatic.take_needed(&node.ledger).is_none(), "its engine gets time to write one");
        node.pass(4);
        let wanted = automatic.take_needed(&node.ledger).map(|(owner, rules)| (owner.label(), rules.len()));
        assert_eq!(wanted, is_wanted.then(|| ("web".to_owned(), 1)));
    }
}

#[test]
fn a_port_that_keeps_coming_back_trips_it_too() {
    let (mut node, mut automatic) = (Node::new(), automatic(&PROXIES, 10));
    for expected in [&[80][..], &[80], &[]] {
        leak(&mut node, &[80]);
        node.pass(DELAY);
        assert_eq!(run(&mut automatic, &mut node), expected);
    }
    assert_eq!(automatic.stop(false), Some(Stop::PortComesBack));
}

#[test]
fn it_refuses_what_only_a_person_may_free() {
    let mut node = Node::new();
    node.publish("unseen", 9, tcp(90));
    node.kill("unseen");
    leak(&mut node, &[80]);
    assert!(node.plan("90").refusal.is_none());
    assert!(refusal(&node, 90, Kind::ALL).unwrap().contains("nothing witnessed"));
    assert!(
        refusal(&node, 80, &[Kind::StaleForward]).unwrap().contains("not switched on for orphaned_proxy")
    );
    assert_eq!(refusal(&node, 80, &[Kind::OrphanedProxy]), None);
}

#[test]
fn lists_and_ranges_are_planned_once_for_each_leak() {
    let mut node = Node::new();
    leak(&mut node, &[80, 82]);
    node.publish("shop", 9, tcp(81));
    node.pass(1);
    let planned = |subject| {
        Vec::from_iter(node.plans(subject).iter().map(|plan| (plan.port.number, plan.refusal.is_none())))
    };
    let list = |text: &str| Subject::Ports(text.split(',').map(|word| word.parse().unwrap()).collect());
    assert_eq!(planned(list("70-90,80")), [(80, true), (82, true)]);
    assert_eq!(planned(list("80,81")), [(80, true), (81, false)]);
    assert_eq!(planned(Subject::AllLeaks), [(80, true), (82, true)]);
}

#[test]
fn the_countdown_ends_when_the_leak_begins() {
    let mut node = Node::new();
    node.publish("web", 2, tcp(80));
    node.pass(2);
    node.kill("web");
    node.pass(GRACE - 4);
    let Answer::Why(story, _) =
        node.ask(&Query::Why { subject: Subject::Port(tcp(80).into()), facts: PortFacts::default() })
    else {
        panic!()
    };
    assert!(story.summary.ends_with("has 4 s to go."), "{}", story.summary);
    node.pass(4);
    assert_eq!(node.leaks(), ["80 orphaned_proxy web"]);
}
