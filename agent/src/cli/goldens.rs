//! What every command and the webhook say about fixed nodes, held against `tests/golden`.
//! `UPDATE_GOLDEN=1 cargo test` rewrites the files.

use std::time::{Duration, UNIX_EPOCH};

use clap::CommandFactory;
use serde::Serialize;

use super::args;
use super::doctor::diagnose;
use super::screen::Screen;
use crate::daemon::answers::reporter;
use crate::model::{
    Answer, Call, Connection, Detail, Done, Happening, Holder, Observation, Plan, PortFacts, Protocol, Query,
    Reclaimed, WatchLine, planned,
};
use crate::notify::alerts::announcer::Announcer;
use crate::report::show::reclaim::{self as output, show_done};
use crate::report::show::{doctor, history, ports, scan, watch, why};
use crate::serve::watch::{Filter, Watchers, subscription};
use crate::store::history::reader::{self, Selection};
use crate::tests::node::*;
use crate::tests::nodes::*;

fn check(name: &str, text: &str) {
    let path = format!("{}/tests/golden/{name}", env!("CARGO_MANIFEST_DIR"));
    if std::env::var_os("UPDATE_GOLDEN").is_some() {
        std::fs::write(&path, text).unwrap();
    }
    let golden = std::fs::read_to_string(path).unwrap();
    golden.lines().zip(text.lines()).for_each(|(golden, line)| assert_eq!(golden, line, "in {name}"));
    assert_eq!(golden, text);
}

/// The text of each command, and a line of its JSON with the name of its schema.
struct Transcript {
    screen: Screen,
    json: String,
}

impl Transcript {
    fn add<T: Serialize>(
        &mut self,
        command: &str,
        schema: &str,
        report: &T,
        show: impl FnOnce(&mut Screen, &T),
    ) {
        self.screen.text += &format!("\n$ {command}\n");
        show(&mut self.screen, report);
        self.json += &format!("[{command:?},{schema:?},{}]\n", serde_json::to_string(report).unwrap());
    }

    fn explain(&mut self, node: &Node, word: &str, connections: Vec<Connection>) {
        let subject = super::subject::parse(&[word.to_owned()]).unwrap().0;
        let facts = PortFacts { connections, ..PortFacts::default() };
        match node.ask(&Query::Why { subject: subject.clone(), facts }) {
            Answer::Why(found, notes) => {
                self.add(&format!("why {word}"), "Story", &found, |screen, found| {
                    why::show(screen, found, &notes)
                })
            }
            other => self.screen.text += &format!("\n$ why {word}\n{other:?}\n"),
        }
        let Answer::Plans { node, plans } =
            node.ask(&Query::Plan { subject: subject.clone(), begun: Vec::new(), automatic: None })
        else {
            panic!()
        };
        let show =
            |screen: &mut Screen, report: &Reclaimed| output::show_plans(screen, report, &subject, false);
        self.add(&format!("reclaim {word}"), "Reclaimed", &planned(node, &plans), show);
    }

    fn reclaim(&mut self, node: &Node, plan: &Plan) {
        let mut report = planned(node.ledger.node().into(), std::slice::from_ref(plan));
        let done = Done { what: "deleted the rule".into(), restore_command: Some("iptables -A".into()) };
        report.ports[0].done.push(done);
        self.add(&format!("reclaim {} --yes", plan.port), "Reclaimed", &report, |screen, report| {
            show_done(screen, &report.ports[0].done[0]);
            output::show_result(screen, report);
        });
    }

    fn watch(&mut self, node: &Node) {
        let (mut watchers, (subscriber, mut feed)) = (Watchers::default(), subscription(Filter::default()));
        watchers.add(subscriber);
        let address = "[::]:80".parse().unwrap();
        for (call, errno) in
            [(Call::Bind, Some(libc::EADDRINUSE)), (Call::Listen, None), (Call::Release, None)]
        {
            let Observation::Event(event) =
                node.event(Happening::Socket { call, protocol: Protocol::Tcp, address, errno }, 7, None)
            else {
                panic!()
            };
            watchers.tell_event(&event, reporter(&node.ledger), node.ledger.now());
        }
        node.changes.iter().for_each(|change| watchers.tell_change(change));
        watchers.tell_loss(3);
        drop(watchers);
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        while let Some(line) = runtime.block_on(feed.next()) {
            self.add(
                "watch",
                "WatchLine",
                &WatchLine { time: "2026-03-01T10:15:00Z".parse().unwrap(), ..line },
                watch::show,
            );
        }
    }
}

