//! A made-up node, and a ledger that watches it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use crate::daemon::answers::{answer, reporter};
use crate::ledger::{Ignore, Ledger, Policy};
use crate::model::{
    Account, Answer, Api, BrokenPort, Call, Change, Completeness, ContainerId, Depth, EmptyNetwork,
    EngineNetwork, EngineRecord, EngineReport, EngineState, EngineStore, Event, Flows, Forward, Happening,
    Health, Init, Isolation, Kept, Leak, ListedContainer, Mapping, Moment, Network, Observation, Origin,
    OwnCgroup, Owner, Plan, Pod, Port, PortSet, Problem, Process, ProcessKey, Protocol, Proxy, Published,
    Purpose, Query, Reach, Reservation, Role, Rule, RuleOwner, Runtime, Scan, Serves, Sighting, Snapshot,
    Socket, StartSeen, State, Subject, Target, Time,
};
use crate::store::state;

pub const GRACE: u64 = 10;
pub const FORWARD_GRACE: u64 = 60;
pub const DOCKER_HOME: &str = "/var/lib/docker";
pub const BOOT: u64 = 1_000_000;

pub fn policy() -> Policy {
    Policy {
        allow_exposed: PortSet::default(),
        grace: Duration::from_secs(GRACE),
        forward_grace: Duration::from_secs(FORWARD_GRACE),
        ignore: Ignore::default(),
    }
}

pub fn tcp(number: u16) -> Port {
    Port { number, protocol: Protocol::Tcp }
}

pub fn udp(number: u16) -> Port {
    Port { number, protocol: Protocol::Udp }
}

pub fn id_of(name: &str) -> ContainerId {
    name.bytes().map(|byte| format!("{byte:02x}")).collect::<String>().repeat(32)[..64].into()
}

#[derive(Clone)]
pub struct Container {
    pub name: String,
    pub id: ContainerId,
    pub init: ProcessKey,
    pub address: IpAddr,
    pub published: Vec<Port>,
    /// `None` for an engine that is not known.
    pub runtime: Option<Runtime>,
    pub netns: u64,
    pub has_shim: bool,
    /// Docker's opinion, whatever the truth.
    pub is_listed: bool,
}

impl Container {
    pub fn id(&self) -> ContainerId {
        self.id.clone()
    }

    pub fn mapping(&self, port: Port) -> Mapping {
        Mapping::new(port.protocol, ([0; 4], port.number).into(), SocketAddr::new(self.address, 80))
    }

    /// With the unspecified address, it shows the kernel none.
    fn addresses(&self) -> Vec<IpAddr> {
        [self.address].into_iter().filter(|address| !address.is_unspecified()).collect()
    }

    pub fn process(&self) -> Process {
        Process { key: self.init, comm: "app".into(), container: Some(self.id()), ..Process::default() }
    }
}

pub struct Node {
    pub now: Time,
    pub ledger: Ledger,
    pub changes: Vec<Change>,
    pub containers: BTreeMap<String, Container>,
    pub sockets: Vec<Socket>,
    pub forwards: Vec<Forward>,
    pub flows: Vec<Flows>,
    pub untranslated_flows: Vec<Flows>,
    /// Beside the containers' own.
    pub networks: Vec<Network>,
    pub targets: BTreeMap<IpAddr, Target>,
    pub leases: BTreeMap<IpAddr, Vec<String>>,
    pub unattended_allocations: BTreeSet<String>,
    pub starts: BTreeMap<ContainerId, StartSeen>,
    pub docker_load_percent: u32,
    pub complete: Completeness,
    pub docker_answers: bool,
    pub store: Option<EngineStore>,
    pub serial: u32,
    /// The wall clock at boot.
    pub unix_millis: u64,
}

impl Node {
    pub fn new() -> Self {
        Self {
            now: Time(BOOT),
            ledger: Ledger::new("worker-3".into(), policy()),
            changes: Vec::new(),
            containers: BTreeMap::new(),
            sockets: Vec::new(),
            forwards: Vec::new(),
            flows: Vec::new(),
            untranslated_flows: Vec::new(),
            networks: Vec::new(),
            targets: BTreeMap::new(),
            leases: BTreeMap::new(),
            unattended_allocations: BTreeSet::new(),
            starts: BTreeMap::new(),
            docker_load_percent: 0,
            complete: Completeness {
                processes: true,
                sockets: true,
                forwards: true,
                flows: true,
                ..Completeness::default()
            },
            docker_answers: true,
            store: None,
            serial: 100,
            unix_millis: 1_772_359_000_000,
        }
    }

