//! A reading of the node for the veto. It takes nothing from an earlier look, and loads no probe.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::daemons::Daemons;
use super::origins::Origins;
use super::population::Population;
use super::roles::Describer;
use super::sockets::Sockets;
use super::starts::Starts;
use super::targets;
use crate::model::{Init, Origin, Problem, Process, Protocol, Runtime, Sighting, Target};
use crate::profiles::podman;
use crate::sources::cgroup;
use crate::sources::endpoint::Endpoint;
use crate::sources::host::HOST;
use crate::sources::host::proc::{Proc, is_gone};

pub struct Survey {
    proc: Proc,
    population: Population,
    pub starts: Starts,
}

/// A process, and the sockets with which it takes a port.
pub struct Inspected {
    pub process: Arc<Process>,
    pub sockets: Vec<(Protocol, SocketAddr)>,
    /// The kernel shows that none of them was made in a container.
    pub made_all_on_host: bool,
    pub is_in_engines_cgroup: bool,
}

impl Survey {
    pub fn take() -> Result<Self, Problem> {
        let mut proc =
            Proc::open().map_err(|error| Problem::without_fix(format!("cannot open /proc: {error}")))?;
        let mut population = Population::default();
        population.read_processes(&mut proc, None);
        population.work_out(&mut proc);
        let starts = population.starts(&mut proc);
        population.failure.take().map_or(Ok(Self { proc, population, starts }), Err)
    }

    pub fn engines(&mut self) -> Vec<Endpoint> {
        let Population { tasks, daemons, containers, .. } = &self.population;
        Daemons::default().endpoints(&mut self.proc, tasks, daemons, containers)
    }

    /// Leaves out those that have gone.
    pub fn inspect(&mut self, pids: BTreeSet<u32>) -> Result<BTreeMap<u32, Inspected>, Problem> {
        let mut held = Vec::new();
        for task in pids.into_iter().filter_map(|pid| self.population.tasks.get(pid)).filter(|it| it.is_alive)
        {
            match self.proc.descriptors(&task.directory, "socket") {
                Ok(descriptors) => held.push((task.key().pid, task.cgroup.clone(), descriptors)),
                Err(error) if is_gone(&error) => {}
                Err(error) => return Err(cannot_inspect(task.key().pid, &error)),
            }
        }
        let inodes = BTreeSet::from_iter(
            held.iter().flat_map(|(.., descriptors)| descriptors).map(|(_, inode)| *inode),
        );
        let mut sockets = Sockets::default();
        if !inodes.is_empty() {
            sockets.add_hashed(|inode| inodes.contains(&inode));
        }
        sockets.failure.take().map_or(Ok(()), Err)?;
        let is_nested_node = self.population.is_nested_node;
        let mut describer = Describer::new(&mut self.proc, &mut self.population);
        let mut origins = Origins::new(describer.containers, cgroup::layout() == "v2", is_nested_node);
        let mut inspected = BTreeMap::new();
        for (pid, cgroup, descriptors) in held {
            let Some(process) = describer.holder(pid) else { continue };
            let own = Vec::from_iter(descriptors.iter().filter_map(|(_, inode)| sockets.by_inode.get(inode)));
            let one = Inspected {
                process,
                sockets: own.iter().map(|found| (found.protocol, found.address)).collect(),
                made_all_on_host: !own.is_empty()
                    && own.iter().all(|it| origins.of(&it.made) == Origin::Host),
                is_in_engines_cgroup: describer.supervision.is_engines(&cgroup.path),
            };
            inspected.insert(pid, one);
        }
        Ok(inspected)
    }

    /// What has each address. A network that has a process is a [`Target::Sandbox`], whatever its stack.
    /// Networks that are cut off from each other may have the same one.
    pub fn locate(&mut self, addresses: &BTreeSet<IpAddr>) -> BTreeMap<IpAddr, Vec<Target>> {
        let Population { tasks, networks, .. } = &self.population;
        let hidden = targets::locate_all(&mut self.proc, tasks, networks, &[], addresses.clone());
        let mut found =
            BTreeMap::from_iter(hidden.into_iter().map(|(address, target)| (address, vec![target])));
        for network in networks.iter() {
            for address in network.addresses.iter().filter(|address| addresses.contains(address)) {
                found.entry(*address).or_default().push(Target::Sandbox(network.inode));
            }
        }
        found
    }

    /// The ids that CNI has given each address to.
    pub fn leases(&self, addresses: &BTreeSet<IpAddr>) -> BTreeMap<IpAddr, Vec<String>> {
        targets::lease_holders(addresses.clone())
    }

    /// The container with this id, unless its recorded init has exited or it has no process.
    pub fn running(&self, id: &str) -> Option<&Sighting> {
        self.population.containers.by_id.get(id).filter(|sighting| match sighting.init {
            Init::Running(_) | Init::Hidden => true,
            Init::Exited => false,
            Init::Unknown => sighting.oldest.is_some() && !self.has_lost_conmon_and_init(sighting),
        })
    }

    /// A conmon inside a container counts pids in its own way, so with one there the file says nothing.
    fn has_lost_conmon_and_init(&self, sighting: &Sighting) -> bool {
        let tasks = &self.population.tasks;
        let is_gone = |pid: u32| tasks.get(pid).is_none_or(|init| !init.is_alive);
        sighting.owner.runtime == Some(Runtime::Podman)
            && sighting.supervisor.is_none()
            && !tasks.live().any(|task| task.is_conmon() && !task.is_on_host())
            && HOST.read_pid(&podman::pid_file(&sighting.owner.id)).is_some_and(is_gone)
    }

    /// The running containers in a network namespace.
    pub fn running_in(&self, network: u64) -> impl Iterator<Item = &Sighting> {
        let inside = self.population.containers.by_id.values().filter(move |it| it.netns == Some(network));
        inside.filter_map(|sighting| self.running(&sighting.owner.id))
    }

    /// Whether a network namespace has a process that is in no container, and does not merely carry its traffic.
    pub fn has_host_process_in(&self, network: u64) -> bool {
        let Population { tasks, containers, .. } = &self.population;
        let mut inside = tasks.live().filter(|task| task.netns == Some(network) && !task.is_network_helper());
        inside.any(|task| !containers.members.contains_key(&task.key().pid))
    }

    pub fn has_program(&self, name: &str) -> bool {
        self.population.tasks.live().any(|task| task.stat.comm == name)
    }

    /// Whether a Nomad allocation has an executor with neither a task nor a client.
    pub fn is_unattended(&self, allocation: &str) -> bool {
        self.population.unattended_allocations.contains(allocation)
    }
}

fn cannot_inspect(pid: u32, error: &io::Error) -> Problem {
    Problem::new(format!("cannot read the sockets of process {pid}: {error}"), "run as root")
}
