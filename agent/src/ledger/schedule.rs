//! What the ledger wants looked at, and when.
//!
//! A look is wanted when a container starts or dies; 2 and 6 seconds after a start, and after the death of
//! a container that had ports; when a container's socket is released or a bind is refused; and every 2
//! seconds during a grace, and at its end. Only a full and complete look starts a leak, so a lost event
//! makes a verdict later, and not wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Ledger;
use super::containers::START_UP;
use crate::ledger::state::{Basis, Claim, Fault, Ownership, Resource, Run};
use crate::model::{Breakage, ContainerId, Depth, Extras, Port, PortRange, PortSet, Protocol, State, Time};

/// A container's rules and sockets come and go in the seconds around its start and its end.
const FOLLOW_UPS: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(6)];
/// No probe sees a rule go, so a grace is watched by looking.
const POLL: Duration = Duration::from_secs(2);
/// A program that tries to bind in a loop gets no more looks than this.
const BETWEEN_CONFLICT_LOOKS: Duration = Duration::from_secs(5);
/// How long to press an engine about one run.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_IDS_ASKED: usize = 64;

#[derive(Default)]
pub(super) struct Schedule {
    looks: BTreeSet<Time>,
    last_conflict_look: Option<Time>,
    /// The earliest end of a grace.
    deadline: Option<Time>,
    /// For each depth, the time after which a look that deep must begin.
    depths: BTreeMap<Depth, Time>,
}

impl Schedule {
    /// Asks for a look that begins after `now`. Of the times that have passed only the first and
    /// the last matter: one says how long we have waited, the other what a look must come after.
    pub fn look_at(&mut self, now: Time) {
        if let Some(last) = self.looks.range(..=now).skip(1).last().copied() {
            self.looks.remove(&last);
        }
        self.looks.insert(now);
    }

    pub fn look_deeper_at(&mut self, depth: Depth, now: Time) {
        self.depths.insert(depth, now);
        self.look_at(now);
    }

    pub fn follow_up(&mut self, time: Time) {
        self.looks.extend(FOLLOW_UPS.map(|delay| Time((time + delay).0.next_multiple_of(1000))));
    }

    pub fn look_for_conflict(&mut self, now: Time) {
        let next = match self.last_conflict_look {
            Some(planned) if planned > now => return,
            Some(last) => now.max(last + BETWEEN_CONFLICT_LOOKS),
            None => now,
        };
        self.last_conflict_look = Some(next);
        self.looks.insert(next);
    }

    /// Each look would otherwise start a series of polls of its own.
    fn poll(&mut self, now: Time) {
        if !self.looks.iter().any(|time| now < *time && *time <= now + POLL) {
            self.looks.insert(now + POLL);
        }
    }

