//! What the ledger does with more than it has room for.

use super::node::*;
use crate::ledger::bounds::{MAX_FORWARDS, MAX_LEAKED_CLAIMS};
use crate::model::{Depth, Observation, Origin, Port, Process, Snapshot};

/// Looks once, and in full.
fn look_after(node: &mut Node, seconds: u64) {
    node.now.0 += 1000 * seconds;
    node.tell(Observation::Snapshot(Box::new(Snapshot { depth: Depth::Full, ..node.snapshot() })));
}

fn leak_a_socket(node: &mut Node, port: Port) {
    let web = node.start("web", 2);
    let survivor = node.escapee(&web);
    node.socket(port, made_in(&web), vec![survivor]);
    look_after(node, 0);
    node.kill("web");
    look_after(node, 1);
    look_after(node, GRACE);
}

#[test]
fn too_many_rules_are_a_blind_spot_and_sockets_are_still_judged() {
    let mut node = Node::new();
    node.stale_rules(MAX_FORWARDS + 1);
    leak_a_socket(&mut node, tcp(80));
    let scan = node.scan();
    assert_eq!((node.ledger.count_claims(), scan.leaks[0].port, scan.blind), (1, 80, true));
    assert!(scan.blind_spots[0].reason.starts_with("there are 21001 forwards, and the limit is 21000"));
}

#[test]
fn beside_many_rules_one_users_sockets_crowd_out_nobody_elses() {
    let mut node = Node::new();
    node.stale_rules(MAX_FORWARDS);
    node.many_sockets(30_000, Origin::Host, Process::default());
    node.sockets.iter_mut().for_each(|socket| socket.uid = Some(1000));
    leak_a_socket(&mut node, tcp(65_000));
    let scan = node.scan();
    assert_eq!((scan.leaks[0].port, scan.blind), (65_000, true));
    assert_eq!(scan.blind_spots[0].reason, "there is no room to judge 21003 sockets, mostly of user 1000");
    assert!(node.ledger.unlisted_ports().covers(udp(30_000)));
}

#[test]
fn a_leak_past_the_bound_is_unknown_until_there_is_room() {
    let mut node = Node::new();
    let media = node.start("media", 2);
    let survivor = node.escapee(&media);
    node.many_sockets(MAX_LEAKED_CLAIMS + 1, made_in(&media), survivor);
    look_after(&mut node, 0);
    node.kill("media");
    look_after(&mut node, 1);
    look_after(&mut node, GRACE);
    node.tell(Observation::Snapshot(Box::new(Snapshot { depth: Depth::Changes, ..node.snapshot() })));
    let scan = node.scan();
    assert_eq!((scan.leaks.len(), scan.unknown.len(), scan.blind), (MAX_LEAKED_CLAIMS, 1, true));
    assert!(scan.unknown[0].reason.as_ref().unwrap().contains("free some of those first"));
    assert!(node.ledger.extras(node.now).depth < Depth::Full);

    node.sockets.remove(0);
    look_after(&mut node, 1);
    assert_eq!(node.announced(), (MAX_LEAKED_CLAIMS + 1, 1));
}
