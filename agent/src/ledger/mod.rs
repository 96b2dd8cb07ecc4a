//! The ledger makes every verdict. It has no I/O, no clock and no sentences: observations go in, and
//! changes and facts come out.

#[cfg(feature = "alarmist")]
mod alarmist;
mod attribution;
pub mod bounds;
mod claims;
mod confirm;
mod containers;
mod departures;
mod facts;
mod failed_binds;
mod faults;
mod grace;
mod harm;
mod leaks;
mod losses;
mod policy;
mod reach;
mod reservations;
mod saving;
mod schedule;
mod sharing;
mod starts;
pub mod state;
mod unserved;
mod verdict;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::take;
use std::net::IpAddr;
use std::sync::Arc;

pub use confirm::{ConfirmedBypass, ConfirmedLeak};
pub use containers::Runs;
pub use grace::LONGEST_WITHOUT_PROGRESS;
pub use policy::{Ignore, Policy};
pub use saving::Digests;
pub use schedule::Interests;

use self::departures::Departures;
use self::failed_binds::{FailedBinds, count_binds};
use self::faults::UntranslatedFlows;
use self::grace::Releases;
use self::losses::Losses;
use self::reservations::StoreSeen;
use self::schedule::Schedule;
use self::starts::Starts;
use self::unserved::Dockers;
use crate::ledger::state::{Claim, ClaimKey, Fault, FaultKey, LedgerChange, OpenLeak, Resource};
use crate::model::{
    Breakage, Call, Change, Completeness, Depth, EngineReport, Event, Followed, ForeignRule, Happening,
    Health, Moment, Network, Observation, PastLeak, Pod, PortIndex, PortRange, PortSet, ProcessKey,
    Reservation, RunKey, Runtime, Snapshot, State, Target, Time, source,
};

/// Those that were leaked before this round, and are not now. They stay in the boxes that the table had them in.
type EndedClaims = Vec<Box<Claim>>;

/// What remains of the latest snapshot once its claims have been taken out.
#[derive(Default)]
struct LastLook {
    /// False until the first look, also after a restart.
    is_own: bool,
    started: Moment,
    depth: Depth,
    complete: Completeness,
    unlisted_ports: PortSet,
    networks: Arc<[Network]>,
    targets: BTreeMap<IpAddr, Target>,
    foreign_rules: Arc<[ForeignRule]>,
    leases: BTreeMap<IpAddr, Vec<String>>,
    unattended_allocations: BTreeSet<String>,
    engine_load_percent: Option<BTreeMap<Runtime, u32>>,
}

#[derive(Default)]
pub struct Ledger {
    node: String,
    policy: Policy,
    runs: Runs,
    starts: Starts,
    /// Boxed, since a tree that grows at one end leaves half of each node empty.
    claims: BTreeMap<ClaimKey, Box<Claim>>,
    /// The claims that take several ports.
    ranges: Vec<(PortRange, ClaimKey)>,
    /// For each process, a claim of its that is not dead beyond doubt. Made when first needed after a round.
    living_by_holder: OnceCell<BTreeMap<ProcessKey, ClaimKey>>,
    leaks: BTreeMap<PortRange, OpenLeak>,
    past_leaks: VecDeque<PastLeak>,
    faults: BTreeMap<FaultKey, Fault>,
    broken_by_port: PortIndex<(RunKey, Breakage)>,
    /// An administrator's rule serves a port whose own rule has gone.
    has_stand_ins: bool,
    untranslated: UntranslatedFlows,
    failed_binds: FailedBinds,
    departures: Departures,
    dockers: Dockers,
    losses: Losses,
    followed: Option<Followed>,
    /// As the API server last listed them, while a port is leaked.
    pods: Arc<[Pod]>,
    pods_listed: Option<Time>,
    health: BTreeMap<String, Health>,
    look: LastLook,
    /// When the last look began that was both full and complete.
    last_full_look: Option<Time>,
    schedule: Schedule,
    releases: Releases,
    /// By daemon, for as long as that runs.
    stores: BTreeMap<ProcessKey, StoreSeen>,
    /// The bindings of the last daemon that ended, while their rules are there and no live container has them.
    left_by_daemon: Vec<Reservation>,
    /// Their ports, while the next daemon runs and the last look did not follow an answer of its.
    undecided_by_daemon: PortSet,
}

