//! What is alive, though it does not look it.

use super::node::*;
use crate::model::{
    EngineReport, EngineState, Isolation, Kind, ListedContainer, Network, Observation, Origin, OwnCgroup,
    Owner, Process, Purpose, Role, RuleOwner, State, Target,
};

/// A container has made port 80's socket, and dies. `holder` keeps the socket.
fn after_death(is_watched: bool, holder: impl Fn(&mut Node, &Container) -> Process) -> Node {
    let mut node = Node::new();
    let maker = node.start("maker", 2);
    let holder = holder(&mut node, &maker);
    node.socket(tcp(80), made_in(&maker), vec![holder]);
    if is_watched {
        node.pass(2);
    }
    node.kill("maker");
    node.pass(GRACE);
    node
}

fn kinds(node: &Node) -> Vec<Kind> {
    node.scan().leaks.iter().map(|leak| leak.kind).collect()
}

#[test]
fn what_a_container_has_put_under_another_supervisor_lives_on() {
    for is_watched in [true, false] {
        let moved = after_death(is_watched, |node, maker| Process {
            own_cgroup: own_cgroup("qemu-1"),
            ..node.escapee(maker)
        });
        assert_eq!(moved.states(), [State::Healthy]);
        let dropped = after_death(is_watched, |node, maker| node.escapee(maker));
        assert_eq!((kinds(&dropped), dropped.plan("80").steps.len()), (vec![Kind::SurvivingProcess], 1));
    }
}

#[test]
fn so_does_a_socket_that_it_has_left_with_a_unit() {
    for is_watched in [true, false] {
        let stored = after_death(is_watched, |node, _| node.process("systemd", Role::ServiceManager));
        let moved = after_death(is_watched, |node, _| Process {
            own_cgroup: own_cgroup("agent.service").map(|own| OwnCgroup { was_moved_in: true, ..own }),
            ..node.process("agent", Role::Plain)
        });
        assert_eq!([stored.states(), moved.states()], [[State::Healthy]; 2]);
    }
}

#[test]
fn only_a_cgroup_with_the_containers_whole_name_is_still_the_containers() {
    for is_watched in [true, false] {
        for (skipped, expected) in [(63, State::Healthy), (1, State::Healthy), (0, State::Leaked)] {
            let node = after_death(is_watched, |node, maker| Process {
                own_cgroup: own_cgroup(&id_of("maker")[skipped..]),
                ..node.escapee(maker)
            });
            assert_eq!(node.states(), [expected], "without the id's first {skipped} characters");
        }
    }
}

#[test]
fn a_leak_is_taken_back_when_its_holder_gets_a_supervisor() {
    let mut node = after_death(true, |node, maker| node.escapee(maker));
    let holder = Process { own_cgroup: own_cgroup("web.service"), ..(*node.sockets[0].holders[0]).clone() };
    node.hold(tcp(80), vec![holder]);
    node.pass(0);
    assert_eq!(node.announced(), (1, 1));
}

#[test]
fn mounts_that_name_a_container_are_no_witness_of_its_death() {
    for (had_cgroup, is_supervised, expected) in
        [(false, false, State::Healthy), (true, true, State::Healthy), (true, false, State::Leaked)]
    {
        let mut node = Node::new();
        let isolation =
            Isolation { mounts_of: Some(id_of("other")), had_cgroup, is_supervised, made_by_runtime: true };
        let server = Process { isolation: Some(isolation), ..node.process("server", Role::Plain) };
        node.socket(tcp(80), Origin::Host, vec![server]);
        node.pass(GRACE);
        assert_eq!(node.states(), [expected]);
    }
}

#[test]
fn namespaces_alone_do_not_make_a_process_the_dead_containers() {
    use Kind::{InheritedSocket, SurvivingProcess};
    // Watched, in a cgroup of its own, supervised, made by a runtime.
    for ((is_watched, has_cgroup, is_supervised, made_by_runtime), kind, is_ended) in [
        ((true, false, false, true), InheritedSocket, false),
        ((false, true, false, true), InheritedSocket, false),
        ((false, false, true, true), InheritedSocket, false),
        ((false, false, false, false), SurvivingProcess, false),
        ((false, false, false, true), SurvivingProcess, true),
    ] {
        let node = after_death(is_watched, |node, _| Process {
            own_cgroup: own_cgroup("sandbox.scope").filter(|_| has_cgroup),
            isolation: Some(Isolation { is_supervised, made_by_runtime, ..Isolation::default() }),
            ..node.process("receiver", Role::Plain)
        });
        assert_eq!((kinds(&node), node.plan("80").refusal.is_none()), (vec![kind], is_ended));
    }
}

/// A rule on port 80 that leads to `target`, with no container anywhere.
fn leading_to(target: Target, mark: Option<RuleOwner>) -> (Node, Container) {
    let mut node = Node::new();
    let absent = node.start("absent", 2);
    node.kill("absent");
    node.rule(absent.mapping(tcp(80)), mark);
    node.targets.insert(absent.address, target);
    node.pass(FORWARD_GRACE);
    (node, absent)
}

fn allocation() -> Option<RuleOwner> {
    Some(RuleOwner::Text("3f9a1c52".into()))
}

