//! containerd's shims and conmon. They show which process is a container's init, and often its
//! name, with no engine's help.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::OwnedFd;

use rustix::fs::{self, Mode, OFlags};
use serde::Deserialize;

use super::procfs::Proc;
use super::tasks::{Arguments, Task, Tasks, option};
use crate::model::{Init, Owner, ProcessKey, Runtime, is_hex_id};
use crate::sources::engines::labels;
use crate::sources::files;
use crate::text;

const MAX_SPEC_BYTES: u64 = 4 << 20;

pub struct Supervised {
    pub owner: Owner,
    pub init: Init,
    pub supervisor: Option<ProcessKey>,
    pub user: Option<u32>,
    /// Its engine's networks are not this host's.
    pub in_other_network: bool,
}

/// What containers' specs say, by their init. A spec is large, and does not change.
#[derive(Default)]
pub struct Specs(HashMap<(String, Option<ProcessKey>), Owner>);

pub fn is_shim(task: &Task) -> bool {
    task.stat.comm.starts_with("containerd-shim")
}

/// The container that a conmon supervises. The conmon of an exec supervises none.
pub fn conmon_owner(arguments: &[String]) -> Option<Owner> {
    let id = option(arguments, &["-c", "--cid"]).filter(|id| is_hex_id(id))?;
    if arguments.iter().any(|word| word == "-e" || word == "--exec") {
        return None;
    }
    let name = option(arguments, &["-n", "--name"]);
    Some(match arguments.iter().any(|word| word.contains("/crio/")) {
        // CRI-O's names are `k8s_CONTAINER_POD_NAMESPACE_UID_ATTEMPT`.
        true => {
            let mut parts = name.unwrap_or_default().split('_').skip(1).map(str::to_owned);
            Owner {
                name: parts.next(),
                pod: parts.next(),
                namespace: parts.next(),
                ..Owner::new(id.into(), Some(Runtime::CriO))
            }
        }
        false => Owner { name: name.map(str::to_owned), ..Owner::new(id.into(), Some(Runtime::Podman)) },
    })
}

pub fn find(
    proc: &mut Proc,
    tasks: &Tasks,
    arguments: &mut Arguments,
    specs: &mut Specs,
    own_netns: Option<u64>,
) -> Vec<Supervised> {
    let mut found = Vec::new();
    let mut children: HashMap<u32, Vec<&Task>> = HashMap::new();
    for task in tasks
        .by_pid
        .values()
        .filter(|task| tasks.parent(task).is_some_and(|parent| parent.stat.comm == "conmon"))
    {
        children.entry(task.stat.parent).or_default().push(task);
    }
    let mut bundles =
        Bundles { tasks, known: std::mem::take(&mut specs.0), specs, directories: HashSet::new() };
    // Supervisors inside a container count pids in their own way.
    for task in tasks.live().filter(|task| task.is_on_host() && (is_shim(task) || task.stat.comm == "conmon"))
    {
        let words = arguments.of(proc, task);
        let supervised = match conmon_owner(&words).filter(|_| !is_shim(task)) {
            Some(owner) => vec![(
                owner,
                conmon_init(proc, task, children.remove(&task.key().pid).unwrap_or_default()),
                Some(task.key()),
            )],
            None if is_shim(task) => bundles.beside(proc, task, &words),
            None => continue,
        };
        let (user, in_other_network) = (task.user(proc), task.netns != own_netns);
        found.extend(supervised.into_iter().map(|(owner, init, supervisor)| Supervised {
            owner,
            init,
            supervisor,
            user,
            in_other_network,
        }));
    }
    found
}

/// conmon's children are the init, orphans of the container, and for a moment the OCI runtime
/// or the clean-up command, which stay in conmon's mount namespace.
fn conmon_init(proc: &mut Proc, conmon: &Task, mut children: Vec<&Task>) -> Init {
    let own_mounts = proc.namespace(&conmon.directory, "mnt").ok();
    children.sort_by_key(|child| (child.key().started, child.key().pid));
    for child in children {
        if !child.is_alive
            && !["crun", "runc", "podman", "conmon", "exe", "3"]
                .iter()
                .any(|name| child.stat.comm.starts_with(name))
        {
            return Init::Exited;
        }
        if child.is_alive
            && proc.namespace(&child.directory, "mnt").is_ok_and(|mounts| Some(mounts) != own_mounts)
        {
            return Init::Running(child.key());
        }
    }
    Init::Unknown
}

