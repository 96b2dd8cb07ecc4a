//! The nodes that the golden files are made from.

use std::sync::Arc;

use super::node::*;
use crate::model::{
    Api, Flows, Health, Keeper, Kept, Observation, Origin, Owner, Problem, Process, Proxy, Purpose, Role,
    RuleOwner, Runtime, Serves, Target, Tunnel, TunnelDevice, source,
};

/// A leak of each type of claim, a live container, a leak that has ended and a clean release.
pub fn troubled_node() -> Node {
    let (mut node, udp) = (Node::new(), udp(53));
    let (gateway, dns) = (node.start("gateway", 9), node.publish("dns", 3, udp));
    let holder = node.process("a\"b\\c\nd\x1b[2J", Role::Plain);
    node.socket(tcp(8106), made_in(&gateway), vec![holder]);
    for (name, host, port) in [("web", 2, 80), ("shop", 4, 81), ("tidy", 5, 82), ("mended", 6, 83)] {
        node.publish(name, host, tcp(port));
    }
    node.pass(5);
    ["web", "gateway", "dns", "tidy", "mended"].into_iter().for_each(|name| node.kill(name));
    node.free(udp);
    node.flows.push(Flows { mapping: dns.mapping(udp), entries: 2, seconds_left: 30 });
    node.pass(2);
    node.free(tcp(82));
    node.start("payroll", 2);
    node.pass(FORWARD_GRACE + 5);
    node.free(tcp(83));
    node.fail_to_bind(tcp(80));
    node.tell_health(Api::Docker, Err(Problem::without_fix("no answer in 5 s")));
    node.tell(Observation::Health(Health::new(source::NAT, Ok(String::new()))));
    node.pass(1);
    node
}

/// Ports from 1 to 13 that are taken in every way that is no leak.
pub fn healthy_node() -> Node {
    let mut node = Node::new();
    let (shop, manager) = (node.publish("shop", 2, tcp(1)), node.start("manager", 3));
    let sshd = Process { unit: Some("ssh.service".into()), ..node.process("sshd", Role::Plain) };
    let machine = Process { own_cgroup: own_cgroup("qemu-1"), ..node.escapee(&manager) };
    let workers = (0..5).map(|_| node.process("worker", Role::Plain)).collect();
    let (systemd, agent) =
        (node.process("systemd", Role::ServiceManager), node.process("portleak", Role::Observer));
    for (port, origin, holders) in [
        (2, made_in(&shop), vec![shop.process()]),
        (3, Origin::Host, vec![sshd]),
        (4, made_in(&manager), vec![machine]),
        (5, Origin::Host, vec![systemd]),
        (6, Origin::Kernel, vec![]),
        (7, Origin::Host, vec![agent]),
        (8, Origin::Host, vec![]),
        (9, Origin::Host, workers),
    ] {
        node.socket(tcp(port), origin, holders);
    }
    node.sockets.last_mut().unwrap().listening = false;
    let targets = [
        empty_network(7, Purpose::Forwarding),
        empty_network(8, Purpose::Idle),
        Target::OnHost,
        Target::OtherMachine,
    ];
    for (host, target) in (10..).zip(targets) {
        let to = Container { address: [10, 0, 0, host].into(), ..shop.clone() };
        node.rule(to.mapping(tcp(host.into())), (host == 11).then(|| RuleOwner::Text("allocation".into())));
        node.targets.insert(to.address, target);
    }
    node.pass(2);
    node.kill("manager");
    node.fail_to_bind(tcp(3));
    node.tell_health(Api::Docker, Ok("2 containers"));
    node.pass(2);
    node
}

