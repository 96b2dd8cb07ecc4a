use super::node::*;
use crate::model::{Depth, Kept, Observation};

/// Docker has forgotten the container that had port 80, and the kernel has nothing of it.
fn forgotten(kept: Kept) -> (Node, Container) {
    let mut node = Node::new();
    node.start_dockerd();
    let portal = node.publish("portal", 2, tcp(80));
    node.record(&portal, Some(Kept::Sandbox));
    node.pass(5);
    node.kill("portal");
    node.free(tcp(80));
    node.record(&portal, Some(kept));
    (node, portal)
}

#[test]
fn each_state_of_the_store_has_its_own_fix() {
    let (restart, removal) =
        ("systemctl restart docker", format!("docker network rm {}", &id_of("net")[..12]));
    for (kept, fix) in
        [(Kept::Binding, vec![&*removal]), (Kept::Endpoint, vec![restart; 2]), (Kept::Sandbox, vec![restart])]
    {
        let (mut node, portal) = forgotten(kept);
        node.pass(FORWARD_GRACE + 1);
        assert_eq!(node.leaks(), ["80 engine_reservation portal"]);
        let plan = node.plan("80");
        assert!(plan.steps.is_empty());
        assert_eq!(plan.refusal.unwrap().commands, fix);
        node.record(&portal, None);
        node.pass(1);
        assert_eq!((node.leaks().len(), node.announced()), (0, (1, 1)));
    }
}

#[test]
fn a_record_that_docker_drops_within_the_grace_is_no_leak() {
    let (mut node, portal) = forgotten(Kept::Sandbox);
    node.pass(GRACE - 1);
    node.record(&portal, None);
    node.pass(2 * FORWARD_GRACE);
    assert_eq!(node.announced(), (0, 0));
}

#[test]
fn a_record_starts_no_leak_once_docker_has_fallen_silent() {
    let (mut node, _) = forgotten(Kept::Binding);
    node.pass(1);
    node.docker_answers = false;
    node.pass(2 * FORWARD_GRACE);
    assert_eq!(node.leaks(), NONE);
}

#[test]
fn a_live_containers_record_is_no_claim_even_before_docker_lists_it() {
    let mut node = Node::new();
    node.start_dockerd();
    for (name, host, is_listed) in [("shop", 2, true), ("starting", 3, false)] {
        let container = Container { is_listed, ..node.publish(name, host, tcp(host.into())) };
        node.record(&container, Some(Kept::Sandbox));
        node.containers.insert(name.into(), container);
    }
    node.pass(2 * GRACE);
    assert!(node.ledger.claims().all(|claim| claim.reservation().is_none()));
}

#[test]
fn proxies_are_not_reclaimed_while_a_record_would_bring_them_back() {
    let (mut node, portal) = forgotten(Kept::Binding);
    node.proxy(portal.mapping(tcp(80)), true);
    node.pass(FORWARD_GRACE + 1);
    assert_eq!(node.leaks(), ["80 orphaned_proxy portal"]);
    assert!(node.refusal("80").contains("never edits"));
}

#[test]
fn a_port_in_memory_outlasts_its_proxy_and_the_agent_but_not_the_daemon() {
    let (mut node, portal) = forgotten(Kept::Binding);
    node.record(&portal, None);
    node.proxy(portal.mapping(tcp(80)), true);
    node.pass(FORWARD_GRACE + 1);
    node.close(tcp(80));
    node.pass(1);
    node.restart_agent();
    node.pass(1);
    assert_eq!(node.leaks(), ["80 engine_reservation portal"]);
    node.start_dockerd();
    node.pass(1);
    assert_eq!((node.leaks().len(), node.announced()), (0, (1, 1)));
}

/// Docker without its proxy has published port 80, and its socket has just closed.
fn with_only_its_rule() -> (Node, Container) {
    let mut node = Node::new();
    let dockerd = node.start_dockerd();
    let portal = node.publish_through(&dockerd, "portal", 2, tcp(80));
    node.record(&portal, Some(Kept::Sandbox));
    node.pass(5);
    node.close(tcp(80));
    (node, portal)
}

#[test]
fn a_rule_that_outlasts_a_crash_and_its_record_shows_a_port_in_memory() {
    for (dies_with_the_daemon, is_refused) in [(true, true), (false, false)] {
        let (mut node, portal) = with_only_its_rule();
        node.start_dockerd();
        if !dies_with_the_daemon {
            node.pass(5);
        }
        node.kill("portal");
        node.record(&portal, None);
        node.pass(FORWARD_GRACE + 5);
        assert_eq!(node.leaks(), ["80 stale_forward portal"]);
        assert_eq!(node.plan("80").refusal.is_some(), is_refused);
    }
}

#[test]
fn a_port_in_memory_joins_the_leak_of_its_rule_at_once() {
    let (mut node, _) = with_only_its_rule();
    node.kill("portal");
    node.store = None;
    node.pass(FORWARD_GRACE + 5);
    node.start_dockerd();
    node.pass(2);
    assert_eq!(node.plan("80").refusal.unwrap().commands, ["systemctl restart docker"]);
}

#[test]
fn a_port_in_memory_is_seen_whatever_a_look_shows_while_docker_starts() {
    for is_read_incomplete in [false, true] {
        let (mut node, portal) = with_only_its_rule();
        node.kill("portal");
        node.start_dockerd();
        node.docker_answers = false;
        node.pass(1);
        // It has emptied its chain.
        let rules = std::mem::take(&mut node.forwards);
        node.pass(1);
        node.forwards = rules;
        node.record(&portal, None);
        node.docker_answers = true;
        node.tell(Observation::Report(node.report()));
        node.complete.forwards = !is_read_incomplete;
        node.pass(1);
        node.complete.forwards = true;
        node.pass(FORWARD_GRACE + 5);
        assert_eq!(node.leaks(), ["80 stale_forward portal"]);
        assert_eq!(node.plan("80").refusal.unwrap().commands, ["systemctl restart docker"]);
    }
}

#[test]
fn a_rule_stays_until_a_look_has_followed_the_first_answer_of_a_new_daemon() {
    let (mut node, portal) = with_only_its_rule();
    node.kill("portal");
    node.record(&portal, None);
    node.store = None;
    node.docker_answers = false;
    node.pass(FORWARD_GRACE + 5);
    assert_eq!(node.plan("80").steps.len(), 1, "with no daemon there is nobody to wait for");

    node.start_dockerd();
    node.pass(10);
    assert!(node.refusal("80").starts_with("Docker has restarted"));
    node.tell(Observation::Report(node.report()));
    assert!(node.refusal("80").starts_with("Docker has restarted"));
    assert_eq!(node.ledger.extras(node.now).depth, Depth::Full);

    node.now.0 += 1;
    node.look();
    assert_eq!(node.plan("80").refusal.unwrap().commands, ["systemctl restart docker"]);
}

#[test]
fn a_rule_that_misroutes_does_not_wait_for_a_new_daemon() {
    let (mut node, _) = with_only_its_rule();
    node.kill("portal");
    node.pass(1);
    node.start("heir", 2);
    node.pass(FORWARD_GRACE + 5);
    node.start_dockerd();
    node.docker_answers = false;
    node.pass(1);
    assert_eq!(node.leaks(), ["80 stale_forward portal >heir"]);
    assert_eq!(node.plan("80").steps.len(), 1);
}
