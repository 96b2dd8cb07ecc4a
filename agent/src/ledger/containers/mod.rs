//! Who is alive: the table of runs, and births and deaths as the kernel shows them.
//!
//! A container is dead when its init's last thread has exited; where no init is known, when its cgroup is
//! empty or gone; or when its own engine has said so twice, as [`engine_reports`] has it. An engine that
//! says "Up" does not outweigh the kernel, but for a sandbox that may have no process, as CRI-O's.

mod engine_reports;

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

pub use self::engine_reports::START_UP;
use crate::ledger::state::{Cause, Death, Run};
use crate::model::{ContainerId, Init, Owner, PortSet, RunKey, Sighting, Snapshot, Time};

/// Past this, only a snapshot can add a run, and a snapshot has its own bound.
const MAX_RUNS: usize = 16_384;
/// Dead runs that no claim refers to are kept so that a rule that comes back gets its name.
const MAX_IDLE_DEAD_RUNS: usize = 1024;
const KEEP_DEAD: Duration = Duration::from_secs(24 * 60 * 60);
/// A runtime's own helpers come and go in a new cgroup for a moment before the init is there.
const SET_UP: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Runs {
    /// Boxed, since a tree that grows at one end leaves half of each node empty.
    table: BTreeMap<RunKey, Box<Run>>,
    /// Oldest first.
    by_id: HashMap<ContainerId, Vec<RunKey>>,
    by_init: HashMap<u32, RunKey>,
    next_key: u64,
}

#[derive(Default)]
pub struct BirthsAndDeaths {
    pub born: bool,
    pub died: Vec<RunKey>,
}

impl Runs {
    pub fn restore(runs: Vec<(RunKey, Run)>) -> Self {
        let mut restored = Self::default();
        for (key, run) in runs {
            restored.insert(key, run);
        }
        restored
    }

    pub fn get(&self, key: RunKey) -> Option<&Run> {
        self.table.get(&key).map(Box::as_ref)
    }

