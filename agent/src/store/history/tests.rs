use std::path::Path;

use super::reader::{Selection, read};
use super::*;
use crate::daemon::answers::reporter;
use crate::model::{Call, HistoryEvent, Moment, Origin, Port, Role, Subject, TimelineEntry, Timestamp};
use crate::tests::fuzz;
use crate::tests::node::*;

struct Kept {
    node: Node,
    recorder: Recorder,
    writer: Writer,
    /// How far the wall clock has been set.
    step: i64,
}

impl Kept {
    fn start(node: Node, directory: &Path, boot: &str) -> Self {
        let retention =
            Retention { directory: directory.into(), bytes: 1 << 20, age: Duration::from_secs(86_400) };
        let started = std::iter::repeat_with(|| Writer::start(retention.clone())).take(10_000);
        let writer = started.inspect(|_| std::thread::yield_now()).flatten().find(Writer::has_begun).unwrap();
        Self { node, recorder: Recorder::new(boot.into(), &retention), writer, step: 0 }
    }

    fn now(&self) -> Moment {
        let now = self.node.snapshot().started;
        Moment { unix_millis: now.unix_millis.saturating_add_signed(self.step), ..now }
    }

    fn event(&mut self, call: Call, port: Port, errno: Option<i32>) {
        self.node.now.0 += 1000;
        let (event, now) = (self.node.socket_event(call, port, errno, None), self.now());
        self.recorder.take_event(&event, now);
    }

    fn pass(&mut self, seconds: u64) {
        self.node.now.0 += 1000;
        self.node.pass(seconds - 1);
        let (now, reporter) = (self.now(), reporter(&self.node.ledger));
        self.node
            .changes
            .drain(..)
            .for_each(|change| self.recorder.take_change(&change, self.node.ledger.now(), now));
        self.recorder.take_look(reporter, now);
        let (tell, written) = std::sync::mpsc::channel::<()>();
        assert!(self.writer.write(
            self.recorder.batch(reporter, self.node.ledger.now(), now),
            Some(Box::new(move || drop(tell)))
        ));
        written.recv().unwrap_err();
    }
}

/// Each entry with its start and its end, as the minutes and seconds of the clock.
fn entries(directory: &Path, subject: Option<Subject>, times: std::ops::RangeInclusive<u64>) -> Vec<String> {
    let describe = |it: TimelineEntry| {
        let who = it
            .owner
            .map(|owner| owner.label())
            .or(it.process.map(|process| process.comm))
            .unwrap_or_default();
        let clock = |time: Timestamp| time.to_string()[14..19].to_owned();
        let until = it.until.map_or("now".to_owned(), clock);
        let open = if it.ended_unseen { "+" } else { "" };
        format!(
            "{} {until}{open} {} {who}{}",
            clock(it.since),
            it.event.name(),
            it.count.map(|count| format!(" x{count}")).unwrap_or_default()
        )
    };
    read(directory, "worker-3", &Selection { subject, times })
        .unwrap()
        .entries
        .into_iter()
        .map(describe)
        .collect()
}

fn of_port(directory: &Path, port: u16) -> Vec<String> {
    entries(directory, Some(Subject::Port(tcp(port).into())), 0..=u64::MAX)
}

#[test]
fn every_holder_is_there_also_one_that_no_look_saw() {
    let directory = tempfile::tempdir().unwrap();
    let mut kept = Kept::start(Node::new(), directory.path(), "boot");
    kept.pass(1);
    kept.event(Call::Listen, tcp(80), None);
    (0..3).for_each(|_| kept.event(Call::Bind, tcp(80), Some(libc::EADDRINUSE)));
    kept.event(Call::Release, tcp(80), None);
    kept.node.publish("web", 2, tcp(80));
    kept.node.forwards.clear();
    kept.pass(1);
    kept.node.kill("web");
    kept.pass(GRACE + 1);
    kept.node.free(tcp(80));
    kept.pass(1);
    let all = [
        "13:22 13:26 held nginx",
        "13:23 13:25 failed_bind nginx x3",
        "13:27 13:39 held web",
        "13:38 13:39 leak web",
    ];
    assert_eq!(of_port(directory.path(), 80), all);
    assert_eq!(entries(directory.path(), Some(Subject::Container("web".into())), 0..=u64::MAX), all[2..]);
    let then = kept.now().unix_millis - 15_000;
    assert_eq!(entries(directory.path(), None, then..=then), all[..2]);
    assert_eq!(of_port(directory.path(), 81), NONE);
}

