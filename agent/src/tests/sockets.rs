use super::node::*;
use crate::model::{Change, Completeness, Mapping, Origin, Process, Protocol, Role, Runtime, State, Time};

#[test]
fn a_proxy_and_its_rule_are_one_leak_from_the_end_of_the_grace_until_both_are_gone() {
    let mut node = Node::new();
    node.publish("web", 2, tcp(80));
    node.pass(30);
    node.kill("web");
    node.pass(GRACE - 1);
    assert_eq!((node.leaks().len(), node.scan().releasing.len()), (0, 2));
    assert_eq!(node.ledger.next_deadline(), Some(Time(node.now.0 + 1000)));
    node.pass(1);
    assert_eq!(node.leaks(), ["80 orphaned_proxy web"]);
    let first = node.scan().leaks.remove(0);
    assert_eq!(first.claims.len(), 2);

    node.close(tcp(80));
    node.pass(1);
    assert_eq!(node.leaks(), ["80 stale_forward web"]);
    assert_eq!(node.scan().leaks[0].id, first.id);
    node.free(tcp(80));
    node.pass(1);
    assert_eq!(node.announced(), (1, 1));
}

#[test]
fn a_socket_is_judged_by_who_holds_it_after_the_death() {
    let mut node = Node::new();
    let (blue, green) = (node.start("blue", 2), node.start("green", 3));
    let (keeper, escaped) = (node.process("keeper", Role::Plain), node.process("httpd", Role::Plain));
    let member = Process { container: Some(blue.id()), ..escaped.clone() };
    node.socket(tcp(1), made_in(&blue), vec![member]);
    for (port, holders) in [(2, vec![keeper]), (3, vec![]), (4, vec![green.process()])] {
        node.socket(tcp(port), made_in(&blue), [vec![blue.process()], holders].concat());
    }
    node.pass(1);
    node.hold(tcp(1), vec![escaped]);
    node.pass(1);
    node.kill("blue");
    node.pass(GRACE);
    assert_eq!(
        node.leaks(),
        ["1 surviving_process blue", "2 inherited_socket blue", "3 inherited_socket blue"]
    );
}

#[test]
fn what_never_had_a_container_is_healthy() {
    let mut node = Node::new();
    let activated = node.start("activated", 2);
    let (systemd, sshd) = (node.process("systemd", Role::ServiceManager), node.process("sshd", Role::Plain));
    let dockerd = node.process("dockerd", Role::Daemon(Runtime::Docker));
    node.socket(tcp(1), Origin::Host, vec![systemd.clone(), activated.process()]);
    node.socket(tcp(2), Origin::Unknown, vec![systemd, activated.process()]);
    node.socket(tcp(22), Origin::Host, vec![sshd]);
    node.socket(tcp(2375), Origin::Host, vec![dockerd]);
    node.socket(tcp(4789), Origin::Kernel, vec![]);
    node.pass(5);
    node.kill("activated");
    node.pass(2 * FORWARD_GRACE);
    assert_eq!(node.announced(), (0, 0));
    assert!(node.states().iter().all(|state| *state == State::Healthy));
}

#[test]
fn a_restart_under_the_same_id_adopts_nothing_of_the_earlier_run() {
    for is_watched in [true, false] {
        let mut node = Node::new();
        let (web, keeper) = (node.start("web", 2), node.process("keeper", Role::Plain));
        node.socket(tcp(80), made_in(&web), vec![keeper]);
        if is_watched {
            node.pass(5);
        }
        node.kill("web");
        node.now.0 += 500;
        node.start("web", 2);
        node.pass(GRACE + 1);
        assert_eq!(node.leaks(), ["80 inherited_socket web"]);
    }
}

#[test]
fn a_restart_with_no_known_init_does_not_adopt_a_survivor_by_its_mounts() {
    let mut node = Node::new();
    let web = node.start("web", 2);
    let escapee = node.escapee(&web);
    node.socket(tcp(80), made_in(&web), vec![escapee]);
    node.pass(5);
    node.kill("web");
    node.pass(1);
    let again = Container { has_shim: false, ..node.start("web", 2) };
    node.containers.insert("web".into(), again);
    node.pass(GRACE);
    assert_eq!(node.leaks(), ["80 surviving_process web"]);
}

#[test]
fn a_proxys_socket_that_a_stranger_keeps_is_still_the_containers() {
    let mut node = Node::new();
    node.publish("web", 2, tcp(80));
    node.pass(5);
    node.kill("web");
    let stranger = node.process("stranger", Role::Plain);
    node.hold(tcp(80), vec![stranger]);
    node.forwards.clear();
    node.pass(GRACE);
    assert_eq!(node.leaks(), ["80 inherited_socket web"]);
}

#[test]
fn a_proxy_that_its_engine_has_just_launched_waits_for_its_container() {
    let mut node = Node::new();
    let host = "0.0.0.0:80".parse().unwrap();
    node.proxy(Mapping::new(Protocol::Tcp, host, "172.17.0.2:80".parse().unwrap()), true);
    node.pass(FORWARD_GRACE - 1);
    assert_eq!(node.leaks(), NONE);
    node.pass(1);
    assert_eq!(node.leaks(), ["80 orphaned_proxy ?"]);
}

