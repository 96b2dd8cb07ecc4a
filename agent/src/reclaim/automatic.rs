//! When the agent frees a leak by itself: its delay, its budget and its breaker, and when it puts a rule back.
//! It has no clock and no I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use super::safety;
use crate::ledger::Ledger;
use crate::model::{
    AutoMemory, AutoOutcome, AutoPolicy, DeletedRule, Kind, Mode, Owner, PortRange, RecentLeak, Stop, Time,
    Trip,
};

const HOUR: Duration = Duration::from_secs(60 * 60);
/// Leaks that begin within this time have appeared at once.
const AT_ONCE: Duration = Duration::from_secs(5 * 60);
/// A port that has been freed this often in an hour is not freed again.
const MAX_ATTEMPTS_ON_A_PORT: usize = 2;
/// What is refused now may be allowed later, as when a doubt clears.
const RETRY: Duration = Duration::from_secs(60);
/// For this long a deleted rule is put back, if a live container turns out to need it.
const KEEP_DELETED: Duration = Duration::from_secs(10 * 60);
const MAX_DELETED: usize = 1024;
/// An engine may be just about to write the rule itself.
const TIME_TO_WRITE_RULE: Duration = Duration::from_secs(4);

/// A leak whose delay is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Due {
    pub ports: PortRange,
    pub mode: Mode,
}

struct Handled {
    since: Time,
    retry_at: Time,
    told: Option<(AutoOutcome, Option<Stop>)>,
}

pub struct Automatic {
    pub policy: AutoPolicy,
    pub memory: AutoMemory,
    /// Only open leaks.
    handled: BTreeMap<PortRange, Handled>,
}

impl Automatic {
    pub fn new(policy: AutoPolicy, memory: AutoMemory) -> Self {
        Self { policy, memory, handled: BTreeMap::new() }
    }

    /// The kinds that are at least in this mode.
    pub fn kinds(&self, mode: Mode) -> Vec<Kind> {
        self.policy.modes.iter().filter(|(_, own)| **own >= mode).map(|(kind, _)| *kind).collect()
    }

    fn mode_of(&self, ledger: &Ledger, ports: PortRange) -> Mode {
        let claims = ledger.claims_of_leak(ports);
        let modes = safety::deciding_kinds(&claims)
            .map(|kind| self.policy.modes.get(&kind).copied().unwrap_or(Mode::Off));
        modes.min().unwrap_or(Mode::Off)
    }

    /// Brings the budget and the breaker up to the ledger.
    pub fn follow(&mut self, ledger: &Ledger, now: Time) {
        let leaks = ledger.leaks();
        self.handled
            .retain(|ports, known| leaks.get(ports).is_some_and(|leak| leak.since.time == known.since));
        let mut new = Vec::new();
        for (ports, leak) in leaks {
            let since = leak.since.time;
            self.handled.entry(*ports).or_insert_with(|| {
                new.extend(recent_leak(ledger, *ports, since));
                Handled { since, retry_at: since + self.policy.delay, told: None }
            });
        }
        let many = self.many_at_once(new, now);
        self.memory.attempts.retain(|(at, _)| now < *at + HOUR);
        self.memory
            .trip
            .take_if(|trip| trip.at + HOUR <= now && !trip.leaks.iter().any(|it| leaks.contains_key(it)));
        if self.memory.trip.is_none() {
            let many = many.map(|leaks| (Stop::ManyLeaks, leaks));
            let found = many.or_else(|| Some((Stop::PortComesBack, vec![self.comes_back(ledger)?])));
            self.memory.trip = found.map(|(cause, leaks)| Trip { at: now, cause, leaks });
        }
    }

    /// Leaks of every kind count, and those that have ended, since so many point to a fault of the node's or
    /// of portleak's.
    fn many_at_once(&mut self, mut new: Vec<RecentLeak>, now: Time) -> Option<Vec<PortRange>> {
        let recent = &mut self.memory.recent_leaks;
        new.sort_by_key(|leak| leak.since);
        let mut found: Option<Vec<PortRange>> = None;
        for leak in new {
            let ports = leak.ports;
            recent.retain(|old| {
                leak.since <= old.since + AT_ONCE && (old.run, old.address) != (leak.run, leak.address)
            });
            recent.push(leak);
            if let Some(found) = &mut found {
                found.push(ports);
            } else if recent.len() >= self.policy.breaker {
                found = Some(recent.iter().map(|leak| leak.ports).collect());
            }
            // One of each owner is kept, and no more than trip the breaker.
            recent.drain(..recent.len().saturating_sub(self.policy.breaker));
        }
        recent.retain(|leak| now <= leak.since + AT_ONCE);
        found
    }

    pub fn note_deleted(&mut self, rules: Vec<DeletedRule>) {
        let kept = &mut self.memory.deleted_rules;
        kept.extend(rules);
        kept.drain(..kept.len().saturating_sub(MAX_DELETED));
    }

