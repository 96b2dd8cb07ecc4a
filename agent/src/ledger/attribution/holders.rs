//! What a process that holds a socket is to the containers.
//!
//! After a container's death, a holder of its socket is one of three things:
//!
//! - A **survivor** was the container's, and is still in its cgroup, or has been dropped into the root's or an
//!   engine's. The socket is a `surviving_process`.
//! - It **lives on** if it has moved to another cgroup, such as a systemd unit's; if it was put into a unit or
//!   scope from outside and may have been started by the container, as an installer's daemon is; if it is in the
//!   cgroup of a virtual machine or a system container; or if it has a container's mounts and nothing shows that
//!   this container has ended. The socket is healthy.
//! - A **stranger** only received the socket. That is an `inherited_socket`, and the holder is never signalled.

use super::index::AttributionIndex;
use crate::ledger::state::{Basis, Claim, Ownership, Run};
use crate::model::{ContainerId, Origin, Owner, Process, RunKey, Socket};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Relation {
    /// A process of this live run.
    Member(RunKey),
    /// It was this dead container's, and nothing has taken it over.
    Survivor(Ownership),
    /// It was a container's and has another supervisor, or it is in a sandbox that no engine here knows.
    LivesOn,
    /// It has escaped from some container, and no id says from which.
    Escaped { is_certain: bool },
    /// It has only been given the socket, or has made it on the host.
    Stranger,
}

pub fn relation(index: &AttributionIndex, claim: &Claim, socket: &Socket, holder: &Process) -> Relation {
    let Some(home) = home(index, claim, holder) else { return without_home(index, claim, socket, holder) };
    let id = match &home {
        Ownership::Live(key) => return Relation::Member(*key),
        Ownership::Gone(owner) => Some(&owner.id),
        _ => home.run().and_then(|key| Some(&index.runs.get(key)?.owner.id)),
    };
    // `ctr` names a cgroup after its container, whatever the name. The second of one name has that path as its id.
    let own_name = id.and_then(|id| id.rsplit('/').next());
    let has_moved = holder.own_cgroup.as_ref().is_some_and(|own| own_name != Some(&own.name));
    let is_named_by_mounts_alone = holder.container.is_none() && remembered(claim, holder).is_none();
    if has_moved || (is_named_by_mounts_alone && !id.is_some_and(|id| has_witness(index, socket, holder, id)))
    {
        return Relation::LivesOn;
    }
    Relation::Survivor(home)
}

/// Mounts say whose a process is, and not that the container is dead: its engine may make no cgroups.
fn has_witness(index: &AttributionIndex, socket: &Socket, holder: &Process, id: &ContainerId) -> bool {
    let had_cgroup = match &socket.origin {
        Origin::Container { id: maker, .. } => maker == id,
        origin => *origin == Origin::RemovedCgroup,
    };
    had_cgroup
        || index.runs.of(id).any(|(_, run)| run.is_alive() || run.is_proven_dead())
        || holder.isolation.as_ref().is_some_and(|own| own.had_cgroup && !own.is_supervised)
}

fn without_home(index: &AttributionIndex, claim: &Claim, socket: &Socket, holder: &Process) -> Relation {
    // Had it been the container's, a look would have shown it there.
    let watched_until = claim.history.owner.and_then(|key| index.runs.get(key)?.kernel.last_seen);
    let was_outside = watched_until.is_some_and(|until| holder.key.started < until);
    let may_be_makers_child = || match &socket.origin {
        Origin::Container { id, .. } => {
            let seen = index.runs.of(id).filter(|(_, run)| run.kernel.last_seen.is_some());
            seen.map(|(_, run)| run.born).min().is_none_or(|born| born <= holder.key.started)
        }
        origin => *origin == Origin::RemovedCgroup,
    };
    match (&holder.own_cgroup, &holder.isolation) {
        (Some(own), _) if own.is_guest || (own.was_moved_in && may_be_makers_child()) => Relation::LivesOn,
        (None, Some(own)) if !own.is_supervised && !was_outside => {
            Relation::Escaped { is_certain: own.made_by_runtime }
        }
        _ => Relation::Stranger,
    }
}

fn remembered(claim: &Claim, holder: &Process) -> Option<RunKey> {
    let history = &claim.history;
    history.owner.filter(|_| history.basis == Basis::Workload && history.own_holders.contains(&holder.key))
}

/// The container that a holder is, or was, a process of.
fn home(index: &AttributionIndex, claim: &Claim, holder: &Process) -> Option<Ownership> {
    let remembered = remembered(claim, holder);
    let Some(id) = holder.container.as_ref().or(holder.mounts_of()) else {
        return remembered.map(|key| index.ownership_of(key));
    };
    let is_younger = |run: &Run| run.kernel.init.is_some_and(|init| init.started > holder.key.started);
    let same_container = remembered.filter(|key| index.runs.get(*key).is_some_and(|run| run.owner.id == *id));
    Some(match (index.runs.live(id), same_container) {
        // The mounts that name a container are the same for each of its runs.
        (Some((_, run)), Some(earlier)) if is_younger(run) || holder.container.is_none() => {
            index.ownership_of(earlier)
        }
        (Some((_, run)), None) if is_younger(run) && holder.container.is_none() => {
            Ownership::Gone(run.owner.clone())
        }
        // A pod's containers all have the sandbox's mounts.
        (_, None) if holder.container.is_none() && remembered.is_some() => index.ownership_of(remembered?),
        (Some((key, _)), _) => Ownership::Live(key),
        (None, Some(key)) => Ownership::Dead(Some(key)),
        (None, None) => Ownership::Gone(Owner::new(id.clone(), None)),
    })
}