fn sandbox() -> Option<RuleOwner> {
    Some(RuleOwner::ContainerId(id_of("absent").to_string()))
}

#[test]
fn an_address_is_dead_only_when_nothing_has_it() {
    use State::{Healthy, Leaked, Unknown};
    let unclear = Target::Unclear { sandboxes: vec![7], has_virtual_machine: false };
    for (target, under_docker, under_cni) in [
        (Target::Nothing, Leaked, Leaked),
        (Target::OnHost, Healthy, Healthy),
        (Target::OtherMachine, Healthy, Leaked),
        (Target::OffHost, Unknown, Leaked),
        (empty_network(7, Purpose::Forwarding), Healthy, Healthy),
        (empty_network(7, Purpose::Idle), Leaked, Healthy),
        (empty_network(7, Purpose::Unknown), Unknown, Healthy),
        (empty_network(7, Purpose::OneContainer), Leaked, Leaked),
        (unclear, Unknown, Unknown),
        (Target::Unreadable, Unknown, Unknown),
    ] {
        for (mark, expected) in [(None, under_docker), (allocation(), under_cni), (sandbox(), under_cni)] {
            assert_eq!(
                leading_to(target.clone(), mark.clone()).0.states(),
                [expected],
                "{target:?} {mark:?}"
            );
        }
    }
}

#[test]
fn a_leak_with_no_witness_ends_when_its_address_turns_up_alive() {
    for mark in [None, allocation(), sandbox()] {
        let (mut node, absent) = leading_to(Target::Nothing, mark);
        node.networks.push(Network { inode: 7, addresses: vec![absent.address], oldest_service: None });
        node.pass(0);
        assert_eq!(node.announced(), (1, 1));
    }
}

#[test]
fn an_allocations_rule_outlasts_its_tasks_and_not_its_namespace() {
    let (mut node, _) = leading_to(empty_network(7, Purpose::Idle), allocation());
    for name in ["first", "second"] {
        let task = Container { netns: 7, ..node.start(name, 2) };
        node.containers.insert(name.into(), task);
        node.pass(5);
        node.kill(name);
        node.pass(2 * FORWARD_GRACE);
    }
    assert_eq!(node.announced(), (0, 0));
    node.start("stranger", 2);
    node.pass(GRACE);
    assert_eq!(node.leaks(), ["80 stale_forward second >stranger"]);
}

#[test]
fn an_allocation_is_dead_while_no_client_attends_to_its_tasks_exit() {
    let (mut node, _) = leading_to(empty_network(7, Purpose::Unknown), allocation());
    node.unattended_allocations.insert("3f9a1c52".into());
    node.pass(FORWARD_GRACE);
    assert_eq!(node.plan("80").steps.len(), 1);
    node.unattended_allocations.clear();
    node.pass(0);
    assert_eq!(node.announced(), (1, 1));
}

#[test]
fn a_waiting_namespace_is_leaked_once_its_container_has_been_seen_to_die() {
    let (mut node, _) = leading_to(empty_network(7, Purpose::Idle), sandbox());
    node.start("absent", 2);
    node.pass(5);
    node.kill("absent");
    node.pass(FORWARD_GRACE);
    assert_eq!(node.leaks(), ["80 stale_forward absent"]);
}

#[test]
fn an_engine_is_a_witness_for_an_exit_and_not_for_a_task_that_is_missing() {
    for (state, expected) in [(EngineState::Exited, State::Leaked), (EngineState::Absent, State::Healthy)] {
        let (mut node, absent) = leading_to(empty_network(7, Purpose::Idle), sandbox());
        node.docker_answers = false;
        for _ in 0..=FORWARD_GRACE {
            let containers = vec![ListedContainer {
                owner: Owner::new(absent.id(), None),
                state,
                ..ListedContainer::default()
            }];
            node.tell(Observation::Report(EngineReport { containers, ..node.report() }));
            node.pass(1);
        }
        assert_eq!(node.states(), [expected]);
    }
}

#[test]
fn cnis_lease_says_whether_the_container_at_the_address_is_in_the_rules_namespace() {
    for (holder, expected, may_act) in [
        (Some("absent"), State::Healthy, false),
        (Some("task"), State::Leaked, true),
        (None, State::Leaked, false),
    ] {
        let mut node = Node::new();
        let task = node.start("task", 2);
        node.rule(task.mapping(tcp(80)), sandbox());
        node.leases.extend(holder.map(|name| (task.address, vec![id_of(name).to_string()])));
        node.pass(GRACE);
        assert_eq!((node.states(), node.plan("80").refusal.is_none()), (vec![expected], may_act));
    }
}

#[test]
fn a_sandbox_with_a_stack_of_its_own_has_its_address_while_its_engine_is_silent() {
    let mut node = Node::new();
    let sandbox = node.publish("gvisor", 2, tcp(80));
    node.containers.get_mut("gvisor").unwrap().address = [0; 4].into();
    node.targets.insert(sandbox.address, Target::Sandbox(sandbox.netns));
    node.docker_answers = false;
    node.pass(2 * FORWARD_GRACE);
    assert_eq!(
        (node.states(), node.owner_of(tcp(80)).map(|owner| &owner.id)),
        (vec![State::Healthy], Some(&sandbox.id))
    );
}
