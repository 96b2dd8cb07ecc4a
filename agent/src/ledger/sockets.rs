//! Whose is a socket?

use super::claim::{Claim, Finding, Standing, Tie};
use super::mappings::{self, Lead};
use super::run::{Run, RunKey};
use super::scene::Scene;
use crate::model::{
    ClaimType, Kind, Mapping, Origin, Owner, Process, Proxy, Role, Runtime, Serves, Socket, same_host_address,
};

/// Daemons do not say for whom they hold a socket, so these are judged after the rules.
pub fn is_held_by_daemon(socket: &Socket) -> bool {
    let roles = || socket.holders.iter().map(|holder| &holder.role);
    roles().any(|role| matches!(role, Role::Daemon(_) | Role::PortDriver))
        && !roles().any(|role| matches!(role, Role::Proxy(_)))
}

pub fn judge(scene: &Scene, claim: &Claim, socket: &Socket) -> Finding {
    let has = |role: Role| socket.holders.iter().any(|holder| holder.role == role);
    if socket.origin == Origin::Kernel {
        return Finding::new(
            Standing::Unowned,
            "the kernel itself has it, for a tunnel or an in-kernel server",
        );
    }
    if has(Role::Observer) {
        return Finding::new(Standing::Unowned, "portleak serves its metrics here");
    }
    let homes: Vec<(&Process, Standing)> =
        socket.holders.iter().filter_map(|holder| Some((&**holder, home(scene, claim, holder)?))).collect();
    let live = || homes.iter().filter(|(_, home)| !home.is_dead());
    if let Some((holder, home)) =
        live().find(|(_, home)| home.run() == claim.memory.owner).or_else(|| live().next())
    {
        let own_holders =
            homes.iter().filter(|(_, other)| other == home).map(|(holder, _)| holder.key).collect();
        return Finding {
            own_holders,
            ..Finding::new(home.clone(), format!("{holder} of {} holds it", scene.label(home)))
        };
    }
    let maker = maker(scene, claim, socket);
    if homes.is_empty() && maker.is_none() && claim.memory.tie == Tie::Workload && has(Role::ServiceManager) {
        return Finding::new(Standing::Unowned, "the service manager holds it, for socket activation");
    }
    if let Some(finding) = held_for_engine(scene, claim, socket) {
        return finding;
    }
    let Some(standing) = homes.first().map(|(_, home)| home.clone()).or(maker) else {
        let was_the_hosts = !claim.is_new && claim.finding.standing == Standing::Unowned;
        if socket.origin == Origin::RemovedCgroup && !was_the_hosts {
            let reason = "it was made in a cgroup that has been removed, which may have been a container's";
            return Finding::new(Standing::Unknown(reason.to_owned()), reason);
        }
        return Finding::new(
            Standing::Unowned,
            match socket.holders.first() {
                Some(_) => "a process outside any container holds it",
                None => "no process holds it: it is the kernel's, or in flight in a Unix socket",
            },
        );
    };
    // With a container's root and namespaces and no live container, a process has escaped from one.
    let is_own = |holder: &Process| holder.isolated || homes.iter().any(|(own, _)| own.key == holder.key);
    let survivors: Vec<&Process> =
        socket.holders.iter().map(|holder| &**holder).filter(|holder| is_own(holder)).collect();
    let owner = scene.label(&standing);
    let (kind, evidence) = match (survivors.first(), socket.holders.first()) {
        (Some(survivor), _) if standing.is_dead() => {
            (Kind::SurvivingProcess, format!("{survivor} outlived {owner}"))
        }
        (_, Some(holder)) => {
            (Kind::InheritedSocket, format!("{holder} holds a socket that was made in {owner}"))
        }
        (_, None) => {
            (Kind::InheritedSocket, format!("a socket made in {owner} is in flight in a Unix socket"))
        }
    };
    let own_holders = survivors.iter().map(|survivor| survivor.key).collect();
    Finding { kind: Some(kind), own_holders, ..Finding::new(standing, evidence) }
}

/// The container that a holder is, or was, a process of.
fn home(scene: &Scene, claim: &Claim, holder: &Process) -> Option<Standing> {
    let memory = &claim.memory;
    let remembered =
        memory.owner.filter(|_| memory.tie == Tie::Workload && memory.own_holders.contains(&holder.key));
    let Some(id) = holder.container.as_ref().or(holder.mounts_of.as_ref()) else {
        return remembered.map(|key| scene.standing_of(key));
    };
    let is_younger = |run: &Run| run.init.is_some_and(|init| init.started > holder.key.started);
    let same_container = remembered.filter(|key| scene.runs.get(*key).is_some_and(|run| run.owner.id == *id));
    Some(match (scene.runs.live(id), same_container) {
        (Some((_, run)), Some(earlier)) if is_younger(run) => scene.standing_of(earlier),
        (Some((_, run)), None) if is_younger(run) && holder.container.is_none() => {
            Standing::Gone(run.owner.clone())
        }
        // A pod's containers all have the sandbox's mounts.
        (Some(_), None) if holder.container.is_none() && remembered.is_some() => {
            scene.standing_of(remembered?)
        }
        (Some((key, _)), _) => Standing::Live(key),
        (None, Some(key)) => Standing::Dead(Some(key)),
        (None, None) => Standing::Gone(Owner::new(id.clone(), None)),
    })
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
            let lead =
                Lead { mapping, maker: Some(proxy.runtime), mark: None, made: Some(holder.key.started) };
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
