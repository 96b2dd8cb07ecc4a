//! For whom does an engine's proxy or daemon hold a socket?
//!
//! - **docker-proxy**: whoever its mapping belongs to.
//! - **conmon, rootlessport, slirp4netns or nerdctl's reserver**: the container that is named by its
//!   arguments, by the conmon at the end of its pipe, by the name of its Unix socket, or by its pid file.
//! - **pasta**: the container in the network namespace that pasta has open. If only other processes are
//!   there, nobody.
//! - **Incus's `forkproxy`**: the instance whose init's pid is in its arguments. While that init runs,
//!   nobody.
//! - **kubelet, cri-dockerd or CRI-O, on a port that has a `KUBE-HP` rule**: the rule's owner, also after
//!   the rule has gone. The socket gets the rule's grace.
//! - **Podman 6's shared pasta**: nobody, until each of that user's containers that the port can have been
//!   added for was seen to die.
//! - **A proxy that shows none of this**: its owner at an earlier look, or else the container that
//!   publishes the port. Failing both it is `unknown`, except that a rootlessport without a conmon has a
//!   dead owner.
//! - **dockerd, CRI-O or rootlesskit**: a live container that publishes the port or has a rule on it.
//!   Failing that, its owner at an earlier look, the owner of the rule on the port, or a dead container
//!   that the engine still lists there.

use std::sync::Arc;

use super::forwarder::{Forwarder, JUST_DIED, LONGEST_START};
use super::index::AttributionIndex;
use super::mappings;
use crate::ledger::state::{Attribution, Basis, Claim, Doubt, Evidence, Ownership, Run};
use crate::model::{
    ClaimType, Kind, Mapping, Owner, Process, ProcessKey, Proxy, Role, RunKey, Runtime, Serves, Socket,
    same_host_address, socket_covers,
};
use crate::profiles;

/// Of several proxies, one that serves a live container decides.
pub fn held_by_proxy(index: &AttributionIndex, claim: &Claim, socket: &Socket) -> Option<Attribution> {
    let proxies = socket.holders.iter().filter_map(|holder| match &holder.role {
        Role::Proxy(proxy) => Some(of_one_proxy(index, claim, socket, holder, proxy)),
        _ => None,
    });
    let proxies: Vec<Attribution> = proxies.collect();
    let own_holders = proxies.iter().flat_map(|proxy| proxy.own_holders.clone()).collect();
    Some(Attribution { own_holders, ..proxies.into_iter().min_by_key(|proxy| proxy.ownership.is_dead())? })
}

fn of_one_proxy(
    index: &AttributionIndex,
    claim: &Claim,
    socket: &Socket,
    holder: &Arc<Process>,
    proxy: &Proxy,
) -> Attribution {
    let remembered = claim.history.owner_through_engine();
    let attribution = match proxy.serves {
        Serves::Target(target) => {
            let mapping = Mapping::new(socket.protocol, socket.address, target);
            mappings::attribute(&Forwarder {
                proxy: Some(holder),
                ..Forwarder::new(index, claim, mapping, Some(proxy.runtime))
            })
        }
        Serves::Starting if remembered.is_none() => Attribution::new(
            Ownership::Unowned,
            Evidence::Starting { container: None, since: holder.key.started },
        ),
        Serves::Container { ref id, .. }
            if let Some(start) =
                index.starts.get(id).filter(|_| remembered.is_none_or(|key| index.runs.is_alive(key))) =>
        {
            index.starting(start)
        }
        _ => {
            let ownership = served_by(index, socket, proxy, remembered);
            let ownership =
                ownership.unwrap_or_else(|| Ownership::Unknown(Doubt::ProxyUnreadable(holder.clone())));
            Attribution {
                basis: Basis::Engine,
                ..Attribution::new(ownership, Evidence::HeldForOwner(holder.clone()))
            }
        }
    };
    let serves_another = matches!(&proxy.serves, Serves::Container { id, supervisor }
        if is_anothers(index, id, remembered) && live_run(index, id, *supervisor).is_some());
    Attribution {
        kind: Some(Kind::OrphanedProxy),
        engine: Some(proxy.runtime),
        launched: (proxy.child_of_engine && remembered.is_none()).then_some(holder.key.started),
        own_holders: if serves_another { Vec::new() } else { vec![holder.key] },
        ..attribution
    }
}

/// A proxy that does not lead to an address. `None` if nothing says whose it is.
fn served_by(
    index: &AttributionIndex,
    socket: &Socket,
    proxy: &Proxy,
    remembered: Option<RunKey>,
) -> Option<Ownership> {
    let (live, never_seen) = match &proxy.serves {
        Serves::Container { id, supervisor } => (
            live_run(index, id, *supervisor).filter(|_| !is_anothers(index, id, remembered)),
            Some(Ownership::Gone(Owner::new(id.clone(), Some(proxy.runtime)))),
        ),
        Serves::Instance { is_running: true, .. } => return Some(Ownership::Unowned),
        Serves::Instance { name, .. } => {
            return Some(Ownership::Gone(Owner {
                name: Some(name.clone()),
                ..Owner::new(name.clone(), Some(proxy.runtime))
            }));
        }
        Serves::Network(inode) if index.is_network_inhabited(*inode) => {
            (index.container_in_network(*inode), Some(Ownership::Unowned))
        }
        Serves::Network(inode) => (index.container_in_network(*inode), Some(Ownership::Dead(None))),
        serves => (
            None,
            published_through(index, socket, Some(proxy.runtime))
                .or((*serves == Serves::Nobody).then_some(Ownership::Dead(None))),
        ),
    };
    live.or(remembered).map(|key| index.ownership_of(key)).or(never_seen)
}

