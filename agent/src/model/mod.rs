//! The plain data that passes between the rooms. It also hands on the types of the JSON contract.

mod alerts;
mod allowance;
mod automatic;
mod container;
mod digest;
mod event;
mod forward;
mod health;
mod leak;
mod mapping;
mod net;
mod network;
mod plan;
mod port_list;
mod process;
mod query;
mod reach;
mod reservation;
pub mod ruleset;
mod snapshot;
pub mod stack;
mod time;
mod tool;
mod veto;

pub use portleak_contract::{
    About, AcceptQueue, Act, Activity, Announcement, AutoOutcome, BlindSpot, Blocked, Blocker, Breakage,
    BrokenPort, Check, ClaimReport, ClaimType, CommandError, Conflict, Connection, ContainerId, Details,
    Diagnosis, Done, Explanation, Exposure, ForwardedSpan, Harm, HistoryEvent, Holder, Kind, LastHolder,
    Leak, OpenPort, Outcome, Owner, PastLeak, Path, PathBackend, PathCause, PathObstacle, PathOutcome,
    PathRule, PlannedStep, Port, PortIndex, PortRange, PortReport, PortSet, Ports, Protocol, Reaches,
    Reclaimed, Refusal, Remedy, Runtime, SCHEMA, Scan, SignKind, Span, State, Status, Timeline,
    TimelineEntry, Timestamp, TurnedAway, UnmetCause, UnmetPort, Unpublished, Verdict, WatchLine, is_hex_id,
    leak_id_on, named_enum, short_id, text,
};

pub use self::alerts::{Open, Outbox, Tally, Unfinished};
pub use self::allowance::Allowance;
pub use self::automatic::{AutoMemory, AutoPolicy, AutoReclaim, DeletedRule, Mode, RecentLeak, Stop, Trip};
pub use self::container::{
    Compose, DockerDaemon, EngineReport, EngineState, Fate, Init, ListedContainer, Pod, Published, RunKey,
    Sighting, StartSeen, Unserved,
};
pub use self::digest::digest;
pub use self::event::{BindFailure, Call, Change, Event, FailedBind, Happening, Observation, TRIAL_THREAD};
pub use self::forward::{Flows, ForeignRule, Forward, Keeper, PodName, Reach, Rule, RuleOwner};
pub use self::health::{Api, EVENT_NAMES, EventCounts, Health, Problem, Usage, source};
pub use self::leak::LeakSummary;
pub use self::mapping::Mapping;
pub use self::net::{PortPattern, addresses_overlap, same_host_address, socket_covers};
pub use self::network::{EmptyNetwork, Network, Purpose, Target};
pub use self::plan::{Backup, Effect, KernelRule, Operation, OperationKey, Plan, Removed, Step, planned};
pub use self::process::{
    Account, Isolation, OwnCgroup, Process, ProcessKey, Proxy, Role, Serves, SocketUnit,
};
pub use self::query::{
    Answer, ClaimNote, Detail, EphemeralPorts, PortFacts, Query, Resident, Subject, Surroundings,
};
pub use self::reach::{Commit, Commits, Dialled, Followed, LossKind, PortPaths, ReachChange};
pub use self::reservation::{EngineNetwork, EngineRecord, EngineStore, Kept, Reservation};
pub use self::snapshot::{
    Completeness, Depth, Extras, OpenSocket, Origin, Snapshot, Socket, Tunnel, TunnelDevice,
};
pub use self::time::{Moment, Time};
pub use self::tool::Tool;
pub use self::veto::{Intent, Object, Reply, Sign};
