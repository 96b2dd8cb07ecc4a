//! What a `reclaim` came to.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::causes::UnmetPort;
use crate::claim::{ClaimReport, Span};
use crate::kinds::ClaimType;
use crate::named_enum;
use crate::owner::Owner;
use crate::port::{Port, Protocol};
use crate::ranges::PortRange;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Planned,
    Done,
    Refused,
    Failed,
}

/// `portleak reclaim -o json`
#[derive(Serialize, JsonSchema)]
pub struct Reclaimed {
    pub schema: u32,
    pub node: String,
    pub outcome: Outcome,
    /// Set if nothing could be planned for any port.
    pub refusal: Option<Refusal>,
    pub ports: Vec<PortReport>,
}

#[derive(Serialize, JsonSchema)]
pub struct PortReport {
    pub protocol: Protocol,
    pub port: u16,
    /// Null unless the port is one of a range, which is freed as a whole.
    pub range: Option<Span>,
    pub owner: Option<Owner>,
    pub steps: Vec<PlannedStep>,
    pub done: Vec<Done>,
    pub refusal: Option<Refusal>,
    /// Set if a sign of life has stopped it.
    pub sign: Option<SignKind>,
    pub failure: Option<String>,
    /// What takes the port after the steps.
    #[serde(serialize_with = "crate::per_port::claims")]
    pub remaining: Vec<ClaimReport>,
    /// The containers whose last start has failed on the leak, less the one that `--start` has started.
    pub kept_down: Vec<UnmetPort>,
    pub notes: Vec<String>,
    #[serde(skip)]
    pub is_engine_unheard: bool,
    #[serde(skip)]
    pub is_broken: bool,
    /// A container has been started on it, since `remaining` was read.
    #[serde(skip)]
    pub has_started: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct PlannedStep {
    pub action: String,
    /// The same by hand.
    pub commands: Vec<String>,
}

impl PortReport {
    pub fn ports(&self) -> PortRange {
        Span::ports(self.range, Port { number: self.port, protocol: self.protocol })
    }

    /// Whether it was acted on, and its engine still keeps it for the dead.
    pub fn is_reserved(&self) -> bool {
        self.refusal.is_none() && self.remaining.iter().any(|claim| claim.r#type == ClaimType::Reservation)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Refusal {
    pub reason: String,
    /// What to do in its place.
    pub instead: String,
    pub commands: Vec<String>,
    /// What those commands would stop.
    pub would_stop: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Done {
    pub what: String,
    /// Puts a deleted rule back.
    pub restore_command: Option<String>,
}

named_enum! {
    /// The sorts of sign of life that stop a step, for the metric and the JSON.
    SignKind {
        Supervised = "supervised",
        Running = "running",
        Starting = "starting",
        Answers = "answers",
        Unchecked = "unchecked",
    }
}
