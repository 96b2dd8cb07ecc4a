//! Containers come and go on a few ports and addresses, and some leave a leak. Events are dropped,
//! delayed and so shuffled; looks arrive late or incomplete; Docker hangs; the agent restarts.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::node::*;
use crate::model::*;

const TICK: u64 = 500;
const PORTS: u16 = 6;

#[derive(Clone, Copy, Debug)]
enum Fate {
    Clean { sockets_after: u64, rules_after: u64 },
    Leaks { socket: bool },
}

/// One container's use of one port, from its start until the port is free again.
struct Life {
    container: Container,
    dies: Time,
    fate: Fate,
    times_announced: usize,
}

struct Simulation {
    node: Node,
    dice: TestRng,
    lives: BTreeMap<u16, Life>,
    /// With the time at which each arrives.
    in_transit: Vec<(Time, Observation)>,
    looking_until: Time,
    last_look: Time,
    /// The start of the last complete look that the ledger has had.
    last_seen_whole: Time,
    freed: BTreeMap<u16, Time>,
    has_faults: bool,
    docker_may_hang: bool,
}

impl Simulation {
    fn roll(&mut self, sides: u64) -> u64 {
        self.dice.next_u64() % sides
    }

    fn send(&mut self, event: Observation) {
        let delay = self.roll(4) * self.roll(2000);
        if self.roll(4) > 0 {
            self.in_transit.push((Time(self.node.now.0 + delay), event));
        }
    }

    fn start_container(&mut self, port: u16) {
        // Names and addresses are reused as soon as they are free, as an engine does it.
        let name = format!("c{port}-{}", self.roll(2));
        let is_taken = |host: &u8| {
            self.node
                .containers
                .values()
                .any(|other| other.address == std::net::IpAddr::from([172, 17, 0, *host]))
        };
        let host = (2..).find(|host| !is_taken(host)).unwrap();
        let (style, leaks) = (self.roll(3), self.roll(8) == 0);
        let container =
            if style == 0 { self.node.publish(&name, host, tcp(port)) } else { self.node.start(&name, host) };
        if style == 1 {
            self.node
                .rule(container.mapping(tcp(port)), Some(RuleOwner::ContainerId(container.id().to_string())));
        } else if style == 2 {
            let keeper = self.node.process("keeper", Role::Plain);
            self.node.socket(tcp(port), made_in(&container), vec![container.process(), keeper]);
        }
        let fate = match leaks {
            true => Fate::Leaks { socket: style == 2 || self.roll(2) == 0 },
            false => Fate::Clean {
                sockets_after: self.roll(GRACE * 1000 - TICK),
                rules_after: self.roll(FORWARD_GRACE * 1000 - TICK),
            },
        };
        self.send(self.node.event(Happening::CgroupFilled, container.init.pid, Some(&container)));
        let dies = Time(self.node.now.0 + TICK * (1 + self.roll(4) * self.roll(60)));
        self.lives.insert(port, Life { container, dies, fate, times_announced: 0 });
    }

    fn move_world(&mut self, may_start: bool) {
        for port in 1..=PORTS {
            let now = self.node.now;
            // If a rule goes and its twin comes and is orphaned, all between two looks, nothing can tell.
            let is_unseen = self.freed.get(&port).is_some_and(|freed| self.last_seen_whole < *freed);
            if let Some(life) = self.lives.get_mut(&port).filter(|life| life.dies == now && is_unseen) {
                life.dies.0 += TICK;
            }
            let Some(life) = self.lives.get(&port) else {
                if may_start && self.roll(6) == 0 {
                    self.start_container(port);
                }
                continue;
            };
            let (container, fate, Some(dead_for)) =
                (life.container.clone(), life.fate, now.0.checked_sub(life.dies.0))
            else {
                continue;
            };
            if dead_for == 0 {
                self.node.kill(&container.name);
                for happening in [Happening::Exit, Happening::CgroupEmptied] {
                    self.send(self.node.event(happening, container.init.pid, Some(&container)));
                }
            }
            match fate {
                Fate::Clean { sockets_after, rules_after } if dead_for >= sockets_after.max(rules_after) => {
                    self.node.free(tcp(port));
                    self.lives.remove(&port);
                    self.freed.insert(port, now);
                }
                Fate::Clean { sockets_after, .. } if dead_for >= sockets_after => self.node.close(tcp(port)),
                Fate::Leaks { socket: false } => self.node.close(tcp(port)),
                _ => {}
            }
        }
    }

