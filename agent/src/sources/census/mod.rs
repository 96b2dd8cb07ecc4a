//! The census: one look at everything that takes a port, and at who is alive.

pub mod cgroup;
mod connections;
mod containers;
mod daemons;
mod empty_networks;
mod engine_load;
mod isolation;
mod networks;
mod origins;
mod procfs;
mod roles;
mod sock_diag;
mod sockets;
mod supervision;
mod supervisors;
mod targets;
mod tasks;
mod view;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

pub use connections::connections;
pub use daemons::is_only_held_by_systemd;

use self::containers::{Containers, MAX_CONTAINERS};
use self::daemons::Daemons;
use self::engine_load::EngineLoad;
use self::origins::Origins;
use self::procfs::Proc;
use self::roles::Describer;
use self::sockets::{Made, Sockets};
use self::supervision::Supervision;
use self::supervisors::Specs;
use self::tasks::{Arguments, KernelThreads, Tasks};
use super::engines::Endpoint;
use super::nat::NatReader;
use super::probes::Iterators;
use super::{clock, conntrack};
use crate::model::{Extras, Health, Process, ProcessKey, Snapshot, Socket, source};
use crate::text;

const MAX_UNREADABLE: usize = 100;

pub struct Census {
    iterators: Result<Iterators, String>,
    nat: NatReader,
    arguments: Arguments,
    kernel_threads: KernelThreads,
    specs: Specs,
    daemons: Daemons,
    unheld: HashMap<u64, Made>,
    kernels_sockets: HashSet<u64>,
    /// Kept only from one look that asks for it to the next.
    engine_load: Option<EngineLoad>,
    layout: &'static str,
}

pub struct Look {
    pub snapshot: Snapshot,
    /// The engines that are running, if the processes could be seen.
    pub engines: Option<Vec<Endpoint>>,
}

/// Who has this pid now.
pub fn identify_process(pid: u32) -> Option<ProcessKey> {
    Some(Proc::open().ok()?.stat(&pid.to_string()).ok()?.key)
}

impl Census {
    pub fn new(iterators: anyhow::Result<Iterators>) -> Self {
        Self {
            iterators: iterators.map_err(|error| error.to_string()),
            nat: NatReader::default(),
            arguments: Arguments::default(),
            kernel_threads: KernelThreads::new(),
            specs: Specs::default(),
            daemons: Daemons::default(),
            unheld: HashMap::new(),
            kernels_sockets: HashSet::new(),
            engine_load: None,
            layout: cgroup::layout(),
        }
    }

    /// Claims are read before processes. A container that starts meanwhile is then seen without
    /// its claims, and never its claims without it.
    pub fn look(&mut self, Extras { flow_ports, engine_load }: Extras) -> Look {
        self.engine_load = engine_load.then(|| self.engine_load.take().unwrap_or_default());
        let mut snapshot = Snapshot { started: clock::moment(), flow_ports, ..Snapshot::default() };
        self.read_forwarding(&mut snapshot);
        let mut sockets = Sockets::default();
        let iterated = match &mut self.iterators {
            Ok(iterators) => sockets.add_held(iterators).map_err(|error| error.to_string()),
            Err(failure) => Err(failure.clone()),
        };
        sockets.add_hashed();
        if let (Ok(iterators), Ok(())) = (&mut self.iterators, &iterated) {
            sockets.trace_unheld(iterators, &mut self.unheld);
        }
        let engines = match Proc::open() {
            Ok(mut proc) => self.read_processes(&mut proc, &mut sockets, iterated.is_ok(), &mut snapshot),
            Err(error) => {
                sockets.failure = Some(format!("cannot open /proc: {error}; mount it"));
                snapshot.health.push(Health::new(
                    source::PROCESSES,
                    sockets.failure.clone().map_or(Ok(String::new()), Err),
                ));
                None
            }
        };
        snapshot.complete.sockets = sockets.failure.is_none();
        let how_many = text::count(snapshot.sockets.len(), "socket");
        snapshot.health.push(Health::new(source::SOCKETS, sockets.failure.map_or(Ok(how_many), Err)));
        let iterated = iterated.map(|()| "BPF iterator task_file".to_owned()).map_err(|failure| {
            let (cause, fix) = text::cause_and_fix(&failure);
            format!("{cause}, so /proc is read, which does not name a removed container; {fix}")
        });
        snapshot.health.push(Health::new(source::ITERATOR, iterated));
        Look { snapshot, engines }
    }

