//! containerd's shims and conmon. They show which process is a container's init, and often its
//! name, with no engine's help.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use rustix::fs::{self, Mode, OFlags};
use serde::Deserialize;

use super::tasks::{Arguments, Task, Tasks, has_exited};
use crate::model::{ContainerId, Init, Owner, ProcessKey, Runtime, is_hex_id, text};
use crate::profiles::profile::{is_creating, option};
use crate::profiles::{conmon_owner, docker, kubernetes};
use crate::sources::host::proc::Proc;
use crate::sources::host::{self, Root};

const MAX_SPEC_BYTES: u64 = 4 << 20;

#[derive(Clone, Default)]
pub struct Supervised {
    pub owner: Owner,
    pub init: Init,
    pub supervisor: Option<ProcessKey>,
    pub engine_home: Option<Arc<str>>,
    pub user: Option<u32>,
    /// Its engine's networks are not this host's.
    pub in_other_network: bool,
}

/// What is kept of bundles from look to look. A spec is large, and does not change.
#[derive(Default)]
pub struct Specs {
    /// By the device and inode of the directory of bundles, and then by id.
    bundles: HashMap<DirectoryId, HashMap<ContainerId, Box<Supervised>>>,
    /// The directory that each shim works in.
    of_shim: HashMap<ProcessKey, DirectoryId>,
}

type DirectoryId = (u64, u64);

pub fn find(
    proc: &mut Proc,
    tasks: &Tasks,
    arguments: &mut Arguments,
    specs: &mut Specs,
    own_netns: Option<u64>,
) -> Vec<Supervised> {
    let mut found = Vec::new();
    let mut children: HashMap<u32, Vec<&Task>> = HashMap::default();
    let is_supervisor = |task: &Task| task.is_shim() || task.is_conmon();
    for task in tasks.all().filter(|task| tasks.parent(task).is_some_and(is_supervisor)) {
        children.entry(task.stat.parent).or_default().push(task);
    }
    let mut bundles = Bundles { tasks, known: std::mem::take(specs), specs, listed: HashSet::default() };
    let mut shims = Vec::new();
    // Supervisors inside a container count pids in their own way.
    for task in tasks.live().filter(|task| task.is_on_host() && is_supervisor(task)) {
        let words = arguments.of(proc, task);
        let children = children.remove(&task.key().pid).unwrap_or_default();
        let (user, in_other_network) = (task.user(proc), task.netns != own_netns);
        let of_task = |one: Supervised| Supervised { user, in_other_network, ..one };
        if task.is_shim() {
            found.extend(bundles.beside(proc, task, &words).into_iter().map(of_task));
            shims.push((task, words, children));
        } else if let Some(owner) = conmon_owner(&words) {
            let (init, supervisor) =
                (conmon_init(proc, task, &words, &children, arguments), Some(task.key()));
            found.push(of_task(Supervised { owner, init, supervisor, ..Supervised::default() }));
        }
    }
    let known: HashSet<&str> = found.iter().map(|one| &*one.owner.id).collect();
    let unlisted = shims.into_iter().filter_map(|(shim, words, children)| {
        let id = option(&words, &["-id"]).filter(|id| !known.contains(*id))?;
        without_bundle(proc, shim, id, &words, &children, own_netns)
    });
    found.extend(unlisted.collect::<Vec<_>>());
    found
}

/// A socket's path means something only within one mount namespace.
pub fn containerd_home(proc: &mut Proc, task: &Task, socket: &str) -> Option<Arc<str>> {
    Some(format!("{} in {}", host::without_var(socket), proc.namespace(&task.directory, "mnt").ok()?).into())
}

/// The containerd that started a shim, unless it did so for Docker.
fn containerd_of(proc: &mut Proc, shim: &Task, arguments: &[String]) -> Option<Arc<str>> {
    option(arguments, &["-namespace"]).filter(|name| !docker::is_own_namespace(name))?;
    containerd_home(proc, shim, option(arguments, &["-address"])?)
}

