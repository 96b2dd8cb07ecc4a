//! Finds the engines' sockets by asking the running daemons what they listen on. That finds them
//! wherever a distribution keeps them, and never a socket that would start a stopped service.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use foldhash::HashMap;

use super::containers::Containers;
use super::tasks::{Task, Tasks, host_network};
use crate::model::{Api, ProcessKey, Runtime};
use crate::profiles::{self, docker};
use crate::sources::endpoint::{Endpoint, Listener};
use crate::sources::host::proc::Proc;
use crate::sources::host::{HOST, Root, without_var};

const MAX_DAEMONS: usize = 32;
/// In `/proc/net/unix`, the flags of a listening socket, and of one that it has accepted.
const ACCEPTING: &str = "00010000";
const ACCEPTED: &str = "00000000";

/// The socket of each daemon whose socket has been found.
#[derive(Default)]
pub struct Daemons(HashMap<ProcessKey, Found>);

struct Found {
    path: String,
    listener: Listener,
    /// Set if the host has another socket at that path, or none.
    mount_namespace: Option<u64>,
    in_other_network: bool,
    home: Option<Arc<str>>,
    data_directory: Option<Arc<str>>,
}

impl Found {
    fn of(proc: &mut Proc, task: &Task) -> Option<Self> {
        let (path, listener) = api_socket(proc, task)?;
        let (is_roots, hosts) = (task.user(proc).is_none(), host_network(proc));
        let is_private = is_roots && Root(listener.pid).identity(&path).ok() != HOST.identity(&path).ok();
        Some(Self {
            mount_namespace: proc.namespace(&task.directory, "mnt").ok().filter(|_| is_private),
            in_other_network: is_roots && !task.has_thread_in(proc, hosts),
            path,
            listener,
            home: None,
            data_directory: None,
        })
    }

    /// What its containers show of it. A daemon opens its data only after its socket.
    fn find_home(&mut self, proc: &mut Proc, task: &Task) {
        let apis = apis_of(&task.stat.comm);
        if apis.contains(&Api::Containerd) {
            self.home = super::supervisors::containerd_home(proc, task, &self.path);
        } else if apis.contains(&Api::Docker) {
            self.data_directory = data_directory(proc, task);
            // Two daemons may each have their own at one path.
            let identity = |directory: &Arc<str>| Root(task.key().pid).identity(directory).ok();
            self.home = self.data_directory.as_ref().and_then(identity).map(Into::into);
        }
    }
}

fn apis_of(comm: &str) -> &'static [Api] {
    profiles::daemon(comm).map_or(&[], |(_, daemon)| daemon.apis)
}

/// A daemon with an API, and whether its user runs no second one of its kind.
pub struct Running {
    pid: u32,
    is_alone: bool,
}

pub fn running(proc: &mut Proc, tasks: &Tasks, containers: &Containers) -> Vec<Running> {
    let namesakes: Vec<&Task> = tasks.live().filter(|task| !apis_of(&task.stat.comm).is_empty()).collect();
    // A daemon's child has its name and its sockets between fork and exec.
    let is_daemon = |task: &&Task| {
        !containers.members.contains_key(&task.key().pid)
            && tasks.parent(task).is_none_or(|parent| parent.stat.comm != task.stat.comm)
    };
    let mut daemons: Vec<(Option<u32>, &Task)> =
        namesakes.iter().copied().filter(is_daemon).map(|task| (task.user(proc), task)).collect();
    // A system container's daemon has the same paths as the host's, and knows none of the host's containers.
    daemons.retain(|(user, task)| {
        !task.cgroup.is_guest
            && (user.is_some()
                || proc.namespace(&task.directory, "pid").ok() == proc.namespace("self", "pid").ok())
    });
    daemons.sort_by_key(|(user, _)| *user);
    let describe = |(user, task): (Option<u32>, &Task)| {
        // One inside a container counts too: its containers' cgroups need not be under its own.
        let is_same_kind = |other: &&&Task| other.stat.comm == task.stat.comm && other.user(proc) == user;
        Running { pid: task.key().pid, is_alone: namesakes.iter().filter(is_same_kind).count() == 1 }
    };
    daemons.into_iter().take(MAX_DAEMONS).map(describe).collect()
}

