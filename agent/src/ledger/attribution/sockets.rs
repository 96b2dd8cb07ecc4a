//! Whose is a socket?

use std::sync::Arc;

use super::holders::{self, Relation};
use super::index::AttributionIndex;
use super::proxies::{held_by_daemon, held_by_proxy};
use crate::ledger::state::{Attribution, Basis, Claim, Doubt, Evidence, Ownership};
use crate::model::{Kind, Origin, Owner, Process, ProcessKey, Role, RunKey, Socket};

type Holders<'a> = [(&'a Arc<Process>, Relation)];

/// The first rule that fits decides. A socket belongs:
///
/// 1. To nobody, if it is the kernel's own or serves portleak's metrics. To someone unknown, if a process
///    outside this PID namespace may hold it.
/// 2. To the live container whose process holds it.
/// 3. To nobody, if systemd holds it and no survivor does: this is socket activation, or a unit has stored
///    it.
/// 4. As [`super::proxies`] says, if an engine's proxy holds it.
/// 5. Likewise if an engine's daemon holds it, or an engine did at an earlier look. If that finds no
///    owner, the next rules apply.
/// 6. To nobody, if its holder lives on and it was not made in a live container.
/// 7. To someone unknown, if it was made in a dead container, was never seen held, and may be a tunnel
///    device's.
/// 8. To the container of the survivor that holds it, or in whose cgroup it was made, even a removed one.
/// 9. Else to nobody. It is unknown if it was made in a removed cgroup that cannot be named.
pub fn attribute(index: &AttributionIndex, claim: &Claim, socket: &Socket) -> Attribution {
    let holders: Vec<_> = socket
        .holders
        .iter()
        .map(|holder| (holder, holders::relation(index, claim, socket, holder)))
        .collect();
    let maker = maker(index, claim, socket);
    of_kernel_or_observer(claim, socket)
        .or_else(|| socket.may_be_held_out_of_sight.then(|| Attribution::unknown(Doubt::HeldOutOfSight)))
        .or_else(|| held_by_live_container(claim, &holders))
        .or_else(|| kept_by_service_manager(&holders, maker.is_some()))
        .or_else(|| held_by_proxy(index, claim, socket))
        .or_else(|| held_by_daemon(index, claim, socket))
        .or_else(|| held_by_what_lives_on(&holders).filter(|_| !matches!(maker, Some(Ownership::Live(_)))))
        .or_else(|| may_be_a_tunnels(claim, socket, maker.as_ref()))
        .or_else(|| made_or_held_in_container(&holders, maker))
        .unwrap_or_else(|| without_container(claim, socket))
}

fn of_kernel_or_observer(claim: &Claim, socket: &Socket) -> Option<Attribution> {
    let is_kernels = socket.origin == Origin::Kernel && !claim.history.was_held;
    let evidence = if is_kernels { Evidence::KernelsOwn } else { Evidence::OwnMetrics };
    (is_kernels || socket.holders.iter().any(|holder| holder.role == Role::Observer))
        .then(|| Attribution::new(Ownership::Unowned, evidence))
}

fn keys_of(holders: &Holders, is_wanted: impl Fn(&Relation) -> bool) -> Vec<ProcessKey> {
    holders.iter().filter(|(_, relation)| is_wanted(relation)).map(|(holder, _)| holder.key).collect()
}

fn held_by_live_container(claim: &Claim, holders: &Holders) -> Option<Attribution> {
    let members = holders.iter().filter_map(|(holder, relation)| match relation {
        Relation::Member(key) => Some((holder, *key)),
        _ => None,
    });
    let (holder, key) = members.min_by_key(|(_, key)| Some(*key) != claim.history.owner)?;
    let evidence = Evidence::HeldByMember(Arc::clone(holder));
    let own_holders = keys_of(holders, |relation| *relation == Relation::Member(key));
    Some(Attribution { own_holders, ..Attribution::new(Ownership::Live(key), evidence) })
}

/// It keeps a socket only for a unit: one that it starts on demand, or one that has stored the socket with it.
fn kept_by_service_manager(holders: &Holders, was_made_in_container: bool) -> Option<Attribution> {
    let is_so = holders.iter().any(|(holder, _)| holder.role == Role::ServiceManager)
        && !holders.iter().any(|(_, relation)| matches!(relation, Relation::Survivor(_)));
    let evidence = if was_made_in_container { Evidence::KeptForUnit } else { Evidence::SocketActivation };
    is_so.then(|| Attribution::new(Ownership::Unowned, evidence))
}

