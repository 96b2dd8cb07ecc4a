//! Sorts processes into containers and network namespaces.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use super::networks;
use super::procfs::Proc;
use super::supervision::Supervision;
use super::supervisors::Supervised;
use super::tasks::{MAX_ANCESTORS, Task, Tasks};
use crate::model::{ContainerId, Init, Network, Owner, Sighting};

pub const MAX_CONTAINERS: usize = 8192;

#[derive(Default)]
pub struct Containers {
    pub by_id: BTreeMap<ContainerId, Sighting>,
    /// By pid.
    pub members: HashMap<u32, ContainerId>,
    /// The cgroups of containers whose id is not in the path in a form that can be recognised.
    pub by_cgroup: HashMap<String, ContainerId>,
    /// Network namespaces that no rule of this host leads into.
    unreachable: Vec<u64>,
}

impl Containers {
    pub fn find(tasks: &Tasks, mut supervised: Vec<Supervised>, own_netns: Option<u64>) -> Self {
        let mut found = Self::default();
        // Root's come first: any user can give a cgroup of their own another container's name.
        for rootless in [false, true] {
            for task in tasks.live().filter(|task| task.place.user.is_some() == rootless) {
                let Some((id, runtime)) = &task.place.container else { continue };
                let sighting = found.by_id.entry(id.clone()).or_insert_with(|| Sighting {
                    owner: Owner::new(id.clone(), *runtime),
                    user: task.place.user,
                    nested: task.place.ids.len() > 1,
                    ..Sighting::default()
                });
                if sighting.user == task.place.user {
                    found.admit(id, task, own_netns);
                }
            }
        }

        // Of two supervisors for one id, the one whose init runs has the current run.
        supervised.sort_by_key(|one| {
            (one.user.is_some(), !matches!(one.init, Init::Running(_)), one.supervisor.map(|key| key.started))
        });
        let mut inits = HashMap::new();
        let mut remote = Vec::new();
        for one in supervised {
            let init = if let Init::Running(key) = one.init { tasks.by_pid.get(&key.pid) } else { None };
            let Some(id) = found.supervise(&one, init, own_netns) else { continue };
            remote.extend(one.in_other_network.then(|| id.clone()));
            let Some(init) = init.filter(|init| init.place.container.is_none()) else { continue };
            match tasks.parent(init).is_some_and(|parent| parent.place.path != init.place.path)
                && init.place.path.ends_with(&*one.owner.id)
            {
                true => drop(found.by_cgroup.insert(init.place.path.clone(), id)),
                false => drop(inits.insert(init.key().pid, id)),
            }
        }
        if !(inits.is_empty() && found.by_cgroup.is_empty()) {
            for task in tasks.live().filter(|task| task.place.container.is_none()) {
                let mut lineage = [task].into_iter().chain(tasks.ancestors(task)).take(MAX_ANCESTORS);
                let id = found
                    .by_cgroup
                    .get(&task.place.path)
                    .or_else(|| lineage.find_map(|task| inits.get(&task.key().pid)));
                if let Some(id) = id.cloned() {
                    found.admit(&id, task, own_netns);
                }
            }
        }
        for sighting in found.by_id.values_mut() {
            let oldest = sighting.oldest.and_then(|oldest| tasks.by_pid.get(&oldest.pid));
            sighting.is_orphan =
                oldest.and_then(|task| tasks.parent(task)).is_some_and(Task::is_service_manager);
        }
        // An engine in a container on the host's network writes its rules into the host's tables.
        let is_behind_outer_network = |sighting: &Sighting| {
            let task = sighting.oldest.and_then(|oldest| tasks.by_pid.get(&oldest.pid));
            let mut outer = task.into_iter().flat_map(|task| task.place.ids.iter().rev().skip(1));
            outer.any(|id| found.by_id.get(id).is_none_or(|outer| outer.netns.is_some()))
        };
        let is_remote = |(id, sighting): &(&ContainerId, &Sighting)| {
            sighting.user.is_some() || is_behind_outer_network(sighting) || remote.contains(id)
        };
        let mut unreachable: Vec<u64> =
            found.by_id.iter().filter(is_remote).filter_map(|(_, sighting)| sighting.netns).collect();
        // A nested container on its host's network shares a namespace that can be reached.
        let reachable: Vec<u64> = found
            .by_id
            .iter()
            .filter(|entry| !is_remote(entry))
            .filter_map(|(_, sighting)| sighting.netns)
            .collect();
        unreachable.retain(|netns| !reachable.contains(netns));
        found.unreachable = unreachable;
        found
    }

