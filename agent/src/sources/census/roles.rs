//! What a process that holds a socket is to the engines.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use super::containers::Containers;
use super::procfs::Proc;
use super::supervision::Supervision;
use super::supervisors::conmon_owner;
use super::tasks::{Arguments, Task, Tasks, option};
use super::{daemons, isolation};
use crate::model::{ContainerId, Process, Proxy, Role, Runtime, Serves, is_hex_id};
use crate::sources::files::HOST;

/// The magic number of the file system that namespaces are on.
const NSFS: u64 = 0x6e73_6673;

pub fn daemon(comm: &str) -> Option<Runtime> {
    match comm {
        "cri-dockerd" => Some(Runtime::Docker),
        "podman" => Some(Runtime::Podman),
        "crio" => Some(Runtime::CriO),
        "kubelet" => Some(Runtime::Containerd),
        _ if comm.starts_with("dockerd") => Some(Runtime::Docker),
        _ if comm.starts_with("containerd") || comm.starts_with("k3s") => Some(Runtime::Containerd),
        _ => None,
    }
}

/// Whether it is a daemon or a shim, whose cgroup a container's processes may be dropped into.
pub fn runs_containers(comm: &str) -> bool {
    comm == "crio" || comm.starts_with("dockerd") || comm.starts_with("containerd")
}

pub fn is_network_helper(task: &Task) -> bool {
    task.is_on_host()
        && ["rootlessport", "containers-root", "slirp4netns", "pasta", "passt"]
            .iter()
            .any(|name| task.stat.comm.starts_with(name))
}

pub struct Describer<'a> {
    pub proc: &'a mut Proc,
    pub tasks: &'a Tasks,
    pub containers: &'a Containers,
    pub supervision: &'a Supervision<'a>,
    pub arguments: &'a mut Arguments,
    /// nerdctl's containers by the pid that reserves their ports; read when first needed.
    pub reservers: Option<HashMap<u32, ContainerId>>,
    /// PID 1's mount namespace.
    pub host_mounts: Option<u64>,
}

impl Describer<'_> {
    pub fn describe(&mut self, task: &Task) -> Process {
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
            own_cgroup: self.supervision.own_cgroup(task),
            account: may_be_signalled.then(|| isolation::account(self.proc, task)).flatten(),
            unit: task.place.service.clone().filter(|_| container.is_none()),
            stopped: task.stat.is_stopped,
            role,
            container,
            isolation,
        }
    }

    fn role(&mut self, task: &Task) -> Role {
        let comm = task.stat.comm.as_str();
        if task.is_service_manager() {
            return Role::ServiceManager;
        } else if let Some(runtime) = daemon(comm) {
            return Role::Daemon(runtime);
        }
        let arguments = self.arguments.of(self.proc, task);
        let program = arguments.first().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
        let mentions = |text: &str| arguments.iter().any(|word| word.contains(text));
        let (runtime, serves) = match comm {
            "rootlesskit" => return Role::PortDriver,
            "conmon" => match conmon_owner(&arguments) {
                Some(owner) => (
                    owner.runtime.unwrap_or(Runtime::Podman),
                    Serves::Container { id: owner.id, supervisor: Some(task.key()) },
                ),
                None => return Role::Plain,
            },
            "slirp4netns" => match arguments
                .iter()
                .find_map(|word| word.rsplit('/').next()?.strip_suffix(".net").filter(|id| is_hex_id(id)))
            {
                Some(id) => (Runtime::Podman, Serves::Container { id: id.into(), supervisor: None }),
                None => return Role::PortDriver,
            },
            "sleep" => match self.reserver_of(task) {
                Some(id) => (Runtime::Containerd, Serves::Container { id, supervisor: None }),
                None => return Role::Plain,
            },
            _ if comm.starts_with("pasta") || comm.starts_with("passt") => {
                match option(&arguments, &["--netns"]) {
                    Some(path) if path.contains("/netns-") => (Runtime::Podman, self.network_held_by(task)),
                    _ if mentions("rootless") => return Role::PortDriver,
                    _ => return Role::Plain,
                }
            }
            _ if program.ends_with("rootlessport") => (Runtime::Podman, self.served_by_rootlessport(task)),
            // By its arguments, because distributions and wrappers give it other names.
            _ if option(&arguments, &["-container-ip", "--container-ip"]).is_some()
                && task.user(self.proc).is_none() =>
            {
                (Runtime::Docker, proxy_target(&arguments).map_or(Serves::Unreadable, Serves::Target))
            }
            _ => return Role::Plain,
        };
        let child_of_engine =
            self.tasks.parent(task).is_some_and(|parent| daemon(&parent.stat.comm).is_some());
        Role::Proxy(Proxy { runtime, serves, child_of_engine })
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

    /// Once its conmon has gone, the id is left in the names of its socket and of its log.
    fn served_by_rootlessport(&mut self, task: &Task) -> Serves {
        let by_pipe = self.conmon_at_end_of_pipe(task);
        if matches!(by_pipe, Serves::Container { .. }) {
            return by_pipe;
        }
        let log = self.proc.link(format_args!("{}/fd/2", task.directory)).unwrap_or_default();
        let log = String::from_utf8_lossy(log).into_owned();
        let sockets = daemons::unix_listeners(self.proc, task).into_iter().map(|(path, _)| path);
        let id = sockets.chain([log]).find_map(|path| id_in_file_name(&path));
        id.map_or(by_pipe, |id| Serves::Container { id, supervisor: None })
    }

    /// rootlessport ends when conmon closes a pipe, which ties the two to one run.
    fn conmon_at_end_of_pipe(&mut self, task: &Task) -> Serves {
        const FIRST_AFTER_STDERR: u32 = 3;
        let mut pipes = |task: &Task| -> Option<Vec<u64>> {
            let found = self.proc.descriptors(&task.directory, "pipe").ok()?;
            Some(
                found
                    .into_iter()
                    .filter(|(number, _)| *number >= FIRST_AFTER_STDERR)
                    .map(|(_, inode)| inode)
                    .collect(),
            )
        };
        let Some(own) = pipes(task).filter(|own| !own.is_empty()) else { return Serves::Unreadable };
        let conmons = self.tasks.live().filter(|other| other.stat.comm == "conmon");
        let sharing: Vec<&Task> = conmons
            .filter(|conmon| pipes(conmon).is_some_and(|theirs| theirs.iter().any(|pipe| own.contains(pipe))))
            .collect();
        let served = sharing
            .into_iter()
            .find_map(|conmon| Some((conmon_owner(&self.arguments.of(self.proc, conmon))?, conmon.key())));
        served.map_or(Serves::Nobody, |(owner, conmon)| Serves::Container {
            id: owner.id,
            supervisor: Some(conmon),
        })
    }

    fn reserver_of(&mut self, task: &Task) -> Option<ContainerId> {
        let reservers = self.reservers.get_or_insert_with(|| {
            let mut reservers = HashMap::new();
            for namespace in HOST.list("/run/nerdctl") {
                for id in HOST.list(&format!("/run/nerdctl/{namespace}")) {
                    let file =
                        HOST.read(&format!("/run/nerdctl/{namespace}/{id}/port-reserver.pid"), 32).ok();
                    let pid = file.and_then(|text| str::from_utf8(&text).ok()?.trim().parse::<u32>().ok());
                    reservers.extend(pid.map(|pid| (pid, id.into())));
                }
            }
            reservers
        });
        reservers.get(&task.key().pid).cloned()
    }
}

