//! What the ledger carries over a restart, and whether that has changed.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::quality::FixedState;

use super::bounds::MAX_SAVED_CLAIMS;
use super::{Ledger, Runs};
use crate::ledger::state::{Claim, Run, Saved};
use crate::model::Time;

/// Each changes when that part of what is saved does. The times of looks and answers do not count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digests {
    /// The leaks, the claims and their owners.
    pub ports: u64,
    pub containers: u64,
}

impl Ledger {
    pub fn save(&self) -> Saved {
        Saved {
            last_look: self.look.started,
            runs: self.runs.iter().map(|(key, run)| (key, run.clone())).collect(),
            claims: self.claims_to_save(),
            leaks: self.leaks.iter().map(|(ports, leak)| (*ports, *leak)).collect(),
            past_leaks: self.past_leaks.iter().cloned().collect(),
            faults: self.faults.values().cloned().collect(),
        }
    }

    fn claims_to_save(&self) -> Vec<Claim> {
        let mut claims = Vec::from_iter(self.claims().filter(|claim| has_history(claim)));
        if claims.len() > MAX_SAVED_CLAIMS {
            claims.sort_by_key(|claim| (!claim.is_leaked(), claim.is_live()));
            claims.truncate(MAX_SAVED_CLAIMS);
        }
        claims.into_iter().cloned().collect()
    }

    /// Takes up where an agent of the same boot left off. Nothing is judged until the next snapshot.
    pub fn restore(&mut self, saved: Saved) {
        self.look.started = saved.last_look;
        self.runs = Runs::restore(saved.runs);
        self.claims = saved.claims.into_iter().map(|claim| (claim.resource.key(), Box::new(claim))).collect();
        self.index_ranges();
        let known = BTreeMap::from_iter(saved.leaks);
        let leaks = self.assign_claims_to_leaks().into_iter();
        self.leaks = leaks.filter_map(|ports| Some((ports, *known.get(&ports)?))).collect();
        self.past_leaks = saved.past_leaks.into();
        self.faults = saved.faults.into_iter().map(|fault| (fault.key(), fault)).collect();
    }

    /// Changes whenever a claim comes or goes, also one that is not saved.
    pub fn claims_digest(&self) -> (usize, Option<Time>) {
        (self.claims.len(), self.claims().map(|claim| claim.first_seen).max())
    }

    pub fn digests(&self) -> Digests {
        let mut ports = FixedState::default().build_hasher();
        let mut containers = ports.clone();
        (&self.leaks, self.past_leaks.front().map(|past| &past.until)).hash(&mut ports);
        for (key, claim) in self.claims.iter().filter(|(_, claim)| has_history(claim)) {
            (key, claim.state, claim.suspect_since, claim.blocked_a_bind, &claim.history).hash(&mut ports);
            claim.runs().filter_map(|key| self.runs.get(key)).for_each(|run| digest_run(run, &mut ports));
        }
        self.faults.iter().for_each(|(key, fault)| (key, fault.since).hash(&mut ports));
        self.runs.iter().for_each(|(_, run)| digest_run(run, &mut containers));
        Digests { ports: ports.finish(), containers: containers.finish() }
    }
}

fn has_history(claim: &Claim) -> bool {
    claim.runs().next().is_some() || claim.suspect_since.is_some() || claim.history.is_handmade
}

fn digest_run(run: &Run, digest: &mut impl Hasher) {
    (
        &run.owner,
        run.born,
        run.death,
        run.kernel.init,
        run.kernel.netns,
        &run.kernel.addresses,
        &run.engine.addresses,
    )
        .hash(digest);
    (run.kernel.populated, run.exit_confirmed, run.engine.listed_running, run.engine.listed_by.len())
        .hash(digest);
    (
        run.engine.listing.as_ref().map(|listing| &listing.ports),
        &run.ports.past_mappings,
        &run.ports.lost_rules,
    )
        .hash(digest);
}