    pub fn looked(&mut self, started: Time, depth: Depth) {
        self.looks.retain(|time| *time > started);
        self.depths.retain(|wanted, after| *wanted > depth || *after > started);
        // It was asked for before they were wanted.
        self.looks.extend(self.depths.values().max().map(|after| started.max(*after)));
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Interests {
    /// The processes whose exit is a death, sorted.
    pub pids: Vec<u32>,
    /// The ports whose release matters.
    pub ports: BTreeSet<Port>,
    /// Whether the engines could tell us something that we lack.
    pub ask_engines: bool,
    /// Containers to ask about even if they are not running.
    pub ids: Vec<ContainerId>,
}

impl Ledger {
    /// When a look would help. It may be put off a little, to serve several events at once.
    pub fn next_look(&self) -> Option<Time> {
        self.schedule.looks.first().copied()
    }

    /// When a grace ends. A look that begins then can start a leak.
    pub fn next_deadline(&self) -> Option<Time> {
        self.schedule.deadline
    }

    pub(super) fn plan_next_looks(&mut self) {
        let now = self.look.started.time;
        let releasing = self.claims().filter(|claim| claim.state == State::Releasing);
        let of_faults = self.suspected_faults().map(|fault| self.fault_deadline(fault));
        let deadlines = releasing.filter_map(|claim| self.deadline(claim)).chain(of_faults);
        self.schedule.deadline = deadlines.filter(|deadline| now < *deadline).min();
        if self.claims().any(|claim| {
            claim.state == State::Releasing || claim.is_of_a_start() || self.is_listed_down(claim)
        }) || self.suspected_faults().next().is_some()
        {
            self.schedule.poll(now);
        }
        if self.needs_full_look(now) {
            self.schedule.look_deeper_at(Depth::Full, now);
        }
    }

    fn needs_full_look(&self, now: Time) -> bool {
        self.claims().any(|claim| self.awaits_full_look(claim, now))
            || self.faults.values().any(|fault| self.is_due(fault, now))
    }

    /// Its container has processes, but its engine has once said that it is dead.
    fn is_listed_down(&self, claim: &Claim) -> bool {
        let Ownership::Live(key) = claim.attribution.ownership else { return false };
        let began =
            self.runs.get(key).and_then(|run| Some(run.engine.listed_down_since?.max(run.born + START_UP)));
        began.is_some_and(|began| self.look.started.time < began + PATIENCE)
    }

    /// The claims and faults first seen by `seen_by` that have no verdict yet, with the earliest time for one.
    pub fn undecided(&self, seen_by: Time) -> impl Iterator<Item = (PortRange, Time)> {
        let now = self.look.started.time;
        let faults = self.suspected_faults().filter(move |fault| fault.first_seen <= seen_by);
        let faults = faults.map(|fault| (fault.ports, self.fault_deadline(fault)));
        let claims = self.claims().filter_map(move |claim| {
            let due = match claim.state {
                _ if claim.ignored_by.is_some() => return None,
                State::Releasing if claim.reservation().is_some() => self.deadline(claim)?,
                State::Releasing => self.deadline(claim).filter(|deadline| now < *deadline)?,
                State::Healthy if self.is_listed_down(claim) => now + POLL + self.policy.grace,
                _ => return None,
            };
            (claim.first_seen <= seen_by).then(|| (claim.resource.ports(), due))
        });
        claims.chain(faults)
    }

    /// What a look that begins `now` should read.
    pub fn extras(&self, now: Time) -> Extras {
        let waits_for_engine = |claim: &Claim| {
            let has_died = claim.state == State::Healthy
                && claim.is_live()
                && claim.attribution.ownership.run().is_some_and(|key| !self.runs.is_alive(key));
            claim.attribution.engine.is_some() && (has_died || claim.state == State::Releasing)
        };
        let depth = match self.claims().any(|claim| claim.is_socket() && !claim.is_live()) {
            _ if self.needs_full_look(now) => Depth::Full,
            true => Depth::Containers,
            false => Depth::Changes,
        };
        Extras {
            depth: self.schedule.depths.keys().copied().fold(depth, Depth::max),
            untranslated_flows: self.faults.values().any(|fault| fault.kind == Breakage::BypassingFlow),
            flow_ports: self.flow_ports(),
            foreign_rules: self.has_stand_ins
                || self.faults.values().any(|it| it.kind == Breakage::LostForward),
            engine_load: self.claims().any(waits_for_engine),
        }
    }

    /// The UDP ports to search conntrack for.
    pub fn flow_ports(&self) -> PortSet {
        let claimed =
            self.claims().filter(|claim| claim.attribution.ownership.is_dead()).filter_map(Claim::mapping);
        let claimed =
            claimed.filter(|mapping| mapping.protocol == Protocol::Udp).map(|mapping| mapping.ports());
        let unchecked =
            self.runs.iter().map(|(_, run)| run).filter(|run| !run.is_alive() && !run.ports.flows_checked);
        claimed.chain(unchecked.flat_map(Run::udp_ports)).collect()
    }

    pub fn interests(&self) -> Interests {
        let now = self.look.started.time;
        let lacks_listing = |fault: &Fault| fault.kind == Breakage::LostForward;
        let mut interests =
            Interests { ask_engines: self.suspected_faults().any(lacks_listing), ..Interests::default() };
        let mut ids = BTreeSet::from_iter(self.starts.iter().map(|start| &start.owner.id));
        interests.ask_engines |= !ids.is_empty();
        for claim in self.claims().filter(|claim| claim.is_of_a_container()) {
            let run = claim.attribution.ownership.run().and_then(|key| self.runs.get(key));
            if let Resource::Socket(socket) = &claim.resource {
                interests.ports.insert(socket.port());
            }
            let is_unconfirmed =
                claim.attribution.basis == Basis::Address && now < claim.first_seen + PATIENCE;
            interests.ask_engines |= !claim.is_live() || is_unconfirmed || self.is_listed_down(claim);
            // An engine's list leaves out what is not running, whether it has ended or is yet to start.
            let is_unsettled = |run: &Run| {
                if run.is_alive() {
                    run.engine.listed_down_since.is_some()
                } else {
                    claim.attribution.lacks_witness
                }
            };
            ids.extend(
                run.filter(|run| run.owner.name.is_none() || is_unsettled(run)).map(|run| &run.owner.id),
            );
        }
        let is_new =
            |run: &Run| run.is_alive() && now < run.born + PATIENCE && !run.engine.ever_listed_running;
        let mut newcomers = Vec::new();
        for (_, run) in self.runs.iter() {
            interests.pids.extend(run.kernel.init.filter(|_| run.is_alive()).map(|init| init.pid));
            interests.ask_engines |= is_new(run);
            if is_new(run) && run.owner.name.is_none() {
                newcomers.push(&run.owner.id);
            }
        }
        interests.pids.sort_unstable();
        interests.ids =
            ids.into_iter().chain(newcomers.into_iter().rev()).take(MAX_IDS_ASKED).cloned().collect();
        interests
    }
}
