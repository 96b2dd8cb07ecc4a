//! Sorts processes into containers and network namespaces.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

use super::supervisors::Supervised;
use super::tasks::{MAX_ANCESTORS, Task, Tasks};
use crate::model::{ContainerId, Init, Owner, Runtime, Sighting};

pub const MAX_CONTAINERS: usize = 8192;

#[derive(Default)]
pub struct Containers {
    pub by_id: Arc<BTreeMap<ContainerId, Sighting>>,
    /// By pid.
    pub members: HashMap<u32, ContainerId>,
    /// The cgroups of containers whose id is not in the path in a form that can be recognised.
    pub by_cgroup: HashMap<String, ContainerId>,
    /// Network namespaces that no rule of this host leads into.
    pub unreachable: Vec<u64>,
}

impl Containers {
    pub fn find(tasks: &Tasks, supervised: Vec<Supervised>, own_netns: Option<u64>) -> Self {
        let mut found = Self::default();
        found.add_by_cgroup(tasks, own_netns);
        let remote = found.add_supervised(tasks, supervised, own_netns);
        for sighting in found.sightings().values_mut() {
            let oldest = sighting.oldest.and_then(|oldest| tasks.get(oldest.pid));
            sighting.is_orphan =
                oldest.and_then(|task| tasks.parent(task)).is_some_and(Task::is_service_manager);
            let supervisor = sighting.supervisor.and_then(|supervisor| tasks.get(supervisor.pid));
            sighting.is_supervisor_stopped = supervisor.is_some_and(|task| task.stat.is_stopped);
        }
        // A tree that is built in one go has no half-empty nodes.
        *found.sightings() = std::mem::take(found.sightings()).into_iter().collect();
        found.unreachable = found.unreachable_networks(tasks, &remote);
        found
    }

    /// Says whether there were more.
    pub fn keep_at_most(&mut self, limit: usize) -> bool {
        let first_too_many = self.by_id.keys().nth(limit).cloned();
        first_too_many.map(|id| self.sightings().split_off(&id)).is_some()
    }

    fn sightings(&mut self) -> &mut BTreeMap<ContainerId, Sighting> {
        Arc::make_mut(&mut self.by_id)
    }

    /// The container that a process is in, if it would be described just the same without that process.
    pub fn merely_has(&self, task: &Task, own_netns: Option<u64>) -> Option<&ContainerId> {
        let (id, sighting) = self.by_id.get_key_value(&task.cgroup.container.as_ref()?.0)?;
        let is_plain = sighting.oldest.is_some_and(|oldest| oldest.started < task.key().started)
            && sighting.init != Init::Running(task.key())
            && sighting.user == task.cgroup.user
            && sighting.netns.or(own_netns) == task.netns
            && task.cgroup.memory_path.is_none();
        is_plain.then_some(id)
    }

    /// Root's come first: any user can give a cgroup of their own another container's name.
    fn add_by_cgroup(&mut self, tasks: &Tasks, own_netns: Option<u64>) {
        for rootless in [false, true] {
            for task in tasks.live().filter(|task| task.cgroup.user.is_some() == rootless) {
                let Some((id, runtime)) = &task.cgroup.container else { continue };
                let sighting = self.sightings().entry(id.clone()).or_insert_with(|| Sighting {
                    owner: Owner::new(id.clone(), *runtime),
                    user: task.cgroup.user,
                    nested: task.cgroup.ids.len() > 1,
                    ..Sighting::default()
                });
                if sighting.user == task.cgroup.user {
                    self.admit(id, task, own_netns);
                }
            }
        }
    }

