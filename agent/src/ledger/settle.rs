//! One round of judging: whose each claim is, then whether its grace has run out.

use std::collections::btree_map::Entry;

use super::claim::{Claim, ClaimKey, EngineNeeds, Finding, Memory, Standing, Thing, Tie};
use super::releases::Release;
use super::scene::Scene;
use super::{Ledger, flows, mappings, sockets};
use crate::model::{Change, ClaimType, Completeness, Snapshot, State, Time, source};

/// Each stage may lean on what the earlier ones found on the same port.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    RuleOfLiveContainer,
    Socket,
    Rule,
    DaemonSocket,
    Flows,
}

fn stage(scene: &Scene, thing: &Thing) -> Stage {
    match thing {
        Thing::Forward(forward) if mappings::names_live_container(scene, forward) => {
            Stage::RuleOfLiveContainer
        }
        Thing::Forward(_) => Stage::Rule,
        Thing::Socket(socket) if sockets::is_held_by_daemon(socket) => Stage::DaemonSocket,
        Thing::Socket(_) => Stage::Socket,
        Thing::Flows(_) => Stage::Flows,
    }
}

fn lists_all(complete: Completeness, claim: ClaimType) -> bool {
    match claim {
        ClaimType::Socket => complete.sockets,
        ClaimType::Forward => complete.forwards,
        ClaimType::Conntrack => complete.flows,
    }
}

impl Ledger {
    /// Brings the claims up to a snapshot, and returns the leaked ones that it shows to be gone.
    pub(super) fn replace_claims(
        &mut self,
        snapshot: Snapshot,
        has_looked_before: bool,
        changes: &mut Vec<Change>,
    ) -> Vec<Claim> {
        let now = snapshot.started.time;
        self.claims.values_mut().for_each(|claim| claim.in_last_look = false);
        // Of two equal rules the first wins, so it is entered last.
        let things = (snapshot.sockets.into_iter().map(Thing::Socket))
            .chain(snapshot.forwards.into_iter().rev().map(Thing::Forward))
            .chain(snapshot.flows.into_iter().map(Thing::Flows));
        for thing in things {
            let claim = match self.claims.entry(thing.key()) {
                Entry::Vacant(entry) => {
                    entry.insert(Claim { was_seen_to_appear: has_looked_before, ..Claim::new(thing, now) })
                }
                // Without the processes, the holders that we knew are the better guess.
                Entry::Occupied(entry) if !snapshot.complete.processes => entry.into_mut(),
                Entry::Occupied(entry) => {
                    let known = entry.into_mut();
                    known.thing = thing;
                    known
                }
            };
            (claim.in_last_look, claim.is_new) = (true, claim.first_seen == now);
            claim.released_at = claim.released_at.filter(|at| *at >= now);
            if let (Thing::Flows(entries), true) = (&claim.thing, snapshot.complete.processes) {
                claim.pulse = Some(flows::take_pulse(claim.pulse, entries, now));
            }
        }
        let missing: Vec<(ClaimKey, Claim)> =
            self.claims.extract_if(.., |_, claim| !claim.in_last_look).collect();

        let mut departed = Vec::new();
        for (key, mut claim) in missing {
            let claim_type = claim.thing.claim_type();
            let was_sought =
                claim_type != ClaimType::Conntrack || snapshot.flow_ports.contains(&key.port.number);
            if !(lists_all(snapshot.complete, claim_type) && was_sought) {
                // Only what concerns a container is worth keeping unseen, and that bounds the table.
                if claim.finding.standing.run().is_some() || claim.is_leaked() {
                    self.claims.insert(key, claim);
                }
                continue;
            }
            self.note_release(&claim, now, changes);
            changes.extend(super::conflicts::count_binds(&mut claim, false));
            if claim.is_leaked() {
                departed.push(claim);
            }
        }
        departed
    }

