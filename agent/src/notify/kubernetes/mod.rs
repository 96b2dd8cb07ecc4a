//! All that passes between the agent and the Kubernetes API server: Events, the node's condition, and the list of
//! pods that they need. One call is out at a time, on a thread of its own, and nothing waits for it.

mod api;
mod events;
mod lane;
mod notices;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::{Receiver, Sender, channel};

use self::api::Failure;
use self::events::{Events, Receipt};
use self::lane::Lane;
use self::notices::Condition;
use crate::model::{BrokenPort, Change, Health, Leak, Moment, Pod, Tally, Time};
use crate::report::Reporter;

/// How often the pods are listed while a port is leaked or broken.
const BETWEEN_LISTS: Duration = Duration::from_secs(30);
/// The least time between two lists, or two changes of the condition.
const REST: Duration = Duration::from_secs(5);
/// The Node may have been made anew.
const CONDITION_REFRESH: Duration = Duration::from_secs(30 * 60);
const MAX_TOLD_OF: usize = 64;

/// Of two that are due together, the first goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Errand {
    ListPods,
    WriteEvent,
    SetCondition,
}

/// A call that has ended.
pub struct Called(Reply);

enum Reply {
    Pods(Result<Vec<Pod>, Failure>),
    /// A trial has no receipt.
    Event(Option<Receipt>, Result<(), Failure>),
    Condition(Condition, Result<(), Failure>),
}

#[derive(Default)]
struct PodList {
    pods: Arc<[Pod]>,
    due: Option<Time>,
    lane: Lane,
}

#[derive(Default)]
struct NodeCondition {
    /// What it should be, and since when.
    wanted: Option<(Condition, Moment)>,
    due: Time,
    lane: Lane,
}

pub struct Cluster {
    node: String,
    list: PodList,
    events: Events,
    events_lane: Lane,
    wants_trial: bool,
    /// The pods have been asked for since the Events for lasting leaks were last made.
    has_new_list: bool,
    /// `None` unless the setting asks for it.
    condition: Option<NodeCondition>,
    out_since: Option<Time>,
    replies: (Sender<Called>, Receiver<Called>),
    tally: Tally,
}

impl Cluster {
    pub fn new(node: String, has_condition: bool) -> Self {
        Self {
            events: Events::new(node.clone()),
            node,
            list: PodList { due: Some(Time::ANY), ..PodList::default() },
            events_lane: Lane::default(),
            wants_trial: true,
            has_new_list: false,
            condition: has_condition.then(NodeCondition::default),
            out_since: None,
            replies: channel(1),
            tally: Tally::default(),
        }
    }

    pub fn tally(&self) -> Tally {
        Tally { dropped: self.events.dropped, ..self.tally }
    }

    /// Has each kind of call made anew, for `doctor`.
    pub fn call_anew(&mut self) {
        self.list.due = Some(Time::ANY);
        self.list.lane.not_before = Time::ANY;
        self.wants_trial = true;
        self.events_lane.not_before = Time::ANY;
        if let Some(condition) = &mut self.condition {
            condition.due = Time::ANY;
            condition.lane.not_before = Time::ANY;
        }
    }

    pub fn is_calling(&self) -> bool {
        self.out_since.is_some()
    }

    pub fn health(&self) -> Vec<Health> {
        let mut all =
            vec![self.list.lane.health("list this node's pods"), self.events_lane.health("write Events")];
        all.extend(self.condition.as_ref().map(|it| it.lane.health("set the node's condition")));
        all
    }

    pub fn tell_changes(&mut self, changes: &[Change], reporter: Reporter, now: Moment) {
        for notice in
            changes.iter().flat_map(|change| notices::of_change(&self.node, change, &self.list.pods))
        {
            self.events.record(notice, now);
        }
        let is_trouble = |change: &Change| {
            matches!(change, Change::LeakStarted(_) | Change::LeakWorsened(..) | Change::PortBroke(_))
        };
        let has_trouble = changes.iter().any(is_trouble);
        if has_trouble {
            self.keep_events_up(reporter, now);
        }
        if has_trouble || changes.iter().any(|it| matches!(it, Change::BindsRefused { by_leak: true, .. })) {
            self.list.due = Some(now.time);
        }
    }

    fn keep_events_up(&mut self, reporter: Reporter, now: Moment) {
        let leaks: Vec<Leak> = reporter.open_leaks().take(MAX_TOLD_OF).collect();
        let broken: Vec<BrokenPort> = reporter.broken_ports().take(MAX_TOLD_OF).collect();
        for notice in notices::standing(&self.node, &leaks, &broken, &self.list.pods) {
            self.events.keep_up(notice, now);
        }
    }

