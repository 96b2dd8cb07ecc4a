//! The census: one look at everything that takes a port, and at who is alive.

mod connections;
mod containers;
mod daemons;
mod details;
mod empty_networks;
mod engine_load;
mod executors;
mod flow_search;
mod isolation;
mod known_sockets;
mod networks;
mod open_view;
mod origins;
mod population;
mod quota;
mod roles;
pub mod sock_diag;
mod sockets;
mod starts;
mod supervision;
mod supervisors;
mod survey;
mod targets;
mod tasks;
mod tunnels;
mod view;

use std::sync::Arc;

pub use connections::port_facts;
pub use daemons::is_only_held_by_systemd;
pub use details::add_details;
pub use open_view::open_view;
pub use survey::{Inspected, Survey};
pub use view::enter_network_of;

use foldhash::{HashMap, HashSet};

use self::daemons::Daemons;
use self::engine_load::EngineLoad;
use self::flow_search::FlowSearch;
use self::known_sockets::KnownSockets;
use self::origins::{MadeIn, Origins};
use self::population::Population;
use self::quota::Quota;
use self::roles::Describer;
use self::sockets::{MAX_SOCKETS, Sockets};
use self::tasks::Difference;
use self::tunnels::Tunnels;
use super::endpoint::Endpoint;
use super::host::proc::Proc;
use super::nat::{self, NatReader};
use super::probes::{Changes, Iterators};
use super::{cgroup, cilium, clock, conntrack};
use crate::model::{
    Depth, Extras, ForeignRule, Forward, Health, Problem, ProcessKey, Snapshot, Socket, source, text,
};

pub struct Census {
    iterators: Result<Iterators, Problem>,
    cache: Cache,
    /// It reads every rule anew for a full look, but remembers in which order the tables appeared.
    nat: NatReader,
    flow_search: FlowSearch,
    /// A rate, so it needs the sample before. Kept only from one look that asks for it to the next.
    engine_load: Option<EngineLoad>,
    layout: &'static str,
}

/// What a look may take from an earlier one, to save work. A full look drops it.
#[derive(Default)]
struct Cache {
    forwards: Arc<[Forward]>,
    foreign_rules: Option<Arc<[ForeignRule]>>,
    population: Population,
    known_sockets: Option<KnownSockets>,
    /// The last look found too many sockets to list them all.
    is_crowded: bool,
    daemons: Daemons,
    unheld: HashMap<u64, MadeIn>,
    kernels_sockets: HashSet<u64>,
    tunnels: Tunnels,
}

pub struct Look {
    pub snapshot: Snapshot,
    /// The engines that are running, if the processes could be seen.
    pub engines: Option<Vec<Endpoint>>,
}

/// What reading the sockets came to.
struct SocketsRead {
    sockets: Arc<[Socket]>,
    failure: Option<Problem>,
    iterated: Result<(), Problem>,
    quota: Option<Quota>,
}

/// Who has this pid now.
pub fn identify_process(pid: u32) -> Option<ProcessKey> {
    Some(Proc::open().ok()?.stat(&pid.to_string()).ok()?.key)
}

impl Census {
    pub fn new(iterators: Result<Iterators, Problem>) -> Self {
        Self {
            iterators,
            cache: Cache::default(),
            nat: NatReader::default(),
            flow_search: FlowSearch::default(),
            engine_load: None,
            layout: cgroup::layout(),
        }
    }

    /// After a look that was cut short, nothing that it left can be trusted.
    pub fn forget(&mut self) {
        self.cache = Cache::default();
        self.nat = NatReader::default();
    }

