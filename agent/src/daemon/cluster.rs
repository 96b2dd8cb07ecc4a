//! Keeps the API server told. One call is out at a time, on a thread of its own, and nothing waits for it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::{Receiver, Sender, channel};

use super::answers::reporter;
use crate::ledger::Ledger;
use crate::model::{BrokenPort, Change, Health, Leak, Moment, Observation, Pod, Problem, Tally, Time};
use crate::notify::events::{self, Condition, Events, Receipt};
use crate::sources::clock;
use crate::sources::kubernetes::{self, Failure};

/// How often the pods are listed while a port is leaked or broken.
const BETWEEN_LISTS: Duration = Duration::from_secs(30);
/// The least time between two lists, or two changes of the condition.
const REST: Duration = Duration::from_secs(5);
/// The Node may have been made anew.
const CONDITION_REFRESH: Duration = Duration::from_secs(30 * 60);
const LONGEST_PAUSE: Duration = Duration::from_secs(5 * 60);
const MAX_TOLD_OF: usize = 64;

pub enum Call {
    Pods,
    /// A trial has no receipt.
    Event(Option<Receipt>),
    Condition(Condition),
}

pub type Outcome = (Call, Result<Vec<Pod>, Failure>);

/// One kind of call. A kind that is refused holds up no other.
#[derive(Default)]
struct Lane {
    not_before: Time,
    failures: u32,
    last: Option<Result<Duration, Problem>>,
}

pub struct Cluster {
    node: String,
    events: Events,
    pods: Arc<[Pod]>,
    pods_due: Option<Time>,
    wants_trial: bool,
    has_condition: bool,
    /// What it should be, and since when.
    condition: Option<(Condition, Moment)>,
    condition_due: Time,
    /// For the pods, the Events and the condition.
    lanes: [Lane; 3],
    out_since: Option<Time>,
    channel: (Sender<Outcome>, Receiver<Outcome>),
    tally: Tally,
}

impl Cluster {
    pub fn new(node: String, has_condition: bool) -> Self {
        Self {
            events: Events::new(node.clone()),
            node,
            pods: Arc::default(),
            pods_due: Some(Time(0)),
            wants_trial: true,
            has_condition,
            condition: None,
            condition_due: Time(0),
            lanes: Default::default(),
            out_since: None,
            channel: channel(1),
            tally: Tally::default(),
        }
    }

    pub fn tally(&self) -> Tally {
        Tally { dropped: self.events.dropped, ..self.tally }
    }

    /// Has each kind of call made anew, for `doctor`.
    pub fn check(&mut self) {
        (self.pods_due, self.wants_trial, self.condition_due) = (Some(Time(0)), true, Time(0));
        self.lanes.iter_mut().for_each(|lane| lane.not_before = Time(0));
    }

    pub fn is_calling(&self) -> bool {
        self.out_since.is_some()
    }

    pub fn health(&self) -> impl Iterator<Item = Health> {
        let purposes = ["list this node's pods", "write Events", "set the node's condition"];
        let lanes = self.lanes.iter().zip(purposes).take(2 + usize::from(self.has_condition));
        lanes.map(|(lane, purpose)| {
            let outcome = match lane.last.clone() {
                Some(Ok(took)) => Ok(format!("it can {purpose}; the last call took {} ms", took.as_millis())),
                Some(Err(problem)) => {
                    Err(Problem { cause: format!("it cannot {purpose}: {}", problem.cause), ..problem })
                }
                None => Err(Problem::new(
                    format!("no call to {purpose} has been answered yet"),
                    "check the way to the API server",
                )),
            };
            Health::new("kubernetes", outcome)
        })
    }

    pub fn take_changes(&mut self, changes: &[Change], ledger: &Ledger) {
        let now = clock::moment();
        changes
            .iter()
            .flat_map(|change| events::of_change(&self.node, change, &self.pods))
            .for_each(|notice| self.events.record(notice, now));
        let is_trouble = |change: &Change| {
            matches!(change, Change::LeakStarted(_) | Change::LeakWorsened(..) | Change::PortBroke(_))
        };
        if changes.iter().any(is_trouble) {
            self.keep_events_up(ledger);
        }
        if changes
            .iter()
            .any(|change| is_trouble(change) || matches!(change, Change::BindsRefused { by_leak: true, .. }))
        {
            self.pods_due = Some(now.time);
        }
    }

    fn keep_events_up(&mut self, ledger: &Ledger) {
        let (reporter, now) = (reporter(ledger), clock::moment());
        let leaks: Vec<Leak> = reporter.open_leaks().take(MAX_TOLD_OF).collect();
        let broken: Vec<BrokenPort> = reporter.broken_ports().take(MAX_TOLD_OF).collect();
        events::standing(&self.node, &leaks, &broken, &self.pods)
            .into_iter()
            .for_each(|notice| self.events.keep_up(notice, now));
    }

