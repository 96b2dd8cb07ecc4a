//! All that the loop learns of the node and of the time. Tests put a made-up node in the kernel's place.

use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::model::{Event, EventCounts, Extras, Moment, Observation, Port, Usage};
use crate::sources::engines::Wanted;
use crate::sources::observer::Observer;
use crate::sources::probes::Probes;
use crate::sources::{clock, usage};

/// Between two batches the loop serves everything else.
const EVENTS_PER_BATCH: usize = 512;

#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub is_looking: bool,
    pub is_stuck: bool,
    pub expects_engines: bool,
    /// An engine has appeared, and has not been asked yet.
    pub has_new_engine: bool,
}

/// What watching has cost.
#[derive(Default)]
pub struct Costs {
    pub events: EventCounts,
    pub last_look_took: Duration,
    pub usage: Usage,
}

/// What is asked for comes back through [`super::agent::Agent::take_observations`].
pub trait Senses {
    fn now(&self) -> Moment;
    fn progress(&self) -> Progress;
    fn costs(&self) -> Costs;
    fn look(&mut self, extras: Extras);
    fn ask_engines(&mut self, wanted: &Wanted);
    /// The next events, and how many have been lost since the last time.
    fn events(&mut self) -> (Vec<Event>, u64);
    fn wake_for_ports(&mut self, ports: impl Iterator<Item = Port>, everything: bool);
    fn wake_for_exits(&mut self, pids: Vec<u32>);
    /// Grows when a server comes or goes in a container.
    fn servers_elsewhere(&self) -> u64;
    /// Lets the probes leave events for the history again, and returns how many binds they have left out in all.
    fn renew_quota(&mut self) -> Option<u64>;
}

pub struct Kernel {
    observer: Observer,
    probes: Option<AsyncFd<Probes>>,
    has_more_events: bool,
    events_lost: u64,
    started: Moment,
}

impl Kernel {
    pub fn new(observer: Observer, probes: Option<Probes>) -> std::io::Result<Self> {
        let probes = match probes {
            // SAFETY: `Probes` owns its ring buffer's descriptor, and never closes or replaces it.
            Some(probes) => Some(unsafe { AsyncFd::register_with_interest(probes, Interest::READABLE) }?),
            None => None,
        };
        Ok(Self { observer, probes, has_more_events: false, events_lost: 0, started: clock::moment() })
    }

    /// Waits for observations, or with `None` for events. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Option<Vec<Observation>> {
        let events = async {
            match &mut self.probes {
                _ if self.has_more_events => tokio::task::yield_now().await,
                Some(probes) if let Ok(mut ready) = probes.readable().await => ready.clear_ready(),
                _ => std::future::pending().await,
            }
        };
        tokio::select! {
            observations = self.observer.next() => Some(observations),
            () = events => None,
        }
    }

    fn probes(&mut self) -> Option<&mut Probes> {
        self.probes.as_mut().map(AsyncFd::get_mut)
    }
}

impl Senses for Kernel {
    fn now(&self) -> Moment {
        clock::moment()
    }

    fn progress(&self) -> Progress {
        Progress {
            is_looking: self.observer.is_looking(),
            is_stuck: self.observer.is_stuck(),
            expects_engines: self.observer.expects_engines(),
            has_new_engine: self.observer.has_new_engine,
        }
    }

    fn costs(&self) -> Costs {
        Costs {
            events: self.probes.as_ref().map(|probes| probes.get_ref().counters.events()).unwrap_or_default(),
            last_look_took: self.observer.last_look_took,
            usage: usage::now(self.started.as_of(clock::moment())),
        }
    }

    fn look(&mut self, extras: Extras) {
        self.observer.look(extras);
    }

    fn ask_engines(&mut self, wanted: &Wanted) {
        self.observer.ask_engines(wanted);
    }

    fn events(&mut self) -> (Vec<Event>, u64) {
        let Some(probes) = self.probes.as_mut().map(AsyncFd::get_mut) else { return (Vec::new(), 0) };
        let (events, is_empty) = probes.drain(EVENTS_PER_BATCH);
        self.has_more_events = !is_empty;
        // Events are lost only while the ring is full, and then it takes several batches to empty.
        let total: u64 = if is_empty { self.events_lost } else { probes.counters.lost().iter().sum() };
        let lost = total.saturating_sub(self.events_lost);
        self.events_lost += lost;
        (events, lost)
    }

    fn wake_for_ports(&mut self, ports: impl Iterator<Item = Port>, everything: bool) {
        if let Some(probes) = self.probes() {
            probes.wake_for_ports(ports, everything);
        }
    }

    fn wake_for_exits(&mut self, pids: Vec<u32>) {
        if let Some(probes) = self.probes() {
            probes.wake_for_exits(pids);
        }
    }

    fn servers_elsewhere(&self) -> u64 {
        self.probes.as_ref().map_or(0, |probes| probes.get_ref().counters.servers_elsewhere())
    }

    fn renew_quota(&mut self) -> Option<u64> {
        self.probes()?.renew_quota()
    }
}
