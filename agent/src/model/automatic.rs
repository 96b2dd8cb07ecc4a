//! The automatic mode of `reclaim`: its settings, what it remembers, and what it tells.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use super::{Act, Backup, Kind, Leak, Mapping, PastLeak, PortRange, RuleOwner, RunKey, Time, named_enum};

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

#[derive(Clone, Debug, Default)]
pub struct AutoPolicy {
    /// Only the kinds that are not off.
    pub modes: BTreeMap<Kind, Mode>,
    pub delay: Duration,
    pub per_hour: usize,
    /// So many containers' leaks at once trip the breaker.
    pub breaker: usize,
    /// Whether it starts the container that a leak has kept down.
    pub starts: bool,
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

#[derive(Clone, Debug, PartialEq)]
pub struct AutoReclaim {
    pub leak: Leak,
    pub is_still_leaked: bool,
    pub act: Act,
}