fn held_by_what_lives_on(holders: &Holders) -> Option<Attribution> {
    let (holder, _) = holders.iter().find(|(_, relation)| *relation == Relation::LivesOn)?;
    let evidence = Evidence::LivesOn(Arc::clone(holder));
    // Its children in the same cgroup live on with it.
    let same_cgroup = holders
        .iter()
        .filter(|(other, _)| other.own_cgroup.is_some() && other.own_cgroup == holder.own_cgroup);
    Some(Attribution {
        own_holders: same_cgroup.map(|(other, _)| other.key).collect(),
        ..Attribution::new(Ownership::Unowned, evidence)
    })
}

/// A tunnel's socket carries the cgroup of whoever made the device.
fn may_be_a_tunnels(claim: &Claim, socket: &Socket, maker: Option<&Ownership>) -> Option<Attribution> {
    (socket.may_be_kernels && !claim.history.was_held && maker?.is_dead())
        .then(|| Attribution::unknown(Doubt::MayBeTunnel))
}

fn made_or_held_in_container(holders: &Holders, maker: Option<Ownership>) -> Option<Attribution> {
    let mut homes = holders.iter().filter_map(|(_, relation)| match relation {
        Relation::Survivor(home) => Some(home.clone()),
        _ => None,
    });
    let ownership = homes.next().or(maker)?;
    let survivor = holders
        .iter()
        .find(|(_, relation)| matches!(relation, Relation::Survivor(_) | Relation::Escaped { .. }));
    let (kind, evidence) = match survivor.filter(|_| ownership.is_dead()) {
        Some((survivor, _)) => (Kind::SurvivingProcess, Evidence::OutlivedOwner(Arc::clone(survivor))),
        None => (
            Kind::InheritedSocket,
            Evidence::MadeInOwner(holders.first().map(|(holder, _)| Arc::clone(holder))),
        ),
    };
    let own_holders = keys_of(holders, |relation| {
        ownership.is_dead()
            && matches!(relation, Relation::Survivor(_) | Relation::Escaped { is_certain: true })
    });
    Some(Attribution { kind: Some(kind), own_holders, ..Attribution::new(ownership, evidence) })
}

fn without_container(claim: &Claim, socket: &Socket) -> Attribution {
    let was_the_hosts = !claim.is_new && claim.attribution.ownership == Ownership::Unowned;
    if socket.origin == Origin::RemovedCgroup && !was_the_hosts {
        return Attribution::unknown(Doubt::CgroupRemoved);
    }
    Attribution::new(
        Ownership::Unowned,
        if socket.holders.is_empty() { Evidence::HeldByNobody } else { Evidence::HeldOnHost },
    )
}

/// The container that the socket was made in.
fn maker(index: &AttributionIndex, claim: &Claim, socket: &Socket) -> Option<Ownership> {
    if let Some(key) = claim.history.made_in {
        return Some(index.ownership_of(key));
    }
    let Origin::Container { id, runtime, cgroup_removed } = &socket.origin else { return None };
    Some(match index.runs.live(id) {
        // A restart makes a new cgroup under the old name.
        Some((key, run)) if !(*cgroup_removed && run.kernel.populated) => Ownership::Live(key),
        _ => Ownership::Gone(Owner::new(id.clone(), *runtime)),
    })
}

/// The live run that a socket was made in, to be remembered past that run's death.
pub fn made_in(
    index: &AttributionIndex,
    claim: &Claim,
    socket: &Socket,
    attribution: &Attribution,
) -> Option<RunKey> {
    match (&socket.origin, &attribution.ownership) {
        (Origin::Container { id, cgroup_removed: false, .. }, _) => {
            index.runs.live(id).filter(|(_, run)| run.born <= claim.first_seen).map(|(key, _)| key)
        }
        // Where the kernel does not say, a socket that only the container had when we met it is its own.
        (Origin::Unknown, Ownership::Live(key)) if attribution.basis == Basis::Workload && claim.is_new => {
            (attribution.own_holders.len() == socket.holders.len()).then_some(*key)
        }
        _ => None,
    }
}