    /// Claims are read before processes. A container that starts meanwhile is then seen without
    /// its claims, and never its claims without it.
    pub fn look(&mut self, extras: Extras) -> Look {
        let Extras { depth, flow_ports, untranslated_flows, engine_load, foreign_rules } = extras;
        self.engine_load = engine_load.then(|| self.engine_load.take().unwrap_or_default());
        let depth = if self.cache.population.tasks.by_pid.is_empty() { Depth::Full } else { depth };
        if depth == Depth::Full {
            self.cache = Cache::default();
        }
        self.cache.population.is_current &= depth < Depth::Containers;
        let mut snapshot = Snapshot { started: clock::moment(), depth, flow_ports, ..Snapshot::default() };
        self.read_forwarding(&mut snapshot);
        self.read_foreign_rules(&mut snapshot, foreign_rules);
        self.read_flows(&mut snapshot, untranslated_flows || depth == Depth::Full);
        let mut proc = match Proc::open() {
            Ok(proc) => proc,
            Err(error) => {
                let problem = Problem::new(format!("cannot open /proc: {error}"), "mount it");
                let failed =
                    [source::PROCESSES, source::SOCKETS].map(|name| Health::new(name, Err(problem.clone())));
                snapshot.health.extend(failed);
                return Look { snapshot, engines: None };
            }
        };
        let read = self.unchanged_sockets(&mut proc, depth).unwrap_or_else(|| self.read_sockets(&mut proc));
        snapshot.complete.sockets = read.failure.is_none();
        snapshot.sockets = read.sockets;
        let engines = self.add_population(&mut proc, &mut snapshot);
        snapshot.has_sole_docker = engines.iter().flatten().any(Endpoint::is_sole_docker);

        let how_many = text::count(snapshot.sockets.len(), "socket");
        let mut health = Health::new(source::SOCKETS, read.failure.map_or(Ok(how_many), Err));
        if let Some(quota) = read.quota {
            snapshot.unlisted_ports = quota.ports_left_out();
            health.unreadable = quota.excess(&self.cache.population.containers);
        }
        snapshot.health.push(health);
        let effect = || Some("/proc is read, which does not name a removed container".to_owned());
        let iterated = (read.iterated.map(|()| "BPF iterator task_file".to_owned()))
            .map_err(|problem| Problem { effect: effect(), ..problem });
        snapshot.health.push(Health::new(source::ITERATOR, iterated));
        Look { snapshot, engines }
    }

    fn changes(&self) -> Option<&Changes> {
        self.iterators.as_ref().ok()?.changes.as_ref()
    }

    fn read_forwarding(&mut self, snapshot: &mut Snapshot) {
        let legacy_changes = self.changes().and_then(Changes::legacy_rules);
        let rules = self.nat.read(legacy_changes, snapshot.depth == Depth::Full);
        let backends =
            if rules.backends.is_empty() { "no NAT table".to_owned() } else { rules.backends.join(" and ") };
        let detail = format!("{backends}, {}", text::count(rules.forwards.len(), "forward"));
        snapshot.complete.forwards = rules.failure.is_none();
        if self.cache.forwards != rules.forwards {
            // An engine is at work, and its files may say more of its proxies than they did.
            self.cache.known_sockets = None;
        }
        self.cache.forwards = rules.forwards;
        snapshot.forwards = self.cache.forwards.clone();
        snapshot.health.push(Health {
            unreadable: rules.unreadable,
            ..Health::new(source::NAT, rules.failure.map_or(Ok(detail), Err))
        });
        self.cache.foreign_rules.take_if(|_| rules.may_have_changed);
        self.flow_search.note_rules(rules.may_have_been_away, rules.spared);

        let Some(read) = (!view::has_left_the_host()).then(cilium::host_ports).flatten() else { return };
        snapshot.complete.lacks_cilium = read.is_err();
        let detail = read.map(|host_ports| {
            let detail = format!("its pinned maps, {}", text::count(host_ports.len(), "forward"));
            snapshot.forwards = host_ports.into_iter().chain(self.cache.forwards.iter().cloned()).collect();
            detail
        });
        snapshot.health.push(Health::new(source::CILIUM, detail));
    }

    fn read_foreign_rules(&mut self, snapshot: &mut Snapshot, are_wanted: bool) {
        if are_wanted {
            let known = self.cache.foreign_rules.take();
            self.cache.foreign_rules = known.or_else(|| Some(nat::foreign_rules().ok()?.into()));
            snapshot.complete.lacks_foreign_rules = self.cache.foreign_rules.is_none();
            snapshot.foreign_rules = self.cache.foreign_rules.clone().unwrap_or_default();
        }
    }

    fn read_flows(&mut self, snapshot: &mut Snapshot, wants_untranslated: bool) {
        let read = conntrack::udp_flows(&snapshot.flow_ports).and_then(|flows| {
            snapshot.flows = flows;
            snapshot.complete.flows = true;
            self.flow_search.run(&self.cache.forwards, wants_untranslated, snapshot.started.time)
        });
        let detail = read
            .map(|untranslated| snapshot.untranslated_flows = untranslated)
            .map(|()| "searched for published UDP ports".to_owned());
        snapshot.health.push(Health::new(source::CONNTRACK, detail.map_err(Problem::from)));
    }

    fn read_processes(&mut self, proc: &mut Proc) -> Option<Difference> {
        let fingerprints = self.iterators.as_mut().ok().and_then(Iterators::fingerprints);
        self.cache.population.read_processes(proc, fingerprints)
    }