    fn read_forwarding(&mut self, snapshot: &mut Snapshot) {
        let rules = self.nat.read();
        let backends =
            if rules.backends.is_empty() { "no NAT table".to_owned() } else { rules.backends.join(" and ") };
        let detail = format!("{backends}, {}", text::count(rules.forwards.len(), "forward"));
        snapshot.complete.forwards = rules.failure.is_none();
        snapshot.forwards = rules.forwards;
        snapshot.health.push(Health {
            unreadable: rules.unreadable,
            ..Health::new(source::NAT, rules.failure.map_or(Ok(detail), Err))
        });

        let flows = conntrack::udp_flows(&snapshot.flow_ports).map_err(|error| format!("{error:#}"));
        snapshot.complete.flows = flows.is_ok();
        let detail = flows
            .map(|flows| snapshot.flows = flows)
            .map(|()| "searched for the UDP ports of dead containers".to_owned());
        snapshot.health.push(Health::new(source::CONNTRACK, detail));
    }

    fn read_processes(
        &mut self,
        proc: &mut Proc,
        sockets: &mut Sockets,
        has_holders: bool,
        snapshot: &mut Snapshot,
    ) -> Option<Vec<Endpoint>> {
        let tasks = Tasks::read(proc, &mut self.kernel_threads);
        let own_netns = proc.namespace("self", "net").ok();
        let view = view::check(proc, &tasks, own_netns);
        self.arguments.keep_live(&tasks);
        let supervised = supervisors::find(proc, &tasks, &mut self.arguments, &mut self.specs, own_netns);
        let containers = Containers::find(&tasks, supervised, own_netns);
        let supervision = Supervision::new(&tasks, &containers);
        let networks = containers
            .networks(proc, &tasks, &supervision, own_netns)
            .map(|networks| snapshot.networks = networks);
        let too_many = (containers.by_id.len() > MAX_CONTAINERS)
            .then(|| format!("there are more than {MAX_CONTAINERS} containers"));
        let failure = view.failure.or(tasks.failure.clone()).or(too_many).or(networks.err());

        let mut origins = Origins {
            containers: &containers,
            is_unified: self.layout == "v2",
            is_nested_node: view.is_nested_node,
            by_cgroup_id: HashMap::new(),
            last: None,
        };
        if !has_holders {
            sockets.add_holders(proc, &tasks);
        }
        sockets.find_kernels(proc, &tasks, &mut self.kernels_sockets);
        let host_mounts = proc.namespace("1", "mnt").ok();
        let mut describer = Describer {
            proc,
            tasks: &tasks,
            containers: &containers,
            supervision: &supervision,
            arguments: &mut self.arguments,
            reservers: None,
            host_mounts,
        };
        let mut described: HashMap<u32, Arc<Process>> = HashMap::new();
        for (inode, mut found) in std::mem::take(&mut sockets.by_inode) {
            found.pids.sort_unstable();
            found.pids.dedup();
            let holders: Vec<Arc<Process>> = (found.pids.iter())
                .filter_map(|pid| tasks.by_pid.get(pid).filter(|task| task.is_alive))
                .map(|task| {
                    described
                        .entry(task.key().pid)
                        .or_insert_with(|| Arc::new(describer.describe(task)))
                        .clone()
                })
                .collect();
            let (protocol, address, listening) = (found.protocol, found.address, found.listening);
            snapshot.sockets.push(Socket {
                protocol,
                address,
                inode,
                listening,
                origin: origins.of(&found.made),
                holders,
                uid: found.uid,
                may_be_kernels: found.may_be_kernels(),
            });
        }
        snapshot.targets = targets::find(proc, &tasks, snapshot);
        snapshot.unattended_allocations =
            supervisors::unattended_allocations(proc, &tasks, &mut self.arguments);
        snapshot.leases = targets::leases(snapshot, &containers);
        if let Some(load) = &mut self.engine_load {
            snapshot.engine_load_percent = load.sample(proc, &tasks, &containers, snapshot.started.time);
        }

        let unreadable: BTreeSet<&str> = (tasks.live())
            .filter(|task| task.place.is_unreadable && !containers.members.contains_key(&task.key().pid))
            .map(|task| task.place.path.as_str())
            .collect();
        let detail = format!(
            "{} in {} processes, cgroup {}",
            text::count(containers.by_id.len(), "container"),
            tasks.by_pid.len(),
            self.layout
        );
        snapshot.complete.processes = failure.is_none();
        snapshot.health.push(Health {
            unreadable: (unreadable.into_iter().take(MAX_UNREADABLE))
                .map(|path| {
                    format!(
                        "the cgroup {} looks like a container's, but its id cannot be read",
                        text::name(path.as_bytes())
                    )
                })
                .collect(),
            ..Health::new(source::PROCESSES, failure.map_or(Ok(detail), Err))
        });
        snapshot.alive = tasks.live().map(|task| task.key()).collect();
        let engines = snapshot.complete.processes.then(|| self.daemons.find(proc, &tasks, &containers));
        snapshot.containers = containers.by_id.into_values().take(MAX_CONTAINERS).collect();
        engines
    }
}