/// Ports from 1 to 13 that are leaked, releasing, ignored or unknown, each for a reason of its own.
pub fn unclear_node() -> Node {
    let mut node = Node::new();
    node.ignore(9);
    let (old, dead) = (node.publish("old", 2, tcp(1)), node.start("dead", 3));
    node.close(tcp(1));
    let cart = Container { published: vec![tcp(2)], ..node.start("cart", 4) };
    let pod = Container { runtime: Some(Runtime::Podman), ..node.start("pod", 5) };
    node.containers.extend([("cart".into(), cart), ("pod".into(), pod.clone())]);
    let dockerd = Process {
        stopped: true,
        unit: Some("docker.service".into()),
        ..node.process("dockerd", Role::Daemon(Runtime::Docker))
    };
    let mut proxy = |comm, serves| {
        node.process(comm, Role::Proxy(Proxy { runtime: Runtime::Podman, serves, child_of_engine: false }))
    };
    let conmon = proxy("conmon", Serves::Container { id: pod.id(), supervisor: None });
    let (pasta, rootlessport) = (proxy("pasta", Serves::Nobody), proxy("rootlessport", Serves::Unreadable));
    let (survivor, shared) = (Process { stopped: true, ..node.escapee(&dead) }, node.escapee(&dead));
    let (systemd, keeper) =
        (node.process("systemd", Role::ServiceManager), node.process("keeper", Role::Plain));
    for (port, origin, holders) in [
        (2, Origin::Host, vec![dockerd]),
        (3, Origin::Host, vec![conmon]),
        (4, Origin::Host, vec![pasta]),
        (5, Origin::Host, vec![rootlessport]),
        (6, made_in(&dead), vec![survivor.clone()]),
        (7, made_in(&dead), vec![survivor]),
        (8, made_in(&dead), vec![shared.clone()]),
        (9, made_in(&dead), vec![shared]),
        (10, made_in(&dead), vec![]),
        (11, made_in(&dead), vec![systemd]),
        (12, Origin::RemovedCgroup, vec![keeper]),
    ] {
        node.socket(tcp(port), origin, holders);
    }
    node.publish("late", 6, tcp(13));
    node.pass(2);
    node.kill(&old.name);
    node.publish("new", 7, tcp(1));
    node.pass(1);
    node.docker_answers = false;
    ["dead", "cart", "pod"].into_iter().for_each(|name| node.kill(name));
    node.pass(FORWARD_GRACE);
    node.kill("late");
    let unreadable = (1..=5).map(|number| format!("rule {number} is not understood")).collect();
    node.tell(Observation::Health(Health { unreadable, ..Health::new(source::NAT, Ok(String::new())) }));
    node.tell_health(Api::Cri, Err(Problem::new("its daemon is not running", "start it")));
    node.pass(3);
    node
}

/// Ports from 1 to 8 that do not work, or seem not to, where no plain socket or rule was left behind.
pub fn unreachable_node() -> Node {
    let mut node = Node::new();
    let dockerd = node.start_dockerd();
    let portal = node.publish("portal", 2, tcp(1));
    node.record(&portal, Some(Kept::Sandbox));
    node.publish_through(&dockerd, "vault", 3, tcp(2));
    node.publish_through(&dockerd, "syslog", 4, udp(3));
    node.publish("phoenix", 5, tcp(4));
    let (pod, plugin) = (node.start("pod", 6), node.start("plugin", 7));
    node.rule(pod.mapping(tcp(5)), mark(&pod));
    Arc::make_mut(&mut node.forwards.last_mut().unwrap().rule).keeper = Some(Keeper::Cilium);
    let child =
        Process { is_stray: true, unit: Some("cron.service".into()), ..node.process("sleep", Role::Plain) };
    node.socket(tcp(6), Origin::Host, vec![child]);
    node.socket(udp(7), Origin::Kernel, Vec::new());
    let device = Some(TunnelDevice { kind: "VXLAN", name: "flannel.1".into(), is_certain: true });
    let maker = Some(Owner::new(plugin.id(), None));
    node.sockets.last_mut().unwrap().tunnel = Some(Arc::new(Tunnel { device, maker }));
    let allocation = RuleOwner::Text("5b4d3a1c-8f0e-4c57-9a66-0d2e7f1b9c34".into());
    node.rule(Container { address: [172, 26, 64, 2].into(), ..pod }.mapping(tcp(8)), Some(allocation));
    node.pass(2);

    ["portal", "phoenix", "pod", "plugin"].into_iter().for_each(|name| node.kill(name));
    node.free(tcp(1));
    node.record(&portal, Some(Kept::Binding));
    node.forwards.retain(|forward| forward.mapping.first_port() != tcp(2));
    node.leave_untranslated(udp(3));
    node.close(tcp(4));
    node.pass(1);
    node.publish("phoenix", 8, tcp(4));
    node.pass(FORWARD_GRACE + 5);
    node
}
