//! Carries observations to the ledger, and its changes and answers to the outputs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::io::unix::AsyncFd;

use super::look_pacing::LookPacing;
use super::questions::Questions;
use super::{answers, memory};
use crate::ledger::Ledger;
use crate::model::{Answer, Change, Health, Observation, Port, Time};
use crate::outputs::alerts::Alerts;
use crate::outputs::alerts::announcer::Announcer;
use crate::outputs::alerts::sink::Sink;
use crate::outputs::alerts::webhook::Webhook;
use crate::outputs::control::{Command, VERSION};
use crate::outputs::http::{Page, PageRequest};
use crate::outputs::logging::HealthLog;
use crate::outputs::metrics::{Counters, Scrape};
use crate::outputs::state::{State, StateDirectory};
use crate::outputs::watch::Watchers;
use crate::settings::Settings;
use crate::sources::host::HOST;
use crate::sources::observer::{self, Observer};
use crate::sources::probes::Probes;
use crate::sources::{clock, usage};

/// Between two batches the loop serves everything else.
const EVENTS_PER_BATCH: usize = 512;
/// Where no probe tells of deaths, looks must.
const POLL: Duration = Duration::from_secs(5);
const SAVE_DELAY: Duration = Duration::from_millis(500);
const SAVE_RETRY: Duration = Duration::from_secs(5);
const TRIM_DELAY: Duration = Duration::from_secs(1);

pub struct Agent {
    pub observer: Observer,
    pub probes: Option<AsyncFd<Probes>>,
    pub alerts: Alerts,
    pub has_more_events: bool,
    settings: Settings,
    ledger: Ledger,
    directory: StateDirectory,
    pacing: LookPacing,
    questions: Questions,
    watchers: Watchers,
    announcer: Announcer,
    counters: Counters,
    health_log: HealthLog,
    /// The ports whose events the ledger needs.
    ledger_ports: BTreeSet<Port>,
    events_lost: u64,
    engines_asked: Time,
    save_at: Option<Time>,
    trim_at: Option<Time>,
    started_unix: u64,
}

impl Agent {
    pub fn new(
        settings: Settings,
        mut directory: StateDirectory,
        observer: Observer,
        probes: Option<AsyncFd<Probes>>,
        probe_health: Vec<Health>,
    ) -> Result<Self> {
        let state = directory.read_or_set_aside(clock::now()).unwrap_or_default();
        let mut ledger = Ledger::new(settings.node_name.clone(), settings.policy.clone());
        ledger.restore(state.ledger);
        let misses_deaths = probe_health.iter().any(|health| {
            health.failure.is_some() && ["probe_exit", "probe_cgroup"].contains(&&*health.source)
        });
        let interval = if misses_deaths { settings.interval.min(POLL) } else { settings.interval };
        if misses_deaths {
            log::warn!(
                "the probes do not tell of every death, so the agent polls every {} s",
                interval.as_secs_f32()
            );
        }
        for health in probe_health {
            ledger.observe(Observation::Health(health), clock::now());
        }
        let mut alerts = Alerts::start(sinks(&settings), state.outbox)?;
        alerts.send();
        Ok(Self {
            observer,
            probes,
            alerts,
            has_more_events: false,
            settings,
            ledger,
            directory,
            pacing: LookPacing { interval, last_started: None, last_took: Duration::ZERO },
            questions: Questions::default(),
            watchers: Watchers::default(),
            announcer: Announcer::default(),
            counters: Counters::default(),
            health_log: HealthLog::default(),
            ledger_ports: BTreeSet::new(),
            events_lost: 0,
            engines_asked: Time(0),
            save_at: None,
            trim_at: None,
            started_unix: clock::moment().unix_millis / 1000,
        })
    }

    /// Returns when there will be more to do.
    pub fn do_what_is_due(&mut self) -> Time {
        let now = clock::now();
        for question in
            self.questions.take_ready(now, self.observer.expects_engines(), self.observer.is_stuck())
        {
            let mut answer =
                answers::answer(&self.ledger, &question.query, observer::fresh_since(question.asked));
            if let Answer::Health { sources, .. } = &mut answer {
                sources.extend(self.alerts.health());
            }
            let _ = question.reply.send(answer);
        }
        if self.save_at.is_some_and(|at| at <= now) {
            self.save();
        }
        if self.trim_at.take_if(|at| *at <= now).is_some() {
            memory::give_back();
        }
        let look_at = if self.questions.need_a_look() { now } else { self.pacing.next_look(&self.ledger) };
        if look_at <= now && !self.observer.is_looking() {
            self.observer.look(self.ledger.extras());
        }
        let look_at = if self.observer.is_looking() { now + self.pacing.interval } else { look_at };
        [self.questions.next_due(), self.save_at, self.trim_at].into_iter().flatten().fold(look_at, Time::min)
    }

