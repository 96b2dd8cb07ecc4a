//! A start is no leak, however long it takes.

use super::node::*;
use crate::model::{
    Answer, Depth, EngineReport, EngineState, Observation, Owner, PortFacts, Purpose, Query, Snapshot,
    StartSeen, State, Subject, Target,
};

const LONG: u64 = 10 * FORWARD_GRACE;

/// Docker has the container's port, and its answer about the container waits for the start.
fn pass_while_starting(node: &mut Node, container: &Container, seconds: u64) {
    node.containers.insert(container.name.clone(), container.clone());
    let mut report = node.report();
    node.containers.remove(&container.name);
    report.containers.iter_mut().for_each(|listed| listed.state = EngineState::Starting);
    for _ in 0..seconds {
        node.now.0 += 1000;
        node.tell(Observation::Snapshot(Box::new(Snapshot { depth: Depth::Full, ..node.snapshot() })));
        node.tell(Observation::Report(EngineReport { asked: node.now, ..report.clone() }));
    }
}

fn summary(node: &Node) -> String {
    let query = Query::Why { subject: Subject::Port(tcp(80).into()), facts: PortFacts::default() };
    let Answer::Why(story, _) = node.ask(&query) else { panic!() };
    story.summary
}

#[test]
fn what_is_set_up_for_a_start_is_no_leak_and_is_the_containers_afterwards() {
    for has_run_before in [false, true] {
        let mut node = Node::new();
        let web = node.publish("web", 2, tcp(80));
        if has_run_before {
            node.pass(2);
        }
        node.kill("web");
        node.close(tcp(80));
        node.proxy(web.mapping(tcp(80)), true);
        pass_while_starting(&mut node, &web, LONG);
        assert_eq!((node.announced(), node.states()), ((0, 0), vec![State::Healthy]));
        assert!(node.plan("80").steps.is_empty());
        let said = summary(&node);
        assert!(said.contains("web") && said.contains("starting since"), "{said}");

        let again = Container { published: vec![tcp(80)], ..node.start("web", 2) };
        node.containers.insert("web".into(), again);
        node.pass(FORWARD_GRACE + GRACE);
        assert_eq!((node.announced(), node.owner_of(tcp(80)).unwrap().label()), ((0, 0), "web".into()));
    }
}

#[test]
fn a_stale_rule_that_a_start_reuses_is_no_leak_any_more() {
    let mut node = Node::new();
    let web = node.publish("web", 2, tcp(80));
    node.pass(2);
    node.kill("web");
    node.close(tcp(80));
    node.pass(FORWARD_GRACE);
    assert_eq!(node.leaks(), ["80 stale_forward web"]);
    pass_while_starting(&mut node, &web, 2);
    assert_eq!(node.leaks(), NONE);
    assert!(node.plan("80").steps.is_empty());
}

#[test]
fn what_a_failed_start_leaves_is_a_leak() {
    let mut node = Node::new();
    let web = node.publish("web", 2, tcp(80));
    node.kill("web");
    node.close(tcp(80));
    node.targets.insert(web.address, Target::Nothing);
    pass_while_starting(&mut node, &web, LONG);
    assert_eq!(node.leaks(), NONE);
    node.pass(FORWARD_GRACE + 2);
    assert_eq!(node.states(), [State::Leaked]);
}

#[test]
fn a_rule_that_names_a_container_waits_for_the_runtime_that_is_making_it() {
    let mut node = Node::new();
    let web = node.start("web", 2);
    node.kill("web");
    node.rule(web.mapping(tcp(80)), mark(&web));
    node.targets.insert(web.address, empty_network(7, Purpose::OneContainer));
    let seen = StartSeen { owner: Owner::new(web.id(), None), since: node.now, user: None };
    node.starts.insert(web.id(), seen);
    node.pass(LONG);
    assert_eq!((node.announced(), node.states()), ((0, 0), vec![State::Healthy]));
    node.starts.clear();
    node.pass(FORWARD_GRACE + 2);
    assert_eq!(node.states(), [State::Leaked]);
}

#[test]
fn a_start_ends_with_its_container_though_the_engine_hangs() {
    let mut node = Node::new();
    let web = node.publish("web", 2, tcp(80));
    node.kill("web");
    pass_while_starting(&mut node, &web, 2);
    node.docker_answers = false;
    node.containers.insert("web".into(), web);
    node.pass(2);
    node.kill("web");
    node.pass(FORWARD_GRACE + GRACE);
    assert_eq!(node.states(), [State::Leaked]);
}
