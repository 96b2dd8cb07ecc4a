//! Whether a process has a cgroup of its own, or was dropped into the root's or an engine's, and who put it there.

use foldhash::HashSet;

use super::containers::Containers;
use super::tasks::{MAX_ANCESTORS, Task, Tasks};
use crate::model::text::matches_pattern;
use crate::model::{OwnCgroup, Runtime, text};
use crate::profiles;
use crate::sources::host::HOST;
use crate::sources::host::proc::Proc;

/// An engine may launch its helper through a script, and that through a sandbox.
const GENERATIONS_TO_LAUNCHER: usize = 3;

pub struct Supervision<'a> {
    tasks: &'a Tasks,
    containers: &'a Containers,
    /// The root is not `/` from inside a cgroup namespace, or on a node that is itself a container.
    roots: Vec<&'a str>,
    engines: HashSet<&'a str>,
}

fn without_init(path: &str) -> &str {
    path.trim_end_matches("/init.scope").trim_end_matches('/')
}

fn last_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

impl<'a> Supervision<'a> {
    pub fn new(tasks: &'a Tasks, containers: &'a Containers) -> Self {
        let init = tasks.get(1).map(|init| &init.cgroup);
        let roots = init.into_iter().flat_map(|place| [&place.path].into_iter().chain(&place.memory_path));
        // Distributions give an engine's service many names. A login session stays the user's own.
        let engines = tasks
            .live()
            .filter(|task| {
                profiles::runs_containers(&task.stat.comm) && task.is_on_host() && !task.is_namesake
            })
            .map(|task| task.cgroup.path.as_str())
            .filter(|path| !last_name(path).starts_with("session-"));
        Self {
            tasks,
            containers,
            roots: roots.map(|path| without_init(path)).collect(),
            engines: engines.collect(),
        }
    }

    pub fn is_engines(&self, path: &str) -> bool {
        let name = last_name(path).trim_end_matches(".service").trim_end_matches(".slice");
        self.engines.contains(path) || profiles::lists(|profile| profile.own_cgroups, name)
    }

    /// The path of its cgroup, unless that is a container's, the root's or an engine's.
    pub fn own_path<'t>(&self, task: &'t Task) -> Option<&'t str> {
        let is_member = self.containers.members.contains_key(&task.key().pid);
        let mut paths = (!is_member).then_some(&task.cgroup.path).into_iter().chain(&task.cgroup.memory_path);
        Some(paths.find(|path| !self.roots.contains(&without_init(path)) && !self.is_engines(path))?)
    }

    pub fn own_cgroup(&self, proc: &mut Proc, task: &Task) -> Option<OwnCgroup> {
        let name = last_name(self.own_path(task)?);
        Some(OwnCgroup {
            name: text::name(name.as_bytes()),
            is_guest: task.cgroup.is_guest,
            was_moved_in: self.was_moved_in(proc, task, name),
        })
    }

    /// What is born in a cgroup has its parents there, or is a daemon of that service or login.
    fn was_moved_in(&self, proc: &mut Proc, task: &Task, cgroup: &str) -> bool {
        let mut ancestors = self.tasks.ancestors(task).take(MAX_ANCESTORS);
        let outsider = ancestors.find(|ancestor| ancestor.cgroup.path != task.cgroup.path);
        if !outsider.is_some_and(Task::adopts_orphans) {
            return false;
        }
        let mut is_hosts =
            |kind| proc.namespace(&task.directory, kind).ok() == proc.namespace("1", kind).ok();
        // systemd gives a service these namespaces only along with mounts of its own.
        let came_by_nsenter = is_hosts("mnt") && !(is_hosts("uts") && is_hosts("ipc"));
        came_by_nsenter || !(cgroup.ends_with(".service") || cgroup.starts_with("session-"))
    }

    /// Whether `engine` can have launched it. Its name and its options alone show nothing.
    pub fn may_be_helper_of(&self, proc: &mut Proc, task: &Task, engine: Runtime) -> bool {
        let is_engine = |task: &Task| profiles::daemon(&task.stat.comm).is_some_and(|(own, _)| own == engine);
        if self.tasks.ancestors(task).take(GENERATIONS_TO_LAUNCHER).any(is_engine) {
            return true;
        }
        let is_orphan = self.tasks.parent(task).is_some_and(Task::is_service_manager);
        let programs = profiles::of(engine).helper_programs;
        let runs_its_program = (proc.program(&task.directory))
            .is_ok_and(|program| programs.iter().any(|pattern| matches_pattern(pattern, &program)));
        match self.own_path(task) {
            // Nothing but the daemon launches docker-proxy, so with another parent it is someone's own.
            None => is_orphan || engine != Runtime::Docker,
            // A command's helpers stay in the unit or the login that it was run from.
            Some(path) => is_orphan && runs_its_program && !self.is_main_of_service(task, path),
        }
    }

    fn is_main_of_service(&self, task: &Task, path: &str) -> bool {
        let mut others = self.tasks.live().filter(|other| other.cgroup.path == task.cgroup.path);
        let is_first = !others.any(|other| other.is_conmon() || other.key().started < task.key().started);
        path.ends_with(".service") && is_first && !has_stopped(last_name(path), task.cgroup.user)
    }
}

/// Whether systemd has stopped a service of root's or a user's, and has left its processes alone.
pub fn has_stopped(unit: &str, user: Option<u32>) -> bool {
    let running =
        user.map_or("/run/systemd/units".to_owned(), |uid| format!("/run/user/{uid}/systemd/units"));
    !HOST.has_entry(&format!("{running}/invocation:{unit}")) && HOST.has(&running)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_roots_and_the_engines_cgroups_are_nobodys_own() {
        for (root, path, expected) in [
            ("/init.scope", "/", None),
            ("/init.scope", "/init.scope", None),
            ("/../../init.scope", "/../..", None),
            ("/", "/system.slice/containerd.service", None),
            ("/", "/system.slice/snap.docker.dockerd.service", None),
            ("/", "/machine.slice/libpod-conmon-1.scope", None),
            ("/", "/machine/qemu-1.libvirt-qemu", Some("qemu-1.libvirt-qemu")),
            ("/../../init.scope", "/../web.service", Some("web.service")),
            ("/", "/nomad.slice/share.slice/1-2.web.scope", Some("1-2.web.scope")),
        ] {
            let mut daemon = Task::made_up(2, "/system.slice/snap.docker.dockerd.service", 1);
            daemon.stat.comm = "dockerd".into();
            let by_pid = [(1, Task::made_up(1, root, 1)), (2, daemon), (3, Task::made_up(3, path, 1))]
                .map(|(pid, task)| (pid, Box::new(task)))
                .into();
            let (tasks, containers) = (Tasks { by_pid, failure: None }, Containers::default());
            let own = Supervision::new(&tasks, &containers).own_path(&tasks.by_pid[&3]);
            assert_eq!(own.map(last_name), expected, "{path}");
        }
    }
}
