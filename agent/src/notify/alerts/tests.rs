use std::path::Path;

use super::announcer::Announcer;
use super::messages::{Messenger, News};
use crate::model::{About, Announcement, Change, Leak, Role, Status, Time, Unfinished};
use crate::store::state::AlertsFile;
use crate::tests::node::*;

fn leaking(ports: u16) -> Node {
    let mut node = Node::new();
    let web = node.start("web", 2);
    let keeper = node.process("keeper", Role::Plain);
    (1..=ports).for_each(|port| node.socket(tcp(port), made_in(&web), vec![keeper.clone()]));
    node.pass(0);
    node.kill("web");
    node.pass(GRACE);
    node
}

fn file_in(directory: &Path) -> AlertsFile {
    AlertsFile::at(directory, Path::new("/run/portleak"))
}

/// Announces the changes, and returns the first message's incident and what the next agent reads.
fn announced(changes: &[Change]) -> (String, Unfinished) {
    let mut messenger = Messenger::new("worker-3".into(), &[], &[]);
    let incident = messenger.messages(changes).remove(0).incident;
    messenger.keep_calls(&Announcer::default().announce("worker-3", changes, Time(0)));
    let open = messenger.open().cloned().collect();
    let unfinished =
        Unfinished { boot_id: "boot".into(), node: "worker-3".into(), open, ..Default::default() };
    let directory = tempfile::tempdir().unwrap();
    file_in(directory.path()).save(unfinished).unwrap();
    (incident, file_in(directory.path()).read_or_set_aside())
}

#[test]
fn a_reboot_ends_every_call_and_incident_under_its_own_name() {
    let node = leaking(300);
    let (incident, earlier) = announced(&node.changes);
    let ends = earlier.settle(&mut Messenger::new("renamed".into(), &[], &[]), "next boot", Time(0));
    let summary = |call: &Announcement| {
        let About::Leak(leak) = &call.about else { panic!() };
        (call.node.to_owned(), leak.id.clone(), call.others)
    };
    let starts = Announcer::default().announce("worker-3", &node.changes, Time(0));
    assert!(ends.announcements.iter().map(summary).eq(starts.iter().map(summary)));
    assert!(ends.announcements.iter().all(|call| call.status == Status::Resolved));
    let [over] = &ends.messages[..] else { panic!() };
    assert_eq!((over.news, &over.incident), (News::Over, &incident));
    assert_eq!(
        over.text,
        "Ports 1-300/tcp on worker-3 are no longer leaked by container web. The node has been rebooted."
    );
}

#[test]
fn an_incident_keeps_its_key_when_its_owner_becomes_known_before_a_restart() {
    let leak = leaking(1).scan().leaks.remove(0);
    let nameless = Leak { owner: None, ..leak.clone() };
    let (incident, earlier) = announced(&[Change::LeakStarted(Box::new(nameless))]);
    let mut messenger = Messenger::new("worker-3".into(), std::slice::from_ref(&leak), &[]);
    let ends = earlier.settle(&mut messenger, "boot", Time(0));
    assert!(ends.announcements.is_empty() && ends.messages.is_empty());
    assert_eq!(messenger.messages(&[Change::LeakEnded(Box::new(leak))])[0].incident, incident);
}

/// The text stands for the files that users have, so it is never rewritten.
#[test]
fn an_alerts_file_of_format_1_opens_whole_and_a_damaged_one_is_set_aside() {
    const TEXT: &str = include_str!("alerts-1.json");
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("alerts-1-2c3ac9ecd6fc910f.json");
    std::fs::write(&path, TEXT).unwrap();
    let earlier = file_in(directory.path()).read_or_set_aside();
    assert_eq!(earlier.outbox["0123456789abcdef"], ["{}".into()]);
    let ends = earlier.settle(&mut Messenger::new("worker-3".into(), &[], &[]), "next boot", Time(0));
    assert_eq!((ends.announcements.len(), ends.messages.len()), (2, 2));
    file_in(directory.path()).save(Unfinished::default()).unwrap();
    assert!(!path.exists());

    std::fs::write(&path, &TEXT[..100]).unwrap();
    assert!(file_in(directory.path()).read_or_set_aside().is_empty());
    assert!(path.with_extension("set-aside").exists());
}