    fn admit(&mut self, id: &ContainerId, task: &Task, own_netns: Option<u64>) {
        let Some(sighting) = self.by_id.get_mut(id) else { return };
        self.members.insert(task.key().pid, id.clone());
        if sighting.oldest.is_none_or(|oldest| task.key().started < oldest.started) {
            sighting.oldest = Some(task.key());
            if !matches!(sighting.init, Init::Running(_)) {
                sighting.netns = task.netns.filter(|netns| Some(*netns) != own_netns);
            }
        }
    }

    /// Returns the id under which the supervisor's word was taken.
    fn supervise(
        &mut self,
        one: &Supervised,
        init: Option<&Task>,
        own_netns: Option<u64>,
    ) -> Option<ContainerId> {
        let mut id = one.owner.id.clone();
        if let Some(known) = self.by_id.get(&id) {
            let is_taken = known.init != Init::Unknown;
            if is_taken
                && !crate::model::is_hex_id(&id)
                && let Some(init) = init
            {
                // Two containerd namespaces may each have a container of one name.
                id = init.place.path.trim_start_matches('/').into();
            } else if is_taken || (one.user.is_some() && known.user != one.user) {
                return None;
            }
        }
        let sighting = self.by_id.entry(id.clone()).or_default();
        sighting.owner = Owner { id: id.clone(), ..one.owner.clone() };
        (sighting.init, sighting.supervisor, sighting.user) = (one.init, one.supervisor, one.user);
        sighting.engine_home.clone_from(&one.engine_home);
        if let Some(init) = init {
            sighting.netns = init.netns.filter(|netns| Some(*netns) != own_netns);
        }
        Some(id)
    }

    pub fn networks(
        &self,
        proc: &mut Proc,
        tasks: &Tasks,
        supervision: &Supervision,
        own_netns: Option<u64>,
    ) -> Result<Vec<Network>, String> {
        let mut inhabitants: BTreeMap<u64, Vec<&Task>> = BTreeMap::new();
        // An engine's helper does not keep a container's network alive.
        for task in
            tasks.live().filter(|task| task.netns != own_netns && !super::roles::is_network_helper(task))
        {
            if let Some(netns) = task.netns {
                inhabitants.entry(netns).or_default().push(task);
            }
        }
        let mut found = Vec::new();
        for (inode, tasks) in inhabitants {
            let mut addresses: Vec<IpAddr> = Vec::new();
            for task in tasks.iter().filter(|_| !self.unreachable.contains(&inode)) {
                match networks::addresses(proc, &task.directory) {
                    Ok(read) => {
                        addresses = read;
                        break;
                    }
                    Err(error)
                        if super::procfs::is_gone(&error) || error.raw_os_error() == Some(libc::EINVAL) => {}
                    Err(error) => {
                        return Err(format!(
                            "cannot read the addresses of process {}: {error}",
                            task.key().pid
                        ));
                    }
                }
            }
            let services = tasks.iter().filter(|task| supervision.own_cgroup(task).is_some());
            let oldest_service = services.map(|task| task.key().started).min();
            found.push(Network { inode, addresses, oldest_service });
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: u64 = 1;

    #[test]
    fn a_nested_container_can_be_reached_only_if_its_engine_is_on_the_hosts_network() {
        let outer = format!("/system.slice/docker-{}.scope", "a".repeat(64));
        let inner = format!("{outer}/docker/{}", "b".repeat(64));
        for (engines_netns, unreachable) in [(HOST, &[][..]), (2, &[3])] {
            let by_pid =
                [(10, Task::made_up(10, &outer, engines_netns)), (11, Task::made_up(11, &inner, 3))].into();
            let found = Containers::find(&Tasks { by_pid, failure: None }, Vec::new(), Some(HOST));
            assert_eq!(found.unreachable, unreachable);
        }
    }
}