    pub fn process(&mut self, comm: &str, role: Role) -> Process {
        self.serial += 1;
        Process {
            key: ProcessKey { pid: self.serial, started: self.now },
            comm: comm.into(),
            role,
            account: Some(Account { uid: 0, user: 0 }),
            ..Process::default()
        }
    }

    /// A process that has a container's mounts, and is in the root's cgroup.
    pub fn escapee(&mut self, container: &Container) -> Process {
        let isolation = Isolation { mounts_of: Some(container.id()), ..Isolation::default() };
        Process { isolation: Some(isolation), ..self.process("escapee", Role::Plain) }
    }

    pub fn proxy(&mut self, mapping: Mapping, child_of_engine: bool) -> Process {
        let proxy =
            Proxy { runtime: Runtime::Docker, serves: Serves::Target(mapping.target), child_of_engine };
        let proxy = self.process("docker-proxy", Role::Proxy(proxy));
        self.socket(mapping.first_port(), Origin::Host, vec![proxy.clone()]);
        proxy
    }

    /// A container at 172.17.0.`host` that publishes nothing.
    pub fn start(&mut self, name: &str, host: u8) -> Container {
        let init = self.process("", Role::Plain).key;
        let container = Container {
            name: name.into(),
            id: id_of(name),
            init,
            address: [172, 17, 0, host].into(),
            published: Vec::new(),
            runtime: Some(Runtime::Docker),
            netns: init.pid.into(),
            has_shim: true,
            is_listed: true,
        };
        self.containers.insert(name.into(), container.clone());
        container
    }

    /// As `docker run -p` does it: a proxy and a rule.
    pub fn publish(&mut self, name: &str, host: u8, port: Port) -> Container {
        let container = Container { published: vec![port], ..self.start(name, host) };
        let mapping = container.mapping(port);
        self.proxy(mapping, false);
        self.rule(mapping, None);
        self.containers.insert(name.into(), container.clone());
        container
    }

    pub fn socket(&mut self, port: Port, origin: Origin, holders: Vec<Process>) {
        self.serial += 1;
        let (address, holders) =
            (SocketAddr::from(([0; 4], port.number)), holders.into_iter().map(Arc::new).collect());
        self.sockets.push(Socket {
            protocol: port.protocol,
            address,
            inode: self.serial.into(),
            listening: true,
            origin,
            holders,
            uid: Some(0),
            may_be_kernels: false,
            may_be_held_out_of_sight: false,
            tunnel: None,
        });
    }

    pub fn hold(&mut self, port: Port, holders: Vec<Process>) {
        let socket = self.sockets.iter_mut().find(|socket| socket.port() == port).unwrap();
        socket.holders = holders.into_iter().map(Arc::new).collect();
    }

    /// Docker's, or with a mark CNI portmap's.
    pub fn rule(&mut self, mapping: Mapping, owner: Option<RuleOwner>) {
        let rule = Rule {
            maker: match owner {
                None => Some(Runtime::Docker),
                Some(RuleOwner::Crio { .. }) => Some(Runtime::CriO),
                Some(_) => None,
            },
            ports: mapping.host.port()..=mapping.ports().last(),
            place: "iptables nat DOCKER".into(),
            text: format!("--dport {} --to {} {owner:?}", mapping.host.port(), mapping.target),
            bridge: None,
            keeper: None,
            delete_commands: vec!["iptables -t nat -D DOCKER ...".into()],
            owner,
        };
        self.serial += 1;
        self.forwards.push(Forward {
            mapping,
            rank: self.serial,
            reach: Reach::Everyone,
            rule: Arc::new(rule),
        });
    }

    /// Each is a leak of its own, and leads to an address that nothing has.
    pub fn stale_rules(&mut self, count: usize) {
        for index in 0..count {
            let target = ([172, 18, 0, 2 + (index % 200) as u8], 80).into();
            self.rule(Mapping::new(Protocol::Tcp, ([0; 4], 1000 + index as u16).into(), target), None);
        }
    }

    /// On the UDP ports from 1 up.
    pub fn many_sockets(&mut self, count: usize, origin: Origin, holder: Process) {
        let holder = Arc::new(holder);
        for port in (1..=u16::MAX).take(count) {
            self.socket(udp(port), origin.clone(), Vec::new());
            self.sockets.last_mut().unwrap().holders = vec![holder.clone()];
        }
    }