    /// Returns the containers whose supervisor is in another network than the host's.
    fn add_supervised(
        &mut self,
        tasks: &Tasks,
        mut supervised: Vec<Supervised>,
        own_netns: Option<u64>,
    ) -> Vec<ContainerId> {
        // Of two supervisors for one id, the one whose init runs has the current run.
        supervised.sort_by_key(|one| {
            (one.user.is_some(), !matches!(one.init, Init::Running(_)), one.supervisor.map(|key| key.started))
        });
        let (mut inits, mut remote) = (HashMap::default(), Vec::new());
        for one in supervised {
            let init = if let Init::Running(key) = one.init { tasks.get(key.pid) } else { None };
            let Some(id) = self.supervise(&one, init, own_netns) else { continue };
            remote.extend(one.in_other_network.then(|| id.clone()));
            let Some(init) = init.filter(|init| init.cgroup.container.is_none()) else { continue };
            match tasks.parent(init).is_some_and(|parent| parent.cgroup.path != init.cgroup.path)
                && init.cgroup.path.ends_with(&*one.owner.id)
            {
                true => drop(self.by_cgroup.insert(init.cgroup.path.clone(), id)),
                false => drop(inits.insert(init.key().pid, id)),
            }
        }
        if inits.is_empty() && self.by_cgroup.is_empty() {
            return remote;
        }
        for task in tasks.live().filter(|task| task.cgroup.container.is_none()) {
            let mut lineage = [task].into_iter().chain(tasks.ancestors(task)).take(MAX_ANCESTORS);
            let id = self
                .by_cgroup
                .get(&task.cgroup.path)
                .or_else(|| lineage.find_map(|task| inits.get(&task.key().pid)));
            if let Some(id) = id.cloned() {
                self.admit(&id, task, own_netns);
            }
        }
        remote
    }

    fn unreachable_networks(&self, tasks: &Tasks, remote: &[ContainerId]) -> Vec<u64> {
        // An engine in a container on the host's network writes its rules into the host's tables.
        let is_behind_outer_network = |sighting: &Sighting| {
            let task = sighting.oldest.and_then(|oldest| tasks.get(oldest.pid));
            let mut outer = task.into_iter().flat_map(|task| task.cgroup.ids.iter().rev().skip(1));
            outer.any(|id| self.by_id.get(id).is_none_or(|outer| outer.netns.is_some()))
        };
        let (far, near): (Vec<&Sighting>, Vec<&Sighting>) = self.by_id.values().partition(|sighting| {
            sighting.user.is_some()
                || is_behind_outer_network(sighting)
                || remote.contains(&sighting.owner.id)
        });
        // A nested container on its host's network shares a namespace that can be reached.
        let networks = far.iter().filter_map(|sighting| sighting.netns);
        networks.filter(|netns| near.iter().all(|other| other.netns != Some(*netns))).collect()
    }

    fn admit(&mut self, id: &ContainerId, task: &Task, own_netns: Option<u64>) {
        let Some(sighting) = Arc::make_mut(&mut self.by_id).get_mut(id) else { return };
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
                id = init.cgroup.path.trim_start_matches('/').into();
            } else if is_taken || (one.user.is_some() && known.user != one.user) {
                return None;
            }
        }
        let sighting = self.sightings().entry(id.clone()).or_default();
        sighting.owner = Owner { id: id.clone(), ..one.owner.clone() };
        (sighting.init, sighting.supervisor, sighting.user) = (one.init, one.supervisor, one.user);
        sighting.in_other_network =
            one.in_other_network && (one.user.is_none() || one.owner.runtime == Some(Runtime::Podman));
        sighting.engine_home.clone_from(&one.engine_home);
        if let Some(init) = init {
            sighting.netns = init.netns.filter(|netns| Some(*netns) != own_netns);
        }
        Some(id)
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
            let by_pid = [(10, Task::made_up(10, &outer, engines_netns)), (11, Task::made_up(11, &inner, 3))]
                .map(|(pid, task)| (pid, Box::new(task)))
                .into();
            let found = Containers::find(&Tasks { by_pid, failure: None }, Vec::new(), Some(HOST));
            assert_eq!(found.unreachable, unreachable);
        }
    }
}