    fn note_release(&mut self, claim: &Claim, now: Time, changes: &mut Vec<Change>) {
        let (key, released) = (claim.finding.standing.run(), claim.released_at.unwrap_or(now));
        let died = key.and_then(|key| self.runs.get(key)?.witnessed_death());
        if let (Some(engine), Some(grace_began), false) =
            (claim.finding.engine, claim.suspect_since.or(died), claim.is_leaked())
        {
            self.releases.latest.push(Release {
                engine,
                port: claim.thing.port(),
                grace_began,
                at: released,
            });
        }
        let Some(run) = key.and_then(|key| self.runs.get_mut(key)) else { return };
        if let Some(mapping) = claim.mapping().filter(|_| claim.thing.claim_type() != ClaimType::Conntrack) {
            run.remember(mapping);
        }
        if let Some(died) =
            died.filter(|_| !claim.is_leaked() && (claim.memory.owner == key || claim.pulse.is_some()))
        {
            changes.push(Change::Released { claim: claim.thing.claim_type(), after: released.since(died) });
        }
    }

    /// `ended` holds the claims that were leaked and are gone.
    pub(super) fn settle(&mut self, mut ended: Vec<Claim>, now: Time, changes: &mut Vec<Change>) {
        let findings = self.find_owners();
        let mut claims = std::mem::take(&mut self.claims);
        for (_, run) in self.runs.iter_mut() {
            run.ports_held.clear();
        }
        self.schedule.deadline = None;
        let mut as_leaked = Vec::with_capacity(claims.len());
        for (claim, found) in claims.values_mut().zip(findings) {
            as_leaked.push(claim.is_leaked().then(|| Box::new(claim.clone())));
            if let Some((finding, memory)) = found {
                claim.memory = memory;
                self.accept(claim, finding, now);
            }
        }
        self.credit_engines(claims.values_mut());
        for (claim, before) in claims.values_mut().zip(as_leaked) {
            self.advance(claim);
            ended.extend(before.filter(|_| !claim.is_leaked()).map(|before| *before));
            if let Some(run) = claim.finding.standing.run().and_then(|key| self.runs.get_mut(key)) {
                run.ports_held.insert(claim.thing.port());
            }
        }
        // A flow is a claim only while it leads to the dead.
        claims.retain(|_, claim| {
            claim.thing.claim_type() != ClaimType::Conntrack || claim.finding.standing.is_dead()
        });
        self.claims = claims;
        self.update_leaks(ended, changes);
        self.plan_poll();
    }

    /// For each claim in order: `None` if the last look gives no ground to judge it anew.
    fn find_owners(&self) -> Vec<Option<(Finding, Memory)>> {
        let mut findings = vec![None; self.claims.len()];
        if !self.look.complete.processes {
            for (found, claim) in findings.iter_mut().zip(self.claims.values()) {
                if claim.is_new && claim.in_last_look {
                    let reason = "not every process is visible";
                    *found =
                        Some((Finding::new(Standing::Unknown(reason.into()), reason), Memory::default()));
                }
            }
            return findings;
        }
        let mut scene = Scene::new(&self.runs, &self.look, self.health.get(source::CRI));
        let mut order: Vec<_> =
            self.claims.values().enumerate().filter(|(_, claim)| claim.in_last_look).collect();
        order.sort_by_cached_key(|(_, claim)| stage(&scene, &claim.thing));
        for (index, claim) in order {
            let mut memory = claim.memory.clone();
            let finding = match &claim.thing {
                Thing::Socket(socket) => {
                    let finding = sockets::judge(&scene, claim, socket);
                    memory.made_in =
                        memory.made_in.or_else(|| sockets::made_in(&scene, claim, socket, &finding));
                    memory.was_held |= !socket.holders.is_empty();
                    finding
                }
                Thing::Forward(forward) => {
                    let finding = mappings::judge_forward(&scene, claim, forward);
                    memory.network = mappings::network_memory(&scene, claim, forward, &finding);
                    finding
                }
                Thing::Flows(entries) => flows::judge(&scene, claim, entries),
            };
            if let Standing::Live(key) = finding.standing {
                (memory.owner, memory.tie) = (Some(key), finding.tie);
                memory.own_holders.clone_from(&finding.own_holders);
            } else if memory.owner.is_some_and(|key| self.runs.is_alive(key)) && finding.standing.is_dead() {
                memory.owner = None;
            } else if finding.tie == Tie::Workload
                && memory.tie == Tie::Workload
                && !finding.own_holders.is_empty()
            {
                // What outlives a container goes on forking.
                memory.own_holders.clone_from(&finding.own_holders);
            }
            if finding.engine.is_some() || finding.target.is_some() {
                scene.add_sibling(claim, &finding);
            }
            findings[index] = Some((finding, memory));
        }
        findings
    }