    /// From now on Docker's store can be read, and Docker is known to write rules.
    pub fn start_dockerd(&mut self) -> Process {
        let dockerd = self.process("dockerd", Role::Daemon(Runtime::Docker));
        let reservations = self.store.iter().flat_map(|store| store.reservations.iter());
        let reservations =
            reservations.map(|old| Reservation { daemon: dockerd.key, ..old.clone() }).collect();
        self.store = Some(EngineStore { daemon: dockerd.key, reservations });
        dockerd
    }

    /// Sets how much Docker's store has of a container's first port. With `None` it has nothing.
    pub fn record(&mut self, container: &Container, kept: Option<Kept>) {
        let (store, mapping) = (self.store.as_mut().unwrap(), container.mapping(container.published[0]));
        let reservation = kept.map(|kept| Reservation {
            mapping,
            record: Arc::new(EngineRecord {
                kept,
                container: (kept >= Kept::Sandbox).then(|| container.id()),
                name: (kept >= Kept::Endpoint).then(|| container.name.as_str().into()),
                network: Some(EngineNetwork {
                    id: id_of("net"),
                    name: Some("shopnet".into()),
                    containers: 1,
                }),
            }),
            engine: Runtime::Docker,
            daemon: store.daemon,
        });
        let others = store.reservations.iter().filter(|other| other.mapping != mapping).cloned();
        store.reservations = others.chain(reservation).collect();
    }

    /// As Docker without its proxy does it: a socket of the daemon's, and a rule.
    pub fn publish_through(&mut self, dockerd: &Process, name: &str, host: u8, port: Port) -> Container {
        let container = self.publish(name, host, port);
        self.hold(port, vec![dockerd.clone()]);
        container
    }

    /// A flow to the port that no rule has translated, and that is being sent on.
    pub fn leave_untranslated(&mut self, port: Port) {
        let host = SocketAddr::from(([10, 0, 0, 1], port.number));
        let mapping = Mapping::new(port.protocol, host, host);
        self.untranslated_flows.push(Flows { mapping, entries: 1, seconds_left: 30 });
    }

    /// The container dies, and leaves everything behind.
    pub fn kill(&mut self, name: &str) {
        let id = self.containers.remove(name).unwrap().id();
        for socket in &mut self.sockets {
            socket.holders.retain(|holder| holder.container.as_ref() != Some(&id));
            if let Origin::Container { id: own, cgroup_removed, .. } = &mut socket.origin {
                *cgroup_removed |= *own == id;
            }
        }
    }

    pub fn close(&mut self, port: Port) {
        self.sockets.retain(|socket| socket.port() != port);
    }

    pub fn free(&mut self, port: Port) {
        self.close(port);
        self.forwards.retain(|forward| forward.mapping.first_port() != port);
    }

    pub fn snapshot(&self) -> Snapshot {
        let flow_ports = self.ledger.flow_ports();
        let sighting = |container: &Container| Sighting {
            owner: Owner::new(container.id(), container.runtime),
            is_orphan: !container.has_shim && container.runtime.is_some(),
            engine_home: (container.has_shim && container.runtime == Some(Runtime::Docker))
                .then(|| DOCKER_HOME.into()),
            init: if container.has_shim { Init::Running(container.init) } else { Init::Unknown },
            oldest: Some(container.init),
            netns: Some(container.netns),
            ..Sighting::default()
        };
        let containers = || self.containers.values().filter(|_| self.complete.processes);
        Snapshot {
            started: Moment { time: self.now, unix_millis: self.unix_millis + self.now.0 },
            depth: self.ledger.extras(self.now).depth,
            complete: self.complete,
            sockets: self.sockets.iter().filter(|_| self.complete.sockets).cloned().collect(),
            forwards: self.forwards.iter().filter(|_| self.complete.forwards).cloned().collect(),
            flows: self
                .flows
                .iter()
                .filter(|flows| flow_ports.covers(flows.mapping.ports()))
                .copied()
                .collect(),
            flow_ports,
            unlisted_ports: PortSet::default(),
            foreign_rules: Arc::default(),
            untranslated_flows: Some(self.untranslated_flows.clone()),
            containers: Arc::new(
                containers().map(|container| (container.id(), sighting(container))).collect(),
            ),
            networks: containers()
                .map(|container| Network {
                    inode: container.netns,
                    addresses: container.addresses(),
                    oldest_service: None,
                })
                .chain(self.networks.iter().cloned())
                .collect(),
            targets: self.targets.clone(),
            leases: self.leases.clone(),
            unattended_allocations: self.unattended_allocations.clone(),
            engine_load_percent: self
                .ledger
                .extras(self.now)
                .engine_load
                .then(|| [(Runtime::Docker, self.docker_load_percent)].into()),
            has_sole_docker: self.store.is_some(),
            alive: containers()
                .map(|container| container.init)
                .chain(self.store.iter().map(|store| store.daemon))
                .collect::<BTreeSet<_>>()
                .into_iter()
                .collect(),
            starts: self.starts.clone(),
            health: Vec::new(),
        }
    }

