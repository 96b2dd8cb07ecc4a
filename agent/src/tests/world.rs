//! Workloads of several engines that come and go on a few ports and addresses. Some leave a leak,
//! and some only look as if they had. The world knows which.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::TestRng;

use super::node::*;
use crate::model::{
    Flows, Happening, Isolation, Mapping, Observation, Origin, Port, Process, Protocol, Proxy, Purpose, Role,
    Rule, RuleOwner, Runtime, Serves, Time,
};

pub const TICK: u64 = 500;
pub const PORTS: [Port; 7] = {
    const fn port(number: u16, protocol: Protocol) -> Port {
        Port { number, protocol }
    }
    use Protocol::{Tcp, Udp};
    [port(1, Tcp), port(2, Tcp), port(3, Tcp), port(4, Tcp), port(5, Tcp), port(5, Udp), port(6, Udp)]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// A proxy and a rule, a moment before the container.
    Docker,
    /// conmon's socket and netavark's rule.
    Podman,
    /// A rule that names a sandbox, whose namespace may wait for minutes.
    Cni,
    /// The same from an engine that is not known, with no supervisor in sight.
    UnknownEngine,
    /// A rule that names no container, and tasks that come and go in its namespace.
    Allocation,
    /// A proxy and a rule into a namespace that forwards, and never has a process.
    Ingress,
    /// On the host's network, a container shares its socket with a sandboxed process of the host.
    Keeper,
    /// One of its processes is dropped into the root's cgroup.
    Escapee,
    /// One of its processes is put under `/machine`, and stays.
    VirtualMachine,
}
use Style::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Clean { sockets_after: u64, rules_after: u64 },
    LeavesAll,
    LeavesRule,
    LeavesFlow,
}

/// One workload's use of one port, from its start until nothing of it is left.
#[derive(Clone)]
pub struct Life {
    pub port: Port,
    pub style: Style,
    pub fate: Fate,
    pub container: Container,
    pub starts: Time,
    pub dies: Time,
    pub is_dead: bool,
    pub times_announced: usize,
    /// A successor has had the very same mapping, which makes a stale rule harmless while it lives.
    pub was_adopted: bool,
    /// Beside the container's own process.
    pub holder: Option<Process>,
    pub rule: Option<Arc<Rule>>,
    socket: Option<u64>,
}

impl Life {
    pub fn is_leak(&self) -> bool {
        self.is_dead && !matches!(self.fate, Fate::Clean { .. })
    }

    pub fn mapping(&self) -> Mapping {
        self.container.mapping(self.port)
    }

    /// Whether its holder has a life of its own, whatever becomes of the container.
    pub fn holder_is_alive(&self) -> bool {
        !self.is_dead || matches!(self.style, Keeper | VirtualMachine)
    }
}

pub struct World {
    pub node: Node,
    pub dice: TestRng,
    pub lives: Vec<Life>,
    /// For the agent, which may get them late or never.
    pub events: Vec<Observation>,
    /// When something last came or went on each port.
    pub changed: [Time; PORTS.len()],
    /// The start of the last complete look that the ledger has had.
    pub last_seen_whole: Time,
}

impl World {
    pub fn roll(&mut self, sides: u64) -> u64 {
        self.dice.next_u64() % sides
    }

    pub fn step(&mut self, may_start: bool) {
        self.node.now.0 += TICK;
        for mut life in std::mem::take(&mut self.lives) {
            if self.advance(&mut life) {
                self.lives.push(life);
            }
        }
        for port in PORTS {
            let on_port: Vec<&Life> = self.lives.iter().filter(|life| life.port == port).collect();
            // A stale rule stops no bind, so a successor can start behind it.
            let is_successor =
                matches!(&on_port[..], [old] if old.fate == Fate::LeavesRule && old.times_announced > 0);
            if may_start
                && (on_port.is_empty() || is_successor)
                && self.roll(if is_successor { 60 } else { 6 }) == 0
            {
                self.begin(port, is_successor);
            }
        }
    }

    pub fn changed(&mut self, port: Port) -> &mut Time {
        &mut self.changed[PORTS.iter().position(|other| *other == port).unwrap()]
    }

