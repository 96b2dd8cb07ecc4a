//! The part of the ledger that outlives the agent. Its JSON is a stored format: a new field needs
//! a default, and any other change needs a new version of the state file with a migration.

use serde::{Deserialize, Serialize};

use super::Ledger;
use super::claim::Claim;
use super::leaks::OpenLeak;
use super::run::{Run, RunKey};
use super::runs::Runs;
use crate::model::{Moment, PastLeak, Port};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    last_look: Moment,
    runs: Vec<(RunKey, Run)>,
    claims: Vec<Claim>,
    leaks: Vec<(Port, OpenLeak)>,
    past_leaks: Vec<PastLeak>,
}

impl Ledger {
    pub fn save(&self) -> Saved {
        let has_history = |claim: &&Claim| claim.runs().next().is_some() || claim.suspect_since.is_some();
        Saved {
            last_look: self.look.started,
            runs: self.runs.iter().map(|(key, run)| (key, run.clone())).collect(),
            claims: self.claims.values().filter(has_history).cloned().collect(),
            leaks: self.leaks.iter().map(|(port, leak)| (*port, leak.clone())).collect(),
            past_leaks: self.past_leaks.iter().cloned().collect(),
        }
    }

    /// Takes up where an agent of the same boot left off. Nothing is judged until the next snapshot.
    pub fn restore(&mut self, saved: Saved) {
        self.look.started = saved.last_look;
        self.runs = Runs::restore(saved.runs);
        self.claims = saved.claims.into_iter().map(|claim| (claim.thing.key(), claim)).collect();
        self.leaks = saved.leaks.into_iter().collect();
        self.past_leaks = saved.past_leaks.into();
    }
}

impl Saved {
    /// Whether this could have been written by `now`.
    pub fn is_from_before(&self, now: crate::model::Time) -> bool {
        self.last_look.time <= now
    }
}
