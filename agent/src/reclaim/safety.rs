//! What the ledger's own facts rule out, even for a confirmed leak. The veto checks again without them.

use crate::ledger::state::{Claim, Decision, Obstacle, Protection, Resource, Run};
use crate::ledger::{ConfirmedLeak, Ledger};
use crate::model::{Kind, Process, Role};

/// One holder that may not be signalled stops it all, since ending the others would free nothing.
pub fn check<'a>(ledger: &'a Ledger, leak: &ConfirmedLeak<'a>) -> Result<(), Obstacle<'a>> {
    if cfg!(feature = "alarmist") {
        return Ok(());
    }
    for claim in leak.claims().iter().copied() {
        if claim.is_socket() && claim.resource.holders().is_empty() {
            return Err(Obstacle::InFlight);
        }
        if let Resource::Forward(forward) = &claim.resource
            && let Some(keeper) = forward.rule.keeper
        {
            return Err(Obstacle::KeptBy(keeper, claim));
        }
        for holder in claim.resource.holders() {
            if let Some(protection) = protection(ledger, claim, holder) {
                return Err(Obstacle::Protected(holder, protection));
            }
        }
    }
    ledger.living_beside(leak.claims()).map_or(Ok(()), |other| Err(Obstacle::AlsoServes(other)))
}

/// With nobody there to read the plan, an address that nothing has is not enough.
pub fn check_automatic<'a>(ledger: &Ledger, decision: &Decision, kinds: &[Kind]) -> Result<(), Obstacle<'a>> {
    if decision.leaked.is_empty() || !decision.leaked.iter().all(|claim| has_witness(ledger, claim)) {
        return Err(Obstacle::DeathUnseen);
    }
    deciding_kinds(&decision.leaked)
        .find(|kind| !kinds.contains(kind))
        .map_or(Ok(()), |kind| Err(Obstacle::KindIsManual(kind)))
}

pub fn has_witness(ledger: &Ledger, claim: &Claim) -> bool {
    cfg!(feature = "alarmist") || ledger.run_of(claim).is_some_and(Run::is_proven_dead)
}

/// The leak's own kind, and each that has a process ended. A proxy's rule and flows go with the proxy.
pub fn deciding_kinds(leaked: &[&Claim]) -> impl Iterator<Item = Kind> {
    let own = leaked.iter().filter_map(|claim| claim.attribution.kind).min();
    leaked.iter().filter(|claim| claim.is_socket()).filter_map(|claim| claim.attribution.kind).chain(own)
}

fn protection(ledger: &Ledger, claim: &Claim, holder: &Process) -> Option<Protection> {
    let live_run = holder.container.as_ref().and_then(|id| ledger.runs().live(id));
    let is_of_live_run = live_run
        .is_some_and(|(_, run)| run.kernel.init.is_none_or(|init| init.started <= holder.key.started));
    let is_own = claim.attribution.own_holders.contains(&holder.key) && !is_of_live_run;
    let may_be_own = claim.attribution.kind == Some(Kind::SurvivingProcess) && holder.isolation.is_some();
    let protections = [
        (holder.key.pid == 1 || holder.role == Role::ServiceManager, Protection::ServiceManager),
        (holder.is_daemon(), Protection::Daemon),
        (!is_own && may_be_own, Protection::NotProvenOwn),
        (!is_own, Protection::OnlyReceived),
        (!is_same_user(ledger, claim, holder), Protection::OtherUser),
    ];
    protections.into_iter().find_map(|(applies, protection)| applies.then_some(protection))
}

/// Any user can make up a container, so what a user's container has left may cost only that user's
/// processes. Where the container was never seen, the socket says whose it was.
fn is_same_user(ledger: &Ledger, claim: &Claim, holder: &Process) -> bool {
    match (ledger.run_of(claim).filter(|run| run.kernel.last_seen.is_some()), &claim.resource, holder.account)
    {
        (Some(run), ..) if run.user.is_none() => true,
        (Some(run), _, Some(account)) => run.user == Some(account.user),
        (None, Resource::Socket(socket), Some(account)) => {
            socket.uid.map_or(matches!(holder.role, Role::Proxy(_)), |uid| {
                [0, account.uid, account.user].contains(&uid)
            })
        }
        _ => false,
    }
}
