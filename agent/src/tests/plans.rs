use super::node::*;
use crate::model::{
    Account, Change, Completeness, Observation, Operation, Origin, Process, Role, Runtime, Step, Subject,
};

#[test]
fn only_a_confirmed_leak_has_a_plan() {
    let mut node = Node::new();
    node.publish("web", 2, tcp(80));
    node.pass(1);
    assert!(node.refusal("80").contains("its owner is alive"));
    assert!(node.refusal("81").contains("nothing to reclaim"));
    node.kill("web");
    node.pass(1);
    assert!(node.refusal("80").contains("the grace has 9 s to go"));
    node.pass(GRACE);
    let actions: Vec<String> = node.plan("80").steps.into_iter().map(|step| step.action).collect();
    assert_eq!(
        actions,
        [
            "delete the rule in iptables nat DOCKER that forwards 0.0.0.0:80 to 172.17.0.2:80",
            "end docker-proxy 102"
        ]
    );
    assert_eq!(node.plans(Subject::Container("web".into())), [node.plan("80")]);
}

#[test]
fn some_holders_are_never_signalled() {
    for (role, reason) in [
        (Role::Plain, "only received the socket"),
        (Role::ServiceManager, "is the service manager"),
        (Role::Daemon(Runtime::Docker), "the engine's daemon"),
    ] {
        let mut node = Node::new();
        let (web, holder) = (node.start("web", 2), node.process("holder", role));
        let survivor = node.escapee(&web);
        node.socket(tcp(80), made_in(&web), vec![survivor, holder]);
        node.pass(1);
        node.kill("web");
        node.pass(GRACE);
        assert!(node.refusal("80").contains(reason), "{}", node.refusal("80"));
        assert_only_words_are_advised(&node);
    }
}

fn assert_only_words_are_advised(node: &Node) {
    let remedy = node.scan().leaks.remove(0).remedy;
    assert!(!remedy.reclaimable && remedy.by_hand.is_empty());
    assert_eq!(remedy.commands, ["portleak reclaim 80/tcp"]);
}

/// Port 80 is leaked by a process that has outlived `web`.
fn with_survivor() -> (Node, Process) {
    let mut node = Node::new();
    let web = node.start("web", 2);
    let survivor = node.escapee(&web);
    node.socket(tcp(80), made_in(&web), vec![survivor.clone()]);
    node.pass(1);
    node.kill("web");
    node.pass(GRACE);
    (node, survivor)
}

#[test]
fn a_survivor_that_also_serves_a_healthy_port_is_left_alone() {
    for way in ["shared with a container", "shared with a service", "ignored"] {
        let (mut node, survivor) = with_survivor();
        let other = match way {
            "shared with a container" => node.start("live", 3).process(),
            "shared with a service" => Process { own_cgroup: own_cgroup("vm"), ..survivor.clone() },
            _ => survivor.clone(),
        };
        if way == "ignored" {
            node.ignore(81);
        }
        node.socket(tcp(81), Origin::Host, vec![survivor, other]);
        node.pass(GRACE);
        assert!(node.refusal("80").contains("also serves 81/tcp, which is healthy"), "{way}");
        assert_only_words_are_advised(&node);
    }
}

#[test]
fn an_alert_advises_only_the_command_that_judges_anew() {
    let (node, survivor) = with_survivor();
    let Some(Change::LeakStarted(leak)) = node.changes.last() else { panic!() };
    assert_eq!(leak.remedy.commands, ["portleak reclaim 80/tcp --yes"]);
    assert!(leak.remedy.by_hand.is_empty());
    assert_eq!(node.scan().leaks[0].remedy.by_hand, [format!("kill -KILL {}", survivor.key.pid)]);
}

#[test]
fn a_look_that_is_stale_or_incomplete_gives_no_plan() {
    let (mut node, _) = with_survivor();
    node.now.0 += 1;
    assert!(node.refusal("80").contains("the look is stuck"));
    let whole = node.complete;
    for complete in [
        Completeness { processes: false, ..whole },
        Completeness { sockets: false, ..whole },
        Completeness { forwards: false, ..whole },
    ] {
        node.complete = complete;
        node.pass(1);
        assert!(node.refusal("80").contains("not complete"));
        assert_only_words_are_advised(&node);
    }
    node.complete = whole;
    node.pass(1);
    assert_eq!(node.plan("80").steps.len(), 1);
}

#[test]
fn an_address_narrows_the_plan() {
    let (mut node, _) = with_survivor();
    let healthy = node.process("healthy", Role::Plain);
    node.socket(tcp(80), Origin::Host, vec![healthy]);
    node.sockets[1].address = "127.0.0.1:80".parse().unwrap();
    for leaked in ["127.0.0.2:80", "[::]:80"] {
        node.sockets[0].address = leaked.parse().unwrap();
        node.pass(GRACE);
        assert!(node.refusal("127.0.0.1:80").contains("it is no leak: healthy"));
        assert!(
            ["127.0.0.2:80", "0.0.0.0:80", "80"].iter().all(|subject| node.plan(subject).steps.len() == 1)
        );
    }
}

#[test]
fn a_users_container_costs_no_other_user_a_process() {
    for (user, is_ended) in [(1000, true), (1001, false), (0, false)] {
        for is_watched in [true, false] {
            let mut node = Node::new();
            let fake = node.start("fake", 2);
            let holder = Process { account: Some(Account { uid: user, user }), ..node.escapee(&fake) };
            node.socket(tcp(80), made_in(&fake), vec![holder]);
            node.sockets[0].uid = Some(1000);
            if is_watched {
                let mut snapshot = node.snapshot();
                std::sync::Arc::make_mut(&mut snapshot.containers).values_mut().next().unwrap().user =
                    Some(1000);
                node.tell(Observation::Snapshot(Box::new(snapshot)));
            }
            node.kill("fake");
            node.pass(GRACE);
            assert_eq!((node.leaks().len(), node.plan("80").refusal.is_none()), (1, is_ended));
        }
    }
}

#[test]
fn a_forward_to_a_live_container_is_not_deleted_without_a_witness() {
    let mut node = Node::new();
    let web = node.start("web", 2);
    node.rule(web.mapping(tcp(80)), None);
    node.pass(GRACE);
    assert_eq!(node.leaks(), ["80 stale_forward ? >web"]);
    assert!(node.refusal("80").contains("nobody saw its owner die"));
    assert_only_words_are_advised(&node);
}

#[test]
fn a_stale_rule_is_deleted_and_the_live_one_beside_it_is_not() {
    let mut node = Node::new();
    let old = node.publish("old", 2, tcp(80));
    node.pass(1);
    node.kill("old");
    node.close(tcp(80));
    node.publish("new", 3, tcp(80));
    node.pass(FORWARD_GRACE);
    let [Step { operation: Operation::DeleteRule(forward), .. }] = &node.plan("80").steps[..] else {
        panic!()
    };
    assert_eq!(forward.mapping, old.mapping(tcp(80)));
}
