//! The loop, on a made-up node.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use tempfile::TempDir;
use tokio::sync::oneshot;

use super::agent::{Agent, Followers};
use super::answers::reporter;
use super::automatic::{AutoReclaimer, Means};
use super::history::History;
use super::look_pacing::LookPacing;
use super::saving::Saving;
use super::senses::{Costs, Progress, Senses};
use crate::ledger::Ledger;
use crate::ledger::bounds::MAX_FORWARDS;
use crate::model::{
    Activity, Answer, AutoMemory, AutoPolicy, Depth, Event, Extras, HistoryEvent, Moment, Observation,
    Origin, Port, Process, Query, Snapshot, Time, Unfinished,
};
use crate::notify::alerts::notifier::Notifier;
use crate::notify::alerts::sink::{Bulletin, Failure, Sink};
use crate::reclaim::automatic::Automatic;
use crate::serve::control::Command;
use crate::serve::counters::Counters;
use crate::serve::http::{Page, PageRequest};
use crate::serve::watch::{Filter, subscription};
use crate::sources::engines::Wanted;
use crate::store::history::Retention;
use crate::store::history::reader::{self, Selection};
use crate::store::state::{AlertsFile, StateDirectory, StateWriter};
use crate::tests::node::{FORWARD_GRACE, GRACE, Node, made_in, policy, tcp};

struct MadeUp {
    node: Node,
    /// The look that is under way, as it was when it began.
    look: Option<Snapshot>,
    has_asked_engines: bool,
    lost_events: u64,
    watched_exits: Vec<u32>,
}

impl Senses for MadeUp {
    fn now(&self) -> Moment {
        Moment { time: self.node.now, unix_millis: self.node.unix_millis + self.node.now.0 }
    }

    fn progress(&self) -> Progress {
        Progress {
            is_looking: self.look.is_some(),
            expects_engines: self.has_asked_engines,
            ..Progress::default()
        }
    }

    fn costs(&self) -> Costs {
        Costs::default()
    }

    fn look(&mut self, extras: Extras) {
        self.look = Some(Snapshot { depth: extras.depth, ..self.node.snapshot() });
    }

    fn ask_engines(&mut self, _: &Wanted) {
        self.has_asked_engines = true;
    }

    fn events(&mut self) -> (Vec<Event>, u64) {
        (Vec::new(), std::mem::take(&mut self.lost_events))
    }

    fn wake_for_ports(&mut self, _: impl Iterator<Item = Port>, _: bool) {}

    fn wake_for_exits(&mut self, pids: Vec<u32>) {
        self.watched_exits = pids;
    }

    fn servers_elsewhere(&self) -> u64 {
        0
    }

    fn renew_quota(&mut self) -> Option<u64> {
        None
    }
}

struct Inbox(mpsc::Sender<String>);

impl Sink for Inbox {
    fn kind(&self) -> &'static str {
        "inbox"
    }

    fn label(&self) -> String {
        String::new()
    }

    fn identity(&self) -> String {
        String::new()
    }

    fn bodies(&self, bulletin: &Bulletin) -> Vec<String> {
        bulletin.announcements.iter().map(|it| it.text.clone()).collect()
    }

    fn deliver(&self, body: &str) -> Result<(), Failure> {
        self.0.send(body.to_owned()).map_err(|_| Failure::default())
    }
}

struct Rig {
    agent: Agent<MadeUp>,
    directory: TempDir,
    inbox: mpsc::Receiver<String>,
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(work)
}

impl Rig {
    /// The container `web` has port 80, and the agent has not looked yet.
    fn new() -> Self {
        let mut node = Node::new();
        node.publish("web", 2, tcp(80));
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path();
        let ledger = Ledger::new("worker-3".into(), policy());
        let (to_inbox, inbox) = mpsc::channel();
        let sinks = vec![Arc::new(Inbox(to_inbox)) as _];
        let retention =
            Retention { directory: path.into(), bytes: 1 << 20, age: Duration::from_secs(86_400) };
        let followers = Followers {
            health_log: Default::default(),
            counters: Counters::new(&[]),
            watchers: Default::default(),
            history: Some(History::start(retention, "boot".into()).unwrap()),
            cluster: None,
            notifier: Notifier::start(
                sinks,
                Unfinished::default(),
                "boot".into(),
                reporter(&ledger),
                node.now,
            )
            .unwrap(),
        };
        let writer = StateWriter::start(StateDirectory::at(path, "boot".into()), AlertsFile::at(path, path));
        let means = Means {
            pause_file: path.join("pause"),
            state_dir: path.into(),
            engines: Vec::new(),
            agent: tokio::sync::mpsc::channel(1).0,
        };
        let agent = Agent {
            senses: MadeUp {
                node,
                look: None,
                has_asked_engines: false,
                lost_events: 0,
                watched_exits: Vec::new(),
            },
            ledger,
            followers,
            saving: Saving::new(writer.unwrap()),
            reclaimer: AutoReclaimer::new(
                Automatic::new(AutoPolicy::default(), AutoMemory::default()),
                means,
            ),
            pacing: LookPacing::new(Duration::from_secs(30)),
            reach: None,
            questions: Default::default(),
            ledger_ports: Default::default(),
        };
        Self { agent, directory, inbox }
    }

