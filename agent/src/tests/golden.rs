//! What the outputs make of one ledger, held against files in `tests/golden`.

use std::path::PathBuf;
use std::time::Duration;

use super::node::*;
use super::nodes::troubled_node;
use crate::daemon::answers::reporter;
use crate::ledger::Ledger;
use crate::model::{
    EventCounts, Followed, Health, Kind, Leak, LossKind, Observation, Problem, Protocol, Role, Status, Stop,
    Tally, Time, TurnedAway, Usage,
};
use crate::notify::alerts::announcer::Announcer;
use crate::serve::counters::Counters;
use crate::serve::metrics::Scrape;
use crate::store::state::State;

fn golden(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/golden").join(name)
}

/// `UPDATE_GOLDEN=1 cargo test` rewrites the file.
#[test]
fn metrics_are_as_in_the_golden_file() {
    let (mut node, mut counters) = (troubled_node(), Counters::new(&[Kind::StaleForward]));
    let dockerd = node.start_dockerd();
    node.publish_through(&dockerd, "vault", 20, tcp(8200));
    node.pass(5);
    node.forwards.pop();
    node.pass(FORWARD_GRACE);
    node.want_port("web-1", tcp(80));
    let lost = TurnedAway { protocol: Protocol::Tcp, port: 80, reason: "no_socket".to_owned(), count: 7 };
    node.tell(Observation::TurnedAway(vec![(lost, LossKind::NoSocket)]));
    let bypassed = Some([tcp(81)].into());
    node.tell(Observation::Followed(Box::new(Followed { bypassed, ..Followed::default() })));
    node.changes.iter().for_each(|change| counters.count(change));
    counters.count_event(&node.refused_bind(tcp(80), None));
    let mut gauges = reporter(&node.ledger).gauges();
    let unsupported = Health::new("probe_drops", Err(Problem::kernels_limit("too old", "upgrade")));
    gauges.sources.push(&unsupported);
    let scrape = Scrape {
        gauges,
        counters: &counters,
        events: EventCounts { seen: [40, 30, 20, 10], lost: [0, 0, 0, 1] },
        webhooks: Tally { delivered: 5, failed: 2, dropped: 0 },
        kubernetes: Some(Tally { delivered: 4, failed: 1, dropped: 0 }),
        auto_reclaim: Some(Some(Stop::Paused)),
        is_history_written: Some(true),
        last_look_took: Duration::from_millis(12),
        usage: Usage {
            cpu: Duration::from_millis(1500),
            resident_bytes: 9 << 20,
            started_unix: 1_772_360_000,
        },
        is_state_saved: true,
        log_lines_dropped: 3,
        version: "0.0.0",
    };
    if std::env::var_os("UPDATE_GOLDEN").is_some() {
        std::fs::write(golden("metrics.txt"), scrape.render()).unwrap();
    }
    assert_eq!(scrape.render(), std::fs::read_to_string(golden("metrics.txt")).unwrap());
}

/// A release wrote this file, so it is never rewritten: a new format gets a file of its own.
#[test]
fn a_state_file_of_format_1_opens_whole() {
    let node = troubled_node();
    let state = State::parse(&std::fs::read(golden("state-1.json")).unwrap(), "boot", node.now).unwrap();
    assert_eq!(state.outbox["0123456789abcdef"], ["{}".into()]);
    let mut restored =
        Node { ledger: Ledger::new("worker-3".into(), policy()), changes: Vec::new(), ..troubled_node() };
    restored.ledger.restore(state.ledger);
    let expected = [
        "53 stale_conntrack dns",
        "80 orphaned_proxy web blocking >payroll",
        "8106 inherited_socket gateway",
    ];
    assert_eq!(restored.leaks(), expected);
    restored.pass(5);
    assert_eq!((restored.scan().leaks, restored.announced()), (node.scan().leaks, (0, 0)));
    assert!(restored.ledger.past_leaks().eq(node.ledger.past_leaks()));
}

#[test]
fn what_a_release_has_stored_is_all_stored_again() {
    let read = |bytes: &[u8]| State::parse(bytes, "boot", Time(u64::MAX)).unwrap();
    let old = std::fs::read(golden("state-1.json")).unwrap();
    let mut new = Vec::new();
    read(&old).write("boot", &mut new).unwrap();
    assert_eq!(read(&new), read(&old));
}

#[test]
fn a_restarted_agent_tells_its_leaks_in_the_same_words() {
    let mut node = troubled_node();
    let before = node.scan().leaks;
    node.restart_agent();
    let words = |leaks: Vec<Leak>| {
        Vec::from_iter(leaks.into_iter().flat_map(|leak| leak.claims).map(|claim| claim.evidence))
    };
    assert_eq!(words(node.scan().leaks), words(before));
}

#[test]
fn a_state_file_that_cannot_be_used_says_why() {
    let good = std::fs::read_to_string(golden("state-1.json")).unwrap();
    let late = Time(u64::MAX);
    for (text, boot, now, why) in [
        (&good[..good.len() / 2], "boot", late, "it is cut short"),
        (&good.replace("\"runs\"", "\"rusn\""), "boot", late, "it is corrupt"),
        (
            &good.replacen("\"version\":1", "\"version\":2", 1),
            "boot",
            late,
            "it is from a newer portleak (format 2)",
        ),
        (&good, "other", late, "it is from another boot"),
        (&good, "boot", Time(0), "it is corrupt"),
    ] {
        assert_eq!(State::parse(text.as_bytes(), boot, now).unwrap_err().to_string(), why);
    }
}

proptest::proptest! {
    #![proptest_config(crate::tests::fuzz::config())]
    #[test]
    fn a_damaged_state_file_never_panics(bytes in crate::tests::fuzz::damaged(std::fs::read(golden("state-1.json")).unwrap())) {
        if let Ok(state) = State::parse(&bytes, "boot", Time(u64::MAX)) {
            let mut node = Node { now: Time(u64::MAX / 2), ..Node::new() };
            node.ledger.restore(state.ledger);
            node.leaks();
            node.pass(1);
        }
    }
}

#[test]
fn a_burst_is_folded_and_no_leak_goes_unmentioned() {
    let mut node = Node::new();
    let (web, keeper) = (node.start("<!channel>\n", 2), node.process("keeper", Role::Plain));
    (1..=300).for_each(|port| node.socket(tcp(port), made_in(&web), vec![keeper.clone()]));
    node.pass(0);
    node.kill(&web.name);
    node.pass(GRACE);
    let calls = Announcer::default().announce("worker-3", &node.changes, node.now);
    assert_eq!((calls.len(), calls.iter().map(|call| 1 + call.others).sum::<usize>()), (51, 300));
    assert!(calls.iter().all(|call| call.status == Status::Firing && !call.text.contains(['<', '\n'])));
}
