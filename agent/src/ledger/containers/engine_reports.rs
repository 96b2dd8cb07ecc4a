//! What engines say about runs: names and ports are taken at their word, a death only twice told.
//!
//! A container's own engine is one that has listed it as running, or the one that its data directory or
//! its shim's socket points to. It has to say twice, a second apart, that the container has exited, is
//! absent or has no task. That holds even if the processes still run. It does not count during a start,
//! nor in the first minute of a container that the engine has never listed as running. If the engine lists
//! it as running again, it is alive again.

use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::Runs;
use crate::ledger::starts::Starts;
use crate::ledger::state::{Cause, Death, Listing, Run};
use crate::model::{EngineReport, EngineState, ListedContainer, RunKey, Time};

/// An engine goes on calling a container exited until its next start has finished. This covers a start that
/// nothing shows.
pub const START_UP: Duration = Duration::from_secs(60);
const BETWEEN_WITNESSES: Duration = Duration::from_secs(1);

impl Runs {
    /// Returns the runs that this report has shown to be dead. `awaited` are the ids that rules wait for.
    pub fn take_report(
        &mut self,
        report: &EngineReport,
        awaited: &HashSet<&str>,
        starts: &Starts,
        now: Time,
    ) -> Vec<RunKey> {
        let mut states = HashMap::default();
        for (_, run) in self.iter_mut() {
            run.engine.forwarded_by.take_if(|engine| *engine == report.engine);
        }
        for listed in &report.containers {
            states.insert(&*listed.owner.id, listed.state);
            self.add_if_only_listed(listed, report, awaited.contains(&*listed.owner.id), now);
            self.take_names_and_ports(listed, report);
        }
        let mut died = Vec::new();
        for (key, run) in self.iter_mut().filter(|(_, run)| speaks_for(report, run)) {
            let state = match states.get(&*run.owner.id).copied() {
                Some(EngineState::Running) => EngineState::Running,
                // Podman's files and cri-dockerd give names, and have no say in who is alive.
                _ if !report.lists_all_running => continue,
                _ if starts.get(&run.owner.id).is_some() => EngineState::Starting,
                Some(state) if is_own_engine(report, run) || has_no_other_engine(report, run) => state,
                None if is_own_engine(report, run) => EngineState::Absent,
                _ => continue,
            };
            if apply_listed_state(run, state, report.asked) {
                died.push(key);
            }
        }
        died
    }

    fn add_if_only_listed(
        &mut self,
        listed: &ListedContainer,
        report: &EngineReport,
        is_awaited: bool,
        now: Time,
    ) {
        let id = &listed.owner.id;
        let is_running = listed.state == EngineState::Running;
        if listed.lives_without_process && is_running && self.has_room() {
            if self.of(id).all(|(_, run)| run.death.is_some() && run.witnessed_death().is_none()) {
                self.add(Run {
                    owner: listed.owner.clone(),
                    born: report.asked,
                    processless: true,
                    ..Run::default()
                });
            }
        } else if self.of(id).next().is_none()
            && listed.state != EngineState::Starting
            && (listed.lives_without_process
                || (is_awaited && listed.state == EngineState::Exited)
                || listed.published.as_ref().is_some_and(|ports| !ports.is_empty()))
            && self.has_room()
        {
            // The kernel has no such container, but its ports may be found, and then need its name.
            let key = self.dead(&listed.owner, now);
            if let Some(run) = self.get_mut(key) {
                run.user = report.user;
            }
        }
    }

    fn take_names_and_ports(&mut self, listed: &ListedContainer, report: &EngineReport) {
        let id = &listed.owner.id;
        let newest = self.live(id).or_else(|| self.of(id).next()).map(|(key, _)| key);
        let keys: Vec<RunKey> = self.of(id).map(|(key, _)| key).collect();
        for key in keys {
            let Some(run) = self.get_mut(key) else { continue };
            if run.kernel.last_seen.is_some() && run.user != report.user {
                continue;
            }
            let mut owner = listed.owner.clone();
            owner.fill_from(&run.owner);
            run.owner = owner;
            run.engine.image = run.engine.image.take().or_else(|| listed.image.clone());
            run.engine.compose = run.engine.compose.take().or_else(|| listed.compose.clone());
            if Some(key) != newest || report.asked < run.born {
                continue;
            }
            if listed.state == EngineState::Running && !run.engine.listed_by.contains(&report.engine) {
                run.engine.listed_by.push(report.engine.clone());
            }
            let is_of_this_run =
                listed.state != EngineState::Starting && (run.is_alive() || run.engine.listing.is_none());
            if is_of_this_run && !run.kernel.in_other_network {
                if let Some(ports) = &listed.published {
                    run.engine.listing =
                        Some(Listing { asked: report.asked, ports: ports.iter().copied().collect() });
                    run.ports.flows_checked = false;
                }
                if listed.has_rules {
                    run.engine.forwarded_by = Some(report.engine.clone());
                }
                if !listed.addresses.is_empty() {
                    run.engine.addresses.clone_from(&listed.addresses);
                }
            }
        }
    }
}

fn speaks_for(report: &EngineReport, run: &Run) -> bool {
    run.user == report.user && run.born <= report.asked
}

/// Another engine's ignorance proves nothing, nor does its own record of the same id. A container that has a supervisor of any kind may
/// belong to a second daemon that is stopped, or to an engine that is not known here.
fn is_own_engine(report: &EngineReport, run: &Run) -> bool {
    let is_the_only_one = report.sole_engine_of.is_some() && report.sole_engine_of == run.owner.runtime;
    run.engine.listed_by.contains(&report.engine)
        || (report.home.is_some() && report.home == run.kernel.engine_home)
        || (is_the_only_one && run.kernel.is_orphan && run.kernel.init.is_none() && !run.kernel.nested)
}

/// For a container that the kernel does not show, an engine that has a record of it is all there is to go by.
fn has_no_other_engine(report: &EngineReport, run: &Run) -> bool {
    let is_anothers =
        report.home.is_some() && run.kernel.engine_home.is_some() && report.home != run.kernel.engine_home;
    !run.is_alive() && run.engine.listed_by.is_empty() && !is_anothers
}

/// Returns whether the run has just died.
fn apply_listed_state(run: &mut Run, state: EngineState, asked: Time) -> bool {
    run.engine.listed_running = state == EngineState::Running;
    run.engine.listed_exited = state == EngineState::Exited;
    if run.engine.listed_running {
        run.engine.ever_listed_running = true;
        run.death = run.death.filter(|death| death.cause != Cause::Engine);
    }
    if !state.is_down() {
        run.engine.listed_down_since = None;
        return false;
    }
    let is_twice_told = asked >= *run.engine.listed_down_since.get_or_insert(asked) + BETWEEN_WITNESSES;
    if !run.is_alive() {
        run.exit_confirmed |= is_twice_told && run.engine.listed_exited;
        return false;
    }
    let has_died = is_twice_told && (run.engine.ever_listed_running || asked >= run.born + START_UP);
    run.death = has_died.then_some(Death { at: asked, cause: Cause::Engine });
    has_died
}