    /// After each look.
    pub fn follow(&mut self, ledger: &Ledger) {
        if !ledger.leaks().is_empty() || ledger.broken().next().is_some() {
            self.pods_due.get_or_insert(self.lanes[0].not_before + (BETWEEN_LISTS - REST));
        }
        if !self.has_condition {
            return;
        }
        let wanted = events::condition(&ledger.leaks().keys().copied().collect(), ledger.is_blind());
        if self.condition.as_ref().is_none_or(|(known, _)| *known != wanted) {
            let unchanged = self.condition.take().filter(|(known, _)| known.status == wanted.status);
            let since = unchanged.map(|(_, since)| since).or(ledger
                .leaks()
                .values()
                .map(|leak| leak.since)
                .min_by_key(|since| since.time));
            (self.condition, self.condition_due) = (Some((wanted, since.unwrap_or(ledger.now()))), Time(0));
        }
    }

    /// Returns when there will be more to do, unless that is when a call ends.
    pub fn call_if_due(&mut self, now: Moment) -> Option<Time> {
        let wanted = [
            self.pods_due,
            (self.wants_trial || self.events.has_waiting()).then_some(Time(0)),
            self.condition.as_ref().map(|_| self.condition_due),
        ];
        let due = (0..wanted.len())
            .filter_map(|lane| Some((wanted[lane]?.max(self.lanes[lane].not_before), lane)))
            .min();
        let (due, lane) = due.filter(|_| !self.is_calling())?;
        let (call, write) = match (lane, &self.condition) {
            _ if now.time < due => return Some(due),
            (0, _) => (Call::Pods, None),
            (2, Some((condition, since))) => {
                (Call::Condition(condition.clone()), Some(condition.write(&self.node, *since, now)))
            }
            _ => match self.events.next_write() {
                Some((write, receipt)) => (Call::Event(Some(receipt)), Some(write)),
                None => (Call::Event(None), Some(self.events.trial(now))),
            },
        };
        let (node, outcomes) = (self.node.clone(), self.channel.0.clone());
        let work = move || {
            let result = write.map_or_else(
                || kubernetes::pods_on(&node),
                |write| kubernetes::write(&write).map(|()| Vec::new()),
            );
            outcomes.blocking_send((call, result)).is_ok()
        };
        self.out_since =
            std::thread::Builder::new().name("portleak-api".into()).spawn(work).ok().map(|_| now.time);
        (!self.is_calling()).then_some(now.time + REST)
    }

    /// Waits for a call to end. Cancelling it loses nothing.
    pub async fn outcome(cluster: &mut Option<Self>) -> Option<Outcome> {
        match cluster {
            Some(cluster) => cluster.channel.1.recv().await,
            None => std::future::pending().await,
        }
    }

    pub fn take_outcome(&mut self, (call, result): Outcome, ledger: &mut Ledger) {
        let now = clock::now();
        let took = self.out_since.take().map_or(Duration::ZERO, |since| now.since(since));
        let (pods, failure) = result.map_or_else(|failure| (None, Some(failure)), |pods| (Some(pods), None));
        let (lane, rest) = match call {
            Call::Pods => {
                if let Some(pods) = pods {
                    (self.pods, self.pods_due) = (pods.into(), None);
                    ledger.observe(Observation::Pods(self.pods.clone()), now);
                }
                self.keep_events_up(ledger);
                (0, REST)
            }
            Call::Event(receipt) => {
                let refusal = failure.as_ref().map(|failure| failure.status.unwrap_or(0));
                if receipt.is_some_and(|receipt| self.events.note_result(receipt, refusal)) {
                    return;
                }
                self.wants_trial = failure.is_some();
                (1, Duration::ZERO)
            }
            Call::Condition(written) => {
                if failure.is_none() && self.condition.as_ref().is_some_and(|(wanted, _)| *wanted == written)
                {
                    self.condition_due = now + CONDITION_REFRESH;
                }
                (2, REST)
            }
        };
        *(if failure.is_some() { &mut self.tally.failed } else { &mut self.tally.delivered }) += 1;
        self.lanes[lane].note(failure, took, now + rest);
    }
}

impl Lane {
    fn note(&mut self, failure: Option<Failure>, took: Duration, rested: Time) {
        match (&failure, self.failures) {
            (Some(failure), 0) => log::warn!("{}", failure.problem),
            (None, 1..) => log::info!("the API server answers again"),
            _ => {}
        }
        self.failures = failure.as_ref().map_or(0, |_| self.failures.saturating_add(1));
        let pause = failure
            .as_ref()
            .map(|it| Duration::from_secs(1 << self.failures.min(9)).max(it.retry_after).min(LONGEST_PAUSE));
        self.not_before = rested + pause.unwrap_or_default();
        self.last = Some(failure.map_or(Ok(took), |failure| Err(failure.problem)));
    }
}
