//! Who is on the node: processes, and the containers, networks and engines that they make up. All of
//! it is kept from look to look, and worked out anew only when a process that bears on it has changed.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::containers::{Containers, MAX_CONTAINERS};
use super::daemons::{self, Running};
use super::executors;
use super::networks::{self, Addresses};
use super::starts::{self, Starts};
use super::supervision::Supervision;
use super::supervisors::{self, Specs};
use super::tasks::{Arguments, Difference, KernelThreads, Task, Tasks};
use super::view;
use crate::model::{Health, Init, Network, Problem, source, text};
use crate::sources::host::proc::Proc;
use crate::sources::probes::Fingerprint;

const MAX_UNREADABLE: usize = 100;

#[derive(Default)]
pub struct Population {
    pub tasks: Tasks,
    pub arguments: Arguments,
    pub containers: Containers,
    pub networks: Arc<[Network]>,
    pub daemons: Vec<Running>,
    pub unattended_allocations: BTreeSet<String>,
    pub is_nested_node: bool,
    pub is_partial: bool,
    pub failure: Option<Problem>,
    /// Whether all but `tasks` still follows from `tasks`.
    pub is_current: bool,
    own_netns: Option<u64>,
    /// Those that a supervisor shows.
    starts: Starts,
    /// The pids of root's `podman` commands.
    engine_commands: Vec<u32>,
    unreadable_cgroups: BTreeSet<String>,
    kernel_threads: KernelThreads,
    specs: Specs,
    addresses: Addresses,
}

impl Population {
    /// For a look that cannot tell what has changed. Keeps only what never does: specs, and command lines.
    fn forget(&mut self) {
        let Self { arguments, kernel_threads, specs, .. } = std::mem::take(self);
        *self = Self { arguments, kernel_threads, specs, ..Self::default() };
    }

    /// Brings the processes up to date. Without fingerprints all are read, and there is no difference to tell.
    pub fn read_processes(
        &mut self,
        proc: &mut Proc,
        fingerprints: Option<Vec<(u32, Option<Fingerprint>)>>,
    ) -> Option<Difference> {
        if fingerprints.is_none() || self.failure.is_some() {
            self.forget();
        }
        let Some(fingerprints) = fingerprints else {
            self.tasks = Tasks::read(proc, &mut self.kernel_threads);
            return None;
        };
        let difference = self.tasks.update(proc, &fingerprints);
        self.is_current = self.is_current && self.tasks.failure.is_none() && self.absorb(&difference);
        difference.old.iter().for_each(|task| self.arguments.forget(task));
        Some(difference)
    }

    /// Most processes that come and go change nothing but who is a member. False if these do.
    fn absorb(&mut self, Difference { old, new }: &Difference) -> bool {
        let new = || new.iter().filter_map(|pid| self.tasks.get(*pid));
        if old.iter().chain(new()).any(|task| self.depends_on(task)) {
            return false;
        }
        for task in old {
            self.containers.members.remove(&task.key().pid);
        }
        for task in new() {
            let id = self.containers.merely_has(task, self.own_netns).cloned();
            self.containers.members.extend(id.map(|id| (task.key().pid, id)));
        }
        true
    }

    fn depends_on(&self, task: &Task) -> bool {
        let (containers, parent) = (&self.containers, self.tasks.parent(task));
        if task.key().pid == 1 || task.is_of_an_engine() {
            return true;
        } else if task.cgroup.container.is_some() {
            // A shim's other children are execs, but conmon's may be the init.
            return containers.merely_has(task, self.own_netns).is_none()
                || parent.is_some_and(Task::is_conmon);
        } else if !task.is_alive {
            return parent.is_some_and(Task::is_of_an_engine);
        }
        task.netns != self.own_netns
            || task.cgroup.is_unreadable
            || containers.by_cgroup.contains_key(&task.cgroup.path)
            || [task.key().pid, task.stat.parent].iter().any(|pid| containers.members.contains_key(pid))
            || parent.is_some_and(Task::is_of_an_engine)
    }

    pub fn work_out(&mut self, proc: &mut Proc) {
        let tasks = &self.tasks;
        let own_netns = proc.namespace("self", "net").ok();
        let view = view::check(proc, tasks, own_netns);
        self.containers = Containers::default();
        self.arguments.keep_live(tasks);
        let supervised = supervisors::find(proc, tasks, &mut self.arguments, &mut self.specs, own_netns);
        // Around a start and an end, a bundle's files change when no process does.
        let is_settled = supervised.iter().all(|one| matches!(one.init, Init::Running(_) | Init::Hidden));
        let mut containers = Containers::find(tasks, supervised, own_netns);
        let supervision = Supervision::new(tasks, &containers);
        let networks = networks::find(proc, tasks, &containers, &supervision, own_netns, &mut self.addresses);
        let too_many = containers.keep_at_most(MAX_CONTAINERS);
        let too_many = too_many
            .then(|| Problem::without_fix(format!("there are more than {MAX_CONTAINERS} containers")));
        self.networks = networks.clone().unwrap_or_default();
        self.failure = view.failure.or(tasks.failure.clone()).or(too_many).or(networks.err());

        let unreadable = tasks
            .live()
            .filter(|task| task.cgroup.is_unreadable && !containers.members.contains_key(&task.key().pid));
        self.unreadable_cgroups = unreadable.map(|task| text::name(task.cgroup.path.as_bytes())).collect();
        self.unattended_allocations = executors::unattended_allocations(proc, tasks, &mut self.arguments);
        self.starts = starts::under_supervisors(proc, tasks, &mut self.arguments, &containers);
        let commands = tasks.live().filter(|task| task.is_engine_command() && task.user(proc).is_none());
        self.engine_commands = commands.map(|task| task.key().pid).collect();
        self.daemons = daemons::running(proc, tasks, &containers);
        self.containers = containers;
        self.own_netns = own_netns;
        self.is_nested_node = view.is_nested_node;
        self.is_partial = view.is_partial;
        self.is_current = is_settled && self.failure.is_none();
    }

    /// Podman's files change when no process does, so each look asks.
    pub fn starts(&mut self, proc: &mut Proc) -> Starts {
        let commands = Vec::from_iter(self.engine_commands.iter().filter_map(|pid| self.tasks.get(*pid)));
        let mut starts = starts::under_podman(proc, &commands, &mut self.arguments, &self.containers);
        starts.extend(self.starts.clone());
        starts
    }

    pub fn health(&self, layout: &str) -> Health {
        let complain =
            |path| format!("the cgroup {path} looks like a container's, but its id cannot be read");
        let how_many = text::count(self.containers.by_id.len(), "container");
        let part = if self.is_partial { "; only those of this PID namespace are in sight" } else { "" };
        let detail = format!("{how_many} in {} processes, cgroup {layout}{part}", self.tasks.by_pid.len());
        Health {
            unreadable: self.unreadable_cgroups.iter().take(MAX_UNREADABLE).map(complain).collect(),
            ..Health::new(source::PROCESSES, self.failure.clone().map_or(Ok(detail), Err))
        }
    }
}
