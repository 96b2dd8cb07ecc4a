//! The table of claims: what a look adds and takes away, and when a claim's grace begins.

use std::collections::btree_map::Entry;

use super::attribution::flows;
use super::failed_binds::count_binds;
use super::grace::Release;
use super::{EndedClaims, Ledger};
use crate::ledger::state::{
    Attribution, Claim, ClaimKey, EngineNeeds, Evidence, LedgerChange, Ownership, Resource,
};
use crate::model::{Change, ClaimType, Kind, Process, Snapshot, Time};

impl Ledger {
    /// Brings the claims up to a snapshot, and returns the leaked ones that it shows to be gone.
    pub(super) fn replace_claims(
        &mut self,
        snapshot: Snapshot,
        has_looked_before: bool,
        changes: &mut Vec<LedgerChange>,
    ) -> EndedClaims {
        let now = snapshot.started.time;
        self.claims.values_mut().for_each(|claim| claim.in_last_look = claim.reservation().is_some());
        // Of two equal rules the first wins, so it is entered last.
        let forwards = snapshot.forwards.iter().rev().flat_map(|forward| self.policy.ignore.split(forward));
        for resource in Resource::all_in(&snapshot, forwards) {
            let claim = match self.claims.entry(resource.key()) {
                Entry::Vacant(entry) => entry.insert(Box::new(Claim {
                    was_seen_to_appear: has_looked_before,
                    ..Claim::new(resource, now)
                })),
                // Without the processes, the holders that we knew are the better guess.
                Entry::Occupied(entry) if !snapshot.complete.processes => entry.into_mut(),
                Entry::Occupied(entry) => {
                    let known = entry.into_mut();
                    known.resource = resource;
                    known
                }
            };
            claim.in_last_look = true;
            claim.is_new = claim.first_seen == now;
            claim.is_from_partial_look = (claim.is_new || claim.is_from_partial_look)
                && !claim.resource.is_covered_by(snapshot.complete);
            claim.released_at = claim.released_at.filter(|at| *at >= now);
            if let (Resource::Flows(entries), true) = (&claim.resource, snapshot.complete.processes) {
                claim.flow_timer = Some(flows::read_timer(claim.flow_timer, entries, now));
            }
        }
        let missing: Vec<(ClaimKey, Box<Claim>)> =
            self.claims.extract_if(.., |_, claim| !claim.in_last_look).collect();

        let mut departed = Vec::new();
        for (key, mut claim) in missing {
            let claim_type = claim.resource.claim_type();
            let was_sought = match claim_type {
                ClaimType::Conntrack => snapshot.flow_ports.covers(key.port),
                ClaimType::Socket => !(claim.is_leaked() && self.look.unlisted_ports.covers(key.port)),
                _ => true,
            };
            if !(claim.resource.is_covered_by(snapshot.complete) && was_sought) {
                // Only what the last complete look had is kept unseen, and that bounds the table.
                if claim.is_leaked()
                    || (claim.attribution.ownership.run().is_some() && !claim.is_from_partial_look)
                {
                    self.claims.insert(key, claim);
                } else {
                    self.remember_mapping(&claim);
                }
                continue;
            }
            self.note_release(&claim, now, changes);
            changes.extend(count_binds(&mut claim, false));
            if claim.is_leaked() {
                departed.push(claim);
            }
        }
        self.index_ranges();
        departed
    }

    pub(super) fn index_ranges(&mut self) {
        let ranges = self.claims.iter().filter(|(_, claim)| claim.resource.ports().has_several());
        self.ranges = ranges.map(|(key, claim)| (claim.resource.ports(), key.clone())).collect();
    }

    fn note_release(&mut self, claim: &Claim, now: Time, changes: &mut Vec<LedgerChange>) {
        let (key, released) = (claim.attribution.ownership.run(), claim.released_at.unwrap_or(now));
        let died = key.and_then(|key| self.runs.get(key)?.witnessed_death());
        if let (Some(engine), Some(grace_began), false) =
            (claim.attribution.engine, claim.suspect_since.or(died), claim.is_leaked())
        {
            self.releases.latest.push(Release {
                engine,
                ports: claim.resource.ports(),
                grace_began,
                at: released,
            });
        }
        self.remember_mapping(claim);
        if let Some(died) =
            died.filter(|_| !claim.is_leaked() && (claim.history.owner == key || claim.flow_timer.is_some()))
        {
            changes
                .push(Change::Released { claim: claim.resource.claim_type(), after: released.since(died) });
        }
    }