    /// The deleted rules of one leak that a live container has gone without, and that container.
    pub fn take_needed(&mut self, ledger: &Ledger) -> Option<(Owner, Vec<DeletedRule>)> {
        let now = ledger.now().time;
        let rules = &mut self.memory.deleted_rules;
        // One that has come back is its writer's again.
        let is_back = |rule: &DeletedRule| rule.at < now && ledger.has_rule_for(&rule.mapping) == Some(true);
        rules.retain(|rule| now < rule.at + KEEP_DELETED && !is_back(rule));
        let needer = |rule: &DeletedRule| ledger.needs_rule(&rule.mapping, rule.mark.as_ref());
        for rule in rules.iter_mut() {
            let is_needed = ledger.has_rule_for(&rule.mapping) == Some(false) && needer(rule).is_some();
            rule.needed_since = is_needed.then(|| rule.needed_since.unwrap_or(now));
        }
        let is_due =
            |rule: &DeletedRule| rule.needed_since.is_some_and(|since| since + TIME_TO_WRITE_RULE <= now);
        let first = rules.iter().find(|rule| is_due(rule))?;
        let (container, leak) = (needer(first)?.clone(), first.leak.id.clone());
        Some((container, rules.extract_if(.., |rule| is_due(rule) && rule.leak.id == leak).collect()))
    }

    pub fn trip_for_needed_rule(&mut self, now: Time) {
        let leaks = self.memory.trip.take().map(|trip| trip.leaks).unwrap_or_default();
        self.memory.trip = Some(Trip { at: now, cause: Stop::RuleWasNeeded, leaks });
    }

    fn comes_back(&self, ledger: &Ledger) -> Option<PortRange> {
        let is_back = |(ports, known): &(&PortRange, &Handled)| {
            let attempts = self.memory.attempts.iter().filter(|(_, freed)| freed.overlaps(**ports));
            known.retry_at <= ledger.now().time && attempts.count() >= MAX_ATTEMPTS_ON_A_PORT
        };
        self.handled.iter().find(is_back).map(|(ports, _)| *ports)
    }

    pub fn stop(&self, is_paused: bool) -> Option<Stop> {
        let is_spent = self.memory.attempts.len() >= self.policy.per_hour;
        let trip = self.memory.trip.as_ref().map(|trip| trip.cause);
        is_paused.then_some(Stop::Paused).or(trip).or(is_spent.then_some(Stop::Budget))
    }

    /// A leak whose delay had ended when the last look began. It is not due again for a while.
    pub fn take_due(&mut self, ledger: &Ledger) -> Option<Due> {
        let now = ledger.now().time;
        loop {
            let (ports, known) = self.handled.iter_mut().find(|(_, known)| known.retry_at <= now)?;
            known.retry_at = now + RETRY;
            let ports = *ports;
            match self.mode_of(ledger, ports) {
                Mode::Off => {}
                mode => return Some(Due { ports, mode }),
            }
        }
    }

    /// `None` once the delay is over, and for a leak that it would leave alone.
    pub fn acts_at(&self, ledger: &Ledger, ports: PortRange) -> Option<Time> {
        let due = Some(ledger.leaks().get(&ports)?.since.time + self.policy.delay)
            .filter(|due| *due > ledger.now().time)?;
        let has_witnesses =
            ledger.claims_of_leak(ports).iter().all(|claim| safety::has_witness(ledger, claim));
        (has_witnesses && self.mode_of(ledger, ports) == Mode::On).then_some(due)
    }

    /// When a look should begin, for a delay or a wait that ends.
    pub fn next_look(&self, ledger: &Ledger) -> Option<Time> {
        let first_times =
            self.handled.values().filter(|known| known.retry_at == known.since + self.policy.delay);
        let needed =
            self.memory.deleted_rules.iter().filter_map(|rule| Some(rule.needed_since? + TIME_TO_WRITE_RULE));
        first_times.map(|known| known.retry_at).chain(needed).filter(|time| *time > ledger.now().time).min()
    }

    /// What was only stopped is due again as soon as nothing stops it.
    pub fn resume_unless(&mut self, is_paused: impl FnOnce() -> bool) {
        let was_stopped = |known: &Handled| matches!(known.told, Some((AutoOutcome::Stopped, _)));
        if self.handled.values().any(was_stopped) && self.stop(is_paused()).is_none() {
            for known in self.handled.values_mut().filter(|known| was_stopped(known)) {
                known.retry_at = Time(0);
                known.told = None;
            }
        }
    }

    pub fn note_attempt(&mut self, ports: PortRange, now: Time) {
        self.memory.attempts.push((now, ports));
    }

    /// An attempt that the veto has stopped before its first step has cost nothing.
    pub fn take_back_attempt(&mut self) {
        self.memory.attempts.pop();
    }

    /// Whether this is news. A leak that is refused again and again is told of once.
    pub fn is_news(&mut self, ports: PortRange, outcome: AutoOutcome, stop: Option<Stop>) -> bool {
        let told = Some((outcome, stop));
        self.handled.get_mut(&ports).is_none_or(|known| std::mem::replace(&mut known.told, told) != told)
    }
}

fn recent_leak(ledger: &Ledger, ports: PortRange, since: Time) -> Option<RecentLeak> {
    let first = *ledger.claims_of_leak(ports).first()?;
    let run = first.attribution.ownership.run();
    let address = first.attribution.target.filter(|_| run.is_none()).map(|target| target.ip());
    Some(RecentLeak { since, ports, run, address })
}
