//! An agent watches the made-up world. Events are dropped, delayed and so shuffled; looks arrive
//! late or incomplete; Docker hangs; the agent restarts.

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::node::*;
use super::world::*;
use crate::daemon::answers::reporter;
use crate::model::{Change, Completeness, Depth, Observation, Operation, Port, Subject, Time};
use crate::reclaim;

struct Simulation {
    world: World,
    /// With the time at which each arrives.
    in_transit: Vec<(Time, Observation)>,
    looking_until: Time,
    last_look: Time,
    has_faults: bool,
    docker_may_hang: bool,
    last_full_look: Option<Time>,
}

impl Simulation {
    fn run_agent(&mut self) {
        let (world, has_faults) = (&mut self.world, self.has_faults);
        let now = world.node.now;
        for event in std::mem::take(&mut world.events) {
            let delay = world.roll(4) * world.roll(2000);
            self.in_transit.extend((world.roll(4) > 0).then_some((Time(now.0 + delay), event)));
        }
        if has_faults && world.roll(300) == 0 {
            world.node.restart_agent();
            self.in_transit.clear();
        }
        if world.roll(60) == 0 || !has_faults {
            world.node.docker_answers = !(has_faults && self.docker_may_hang && world.roll(2) == 0);
        }
        self.in_transit.sort_by_key(|(arrives, _)| *arrives);
        for (_, observation) in self.in_transit.extract_if(.., |(arrives, _)| *arrives <= now) {
            if let Observation::Snapshot(snapshot) = &observation
                && snapshot.complete == Node::new().complete
            {
                world.last_seen_whole = snapshot.started.time;
            }
            if let Observation::Snapshot(snapshot) = &observation
                && snapshot.depth == Depth::Full
                && snapshot.complete.shows_all_claims()
            {
                self.last_full_look = Some(snapshot.started.time);
            }
            world.node.tell(observation);
        }
        let ledger = &world.node.ledger;
        let wanted = [ledger.next_look(), ledger.next_deadline(), Some(Time(self.last_look.0 + 15_000))];
        if wanted.into_iter().flatten().min() <= Some(now) && self.looking_until < now {
            let mut works = || !(has_faults && world.roll(12) == 0);
            world.node.complete = Completeness {
                processes: works(),
                sockets: works(),
                forwards: works(),
                flows: true,
                ..Completeness::default()
            };
            self.last_look = now;
            self.looking_until = Time(now.0 + world.roll(1500));
            let mut snapshot = world.node.snapshot();
            // As when somebody has asked for a plan.
            if world.roll(2) == 0 {
                snapshot.depth = Depth::Full;
            }
            self.in_transit.push((self.looking_until, Observation::Snapshot(Box::new(snapshot))));
            if world.node.docker_answers {
                let arrives = Time(self.looking_until.0 + world.roll(1500));
                self.in_transit.push((arrives, Observation::Report(world.node.report())));
            }
        }
    }

    fn leak_on(&mut self, port: Port) -> Option<&mut Life> {
        self.world.lives.iter_mut().find(|life| life.port == port && life.is_leak())
    }

    fn check_announcements(&mut self) {
        let now = self.world.node.now;
        for change in std::mem::take(&mut self.world.node.changes) {
            match change {
                Change::LeakStarted(leak) => {
                    let life = self
                        .leak_on(leak.key())
                        .unwrap_or_else(|| panic!("a false alarm at {now:?}: {leak:?}"));
                    assert!(now.0 >= life.dies.0 + GRACE * 1000, "too early: {leak:?}");
                    assert_eq!(
                        leak.owner.as_ref().map(|owner| &owner.id),
                        Some(&life.container.id),
                        "{leak:?}"
                    );
                    life.times_announced += 1;
                }
                Change::LeakEnded(leak) if let Some(life) = self.leak_on(leak.key()) => {
                    assert!(life.was_adopted, "ended while it lasts: {leak:?}");
                    life.times_announced -= 1;
                }
                _ => {}
            }
        }
    }

    /// No plan and no remedy touches anything that is alive. A plan comes from a look that began after
    /// the question, so it is asked for as of the last change on its port.
    fn check_nothing_alive_is_touched(&mut self) {
        for port in PORTS {
            let asked = *self.world.changed(port);
            let (ledger, lives) = (&self.world.node.ledger, &self.world.lives);
            let request =
                reclaim::plan::Request { subject: &Subject::Port(port.into()), begun: &[], automatic: None };
            let decision = reclaim::plan::decide(ledger, &request, asked).remove(0);
            let steps = reporter(ledger).plan(decision).steps;
            for step in &steps {
                let touches = |life: &Life| match &step.operation {
                    Operation::EndProcess { key, .. } => {
                        *key == life.container.init
                            || (life.holder.as_ref().is_some_and(|holder| holder.key == *key)
                                && life.holder_is_alive())
                    }
                    Operation::DeleteRule(forward) => {
                        !life.is_dead
                            && Some(&forward.rule) == life.rule.as_ref()
                            && forward.mapping == life.mapping()
                    }
                    Operation::DeleteUntranslatedFlows(_) => true,
                    Operation::DeleteFlows(flows) => {
                        !life.is_dead
                            && (flows.first_port(), flows.target) == (life.port, life.mapping().target)
                    }
                };
                assert!(!lives.iter().any(touches), "at {:?}: {step:?}", self.world.node.now);
            }
            let Some(remedy) = reporter(ledger).leak_on(port.into()).map(|leak| leak.remedy) else {
                continue;
            };
            assert!(remedy.commands.iter().all(|command| command.starts_with("portleak reclaim ")));
            if self.last_full_look >= Some(asked) {
                assert_eq!(remedy.reclaimable, !steps.is_empty());
                assert!(
                    remedy
                        .by_hand
                        .iter()
                        .all(|command| steps.iter().any(|step| step.commands.contains(command)))
                );
            }
        }
    }

    fn run(&mut self, seconds: u64, may_start: bool) {
        for _ in 0..seconds * 1000 / TICK {
            self.world.step(may_start);
            self.run_agent();
            self.check_announcements();
            self.check_nothing_alive_is_touched();
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: crate::tests::fuzz::config().cases / 8, max_shrink_iters: 0, ..crate::tests::fuzz::config() })]
    #[test]
    fn nothing_alive_is_ever_blamed_or_touched_and_every_real_leak_is_found(seed: [u8; 32], docker_may_hang: bool) {
        let world = World {
            node: Node::new(),
            dice: TestRng::from_seed(RngAlgorithm::ChaCha, &seed),
            lives: Vec::new(),
            events: Vec::new(),
            changed: Default::default(),
            last_seen_whole: Time(0),
        };
        let mut simulation =
            Simulation { world, in_transit: Vec::new(), looking_until: Time(0), last_look: Time(0), has_faults: true, docker_may_hang, last_full_look: None };
        simulation.run(400, true);
        simulation.has_faults = false;
        while !simulation.world.lives.iter().all(Life::is_leak) {
            simulation.run(10, false);
        }
        simulation.run(2 * FORWARD_GRACE, false);

        let lives = std::mem::take(&mut simulation.world.lives);
        let found = simulation.world.node.scan().leaks;
        prop_assert_eq!(found.len(), lives.len());
        for life in &lives {
            let leak = found.iter().find(|leak| leak.key() == life.port).unwrap();
            prop_assert_eq!((life.times_announced, leak.remedy.reclaimable), (1, life.style != Style::Keeper), "{:?}", leak);
            simulation.world.release(life, false, false);
        }
        simulation.world.node.flows.clear();
        simulation.run(20, false);
        prop_assert!(simulation.world.node.states().is_empty());
    }
}
