//! A claim's state. No other file sets it.

use super::Ledger;
use super::bounds::MAX_LEAKED_CLAIMS;
use crate::ledger::state::{Claim, Doubt, Ownership};
use crate::model::{Depth, Kept, PortIndex, State, Time};

impl Ledger {
    pub(super) fn give_verdicts(&self, claims: &mut [&mut Claim]) {
        let mut room =
            MAX_LEAKED_CLAIMS.saturating_sub(claims.iter().filter(|claim| self.stays_leaked(claim)).count());
        let alone: Vec<State> = claims.iter().map(|claim| self.state_alone(claim)).collect();
        let leaked = (0..claims.len()).filter(|at| alone[*at] == State::Leaked);
        let leaked: PortIndex<usize> = leaked.map(|at| (claims[at].resource.ports(), at)).collect();
        for (at, state) in alone.into_iter().enumerate() {
            let goes_with_a_leak = state == State::Releasing
                && leaked.has_within(claims[at].resource.ports(), |other| {
                    self.goes_with(claims[at], claims[*other])
                });
            let mut state = if goes_with_a_leak { State::Leaked } else { state };
            let is_new_leak = state == State::Leaked && !claims[at].is_leaked();
            // With no room, a full look would change nothing, so none is waited for.
            let is_overdue =
                state == State::Releasing && self.deadline(claims[at]) <= Some(self.look.started.time);
            if room == 0 && (is_new_leak || is_overdue) {
                claims[at].attribution.doubt = Some(Doubt::TooManyLeaks);
                state = State::Unknown;
            }
            room = room.saturating_sub(is_new_leak.into());
            claims[at].state = state;
            claims[at].has_new_owner = false;
        }
    }

    /// The first arm that fits decides. Only a dead owner's claim has a deadline, so a verdict is taken
    /// back at the first look that finds the owner alive. A claim that waits only for a full look has the
    /// agent take one at once.
    fn state_alone(&self, claim: &Claim) -> State {
        match self.deadline(claim) {
            _ if claim.ignored_by.is_some() => State::Healthy,
            _ if matches!(claim.attribution.ownership, Ownership::Unknown(_)) => State::Unknown,
            None => State::Healthy,
            Some(_) if claim.is_leaked() => State::Leaked,
            Some(deadline) if self.look.started.time < deadline => State::Releasing,
            Some(_) if !self.is_beyond_doubt(claim) => State::Unknown,
            Some(deadline) if self.lacks_news(claim, deadline) => State::Releasing,
            Some(_) if self.look.depth < Depth::Full => State::Releasing,
            Some(_) => State::Leaked,
        }
    }

    pub(super) fn stays_leaked(&self, claim: &Claim) -> bool {
        claim.is_leaked() && self.state_alone(claim) == State::Leaked
    }

    /// A dead owner's rule need not sit out its longer grace once its proxy has been judged. But what
    /// came after the death may be a successor's, which leads to the same address.
    pub(super) fn goes_with(&self, claim: &Claim, leaked: &Claim) -> bool {
        let was_there = match claim.flow_timer {
            Some(timer) => timer.refreshed_after.is_some(),
            // No successor can have reserved a port that the leaked socket has. One that is only in the
            // engine's memory is known from the leaked claim itself.
            None if let Some(it) = claim.reservation() => {
                leaked.is_socket() || it.record.kept == Kept::InMemory
            }
            None => Some(claim.first_seen) <= leaked.suspect_since,
        };
        leaked.same_dead_owner(claim)
            && was_there
            && self.is_beyond_doubt(claim)
            && !self.is_just_launched(claim)
    }

    /// Whether nothing but a full look that begins `now` stands between a claim and its leak.
    pub(super) fn awaits_full_look(&self, claim: &Claim, now: Time) -> bool {
        let is_due = |deadline: Time| deadline <= now && !self.lacks_news(claim, deadline);
        claim.state == State::Releasing && self.deadline(claim).is_some_and(is_due)
    }

    fn is_beyond_doubt(&self, claim: &Claim) -> bool {
        let complete = self.look.complete;
        claim.attribution.doubt.is_none()
            && claim.in_last_look
            && complete.processes
            && claim.resource.is_covered_by(complete)
    }

    /// A flow that nobody sends on any more expires by itself, and an engine may have dropped its record.
    fn lacks_news(&self, claim: &Claim, deadline: Time) -> bool {
        let is_early = |refreshed: Time| refreshed + self.policy.forward_grace / 2 < deadline;
        self.awaits_engine(claim, deadline)
            || claim.flow_timer.is_some_and(|timer| timer.refreshed_after.is_none_or(is_early))
    }
}