/// containerd deletes the bundle of a container that it has lost the record of, and leaves the shim running.
fn without_bundle(
    proc: &mut Proc,
    shim: &Task,
    id: &str,
    arguments: &[String],
    children: &[&Task],
    own_netns: Option<u64>,
) -> Option<Supervised> {
    let is_member = |task: &&&Task| task.cgroup.container.as_ref().is_some_and(|(own, _)| **own == *id);
    let init = children.iter().filter(is_member).min_by_key(|task| task.key().started)?;
    Some(Supervised {
        owner: Owner::new(id.into(), Some(Runtime::Containerd)),
        init: Init::Running(init.key()),
        supervisor: Some(shim.key()),
        engine_home: Some(containerd_of(proc, shim, arguments)?),
        user: shim.user(proc),
        in_other_network: shim.netns != own_netns,
    })
}

/// The init is the pid that the runtime has written down. conmon's other children are the container's
/// orphans, and for a while the runtime or the clean-up command.
fn conmon_init(
    proc: &mut Proc,
    conmon: &Task,
    words: &[String],
    children: &[&Task],
    arguments: &mut Arguments,
) -> Init {
    let counts_our_pids = proc.namespace(&conmon.directory, "pid").ok() == proc.namespace("self", "pid").ok();
    let file = option(words, &["-p", "--container-pidfile", "--pidfile"]).filter(|_| counts_our_pids);
    let Some(recorded) = file.and_then(|path| Root(conmon.key().pid).read_pid(path)) else {
        let may_be_init = |child: &&Task| {
            child.is_alive
                && !(child.is_conmon() || child.is_engine_command())
                && !is_creating(&arguments.of(proc, child))
        };
        return if children.iter().any(may_be_init) { Init::Hidden } else { Init::Unknown };
    };
    // Until the runtime has ended, the file may be the last run's.
    match children.iter().find(|child| child.key().pid == recorded) {
        Some(init) if init.is_alive => Init::Running(init.key()),
        Some(_) => Init::Exited,
        None => Init::Unknown,
    }
}

/// A shim works in its container's bundle, next to all the other bundles of that containerd namespace.
struct Bundles<'a> {
    tasks: &'a Tasks,
    known: Specs,
    specs: &'a mut Specs,
    listed: HashSet<DirectoryId>,
}