fn live_run(index: &AttributionIndex, id: &str, supervisor: Option<ProcessKey>) -> Option<RunKey> {
    let (key, run) = index.runs.live(id)?;
    (supervisor.is_none() || run.kernel.supervisor.is_none() || run.kernel.supervisor == supervisor)
        .then_some(key)
}

/// A supervisor may have inherited another container's socket by accident.
fn is_anothers(index: &AttributionIndex, id: &str, remembered: Option<RunKey>) -> bool {
    remembered.and_then(|key| index.runs.get(key)).is_some_and(|run| *run.owner.id != *id)
}

/// A daemon holds it, or an engine did at an earlier look.
pub fn held_by_daemon(index: &AttributionIndex, claim: &Claim, socket: &Socket) -> Option<Attribution> {
    let daemon = socket.holders.iter().find(|holder| holder.is_daemon());
    let engine =
        daemon.and_then(|daemon| if let Role::Daemon(runtime) = daemon.role { Some(runtime) } else { None });
    if let Some(start) = engine.and_then(|engine| index.start_on(socket, engine)) {
        return Some(Attribution { kind: Some(Kind::OrphanedProxy), ..index.starting(start) });
    }
    let was_leaked = claim.is_leaked() && claim.attribution.basis != Basis::Workload;
    let holds_host_ports =
        daemon.is_some_and(|daemon| profiles::lists(|it| it.host_port_holders, &daemon.comm));
    let by_port = |daemon: &Arc<Process>| match daemon.role {
        _ if holds_host_ports => of_host_port_rule(index, socket),
        Role::UserForwarder { user } => forwarded_for_user(index, claim, user),
        _ => published_through(index, socket, engine),
    };
    let ownership = match (daemon.and_then(by_port), claim.history.owner_through_engine()) {
        (Some(live @ Ownership::Live(_)), _) => live,
        (_, Some(key)) => index.ownership_of(key),
        (by_port, None) => by_port.or_else(|| was_leaked.then(|| claim.attribution.ownership.clone()))?,
    };
    // A proxy can lose what identified it, such as its pid file, and is a proxy still.
    let former = || socket.holders.iter().filter(|holder| claim.history.own_holders.contains(&holder.key));
    let (kind, evidence) = match daemon.or(former().next()) {
        Some(holder) => (Kind::OrphanedProxy, Evidence::HeldForOwner(holder.clone())),
        None => (Kind::InheritedSocket, Evidence::OpenedForOwner(socket.holders.first().cloned())),
    };
    let rule =
        index.siblings(socket.port()).find(|sibling| sibling.ownership == ownership && daemon.is_some());
    Some(Attribution {
        basis: Basis::Engine,
        kind: Some(kind),
        target: rule.and_then(|rule| rule.target_of(socket.port())),
        engine: engine.or(claim.attribution.engine),
        own_holders: former().map(|holder| holder.key).collect(),
        goes_with_rule: holds_host_ports,
        ..Attribution::new(ownership, evidence)
    })
}

/// kubelet binds every address for a rule, even for one that takes a single address.
fn of_host_port_rule(index: &AttributionIndex, socket: &Socket) -> Option<Ownership> {
    let rules = index
        .siblings(socket.port())
        .filter(|it| it.is_host_port_rule && socket_covers(socket.address.ip(), it.address));
    rules.min_by_key(|rule| rule.ownership.is_dead()).map(|rule| rule.ownership.clone())
}

/// Nothing says for which of a user's containers a port was added. It is left behind once every
/// container that it can have been added for has been seen to die.
fn forwarded_for_user(index: &AttributionIndex, claim: &Claim, user: u32) -> Option<Ownership> {
    let was_there = |run: &Run| {
        run.user == Some(user)
            && run.born <= claim.first_seen + LONGEST_START
            && run.death.is_none_or(|death| claim.first_seen <= death.at + JUST_DIED)
    };
    let candidates: Vec<(RunKey, &Run)> = index.runs.iter().filter(|(_, run)| was_there(run)).collect();
    match candidates[..] {
        _ if !candidates.iter().all(|(_, run)| run.is_proven_dead()) => None,
        [] => None,
        [(key, _)] => Some(Ownership::Dead(Some(key))),
        _ => Some(Ownership::Dead(None)),
    }
}

/// For whom `engine`, or with `None` a rootless port driver, would hold this socket.
fn published_through(
    index: &AttributionIndex,
    socket: &Socket,
    engine: Option<Runtime>,
) -> Option<Ownership> {
    let (port, address) = (socket.port(), socket.address.ip());
    let publishes = |run: &Run| {
        engine.map_or(run.user.is_some(), |engine| run.owner.runtime == Some(engine))
            && run.listed_on(port).any(|published| same_host_address(published.host.ip(), address))
    };
    if let Some((key, _)) = index.publishers(port).find(|(_, run)| run.is_alive() && publishes(run)) {
        return Some(Ownership::Live(key));
    }
    let rules = index.siblings(port).filter(|sibling| {
        matches!(sibling.claim, ClaimType::Forward | ClaimType::Reservation)
            && engine.is_some()
            && sibling.engine == engine
            && same_host_address(sibling.address, address)
    });
    let rule = rules.min_by_key(|rule| rule.ownership.is_dead()).map(|rule| rule.ownership.clone());
    rule.or_else(|| {
        Some(Ownership::Dead(Some(
            index.last_publisher(port, |run| run.engine.listed_running && publishes(run))?,
        )))
    })
}