fn transcribe(name: &str, node: &Node, words: &[&str]) {
    let now = UNIX_EPOCH + Duration::from_millis(node.snapshot().started.unix_millis);
    let mut out = Transcript { screen: Screen::plain(now), json: String::new() };
    let answers = [Query::Scan, Query::Ports { patterns: Vec::new(), detail: Detail::Usual }, Query::Health]
        .map(|query| node.ask(&query));
    let [Answer::Scan(found), Answer::Ports(taken), Answer::Health { node: host, sources }] = answers else {
        panic!()
    };
    out.add("scan", "Scan", &found, scan::show);
    out.add("ports", "Ports", &taken, ports::show);
    out.add("doctor", "Diagnosis", &diagnose(host, sources.into_iter()), doctor::show);
    let mut taken: Vec<String> = taken.ports.iter().map(|claim| claim.port.to_string()).collect();
    taken.dedup();
    for word in taken.iter().map(String::as_str).chain(words.iter().copied()) {
        out.explain(node, word, Vec::new());
    }
    for seconds_left in [None, Some(41)] {
        let (local, peer) = ("10.0.0.1:999".parse().unwrap(), "10.0.0.9:443".parse().unwrap());
        let (state, holders) = ("ESTAB".into(), vec![Holder { pid: 5, comm: "curl".into(), unit: None }]);
        out.explain(
            node,
            "999",
            vec![Connection {
                protocol: Protocol::Tcp,
                local,
                peer,
                state,
                seconds_left,
                holders,
                accepted: Some(false),
                reusable: Some(false),
            }],
        );
    }
    for leak in found.leaks.iter().filter(|leak| leak.remedy.reclaimable) {
        out.reclaim(node, &node.plan(&leak.key().to_string()));
    }
    out.watch(node);
    for call in Announcer::default().announce(node.ledger.node(), &node.changes, node.now) {
        out.add("webhook", "Announcement", &call, |screen, call| screen.text += &format!("{}\n", call.text));
    }
    check(&format!("{name}.txt"), &out.screen.text);
    check(&format!("{name}.jsonl"), &out.json);
}

#[test]
fn every_output_is_as_in_its_golden_file() {
    transcribe("troubled", &troubled_node(), &["83", "web", "shop", "tidy", "shpo", "80-85,8106", "90,91"]);
    transcribe("healthy", &healthy_node(), &["99", "127.0.0.1:3", "shop"]);
    transcribe("unclear", &unclear_node(), &["99", "dead"]);
    transcribe("unreachable", &unreachable_node(), &["vault"]);
}

#[test]
fn the_help_is_as_in_its_golden_file() {
    let mut program = args::Cli::command().term_width(100);
    program.build();
    let commands = [program.clone()].into_iter().chain(program.get_subcommands().cloned());
    let pages = Vec::from_iter(commands.map(|mut command| command.render_help().to_string()));
    check("help.txt", &pages.join("\n"));
    pages.iter().for_each(|page| assert!(page.lines().count() <= 30, "this is over one screen:\n{page}"));
}

#[test]
fn the_history_is_as_in_its_golden_file() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(
        directory.path().join("history-1-1.jsonl"),
        include_bytes!("../../tests/golden/history-1.jsonl"),
    )
    .unwrap();
    let timeline =
        reader::read(directory.path(), "worker-3", &Selection { subject: None, times: 0..=u64::MAX })
            .unwrap();
    let mut screen = Screen::plain(UNIX_EPOCH);
    history::show(&mut screen, &timeline, "every port", 40, &chrono::Utc);
    check("history.txt", &(screen.text + &serde_json::to_string(&timeline).unwrap() + "\n"));
}