/// A shim works in its container's bundle, next to all the other bundles of that containerd namespace.
struct Bundles<'a> {
    tasks: &'a Tasks,
    known: HashMap<(String, Option<ProcessKey>), Owner>,
    specs: &'a mut Specs,
    directories: HashSet<(u64, u64)>,
}

impl Bundles<'_> {
    fn beside(
        &mut self,
        proc: &mut Proc,
        shim: &Task,
        arguments: &[String],
    ) -> Vec<(Owner, Init, Option<ProcessKey>)> {
        let is_dockers = option(arguments, &["-namespace"]).is_some_and(|name| name.ends_with("moby"));
        let runtime = if is_dockers { Runtime::Docker } else { Runtime::Containerd };
        let Ok(directory) = proc.open_at(format_args!("{}/cwd/..", shim.directory), OFlags::DIRECTORY) else {
            return Vec::new();
        };
        let program = arguments.first().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
        let mut found = Vec::new();
        if program.starts_with("containerd-shim-")
            && !program.contains("runc")
            && let Some(id) = option(arguments, &["-id"])
        {
            found.push((
                self.describe(&directory, id, runtime, Init::Hidden),
                Init::Hidden,
                Some(shim.key()),
            ));
        }
        let is_new =
            fs::fstat(&directory).is_ok_and(|stat| self.directories.insert((stat.st_dev, stat.st_ino)));
        if !is_new
            || !found.is_empty()
            || proc.namespace(&shim.directory, "pid").ok() != proc.namespace("self", "pid").ok()
        {
            return found;
        }
        for id in directory.try_clone().and_then(files::entries).unwrap_or_default() {
            let pid = read_in(&directory, &format!("{id}/init.pid"), 32)
                .and_then(|text| str::from_utf8(&text).ok()?.trim().parse().ok());
            let Some(pid) = pid else { continue };
            let task = self.tasks.by_pid.get(&pid);
            let parent = task.and_then(|task| self.tasks.parent(task)).filter(|parent| is_shim(parent));
            let is_member = |task: &Task| task.place.container.as_ref().is_some_and(|(own, _)| **own == id);
            let init = match task {
                Some(task) if task.is_alive && (parent.is_some() || is_member(task)) => {
                    Init::Running(task.key())
                }
                // It has started since the table was read, or is still the OCI runtime's child.
                Some(task) if task.is_alive => Init::Unknown,
                None if proc.stat(&pid.to_string()).is_ok() => Init::Unknown,
                _ => Init::Exited,
            };
            found.push((self.describe(&directory, &id, runtime, init), init, parent.map(Task::key)));
        }
        found
    }

    fn describe(&mut self, directory: &OwnedFd, id: &str, runtime: Runtime, init: Init) -> Owner {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Spec {
            annotations: BTreeMap<String, String>,
        }
        let id = text::name(id.as_bytes());
        if runtime == Runtime::Docker {
            return Owner::new(id.into(), Some(runtime));
        }
        let key = (id, if let Init::Running(init) = init { Some(init) } else { None });
        let owner = self.known.remove(&key).unwrap_or_else(|| {
            let spec = read_in(directory, &format!("{}/config.json", key.0), MAX_SPEC_BYTES);
            let spec: Spec = spec.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
            labels::owner(&key.0, runtime, &spec.annotations)
        });
        self.specs.0.insert(key, owner.clone());
        owner
    }
}

fn read_in(directory: &OwnedFd, path: &str, limit: u64) -> Option<Vec<u8>> {
    let handle =
        fs::openat(directory, path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()).ok()?;
    files::read_regular(handle, limit).ok()
}
