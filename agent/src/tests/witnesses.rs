//! What is no witness of a death, and what is too little to act on.

use std::sync::Arc;

use super::node::*;
use crate::model::{Depth, EngineReport, EngineState, Observation, Snapshot, State, Target};

/// Looks for a while, and after each look `engine` answers in place of Docker.
fn pass_with(node: &mut Node, engine: impl Fn(EngineReport) -> Vec<EngineReport>) {
    node.docker_answers = false;
    for _ in 0..3 * FORWARD_GRACE {
        node.pass(1);
        engine(node.report()).into_iter().for_each(|report| node.tell(Observation::Report(report)));
    }
}

fn saying(state: EngineState, mut report: EngineReport) -> EngineReport {
    report.containers.iter_mut().for_each(|listed| listed.state = state);
    report
}

#[test]
fn only_a_containers_own_engine_can_call_it_exited() {
    for (engine, home, expected) in
        [("docker", DOCKER_HOME, State::Leaked), ("other", "/srv/other", State::Healthy)]
    {
        let mut node = Node::new();
        node.publish("web", 2, tcp(80));
        node.pass(2);
        pass_with(&mut node, |report| {
            vec![EngineReport {
                engine: engine.into(),
                home: Some(home.into()),
                ..saying(EngineState::Exited, report)
            }]
        });
        assert_eq!(node.states(), [expected], "{engine}");
    }
}

#[test]
fn an_engine_that_only_gives_names_does_not_undo_what_the_containers_own_has_said() {
    let mut node = Node::new();
    node.publish("web", 2, tcp(80));
    node.pass(2);
    pass_with(&mut node, |report| {
        let adapter =
            EngineReport { engine: "cri".into(), lists_all_running: false, home: None, ..report.clone() };
        vec![saying(EngineState::Exited, report), saying(EngineState::Unclear, adapter)]
    });
    assert_eq!(node.states(), [State::Leaked]);
}

#[test]
fn a_look_that_is_not_a_full_one_gives_no_plan() {
    let mut node = Node::new();
    node.publish("web", 2, tcp(80));
    node.pass(2);
    node.kill("web");
    node.pass(GRACE);
    node.now.0 += 1000;
    for (depth, steps) in [(Depth::Containers, 0), (Depth::Full, 2)] {
        node.tell(Observation::Snapshot(Box::new(Snapshot { depth, ..node.snapshot() })));
        assert_eq!(node.plan("80").steps.len(), steps);
    }
}

#[test]
fn a_rule_that_a_person_has_added_outlives_the_container_that_it_leads_to() {
    let mut node = Node::new();
    let web = node.start("web", 2);
    node.pass(2);
    node.rule(web.mapping(tcp(80)), None);
    node.pass(2);
    node.kill("web");
    node.targets.insert(web.address, Target::Nothing);
    node.restart_agent();
    node.pass(2 * FORWARD_GRACE);
    node.start("web", 2);
    node.pass(2 * FORWARD_GRACE);
    assert_eq!((node.announced(), node.states()), ((0, 0), vec![State::Healthy]));
}

#[test]
fn a_container_keeps_the_address_that_it_has_given_to_its_virtual_machine() {
    let mut node = Node::new();
    let mut vm = node.publish("vm", 2, tcp(80));
    node.pass(2);
    let listed = node.report();
    vm.address = [169, 254, 75, 10].into();
    node.containers.insert("vm".into(), vm);
    pass_with(&mut node, |report| vec![EngineReport { asked: report.asked, ..listed.clone() }]);
    assert_eq!((node.announced(), node.states()), ((0, 0), vec![State::Healthy]));
}

#[test]
fn a_sidecar_in_the_old_network_does_not_make_a_restart_a_misrouting() {
    let mut node = Node::new();
    let web = node.publish("web", 2, tcp(80));
    let sidecar = Container { netns: web.netns, ..node.start("sidecar", 2) };
    node.containers.insert("sidecar".into(), sidecar.clone());
    node.pass(2);
    node.kill("web");
    node.pass(2 * GRACE);
    assert_eq!(node.owner_of(tcp(80)).unwrap().label(), "sidecar");
    node.containers.insert("sidecar".into(), Container { address: [0; 4].into(), ..sidecar });
    node.pass(GRACE - 2);
    node.free(tcp(80));
    node.publish("web", 2, tcp(80));
    node.pass(FORWARD_GRACE);
    assert_eq!((node.announced(), node.states()), ((0, 0), vec![State::Healthy]));
}

#[test]
fn a_container_whose_engine_is_in_another_network_needs_no_rule_in_this_one() {
    for (in_other_network, broken) in [(false, 1), (true, 0)] {
        let mut node = Node::new();
        node.start_dockerd();
        let web = node.publish("web", 2, tcp(80));
        node.free(tcp(80));
        for _ in 0..2 * FORWARD_GRACE {
            node.now.0 += 1000;
            let mut snapshot = Snapshot { depth: Depth::Full, ..node.snapshot() };
            Arc::make_mut(&mut snapshot.containers).get_mut(&web.id).unwrap().in_other_network =
                in_other_network;
            node.tell(Observation::Snapshot(Box::new(snapshot)));
            node.tell(Observation::Report(node.report()));
        }
        assert_eq!(node.broken().len(), broken);
    }
}