impl Bundles<'_> {
    fn beside(&mut self, proc: &mut Proc, shim: &Task, arguments: &[String]) -> Vec<Supervised> {
        let program = arguments.first().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
        let is_sandbox = program.starts_with("containerd-shim-") && !program.contains("runc");
        let known = self.known.of_shim.get(&shim.key());
        if let Some(place) = known.filter(|place| self.listed.contains(*place) && !is_sandbox) {
            self.specs.of_shim.insert(shim.key(), *place);
            return Vec::new();
        }
        let is_dockers = option(arguments, &["-namespace"]).is_some_and(docker::is_own_namespace);
        let runtime = if is_dockers { Runtime::Docker } else { Runtime::Containerd };
        let opened = proc.open_at(format_args!("{}/cwd/..", shim.directory), OFlags::DIRECTORY).ok();
        let Some((stat, directory)) =
            opened.and_then(|directory| Some((fs::fstat(&directory).ok()?, directory)))
        else {
            return Vec::new();
        };
        let place = (stat.st_dev, stat.st_ino);
        self.specs.of_shim.insert(shim.key(), place);
        let is_new = self.listed.insert(place);
        let mut known = self.known.bundles.remove(&place).unwrap_or_default();
        let mut kept = self.specs.bundles.remove(&place).unwrap_or_default();
        let mut found = Vec::new();
        if is_sandbox && let Some(id) = option(arguments, &["-id"]) {
            let described =
                describe(shim, &directory, id, runtime, Init::Hidden, known.remove(id).map(|one| *one));
            found.push(Supervised { supervisor: Some(shim.key()), ..described.clone() });
            kept.insert(described.owner.id.clone(), Box::new(described));
        } else if is_new && proc.namespace(&shim.directory, "pid").ok() == proc.namespace("self", "pid").ok()
        {
            let (user, containerd) = (shim.user(proc), containerd_of(proc, shim, arguments));
            for id in directory.try_clone().and_then(host::entries).unwrap_or_default() {
                let before = known.remove(&*id).map(|one| *one);
                let pid = self.running_init(before.as_ref()).or_else(|| {
                    str::from_utf8(&read_in(&directory, &format!("{id}/init.pid"), 32)?)
                        .ok()?
                        .trim()
                        .parse()
                        .ok()
                });
                let Some((init, supervisor)) = pid.and_then(|pid| self.init(proc, &id, pid, user)) else {
                    continue;
                };
                let described = describe(shim, &directory, &id, runtime, init, before);
                // Two namespaces may each have a container of one name, and then it is known by another.
                let engine_home =
                    described.engine_home.clone().or(containerd.clone().filter(|_| is_hex_id(&id)));
                found.push(Supervised { supervisor, engine_home, ..described.clone() });
                kept.insert(described.owner.id.clone(), Box::new(described));
            }
        }
        self.known.bundles.insert(place, known);
        self.specs.bundles.insert(place, kept);
        found
    }

    /// While an init runs under its shim, its bundle names no other.
    fn running_init(&self, known: Option<&Supervised>) -> Option<u32> {
        let Init::Running(init) = known?.init else { return None };
        let task = self.tasks.get(init.pid)?;
        (task.key() == init && task.is_alive && self.tasks.parent(task)?.is_shim()).then_some(init.pid)
    }

    /// The init that a bundle of `user`'s names, and its shim.
    fn init(
        &self,
        proc: &mut Proc,
        id: &str,
        pid: u32,
        user: Option<u32>,
    ) -> Option<(Init, Option<ProcessKey>)> {
        let task = self.tasks.get(pid);
        let shim = task.and_then(|task| self.tasks.parent(task)).filter(|parent| parent.is_shim());
        // A user's shim can write any pid into that file.
        if user.is_some() && shim.is_some_and(|shim| shim.user(proc) != user) {
            return None;
        }
        let is_member = |task: &Task| task.cgroup.container.as_ref().is_some_and(|(own, _)| **own == *id);
        let init = match task {
            Some(task) if task.is_alive && (shim.is_some() || is_member(task)) => Init::Running(task.key()),
            // It has started since the table was read, or is still the OCI runtime's child.
            Some(task) if task.is_alive => Init::Unknown,
            None if !has_exited(proc, &pid.to_string()).unwrap_or(false) => Init::Unknown,
            _ => Init::Exited,
        };
        Some((init, shim.map(Task::key)))
    }
}

/// A spec is read again only for a new init.
fn describe(
    shim: &Task,
    directory: &OwnedFd,
    id: &str,
    runtime: Runtime,
    init: Init,
    known: Option<Supervised>,
) -> Supervised {
    let running = |init: Init| if let Init::Running(key) = init { Some(key) } else { None };
    let described = known.filter(|known| running(known.init) == running(init)).unwrap_or_else(|| {
        let id = text::name(id.as_bytes());
        let spec = read_in(directory, &format!("{id}/config.json"), MAX_SPEC_BYTES);
        let spec: Spec = spec.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
        spec.describe(&id, runtime, Root(shim.key().pid))
    });
    Supervised { init, ..described }
}

/// A bundle's `config.json`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    annotations: BTreeMap<String, String>,
    mounts: Vec<Mount>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Mount {
    source: String,
}

impl Spec {
    /// `root` is the shim's, in which the spec's paths were resolved.
    fn describe(&self, id: &str, runtime: Runtime, root: Root) -> Supervised {
        if runtime != Runtime::Docker {
            return Supervised {
                owner: kubernetes::owner(id, runtime, &self.annotations),
                ..Supervised::default()
            };
        }
        let data_directory = self.mounts.iter().find_map(|mount| docker::data_directory(&mount.source, id));
        Supervised {
            owner: Owner::new(id.into(), Some(runtime)),
            engine_home: data_directory.and_then(|directory| Some(root.identity(directory).ok()?.into())),
            ..Supervised::default()
        }
    }
}

fn read_in(directory: &OwnedFd, path: &str, limit: u64) -> Option<Vec<u8>> {
    let handle =
        fs::openat(directory, path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()).ok()?;
    host::read_regular(handle, limit).ok()
}
