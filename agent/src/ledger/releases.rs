//! How each engine is getting on with freeing dead containers' ports.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::claim::Claim;
use crate::model::{ClaimType, Port, Runtime, Time};

#[derive(Default)]
pub struct Releases {
    /// The latest release on each of two ports, so that one is always on another port.
    latest: BTreeMap<Runtime, Vec<(Time, Port)>>,
    /// How many dead containers' sockets are within their grace.
    backlog: BTreeMap<Runtime, u32>,
}

impl Releases {
    pub fn count_backlog<'a>(&mut self, claims: impl Iterator<Item = &'a Claim>) {
        let waiting = claims.filter(|claim| {
            claim.thing.claim_type() == ClaimType::Socket
                && claim.suspect_since.is_some()
                && !claim.is_leaked()
        });
        let owner = |claim: &Claim| {
            claim.finding.standing.run().ok_or(claim.finding.target.map(|target| target.ip()))
        };
        let owners: BTreeSet<_> =
            waiting.filter_map(|claim| Some((claim.finding.engine?, owner(claim)))).collect();
        self.backlog.clear();
        for (engine, _) in owners {
            *self.backlog.entry(engine).or_default() += 1;
        }
    }

    /// An engine that has lost many containers at once is slow to free even the first one's ports.
    pub fn allowance(&self, engine: Runtime, grace: Duration) -> Duration {
        grace + grace / 5 * self.backlog.get(&engine).map_or(0, |owners| owners - 1)
    }

    pub fn note(&mut self, engine: Runtime, port: Port, time: Time) {
        let latest = self.latest.entry(engine).or_default();
        latest.push((time, port));
        latest.sort_by_key(|release| std::cmp::Reverse(*release));
        latest.dedup_by_key(|(_, port)| *port);
        latest.truncate(2);
    }

    /// A successor that fails to start adds and removes a rule on the very port, and that shows no progress.
    pub fn last_beside(&self, engine: Runtime, port: Port) -> Option<Time> {
        self.latest.get(&engine)?.iter().find(|(_, other)| *other != port).map(|(time, _)| *time)
    }
}
