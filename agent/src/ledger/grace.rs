//! The grace: how long a dead owner's claim may stay, and what earns its engine more time.
//!
//! Sockets get `grace`. Rules and flows get `forward_grace`, because engines remove them later. It runs
//! from the owner's death, or from when the claim was first seen if that is later. An engine that is still
//! at work gets more:
//!
//! - The engine still holds other dead containers' sockets: a fifth longer for each of those containers.
//!   *Limit:* the forward grace.
//! - The engine has just launched the proxy, and its container may be starting: one forward grace from the
//!   launch. *Limit:* the forward grace.
//! - The engine releases another port of the same teardown: one `grace` from that release. *Limit:* until
//!   that teardown's last release.
//! - The engine uses or waits for half a CPU or more, and has not yet dropped the container from its list:
//!   one `grace` from that look. *Limit:* renewed for 120 s from the start of the grace, or from the
//!   engine's last release.
//!
//! The same teardown means claims whose grace began before this one's, or after it by no more than the
//! difference between the two graces. Misrouting cuts all of this short: such a claim is leaked after one
//! `grace`, unless a doubt remains.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Ledger;
use crate::ledger::state::Claim;
use crate::model::{PortRange, Runtime, State, Time};
use crate::profiles;

/// Our own questions must not reach this, though on a slow node they take a fifth of a CPU.
const BUSY_PERCENT: u32 = 50;
/// An engine that is busy for this long and releases nothing is busy with something else.
pub const LONGEST_WITHOUT_PROGRESS: Duration = Duration::from_secs(120);

/// The load is known from the second look that reads it, and no engine is called idle before.
const TIME_TO_MEASURE: Duration = Duration::from_millis(1200);

/// A claim that went within its grace.
pub struct Release {
    pub engine: Runtime,
    pub ports: PortRange,
    pub grace_began: Time,
    pub at: Time,
}

#[derive(Default)]
pub struct Releases {
    /// Those that the last look has shown, until they have been credited.
    pub latest: Vec<Release>,
    /// How many dead containers' sockets are within their grace.
    backlog: BTreeMap<Runtime, u32>,
}

impl Ledger {
    /// Notes on each waiting claim what the last look has shown of its engine's work.
    pub(super) fn credit_engines<'a>(&mut self, claims: impl Iterator<Item = &'a mut Claim>) {
        let (now, load) = (self.look.started.time, std::mem::take(&mut self.look.engine_load_percent));
        let mut releases = std::mem::take(&mut self.releases.latest);
        releases.sort_by_key(|release| release.grace_began);
        // Only a bounded set of deaths counts, or a node that is never at rest would never have a leak.
        let same_teardown = self.policy.forward_grace.saturating_sub(self.policy.grace);
        let mut owners = BTreeSet::new();
        for claim in claims {
            let (Some(engine), Some(since)) = (claim.attribution.engine, claim.suspect_since) else {
                continue;
            };
            if !is_waiting(claim) {
                continue;
            }
            let earlier = releases.iter().take_while(|release| release.grace_began <= since + same_teardown);
            // A successor that fails to start adds and removes a rule on the very port, and that shows no progress.
            let mut progress = earlier.filter(|release| {
                release.engine == engine && !release.ports.overlaps(claim.resource.ports())
            });
            claim.engine_progressed = claim.engine_progressed.max(progress.next().map(|release| release.at));

            let has_patience =
                now < since.max(claim.engine_progressed.unwrap_or(since)) + LONGEST_WITHOUT_PROGRESS;
            if has_patience && self.may_be_in_engines_hands(claim) {
                let needed = match &load {
                    Some(load) => is_busy(engine, load).then_some(self.policy.grace),
                    None => (!claim.engine_needs.is_measured).then_some(TIME_TO_MEASURE),
                };
                let needs = &mut claim.engine_needs;
                needs.is_measured |= load.is_some();
                needs.until = needs.until.max(needed.map_or(since, |needed| now + needed));
            }
            if claim.is_socket() {
                let owner = claim
                    .attribution
                    .ownership
                    .run()
                    .ok_or(claim.attribution.target.map(|target| target.ip()));
                owners.insert((engine, owner));
            }
        }
        self.releases.backlog.clear();
        for (engine, _) in owners {
            *self.releases.backlog.entry(engine).or_default() += 1;
        }
    }

    /// Whether its engine may yet release it, or start the container that it is for.
    fn may_be_in_engines_hands(&self, claim: &Claim) -> bool {
        match claim.history.owner.and_then(|key| self.runs.get(key)) {
            Some(run) => !run.is_written_off(),
            None => claim.attribution.launched.is_some() || claim.was_seen_to_appear,
        }
    }

    /// When the claim's grace ends, if its owner is dead.
    pub(super) fn deadline(&self, claim: &Claim) -> Option<Time> {
        let (since, policy) = (claim.suspect_since?, &self.policy);
        let grace = match claim.attribution.goes_with_rule {
            true => policy.forward_grace,
            false => policy.grace_for(claim.resource.claim_type()),
        };
        // An engine that has lost many containers at once is slow to free even the first one's ports.
        let others = claim
            .attribution
            .engine
            .and_then(|engine| self.releases.backlog.get(&engine))
            .map_or(0, |all| all - 1);
        let backlog = since + grace + grace / 5 * others;
        let starting = claim.attribution.launched.map_or(since, |launched| launched + policy.forward_grace);
        let expected = backlog.max(starting).min(since + policy.forward_grace).max(since + grace);
        let releasing = claim.engine_progressed.map_or(since, |released| released + policy.grace);
        let deadline = expected.max(releasing).max(claim.engine_needs.until);
        // Traffic that reaches the wrong container is harm, which waits for no engine.
        let harm = claim.misrouting_since.filter(|_| claim.attribution.doubt.is_none());
        Some(harm.map_or(deadline, |began| deadline.min(began + policy.grace)))
    }

    /// Whether it is a proxy whose container may be yet to start.
    pub(super) fn is_just_launched(&self, claim: &Claim) -> bool {
        claim
            .attribution
            .launched
            .is_some_and(|launched| self.look.started.time < launched + self.policy.forward_grace)
    }

    /// The first of a dead owner's claims on a port to leak takes the others along.
    pub fn seconds_of_grace_left(&self, claim: &Claim) -> u64 {
        let leaders = self.claims_in(claim.resource.ports()).filter(|other| self.goes_with(claim, other));
        let end = leaders.chain([claim]).filter_map(|it| self.deadline(it)).min();
        end.map_or(0, |end| end.since(self.look.started.time).as_secs())
    }
}

fn is_waiting(claim: &Claim) -> bool {
    (claim.has_new_owner || !matches!(claim.state, State::Leaked | State::Unknown))
        && claim.ignored_by.is_none()
}

fn is_busy(engine: Runtime, load: &BTreeMap<Runtime, u32>) -> bool {
    let workers = [Some(engine), profiles::of(engine).works_through].into_iter().flatten();
    workers.filter_map(|runtime| load.get(&runtime)).sum::<u32>() >= BUSY_PERCENT
}
