//! What keeps the agent small and right over months: bounds, saving, the depth of looks, and the clock.

use super::node::*;
use crate::model::{Depth, Observation, Snapshot, State};

fn leaking_node() -> Node {
    let mut node = Node::new();
    node.publish("web", 2, tcp(80));
    node.pass(1);
    node.kill("web");
    node.pass(GRACE + 2);
    assert_eq!(node.leaks(), ["80 orphaned_proxy web"]);
    node
}

#[test]
fn claims_do_not_pile_up_while_part_of_the_rules_is_unreadable() {
    let mut node = Node::new();
    let steady = node.start("steady", 2);
    node.rule(steady.mapping(tcp(80)), mark(&steady));
    node.pass(1);
    node.forwards.clear();
    let look_in_part = |node: &mut Node| {
        let mut snapshot = node.snapshot();
        snapshot.complete.forwards = false;
        node.tell(Observation::Snapshot(Box::new(snapshot)));
        node.now.0 += 1000;
    };
    for round in 0..200 {
        let job = node.start(&format!("job-{round}"), 3);
        node.rule(job.mapping(tcp(1000 + round)), mark(&job));
        look_in_part(&mut node);
        node.kill(&job.name);
        node.forwards.clear();
        look_in_part(&mut node);
    }
    assert_eq!(
        Vec::from_iter(node.ledger.claims().map(|claim| claim.resource.ports().first_port())),
        [tcp(80)]
    );
}

#[test]
fn ages_and_ids_survive_a_step_of_the_wall_clock() {
    let mut node = leaking_node();
    let before = node.scan().leaks.remove(0);
    assert_eq!(before.since.to_string(), "2026-03-01T10:13:31Z");
    node.unix_millis += 3 * 3_600_000;
    node.pass(1);
    let after = node.scan().leaks.remove(0);
    assert_eq!((&after.id, &*after.since.to_string()), (&before.id, "2026-03-01T13:13:31Z"));

    node.free(tcp(80));
    node.look();
    node.unix_millis -= 5 * 3_600_000;
    node.pass(1);
    let past = node.ledger.past_leaks().next().unwrap();
    assert_eq!(
        (&past.id, &*past.since.to_string(), &*past.until.to_string()),
        (&before.id, "2026-03-01T08:13:31Z", "2026-03-01T08:13:34Z")
    );
}

#[test]
fn only_a_change_is_worth_saving() {
    let mut node = leaking_node();
    node.publish("shop", 3, tcp(81));
    node.pass(FORWARD_GRACE);
    let at_rest = node.ledger.digests();
    node.pass(100);
    assert_eq!(node.ledger.digests(), at_rest);

    node.start("job", 4);
    node.pass(1);
    assert_eq!(node.ledger.digests().ports, at_rest.ports);
    assert_ne!(node.ledger.digests().containers, at_rest.containers);

    node.kill("shop");
    node.look();
    assert_ne!(node.ledger.digests().ports, at_rest.ports);
}

#[test]
fn only_a_full_look_starts_a_leak_and_lost_events_ask_for_one() {
    let mut node = Node::new();
    let web = node.start("web", 2);
    node.rule(web.mapping(tcp(80)), mark(&web));
    node.pass(10);
    assert_eq!(node.ledger.extras(node.now).depth, Depth::Changes);
    node.tell(Observation::EventsLost);
    assert_eq!(node.ledger.extras(node.now).depth, Depth::Full);

    node.kill("web");
    node.pass(FORWARD_GRACE - 1);
    assert_eq!(node.ledger.extras(node.now).depth, Depth::Changes);
    node.now.0 += 5000;
    node.tell(Observation::Snapshot(Box::new(Snapshot { depth: Depth::Containers, ..node.snapshot() })));
    assert_eq!((node.states(), node.ledger.next_look()), (vec![State::Releasing], Some(node.now)));
    node.look();
    assert_eq!(node.leaks(), ["80 stale_forward web"]);
}
