//! What the claims of a leak add up to.

use super::{Blocked, Kind, Moment, Owner, PortRange, PortSet, leak_id_on};

pub struct LeakSummary<'a> {
    pub ports: PortRange,
    /// Those of `ports` that a claim of its takes.
    pub leaked_ports: PortSet,
    pub kind: Kind,
    /// By the wall clock as it was then.
    pub began: Moment,
    /// By the wall clock as it is now.
    pub since: Moment,
    pub owner: Option<&'a Owner>,
    pub holder: Option<&'a str>,
    pub blocking: bool,
    pub blocked: Vec<Blocked>,
    pub misroutes_to: Option<&'a Owner>,
    pub turned_away: u64,
}

impl LeakSummary<'_> {
    pub fn id(&self) -> String {
        leak_id_on(&format!("{:x}", self.began.unix_millis), self.ports.first_port())
    }
}