    /// Ends one thing that the agent waits for, or else jumps to when it has more to do.
    fn step(&mut self) {
        let agent = &mut self.agent;
        let due = agent.do_what_is_due();
        if agent.saving.writer.is_writing() {
            let has_worked = block_on(agent.saving.writer.written());
            agent.saving.note_write(has_worked, agent.senses.node.now);
        } else if let Some(snapshot) = agent.senses.look.take() {
            agent.take_observations(vec![Observation::Snapshot(Box::new(snapshot))]);
        } else if std::mem::take(&mut agent.senses.has_asked_engines) {
            agent.take_observations(vec![Observation::Report(agent.senses.node.report())]);
        } else {
            agent.senses.node.now = due.max(agent.senses.node.now);
        }
    }

    fn run_until(&mut self, is_so: impl Fn(&Agent<MadeUp>) -> bool) {
        for _ in 0..1000 {
            if is_so(&self.agent) {
                return;
            }
            self.step();
        }
        panic!("it never came to that");
    }

    fn settle(&mut self) {
        let end = self.agent.senses.node.now + Duration::from_secs(60);
        self.run_until(|agent| agent.senses.node.now >= end);
    }

    fn leak(&mut self) {
        self.settle();
        self.agent.senses.node.kill("web");
        self.run_until(|agent| !agent.ledger.leaks().is_empty());
    }

    fn page(&mut self, page: Page) -> Result<String, &'static str> {
        let (reply, mut body) = oneshot::channel();
        self.agent.serve_page(PageRequest { page, reply });
        body.try_recv().unwrap()
    }
}

#[test]
fn a_leak_reaches_every_follower() {
    let mut rig = Rig::new();
    let (subscriber, mut feed) = subscription(Filter::default());
    rig.agent.take_command(Command::Watch(subscriber, oneshot::channel().0));
    rig.leak();
    rig.settle();
    assert!(rig.inbox.recv().unwrap().starts_with("Port 80/tcp on worker-3 is leaked"));
    assert!(rig.page(Page::Metrics).unwrap().contains("detected_total{kind=\"orphaned_proxy\"} 1"));
    assert_eq!([(); 2].map(|()| block_on(feed.next()).unwrap().event), [Activity::Death, Activity::Leak]);
    block_on(rig.agent.save_at_last());
    let all = Selection { subject: None, times: 0..=u64::MAX };
    let history = reader::read(rig.directory.path(), "worker-3", &all).unwrap();
    assert!(history.entries.iter().any(|entry| entry.event == HistoryEvent::Leak));
}

#[test]
fn the_look_that_starts_a_leak_comes_when_the_grace_ends() {
    let mut rig = Rig::new();
    rig.leak();
    let leak = reporter(&rig.agent.ledger).scan().leaks.remove(0);
    assert_eq!(leak.since.unix_seconds() - leak.claims[0].owner_died.unwrap().unix_seconds(), GRACE);
}

#[test]
fn a_call_leaves_only_once_the_state_file_has_it() {
    let mut rig = Rig::new();
    rig.leak();
    rig.agent.do_what_is_due();
    assert!(!rig.agent.followers.notifier.queues.expects_answer());
    rig.run_until(|agent| agent.followers.notifier.queues.expects_answer());
    let saved =
        StateDirectory::at(rig.directory.path(), "boot".into()).read(Time(u64::MAX)).unwrap().unwrap();
    assert_eq!(Vec::from_iter(saved.outbox.into_values().flatten()), [rig.inbox.recv().unwrap().into()]);
}

#[test]
fn a_large_state_is_not_saved_for_each_call_that_is_delivered() {
    for (rules, saves) in [(40, 39), (600, 0)] {
        let mut rig = Rig::new();
        rig.agent.senses.node.stale_rules(rules);
        rig.run_until(|agent| agent.followers.notifier.queues.expects_answer());
        let agent = &mut rig.agent;
        let mut saved = 0;
        for _ in 0..39 {
            let is_over = block_on(agent.followers.notifier.queues.attempt());
            agent.take_attempt(is_over);
            agent.do_what_is_due();
            if agent.saving.writer.is_writing() {
                saved += 1;
                block_on(agent.saving.writer.written());
                agent.do_what_is_due();
            }
        }
        assert_eq!(saved, saves);
    }
}

