//! What a process that holds a socket is to the engines.

use std::sync::Arc;

use foldhash::HashMap;

use super::containers::Containers;
use super::population::Population;
use super::supervision::{self, Supervision};
use super::tasks::{Arguments, Task, Tasks};
use super::{daemons, isolation};
use crate::model::{ContainerId, Process, Proxy, Role, Serves, is_hex_id, text};
use crate::profiles::profile::{PortHolder, Program, option};
use crate::profiles::{self, conmon_owner};
use crate::sources::host::proc::{Proc, is_gone};
use crate::sources::host::{HOST, Root};

/// The magic number of the file system that namespaces are on.
const NSFS: u64 = 0x6e73_6673;

pub struct Describer<'a> {
    proc: &'a mut Proc,
    tasks: &'a Tasks,
    pub containers: &'a Containers,
    pub supervision: Supervision<'a>,
    arguments: &'a mut Arguments,
    /// By directory, the containers that pid files name. Read when first needed.
    pid_files: HashMap<&'static str, HashMap<u32, ContainerId>>,
    /// PID 1's mount namespace.
    host_mounts: Option<u64>,
    described: HashMap<u32, Arc<Process>>,
}

impl<'a> Describer<'a> {
    pub fn new(
        proc: &'a mut Proc,
        Population { tasks, containers, arguments, .. }: &'a mut Population,
    ) -> Self {
        Self {
            host_mounts: proc.namespace("1", "mnt").ok(),
            proc,
            tasks,
            containers,
            supervision: Supervision::new(tasks, containers),
            arguments,
            pid_files: HashMap::default(),
            described: HashMap::default(),
        }
    }

    /// `None` for a process that has gone.
    pub fn holder(&mut self, pid: u32) -> Option<Arc<Process>> {
        if let Some(known) = self.described.get(&pid) {
            return Some(known.clone());
        }
        let process = Arc::new(self.describe(self.tasks.get(pid).filter(|task| task.is_alive)?));
        self.described.insert(pid, process.clone());
        Some(process)
    }

    fn describe(&mut self, task: &Task) -> Process {
        let container = self.containers.members.get(&task.key().pid).cloned();
        let role = match container {
            _ if task.key().pid == std::process::id() => Role::Observer,
            // A container may call its processes what it likes.
            Some(_) => Role::Plain,
            None => self.role(task),
        };
        let isolation = (container.is_none() && role == Role::Plain)
            .then(|| isolation::of(self.proc, task, self.host_mounts, self.tasks, self.containers))
            .flatten();
        let may_be_signalled = container.is_some() || isolation.is_some() || matches!(role, Role::Proxy(_));
        Process {
            key: task.key(),
            comm: task.stat.comm.clone(),
            own_cgroup: self.supervision.own_cgroup(self.proc, task),
            account: may_be_signalled.then(|| isolation::account(self.proc, task)).flatten(),
            unit: task.cgroup.service.clone().filter(|_| container.is_none()),
            stopped: task.stat.is_stopped,
            is_stray: container.is_none() && role == Role::Plain && self.is_stray(task),
            role,
            container,
            isolation,
        }
    }

    fn role(&mut self, task: &Task) -> Role {
        if task.is_service_manager() {
            return Role::ServiceManager;
        } else if let Some((runtime, _)) = profiles::daemon(&task.stat.comm) {
            return Role::Daemon(runtime);
        }
        let arguments = self.arguments.of(self.proc, task);
        let program = Program { comm: &task.stat.comm, arguments: &arguments };
        let known = profiles::ALL
            .into_iter()
            .find_map(|profile| Some((profile.runtime?, (profile.port_holder)(&program)?)));
        let Some((runtime, holder)) = known else { return Role::Plain };
        let serves = match holder {
            PortHolder::Shared => return Role::PortDriver,
            PortHolder::SharedOnDemand => {
                return task.user(self.proc).map_or(Role::PortDriver, |user| Role::UserForwarder { user });
            }
            _ if !self.supervision.may_be_helper_of(self.proc, task, runtime) => return Role::Plain,
            PortHolder::ForInit(pid) => match self.instance_served_by(task, pid) {
                Some(instance) => instance,
                None => return Role::Plain,
            },
            PortHolder::Supervisor(id) => Serves::Container { id, supervisor: Some(task.key()) },
            PortHolder::For(id) => Serves::Container { id, supervisor: None },
            PortHolder::ToTarget(_) if task.user(self.proc).is_some() => return Role::Plain,
            PortHolder::ToTarget(target) => target.map_or(Serves::Unreadable, Serves::Target),
            PortHolder::ByNamespace => self.served_by_pasta(task, &arguments),
            PortHolder::ByPipe => self.served_by_rootlessport(task),
            PortHolder::ByPidFile { directory, file } => {
                match self.pid_files(directory, file).get(&task.key().pid) {
                    Some(id) => Serves::Container { id: id.clone(), supervisor: None },
                    None => return Role::Plain,
                }
            }
        };
        let child_of_engine =
            self.tasks.parent(task).is_some_and(|parent| profiles::daemon(&parent.stat.comm).is_some());
        Role::Proxy(Proxy { runtime, serves, child_of_engine })
    }

