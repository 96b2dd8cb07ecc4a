//! When a port stops being reached or is reached again, and which program's rule has done that.
//!
//! A firewall rule may be meant, so this only tells the history. `faults::unreachable` decides what pages.

use std::collections::BTreeSet;

use super::Ledger;
use super::losses::takes_clients;
use crate::ledger::state::LedgerChange;
use crate::model::{
    Change, Commit, Commits, Followed, Path, PathCause, PathOutcome, PathRule, Port, PortPaths, ReachChange,
    Time,
};

const MAX_FOLLOWED: usize = 1024;
/// Of one range.
const MAX_OF_A_CLAIM: usize = 4;

/// `None` where that cannot be told. An agent cannot enter a container, so it counts if a server there is found.
fn is_reached(path: &Path) -> Option<bool> {
    let has_server = path.reaches.as_ref().is_some_and(|it| !it.holders.is_empty());
    match path.outcome {
        PathOutcome::Unknown => (path.cause.is_none() && has_server).then_some(true),
        outcome => Some(!outcome.is_failure()),
    }
}

fn is_same_client(a: &Path, b: &Path) -> bool {
    a.from == b.from && a.to == b.to
}

/// Who has last changed the rule's chain, or else the only program that has changed anything.
fn author<'a>(commits: &'a Commits, rule: &PathRule) -> Option<(&'a Commit, &'a Time)> {
    let own = || commits.iter().filter(|(it, _)| it.is_legacy == (rule.backend == "iptables-legacy"));
    let of_chain =
        own().filter(|(it, _)| it.chain.as_ref() == Some(&rule.chain)).max_by_key(|(_, time)| **time);
    let is_alone = BTreeSet::from_iter(own().map(|(it, _)| &it.program)).len() == 1;
    of_chain.or_else(|| own().next().filter(|_| is_alone)).filter(|(it, _)| !it.program.is_empty())
}

impl Ledger {
    /// Those of the living, containers' first.
    pub fn ports_to_follow(&self) -> BTreeSet<Port> {
        let mut claims =
            Vec::from_iter(self.claims().filter(|claim| claim.is_live() && takes_clients(claim)));
        claims.sort_by_key(|claim| !claim.is_of_a_container());
        let each = claims.into_iter().flat_map(|claim| claim.resource.ports().each().take(MAX_OF_A_CLAIM));
        let mut ports = BTreeSet::new();
        for port in each {
            if ports.len() < MAX_FOLLOWED {
                ports.insert(port);
            }
        }
        ports
    }

    pub(super) fn take_followed(
        &mut self,
        mut followed: Followed,
        now: Time,
        changes: &mut Vec<LedgerChange>,
    ) {
        let before = self.followed.take().unwrap_or_default();
        let living = self.ports_to_follow();
        followed.ports.retain(|port, _| living.contains(port));
        for (port, own) in &mut followed.ports {
            let id = |paths: &PortPaths| paths.owner.as_ref().map(|owner| owner.id.clone());
            let Some(earlier) = before.ports.get(port).filter(|earlier| id(earlier) == id(own)) else {
                continue;
            };
            let mut told: Vec<ReachChange> = Vec::new();
            for path in &mut own.paths {
                let Some(old) = earlier.paths.iter().find(|old| is_same_client(old, path)) else { continue };
                match (is_reached(old), is_reached(path)) {
                    // The history goes on from what was last known. A cause that can page has to be seen anew.
                    (Some(was), None) if was || old.cause == Some(PathCause::Filtered) => *path = old.clone(),
                    (Some(was), Some(is)) if was != is => {
                        let change = change(old, path, &followed.commits, followed.started);
                        if told.iter().all(|it| (it.path.cause, &it.rule) != (path.cause, &change.rule)) {
                            told.push(ReachChange { owner: own.owner.clone(), ..change });
                        }
                    }
                    _ => {}
                }
            }
            changes.extend(told.into_iter().map(|it| Change::Reach(Box::new(it))));
        }
        followed.bypassed = followed.bypassed.or(before.bypassed);
        followed.commits.clear();
        self.followed = Some(followed);
        self.look_for_unreachable_ports(now);
    }

    /// `None` until the agent has searched for them.
    pub fn bypassed_ports(&self) -> Option<usize> {
        let ports = self.followed.as_ref()?.bypassed.as_ref()?;
        Some(ports.iter().filter(|port| !self.policy.allow_exposed.covers(**port)).count())
    }
}

fn change(old: &Path, new: &Path, commits: &Commits, seen: Time) -> ReachChange {
    let failing = if new.outcome.is_failure() { new } else { old };
    // A rule that forwards the port as it did before has had no part in it.
    let is_by_rule = failing.cause == Some(PathCause::Filtered) || old.rule != new.rule;
    let rule = failing.rule.clone().or(old.rule.clone()).filter(|_| is_by_rule);
    let commit = rule.as_ref().and_then(|rule| author(commits, rule));
    ReachChange {
        time: commit.map_or(seen, |(_, time)| seen.min(*time)),
        owner: None,
        path: new.clone(),
        rule,
        program: commit.map(|(it, _)| it.program.clone()),
    }
}
