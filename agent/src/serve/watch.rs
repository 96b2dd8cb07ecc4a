//! The readers of `portleak watch`. Each has a queue, and a full queue drops lines and says so.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::logging;
use crate::model::{Activity, Change, Event, Moment, Owner, Port, PortPattern, PortRange, WatchLine};
use crate::report::{Reporter, watch};

const MAX_QUEUED_LINES: usize = 1024;
const MAX_UNNAMED: usize = 256;
const TIME_TO_NAME: Duration = Duration::from_secs(30);

/// A line must be about one of the ports, if any are given, and one of the containers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Filter {
    pub ports: Vec<PortPattern>,
    pub containers: Vec<String>,
}

impl Filter {
    fn has_container(&self, owner: Option<&Owner>) -> bool {
        self.containers.is_empty()
            || owner.is_some_and(|owner| self.containers.iter().any(|name| owner.answers_to(name)))
    }
}

pub struct Subscriber {
    filter: Filter,
    lines: mpsc::Sender<WatchLine>,
    dropped: Arc<AtomicU64>,
}

pub struct Feed {
    lines: mpsc::Receiver<WatchLine>,
    dropped: Arc<AtomicU64>,
}

pub fn subscription(filter: Filter) -> (Subscriber, Feed) {
    let ((sender, receiver), dropped) = (mpsc::channel(MAX_QUEUED_LINES), Arc::<AtomicU64>::default());
    (Subscriber { filter, lines: sender, dropped: dropped.clone() }, Feed { lines: receiver, dropped })
}

impl Feed {
    pub async fn next(&mut self) -> Option<WatchLine> {
        match if self.lines.is_empty() { self.dropped.swap(0, Ordering::Relaxed) } else { 0 } {
            0 => self.lines.recv().await,
            dropped => Some(watch::dropped(dropped, logging::now())),
        }
    }
}

#[derive(Default)]
pub struct Watchers {
    subscribers: Vec<Subscriber>,
    /// Events whose container had no name yet, with what was known of it. A proxy binds before its
    /// container starts, so a watch by name gets these once a look has shown whose they were.
    unnamed: VecDeque<(Event, Option<Owner>)>,
}

impl Watchers {
    pub fn add(&mut self, subscriber: Subscriber) {
        self.subscribers.push(subscriber);
    }

    pub fn forget_departed(&mut self) {
        self.subscribers.retain(|subscriber| !subscriber.lines.is_closed());
    }

    pub fn want_everything(&self) -> bool {
        self.subscribers.iter().any(|subscriber| subscriber.filter.ports.is_empty())
    }

    pub fn wanted_ports(&self) -> impl Iterator<Item = Port> {
        self.subscribers
            .iter()
            .flat_map(|subscriber| &subscriber.filter.ports)
            .flat_map(|pattern| pattern.ports())
    }

    fn publish(&self, line: &WatchLine, ports: &[PortRange]) {
        self.publish_to(|_| true, line, ports);
    }

    fn publish_to(&self, is_meant: impl Fn(&Filter) -> bool, line: &WatchLine, ports: &[PortRange]) {
        for Subscriber { filter, lines, dropped } in self.subscribers.iter().filter(|it| is_meant(&it.filter))
        {
            let shared = |own: PortRange| ports.iter().filter_map(move |ports| ports.shared_with(own));
            let asked_for =
                || filter.ports.iter().flat_map(|it| it.ranges()).flat_map(shared).flat_map(PortRange::each);
            let is_wanted = (filter.ports.is_empty() || asked_for().next().is_some())
                && filter.has_container(line.container.as_ref());
            if !is_wanted && line.event != Activity::Lost {
                continue;
            }
            // Whoever watches some ports of a range gets a line for each of those.
            let numbers: Vec<Option<u16>> = match line.range.is_some() && !filter.ports.is_empty() {
                true => asked_for().map(|port| Some(port.number)).collect(),
                false => vec![line.port],
            };
            for port in numbers {
                if lines.try_send(WatchLine { port, ..line.clone() }).is_err() {
                    dropped.fetch_add(1, Ordering::Relaxed);
                }
            }
        }
    }

    pub fn tell_loss(&self, events: u64) {
        self.publish(&watch::lost(events, logging::now()), &[]);
    }

    pub fn tell_event(&mut self, event: &Event, reporter: Reporter, now: Moment) {
        if self.subscribers.is_empty() {
            return;
        }
        let container = reporter.container_of(event);
        self.publish_event(|_| true, event, container.clone(), now);
        if self.subscribers.iter().any(|it| !it.filter.containers.is_empty())
            && container.as_ref().is_none_or(|it| it.name.is_none())
        {
            if self.unnamed.len() == MAX_UNNAMED {
                self.unnamed.pop_front();
            }
            self.unnamed.push_back((event.clone(), container));
        }
    }

    /// To be called after a look, or an engine's answer.
    pub fn tell_newly_named(&mut self, reporter: Reporter, now: Moment) {
        for (event, known) in std::mem::take(&mut self.unnamed) {
            match reporter.container_of(&event).filter(|container| container.name.is_some()) {
                None if now.time < event.time + TIME_TO_NAME => self.unnamed.push_back((event, known)),
                None => {}
                named => {
                    self.publish_event(|filter| !filter.has_container(known.as_ref()), &event, named, now)
                }
            }
        }
    }

    fn publish_event(
        &self,
        is_meant: impl Fn(&Filter) -> bool,
        event: &Event,
        container: Option<Owner>,
        now: Moment,
    ) {
        if let Some(line) = watch::of_event(event, container, now) {
            self.publish_to(is_meant, &line, event.port().map(PortRange::from).as_slice());
        }
    }

    pub fn tell_change(&self, change: &Change) {
        if !self.subscribers.is_empty()
            && let Some((line, ports)) = watch::of_change(change, logging::now())
        {
            self.publish(&line, &ports);
        }
    }
}
