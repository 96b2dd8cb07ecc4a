//! The lines of `portleak watch`. Each reader has a queue, and a full queue drops lines and says so.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::model::{
    Activity, BrokenPort, Call, Change, Event, Happening, Leak, Moment, Owner, Port, PortPattern, PortRange,
    SCHEMA, Span, WatchLine,
};
use crate::report::Reporter;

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
            dropped => Some(line(
                Activity::Lost,
                None,
                format!("{dropped} events came faster than they were read, and were dropped"),
            )),
        }
    }
}

fn line(event: Activity, port: Option<Port>, text: String) -> WatchLine {
    WatchLine {
        schema: SCHEMA,
        time: crate::logging::now(),
        event,
        protocol: port.map(|port| port.protocol),
        port: port.map(|port| port.number),
        range: None,
        address: None,
        pid: None,
        comm: None,
        container: None,
        error: None,
        text,
    }
}

fn errno_name(errno: i32) -> String {
    match errno {
        libc::EADDRINUSE => "EADDRINUSE".to_owned(),
        libc::EADDRNOTAVAIL => "EADDRNOTAVAIL".to_owned(),
        libc::EACCES => "EACCES".to_owned(),
        libc::EINVAL => "EINVAL".to_owned(),
        libc::EPERM => "EPERM".to_owned(),
        other => format!("errno {other}"),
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
        self.publish(&line(Activity::Lost, None, format!("the kernel had no room for {events} events")), &[]);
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
        let process = format!("{} {}", event.comm, event.pid);
        let (activity, address, error, text) = match event.happening {
            Happening::CgroupFilled | Happening::CgroupEmptied | Happening::RefusedElsewhere { .. } => return,
            Happening::Exit => (Activity::Exit, None, None, process),
            Happening::Socket { call, protocol, address, errno } => {
                let activity = match call {
                    Call::Bind => Activity::Bind,
                    Call::Listen => Activity::Listen,
                    Call::Release => Activity::Release,
                };
                let error = errno.map(errno_name);
                let failure = error.as_ref().map(|error| format!(" fails with {error}")).unwrap_or_default();
                (activity, Some(address.ip()), error, format!("{address}/{protocol} by {process}{failure}"))
            }
        };
        let text = container.as_ref().map_or(text.clone(), |container| format!("{text} ({container})"));
        let time = now.at(event.time).timestamp();
        let (pid, comm) = (Some(event.pid).filter(|pid| *pid != 0), Some(event.comm.clone()));
        self.publish_to(
            is_meant,
            &WatchLine { time, address, pid, comm, container, error, ..line(activity, event.port(), text) },
            event.port().map(PortRange::from).as_slice(),
        );
    }

    pub fn tell_change(&self, change: &Change) {
        let about = |activity: Activity, ports: PortRange, kind: &str, owner: Option<&Owner>| {
            let text =
                format!("{ports} {kind}{}", owner.map(|owner| format!(" ({owner})")).unwrap_or_default());
            let line = line(activity, Some(ports.first_port()), text);
            self.publish(&WatchLine { container: owner.cloned(), range: Span::of(ports), ..line }, &[ports]);
        };
        let about_leak =
            |activity, leak: &Leak| about(activity, leak.ports(), leak.kind.name(), leak.owner.as_ref());
        let about_broken =
            |activity, it: &BrokenPort| about(activity, it.ports(), it.kind.name(), Some(&it.owner));
        match change {
            _ if self.subscribers.is_empty() => {}
            Change::Died { owner, ports } => {
                let shown: Vec<String> = ports.iter().take(4).map(PortRange::to_string).collect();
                let text = match (shown.join(", "), ports.len() - shown.len()) {
                    _ if ports.is_empty() => owner.to_string(),
                    (shown, 0) => format!("{owner}, which had {shown}"),
                    (shown, more) => format!("{owner}, which had {shown} and {more} more"),
                };
                self.publish(
                    &WatchLine { container: Some(owner.clone()), ..line(Activity::Death, None, text) },
                    ports,
                );
            }
            Change::LeakStarted(leak) => about_leak(Activity::Leak, leak),
            Change::LeakEnded(leak) => about_leak(Activity::Resolved, leak),
            Change::PortBroke(broken) => about_broken(Activity::Broken, broken),
            Change::PortRecovered(broken) => about_broken(Activity::Recovered, broken),
            Change::LeakWorsened(..)
            | Change::AutoReclaim(_)
            | Change::Released { .. }
            | Change::BindsRefused { .. } => {}
        }
    }
}
