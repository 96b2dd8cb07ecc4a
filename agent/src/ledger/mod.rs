//! The ledger makes every verdict. It has no I/O, no clock and no locks: observations go in, and
//! changes, wishes for the next look and answers come out.

mod claim;
mod confirm;
mod conflicts;
mod flows;
mod hearsay;
mod holders;
mod leaks;
mod mappings;
mod plan;
mod policy;
mod refusals;
mod releases;
mod run;
mod runs;
mod saved;
mod scene;
mod settle;
mod sockets;
mod story;
#[cfg(test)]
pub mod tests;
mod views;
mod wants;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::take;
use std::net::IpAddr;

pub use leaks::LeakGauge;
pub use policy::{Ignore, Policy};
pub use releases::LONGEST_WITHOUT_PROGRESS;
pub use saved::Saved;
pub use wants::Wants;

use self::claim::{Claim, ClaimKey, Thing};
use self::conflicts::Conflicts;
use self::leaks::OpenLeak;
use self::releases::Releases;
use self::run::RunKey;
use self::runs::Runs;
use self::wants::Schedule;
use crate::model::{
    Call, Change, Completeness, Event, Happening, Health, Moment, Network, Observation, PastLeak, Port,
    Runtime, Snapshot, Target, Time,
};

/// What remains of the latest snapshot once its claims have been taken out.
#[derive(Default)]
struct LastLook {
    started: Moment,
    complete: Completeness,
    networks: Vec<Network>,
    targets: BTreeMap<IpAddr, Target>,
    leases: BTreeMap<IpAddr, Vec<String>>,
    unattended_allocations: BTreeSet<String>,
    engine_load_percent: Option<BTreeMap<Runtime, u32>>,
}

pub struct Ledger {
    node: String,
    pub policy: Policy,
    runs: Runs,
    claims: BTreeMap<ClaimKey, Claim>,
    leaks: BTreeMap<Port, OpenLeak>,
    past_leaks: VecDeque<PastLeak>,
    conflicts: Conflicts,
    health: BTreeMap<String, Health>,
    look: LastLook,
    schedule: Schedule,
    releases: Releases,
}

impl Ledger {
    pub fn new(node: String, policy: Policy) -> Self {
        Self {
            node,
            policy,
            runs: Runs::default(),
            claims: BTreeMap::new(),
            leaks: BTreeMap::new(),
            past_leaks: VecDeque::new(),
            conflicts: Conflicts::default(),
            health: BTreeMap::new(),
            look: LastLook::default(),
            schedule: Schedule::default(),
            releases: Releases::default(),
        }
    }

    pub fn observe(&mut self, observation: Observation, now: Time) -> Vec<Change> {
        let mut changes = Vec::new();
        match observation {
            Observation::Snapshot(snapshot) => self.take_snapshot(*snapshot, &mut changes),
            Observation::Event(event) => self.take_event(&event, now, &mut changes),
            Observation::EventsLost => self.schedule.look_at(now),
            Observation::Report(report) => {
                let awaited = self.claims.values().filter_map(Claim::awaited_id).collect();
                let died = self.runs.take_report(&report, &awaited, now);
                self.mourn(died, now, &mut changes);
                self.settle(Vec::new(), now, &mut changes);
            }
            Observation::Health(health) => drop(self.health.insert(health.source.clone(), health)),
            Observation::SourceGone(source) => drop(self.health.remove(&source)),
        }
        changes
    }

    fn take_snapshot(&mut self, mut snapshot: Snapshot, changes: &mut Vec<Change>) {
        let started = snapshot.started.time;
        if started < self.look.started.time {
            return;
        }
        self.schedule.looked(started);
        if snapshot.complete.processes {
            let turnover = self.runs.take_snapshot(&snapshot);
            if turnover.born {
                self.schedule.follow_up(started);
            }
            self.mourn(turnover.died, started, changes);
        }
        if snapshot.complete.flows {
            self.runs.note_flows_checked(&snapshot.flow_ports, started);
        }
        self.health.extend(snapshot.health.drain(..).map(|health| (health.source.clone(), health)));
        let has_looked_before = self.look.complete.sockets && self.look.complete.forwards;
        self.look = LastLook {
            started: snapshot.started,
            complete: snapshot.complete,
            networks: take(&mut snapshot.networks),
            targets: take(&mut snapshot.targets),
            leases: take(&mut snapshot.leases),
            unattended_allocations: take(&mut snapshot.unattended_allocations),
            engine_load_percent: take(&mut snapshot.engine_load_percent),
        };
        let departed = self.replace_claims(snapshot, has_looked_before, changes);
        self.settle(departed, started, changes);
        self.join_conflicts(changes);
        self.runs.prune(self.claims.values().flat_map(Claim::runs), started);
    }

    fn take_event(&mut self, event: &Event, now: Time, changes: &mut Vec<Change>) {
        let died = match (event.happening, &event.container) {
            (Happening::Socket { errno: Some(libc::EADDRINUSE), .. }, _) => {
                return self.take_refused_bind(event, now, changes);
            }
            (Happening::Socket { call: Call::Release, address, .. }, _) => {
                let Some(port) = event.port() else { return };
                for (_, claim) in self.claims.range_mut(ClaimKey::all_on(port)) {
                    let is_it = matches!(&claim.thing, Thing::Socket(socket) if socket.address == address);
                    if is_it && claim.is_of_a_container() {
                        claim.released_at = Some(event.time);
                        self.schedule.look_at(now);
                    }
                }
                return;
            }
            (Happening::Exit, _) => self.runs.take_exit(event.pid, event.time),
            (Happening::CgroupEmptied, Some(container)) => {
                self.schedule.look_at(now);
                self.runs.take_emptied(&container.id, event.time)
            }
            (Happening::CgroupFilled, Some(container)) => {
                self.runs.take_filled(container, event.time);
                self.schedule.look_at(now);
                self.schedule.follow_up(now);
                return;
            }
            _ => return,
        };
        self.mourn(died, now, changes);
    }

    fn mourn(&mut self, died: impl IntoIterator<Item = RunKey>, now: Time, changes: &mut Vec<Change>) {
        for key in died {
            let Some(run) = self.runs.get(key) else { continue };
            changes.push(Change::Died {
                owner: run.owner.clone(),
                ports: run.ports_held.iter().copied().collect(),
            });
            self.schedule.look_at(now);
            self.schedule.follow_up(now);
        }
    }

    fn claims_on(&self, port: Port) -> impl Iterator<Item = &Claim> {
        self.claims.range(ClaimKey::all_on(port)).map(|(_, claim)| claim)
    }
}
