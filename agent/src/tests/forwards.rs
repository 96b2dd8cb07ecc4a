use super::node::*;
use crate::model::{
    Api, EngineReport, EngineState, Flows, ListedContainer, Mapping, Observation, Owner, Port, Problem,
    Protocol, RuleOwner, Runtime, State,
};

#[test]
fn a_rule_that_comes_back_gets_its_owners_name_and_the_longer_grace() {
    let mut node = Node::new();
    let api = node.publish("api", 2, tcp(80));
    node.pass(5);
    node.kill("api");
    node.free(tcp(80));
    node.pass(300);
    node.rule(api.mapping(tcp(80)), None);
    node.pass(FORWARD_GRACE - 1);
    assert_eq!(node.leaks(), NONE);
    node.pass(1);
    assert_eq!(node.leaks(), ["80 stale_forward api"]);
}

#[test]
fn without_history_the_container_at_the_address_owns_it_until_its_engine_denies_that() {
    let mut node = Node::new();
    node.publish("blog", 2, tcp(80));
    node.kill("blog");
    node.start("payroll", 2);
    node.docker_answers = false;
    node.pass(2 * FORWARD_GRACE);
    assert_eq!(node.leaks(), NONE);
    node.docker_answers = true;
    node.pass(GRACE);
    assert_eq!(node.leaks(), ["80 orphaned_proxy ? >payroll"]);
}

#[test]
fn a_successor_adopts_the_exact_mapping_and_no_other() {
    for (host, expected) in [(2, &NONE[..]), (3, &["80 stale_forward old blocking"])] {
        let mut node = Node::new();
        node.publish("old", 2, tcp(80));
        node.pass(5);
        node.kill("old");
        node.close(tcp(80));
        node.pass(1);
        node.publish("new", host, tcp(80));
        node.pass(FORWARD_GRACE);
        assert_eq!(node.leaks(), expected);
    }
}

#[test]
fn a_stale_rule_behind_the_live_one_blocks_nothing() {
    let mut node = Node::new();
    let old = node.start("old", 2);
    node.publish("new", 3, tcp(80));
    node.rule(old.mapping(tcp(80)), mark(&old));
    node.pass(1);
    node.kill("old");
    node.pass(FORWARD_GRACE);
    assert_eq!(node.leaks(), ["80 stale_forward old"]);
}

#[test]
fn a_rule_that_may_be_a_successors_is_unknown_while_the_engine_is_silent() {
    let mut node = Node::new();
    node.publish("old", 2, tcp(80));
    node.pass(5);
    node.kill("old");
    node.close(tcp(80));
    node.start("new", 2);
    node.docker_answers = false;
    node.pass(FORWARD_GRACE + 1);
    let scan = node.scan();
    assert_eq!((scan.leaks.len(), scan.unknown.len(), scan.blind), (0, 1, true));
    node.docker_answers = true;
    node.pass(0);
    assert_eq!(node.leaks(), ["80 stale_forward old >new"]);
}

#[test]
fn a_rules_own_mark_names_an_owner_that_was_never_seen() {
    let mut node = Node::new();
    let gone = node.start("gone", 2);
    node.kill("gone");
    node.rule(gone.mapping(tcp(80)), mark(&gone));
    node.start("tenant", 2);
    node.pass(GRACE);
    assert_eq!(node.leaks(), [format!("80 stale_forward {} >tenant", &gone.id()[..12])]);
}

#[test]
fn a_rule_may_come_before_its_sandbox() {
    let mut node = Node::new();
    let pod = node.start("pod", 2);
    node.kill("pod");
    node.rule(pod.mapping(tcp(80)), mark(&pod));
    node.pass(FORWARD_GRACE / 2);
    node.start("pod", 2);
    node.pass(2 * FORWARD_GRACE);
    assert_eq!(node.announced(), (0, 0));
}