    fn accept(&mut self, claim: &mut Claim, mut finding: Finding, now: Time) {
        // Names vanish with containers, so an owner that was once known stays known.
        let known = claim.finding.standing.run().filter(|_| claim.finding.standing.is_dead());
        finding.standing = match finding.standing {
            Standing::Gone(owner) => {
                let same =
                    known.filter(|key| self.runs.get(*key).is_some_and(|run| run.owner.id == owner.id));
                Standing::Dead(Some(same.unwrap_or_else(|| self.runs.dead(&owner, now))))
            }
            Standing::Dead(None) => Standing::Dead(known),
            // Not knowing any more does not end a leak, but nothing may be done about it.
            Standing::Unknown(reason) if claim.is_leaked() => return claim.finding.doubt = Some(reason),
            standing => standing,
        };
        // Another owner gets a grace of its own.
        if known.is_some() && finding.standing.run() != known {
            (claim.suspect_since, claim.state) = (None, State::Releasing);
        }
        // The container at its target may have been its owner, and has died before its engine said.
        if claim.finding.doubt.is_some()
            && claim.finding.misroutes_to != finding.misroutes_to
            && !claim.is_leaked()
        {
            claim.suspect_since = claim.finding.misroutes_to.map_or(claim.suspect_since, |_| Some(now));
        }
        if !finding.standing.is_dead() {
            (claim.suspect_since, claim.engine_needs) = (None, EngineNeeds::default());
            claim.blocked_a_bind &= !claim.finding.standing.is_dead();
        } else if claim.suspect_since.is_none() {
            let owner = finding.standing.run().filter(|key| claim.finding.standing == Standing::Live(*key));
            let died = owner.and_then(|key| self.runs.get(key)?.witnessed_death());
            claim.suspect_since = Some(died.unwrap_or(now));
        }
        let is_same_victim = claim.finding.misroutes_to == finding.misroutes_to;
        claim.misrouting_since =
            finding.misroutes_to.map(|_| claim.misrouting_since.filter(|_| is_same_victim).unwrap_or(now));
        claim.finding = finding;
    }

    pub(super) fn ignore_rule_for(&self, claim: &Claim) -> Option<&'static str> {
        self.policy.ignore.rule_for(claim.thing.port(), self.owner_of(claim)).filter(|_| !claim.is_live())
    }

    fn advance(&mut self, claim: &mut Claim) {
        claim.ignored_by = self.ignore_rule_for(claim);
        claim.state = match (&claim.finding.standing, self.deadline(claim)) {
            _ if claim.ignored_by.is_some() => State::Healthy,
            (Standing::Unknown(_), _) => State::Unknown,
            (_, None) => State::Healthy,
            _ if claim.is_leaked() => State::Leaked,
            (_, Some(deadline)) if self.look.started.time < deadline => {
                self.schedule.deadline =
                    Some(self.schedule.deadline.map_or(deadline, |other| other.min(deadline)));
                State::Releasing
            }
            _ if claim.finding.doubt.is_some() || !self.is_in_full_view(claim) => State::Unknown,
            // A flow that nobody sends on any more expires by itself.
            (_, Some(deadline))
                if claim.pulse.is_some_and(|pulse| {
                    pulse.refreshed_after.is_none_or(|after| after + self.policy.forward_grace / 2 < deadline)
                }) =>
            {
                State::Releasing
            }
            _ => State::Leaked,
        };
    }

    pub(super) fn is_in_full_view(&self, claim: &Claim) -> bool {
        self.look.complete.processes
            && lists_all(self.look.complete, claim.thing.claim_type())
            && claim.in_last_look
    }
}