#[test]
fn a_holder_goes_on_over_a_restart_and_not_over_a_reboot() {
    let (directory, mut node) = (tempfile::tempdir().unwrap(), Node::new());
    for port in [22, 23] {
        let holder = node.process("sshd", Role::Plain);
        node.socket(tcp(port), Origin::Host, vec![holder]);
    }
    for boot in ["first", "first", "second"] {
        let mut kept = Kept::start(node, directory.path(), boot);
        kept.pass(10);
        node = kept.node;
        node.close(tcp(23));
        node.restart_agent();
        node.now.0 += 50_000;
    }
    let (first_gap, second_gap) = ("13:30 14:30 gap ", "14:30 15:30 gap ");
    assert_eq!(
        of_port(directory.path(), 22),
        ["13:21 14:30+ held sshd", first_gap, second_gap, "15:21 now held sshd"]
    );
    assert_eq!(of_port(directory.path(), 23), ["13:21 13:30+ held sshd", first_gap, second_gap]);
}

#[test]
fn it_stays_within_its_size_and_keeps_what_is_still_held() {
    let (directory, mut node) = (tempfile::tempdir().unwrap(), Node::new());
    node.publish("old", 2, tcp(22));
    node.forwards.clear();
    let mut kept = Kept::start(node, directory.path(), "boot");
    for _ in 0..100 {
        for call in [Call::Listen, Call::Release].repeat(100) {
            kept.event(call, tcp(80), None);
        }
        kept.pass(1);
        let size: u64 =
            directory.path().read_dir().unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!(size <= 1 << 20, "{size}");
    }
    assert_eq!(of_port(directory.path(), 22), ["16:41 now held old"]);
    assert!((4000..9000).contains(&of_port(directory.path(), 80).len()));
}

fn golden() -> Vec<u8> {
    std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/history-1.jsonl")).unwrap()
}

/// A release wrote this file, so it is never rewritten.
#[test]
fn a_history_of_format_1_opens_whole() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("history-1-1.jsonl"), golden()).unwrap();
    std::fs::write(directory.path().join("history-2-2.jsonl"), "").unwrap();
    let timeline =
        read(directory.path(), "worker-3", &Selection { subject: None, times: 0..=u64::MAX }).unwrap();
    let events = std::collections::BTreeSet::from_iter(timeline.entries.iter().map(|entry| entry.event));
    assert!(events.iter().eq(HistoryEvent::ALL.iter().filter(|event| **event != HistoryEvent::Reach)));
    assert_eq!(timeline.entries.len(), 9);
    assert!(matches!(&timeline.unreadable[..], [only] if only.ends_with("from a newer portleak (format 2)")));
}

proptest::proptest! {
    #![proptest_config(fuzz::config())]
    #[test]
    fn damage_costs_only_the_lines_that_it_is_in(bytes in fuzz::damaged(golden())) {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("history-1-1.jsonl"), bytes).unwrap();
        std::fs::write(directory.path().join("history-1-2.jsonl"), golden()).unwrap();
        proptest::prop_assert!(entries(directory.path(), None, 0..=u64::MAX).len() >= 9);
    }
}

#[test]
fn a_successors_proxy_is_not_left_under_the_dead_containers_name() {
    let directory = tempfile::tempdir().unwrap();
    let mut kept = Kept::start(Node::new(), directory.path(), "boot");
    let old = kept.node.publish("old", 2, tcp(80));
    kept.pass(5);
    kept.node.kill("old");
    kept.node.free(tcp(80));
    kept.pass(2);
    kept.node.proxy(old.mapping(tcp(80)), true);
    kept.pass(2);
    assert!(of_port(directory.path(), 80).last().unwrap().ends_with("now held old"));
    kept.node.start("new", 2);
    kept.node.containers.get_mut("new").unwrap().published.push(tcp(80));
    kept.pass(2);
    let expected = ["13:21 13:27 held old", "13:21 13:27 held old", "13:28 now held new"];
    assert_eq!(of_port(directory.path(), 80), expected);
}

#[test]
fn a_look_that_catches_a_holder_on_its_way_out_does_not_lose_its_name() {
    // Its descriptors go before its socket does, and the release is announced before that too.
    for was_released in [false, true] {
        let directory = tempfile::tempdir().unwrap();
        let mut kept = Kept::start(Node::new(), directory.path(), "boot");
        kept.pass(1);
        kept.event(Call::Listen, tcp(80), None);
        if was_released {
            kept.event(Call::Release, tcp(80), None);
        }
        kept.node.socket(tcp(80), Origin::Host, Vec::new());
        kept.pass(1);
        kept.node.free(tcp(80));
        kept.pass(1);
        let entries = of_port(directory.path(), 80);
        assert!(matches!(&entries[..], [only] if only.ends_with("held nginx")), "{entries:?}");
    }
}

