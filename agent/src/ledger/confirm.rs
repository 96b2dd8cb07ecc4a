//! Acting needs more than alerting. Only this file can make a [`ConfirmedLeak`], and only one of
//! those can be planned for.

use super::Ledger;
use super::claim::{Claim, Thing};
use crate::model::{Protocol, Time, source};

/// Leaked claims on one port, as a complete and fresh look has shown them. The owner's death has
/// a witness, or nothing has the address that they lead to.
pub struct ConfirmedLeak<'a> {
    claims: Vec<&'a Claim>,
}

impl<'a> ConfirmedLeak<'a> {
    pub fn claims(&self) -> &[&'a Claim] {
        &self.claims
    }
}

pub enum Unconfirmed<'a> {
    /// No look has ended since the question was put.
    StaleLook,
    IncompleteLook,
    Doubted(&'a str),
    NoWitness(&'a Claim),
    /// This proxy's container would get the very same rule.
    SuccessorStarting(&'a Claim),
}

impl Ledger {
    /// `claims` are leaked, and on one port. The look must have begun at `fresh_since` or later.
    pub(super) fn confirm<'a>(
        &'a self,
        claims: &[&'a Claim],
        fresh_since: Time,
    ) -> Result<ConfirmedLeak<'a>, Unconfirmed<'a>> {
        let complete = self.look.complete;
        if self.look.started.time < fresh_since {
            return Err(Unconfirmed::StaleLook);
        }
        if !(complete.processes && complete.sockets && complete.forwards) || self.is_down(source::SOCKETS) {
            return Err(Unconfirmed::IncompleteLook);
        }
        for claim in claims {
            let port = claim.thing.port();
            if !(claim.is_leaked() && claim.in_last_look)
                || (port.protocol == Protocol::Udp && !complete.flows)
            {
                return Err(Unconfirmed::IncompleteLook);
            } else if let Some(doubt) = &claim.finding.doubt {
                return Err(Unconfirmed::Doubted(doubt));
            } else if claim.finding.lacks_witness {
                return Err(Unconfirmed::NoWitness(claim));
            }
            let is_twin =
                |other: &&Claim| self.may_be_starting(other) && other.finding.target == claim.finding.target;
            if let (Thing::Forward(_), Some(proxy)) = (&claim.thing, self.claims_on(port).find(is_twin)) {
                return Err(Unconfirmed::SuccessorStarting(proxy));
            }
        }
        Ok(ConfirmedLeak { claims: claims.to_vec() })
    }
}