    pub fn report(&self) -> EngineReport {
        let describe = |container: &Container| ListedContainer {
            owner: Owner {
                name: Some(container.name.as_str().into()),
                ..Owner::new(container.id(), Some(Runtime::Docker))
            },
            state: EngineState::Running,
            image: Some("busybox:1".into()),
            compose: None,
            published: Some(
                (container.published.iter())
                    .map(|port| Published {
                        protocol: port.protocol,
                        host: container.mapping(*port).host,
                        container_port: 80,
                    })
                    .collect(),
            ),
            addresses: container.addresses(),
            has_rules: self.store.is_some(),
            lives_without_process: false,
        };
        EngineReport {
            engine: "docker".into(),
            asked: self.now,
            user: None,
            lists_all_running: true,
            sole_engine_of: Some(Runtime::Docker),
            home: Some(DOCKER_HOME.into()),
            containers: self
                .containers
                .values()
                .filter(|container| container.is_listed && container.runtime == Some(Runtime::Docker))
                .map(describe)
                .collect(),
            store: self.store.clone(),
            unserved: None,
            docker: None,
        }
    }

    pub fn tell(&mut self, observation: Observation) {
        let changes = self.ledger.observe(observation, self.now).into_iter();
        self.changes.extend(changes.filter_map(|change| reporter(&self.ledger).change(change)));
    }

    pub fn event(&self, happening: Happening, pid: u32, container: Option<&Container>) -> Observation {
        let container = container.map(|container| Owner::new(container.id(), None));
        Observation::Event(Event {
            time: self.now,
            happening,
            pid,
            comm: "nginx".into(),
            container,
            exit_status: None,
        })
    }

    pub fn socket_event(
        &self,
        call: Call,
        port: Port,
        errno: Option<i32>,
        container: Option<&Container>,
    ) -> Event {
        let happening =
            Happening::Socket { call, protocol: port.protocol, address: ([0; 4], port.number).into(), errno };
        let Observation::Event(event) = self.event(happening, 7, container) else { panic!() };
        event
    }

    pub fn refused_bind(&self, port: Port, container: Option<&Container>) -> Event {
        self.socket_event(Call::Bind, port, Some(libc::EADDRINUSE), container)
    }

    pub fn fail_to_bind(&mut self, port: Port) {
        self.tell(Observation::Event(self.refused_bind(port, None)));
    }

    /// The API server lists one pod, which has this host port.
    pub fn want_port(&mut self, name: &str, port: Port) -> Pod {
        let pod = Pod {
            namespace: "shop".into(),
            name: name.into(),
            uid: "1234".into(),
            host_ports: vec![(port, [0; 4].into())],
        };
        self.tell(Observation::Pods([pod.clone()].into()));
        pod
    }

    pub fn look(&mut self) {
        self.tell(Observation::Snapshot(Box::new(self.snapshot())));
        if self.docker_answers {
            self.tell(Observation::Report(self.report()));
        }
        // As the agent does, when a leak waits for nothing else or a plan is asked for.
        let has_faults =
            self.ledger.claims().any(|claim| claim.state == State::Leaked) || !self.scan().broken.is_empty();
        if has_faults || self.ledger.extras(self.now).depth == Depth::Full {
            self.tell(Observation::Snapshot(Box::new(Snapshot { depth: Depth::Full, ..self.snapshot() })));
        }
    }

    /// Looks now, and after each second.
    pub fn pass(&mut self, seconds: u64) {
        self.look();
        for _ in 0..seconds {
            self.now.0 += 1000;
            self.look();
        }
    }

