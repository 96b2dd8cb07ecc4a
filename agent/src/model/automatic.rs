//! The automatic mode of `reclaim`: its settings, what it remembers, and what it tells.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::report::named_enum;
use super::{Backup, Kind, Leak, Mapping, PastLeak, PortRange, RuleOwner, RunKey, Time};

named_enum! {
    Mode {
        Off = "off",
        DryRun = "dry-run",
        On = "on",
    }
}

named_enum! {
    /// Why nothing is reclaimed for now.
    Stop {
        Paused = "paused",
        ManyLeaks = "many_leaks",
        PortComesBack = "port_comes_back",
        Budget = "budget",
        RuleWasNeeded = "rule_was_needed",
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

#[derive(Clone, Debug, Default)]
pub struct AutoPolicy {
    /// Only the kinds that are not off.
    pub modes: BTreeMap<Kind, Mode>,
    pub delay: Duration,
    pub per_hour: usize,
    /// So many containers' leaks at once trip the breaker.
    pub breaker: usize,
}

/// It is saved, so that a restart neither refills the budget nor closes the breaker.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AutoMemory {
    /// The attempts of the last hour.
    pub attempts: Vec<(Time, PortRange)>,
    pub trip: Option<Trip>,
    /// The leaks that began lately, also those that have ended.
    pub recent_leaks: Vec<RecentLeak>,
    pub deleted_rules: Vec<DeletedRule>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecentLeak {
    pub since: Time,
    pub ports: PortRange,
    /// Its owner, or the address of one that was never seen.
    pub run: Option<RunKey>,
    pub address: Option<IpAddr>,
}

/// A rule that the agent has deleted, and can put back.
#[derive(Clone, Debug, PartialEq)]
pub struct DeletedRule {
    pub at: Time,
    pub leak: PastLeak,
    pub mapping: Mapping,
    pub mark: Option<RuleOwner>,
    pub backup: Backup,
    /// Since when a live container has gone without it.
    pub needed_since: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trip {
    pub at: Time,
    pub cause: Stop,
    /// The leaks that tripped the breaker.
    pub leaks: Vec<PortRange>,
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

#[derive(Clone, Debug, PartialEq)]
pub struct AutoReclaim {
    pub leak: Leak,
    pub is_still_leaked: bool,
    pub act: Act,
}

impl Act {
    pub fn without_steps(outcome: AutoOutcome, reason: String) -> Self {
        Self { outcome, reason: Some(reason), steps: Vec::new() }
    }

    /// It follows "automatic reclaim".
    pub fn in_words(&self) -> String {
        let (reason, steps) = (self.reason.as_deref().unwrap_or_default(), self.steps.join("; "));
        match self.outcome {
            AutoOutcome::Done => format!("has freed it: {steps}"),
            AutoOutcome::Failed if steps.is_empty() => format!("has failed: {reason}"),
            AutoOutcome::Failed => format!("has failed: {reason}. Before that it {steps}"),
            AutoOutcome::Refused => format!("refuses: {reason}"),
            AutoOutcome::Stopped => format!("is stopped: {reason}"),
            AutoOutcome::PutBack => format!("was wrong to free it, because {reason}. It has {steps}"),
            AutoOutcome::DryRun => format!("is a dry run, and would {steps}"),
        }
    }
}