impl Ledger {
    pub fn new(node: String, policy: Policy) -> Self {
        Self { node, policy, ..Self::default() }
    }

    pub fn observe(&mut self, observation: Observation, now: Time) -> Vec<LedgerChange> {
        let mut changes = Vec::new();
        match observation {
            Observation::Snapshot(snapshot) => self.take_snapshot(*snapshot, &mut changes),
            Observation::Pods(pods) => {
                self.pods = pods;
                self.pods_listed = Some(now);
            }
            Observation::Event(event) => self.take_event(&event, now, &mut changes),
            Observation::EventsLost => self.schedule.look_deeper_at(Depth::Full, now),
            Observation::Report(report) => {
                self.dockers.take_report(&report);
                self.take_starts(&report);
                let awaited = self.claims.values().filter_map(|claim| claim.awaited_id()).collect();
                let died = self.runs.take_report(&report, &awaited, &self.starts, now);
                self.record_deaths(died, now, &mut changes);
                let departed = self.take_store(&report, now);
                self.judge(departed, now, &mut changes);
                self.take_refused_starts(&report, &mut changes);
                self.note_harm(None, &mut changes);
            }
            Observation::Followed(followed) => self.take_followed(*followed, now, &mut changes),
            Observation::TurnedAway(new) => self.losses.take(new, now),
            Observation::Health(health) => drop(self.health.insert(health.source.clone(), health)),
            Observation::SourceGone(source) => drop(self.health.remove(&source)),
        }
        changes
    }

    fn take_starts(&mut self, report: &EngineReport) {
        let leaked = self.claims.values().filter(|claim| claim.is_leaked()).filter_map(|it| it.reservation());
        let stale: BTreeSet<&str> = leaked.filter_map(|it| it.record.container.as_deref()).collect();
        self.starts.take_report(report, |id| stale.contains(id));
    }

    fn take_snapshot(&mut self, mut snapshot: Snapshot, changes: &mut Vec<LedgerChange>) {
        let started = snapshot.started.time;
        if started < self.look.started.time {
            return;
        }
        self.keep_within_bounds(&mut snapshot);
        if self.leaks.is_empty() {
            self.pods = Arc::default();
            self.pods_listed = None;
        }
        self.schedule.looked(started, snapshot.depth);
        self.follow_clock(snapshot.started);
        if snapshot.complete.processes {
            self.departures.take_snapshot(&snapshot);
            self.dockers.take_snapshot(&snapshot);
            self.starts.take_snapshot(&snapshot);
            let news = self.runs.take_snapshot(&snapshot);
            if news.born {
                self.schedule.follow_up(started);
            }
            self.record_deaths(news.died, started, changes);
        }
        if snapshot.complete.flows {
            self.runs.note_flows_checked(&snapshot.flow_ports, started);
        }
        if let Some(found) = snapshot.untranslated_flows.take() {
            self.untranslated.take_search(found, started);
        }
        if snapshot.depth == Depth::Full && snapshot.complete.shows_all_claims() {
            self.last_full_look = Some(started);
        }
        // It is a source only for as long as its maps are there.
        self.health.remove(source::CILIUM);
        self.health.extend(snapshot.health.drain(..).map(|health| (health.source.clone(), health)));
        let has_looked_before = self.look.complete.sockets && self.look.complete.forwards;
        self.look = LastLook {
            is_own: true,
            started: snapshot.started,
            depth: snapshot.depth,
            complete: snapshot.complete,
            unlisted_ports: take(&mut snapshot.unlisted_ports),
            networks: take(&mut snapshot.networks),
            targets: take(&mut snapshot.targets),
            foreign_rules: take(&mut snapshot.foreign_rules),
            leases: take(&mut snapshot.leases),
            unattended_allocations: take(&mut snapshot.unattended_allocations),
            engine_load_percent: take(&mut snapshot.engine_load_percent),
        };
        let mut departed =
            if snapshot.complete.processes { self.follow_daemons(&snapshot) } else { Vec::new() };
        departed.extend(self.replace_claims(snapshot, has_looked_before, changes));
        self.judge(departed, started, changes);
        self.blame_failed_binds(changes);
        self.note_harm(None, changes);
        // The report of a leak that has just ended is yet to be made, and needs its owner.
        let ended = changes
            .iter()
            .flat_map(|change| if let Change::LeakEnded(leak) = change { &leak.claims[..] } else { &[] });
        let makers =
            self.claims().filter_map(|claim| self.runs.of(&claim.tunnel()?.maker.as_ref()?.id).next());
        let makers: Vec<RunKey> = makers.map(|(key, _)| key).collect();
        self.runs.prune(
            self.claims.values().map(Box::as_ref).chain(ended).flat_map(Claim::runs).chain(makers),
            started,
        );
    }