    /// So that it has its owner's name if it comes back.
    fn remember_mapping(&mut self, claim: &Claim) {
        let run = claim.attribution.ownership.run().and_then(|key| self.runs.get_mut(key));
        let mapping = claim.mapping().filter(|_| claim.resource.claim_type() != ClaimType::Conntrack);
        if let Some((run, mapping)) = run.zip(mapping) {
            run.remember(mapping);
            if claim.resource.claim_type() == ClaimType::Forward {
                run.note_lost_rule(mapping);
            }
        }
    }

    pub(super) fn take_attribution(&mut self, claim: &mut Claim, mut attribution: Attribution, now: Time) {
        // Names vanish with containers, so an owner that was once known stays known.
        let known = claim.attribution.ownership.run().filter(|_| claim.attribution.ownership.is_dead());
        attribution.ownership = match attribution.ownership {
            Ownership::Gone(owner) => {
                let same =
                    known.filter(|key| self.runs.get(*key).is_some_and(|run| run.owner.id == owner.id));
                Ownership::Dead(Some(same.unwrap_or_else(|| self.runs.dead(&owner, now))))
            }
            Ownership::Dead(None) => Ownership::Dead(known),
            // Not knowing any more does not end a leak, but nothing may be done about it.
            Ownership::Unknown(reason) if claim.is_leaked() => return claim.attribution.doubt = Some(reason),
            ownership => ownership,
        };
        // Another owner gets a grace of its own.
        if known.is_some() && attribution.ownership.run() != known {
            claim.suspect_since = None;
            claim.has_new_owner = true;
        }
        if claim.is_leaked() && attribution.ownership.is_dead() {
            keep_kind_while_holder_exits(claim, &mut attribution);
        }
        // The container at its target may have been its owner, and has died before its engine said.
        if claim.attribution.doubt.is_some()
            && claim.attribution.misroutes_to != attribution.misroutes_to
            && !claim.is_leaked()
        {
            claim.suspect_since = claim.attribution.misroutes_to.map_or(claim.suspect_since, |_| Some(now));
        }
        if !attribution.ownership.is_dead() {
            claim.suspect_since = None;
            claim.engine_needs = EngineNeeds::default();
            claim.blocked_a_bind &= !claim.attribution.ownership.is_dead();
        } else if claim.suspect_since.is_none() {
            let owner = attribution
                .ownership
                .run()
                .filter(|key| claim.attribution.ownership == Ownership::Live(*key));
            let died = owner.and_then(|key| self.runs.get(key)?.witnessed_death());
            claim.suspect_since = Some(died.unwrap_or(now));
        }
        let is_same_victim = claim.attribution.misroutes_to == attribution.misroutes_to;
        claim.misrouting_since = attribution
            .misroutes_to
            .map(|_| claim.misrouting_since.filter(|_| is_same_victim).unwrap_or(now));
        claim.attribution = attribution;
    }
}

/// A look may list a socket, and then find its holder gone or without its mounts. That is no other kind of leak.
fn keep_kind_while_holder_exits(claim: &Claim, attribution: &mut Attribution) {
    let (known, holders) = (&claim.attribution, claim.resource.holders());
    let is_still_there = |survivor: &Process| holders.iter().any(|holder| holder.key == survivor.key);
    if claim.is_socket() && holders.is_empty() {
        attribution.kind = known.kind.or(attribution.kind);
    } else if attribution.kind == Some(Kind::InheritedSocket)
        && matches!(&known.evidence, Evidence::OutlivedOwner(survivor) if is_still_there(survivor))
    {
        attribution.kind = known.kind;
        attribution.evidence = known.evidence.clone();
    }
}
