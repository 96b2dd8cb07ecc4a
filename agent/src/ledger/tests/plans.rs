use super::node::*;
use crate::model::*;

fn plan(node: &Node, port: u16) -> Plan {
    node.ledger.plans(&Subject::Port(tcp(port).into())).remove(0)
}

fn refusal(node: &Node, port: u16) -> String {
    let plan = plan(node, port);
    assert!(plan.steps.is_empty());
    plan.refusal.unwrap().reason
}

#[test]
fn only_a_confirmed_leak_has_a_plan() {
    let mut node = Node::new();
    node.publish("web", 2, tcp(80));
    node.pass(1);
    assert!(refusal(&node, 80).contains("its owner is alive"));
    assert!(refusal(&node, 81).contains("nothing to reclaim"));
    node.kill("web");
    node.pass(1);
    assert!(refusal(&node, 80).contains("the grace has 9 s to go"));
    node.pass(GRACE);
    let actions: Vec<String> = plan(&node, 80).steps.into_iter().map(|step| step.action).collect();
    assert_eq!(
        actions,
        [
            "delete the rule in iptables nat DOCKER that forwards 0.0.0.0:80 to 172.17.0.2:80",
            "end docker-proxy 102"
        ]
    );
    assert_eq!(node.ledger.plans(&Subject::Container("web".into())), [plan(&node, 80)]);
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
        let survivor = Process { isolated: true, ..node.process("survivor", Role::Plain) };
        node.socket(tcp(80), made_in(&web), vec![survivor, holder]);
        node.pass(1);
        node.kill("web");
        node.pass(GRACE);
        assert!(refusal(&node, 80).contains(reason), "{}", refusal(&node, 80));
        assert!(!node.ledger.scan().leaks[0].remedy.reclaimable);
    }
}

#[test]
fn a_process_that_also_serves_a_live_container_is_left_alone() {
    let mut node = Node::new();
    let (dead, live) = (node.start("dead", 2), node.start("live", 3));
    let shared = Process { isolated: true, ..node.process("shared", Role::Plain) };
    node.socket(tcp(80), made_in(&dead), vec![shared.clone()]);
    node.socket(tcp(81), made_in(&live), vec![shared]);
    node.pass(1);
    node.kill("dead");
    node.pass(GRACE);
    assert!(refusal(&node, 80).contains("also serves 81/tcp"));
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
    let [Step { operation: Operation::DeleteRule(forward), .. }] = &plan(&node, 80).steps[..] else {
        panic!()
    };
    assert_eq!(forward.mapping, old.mapping(tcp(80)));
}