impl Daemons {
    /// A daemon may open its socket at any time, so each look asks.
    pub fn endpoints(
        &mut self,
        proc: &mut Proc,
        tasks: &Tasks,
        running: &[Running],
        containers: &Containers,
    ) -> Vec<Endpoint> {
        let mut known = std::mem::take(&mut self.0);
        let mut endpoints = Vec::new();
        for &Running { pid, is_alone } in running {
            let Some(task) = tasks.get(pid) else { continue };
            let user = task.user(proc);
            let found = known.remove(&task.key()).filter(|found| found.listener.is_open());
            let Some(mut found) = found.or_else(|| Found::of(proc, task)) else { continue };
            if found.home.is_none() {
                found.find_home(proc, task);
            }
            endpoints.extend(apis_of(&task.stat.comm).iter().map(|api| Endpoint {
                user,
                listener: Some(found.listener),
                mount_namespace: found.mount_namespace,
                in_other_network: found.in_other_network,
                is_alone,
                // The CRI shows only one of containerd's namespaces.
                home: found.home.clone().filter(|_| *api != Api::Cri),
                data_directory: found.data_directory.clone(),
                ..Endpoint::new(*api, &found.path, Root(task.key().pid))
            }));
            self.0.insert(task.key(), found);
        }
        endpoints.extend(
            podman_users(containers)
                .into_iter()
                .take(MAX_DAEMONS)
                .map(|user| Endpoint { user, ..Endpoint::new(Api::Podman, "its state files", HOST) }),
        );
        endpoints
    }
}

/// Podman has no daemon, but leaves a directory for each user that has run it since boot.
fn podman_users(containers: &Containers) -> BTreeSet<Option<u32>> {
    let running = containers
        .by_id
        .values()
        .filter(|sighting| sighting.owner.runtime == Some(Runtime::Podman) && !sighting.nested);
    let rootless =
        HOST.list("/run/user").into_iter().filter(|uid| HOST.has(&format!("/run/user/{uid}/libpod")));
    let rootless = rootless.filter_map(|uid| uid.parse().ok()).filter(|uid| *uid != 0).map(Some);
    running
        .map(|sighting| sighting.user)
        .chain(rootless)
        .chain(HOST.has("/run/libpod").then_some(None))
        .collect()
}

/// The listening Unix sockets of a process's network namespace, by inode.
fn listeners(proc: &mut Proc, directory: &str) -> HashMap<u64, String> {
    let table = proc.read(format_args!("{directory}/net/unix")).unwrap_or_default();
    named_sockets(&String::from_utf8_lossy(table), ACCEPTING)
}

/// Whether something is connected to a Unix socket that the process listens on.
pub fn has_caller(proc: &mut Proc, task: &Task) -> io::Result<bool> {
    let table = proc.read(format_args!("{}/net/unix", task.directory))?;
    let accepted = named_sockets(&String::from_utf8_lossy(table), ACCEPTED);
    Ok(proc.descriptors(&task.directory, "socket")?.iter().any(|(_, inode)| accepted.contains_key(inode)))
}

fn named_sockets(table: &str, flags: &str) -> HashMap<u64, String> {
    let parse = |line: &str| {
        let (fields, path) = line.split_at(line.find(" /")?);
        let fields: Vec<&str> = fields.split_ascii_whitespace().collect();
        (*fields.get(3)? == flags).then_some((fields.get(6)?.parse().ok()?, path.trim_start().to_owned()))
    };
    table.lines().filter_map(parse).collect()
}

/// The Unix sockets that a process listens on, by path.
pub fn unix_listeners(proc: &mut Proc, task: &Task) -> Vec<(String, Listener)> {
    let mut paths = listeners(proc, &task.directory);
    // Go may leave the main thread in a container's network, while the other threads listen on the host.
    if task.netns != proc.namespace("self", "net").ok() {
        paths.extend(listeners(proc, "self"));
    }
    (proc.descriptors(&task.directory, "socket").unwrap_or_default().into_iter())
        .filter_map(|(descriptor, inode)| {
            Some((paths.remove(&inode)?, Listener { pid: task.key().pid, descriptor, inode }))
        })
        .collect()
}

fn api_socket(proc: &mut Proc, task: &Task) -> Option<(String, Listener)> {
    let own = unix_listeners(proc, task);
    let paths: Vec<&str> = own.iter().map(|(path, _)| path.as_str()).collect();
    let chosen = choose(&task.stat.comm, &paths)?;
    own.iter().find(|(path, _)| path == chosen).cloned()
}

fn data_directory(proc: &mut Proc, task: &Task) -> Option<Arc<str>> {
    let mut found = None;
    let _ = proc.numbers(format_args!("{}/fd", task.directory), |proc, number| {
        let link = proc.link(format_args!("{}/fd/{number}", task.directory)).unwrap_or_default();
        if let Some(directory) = link.strip_suffix(docker::FILE_IN_DATA_DIRECTORY.as_bytes()) {
            found = Some(String::from_utf8_lossy(directory).into());
        }
    });
    found
}