#[test]
fn a_disk_that_hangs_holds_a_call_up_for_two_seconds() {
    let mut rig = Rig::new();
    rig.leak();
    let due = rig.agent.do_what_is_due();
    assert!(due.since(rig.agent.senses.node.now) <= Duration::from_secs(2));
    rig.agent.senses.node.now.0 += 2000;
    rig.agent.do_what_is_due();
    assert!(rig.agent.saving.writer.is_writing() && rig.agent.followers.notifier.queues.expects_answer());
}

#[test]
fn a_question_is_not_answered_from_a_look_that_began_before_it() {
    let mut rig = Rig::new();
    rig.agent.do_what_is_due();
    rig.agent.senses.node.now.0 += 1;
    rig.agent.senses.node.publish("shop", 3, tcp(81));
    let (reply, mut answer) = oneshot::channel();
    rig.agent.take_command(Command::Ask(Query::Scan, reply));
    rig.settle();
    assert!(matches!(&*answer.try_recv().unwrap(), Answer::Scan(scan) if scan.ports_checked == 2));
}

#[test]
fn the_first_look_makes_it_ready_and_aims_the_probes() {
    let mut rig = Rig::new();
    assert!(rig.page(Page::Readiness).is_err() && rig.page(Page::Health).is_ok());
    rig.step();
    assert!(rig.page(Page::Readiness).is_ok());
    assert_eq!(rig.agent.senses.watched_exits, [rig.agent.senses.node.containers["web"].init.pid]);
}

#[test]
fn lost_events_bring_a_full_look() {
    let mut rig = Rig::new();
    rig.settle();
    rig.agent.senses.lost_events = 3;
    rig.agent.take_events();
    rig.agent.do_what_is_due();
    assert_eq!(rig.agent.senses.look.take().unwrap().depth, Depth::Full);
}

/// The unit's `MemoryMax`. It also counts the state file, which is in memory, and twice while it is replaced.
const SHIPPED_LIMIT: u64 = 192 << 20;

/// Leaks all that `fill` has set up, answers a scan while the state is saved, and frees it all.
fn peak_of_memory(fill: fn(&mut Node)) -> u64 {
    let mut rig = Rig::new();
    fill(&mut rig.agent.senses.node);
    let look_after = |rig: &mut Rig, seconds: u64| {
        let node = &mut rig.agent.senses.node;
        node.now.0 += 1000 * seconds;
        let snapshot = Snapshot { depth: Depth::Full, ..node.snapshot() };
        rig.agent.take_observations(vec![Observation::Snapshot(Box::new(snapshot))]);
    };
    look_after(&mut rig, 0);
    rig.agent.senses.node.kill("web");
    look_after(&mut rig, 1);
    look_after(&mut rig, FORWARD_GRACE);
    assert!(rig.agent.ledger.leaks().len() >= MAX_FORWARDS - 1);
    let scan = reporter(&rig.agent.ledger).scan();
    block_on(rig.agent.save_at_last());
    drop(scan);
    let file = std::fs::metadata(rig.directory.path().join("state.json")).unwrap().len();
    rig.agent.senses.node.sockets.clear();
    rig.agent.senses.node.forwards.clear();
    look_after(&mut rig, 1);
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
    let peak = 1024 * peak.unwrap().parse::<u64>().unwrap();
    println!("{} MiB resident, and a state file of {} MiB", peak >> 20, file >> 20);
    peak + 2 * file
}

/// In a process of its own, since the peak is the whole process's.
fn assert_fits(fill: fn(&mut Node)) {
    const IS_ALONE: &str = "PORTLEAK_TEST_IS_ALONE";
    if std::env::var_os(IS_ALONE).is_some() {
        assert!(peak_of_memory(fill) < SHIPPED_LIMIT);
        return;
    }
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    again.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]).env(IS_ALONE, "1");
    let output = again.output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    println!("{printed}{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && printed.contains("MiB resident"));
}

#[test]
fn the_most_stale_rules_and_sockets_fit_the_shipped_limit() {
    assert_fits(|node| {
        node.stale_rules(MAX_FORWARDS - 1);
        node.many_sockets(65_535, Origin::Host, Process::default());
    });
}

#[test]
fn the_most_leaked_sockets_fit_the_shipped_limit() {
    assert_fits(|node| {
        let web = node.containers["web"].clone();
        let survivor = node.escapee(&web);
        node.many_sockets(65_535, made_in(&web), survivor);
    });
}
