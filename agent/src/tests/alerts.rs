use super::node::*;
use crate::model::{Harm, Role};
use crate::notify::alerts::announcer::Announcer;
use crate::notify::alerts::formats::Format;
use crate::notify::alerts::messages::{Messenger, News};

#[test]
fn each_harm_is_announced_once_also_over_a_restart() {
    let mut node = Node::new();
    node.publish("web", 2, tcp(80));
    node.pass(2);
    node.kill("web");
    node.pass(GRACE);
    for _ in 0..2 {
        node.fail_to_bind(tcp(80));
        node.restart_agent();
        node.pass(2);
    }
    node.start("payroll", 2);
    node.pass(5);
    let calls = Announcer::default().announce("worker-3", &node.changes, node.now);
    assert_eq!(
        Vec::from_iter(calls.iter().map(|call| call.update)),
        [None, Some(Harm::Blocking), Some(Harm::Misrouting)]
    );
}

#[test]
fn one_containers_ports_are_one_incident_until_the_last_is_free() {
    let (mut node, mut messenger) = (Node::new(), Messenger::new("worker-3".into(), &[], &[]));
    let (web, keeper) = (node.start("<!here> @everyone ```[a](b)&", 2), node.process("keeper", Role::Plain));
    [80, 81, 443, 8080, 9000]
        .into_iter()
        .for_each(|port| node.socket(tcp(port), made_in(&web), vec![keeper.clone()]));
    node.pass(0);
    node.kill(&web.name);
    node.pass(GRACE);
    let [begun] = &messenger.messages(&std::mem::take(&mut node.changes))[..] else { panic!() };
    assert!(begun.text.starts_with("Ports 80-81/tcp, 443/tcp, 8080/tcp, 9000/tcp on worker-3 are leaked"));

    let body = |format: Format| format.body(begun).unwrap();
    assert!(body(Format::Slack)["text"].as_str().unwrap().contains("‹!here› @everyone ```[a](b)&amp;"));
    assert_eq!(body(Format::Discord)["content"].as_str().unwrap().matches("```").count(), 2);
    assert_eq!(body(Format::Discord)["allowed_mentions"]["parse"], serde_json::json!([]));
    assert_eq!(body(Format::Teams)["attachments"][0]["content"]["body"][0]["inlines"][0]["text"], begun.text);

    messenger = Messenger::new("worker-3".into(), &node.scan().leaks, &[]);
    let mut messages = Vec::new();
    while node.sockets.pop().is_some() {
        assert_eq!(messages, []);
        node.pass(1);
        messages = messenger.messages(&std::mem::take(&mut node.changes));
    }
    let [over] = &messages[..] else { panic!() };
    assert!(over.news == News::Over && over.text.starts_with("Ports 80-81/tcp, 443/tcp, 8080/tcp, 9000/tcp"));
    assert_eq!(Format::PagerDuty.body(over).unwrap()["dedup_key"], body(Format::PagerDuty)["dedup_key"]);
}
