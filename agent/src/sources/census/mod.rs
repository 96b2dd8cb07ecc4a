//! The census: one look at everything that takes a port, and at who is alive.

mod connections;
mod containers;
mod daemons;
mod empty_networks;
mod engine_load;
mod isolation;
mod networks;
mod origins;
mod roles;
mod sock_diag;
mod sockets;
mod supervision;
mod supervisors;
mod targets;
mod tasks;
mod view;

use std::collections::{BTreeSet, HashMap, HashSet};

pub use connections::connections;
pub use daemons::is_only_held_by_systemd;

use self::containers::{Containers, MAX_CONTAINERS};
use self::daemons::Daemons;
use self::engine_load::EngineLoad;
use self::origins::Origins;
use self::roles::Describer;
use self::sockets::{MadeIn, Sockets};
use self::supervision::Supervision;
use self::supervisors::Specs;
use self::tasks::{Arguments, KernelThreads, Tasks};
use super::endpoint::Endpoint;
use super::host::proc::Proc;
use super::nat::NatReader;
use super::probes::Iterators;
use super::{cgroup, clock, conntrack};
use crate::model::{Extras, Health, Problem, ProcessKey, Snapshot, Socket, source, text};

const MAX_UNREADABLE: usize = 100;

pub struct Census {
    iterators: Result<Iterators, Problem>,
    nat: NatReader,
    arguments: Arguments,
    kernel_threads: KernelThreads,
    specs: Specs,
    daemons: Daemons,
    unheld: HashMap<u64, MadeIn>,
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
    pub fn new(iterators: Result<Iterators, Problem>) -> Self {
        Self {
            iterators,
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
            Ok(iterators) => sockets.add_held(iterators),
            Err(failure) => Err(failure.clone()),
        };
        sockets.add_hashed();
        if let (Ok(iterators), Ok(())) = (&mut self.iterators, &iterated) {
            sockets.trace_unheld(iterators, &mut self.unheld);
        }
        let engines = match Proc::open() {
            Ok(mut proc) => self.read_processes(&mut proc, &mut sockets, iterated.is_ok(), &mut snapshot),
            Err(error) => {
                let problem =
                    sockets.failure.insert(Problem::new(format!("cannot open /proc: {error}"), "mount it"));
                snapshot.health.push(Health::new(source::PROCESSES, Err(problem.clone())));
                None
            }
        };
        snapshot.complete.sockets = sockets.failure.is_none();
        let how_many = text::count(snapshot.sockets.len(), "socket");
        snapshot.health.push(Health::new(source::SOCKETS, sockets.failure.map_or(Ok(how_many), Err)));
        let effect = || Some("/proc is read, which does not name a removed container".to_owned());
        let iterated = iterated
            .map(|()| "BPF iterator task_file".to_owned())
            .map_err(|problem| Problem { effect: effect(), ..problem });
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

        let flows = conntrack::udp_flows(&snapshot.flow_ports).map_err(Problem::from);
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
        let networks = networks::find(proc, &tasks, &containers, &supervision, own_netns)
            .map(|networks| snapshot.networks = networks);
        let too_many = (containers.by_id.len() > MAX_CONTAINERS)
            .then(|| Problem::without_fix(format!("there are more than {MAX_CONTAINERS} containers")));
        let failure = view.failure.or(tasks.failure.clone()).or(too_many).or(networks.err());

        if !has_holders {
            sockets.add_holders(proc, &tasks);
        }
        sockets.find_kernels(proc, &tasks, &mut self.kernels_sockets);
        let origins = Origins::new(&containers, self.layout == "v2", view.is_nested_node);
        let describer = Describer {
            host_mounts: proc.namespace("1", "mnt").ok(),
            proc,
            tasks: &tasks,
            containers: &containers,
            supervision: &supervision,
            arguments: &mut self.arguments,
            pid_files: HashMap::new(),
            described: HashMap::new(),
        };
        snapshot.sockets = describe_sockets(sockets, describer, origins);
        snapshot.targets = targets::find(proc, &tasks, snapshot);
        snapshot.unattended_allocations =
            supervisors::unattended_allocations(proc, &tasks, &mut self.arguments);
        snapshot.leases = targets::leases(snapshot, &containers);
        if let Some(load) = &mut self.engine_load {
            snapshot.engine_load_percent = load.sample(proc, &tasks, &containers, snapshot.started.time);
        }
        snapshot.complete.processes = failure.is_none();
        snapshot.health.push(self.health_of_processes(&tasks, &containers, failure));
        snapshot.alive = tasks.live().map(|task| task.key()).collect();
        let engines = snapshot.complete.processes.then(|| self.daemons.find(proc, &tasks, &containers));
        snapshot.containers = containers.by_id.into_values().take(MAX_CONTAINERS).collect();
        engines
    }

    fn health_of_processes(
        &self,
        tasks: &Tasks,
        containers: &Containers,
        failure: Option<Problem>,
    ) -> Health {
        let unreadable = tasks
            .live()
            .filter(|task| task.cgroup.is_unreadable && !containers.members.contains_key(&task.key().pid));
        let paths: BTreeSet<String> =
            unreadable.map(|task| text::name(task.cgroup.path.as_bytes())).collect();
        let complain =
            |path| format!("the cgroup {path} looks like a container's, but its id cannot be read");
        let how_many = text::count(containers.by_id.len(), "container");
        let detail = format!("{how_many} in {} processes, cgroup {}", tasks.by_pid.len(), self.layout);
        let unreadable = paths.into_iter().take(MAX_UNREADABLE).map(complain).collect();
        Health { unreadable, ..Health::new(source::PROCESSES, failure.map_or(Ok(detail), Err)) }
    }
}

fn describe_sockets(sockets: &mut Sockets, mut describer: Describer, mut origins: Origins) -> Vec<Socket> {
    let describe = |(inode, mut found): (u64, sockets::Found)| {
        found.pids.sort_unstable();
        found.pids.dedup();
        Socket {
            protocol: found.protocol,
            address: found.address,
            inode,
            listening: found.listening,
            origin: origins.of(&found.made),
            holders: found.pids.iter().filter_map(|pid| describer.holder(*pid)).collect(),
            uid: found.uid,
            may_be_kernels: found.may_be_kernels(),
        }
    };
    std::mem::take(&mut sockets.by_inode).into_iter().map(describe).collect()
}
