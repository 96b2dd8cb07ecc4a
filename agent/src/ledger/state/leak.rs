//! A leak as the ledger keeps it, and all that the ledger carries over a restart.

use super::{Claim, Fault, Run};
use crate::model::{Change, Moment, PastLeak, PortRange, RunKey};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OpenLeak {
    pub since: Moment,
    /// Outlasts the claim that the bind failed on.
    pub blocked_a_bind: bool,
    /// The harm that has been announced. `None` until it is first looked at.
    pub known_harm: Option<KnownHarm>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct KnownHarm {
    pub blocking: bool,
    pub misrouting: bool,
    pub turning_away: bool,
}

/// A leak at its start or its end, with the claims that it had then.
#[derive(Clone, Debug, PartialEq)]
pub struct LeakRecord {
    pub ports: PortRange,
    pub leak: OpenLeak,
    pub claims: Vec<Claim>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Saved {
    pub last_look: Moment,
    pub runs: Vec<(RunKey, Run)>,
    pub claims: Vec<Claim>,
    pub leaks: Vec<(PortRange, OpenLeak)>,
    pub past_leaks: Vec<PastLeak>,
    pub faults: Vec<Fault>,
}

/// The ledger tells of things by its own records, which `report` puts into words.
pub type LedgerChange = Change<LeakRecord, Fault>;