/// Daemons also listen for metrics, debugging and their own helpers.
fn choose<'a>(comm: &str, paths: &[&'a str]) -> Option<&'a str> {
    let is_for_helpers = |path: &str| {
        ["/libnetwork/", "/swarm/", "/nri", "metrics", "debug"].iter().any(|part| path.contains(part))
    };
    let others = paths.iter().copied().filter(|path| !is_for_helpers(path));
    if comm != "containerd" {
        return others.min_by_key(|path| path.len());
    }
    // Its API has a twin for shims, which may be anywhere and may be opened first.
    let file_has = |path: &str, word: &str| path.rsplit('/').next().is_some_and(|file| file.contains(word));
    let beside_its_twin =
        paths.iter().copied().find(|path| paths.contains(&format!("{path}.ttrpc").as_str()));
    let has_both = others.clone().count() > 1;
    let likeliest = others
        .filter(|path| has_both && !file_has(path, "ttrpc"))
        .min_by_key(|path| (!file_has(path, "containerd") && !file_has(path, "grpc"), path.len()));
    beside_its_twin.or(likeliest)
}

/// Whether connecting to a socket would have systemd start its service.
pub fn is_only_held_by_systemd(path: &str) -> bool {
    let Ok(mut proc) = Proc::open() else { return false };
    let same = |other: &str| without_var(other) == without_var(path);
    let inodes: Vec<u64> = listeners(&mut proc, "1")
        .into_iter()
        .filter(|(_, other)| same(other))
        .map(|(inode, _)| inode)
        .collect();
    let tasks = Tasks::read(&mut proc, &mut Default::default());
    let mut holds = |task: &Task| {
        proc.descriptors(&task.directory, "socket")
            .is_ok_and(|held| held.iter().any(|(_, inode)| inodes.contains(inode)))
    };
    let (managers, others): (Vec<&Task>, Vec<&Task>) =
        tasks.live().partition(|task| task.stat.comm == "systemd");
    !inodes.is_empty() && managers.into_iter().any(&mut holds) && !others.into_iter().any(holds)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TABLE: &str = "Num RefCount Protocol Flags Type St Inode Path\n0000: 00000002 00000000 00010000 0001 01  4711 /run/my docker.sock\n0000: 00000003 00000000 00000000 0001 03  4712 /run/docker.sock\n0000: 00000002 00000000 00010000 0001 01  4713 @abstract\n";

    #[test]
    fn only_sockets_with_a_path_are_taken() {
        let only = |inode: u64, path: &str| HashMap::from_iter([(inode, path.to_owned())]);
        assert_eq!(named_sockets(TABLE, ACCEPTING), only(4711, "/run/my docker.sock"));
        assert_eq!(named_sockets(TABLE, ACCEPTED), only(4712, "/run/docker.sock"));
    }

    #[test]
    fn the_api_socket_is_found_wherever_a_distribution_keeps_it() {
        for api in [
            "/run/k3s/containerd/containerd.sock",
            "/var/snap/microk8s/common/run/containerd.sock",
            "/run/k0s/containerd.sock",
        ] {
            assert_eq!(choose("containerd", &["/run/nri.sock", &format!("{api}.ttrpc"), api]), Some(api));
        }
        let (moved, usual_twin) = ("/opt/run/api.sock", "/run/containerd/containerd.sock.ttrpc");
        assert_eq!(choose("containerd", &["/run/nri/nri.sock", usual_twin, moved]), Some(moved));
        let (usual, moved_twin) = ("/run/containerd/containerd.sock", "/run/shims.sock");
        assert_eq!(choose("containerd", &[moved_twin, usual, "/run/debug.sock"]), Some(usual));
        assert_eq!(choose("containerd", &["/run/nri/nri.sock", moved_twin]), None);
        let docker = [
            "/var/run/docker/metrics.sock",
            "/var/run/docker/libnetwork/1.sock",
            "/run/user/1000/elsewhere/docker.sock",
        ];
        assert_eq!(choose("dockerd", &docker), Some(docker[2]));
        assert_eq!(choose("dockerd", &docker[..2]), None);
    }

    proptest! {
        #![proptest_config(crate::tests::fuzz::config())]
        #[test]
        fn a_damaged_table_never_panics(bytes in crate::tests::fuzz::damaged(TABLE)) {
            let _ = named_sockets(&String::from_utf8_lossy(&bytes), ACCEPTING);
        }
    }
}