const HOUR: i64 = 3_600_000;

#[test]
fn a_clock_that_is_set_leaves_each_row_whole_and_in_order() {
    // With how far the start of each row has moved in the end.
    for (steps, moved) in [([-3, -3], -3), ([3, 3], 0), ([744, 0], 0), ([-744, 0], 0)] {
        let directory = tempfile::tempdir().unwrap();
        let mut kept = Kept::start(Node::new(), directory.path(), "boot");
        kept.node.publish("web", 2, tcp(80));
        kept.node.forwards.clear();
        kept.pass(2);
        kept.node.kill("web");
        kept.pass(GRACE + 1);
        let all = |since| {
            read(directory.path(), "", &Selection { subject: None, times: since..=u64::MAX }).unwrap().entries
        };
        let millis = |time: Timestamp| time.unix_millis().cast_signed();
        let starts = Vec::from_iter(all(0).iter().map(|it| millis(it.since) + moved * HOUR));
        assert_eq!(starts.len(), 2);
        for hours in steps {
            kept.step = hours * HOUR;
            kept.pass(5);
        }
        kept.node.free(tcp(80));
        kept.pass(1);
        let now = kept.now().unix_millis;
        let rows = all(now - 60_000);
        assert_eq!(Vec::from_iter(rows.iter().map(|it| millis(it.since))), starts, "{steps:?}");
        for row in rows {
            assert_eq!(millis(row.until.unwrap()) as u64 / 1000, now / 1000, "{steps:?}");
        }
    }
}

/// Files that were last written so many hours ago, and how many of them are left after a start.
fn left_of(hours: impl Iterator<Item = u64>) -> usize {
    let directory = tempfile::tempdir().unwrap();
    for hours in hours {
        let file = std::fs::File::create(directory.path().join(v1::file_name(10_000 - hours))).unwrap();
        file.set_len(1).unwrap();
        file.set_modified(std::time::SystemTime::now() - Duration::from_secs(hours * 3600 - 60)).unwrap();
    }
    Kept::start(Node::new(), directory.path(), "boot").pass(1);
    writer::list(directory.path()).unwrap().len() - 1
}

#[test]
fn age_deletes_files_and_a_clock_that_is_ahead_does_not() {
    assert_eq!(left_of(1..=30), 24);
    assert_eq!(left_of(745..=764), 20);
}

#[test]
fn one_users_sockets_crowd_out_nobody_else_and_leave_a_gap() {
    let directory = tempfile::tempdir().unwrap();
    let retention =
        Retention { directory: directory.path().into(), bytes: 256 << 20, age: Duration::from_secs(86_400) };
    let recorder = Recorder::new("boot".into(), &retention);
    let mut kept = Kept { node: Node::new(), recorder, writer: Writer::start(retention).unwrap(), step: 0 };
    let open = |node: &mut Node, name: &str, uid: u32, ports: std::ops::Range<u16>| {
        let holder = node.process(name, Role::Plain);
        for port in ports {
            node.socket(tcp(port), Origin::Host, vec![holder.clone()]);
            node.sockets.last_mut().unwrap().uid = Some(uid);
        }
    };
    open(&mut kept.node, "hog", 1000, 10_000..30_000);
    kept.pass(1);
    open(&mut kept.node, "sshd", 0, 40_000..40_001);
    open(&mut kept.node, "postgres", 70, 40_001..40_002);
    kept.pass(1);
    assert_eq!(of_port(directory.path(), 40_000), ["13:21 now gap  x3616", "13:22 now held sshd"]);
    assert_eq!(of_port(directory.path(), 40_001)[1], "13:22 now held postgres");
    kept.node.sockets.drain(..20_000);
    kept.pass(1);
    assert_eq!(of_port(directory.path(), 40_000)[0], "13:21 13:23 gap  x3616");
}

#[test]
fn a_failed_bind_counts_once_when_the_clock_is_set() {
    let directory = tempfile::tempdir().unwrap();
    let mut kept = Kept::start(Node::new(), directory.path(), "boot");
    for hours in [0, 3, -3] {
        kept.step = hours * HOUR;
        kept.event(Call::Bind, tcp(80), Some(libc::EADDRINUSE));
        kept.pass(1);
    }
    let all = read(directory.path(), "", &Selection { subject: None, times: 0..=u64::MAX }).unwrap();
    assert_eq!(all.entries.iter().filter_map(|entry| entry.count).sum::<u64>(), 3);
}