    pub fn take_events(&mut self) {
        let Some(probes) = self.probes.as_mut().map(AsyncFd::get_mut) else { return };
        let (events, is_empty) = probes.drain(EVENTS_PER_BATCH);
        self.has_more_events = !is_empty;
        // Events are lost only while the ring is full, and then it takes several batches to empty.
        let lost: u64 = if is_empty { self.events_lost } else { probes.counts().lost.iter().sum() };
        let now = clock::moment();
        for event in events {
            self.watchers.tell_event(&event, answers::reporter(&self.ledger), now);
            self.observe(Observation::Event(event));
        }
        if lost > self.events_lost {
            self.watchers.tell_loss(lost - std::mem::replace(&mut self.events_lost, lost));
            self.observe(Observation::EventsLost);
        }
    }

    pub fn take_observations(&mut self, observations: Vec<Observation>) {
        // What happened before a look ended is told before the look is.
        self.take_events();
        let mut look_started = None;
        for observation in observations {
            if let Observation::Snapshot(snapshot) = &observation {
                look_started = Some(snapshot.started.time);
            }
            self.observe(observation);
        }
        let (now, interests) = (clock::now(), self.ledger.interests());
        if let Some(started) = look_started {
            (self.pacing.last_started, self.pacing.last_took) = (Some(started), now.since(started));
            let is_needed =
                interests.ask_engines || self.observer.has_new_engine || self.questions.need_all_engines();
            if is_needed || self.engines_asked + self.pacing.interval <= started {
                self.engines_asked = started;
                self.observer.ask_engines(&interests.ids);
            }
            self.questions.looked(started, now, is_needed);
        }
        self.ledger_ports = interests.ports;
        self.aim_probes();
        if let Some(probes) = &mut self.probes {
            probes.get_mut().wake_for_exits(interests.pids);
        }
        self.health_log.update(self.ledger.sources().values());
        self.save_at.get_or_insert(now + SAVE_DELAY);
        self.trim_at.get_or_insert(now + TRIM_DELAY);
    }

    fn aim_probes(&mut self) {
        if let Some(probes) = &mut self.probes {
            let ports = self.ledger_ports.iter().copied().chain(self.watchers.wanted_ports());
            probes.get_mut().wake_for_ports(ports, self.watchers.want_everything());
        }
    }

    fn observe(&mut self, observation: Observation) {
        let now = clock::now();
        let changes = self.ledger.observe(observation, now).into_iter();
        let changes: Vec<Change> =
            changes.filter_map(|change| answers::reporter(&self.ledger).change(change)).collect();
        for change in &changes {
            self.counters.count(change);
            self.watchers.tell_change(change);
        }
        if !changes.iter().any(|change| matches!(change, Change::LeakStarted(_) | Change::LeakEnded(_))) {
            return;
        }
        for announcement in self.announcer.announce(&self.settings.node_name, &changes, now) {
            self.alerts.enqueue(&announcement);
        }
        drop(changes);
        // Saved first, so that an agent that is killed now neither forgets a call nor announces the leak anew.
        self.save();
        self.alerts.send();
    }

    pub fn note_attempt(&mut self, outbox_has_changed: bool) {
        if outbox_has_changed {
            self.save();
            self.alerts.send();
            self.trim_at.get_or_insert(clock::now() + TRIM_DELAY);
        }
    }

    pub fn save(&mut self) {
        let is_saved = self
            .directory
            .save(State { ledger: answers::reporter(&self.ledger).saved(), outbox: self.alerts.outbox() });
        self.save_at = (!is_saved).then(|| clock::now() + SAVE_RETRY);
    }

    pub fn take_command(&mut self, command: Command) {
        match command {
            Command::Ask(query, reply) => self.questions.add(query, reply, clock::now()),
            Command::Watch(subscriber, subscribed) => {
                self.watchers.add(subscriber);
                self.aim_probes();
                let _ = subscribed.send(());
            }
            Command::Unwatch => {
                self.watchers.forget_departed();
                self.aim_probes();
            }
        }
    }

    pub fn serve_page(&mut self, PageRequest { page, reply }: PageRequest) {
        if reply.is_closed() {
            return;
        }
        let body = match page {
            Page::Readiness if self.pacing.last_started.is_none() => Err("the first look has not ended yet"),
            Page::Health | Page::Readiness => Ok("ok\n".to_owned()),
            Page::Metrics => Ok(Scrape {
                gauges: answers::reporter(&self.ledger).gauges(),
                counters: &self.counters,
                events: self.probes.as_ref().map(|probes| probes.get_ref().counts()).unwrap_or_default(),
                webhooks: self.alerts.tally,
                last_look_took: self.observer.last_look_took,
                usage: usage::now(self.started_unix),
                version: VERSION,
            }
            .render()),
        };
        let _ = reply.send(body);
    }
}

/// Every destination for alerts.
fn sinks(settings: &Settings) -> Vec<Arc<dyn Sink>> {
    let read_host_file = |path: &str| HOST.read(path, 8 << 20).ok();
    settings.webhooks.iter().map(|url| Arc::new(Webhook { url: url.clone(), read_host_file }) as _).collect()
}
