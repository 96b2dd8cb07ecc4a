use super::node::*;
use crate::ledger::{Ignore, LONGEST_WITHOUT_PROGRESS, Ledger, Policy};
use crate::model::{Mapping, Protocol};

/// Workers on ports from 8000, which then all die at once.
fn after_mass_death(count: u16) -> Node {
    let mut node = Node::new();
    for index in 0..count {
        node.publish(&format!("worker{index}"), 2 + index as u8, tcp(8000 + index));
    }
    node.pass(5);
    (0..count).for_each(|index| node.kill(&format!("worker{index}")));
    node
}

#[test]
fn the_grace_starts_over_for_as_long_as_the_engine_is_releasing_that_teardown() {
    let mut node = after_mass_death(14);
    for index in 0..12 {
        node.pass(8);
        node.free(tcp(8000 + index));
    }
    node.pass(GRACE - 1);
    assert_eq!(node.announced(), (0, 0));
    node.pass(1);
    assert_eq!(node.leaks().len(), 2);
}

#[test]
fn many_deaths_at_once_give_the_engine_longer_for_its_first_release() {
    let mut node = after_mass_death(14);
    node.pass(GRACE + 13 * GRACE / 5 - 1);
    assert_eq!(node.announced(), (0, 0));
    node.pass(1);
    assert_eq!(node.leaks().len(), 14);
}

#[test]
fn an_engine_that_is_hard_at_work_gets_time_but_not_for_ever() {
    let mut node = after_mass_death(1);
    node.docker_answers = false;
    node.docker_load_percent = 80;
    node.pass(LONGEST_WITHOUT_PROGRESS.as_secs());
    assert_eq!(node.announced(), (0, 0));
    node.pass(GRACE);
    assert_eq!(node.leaks(), ["8000 orphaned_proxy worker0"]);
}

#[test]
fn an_engine_that_has_written_the_container_off_is_busy_with_something_else() {
    let mut node = after_mass_death(1);
    node.pass(0);
    node.docker_load_percent = 80;
    node.pass(GRACE);
    assert_eq!(node.leaks(), ["8000 orphaned_proxy worker0"]);
}

#[test]
fn a_node_that_is_never_at_rest_still_has_its_leak_found() {
    let mut node = after_mass_death(1);
    for round in 0..FORWARD_GRACE / 4 + 1 {
        node.publish(&format!("job{round}"), 9, tcp(9000));
        node.pass(2);
        node.kill(&format!("job{round}"));
        node.free(tcp(9000));
        node.pass(2);
    }
    assert_eq!(node.leaks(), ["8000 orphaned_proxy worker0"]);
}

#[test]
fn successors_that_fail_to_start_do_not_put_the_alarm_off() {
    let mut node = after_mass_death(1);
    let (host, target) = ("0.0.0.0:8000".parse().unwrap(), "172.17.0.3:80".parse().unwrap());
    for _ in 0..GRACE / 2 {
        node.rule(Mapping::new(Protocol::Tcp, host, target), None);
        node.pass(1);
        node.forwards.clear();
        node.pass(1);
    }
    assert_eq!(node.leaks(), ["8000 orphaned_proxy worker0"]);
}

#[test]
fn ignored_sockets_earn_their_engine_no_time() {
    let mut node = after_mass_death(10);
    let ignore = Ignore { ports: vec![(8001..=8009, None)], ..Ignore::default() };
    node.ledger = Ledger::new("n".into(), Policy { ignore, ..policy() });
    node.pass(GRACE);
    assert_eq!(node.leaks(), ["8000 orphaned_proxy ?"]);
}

#[test]
fn the_load_of_our_own_questions_earns_an_engine_no_time() {
    let mut node = after_mass_death(1);
    node.docker_answers = false;
    node.docker_load_percent = 30;
    node.pass(GRACE);
    assert_eq!(node.announced(), (1, 0));
}

#[test]
fn a_grace_is_polled_every_two_seconds_however_many_other_looks_it_has_had() {
    let mut node = after_mass_death(1);
    node.pass(6);
    for _ in 0..5 {
        node.now.0 += 130;
        node.look();
    }
    let mut polls = 0;
    while let Some(next) = node.ledger.next_look().filter(|_| node.announced() == (0, 0)) {
        node.now = next;
        polls += 1;
        node.look();
    }
    assert_eq!(polls, 2);
}
