use serde_json::Value;

use super::events::Events;
use super::notices::{self, Notice, standing};
use crate::daemon::answers::reporter;
use crate::model::{Event, Moment, Observation, Owner, Time};
use crate::tests::node::*;
use crate::tests::nodes::troubled_node;

fn at(minutes: u64) -> Moment {
    Moment { time: Time(minutes * 60_000), unix_millis: 1_772_359_000_000 + minutes * 60_000 }
}

fn notice(topic: usize) -> Notice {
    Notice { topic: topic.to_string(), ..notices::trial("worker-3") }
}

/// Each write as its verb and its count. The API server gives these answers, and then accepts everything.
fn send_all(events: &mut Events, answers: &[u16]) -> Vec<String> {
    let mut answers = answers.iter().copied();
    let sent = std::iter::from_fn(|| {
        let (write, receipt) = events.next_write()?;
        events.note_result(receipt, answers.next());
        let count = &serde_json::from_str::<Value>(&write.body).unwrap()["count"];
        Some(format!("{} {count}", if write.is_patch { "patch" } else { "create" }))
    });
    sent.collect()
}

#[test]
fn an_object_gets_a_burst_of_25_and_then_one_in_five_minutes() {
    let mut events = Events::new("worker-3".into());
    (0..30).for_each(|topic| events.record(notice(topic), at(0)));
    assert_eq!((send_all(&mut events, &[]).len(), events.dropped), (25, 5));
    for (minutes, expected) in [(4, 0), (5, 1), (9, 0), (10, 1)] {
        (30..40).for_each(|topic| events.keep_up(notice(topic), at(minutes)));
        assert_eq!(send_all(&mut events, &[]).len(), expected, "after {minutes} minutes");
    }
}

#[test]
fn what_lasts_is_counted_again_before_it_expires() {
    let mut events = Events::new("worker-3".into());
    let mut keep_up = |minutes, answers: &[u16]| {
        events.keep_up(notice(0), at(minutes));
        send_all(&mut events, answers)
    };
    assert_eq!(keep_up(0, &[0, 503]), ["create 1"; 3]);
    assert_eq!(keep_up(29, &[]), NONE);
    assert_eq!(keep_up(30, &[]), ["patch 2"]);
    assert_eq!(keep_up(60, &[404]), ["patch 3", "create 3"]);
}

#[test]
fn an_event_from_before_a_restart_is_patched_and_a_refused_one_is_given_up() {
    let mut events = Events::new("worker-3".into());
    events.record(notice(0), at(0));
    assert_eq!(send_all(&mut events, &[409]), ["create 1", "patch 1"]);
    events.record(notice(1), at(0));
    assert_eq!((send_all(&mut events, &[403; 9]).len(), events.dropped), (5, 1));
}

#[test]
fn the_pod_that_wants_a_leaked_port_is_told_whose_it_is_and_the_fix() {
    let mut node = troubled_node();
    let pods = [node.want_port("web-1", tcp(80))];
    let leaks = Vec::from_iter(reporter(&node.ledger).open_leaks());
    let notices = standing("worker-3", &leaks, &[], &pods);
    let [told] = Vec::from_iter(notices.iter().filter(|it| it.object.namespace.is_some()))[..] else {
        panic!("{notices:?}")
    };
    assert_eq!((&*told.object.uid, told.reason, notices.len()), ("1234", "HostPortBlocked", 4));
    assert!(
        told.message.contains("container web, which is dead")
            && told.message.ends_with("reclaim 80/tcp --node worker-3 --yes")
    );

    // shop has port 81, and a leak elsewhere is nothing to a pod that wants that.
    node.want_port("web-1", tcp(81));
    assert!(node.scan().leaks.iter().all(|leak| leak.blocked.is_empty()));
}

#[test]
fn a_refused_pod_is_blocked_until_a_later_list_lacks_it() {
    let mut node = troubled_node();
    let refuse = |node: &mut Node, name: &str, namespace: Option<&str>| {
        let (pod, namespace) = (Some(name.into()), namespace.map(Into::into));
        let container = Some(Owner { pod, namespace, ..Owner::new(id_of(name), None) });
        node.tell(Observation::Event(Event { container, ..node.refused_bind(tcp(80), None) }));
        node.pass(1);
    };
    let blocked = |node: &Node| {
        Vec::from_iter(node.scan().leaks.into_iter().flat_map(|leak| leak.blocked).filter_map(|it| it.pod))
    };
    // Podman's pods have no namespace, and no API server lists them.
    refuse(&mut node, "podman", None);
    refuse(&mut node, "deleted", Some("shop"));
    refuse(&mut node, "listed", Some("shop"));
    assert_eq!(blocked(&node), ["podman", "deleted", "listed"]);

    node.want_port("listed", tcp(9));
    refuse(&mut node, "newer", Some("shop"));
    assert_eq!(blocked(&node), ["podman", "listed", "newer"]);
}
