//! The JSON that portleak's commands print, that its webhooks post, and that `kubectl portleak` reads. Fields
//! and names are added, and never changed. The Rust API is no part of that promise.

mod announcement;
mod answers;
mod causes;
mod claim;
mod diagnosis;
mod exposure;
mod history;
mod kinds;
mod leak;
mod named;
mod owner;
mod path;
mod per_port;
mod port;
mod ranges;
mod reclaimed;
pub mod sealed;
pub mod text;
mod timestamp;
mod watch;

pub use self::announcement::{About, Act, Announcement, AutoOutcome, Status};
pub use self::answers::{BlindSpot, Blocker, Conflict, Explanation, Ports, SCHEMA, Scan};
pub use self::causes::{CommandError, LastHolder, UnmetCause, UnmetPort};
pub use self::claim::{AcceptQueue, ClaimReport, Connection, Details, ForwardedSpan, Holder, Span};
pub use self::diagnosis::{Check, Diagnosis};
pub use self::exposure::{Exposure, OpenPort};
pub use self::history::{HistoryEvent, Timeline, TimelineEntry};
pub use self::kinds::{Breakage, ClaimType, Harm, Kind, State, Verdict};
pub use self::leak::{Blocked, BrokenPort, Leak, PastLeak, Remedy, leak_id_on};
pub use self::owner::{ContainerId, Owner, Runtime, is_hex_id, short_id};
pub use self::path::{
    Path, PathBackend, PathCause, PathObstacle, PathOutcome, PathRule, Reaches, TurnedAway, Unpublished,
};
pub use self::port::{Port, Protocol};
pub use self::ranges::{PortIndex, PortRange, PortSet};
pub use self::reclaimed::{Done, Outcome, PlannedStep, PortReport, Reclaimed, Refusal, SignKind};
pub use self::timestamp::Timestamp;
pub use self::watch::{Activity, WatchLine};