    /// `None` if the pid was counted in another PID namespace, and so says nothing here.
    fn instance_served_by(&mut self, task: &Task, init: u32) -> Option<Serves> {
        let pids = self.proc.namespace(&task.directory, "pid").ok()?;
        (Some(pids) == self.proc.namespace("self", "pid").ok()).then_some(())?;
        let log = self.proc.link(format_args!("{}/fd/1", task.directory)).unwrap_or_default();
        let mut path = log.rsplit(|byte| *byte == b'/');
        let name = path.next().filter(|file| file.starts_with(b"proxy.")).and(path.next()).map(text::name);
        let is_running = self
            .tasks
            .get(init)
            .is_some_and(|init| init.is_alive && init.key().started <= task.key().started);
        Some(Serves::Instance { name: name.unwrap_or_else(|| format!("of pid {init}")).into(), is_running })
    }

    /// systemd makes each service's main process the leader of a session.
    fn is_stray(&self, task: &Task) -> bool {
        let has_stopped = |unit: &String| supervision::has_stopped(unit, None);
        self.tasks.parent(task).is_some_and(Task::is_service_manager)
            && (!task.stat.leads_session || task.cgroup.service.as_ref().is_some_and(has_stopped))
    }

    /// Podman launches pasta first, into a network that has no process yet, and unmounts that at the end.
    fn served_by_pasta(&mut self, task: &Task, arguments: &[String]) -> Serves {
        let serves = self.network_held_by(task);
        let Serves::Network(inode) = serves else { return serves };
        let is_launcher = |other: &Task| {
            other.cgroup.path == task.cgroup.path
                && other.key().started <= task.key().started
                && other.is_engine_command()
        };
        let is_starting = !self.tasks.live().any(|other| other.netns == Some(inode))
            && self.tasks.live().find(|other| is_launcher(other)).is_some_and(|launcher| {
                option(arguments, &["--netns"]).is_some_and(|path| Root(launcher.key().pid).has(path))
            });
        if is_starting { Serves::Starting } else { serves }
    }

    /// pasta keeps its container's network namespace open, even after its name is gone.
    fn network_held_by(&mut self, task: &Task) -> Serves {
        let mut found = Serves::Unreadable;
        let own = [task.netns, self.proc.namespace(&task.directory, "user").ok()];
        let _ = self.proc.numbers(format_args!("{}/fd", task.directory), |proc, number| {
            let path = format!("{}/fd/{number}", task.directory);
            if found != Serves::Unreadable
                || proc.link(format_args!("{path}")).is_ok_and(|link| link.starts_with(b"socket:"))
            {
                return;
            }
            let Ok(handle) = proc.open_at(format_args!("{path}"), rustix::fs::OFlags::PATH) else { return };
            let is_namespace =
                rustix::fs::fstatfs(&handle).is_ok_and(|system| u64::try_from(system.f_type) == Ok(NSFS));
            if let Some(stat) = rustix::fs::fstat(&handle)
                .ok()
                .filter(|stat| is_namespace && !own.contains(&Some(stat.st_ino)))
            {
                found = Serves::Network(stat.st_ino);
            }
        });
        found
    }

    /// Once its conmon has gone, the id is left only in the name of the socket that it has on a bridge network.
    fn served_by_rootlessport(&mut self, task: &Task) -> Serves {
        let by_pipe = self.conmon_at_end_of_pipe(task);
        if matches!(by_pipe, Serves::Container { .. } | Serves::Starting) {
            return by_pipe;
        }
        let sockets = daemons::unix_listeners(self.proc, task);
        let id = sockets.iter().find_map(|(path, _)| path.rsplit('/').next().filter(|name| is_hex_id(name)));
        id.map_or(by_pipe, |id| Serves::Container { id: id.into(), supervisor: None })
    }

    /// rootlessport ends when conmon closes a pipe, which ties the two to one run. Until there is a conmon,
    /// Podman has that end.
    fn conmon_at_end_of_pipe(&mut self, task: &Task) -> Serves {
        let Ok(own) = self.pipes(task) else { return Serves::Unreadable };
        let mut serves = if own.is_empty() { Serves::Unreadable } else { Serves::Nobody };
        for other in self.tasks.live().filter(|other| other.is_conmon() || other.is_engine_command()) {
            match self.pipes(other) {
                Ok(theirs) if !theirs.iter().any(|pipe| own.contains(pipe)) => {}
                Err(error) if is_gone(&error) => {}
                Ok(_) if !other.is_conmon() => serves = Serves::Starting,
                Ok(_) if let Some(owner) = conmon_owner(&self.arguments.of(self.proc, other)) => {
                    return Serves::Container { id: owner.id, supervisor: Some(other.key()) };
                }
                _ => serves = Serves::Unreadable,
            }
        }
        serves
    }

    fn pipes(&mut self, task: &Task) -> std::io::Result<Vec<u64>> {
        const FIRST_AFTER_STDERR: u32 = 3;
        let found = self.proc.descriptors(&task.directory, "pipe")?.into_iter();
        Ok(found.filter(|(number, _)| *number >= FIRST_AFTER_STDERR).map(|(_, inode)| inode).collect())
    }

    fn pid_files(&mut self, directory: &'static str, file: &str) -> &HashMap<u32, ContainerId> {
        self.pid_files.entry(directory).or_insert_with(|| {
            let mut by_pid = HashMap::default();
            for namespace in HOST.list(directory) {
                for id in HOST.list(&format!("{directory}/{namespace}")) {
                    let pid = HOST.read_pid(&format!("{directory}/{namespace}/{id}/{file}"));
                    by_pid.extend(pid.map(|pid| (pid, id.into())));
                }
            }
            by_pid
        })
    }
}