    fn begin(&mut self, port: Port, is_successor: bool) {
        const STYLES: [Style; 9] =
            [Docker, Cni, Podman, UnknownEngine, Allocation, Ingress, Keeper, Escapee, VirtualMachine];
        let style = STYLES[self.roll(if is_successor { 2 } else { 9 }) as usize];
        let fate = match (self.roll(if is_successor { 1 } else { 10 }), style) {
            (1 | 2, Keeper | Escapee) | (1, Docker | Podman) => Fate::LeavesAll,
            (2, Docker | Podman | Cni | UnknownEngine | Allocation) => Fate::LeavesRule,
            (3, Docker | Cni) if port.protocol == Protocol::Udp => Fate::LeavesFlow,
            (_, VirtualMachine) => Fate::Clean { sockets_after: 100_000, rules_after: 0 },
            _ => Fate::Clean {
                sockets_after: self.roll(GRACE * 1000 - TICK),
                rules_after: self.roll(FORWARD_GRACE * 1000 - TICK),
            },
        };
        let wait = match style {
            Docker => self.roll(8),
            Cni | UnknownEngine | Allocation => self.roll(2) * self.roll(300),
            _ => 0,
        };
        let starts = Time(self.node.now.0 + TICK * wait);
        let dies = Time(
            starts.0 + TICK * (1 + self.roll(4) * self.roll(if style == Allocation { 200 } else { 60 })),
        );
        let container = self.plan_container(port, style, is_successor);
        let mut life = Life {
            port,
            style,
            fate,
            container,
            starts,
            dies,
            is_dead: false,
            times_announced: 0,
            was_adopted: false,
            holder: None,
            rule: None,
            socket: None,
        };
        self.take_port(&mut life);
        *self.changed(port) = self.node.now;
        self.advance(&mut life);
        self.lives.push(life);
    }

    /// Names and addresses are reused as soon as they are free, and a leak frees both.
    fn plan_container(&mut self, port: Port, style: Style, is_successor: bool) -> Container {
        let (subnet, runtime) = match style {
            Podman => (88, Some(Runtime::Podman)),
            Cni => (22, Some(Runtime::Containerd)),
            UnknownEngine => (22, None),
            Allocation => (26, None),
            Ingress => (18, None),
            _ => (17, Some(Runtime::Docker)),
        };
        let is_free = |address: &IpAddr| {
            !self.lives.iter().any(|life| !life.is_leak() && life.container.address == *address)
        };
        let address = (2..).map(|host| IpAddr::from([10, subnet, 0, host])).find(is_free).unwrap();
        let run = if is_successor || matches!(style, Cni | UnknownEngine | Allocation) {
            self.node.serial.into()
        } else {
            self.roll(2)
        };
        let name = format!("{port}-{style:?}-{run}");
        let container = self.node.start(&name, 0);
        self.node.containers.remove(&name);
        let published = if style == Docker { vec![port] } else { Vec::new() };
        Container { address, runtime, published, has_shim: runtime.is_some(), ..container }
    }

    fn take_port(&mut self, life: &mut Life) {
        let (node, mapping, container) = (&mut self.node, life.mapping(), life.container.clone());
        life.holder = match life.style {
            Docker | Ingress => Some(node.proxy(mapping, life.style == Docker)),
            Podman => {
                let serves = Serves::Container { id: container.id(), supervisor: None };
                Some(node.process(
                    "conmon",
                    Role::Proxy(Proxy { runtime: Runtime::Podman, serves, child_of_engine: false }),
                ))
            }
            Keeper => Some(Process {
                isolation: Some(Isolation { is_supervised: true, ..Isolation::default() }),
                ..node.process("keeper", Role::Plain)
            }),
            Escapee => Some(node.escapee(&container)),
            VirtualMachine => Some(Process { own_cgroup: own_cgroup("qemu-1"), ..node.escapee(&container) }),
            Cni | UnknownEngine | Allocation => None,
        };
        let holders: Vec<Process> = life.holder.iter().cloned().collect();
        match life.style {
            Podman => node.socket(life.port, Origin::Host, holders),
            Keeper | Escapee | VirtualMachine => {
                node.socket(life.port, made_in(&container), [holders, vec![container.process()]].concat())
            }
            _ => {}
        }
        life.socket = life.holder.as_ref().and(node.sockets.last()).map(|socket| socket.inode);

        let (mark, purpose) = match life.style {
            Docker | Podman => (None, Purpose::OneContainer),
            Ingress => (None, Purpose::Forwarding),
            Cni | UnknownEngine => (mark(&container), Purpose::Idle),
            Allocation => (Some(RuleOwner::Text(container.name.clone())), Purpose::Idle),
            Keeper | Escapee | VirtualMachine => return,
        };
        node.targets.insert(container.address, empty_network(container.netns, purpose));
        node.rule(mapping, mark);
        let mut forward = node.forwards.pop().unwrap();
        if life.style == Podman {
            forward.rule = Arc::new(Rule { maker: Some(Runtime::Podman), ..(*forward.rule).clone() });
        }
        life.rule = Some(forward.rule.clone());
        // Docker adds no rule that is there already, so the stale one becomes the successor's.
        self.lives.retain(|old| old.port != life.port || old.rule != life.rule);
        node.forwards.retain(|old| old.mapping != mapping || old.rule != forward.rule);
        node.forwards.push(forward);
        self.lives.iter_mut().for_each(|old| old.was_adopted |= old.mapping() == mapping);
    }