    fn run_agent(&mut self) {
        let now = self.node.now;
        if self.has_faults && self.roll(300) == 0 {
            self.node.restart_agent();
            self.in_transit.clear();
        }
        if self.roll(60) == 0 || !self.has_faults {
            self.node.docker_answers = !(self.has_faults && self.docker_may_hang && self.roll(2) == 0);
        }
        self.in_transit.sort_by_key(|(arrives, _)| *arrives);
        for (_, observation) in
            self.in_transit.extract_if(.., |(arrives, _)| *arrives <= now).collect::<Vec<_>>()
        {
            if let Observation::Snapshot(snapshot) = &observation
                && snapshot.complete == Node::new().complete
            {
                self.last_seen_whole = snapshot.started.time;
            }
            self.node.tell(observation);
        }
        let ledger = &self.node.ledger;
        let due = [ledger.next_look(), ledger.next_deadline(), Some(Time(self.last_look.0 + 15_000))]
            .into_iter()
            .flatten()
            .min();
        if due <= Some(now) && self.looking_until < now {
            let mut works = || !(self.has_faults && self.roll(12) == 0);
            self.node.complete =
                Completeness { processes: works(), sockets: works(), forwards: works(), flows: true };
            (self.last_look, self.looking_until) = (now, Time(now.0 + self.roll(1500)));
            self.in_transit.push((self.looking_until, Observation::Snapshot(Box::new(self.node.snapshot()))));
            if self.node.docker_answers {
                let arrives = Time(self.looking_until.0 + self.roll(1500));
                self.in_transit.push((arrives, Observation::Report(self.node.report())));
            }
        }
    }

    fn check_announcements(&mut self) {
        for change in std::mem::take(&mut self.node.changes) {
            match change {
                Change::LeakStarted(leak) => {
                    let life =
                        self.lives.get_mut(&leak.port).filter(|life| matches!(life.fate, Fate::Leaks { .. }));
                    let life =
                        life.unwrap_or_else(|| panic!("a false alarm at {:?}: {leak:?}", self.node.now));
                    assert!(self.node.now.0 >= life.dies.0 + GRACE * 1000, "too early: {leak:?}");
                    life.times_announced += 1;
                }
                Change::LeakEnded(leak) => {
                    assert!(!self.lives.contains_key(&leak.port), "ended while it lasts: {leak:?}")
                }
                _ => {}
            }
        }
    }

    fn run(&mut self, seconds: u64, may_start: bool) {
        for _ in 0..seconds * 1000 / TICK {
            self.node.now.0 += TICK;
            self.move_world(may_start);
            self.run_agent();
            self.check_announcements();
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: crate::fuzz::config().cases / 8, max_shrink_iters: 0, ..crate::fuzz::config() })]
    #[test]
    fn no_healthy_port_is_ever_leaked_and_every_real_leak_is_found(seed: [u8; 32], docker_may_hang: bool) {
        let mut simulation = Simulation {
            node: Node::new(),
            dice: TestRng::from_seed(RngAlgorithm::ChaCha, &seed),
            lives: BTreeMap::new(),
            in_transit: Vec::new(),
            looking_until: Time(0),
            last_look: Time(0),
            last_seen_whole: Time(0),
            freed: BTreeMap::new(),
            has_faults: true,
            docker_may_hang,
        };
        simulation.run(300, true);
        simulation.has_faults = false;
        simulation.run(100 + FORWARD_GRACE + 20, false);

        let found: Vec<u16> = simulation.node.ledger.scan().leaks.iter().map(|leak| leak.port).collect();
        prop_assert_eq!(found, simulation.lives.keys().copied().collect::<Vec<_>>());
        prop_assert!(simulation.lives.values().all(|life| life.times_announced == 1));

        std::mem::take(&mut simulation.lives).into_keys().for_each(|port| simulation.node.free(tcp(port)));
        simulation.run(20, false);
        prop_assert!(simulation.node.ledger.port_states().is_empty());
    }
}
