//! What engines say about runs: names and ports are taken at their word, a death only twice told.

use std::collections::HashMap;
use std::time::Duration;

use super::run::{Cause, Death, Listing, Run, RunKey};
use super::runs::Runs;
use crate::model::{Described, EngineReport, EngineState, Time};

/// An engine goes on calling a container exited until its next start has finished.
const START_UP: Duration = Duration::from_secs(15);
const BETWEEN_WITNESSES: Duration = Duration::from_secs(1);

impl Runs {
    /// Returns the runs that this report has shown to be dead.
    pub fn take_report(&mut self, report: &EngineReport, now: Time) -> Vec<RunKey> {
        let mut states = HashMap::new();
        for described in &report.containers {
            states.insert(&*described.owner.id, described.state);
            self.take_description(described, report, now);
        }
        let mut died = Vec::new();
        for (key, run) in self.iter_mut().filter(|(_, run)| speaks_for(report, run)) {
            let state = match states.get(&*run.owner.id) {
                Some(state) => *state,
                None if report.lists_all_running && is_own_engine(report, run) => EngineState::Stopped,
                None => continue,
            };
            if weigh(run, state, report.asked) {
                died.push(key);
            }
        }
        died
    }

    fn take_description(&mut self, described: &Described, report: &EngineReport, now: Time) {
        let id = &described.owner.id;
        let is_running = described.state == EngineState::Running;
        if described.lives_without_process && is_running && self.has_room() {
            if self.of(id).all(|(_, run)| run.death.is_some() && run.witnessed_death().is_none()) {
                self.add(Run {
                    owner: described.owner.clone(),
                    born: report.asked,
                    processless: true,
                    ..Run::default()
                });
            }
        } else if self.of(id).next().is_none()
            && (described.lives_without_process
                || described.published.as_ref().is_some_and(|ports| !ports.is_empty()))
            && self.has_room()
        {
            // The kernel has no such container, but its ports may be found, and then need its name.
            let key = self.dead(&described.owner, now);
            if let Some(run) = self.get_mut(key) {
                run.user = report.user;
            }
        }

        let newest = self.live(id).or_else(|| self.of(id).next()).map(|(key, _)| key);
        let keys: Vec<RunKey> = self.of(id).map(|(key, _)| key).collect();
        for key in keys {
            let Some(run) = self.get_mut(key) else { continue };
            if run.last_seen.is_some() && run.user != report.user {
                continue;
            }
            let mut owner = described.owner.clone();
            owner.fill_from(&run.owner);
            run.owner = owner;
            if Some(key) != newest || report.asked < run.born {
                continue;
            }
            if report.lists_all_running && !run.engines.contains(&report.engine) {
                run.engines.push(report.engine.clone());
            }
            if run.is_alive() || run.listing.is_none() {
                if let Some(ports) = &described.published {
                    run.listing =
                        Some(Listing { asked: report.asked, ports: ports.iter().copied().collect() });
                    run.flows_checked = false;
                }
                if !described.addresses.is_empty() {
                    run.engine_addresses.clone_from(&described.addresses);
                }
            }
        }
    }
}

fn speaks_for(report: &EngineReport, run: &Run) -> bool {
    run.user == report.user && run.born <= report.asked
}

/// Another engine's ignorance proves nothing. Where a supervisor still has the init, the
/// container may belong to a second daemon that is stopped.
fn is_own_engine(report: &EngineReport, run: &Run) -> bool {
    run.engines.contains(&report.engine)
        || (report.sole_engine_of.is_some()
            && report.sole_engine_of == run.owner.runtime
            && run.last_seen.is_some()
            && run.init.is_none()
            && !run.nested)
}

/// Returns whether the run has just died.
fn weigh(run: &mut Run, state: EngineState, asked: Time) -> bool {
    run.listed_running = state == EngineState::Running;
    match state {
        EngineState::Running => {
            run.ever_listed_running = true;
            run.doubted = None;
            run.death = run.death.filter(|death| death.cause != Cause::Engine);
        }
        EngineState::Unclear => run.doubted = None,
        EngineState::Stopped if run.is_alive() => {
            let first = *run.doubted.get_or_insert(asked);
            if asked >= first + BETWEEN_WITNESSES && (run.ever_listed_running || asked >= run.born + START_UP)
            {
                run.death = Some(Death { at: asked, cause: Cause::Engine });
                return true;
            }
        }
        EngineState::Stopped => {}
    }
    false
}
