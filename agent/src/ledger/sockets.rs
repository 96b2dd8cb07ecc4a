//! Whose is a socket?

use super::claim::{Claim, Finding, Standing, Tie};
use super::holders::{self, Relation};
use super::mappings::{self, Lead, ProxyStart};
use super::run::{Run, RunKey};
use super::scene::Scene;
use crate::model::{
    ClaimType, Kind, Mapping, Origin, Owner, Process, ProcessKey, Proxy, Role, Runtime, Serves, Socket,
    same_host_address,
};

/// Daemons do not say for whom they hold a socket, so these are judged after the rules.
pub fn is_held_by_daemon(socket: &Socket) -> bool {
    let roles = || socket.holders.iter().map(|holder| &holder.role);
    roles().any(|role| matches!(role, Role::Daemon(_) | Role::PortDriver))
        && !roles().any(|role| matches!(role, Role::Proxy(_)))
}

type Holders<'a> = [(&'a Process, Relation)];

pub fn judge(scene: &Scene, claim: &Claim, socket: &Socket) -> Finding {
    let relate = |holder| (holder, holders::relation(scene, claim, socket, holder));
    let holders: Vec<(&Process, Relation)> = socket.holders.iter().map(|holder| relate(&**holder)).collect();
    let maker = maker(scene, claim, socket);
    of_kernel_or_observer(claim, socket)
        .or_else(|| held_by_live_container(scene, claim, &holders))
        .or_else(|| held_for_activation(claim, &holders).filter(|_| maker.is_none()))
        .or_else(|| held_for_engine(scene, claim, socket))
        .or_else(|| held_by_what_lives_on(&holders).filter(|_| !matches!(maker, Some(Standing::Live(_)))))
        .or_else(|| may_be_a_tunnels(claim, socket, maker.as_ref()))
        .or_else(|| made_or_held_in_container(scene, &holders, maker))
        .unwrap_or_else(|| without_container(claim, socket))
}

fn of_kernel_or_observer(claim: &Claim, socket: &Socket) -> Option<Finding> {
    let evidence = if socket.origin == Origin::Kernel && !claim.memory.was_held {
        "the kernel itself has it, for a tunnel or an in-kernel server"
    } else if socket.holders.iter().any(|holder| holder.role == Role::Observer) {
        "portleak serves its metrics here"
    } else {
        return None;
    };
    Some(Finding::new(Standing::Unowned, evidence))
}

fn keys_of(holders: &Holders, is_wanted: impl Fn(&Relation) -> bool) -> Vec<ProcessKey> {
    holders.iter().filter(|(_, relation)| is_wanted(relation)).map(|(holder, _)| holder.key).collect()
}

fn held_by_live_container(scene: &Scene, claim: &Claim, holders: &Holders) -> Option<Finding> {
    let members = holders.iter().filter_map(|(holder, relation)| match relation {
        Relation::Member(key) => Some((holder, *key)),
        _ => None,
    });
    let (holder, key) = members.min_by_key(|(_, key)| Some(*key) != claim.memory.owner)?;
    let evidence = format!("{holder} of {} holds it", scene.label(&Standing::Live(key)));
    let own_holders = keys_of(holders, |relation| *relation == Relation::Member(key));
    Some(Finding { own_holders, ..Finding::new(Standing::Live(key), evidence) })
}

fn held_for_activation(claim: &Claim, holders: &Holders) -> Option<Finding> {
    let is_so = claim.memory.tie == Tie::Workload
        && holders.iter().any(|(holder, _)| holder.role == Role::ServiceManager)
        && !holders.iter().any(|(_, relation)| matches!(relation, Relation::Survivor(_)));
    is_so.then(|| Finding::new(Standing::Unowned, "the service manager holds it, for socket activation"))
}

fn held_by_what_lives_on(holders: &Holders) -> Option<Finding> {
    let (holder, _) = holders.iter().find(|(_, relation)| *relation == Relation::LivesOn)?;
    let evidence = match &holder.own_cgroup {
        Some(own) => format!("{holder} holds it, and lives in the cgroup {}", own.name),
        None => format!("{holder} holds it, in a sandbox that nothing shows to be dead"),
    };
    // Its children in the same cgroup live on with it.
    let same_cgroup = holders
        .iter()
        .filter(|(other, _)| other.own_cgroup.is_some() && other.own_cgroup == holder.own_cgroup);
    Some(Finding {
        own_holders: same_cgroup.map(|(other, _)| other.key).collect(),
        ..Finding::new(Standing::Unowned, evidence)
    })
}

/// A tunnel's socket carries the cgroup of whoever made the device.
fn may_be_a_tunnels(claim: &Claim, socket: &Socket, maker: Option<&Standing>) -> Option<Finding> {
    let reason =
        "no process holds it, and only the BPF iterator can tell a tunnel's socket from one in flight";
    (socket.may_be_kernels && !claim.memory.was_held && maker?.is_dead())
        .then(|| Finding::new(Standing::Unknown(reason.to_owned()), reason))
}