    /// The sockets of the look before, if they and their holders are as they were.
    fn unchanged_sockets(&mut self, proc: &mut Proc, depth: Depth) -> Option<SocketsRead> {
        let mut known = self.cache.known_sockets.take().filter(|_| depth < Depth::Holders)?;
        known.are_all_there_is(self.changes().and_then(Changes::sockets)).then_some(())?;
        let difference = self.read_processes(proc)?;
        known.keep_their_holders(proc, &self.cache.population.tasks, &difference).then_some(())?;
        if !self.cache.population.is_current {
            known.keep_their_origins(&self.cache.population, &difference).then_some(())?;
            self.cache.population.work_out(proc);
            let has_plain_cgroups = self.cache.population.containers.by_cgroup.is_empty();
            let mut describer = Describer::new(proc, &mut self.cache.population);
            (has_plain_cgroups && known.are_described_as(|pid| describer.holder(pid))).then_some(())?;
        }
        let sockets = self.cache.known_sockets.insert(known).sockets.clone();
        Some(SocketsRead { sockets, failure: None, iterated: Ok(()), quota: None })
    }

    fn read_sockets(&mut self, proc: &mut Proc) -> SocketsRead {
        let was_crowded = self.cache.is_crowded;
        let read = self.read_sockets_once(proc);
        if self.cache.is_crowded == was_crowded {
            return read;
        }
        drop(read);
        self.read_sockets_once(proc)
    }

    fn quota(&self) -> Option<Quota> {
        let Population { containers, is_nested_node, .. } = &self.cache.population;
        let mut origins = Origins::new(containers, self.layout == "v2", *is_nested_node);
        self.cache.is_crowded.then(|| Quota::allot(containers, &mut origins, MAX_SOCKETS).ok())?
    }

    fn read_sockets_once(&mut self, proc: &mut Proc) -> SocketsRead {
        let began = clock::now();
        let changes = self.changes().and_then(Changes::sockets);
        let mut sockets = Sockets::within(self.quota());
        let iterated = match &mut self.iterators {
            Ok(iterators) => sockets.add_held(iterators),
            Err(failure) => Err(failure.clone()),
        };
        sockets.add_hashed(|_| true);
        if let (Ok(iterators), Ok(())) = (&mut self.iterators, &iterated) {
            sockets.trace_unheld(iterators, &mut self.cache.unheld);
        }
        self.read_processes(proc);
        if !self.cache.population.is_current {
            self.cache.population.work_out(proc);
        }
        if iterated.is_err() {
            sockets.add_holders(proc, &self.cache.population.tasks);
        }
        self.cache.is_crowded = sockets.is_crowded();
        sockets.find_kernels(proc, &self.cache.population.tasks, &mut self.cache.kernels_sockets);
        let Population { is_nested_node, is_partial, .. } = self.cache.population;
        let describer = Describer::new(proc, &mut self.cache.population);
        let mut origins = Origins::new(describer.containers, self.layout == "v2", is_nested_node);
        self.cache.tunnels.update(&sockets, &mut origins);
        let described = describe_sockets(&mut sockets, describer, origins, &self.cache.tunnels, is_partial);
        let is_sound = sockets.failure.is_none() && sockets.quota.is_none() && iterated.is_ok();
        self.cache.known_sockets = changes.filter(|_| is_sound).map(|changes| {
            KnownSockets::new(described.clone(), changes, &self.cache.population.tasks, began)
        });
        SocketsRead { sockets: described, failure: sockets.failure, iterated, quota: sockets.quota }
    }

    /// Returns the engines that are running, if the processes could be seen.
    fn add_population(&mut self, proc: &mut Proc, snapshot: &mut Snapshot) -> Option<Vec<Endpoint>> {
        snapshot.starts = self.cache.population.starts(proc);
        let population @ Population { tasks, containers, daemons, .. } = &self.cache.population;
        snapshot.containers = containers.by_id.clone();
        snapshot.networks = population.networks.clone();
        snapshot.unattended_allocations = population.unattended_allocations.clone();
        snapshot.alive = tasks.live().map(|task| task.key()).collect();
        snapshot.targets = targets::find(proc, tasks, snapshot, population.is_partial);
        snapshot.leases = targets::leases(snapshot, containers);
        if let Some(load) = &mut self.engine_load {
            snapshot.engine_load_percent = load.sample(proc, tasks, containers, snapshot.started.time);
        }
        snapshot.complete.processes = population.failure.is_none();
        snapshot.health.push(population.health(self.layout));
        snapshot.complete.processes.then(|| self.cache.daemons.endpoints(proc, tasks, daemons, containers))
    }
}

fn describe_sockets(
    sockets: &mut Sockets,
    mut describer: Describer,
    mut origins: Origins,
    tunnels: &Tunnels,
    is_partial: bool,
) -> Arc<[Socket]> {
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
            may_be_held_out_of_sight: is_partial && found.pids.is_empty(),
            tunnel: tunnels.of(inode),
        }
    };
    std::mem::take(&mut sockets.by_inode).into_iter().map(describe).collect()
}
