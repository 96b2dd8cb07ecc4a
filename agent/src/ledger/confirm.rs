//! Acting needs more than alerting. Only this file can make a [`ConfirmedLeak`] or a
//! [`ConfirmedBypass`], and only those can be planned for.

use super::Ledger;
use crate::ledger::state::{Claim, Fault, Obstacle, Resource};
use crate::model::{Breakage, Flows, Forward, Protocol, State, Time, source};

/// The claims of a leak, as a complete and fresh look has shown them. The owner's death has
/// a witness, or nothing has the address that they lead to.
pub struct ConfirmedLeak<'a> {
    claims: Vec<&'a Claim>,
}

impl<'a> ConfirmedLeak<'a> {
    pub fn claims(&self) -> &[&'a Claim] {
        &self.claims
    }
}

/// Flows that a fresh search has shown to pass by the rule of a live container, and to reach no socket.
pub struct ConfirmedBypass<'a>(&'a [Flows]);

impl ConfirmedBypass<'_> {
    pub fn flows(&self) -> &[Flows] {
        self.0
    }
}

impl Ledger {
    /// What a look only remembers from an earlier one is not enough to act on.
    fn lacks_full_look(&self, since: Time) -> bool {
        self.last_full_look < Some(since)
    }

    pub fn confirm_bypass<'a>(
        &self,
        fault: &'a Fault,
        fresh_since: Time,
    ) -> Result<ConfirmedBypass<'a>, Obstacle<'a>> {
        match fault.kind {
            Breakage::LostForward | Breakage::Unreachable => Err(Obstacle::LostForward(fault)),
            _ if self.look.started.time < fresh_since => Err(Obstacle::StaleLook),
            _ if self.is_blind()
                || self.lacks_full_look(fresh_since)
                || !self.untranslated.was_searched_since(fresh_since) =>
            {
                Err(Obstacle::IncompleteLook)
            }
            Breakage::BypassingFlow => Ok(ConfirmedBypass(&fault.symptom.flows)),
        }
    }

    /// `claims` are leaked. A full look must have begun at `fresh_since` or later.
    pub fn confirm<'a>(
        &'a self,
        claims: &[&'a Claim],
        fresh_since: Time,
    ) -> Result<ConfirmedLeak<'a>, Obstacle<'a>> {
        let complete = self.look.complete;
        if self.look.started.time < fresh_since {
            return Err(Obstacle::StaleLook);
        }
        if !complete.shows_all_claims() || self.is_down(source::SOCKETS) || self.lacks_full_look(fresh_since)
        {
            return Err(Obstacle::IncompleteLook);
        }
        for claim in claims {
            let ports = claim.resource.ports();
            if !(claim.is_leaked() && claim.in_last_look)
                || (ports.protocol == Protocol::Udp && !complete.flows)
            {
                return Err(Obstacle::IncompleteLook);
            } else if let Some(doubt) = &claim.attribution.doubt {
                return Err(Obstacle::Doubted(doubt));
            } else if claim.attribution.lacks_witness {
                return Err(Obstacle::NoWitness(claim));
            }
            let Resource::Forward(Forward { mapping, .. }) = &claim.resource else { continue };
            let is_twin = |other: &&Claim| {
                other.state == State::Releasing
                    && self.is_just_launched(other)
                    && other.shares_target_with(mapping)
            };
            if let Some(proxy) = self.claims_in(ports).find(is_twin) {
                return Err(Obstacle::SuccessorStarting(proxy));
            }
        }
        Ok(ConfirmedLeak { claims: claims.to_vec() })
    }
}