fn made_or_held_in_container(scene: &Scene, holders: &Holders, maker: Option<Standing>) -> Option<Finding> {
    let mut homes = holders.iter().filter_map(|(_, relation)| match relation {
        Relation::Survivor(home) => Some(home.clone()),
        _ => None,
    });
    let standing = homes.next().or(maker)?;
    let owner = scene.label(&standing);
    let survivor = holders
        .iter()
        .find(|(_, relation)| matches!(relation, Relation::Survivor(_) | Relation::Escaped { .. }));
    let (kind, evidence) = match (survivor.filter(|_| standing.is_dead()), holders.first()) {
        (Some((survivor, _)), _) => (Kind::SurvivingProcess, format!("{survivor} outlived {owner}")),
        (_, Some((holder, _))) => {
            (Kind::InheritedSocket, format!("{holder} holds a socket that was made in {owner}"))
        }
        (_, None) => {
            (Kind::InheritedSocket, format!("a socket made in {owner} is in flight in a Unix socket"))
        }
    };
    let own_holders = keys_of(holders, |relation| {
        standing.is_dead()
            && matches!(relation, Relation::Survivor(_) | Relation::Escaped { is_certain: true })
    });
    Some(Finding { kind: Some(kind), own_holders, ..Finding::new(standing, evidence) })
}

fn without_container(claim: &Claim, socket: &Socket) -> Finding {
    let was_the_hosts = !claim.is_new && claim.finding.standing == Standing::Unowned;
    if socket.origin == Origin::RemovedCgroup && !was_the_hosts {
        let reason = "it was made in a cgroup that has been removed, which may have been a container's";
        return Finding::new(Standing::Unknown(reason.to_owned()), reason);
    }
    let evidence = match socket.holders.first() {
        Some(_) => "a process outside any container holds it",
        None => "no process holds it: it is the kernel's, or in flight in a Unix socket",
    };
    Finding::new(Standing::Unowned, evidence)
}

/// The container that the socket was made in.
fn maker(scene: &Scene, claim: &Claim, socket: &Socket) -> Option<Standing> {
    if let Some(key) = claim.memory.made_in {
        return Some(scene.standing_of(key));
    }
    let Origin::Container { id, runtime, cgroup_removed } = &socket.origin else { return None };
    Some(match scene.runs.live(id) {
        // A restart makes a new cgroup under the old name.
        Some((key, run)) if !(*cgroup_removed && run.populated) => Standing::Live(key),
        _ => Standing::Gone(Owner::new(id.clone(), *runtime)),
    })
}

/// The live run that a socket was made in, to be remembered past that run's death.
pub fn made_in(scene: &Scene, claim: &Claim, socket: &Socket, finding: &Finding) -> Option<RunKey> {
    match (&socket.origin, &finding.standing) {
        (Origin::Container { id, cgroup_removed: false, .. }, _) => {
            scene.runs.live(id).filter(|(_, run)| run.born <= claim.first_seen).map(|(key, _)| key)
        }
        // Where the kernel does not say, a socket that only the container had when we met it is its own.
        (Origin::Unknown, Standing::Live(key)) if finding.tie == Tie::Workload && claim.is_new => {
            (finding.own_holders.len() == socket.holders.len()).then_some(*key)
        }
        _ => None,
    }
}

fn held_for_engine(scene: &Scene, claim: &Claim, socket: &Socket) -> Option<Finding> {
    let remembered = claim.memory.owner_through_engine();
    let mut proxies: Vec<Finding> = socket
        .holders
        .iter()
        .filter_map(|holder| match &holder.role {
            Role::Proxy(proxy) => Some(judge_proxy(scene, claim, socket, holder, proxy)),
            _ => None,
        })
        .collect();
    let own_holders = proxies.iter().flat_map(|finding| finding.own_holders.clone()).collect();
    proxies.sort_by_key(|finding| finding.standing.is_dead());
    if let Some(finding) = proxies.into_iter().next() {
        return Some(Finding { own_holders, ..finding });
    }

    let daemon =
        socket.holders.iter().find(|holder| matches!(holder.role, Role::Daemon(_) | Role::PortDriver));
    let engine =
        daemon.and_then(|daemon| if let Role::Daemon(runtime) = daemon.role { Some(runtime) } else { None });
    let by_port = daemon.and_then(|_| published_through(scene, socket, engine));
    let standing = match (by_port, remembered) {
        (Some(live @ Standing::Live(_)), _) => live,
        (_, Some(key)) => scene.standing_of(key),
        (by_port, None) => by_port.or_else(|| {
            let was_leaked = claim.is_leaked() && claim.finding.tie != Tie::Workload;
            was_leaked.then(|| claim.finding.standing.clone())
        })?,
    };
    // A proxy can lose what identified it, such as its pid file, and is a proxy still.
    let former: Vec<_> =
        socket.holders.iter().filter(|holder| claim.memory.own_holders.contains(&holder.key)).collect();
    let owner = scene.label(&standing);
    let (kind, evidence) = match (daemon.or(former.first().copied()), socket.holders.first()) {
        (Some(holder), _) => (Kind::OrphanedProxy, format!("{holder} holds it for {owner}")),
        (None, Some(holder)) => {
            (Kind::InheritedSocket, format!("{holder} holds a socket that was opened for {owner}"))
        }
        (None, None) => {
            (Kind::InheritedSocket, format!("a socket opened for {owner} is in flight in a Unix socket"))
        }
    };
    let rule =
        scene.siblings(socket.port()).iter().find(|sibling| sibling.standing == standing && daemon.is_some());
    Some(Finding {
        tie: Tie::Engine,
        kind: Some(kind),
        target: rule.and_then(|rule| rule.target),
        engine: engine.or(claim.finding.engine),
        own_holders: former.iter().map(|holder| holder.key).collect(),
        ..Finding::new(standing, evidence)
    })
}