    /// The agent is killed, and comes back with its state file.
    pub fn restart_agent(&mut self) {
        let mut file = Vec::new();
        state::State { ledger: reporter(&self.ledger).saved(), ..Default::default() }
            .write("boot", &mut file)
            .unwrap();
        self.ledger = Ledger::new("worker-3".into(), policy());
        self.ledger.restore(state::State::parse(&file, "boot", self.now).unwrap().ledger);
    }

    pub fn ignore(&mut self, port: u16) {
        let (saved, ports) = (self.ledger.save(), vec![(port..=port, None)]);
        self.ledger = Ledger::new(
            "worker-3".into(),
            Policy { ignore: Ignore { ports, ..Ignore::default() }, ..policy() },
        );
        self.ledger.restore(saved);
    }

    pub fn tell_health(&mut self, api: Api, outcome: Result<&str, Problem>) {
        self.tell(Observation::Health(Health::new(api.source(), outcome.map(str::to_owned))));
    }

    pub fn owner_of(&self, port: Port) -> Option<&Owner> {
        self.ledger.claims_on(port).find_map(|claim| self.ledger.owner_of(claim))
    }

    pub fn scan(&self) -> Scan {
        reporter(&self.ledger).scan()
    }

    /// Each as `PORT KIND OWNER`, with `blocking` and `>CONTAINER` where they apply.
    pub fn leaks(&self) -> Vec<String> {
        let describe = |leak: &Leak| {
            let owner = leak.owner.as_ref().map_or("?".into(), Owner::label);
            let misroutes = leak
                .misroutes_to
                .as_ref()
                .map(|container| format!(" >{}", container.label()))
                .unwrap_or_default();
            format!(
                "{} {} {owner}{}{misroutes}",
                leak.port,
                leak.kind.name(),
                if leak.blocking { " blocking" } else { "" }
            )
        };
        self.scan().leaks.iter().map(describe).collect()
    }

    /// Each as `PORT KIND OWNER`.
    pub fn broken(&self) -> Vec<String> {
        let describe = |it: &BrokenPort| format!("{} {} {}", it.port, it.kind.name(), it.owner.label());
        self.scan().broken.iter().map(describe).collect()
    }

    pub fn ask(&self, query: &Query) -> Answer {
        answer(&self.ledger, query, self.now)
    }

    pub fn plan(&self, subject: &str) -> Plan {
        self.plans(Subject::Port(subject.parse().unwrap())).remove(0)
    }

    pub fn plans(&self, subject: Subject) -> Vec<Plan> {
        let Answer::Plans { plans, .. } =
            self.ask(&Query::Plan { subject, begun: Vec::new(), automatic: None })
        else {
            panic!()
        };
        plans
    }

    /// Why `reclaim` will not touch a port.
    pub fn refusal(&self, subject: &str) -> String {
        let plan = self.plan(subject);
        assert!(plan.steps.is_empty());
        plan.refusal.unwrap().reason
    }

    /// For each port that is taken, the worst state among its claims.
    pub fn states(&self) -> Vec<State> {
        let ports = BTreeSet::from_iter(self.ledger.claims().flat_map(|claim| claim.resource.ports().each()));
        let worst = |port| self.ledger.claims_on(port).map(|claim| claim.state).max();
        let states: Vec<State> = ports.into_iter().filter_map(worst).collect();
        for state in State::ALL {
            let counted: usize =
                Protocol::ALL.map(|protocol| self.ledger.port_counts()[&(protocol, *state)]).iter().sum();
            assert_eq!(counted, states.iter().filter(|own| *own == state).count());
        }
        states
    }

    /// How many leaks have started, and how many have ended.
    pub fn announced(&self) -> (usize, usize) {
        let count = |is_it: fn(&&Change) -> bool| self.changes.iter().filter(is_it).count();
        (
            count(|change| matches!(change, Change::LeakStarted(_))),
            count(|change| matches!(change, Change::LeakEnded(_))),
        )
    }
}

pub fn made_in(container: &Container) -> Origin {
    Origin::Container { id: container.id(), runtime: Some(Runtime::Docker), cgroup_removed: false }
}

pub const NONE: [&str; 0] = [];

pub fn own_cgroup(name: &str) -> Option<OwnCgroup> {
    Some(OwnCgroup { name: name.into(), is_guest: false, was_moved_in: false })
}

pub fn empty_network(inode: u64, purpose: Purpose) -> Target {
    Target::Empty(EmptyNetwork { inode: Some(inode), purpose })
}

pub fn mark(container: &Container) -> Option<RuleOwner> {
    Some(RuleOwner::ContainerId(container.id().to_string()))
}