    pub fn get_mut(&mut self, key: RunKey) -> Option<&mut Run> {
        self.table.get_mut(&key).map(Box::as_mut)
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (RunKey, &Run)> {
        self.table.iter().map(|(key, run)| (*key, &**run))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (RunKey, &mut Run)> {
        self.table.iter_mut().map(|(key, run)| (*key, &mut **run))
    }

    /// The runs of one container, the newest first.
    pub fn of<'a>(&'a self, id: &str) -> impl Iterator<Item = (RunKey, &'a Run)> + use<'a> {
        self.by_id.get(id).into_iter().flatten().rev().filter_map(|key| Some((*key, self.get(*key)?)))
    }

    pub fn live(&self, id: &str) -> Option<(RunKey, &Run)> {
        self.of(id).find(|(_, run)| run.is_alive())
    }

    pub fn is_alive(&self, key: RunKey) -> bool {
        self.get(key).is_some_and(Run::is_alive)
    }

    pub fn has_room(&self) -> bool {
        self.table.len() < MAX_RUNS
    }

    /// The last dead run of a container, made up of what `owner` says if none is known.
    pub fn dead(&mut self, owner: &Owner, now: Time) -> RunKey {
        let known = self.of(&owner.id).find(|(_, run)| !run.is_alive()).map(|(key, _)| key);
        known.unwrap_or_else(|| {
            let death = Some(Death { at: now, cause: Cause::Unwitnessed });
            self.add(Run { owner: owner.clone(), death, ..Run::default() })
        })
    }

    pub fn add(&mut self, mut run: Run) -> RunKey {
        if let Some((_, earlier)) = self.of(&run.owner.id).next() {
            run.owner.fill_from(&earlier.owner);
        }
        let key = RunKey(self.next_key);
        self.insert(key, run);
        key
    }

    fn insert(&mut self, key: RunKey, run: Run) {
        self.next_key = self.next_key.max(key.0.saturating_add(1));
        self.by_id.entry(run.owner.id.clone()).or_default().push(key);
        self.by_init.extend(run.kernel.init.map(|init| (init.pid, key)));
        self.table.insert(key, Box::new(run));
    }

    /// Returns the key if the run was alive until now.
    fn end(&mut self, key: RunKey, at: Time) -> Option<RunKey> {
        let run = self.get_mut(key)?;
        match &mut run.death {
            None => run.death = Some(Death { at, cause: Cause::Kernel }),
            Some(death) => {
                if death.cause == Cause::Engine {
                    death.cause = Cause::Kernel;
                }
                return None;
            }
        }
        Some(key)
    }

    pub fn take_exit(&mut self, pid: u32, time: Time) -> Option<RunKey> {
        let key = *self.by_init.get(&pid)?;
        let run = self.get(key)?;
        // A late event may be about an earlier process with that pid.
        let is_late = run.kernel.init?.started > time || run.kernel.last_seen.is_some_and(|seen| seen > time);
        if is_late { None } else { self.end(key, time) }
    }

    pub fn take_emptied(&mut self, id: &str, time: Time) -> Option<RunKey> {
        let (key, _) = self.current(id)?;
        let run = self.get_mut(key)?;
        if run.kernel.last_seen.unwrap_or(run.born) > time {
            return None;
        }
        run.kernel.populated = false;
        // An init that was moved out of its cgroup is still alive, and its exit has its own event.
        if run.kernel.init.is_some() || run.processless { None } else { self.end(key, time) }
    }

    /// Starts a run before any snapshot has it, so that its engine is asked for its name in time.
    pub fn take_filled(&mut self, owner: &Owner, time: Time) {
        let is_known =
            |(_, run): (RunKey, &Run)| run.death.is_none_or(|death| death.at > time) || run.kernel.populated;
        if self.has_room() && !self.of(&owner.id).any(is_known) {
            self.add(Run { owner: owner.clone(), born: time, ..Run::default() });
        }
    }

    /// The run that the container's cgroup was last seen to belong to.
    fn current(&self, id: &str) -> Option<(RunKey, &Run)> {
        self.live(id).or_else(|| self.of(id).find(|(_, run)| run.kernel.last_seen.is_some()))
    }

    pub fn take_snapshot(&mut self, snapshot: &Snapshot) -> BirthsAndDeaths {
        let now = snapshot.started.time;
        let mut news = BirthsAndDeaths::default();
        let lost_init: Vec<RunKey> = self
            .iter()
            .filter(|(_, run)| run.kernel.init.is_some_and(|init| !snapshot.is_alive(init)))
            .map(|(key, _)| key)
            .collect();
        news.died.extend(lost_init.into_iter().filter_map(|key| self.end(key, now)));

        let addresses: HashMap<_, _> =
            snapshot.networks.iter().map(|net| (net.inode, &net.addresses)).collect();
        let mut sighted = HashSet::default();
        for sighting in snapshot.containers.values() {
            let Some(key) = self.run_for(sighting, now, &mut news) else { continue };
            sighted.insert(key);
            let Some(run) = self.table.get_mut(&key) else { continue };
            run.owner.fill_from(&sighting.owner);
            run.user = sighting.user;
            run.processless = false;
            run.kernel.last_seen = Some(now);
            run.kernel.oldest = sighting.oldest;
            run.kernel.populated = sighting.oldest.is_some();
            run.kernel.nested = sighting.nested;
            run.kernel.in_other_network |= sighting.in_other_network;
            if run.kernel.in_other_network {
                // The ports that its engine lists are not this network's.
                run.engine.listing = None;
            }
            run.kernel.is_orphan = sighting.is_orphan;
            run.kernel.stopped_supervisor =
                sighting.supervisor.filter(|_| sighting.is_supervisor_stopped).map(|it| it.pid);
            run.kernel.engine_home = sighting.engine_home.clone().or(run.kernel.engine_home.take());
            run.exit_confirmed |= sighting.init == Init::Exited && !run.is_alive();
            if let (Init::Running(init), None) = (sighting.init, run.kernel.init) {
                run.kernel.init = Some(init);
                run.kernel.supervisor = sighting.supervisor;
                self.by_init.insert(init.pid, key);
            }
            if let Some(netns) = sighting.netns {
                run.kernel.netns = Some(netns);
                // A dying container loses its addresses first, and they are needed after its death.
                if let Some(found) = addresses.get(&netns).filter(|found| !found.is_empty()) {
                    run.kernel.addresses.clone_from(found);
                }
            }
        }

        let mut vanished = Vec::new();
        for (key, run) in self.iter_mut().filter(|(key, run)| !sighted.contains(key) && run.born < now) {
            run.kernel.populated = false;
            if run.kernel.init.is_none() && !run.processless {
                vanished.push(key);
            }
        }
        news.died.extend(vanished.into_iter().filter_map(|key| self.end(key, now)));
        news
    }

    /// The run that a sighting is of, which may be a new one.
    fn run_for(&mut self, sighting: &Sighting, now: Time, news: &mut BirthsAndDeaths) -> Option<RunKey> {
        let (looks_alive, first) = match sighting.init {
            Init::Running(init) => (true, Some(init)),
            Init::Hidden => (true, sighting.supervisor),
            Init::Unknown => (sighting.oldest.is_some(), sighting.oldest),
            Init::Exited => (false, None),
        };
        let born = first.map_or(now, |process| process.started);
        if let Some((key, run)) = self.current(&sighting.owner.id) {
            // Events since the snapshot began know better, and no user speaks for root's container.
            if run.death.is_some_and(|death| death.at > now)
                || (run.kernel.last_seen.is_none() && run.born > now)
                || (run.kernel.last_seen.is_some() && run.user.is_none() && sighting.user.is_some())
            {
                return None;
            }
            let is_another = looks_alive
                && match (run.kernel.init, sighting.init, run.death) {
                    (Some(known), Init::Running(init), _) => known != init,
                    (_, Init::Running(init), Some(death)) if death.cause == Cause::Engine => {
                        init.started > death.at
                    }
                    (_, Init::Running(_), Some(_)) => true,
                    // Whatever is left in a dead run's cgroup survived it, until the cgroup empties.
                    (_, _, Some(death)) => death.cause != Cause::Engine && !run.kernel.populated,
                    (Some(_), _, None) => false,
                    (None, _, None) => {
                        run.kernel.last_seen.is_some_and(|seen| born > seen && seen > run.born + SET_UP)
                    }
                };
            let has_ended = !looks_alive && run.kernel.init.is_none() && !run.processless;
            if is_another || has_ended {
                news.died.extend(self.end(key, if is_another { born.min(now) } else { now }));
            }
            if !is_another {
                return Some(key);
            }
        }
        if !looks_alive {
            return Some(self.dead(&sighting.owner, now));
        }
        news.born = true;
        Some(self.add(Run { owner: sighting.owner.clone(), born, ..Run::default() }))
    }

    pub fn note_flows_checked(&mut self, ports: &PortSet, started: Time) {
        for run in self.table.values_mut().filter(|run| !run.ports.flows_checked) {
            run.ports.flows_checked = run.death.is_some_and(|death| death.at <= started)
                && run.udp_ports().all(|own| ports.covers(own));
        }
    }

    pub fn prune(&mut self, referenced: impl Iterator<Item = RunKey>, now: Time) {
        let referenced: HashSet<RunKey> = referenced.collect();
        // Runs that published nothing go first, then the oldest.
        let mut idle: Vec<(bool, Time, RunKey)> = self
            .iter()
            .filter(|(key, run)| !referenced.contains(key) && run.kernel.last_seen != Some(now))
            .filter_map(|(key, run)| Some((run.ever_published_ports().next().is_some(), run.death?.at, key)))
            .collect();
        idle.sort_unstable();
        let surplus = idle.len().saturating_sub(MAX_IDLE_DEAD_RUNS);
        for (index, (_, died, key)) in idle.into_iter().enumerate() {
            if index < surplus || died + KEEP_DEAD < now {
                self.remove(key);
            }
        }
    }

    fn remove(&mut self, key: RunKey) {
        let Some(run) = self.table.remove(&key) else { return };
        if let Some(init) = run.kernel.init.filter(|init| self.by_init.get(&init.pid) == Some(&key)) {
            self.by_init.remove(&init.pid);
        }
        if let Some(keys) = self.by_id.get_mut(&run.owner.id) {
            keys.retain(|other| *other != key);
            if keys.is_empty() {
                self.by_id.remove(&run.owner.id);
            }
        }
    }
}
