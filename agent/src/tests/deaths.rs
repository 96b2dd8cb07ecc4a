use super::node::*;
use crate::model::{
    Change, EngineReport, EngineState, Happening, ListedContainer, Observation, Owner, Runtime,
};

fn with_listener(has_shim: bool) -> (Node, Container) {
    let mut node = Node::new();
    let web = Container { has_shim, ..node.start("web", 2) };
    node.containers.insert("web".into(), web.clone());
    node.socket(tcp(80), made_in(&web), vec![web.process()]);
    node.now.0 += 60_000;
    (node, web)
}

fn set_listed(node: &mut Node, is_listed: bool) {
    node.containers.get_mut("web").unwrap().is_listed = is_listed;
}

#[test]
fn the_grace_counts_from_the_exit_and_not_from_the_look() {
    let mut node = Node::new();
    let web = node.publish("web", 2, tcp(80));
    node.pass(5);
    assert!(node.ledger.interests().pids.contains(&web.init.pid));
    node.kill("web");
    node.tell(node.event(Happening::Exit, web.init.pid, Some(&web)));
    assert_eq!(node.ledger.next_look().map(|time| time <= node.now), Some(true));
    node.now.0 += GRACE * 1000;
    node.look();
    assert_eq!(node.leaks(), ["80 orphaned_proxy web"]);
}

#[test]
fn an_engine_that_says_up_does_not_keep_a_container_alive() {
    let mut node = Node::new();
    node.publish("web", 2, tcp(80));
    let stale = node.report();
    node.kill("web");
    node.docker_answers = false;
    for _ in 0..=GRACE {
        node.pass(1);
        node.tell(Observation::Report(EngineReport { asked: node.now, ..stale.clone() }));
    }
    assert_eq!(node.leaks(), ["80 orphaned_proxy web"]);
}

#[test]
fn an_engine_must_say_it_twice_and_may_take_it_back() {
    let (mut node, _) = with_listener(true);
    node.pass(5);
    set_listed(&mut node, false);
    node.look();
    set_listed(&mut node, true);
    node.pass(2 * GRACE);
    assert!(!node.changes.iter().any(|change| matches!(change, Change::Died { .. })));
    set_listed(&mut node, false);
    node.pass(GRACE + 1);
    assert_eq!(node.leaks(), ["80 surviving_process web"]);
    set_listed(&mut node, true);
    node.pass(0);
    assert_eq!(node.announced(), (1, 1));
}

#[test]
fn an_engine_that_never_listed_a_container_speaks_for_it_only_if_no_other_could() {
    let (docker, elsewhere) = (Some(Runtime::Docker), Some("/srv/docker"));
    for (has_shim, sole_engine_of, home, leaks) in [
        (false, docker, None, 1),
        (false, None, None, 0),
        (true, docker, None, 0),
        (true, docker, elsewhere, 0),
        (true, None, Some(DOCKER_HOME), 1),
    ] {
        let (mut node, _) = with_listener(has_shim);
        set_listed(&mut node, false);
        node.docker_answers = false;
        for _ in 0..2 * GRACE {
            node.pass(1);
            node.tell(Observation::Report(EngineReport {
                sole_engine_of,
                home: home.map(Into::into),
                ..node.report()
            }));
        }
        assert_eq!(node.leaks().len(), leaks);
    }
}

#[test]
fn a_users_engine_has_no_say_over_roots_containers() {
    let (mut node, web) = with_listener(true);
    node.look();
    node.docker_answers = false;
    for _ in 0..2 * GRACE {
        let owner = Owner { name: Some("forged".into()), ..Owner::new(web.id(), None) };
        let containers =
            vec![ListedContainer { owner, state: EngineState::Exited, ..ListedContainer::default() }];
        node.tell(Observation::Report(EngineReport {
            engine: "user".into(),
            user: Some(1000),
            containers,
            ..node.report()
        }));
        node.pass(1);
    }
    assert_eq!(node.owner_of(tcp(80)).unwrap().label(), "web");
    assert_eq!(node.announced(), (0, 0));
}

#[test]
fn neither_an_execs_exit_nor_a_late_event_is_a_death() {
    for has_shim in [true, false] {
        let (mut node, web) = with_listener(has_shim);
        let late = [Happening::Exit, Happening::CgroupEmptied]
            .map(|happening| node.event(happening, web.init.pid, Some(&web)));
        node.pass(2);
        late.into_iter().for_each(|event| node.tell(event));
        node.tell(node.event(Happening::Exit, 9999, Some(&web)));
        node.pass(2 * GRACE);
        assert!(node.changes.is_empty());
    }
}

#[test]
fn dead_runs_do_not_pile_up() {
    let mut node = Node::new();
    node.docker_answers = false;
    for index in 0..3000 {
        let brief = Container { id: id_of(&format!("brief{index:05}")), ..node.start("template", 2) };
        node.containers.clear();
        node.tell(node.event(Happening::CgroupFilled, 1, Some(&brief)));
        node.now.0 += 10;
        if index % 500 == 499 {
            node.look();
        }
    }
    assert_eq!(node.ledger.runs().iter().count(), 1024);
}

#[test]
fn an_engine_that_is_slow_to_list_a_new_container_has_not_disowned_it() {
    let (mut node, web) = with_listener(true);
    node.now = web.init.started;
    set_listed(&mut node, false);
    node.pass(50);
    assert!(node.ledger.interests().ids.contains(&web.id));
    set_listed(&mut node, true);
    node.pass(2 * GRACE);
    assert!(node.changes.is_empty());
}