    /// After each look.
    pub fn follow(&mut self, reporter: Reporter) {
        if reporter.has_trouble() {
            self.list.due.get_or_insert(self.list.lane.not_before + (BETWEEN_LISTS - REST));
        }
        let Some(condition) = &mut self.condition else { return };
        let wanted = notices::condition(&reporter.leaked_ports(), reporter.is_blind());
        let since = match &condition.wanted {
            Some((known, _)) if *known == wanted => return,
            Some((known, since)) if known.status == wanted.status => *since,
            _ => reporter.unchanged_since(),
        };
        condition.wanted = Some((wanted, since));
        condition.due = Time::ANY;
    }

    fn next_errand(&self) -> Option<(Time, Errand)> {
        let list = self.list.due.map(|due| (due.max(self.list.lane.not_before), Errand::ListPods));
        let has_event = self.wants_trial || self.events.has_waiting();
        let event = has_event.then_some((self.events_lane.not_before, Errand::WriteEvent));
        let condition = self.condition.as_ref().filter(|it| it.wanted.is_some());
        let condition = condition.map(|it| (it.due.max(it.lane.not_before), Errand::SetCondition));
        [list, event, condition].into_iter().flatten().min()
    }

    /// Returns when there will be more to do, unless that is when a call ends.
    pub fn call_if_due(&mut self, reporter: Reporter, now: Moment) -> Option<Time> {
        if std::mem::take(&mut self.has_new_list) {
            self.keep_events_up(reporter, now);
        }
        let (due, errand) = self.next_errand().filter(|_| !self.is_calling())?;
        if now.time < due {
            return Some(due);
        }
        let has_begun = match errand {
            Errand::ListPods => {
                let node = self.node.clone();
                self.start(move || Reply::Pods(api::pods_on(&node)))
            }
            Errand::WriteEvent => {
                let (write, receipt) = self.events.next_write().unzip();
                let write = write.unwrap_or_else(|| self.events.trial(now));
                self.start(move || Reply::Event(receipt, api::write(&write)))
            }
            Errand::SetCondition => {
                let (condition, since) = self.condition.as_ref()?.wanted.clone()?;
                let write = condition.write(&self.node, since, now);
                self.start(move || Reply::Condition(condition, api::write(&write)))
            }
        };
        self.out_since = has_begun.then_some(now.time);
        (!has_begun).then_some(now.time + REST)
    }

    fn start(&self, call: impl FnOnce() -> Reply + Send + 'static) -> bool {
        let replies = self.replies.0.clone();
        let work = move || replies.blocking_send(Called(call())).is_ok();
        std::thread::Builder::new().name("portleak-api".into()).spawn(work).is_ok()
    }

    /// Waits for a call to end. Cancelling it loses nothing.
    pub async fn called(cluster: &mut Option<Self>) -> Option<Called> {
        match cluster {
            Some(cluster) => cluster.replies.1.recv().await,
            None => std::future::pending().await,
        }
    }

    /// Returns the pods, if the call has listed them.
    pub fn take_call(&mut self, Called(reply): Called, now: Time) -> Option<Arc<[Pod]>> {
        let took = self.out_since.take().map_or(Duration::ZERO, |since| now.since(since));
        let mut listed = None;
        let (lane, failure, rest) = match reply {
            Reply::Pods(result) => {
                self.has_new_list = true;
                let result = result.map(|pods| listed = Some(Arc::<[Pod]>::from(pods)));
                if let Some(pods) = &listed {
                    self.list.pods = pods.clone();
                    self.list.due = None;
                }
                (&mut self.list.lane, result.err(), REST)
            }
            Reply::Event(receipt, result) => {
                let refusal = result.as_ref().err().map(|failure| failure.status.unwrap_or(0));
                if receipt.is_some_and(|receipt| self.events.note_result(receipt, refusal)) {
                    return None;
                }
                self.wants_trial = result.is_err();
                (&mut self.events_lane, result.err(), Duration::ZERO)
            }
            Reply::Condition(written, result) => {
                let condition = self.condition.as_mut()?;
                if result.is_ok() && condition.wanted.as_ref().is_some_and(|(wanted, _)| *wanted == written) {
                    condition.due = now + CONDITION_REFRESH;
                }
                (&mut condition.lane, result.err(), REST)
            }
        };
        self.tally.failed += u64::from(failure.is_some());
        self.tally.delivered += u64::from(failure.is_none());
        lane.note(failure, took, now + rest);
        listed
    }
}