fn proxy_target(arguments: &[String]) -> Option<SocketAddr> {
    let address: IpAddr = option(arguments, &["-container-ip", "--container-ip"])?.parse().ok()?;
    Some(SocketAddr::new(address, option(arguments, &["-container-port", "--container-port"])?.parse().ok()?))
}

fn id_in_file_name(path: &str) -> Option<ContainerId> {
    path.rsplit('/').next()?.split(['-', '.']).find(|part| is_hex_id(part)).map(ContainerId::from)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn words(line: &str) -> Vec<String> {
        line.split(' ').map(str::to_owned).collect()
    }

    #[test]
    fn a_proxys_target_is_read_in_either_spelling() {
        let plain = words(
            "docker-proxy -proto tcp -host-port 80 -container-ip fd00::2 -container-port 81 -use-listen-fd",
        );
        assert_eq!(proxy_target(&plain), "[fd00::2]:81".parse().ok());
        assert_eq!(
            proxy_target(&words("p -container-ip=10.0.0.2 -container-port=1")),
            "10.0.0.2:1".parse().ok()
        );
        assert_eq!(proxy_target(&words("p -container-ip")), None);
    }

    #[test]
    fn conmon_names_its_container_unless_it_is_an_execs() {
        let id = "c".repeat(64);
        assert_eq!(
            conmon_owner(&words(&format!("conmon -c {id} -n web"))).unwrap().name.as_deref(),
            Some("web")
        );
        assert_eq!(conmon_owner(&words(&format!("conmon -c {id} -n web -e"))), None);
        let crio = conmon_owner(&words(&format!(
            "conmon -c {id} --exit-dir /run/crio/exits -n k8s_app_web-0_shop_1_0"
        )))
        .unwrap();
        assert_eq!((crio.label().as_str(), crio.runtime), ("shop/web-0", Some(Runtime::CriO)));
    }

    #[test]
    fn rootlessports_files_name_its_container() {
        let id = "a".repeat(64);
        for path in [format!("/proc/self/fd/7/{id}"), format!("/run/user/1/rootlessport-{id}.log (deleted)")]
        {
            assert_eq!(id_in_file_name(&path).as_deref(), Some(&*id));
        }
        assert_eq!(id_in_file_name(&format!("/{id}/null")), None);
    }

    proptest! {
        #![proptest_config(crate::fuzz::config())]
        #[test]
        fn damaged_arguments_never_panic(bytes in crate::fuzz::damaged(format!("p -c {0} /{0} /etc/hosts -n=k8s_a -container-ip 1.2.3.4 -container-port 1", "a".repeat(64)))) {
            let text = String::from_utf8_lossy(&bytes);
            let _ = (proxy_target(&words(&text)), conmon_owner(&words(&text)), id_in_file_name(&text));
        }
    }
}