    /// Returns whether anything of it is left.
    fn advance(&mut self, life: &mut Life) -> bool {
        let now = self.node.now;
        if now == life.starts && life.style != Ingress {
            self.start_task(life);
        }
        // If a rule goes and its twin comes and is orphaned, all between two looks, nothing can tell.
        // And only an owner that has been seen can be named.
        let must_be_seen_after =
            if matches!(life.fate, Fate::Clean { .. }) { *self.changed(life.port) } else { life.starts };
        if now == life.dies && self.last_seen_whole < must_be_seen_after {
            life.dies.0 += TICK;
        }
        // An allocation's task is down for longer than the forward grace, and then starts again.
        let is_due_to_restart = now.0 == life.starts.0 + 5000 && life.dies.0 > now.0 + 80_000;
        if life.style == Allocation && is_due_to_restart {
            self.stop_task(life);
            life.starts = Time(now.0 + 75_000);
        }
        let Some(dead_for) = now.0.checked_sub(life.dies.0) else { return true };
        if dead_for == 0 {
            life.is_dead = true;
            self.stop_task(life);
        }
        let (has_socket, has_rule) = match life.fate {
            Fate::Clean { sockets_after, rules_after } => {
                (dead_for < sockets_after, dead_for < sockets_after.max(rules_after))
            }
            Fate::LeavesAll => (true, true),
            Fate::LeavesRule => (false, true),
            Fate::LeavesFlow => (false, false),
        };
        self.release(life, has_socket, has_rule);
        if (dead_for == 0 && life.is_leak()) || (!has_rule && !life.is_leak()) {
            self.node.targets.remove(&life.container.address);
        }
        if dead_for == 0 && life.fate == Fate::LeavesFlow {
            let mapping =
                Mapping { host: SocketAddr::from(([10, 0, 0, 1], life.port.number)), ..life.mapping() };
            self.node.flows.push(Flows { mapping, entries: 1, seconds_left: 120 });
        }
        has_rule || life.is_leak()
    }

    fn start_task(&mut self, life: &mut Life) {
        if life.style == Allocation {
            life.container.id = id_of(&format!("{}-task", self.node.serial));
        }
        if !matches!(life.style, Keeper | Escapee | VirtualMachine) {
            life.container.init = self.node.process("", Role::Plain).key;
        }
        self.node.containers.insert(life.container.name.clone(), life.container.clone());
        self.events.push(self.node.event(
            Happening::CgroupFilled,
            life.container.init.pid,
            Some(&life.container),
        ));
    }

    fn stop_task(&mut self, life: &Life) {
        if self.node.containers.contains_key(&life.container.name) {
            self.node.kill(&life.container.name);
            let tell = |happening| self.node.event(happening, life.container.init.pid, Some(&life.container));
            self.events.extend([Happening::Exit, Happening::CgroupEmptied].map(tell));
        }
    }

    pub fn release(&mut self, life: &Life, has_socket: bool, has_rule: bool) {
        let node = &mut self.node;
        let before = node.sockets.len() + node.forwards.len();
        node.sockets.retain(|socket| has_socket || Some(socket.inode) != life.socket);
        node.forwards.retain(|forward| {
            has_rule || forward.mapping != life.mapping() || Some(&forward.rule) != life.rule.as_ref()
        });
        if node.sockets.len() + node.forwards.len() < before {
            *self.changed(life.port) = self.node.now;
        }
    }
}
