//! Live containers' ports whose real clients are lost, for a cause that nobody intends.

use super::suspect;
use crate::ledger::Ledger;
use crate::ledger::state::{Fault, Symptom};
use crate::model::{Breakage, LossKind, Path, PathCause, Port, PortPaths, Time};

/// A rule may be meant, and a server that is not there may be starting, or never used.
fn unintended(path: &Path) -> Option<PathCause> {
    use PathCause::{ConntrackFull, NoForwarding, NoRoute, QueueFull, WrongAddress};
    let is_in_container = path.reaches.as_ref().is_some_and(|it| it.owner.is_some());
    // Many engines publish no port on loopback, and mean that.
    let is_on_loopback = path.cause == Some(NoRoute) && path.to.is_loopback();
    let cause = path.cause.filter(|_| path.outcome.is_failure() && !is_on_loopback)?;
    (matches!(cause, NoForwarding | NoRoute | ConntrackFull | QueueFull)
        || (cause == WrongAddress && is_in_container))
        .then_some(cause)
}

/// Whether the kernel would lose a client for that cause in this way.
fn fits(cause: PathCause, kind: LossKind) -> bool {
    match (cause, kind) {
        (PathCause::QueueFull, _) | (_, LossKind::QueueFull) => {
            (cause, kind) == (PathCause::QueueFull, LossKind::QueueFull)
        }
        (_, LossKind::Untold) => true,
        (PathCause::ConntrackFull, _) => kind == LossKind::Netfilter,
        (PathCause::WrongAddress, _) => kind == LossKind::NoSocket,
        _ => kind == LossKind::Other,
    }
}

impl Ledger {
    pub(super) fn unreachable_ports(&self, is_broken: impl Fn(&Fault) -> bool, now: Time) -> Vec<Fault> {
        let known = Vec::from_iter(
            self.faults
                .values()
                .filter(|it| it.kind == Breakage::Unreachable)
                .map(|it| (it.ports, it.symptom.cause)),
        );
        let fault = |(port, own): (&Port, &PortPaths)| {
            let (run, _) = self.runs.live(&own.owner.as_ref().filter(|_| !own.is_paused)?.id)?;
            // Where the kernel gives no reason, a rule in anyone's way may be what has lost them.
            let is_filtered = own.paths.iter().any(|path| path.cause == Some(PathCause::Filtered));
            let last_loss = |cause: PathCause| {
                self.losses
                    .last(*port, |kind| fits(cause, kind) && !(is_filtered && kind == LossKind::Untold))
            };
            let is_losing = |cause: &PathCause| {
                last_loss(*cause).is_some_and(|last| now < last + self.policy.forward_grace)
            };
            let fault = |cause: PathCause| {
                let symptom =
                    Symptom { cause: Some(cause), refreshed_after: last_loss(cause), ..Symptom::default() };
                suspect((*port).into(), Breakage::Unreachable, run, symptom)
            };
            // An agent cannot read a container's queues, so the lost clients alone show a full one.
            let shown = own.paths.iter().filter_map(unintended);
            let losing = shown.clone().chain([PathCause::QueueFull]).find(is_losing);
            // It stays broken when its clients give up.
            let goes_on = |it: &Fault| is_broken(it) && known.contains(&(it.ports, it.symptom.cause));
            losing.map(fault).or_else(|| shown.map(fault).find(goes_on))
        };
        self.followed.iter().flat_map(|followed| &followed.ports).filter_map(fault).collect()
    }

    /// Only a look changes the faults.
    pub(in crate::ledger) fn look_for_unreachable_ports(&mut self, now: Time) {
        if self.has_unreachable_ports() || !self.unreachable_ports(|_| false, now).is_empty() {
            self.schedule.look_at(now);
        }
    }

    /// Those too that are within their grace.
    pub fn has_unreachable_ports(&self) -> bool {
        self.faults.values().any(|fault| fault.kind == Breakage::Unreachable)
    }

    /// The client that shows what is wrong.
    pub fn path_at_fault(&self, fault: &Fault) -> Option<&Path> {
        let paths = &self.followed.as_ref()?.ports.get(&fault.ports.first_port())?.paths;
        paths.iter().find(|path| unintended(path).is_some() && path.cause == fault.symptom.cause)
    }

    /// Whether clients are lost on a port although the last time that it was followed showed nothing in their way.
    pub fn is_unexplained(&self, port: Port) -> bool {
        let own = self.followed.as_ref().and_then(|followed| followed.ports.get(&port));
        own.is_some_and(|own| own.paths.iter().any(|path| !path.outcome.is_failure()))
    }
}