#[test]
fn a_refused_bind_is_counted_once_against_what_had_the_port() {
    let mut node = Node::new();
    node.publish("web", 2, tcp(80));
    node.publish("shop", 3, tcp(81));
    node.pass(5);
    node.fail_to_bind(tcp(80));
    node.pass(1);
    node.kill("web");
    node.pass(2);
    for port in [80, 80, 81] {
        node.fail_to_bind(tcp(port));
    }
    node.pass(GRACE);
    assert_eq!(node.leaks(), ["80 orphaned_proxy web blocking"]);
    let refused = |leak: bool| -> u64 {
        node.changes
            .iter()
            .map(|change| {
                if let Change::BindsRefused { by_leak, count, .. } = change
                    && *by_leak == leak
                {
                    *count
                } else {
                    0
                }
            })
            .sum()
    };
    assert_eq!((refused(true), refused(false)), (2, 2));
}

#[test]
fn a_look_that_is_not_complete_neither_starts_nor_ends_a_leak() {
    for spoil in [
        |complete: &mut Completeness| complete.sockets = false,
        |complete: &mut Completeness| complete.processes = false,
    ] {
        let mut node = Node::new();
        let whole = node.complete;
        node.publish("web", 2, tcp(80));
        node.pass(5);
        node.kill("web");
        node.pass(1);
        spoil(&mut node.complete);
        node.pass(2 * GRACE);
        assert!(node.leaks().is_empty() && node.scan().blind);
        node.complete = whole;
        node.pass(0);
        spoil(&mut node.complete);
        node.pass(5);
        assert_eq!(node.announced(), (1, 0));
    }
}

#[test]
fn an_ignored_claim_is_no_leak_and_is_not_hidden() {
    let mut node = Node::new();
    let ignore = crate::ledger::Ignore {
        containers: vec!["ci-*".into()],
        ports: vec![(81..=81, None)],
        ..Default::default()
    };
    node.ledger = crate::ledger::Ledger::new("n".into(), crate::ledger::Policy { ignore, ..policy() });
    for (name, index) in [("ci-7", 0), ("shop", 1), ("web", 2)] {
        node.publish(name, 2 + index, tcp(80 + u16::from(index)));
    }
    node.pass(1);
    ["ci-7", "shop", "web"].into_iter().for_each(|name| node.kill(name));
    node.pass(FORWARD_GRACE);
    assert_eq!((node.leaks(), node.scan().ignored.len()), (vec!["82 orphaned_proxy web".to_owned()], 4));
}

#[test]
fn a_socket_from_a_cgroup_that_cannot_be_named_is_unknown_unless_it_was_seen_as_the_hosts() {
    let mut node = Node::new();
    let keeper = node.process("keeper", Role::Plain);
    node.socket(tcp(80), Origin::Host, vec![keeper.clone()]);
    node.socket(tcp(81), Origin::RemovedCgroup, vec![keeper]);
    node.pass(1);
    node.sockets[0].origin = Origin::RemovedCgroup;
    node.pass(2 * GRACE);
    assert_eq!(node.states(), [State::Healthy, State::Unknown]);
    assert!(node.scan().blind);
}

#[test]
fn a_starting_successors_proxy_does_not_join_the_leak() {
    let mut node = Node::new();
    let web = node.publish("web", 2, tcp(80));
    node.pass(5);
    node.kill("web");
    node.close(tcp(80));
    node.pass(FORWARD_GRACE);
    node.proxy(web.mapping(tcp(80)), true);
    node.pass(GRACE + 5);
    assert_eq!(node.leaks(), ["80 stale_forward web"]);
    assert!(node.refusal("80").contains("a container that is starting"));
}

#[test]
fn a_socket_that_no_process_ever_held_may_be_a_tunnels() {
    for (was_held, expected) in [(false, State::Unknown), (true, State::Leaked)] {
        let mut node = Node::new();
        let plugin = node.start("plugin", 2);
        node.socket(tcp(80), made_in(&plugin), was_held.then(|| plugin.process()).into_iter().collect());
        node.pass(1);
        node.kill("plugin");
        node.sockets[0].may_be_kernels = true;
        node.pass(GRACE);
        assert_eq!(node.states(), [expected]);
    }
}

#[test]
fn a_leak_keeps_its_kind_when_a_look_catches_its_holder_exiting() {
    let mut node = Node::new();
    let web = node.start("web", 2);
    let survivor = node.escapee(&web);
    node.socket(tcp(80), made_in(&web), vec![survivor]);
    node.pass(1);
    node.kill("web");
    node.pass(GRACE + 2);
    assert_eq!(node.leaks(), ["80 surviving_process web"]);
    node.sockets[0].holders.clear();
    node.pass(60);
    assert_eq!(node.leaks(), ["80 surviving_process web"]);
    assert!(!node.scan().leaks[0].remedy.reclaimable);
}

#[test]
fn a_survivor_known_only_by_its_mounts_keeps_its_kind_as_it_loses_them() {
    let mut node = Node::new();
    let web = node.start("web", 2);
    let survivor = node.escapee(&web);
    node.kill("web");
    node.socket(tcp(80), made_in(&web), vec![survivor]);
    node.pass(GRACE + 60);
    assert!(node.leaks()[0].starts_with("80 surviving_process"));
    std::sync::Arc::make_mut(&mut node.sockets[0].holders[0]).isolation = None;
    node.pass(60);
    assert!(node.leaks()[0].starts_with("80 surviving_process"), "{:?}", node.leaks());
    assert!(!node.scan().leaks[0].remedy.reclaimable);
}