#[test]
fn a_crio_sandbox_without_a_process_lives_by_its_engines_word() {
    let mut node = Node::new();
    let sandbox = node.start("pod", 2);
    node.kill("pod");
    node.rule(
        sandbox.mapping(tcp(8501)),
        Some(RuleOwner::Crio { hash: "ZC4Y5OQAFNCY55P3".into(), pod: None }),
    );
    node.docker_answers = false;
    node.tell_health(Api::Cri, Err(Problem::without_fix("no answer")));
    node.pass(FORWARD_GRACE);
    assert_eq!((node.leaks().len(), node.scan().unknown.len()), (0, 1));

    node.tell_health(Api::Cri, Ok(""));
    for (state, expected) in
        [(EngineState::Running, &NONE[..]), (EngineState::Exited, &["8501 stale_forward web"])]
    {
        for _ in 0..FORWARD_GRACE + 5 {
            let owner =
                Owner { name: Some("web".into()), ..Owner::new("c".repeat(64).into(), Some(Runtime::CriO)) };
            let containers = vec![ListedContainer {
                owner,
                state,
                lives_without_process: true,
                ..ListedContainer::default()
            }];
            node.tell(Observation::Report(EngineReport {
                engine: "cri".into(),
                containers,
                ..node.report()
            }));
            node.pass(1);
        }
        assert_eq!(node.leaks(), expected);
    }
}

#[test]
fn a_flow_is_a_leak_only_if_it_is_the_dead_containers_and_still_in_use() {
    let udp = Port { number: 53, protocol: Protocol::Udp };
    for (target_host, is_refreshed, expected) in
        [(2, true, &["53 stale_conntrack dns"][..]), (2, false, &NONE), (9, true, &NONE)]
    {
        let mut node = Node::new();
        let dns = node.publish("dns", 2, udp);
        node.pass(5);
        node.kill("dns");
        node.free(udp);
        let mapping = Mapping {
            host: "10.0.0.1:53".parse().unwrap(),
            target: ([172, 17, 0, target_host], 80).into(),
            ..dns.mapping(udp)
        };
        for second in 0..FORWARD_GRACE as u32 + 10 {
            node.flows = vec![Flows {
                mapping,
                entries: 1,
                seconds_left: if is_refreshed { 120 } else { 120 - second },
            }];
            node.now.0 += 1000;
            node.look();
        }
        assert_eq!(node.leaks(), expected);
        node.flows.clear();
        node.pass(2);
        assert!(node.leaks().is_empty() && node.ledger.flow_ports().is_empty());
    }
}

#[test]
fn a_hash_that_no_engine_can_explain_leaves_the_address_to_decide() {
    let mut node = Node::new();
    let pod = node.start("pod", 2);
    node.rule(pod.mapping(tcp(80)), Some(RuleOwner::Crio { hash: "A".repeat(16), pod: None }));
    node.pass(2 * FORWARD_GRACE);
    assert_eq!(node.leaks(), NONE);
    node.kill("pod");
    node.pass(FORWARD_GRACE);
    assert_eq!(node.leaks(), ["80 stale_forward pod"]);
}

#[test]
fn a_successor_that_dies_before_its_engine_has_spoken_gets_a_grace_of_its_own() {
    let mut node = Node::new();
    node.publish("old", 2, tcp(80));
    node.pass(5);
    node.kill("old");
    node.close(tcp(80));
    node.docker_answers = false;
    node.start("new", 2);
    node.pass(2 * FORWARD_GRACE);
    node.kill("new");
    node.pass(FORWARD_GRACE - 1);
    assert_eq!(node.leaks(), NONE);
    node.pass(1);
    assert_eq!(node.leaks().len(), 1);
}

#[test]
fn a_rule_that_misroutes_does_not_wait_for_the_forward_grace() {
    let mut node = Node::new();
    let old = node.publish("old", 2, tcp(80));
    node.pass(5);
    node.kill("old");
    node.free(tcp(80));
    node.start("new", 2);
    node.pass(5);
    node.docker_load_percent = 100;
    node.rule(old.mapping(tcp(80)), None);
    node.pass(GRACE - 1);
    assert_eq!(node.leaks(), NONE);
    node.pass(1);
    assert_eq!(node.leaks(), ["80 stale_forward old >new"]);
    assert!(node.plan("80").refusal.is_none());
}

#[test]
fn a_rule_for_loopback_is_part_of_a_port_that_is_published_on_every_address() {
    let mut node = Node::new();
    let vault = node.publish("vault", 2, tcp(80));
    node.rule(Mapping { host: ([127, 0, 0, 1], 80).into(), ..vault.mapping(tcp(80)) }, None);
    node.pass(2 * FORWARD_GRACE);
    assert_eq!(node.states(), [State::Healthy]);
}
