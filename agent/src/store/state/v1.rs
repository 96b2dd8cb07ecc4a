//! Format 1 of the state file. The names on the left are stored, and never change. A new field needs
//! `#[serde(default)]`, and a variant may be added; any other change needs a format 2, with a migration from this one.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::convert::{Shared, Stored, choice, convert, record};
use crate::ledger::state as l;
use crate::model::{self as m, Breakage, Kind, Outbox, Owner, PastLeak, Protocol, Runtime, State};

#[derive(Serialize, Deserialize)]
pub struct File {
    pub version: u32,
    pub boot_id: String,
    pub ledger: Ledger,
    pub outbox: Outbox,
    #[serde(default)]
    pub automatic: Option<AutoMemory>,
}

record! {
    Ledger = l::Saved {
        last_look: Moment = last_look, runs: Vec<(u64, Run)> = runs, claims: Vec<Claim> = claims,
        leaks: Vec<(Ports, OpenLeak)> = leaks, past_leaks: Vec<PastLeak> = past_leaks,
        #[serde(default)] faults: Vec<Fault> = faults
    }
    Fault = l::Fault {
        ports: Ports = ports, kind: Breakage = kind, run: u64 = run, first_seen: u64 = first_seen,
        since: Option<Moment> = since;
        unsaved symptom
    }
    Run = l::Run {
        owner: Owner = owner, user: Option<u32> = user, born: u64 = born, death: Option<Death> = death,
        #[serde(default)] exit_confirmed: bool = exit_confirmed, processless: bool = processless,
        #[serde(flatten)] kernel: KernelShowed = kernel, #[serde(flatten)] engine: EngineSaid = engine,
        #[serde(flatten)] ports: PortMemory = ports;
        unsaved exit_status
    }
    KernelShowed = l::KernelShowed {
        init: Option<Key> = init, supervisor: Option<Key> = supervisor, last_seen: Option<u64> = last_seen,
        populated: bool = populated, nested: bool = nested, netns: Option<u64> = netns,
        addresses: Vec<IpAddr> = addresses;
        unsaved oldest, in_other_network, engine_home, is_orphan, stopped_supervisor
    }
    EngineSaid = l::EngineSaid {
        engines: Vec<Arc<str>> = listed_by, engine_addresses: Vec<IpAddr> = addresses,
        listing: Option<Listing> = listing, ever_listed_running: bool = ever_listed_running,
        listed_running: bool = listed_running, doubted: Option<u64> = listed_down_since,
        #[serde(default)] forwarded_by: Option<Arc<str>> = forwarded_by;
        unsaved image, compose, listed_exited
    }
    PortMemory = l::PortMemory {
        past_mappings: Vec<Mapping> = past_mappings, #[serde(default)] lost_rules: Vec<Mapping> = lost_rules,
        flows_checked: bool = flows_checked;
        unsaved held
    }
    Claim = l::Claim {
        thing: Thing = resource, first_seen: u64 = first_seen, memory: Memory = history,
        finding: Finding = attribution, state: State = state, suspect_since: Option<u64> = suspect_since,
        blocked_a_bind: bool = blocked_a_bind, pulse: Option<Pulse> = flow_timer,
        #[serde(default)] leak: Option<Ports> = leak;
        unsaved in_last_look, is_from_partial_look, is_new, has_new_owner, ignored_by, released_at, uncounted_binds,
            was_seen_to_appear, misrouting_since, engine_progressed, engine_needs
    }
    Memory = l::History {
        owner: Option<u64> = owner, tie: Tie = basis, own_holders: Vec<Key> = own_holders,
        made_in: Option<u64> = made_in, #[serde(default)] was_held: bool = was_held,
        #[serde(default = "unseen")] network: Network = network, #[serde(default)] handmade: bool = is_handmade
    }
    Finding = l::Attribution {
        standing: Standing = ownership, tie: Tie = basis, kind: Option<Kind> = kind, evidence: String = evidence,
        target: Option<SocketAddr> = target, misroutes_to: Option<u64> = misroutes_to,
        doubt: Option<String> = doubt, engine: Option<Runtime> = engine, launched: Option<u64> = launched,
        own_holders: Vec<Key> = own_holders;
        unsaved lacks_witness, goes_with_rule
    }
    Socket = m::Socket {
        protocol: Protocol = protocol, address: SocketAddr = address, inode: u64 = inode,
        listening: bool = listening, origin: Origin = origin,
        holders: Vec<Shared<Process, m::Process>> = holders;
        unsaved uid, may_be_kernels, may_be_held_out_of_sight, tunnel
    }
    // Every look reads a holder's surroundings anew, before anything is judged by them.
    Process = m::Process {
        key: Key = key, comm: String = comm, role: Role = role, container: Option<Arc<str>> = container,
        unit: Option<String> = unit, stopped: bool = stopped;
        unsaved own_cgroup, isolation, account, is_stray
    }
    Rule = m::Rule {
        dialect: String = maker, owner: Option<RuleOwner> = owner, ports: RangeInclusive<u16> = ports,
        place: String = place, text: String = text, delete_commands: Vec<String> = delete_commands,
        #[serde(default)] keeper: Option<Keeper> = keeper;
        unsaved bridge
    }
    Proxy = m::Proxy { runtime: Runtime = runtime, serves: Serves = serves, child_of_engine: bool = child_of_engine }
    Forward = m::Forward { mapping: Mapping = mapping, rank: u32 = rank, rule: Shared<Rule, m::Rule> = rule; unsaved reach }
    Flows = m::Flows { mapping: Mapping = mapping, entries: u32 = entries, seconds_left: u32 = seconds_left }
    Reservation = m::Reservation {
        mapping: Mapping = mapping, record: Shared<EngineRecord, m::EngineRecord> = record, engine: Runtime = engine,
        daemon: Key = daemon
    }
    EngineRecord = m::EngineRecord {
        kept: Kept = kept, container: Option<Arc<str>> = container, name: Option<Arc<str>> = name,
        network: Option<EngineNetwork> = network
    }
    EngineNetwork = m::EngineNetwork { id: Arc<str> = id, name: Option<Arc<str>> = name, containers: u32 = containers }
    Mapping = m::Mapping {
        protocol: Protocol = protocol, host: SocketAddr = host, target: SocketAddr = target,
        #[serde(default)] more_ports: u16 = more_ports, #[serde(default)] one_target: bool = has_one_target
    }
    Published = m::Published { protocol: Protocol = protocol, host: SocketAddr = host, container_port: u16 = container_port }
    Pulse = l::FlowTimer { sampled: u64 = sampled, expires: u64 = expires, refreshed_after: Option<u64> = refreshed_after }
    Listing = l::Listing { asked: u64 = asked, ports: Vec<Published> = ports }
    OpenLeak = l::OpenLeak {
        since: Moment = since, blocked_a_bind: bool = blocked_a_bind,
        #[serde(default)] known_harm: Option<KnownHarm> = known_harm
    }
    KnownHarm = l::KnownHarm {
        blocking: bool = blocking, misrouting: bool = misrouting, #[serde(default)] turning_away: bool = turning_away
    }
    AutoMemory = m::AutoMemory {
        attempts: Vec<(u64, Ports)> = attempts, trip: Option<Trip> = trip,
        #[serde(default)] recent_leaks: Vec<RecentLeak> = recent_leaks,
        #[serde(default)] deleted_rules: Vec<DeletedRule> = deleted_rules
    }
    RecentLeak = m::RecentLeak {
        since: u64 = since, ports: Ports = ports, run: Option<u64> = run, address: Option<IpAddr> = address
    }
    DeletedRule = m::DeletedRule {
        at: u64 = at, leak: PastLeak = leak, mapping: Mapping = mapping, mark: Option<RuleOwner> = mark,
        backup: Vec<KernelRule> = backup;
        unsaved needed_since
    }
    Trip = m::Trip { at: u64 = at, cause: Stop = cause, leaks: Vec<Ports> = leaks }
    PodName = m::PodName { name: String = name, namespace: String = namespace }
    Moment = m::Moment { time: u64 = time, unix_millis: u64 = unix_millis }
    Ports = m::PortRange { port: u16 = first, protocol: Protocol = protocol, #[serde(default)] more_ports: u16 = more_ports }
    Key = m::ProcessKey { pid: u32 = pid, started: u64 = started }
    Death = l::Death { at: u64 = at, cause: Cause = cause }
}

choice! {
    Thing = l::Resource {
        Socket(Socket) = Socket(it), Forward(Forward) = Forward(it), Flows(Flows) = Flows(it),
        Reservation(Reservation) = Reservation(it)
    }
    Stop = m::Stop {
        Paused = Paused, ManyLeaks = ManyLeaks, PortComesBack = PortComesBack, Budget = Budget,
        RuleWasNeeded = RuleWasNeeded
    }
    KernelRule = m::KernelRule {
        Rule(Vec<u8>) = Rule(it), Element(Vec<u8>) = Element(it),
        Legacy { chain: String = chain, leads_to: Option<String> = leads_to, bytes: Vec<u8> = bytes } = Legacy
    }
    Keeper = m::Keeper { Firewalld = Firewalld, Cilium = Cilium }
    Kept = m::Kept { InMemory = InMemory, Binding = Binding, Endpoint = Endpoint, Sandbox = Sandbox, Container = Container }
    Standing = l::Ownership {
        Unowned = Unowned, Live(u64) = Live(it), Dead(Option<u64>) = Dead(it), Gone(Owner) = Gone(it),
        Unknown(String) = Unknown(it)
    }
    Origin = m::Origin {
        Container { id: Arc<str> = id, runtime: Option<Runtime> = runtime, cgroup_removed: bool = cgroup_removed } = Container,
        Host = Host, Kernel = Kernel, RemovedCgroup = RemovedCgroup, Unknown = Unknown
    }
    Role = m::Role {
        Plain = Plain, Observer = Observer, ServiceManager = ServiceManager, Daemon(Runtime) = Daemon(it),
        PortDriver = PortDriver, UserForwarder { user: u32 = user } = UserForwarder, Proxy(Proxy) = Proxy(it)
    }
    Serves = m::Serves {
        Target(SocketAddr) = Target(it), Container { id: Arc<str> = id, supervisor: Option<Key> = supervisor } = Container,
        Instance { name: Arc<str> = name, is_running: bool = is_running } = Instance,
        Network(u64) = Network(it), Starting = Starting, Nobody = Nobody, Unreadable = Unreadable
    }
    RuleOwner = m::RuleOwner {
        ContainerId(String) = ContainerId(it), Text(String) = Text(it),
        Crio { hash: String = hash, pod: Option<PodName> = pod } = Crio
    }
    Network = l::NetworkHistory { Unseen = Unseen, Seen(Option<u64>) = Seen(it), Ended = Ended }
    Tie = l::Basis { Workload = Workload, Engine = Engine, Address = Address }
    Cause = l::Cause { Kernel = Kernel, Engine = Engine, Unwitnessed = Unwitnessed }
}

fn unseen() -> Network {
    Network::Unseen
}

/// Any other rule is stored as portmap's, until the next look.
const DIALECTS: [(&str, Runtime); 3] =
    [("docker", Runtime::Docker), ("netavark", Runtime::Podman), ("crio", Runtime::CriO)];

// `Reporter::saved` has put evidence and doubts into words.
convert! {
    impl[] u64 = m::Time: |time| time.0, m::Time;
    impl[] u64 = m::RunKey: |key| key.0, m::RunKey;
    impl[] String = l::Doubt: |it| if let l::Doubt::InWords(words) = it { words } else { String::new() }, l::Doubt::InWords;
    impl[] String = l::Evidence:
        |it| if let l::Evidence::InWords(words) = it { words } else { String::new() }, l::Evidence::InWords;
    impl[] String = Option<Runtime>:
        |maker| DIALECTS.iter().find(|(_, own)| Some(*own) == maker).map_or("portmap", |(name, _)| name).to_owned(),
        |dialect| DIALECTS.iter().find(|(name, _)| *name == dialect).map(|(_, maker)| *maker);
}