    /// One round: whose each claim is, how long its grace lasts, its state, and then the leaks and faults.
    fn judge(&mut self, mut ended: EndedClaims, now: Time, changes: &mut Vec<LedgerChange>) {
        let attributions = self.attribute_all();
        let mut table = take(&mut self.claims);
        let mut claims: Vec<&mut Claim> = table.values_mut().map(Box::as_mut).collect();
        // For each claim whose leak may end in this round, what it was before.
        let mut as_leaked = Vec::new();
        for (claim, found) in claims.iter_mut().zip(attributions) {
            let before = claim.is_leaked().then(|| Box::new(Claim::clone(claim)));
            if let Some((attribution, history)) = found {
                #[cfg(feature = "alarmist")]
                let attribution = alarmist::accuse(claim, attribution);
                claim.history = history;
                self.take_attribution(claim, attribution, now);
            }
            claim.ignored_by = (!claim.is_live())
                .then(|| self.policy.ignore.rule_for(claim.resource.ports(), self.owner_of(claim)))
                .flatten();
            as_leaked.push(before.filter(|_| !self.stays_leaked(claim)));
        }
        self.credit_engines(claims.iter_mut().map(|claim| &mut **claim));
        self.give_verdicts(&mut claims);
        self.runs.iter_mut().for_each(|(_, run)| run.ports.held.clear());
        for (claim, before) in claims.into_iter().zip(as_leaked) {
            ended.extend(before.filter(|_| !claim.is_leaked()));
            if let Some(run) = claim.attribution.ownership.run().and_then(|key| self.runs.get_mut(key)) {
                run.ports.held.insert(claim.resource.ports());
            }
            if claim.state != State::Releasing {
                changes.extend(count_binds(claim, claim.is_leaked()));
            }
        }
        table.retain(|_, claim| {
            claim.resource.is_a_claim_of_the_living() || claim.attribution.ownership.is_dead()
        });
        self.claims = table;
        self.living_by_holder = OnceCell::new();
        self.update_leaks(ended, changes);
        self.update_faults(now, changes);
        self.plan_next_looks();
    }

    fn take_event(&mut self, event: &Event, now: Time, changes: &mut Vec<LedgerChange>) {
        self.note_comings_and_goings(event);
        let died = match (event.happening, &event.container) {
            (Happening::Socket { errno: Some(libc::EADDRINUSE), .. }, _) => {
                self.take_refused_bind(event, now, changes);
                return self.note_harm(event.port(), changes);
            }
            _ if let Some(failure) = event.failure() => return self.failed_binds.note_other(failure, event),
            (Happening::Socket { call: Call::Release, address, .. }, _) => {
                let Some(port) = event.port() else { return };
                for (_, claim) in self.claims.range_mut(ClaimKey::all_from(port.into())) {
                    let is_it =
                        matches!(&claim.resource, Resource::Socket(socket) if socket.address == address);
                    if is_it && claim.is_of_a_container() {
                        claim.released_at = Some(event.time);
                        self.schedule.look_at(now);
                    }
                }
                return;
            }
            (Happening::Exit, _) => {
                let died = self.runs.take_exit(event.pid, event.time);
                if let Some(run) = died.and_then(|key| self.runs.get_mut(key)) {
                    run.exit_status = event.exit_status;
                }
                died
            }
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
        self.record_deaths(died, now, changes);
    }

    fn record_deaths(
        &mut self,
        died: impl IntoIterator<Item = RunKey>,
        now: Time,
        changes: &mut Vec<LedgerChange>,
    ) {
        for key in died {
            let Some(run) = self.runs.get(key) else { continue };
            changes.push(Change::Died {
                owner: run.owner.clone(),
                ports: run.ports.held.iter().copied().collect(),
            });
            self.schedule.look_at(now);
            if !run.ports.held.is_empty() || run.ever_published_ports().next().is_some() {
                self.schedule.follow_up(now);
            }
        }
    }
}
