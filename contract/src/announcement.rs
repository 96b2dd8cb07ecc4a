//! What a webhook gets.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::kinds::Harm;
use crate::leak::{BrokenPort, Leak};
use crate::named_enum;
use crate::ranges::PortRange;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Firing,
    Resolved,
}

/// The body of a webhook call.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Announcement<'a> {
    pub schema: u32,
    pub status: Status,
    pub node: &'a str,
    /// One readable line.
    pub text: String,
    /// For a range, its first port.
    #[serde(flatten)]
    pub about: About,
    /// How many more ports with this status the call stands for, in a range or in a burst.
    pub others: usize,
    /// Set when a leak is sent again, because it has turned harmful.
    pub update: Option<Harm>,
    /// Set when the call tells of automatic reclaim. `status` then says whether the port is still leaked.
    pub reclaim: Option<Act>,
    /// The call is from `portleak test-webhook`, and its leak is made up.
    pub test: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum About {
    Leak(Box<Leak>),
    /// Only for a receiver that has asked for these.
    Broken(Box<BrokenPort>),
}

impl About {
    pub fn ports(&self) -> PortRange {
        match self {
            Self::Leak(leak) => leak.ports(),
            Self::Broken(broken) => broken.ports(),
        }
    }
}

named_enum! {
    AutoOutcome {
        Done = "done",
        Failed = "failed",
        Refused = "refused",
        Stopped = "stopped",
        DryRun = "dry_run",
        PutBack = "put_back",
    }
}

/// What the automatic mode did about a leak, or why it did nothing.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Act {
    pub outcome: AutoOutcome,
    /// Why it failed, refused, was stopped or put a rule back.
    pub reason: Option<String>,
    /// What was done, or in a dry run would have been.
    pub steps: Vec<String>,
}

impl Act {
    pub fn without_steps(outcome: AutoOutcome, reason: String) -> Self {
        Self { outcome, reason: Some(reason), steps: Vec::new() }
    }
}