/// For whom `engine`, or with `None` a rootless port driver, would hold this socket.
fn published_through(scene: &Scene, socket: &Socket, engine: Option<Runtime>) -> Option<Standing> {
    let (port, address) = (socket.port(), socket.address.ip());
    let publishes = |run: &Run| {
        engine.map_or(run.user.is_some(), |engine| run.owner.runtime == Some(engine))
            && run.listed_on(port).any(|published| same_host_address(published.host.ip(), address))
    };
    if let Some((key, _)) = scene.publishers(port).find(|(_, run)| run.is_alive() && publishes(run)) {
        return Some(Standing::Live(key));
    }
    let rules = scene.siblings(port).iter().filter(|sibling| {
        sibling.claim == ClaimType::Forward
            && engine.is_some()
            && sibling.engine == engine
            && same_host_address(sibling.address, address)
    });
    let rule = rules.min_by_key(|rule| rule.standing.is_dead()).map(|rule| rule.standing.clone());
    rule.or_else(|| {
        Some(Standing::Dead(Some(scene.last_publisher(port, |run| run.listed_running && publishes(run))?)))
    })
}

fn judge_proxy(scene: &Scene, claim: &Claim, socket: &Socket, holder: &Process, proxy: &Proxy) -> Finding {
    let remembered = claim.memory.owner_through_engine();
    let from_memory = remembered.map(|key| scene.standing_of(key));
    let launched = (proxy.child_of_engine && remembered.is_none()).then_some(holder.key.started);
    let common = |finding: Finding| Finding {
        kind: Some(Kind::OrphanedProxy),
        engine: Some(proxy.runtime),
        launched,
        ..finding
    };
    let mut is_own = true;
    let standing = match &proxy.serves {
        Serves::Target(target) => {
            let mapping = Mapping { protocol: socket.protocol, host: socket.address, target: *target };
            let start = ProxyStart { at: holder.key.started, is_child_of_engine: proxy.child_of_engine };
            let lead = Lead { mapping, maker: Some(proxy.runtime), mark: None, proxy: Some(start) };
            let finding = mappings::follow(scene, claim, &lead, &holder.to_string());
            return common(Finding { own_holders: vec![holder.key], ..finding });
        }
        Serves::Container { id, supervisor } => {
            let is_this_run =
                |run: &Run| supervisor.is_none() || run.supervisor.is_none() || run.supervisor == *supervisor;
            let serving = scene.runs.live(id).filter(|(_, run)| is_this_run(run));
            // A supervisor may have inherited another container's socket by accident.
            let is_foreign =
                remembered.and_then(|key| scene.runs.get(key)).is_some_and(|run| run.owner.id != *id);
            is_own = !(is_foreign && serving.is_some());
            match (serving, from_memory) {
                (Some((key, _)), _) if !is_foreign => Standing::Live(key),
                (_, Some(standing)) => standing,
                _ => Standing::Gone(Owner::new(id.clone(), Some(proxy.runtime))),
            }
        }
        Serves::Network(inode) => match (scene.tenant_of_network(*inode), from_memory) {
            (Some(key), _) => Standing::Live(key),
            (None, Some(standing)) => standing,
            (None, None) if scene.is_network_inhabited(*inode) => Standing::Unowned,
            (None, None) => Standing::Dead(None),
        },
        Serves::Nobody | Serves::Unreadable => {
            let by_port = published_through(scene, socket, Some(proxy.runtime));
            from_memory.or(by_port).unwrap_or_else(|| match proxy.serves {
                Serves::Nobody => Standing::Dead(None),
                _ => Standing::Unknown(format!("cannot tell which container {holder} is for")),
            })
        }
    };
    let evidence = match &standing {
        Standing::Dead(None) => format!("{holder} holds it for a container that is gone"),
        Standing::Unowned | Standing::Unknown(_) => format!("{holder} holds it"),
        _ => format!("{holder} holds it for {}", scene.label(&standing)),
    };
    let own_holders = if is_own { vec![holder.key] } else { Vec::new() };
    common(Finding { tie: Tie::Engine, own_holders, ..Finding::new(standing, evidence) })
}
