//! Carries observations to the ledger, and its changes and answers to the outputs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, mpsc, oneshot};

use super::answers;
use super::automatic::AutoReclaimer;
use super::cluster::{self, Cluster};
use super::history::History;
use super::look_pacing::LookPacing;
use super::questions::Questions;
use super::saving::Saving;
use super::sinks::sinks;
use crate::ledger::Ledger;
use crate::logging::{self, HealthLog};
use crate::model::{
    Act, Answer, AutoReclaim, Change, Depth, Extras, Health, Leak, Mode, Moment, Observation, Port, Query,
    Time, Unfinished,
};
use crate::notify::alerts::Alerts;
use crate::notify::alerts::announcer::Announcer;
use crate::notify::alerts::messages::Messenger;
use crate::notify::alerts::sink::Bulletin;
use crate::serve::control::{Command, Deed, VERSION};
use crate::serve::counters::Counters;
use crate::serve::http::{Page, PageRequest};
use crate::serve::metrics::Scrape;
use crate::serve::watch::Watchers;
use crate::settings::Settings;
use crate::sources::engines::Wanted;
use crate::sources::observer::{self, Observer};
use crate::sources::probes::Probes;
use crate::sources::{clock, usage};
use crate::store::state::{AlertsFile, State, StateDirectory, StateWriter};

/// Between two batches the loop serves everything else.
const EVENTS_PER_BATCH: usize = 512;
/// Where no probe tells of deaths, looks must.
const POLL: Duration = Duration::from_secs(5);
/// How long a call waits for the state file.
const PATIENCE_WITH_DISK: Duration = Duration::from_secs(2);

pub struct Agent {
    pub observer: Observer,
    pub probes: Option<AsyncFd<Probes>>,
    pub alerts: Alerts,
    pub saving: Saving,
    pub cluster: Option<Cluster>,
    pub reclaimer: AutoReclaimer,
    pub has_more_events: bool,
    history: Option<History>,
    messenger: Messenger,
    boot_id: String,
    settings: Settings,
    ledger: Ledger,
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
    /// Set while calls wait for the state file.
    send_at: Option<Time>,
    started: Moment,
}

impl Agent {
    pub fn new(
        settings: Settings,
        mut directory: StateDirectory,
        observer: Observer,
        probes: Option<AsyncFd<Probes>>,
        probe_health: Vec<Health>,
        own_commands: mpsc::Sender<Command>,
    ) -> Result<Self> {
        let lasting = settings.history.as_ref().map_or(&settings.state_dir, |history| &history.directory);
        let alerts_file = AlertsFile::at(lasting, &settings.state_dir);
        let mut earlier = alerts_file.read_or_set_aside();
        // Both files have the calls that wait, and the state file is never the older.
        let without_state = State { outbox: std::mem::take(&mut earlier.outbox), ..State::default() };
        let state = directory.read_or_set_aside(clock::now()).unwrap_or(without_state);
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
        let (node, reporter) = (&settings.node_name, answers::reporter(&ledger));
        let boot_id = clock::boot_id();
        let mut messenger = Messenger::new(
            node.clone(),
            &Vec::from_iter(reporter.open_leaks()),
            &Vec::from_iter(reporter.broken_ports()),
        );
        let mut alerts = Alerts::start(sinks(&settings), state.outbox)?;
        alerts.enqueue(&earlier.settle(&mut messenger, &boot_id, clock::now()));
        alerts.send();
        let mut saving = Saving::new(StateWriter::start(directory, alerts_file)?);
        if !earlier.is_empty() {
            saving.save_by(clock::now());
        }
        let reclaimer = AutoReclaimer::new(&settings, state.automatic, own_commands);
        Ok(Self {
            cluster: settings.has_events.then(|| Cluster::new(node.clone(), settings.has_node_condition)),
            history: settings.history.clone().map(History::start).transpose()?,
            messenger,
            boot_id,
            counters: Counters::new(&reclaimer.automatic.kinds(Mode::DryRun)),
            reclaimer,
            observer,
            probes,
            alerts,
            saving,
            has_more_events: false,
            settings,
            ledger,
            pacing: LookPacing::new(interval),
            questions: Questions::default(),
            watchers: Watchers::default(),
            announcer: Announcer::default(),
            health_log: HealthLog::default(),
            ledger_ports: BTreeSet::new(),
            events_lost: 0,
            engines_asked: Time(0),
            send_at: None,
            started: clock::moment(),
        })
    }

    /// Returns when there will be more to do.
    pub fn do_what_is_due(&mut self) -> Time {
        let now = clock::now();
        self.save_if_due(now);
        if self.send_at.take_if(|at| *at <= now || !self.saving.is_behind(now)).is_some() {
            self.alerts.send();
        }
        let next_call = self.cluster.as_mut().and_then(|cluster| cluster.call_if_due(clock::moment()));
        self.answer_questions(now);
        let next_record = self.write_history_if_due(now);
        let asked_for = self.questions.depth_needed();
        let for_reclaim = self.reclaimer.automatic.next_look(&self.ledger);
        let planned = for_reclaim.into_iter().fold(self.pacing.next_look(&self.ledger), Time::min);
        let look_at = if asked_for.is_some() { now } else { planned };
        if look_at <= now && !self.observer.is_looking() {
            let extras = self.ledger.extras(now);
            let depth = asked_for.into_iter().fold(extras.depth.max(self.pacing.depth(now)), Depth::max);
            self.observer.look(Extras { depth, ..extras });
        }
        let look_at = if self.observer.is_looking() { now + self.pacing.interval } else { look_at };
        let others =
            [self.questions.next_due(), self.saving.next_due(), self.send_at, next_call, next_record];
        others.into_iter().flatten().fold(look_at, Time::min)
    }

    fn answer_questions(&mut self, now: Time) {
        let expects_more = self.questions.next_due().is_some()
            && (self.observer.expects_engines()
                || self.saving.is_behind(now)
                || (self.questions.has(&Query::Health)
                    && self.cluster.as_ref().is_some_and(Cluster::is_calling))
                || self.ledger.extras(now).depth == Depth::Full);
        let (is_stuck, claims) = (self.observer.is_stuck(), self.ledger.count_claims());
        while let Some(question) = self.questions.take_ready(now, expects_more, is_stuck, claims) {
            let mut answer =
                answers::answer(&self.ledger, &question.query, observer::fresh_since(question.asked));
            if let Answer::Health { sources, .. } = &mut answer {
                sources.push(self.saving.writer.health());
                sources.push(History::health(self.history.as_ref()));
                sources.extend(
                    self.reclaimer.health().into_iter().chain(self.cluster.iter().flat_map(Cluster::health)),
                );
                sources.extend(self.alerts.health());
            }
            match (&mut self.history, answer) {
                (Some(history), Answer::History(_)) if history.writer.has_begun() => {
                    let answer = Arc::new(Answer::History(Some(history.directory.clone())));
                    history.write(&self.ledger, Some(Box::new(move || drop(question.reply.send(answer)))));
                }
                (_, answer) => self.questions.reply(question, answer),
            }
        }
    }

    /// It rings when the history's writer has something for [`Self::do_what_is_due`].
    pub fn history_alarm(&self) -> Arc<Notify> {
        self.history.as_ref().map(|history| history.writer.alarm()).unwrap_or_default()
    }

    /// A chapter begins with what the first look has shown.
    fn write_history_if_due(&mut self, now: Time) -> Option<Time> {
        let history = self.history.as_mut().filter(|_| self.pacing.has_looked())?;
        if history.recorder.next_due() <= now || history.writer.needs_chapter() {
            history.write(&self.ledger, None);
        }
        Some(history.recorder.next_due())
    }

    pub fn take_events(&mut self) {
        let Some(probes) = self.probes.as_mut().map(AsyncFd::get_mut) else { return };
        let (events, is_empty) = probes.drain(EVENTS_PER_BATCH);
        self.has_more_events = !is_empty;
        // Events are lost only while the ring is full, and then it takes several batches to empty.
        let lost: u64 = if is_empty { self.events_lost } else { probes.counters.lost().iter().sum() };
        let now = clock::moment();
        for event in events {
            self.watchers.tell_event(&event, answers::reporter(&self.ledger), now);
            self.counters.count_event(&event);
            if let Some(history) = &mut self.history
                && history.recorder.take_event(&event, now)
            {
                history.expect_change();
            }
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
        let mut look = None;
        for observation in observations {
            if let Observation::Snapshot(snapshot) = &observation {
                look = Some((snapshot.started.time, snapshot.depth));
            }
            self.observe(observation);
        }
        let (now, interests) = (clock::now(), self.ledger.interests());
        if let Some((started, depth)) = look {
            self.pacing.looked(started, depth, now);
            let is_needed =
                interests.ask_engines || self.observer.has_new_engine || self.questions.need_all_engines();
            if is_needed || self.engines_asked + self.pacing.interval <= started {
                self.engines_asked = started;
                let refused_starts = self.questions.need_refused_starts();
                self.observer.ask_engines(&Wanted { ids: interests.ids, refused_starts, all_starts: false });
            }
            self.questions.looked(started, depth, now, is_needed);
        }
        self.ledger_ports = interests.ports;
        self.aim_probes();
        if let Some(probes) = &mut self.probes {
            probes.get_mut().wake_for_exits(interests.pids);
        }
        self.health_log.update(self.ledger.sources().values());
        let digests = self.ledger.digests();
        self.saving.compare(digests, now);
        self.watchers.tell_newly_named(answers::reporter(&self.ledger), clock::moment());
        if self.pacing.has_looked() {
            self.follow_look(digests.ports, look.is_some());
        }
    }

    /// An engine's answer may have changed names and verdicts too.
    fn follow_look(&mut self, digest_of_ports: u64, is_new_look: bool) {
        let probes = self.probes.as_mut().filter(|_| is_new_look);
        let over_quota = probes.and_then(|probes| probes.get_mut().renew_quota());
        if let Some(history) = &mut self.history {
            history.follow(&self.ledger, digest_of_ports);
            over_quota.into_iter().for_each(|total| history.note_over_quota(total));
        }
        self.cluster.iter_mut().for_each(|cluster| cluster.follow(&self.ledger));
        let memory = self.reclaimer.automatic.memory.clone();
        let changes = self.reclaimer.decide(&self.ledger);
        if self.reclaimer.automatic.memory != memory {
            self.saving.save_by(clock::now());
        }
        self.tell(&changes);
    }

    pub fn note_api_call(&mut self, outcome: cluster::Outcome) {
        if let Some(cluster) = &mut self.cluster {
            cluster.take_outcome(outcome, &mut self.ledger);
        }
    }

    pub fn note_reclaim(&mut self, leak: Leak, act: Act) {
        let is_still_leaked = self.ledger.leaks().contains_key(&leak.ports());
        self.tell(&[Change::AutoReclaim(Box::new(AutoReclaim { leak, is_still_leaked, act }))]);
        self.follow_look(self.ledger.digests().ports, false);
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
        self.tell(&changes);
    }

    fn tell(&mut self, changes: &[Change]) {
        if changes.is_empty() {
            return;
        }
        let now = clock::moment();
        for change in changes {
            self.counters.count(change);
            self.watchers.tell_change(change);
            self.history
                .iter_mut()
                .for_each(|history| history.recorder.take_change(change, self.ledger.now(), now));
        }
        self.cluster.iter_mut().for_each(|cluster| cluster.take_changes(changes, &self.ledger));
        let announcements = self.announcer.announce(&self.settings.node_name, changes, now.time);
        if !announcements.is_empty() {
            let messages = self.messenger.messages(changes);
            self.messenger.keep_calls(&announcements);
            self.alerts.enqueue(&Bulletin {
                announcements,
                chat: self.messenger.folded(&messages, now.time),
                messages,
            });
            self.send_once_saved(now.time);
        }
    }

    /// So that an agent that is killed neither forgets a call nor announces the leak anew.
    fn send_once_saved(&mut self, now: Time) {
        self.saving.save_by(now);
        self.send_at.get_or_insert(now + PATIENCE_WITH_DISK);
    }

    pub fn note_attempt(&mut self, outbox_has_changed: bool) {
        if outbox_has_changed {
            self.send_once_saved(clock::now());
        }
    }

    pub fn note_write(&mut self, has_worked: bool) {
        self.saving.note_write(has_worked, clock::now());
    }

    fn save_if_due(&mut self, now: Time) {
        self.saving.do_what_is_due(now, || {
            let (outbox, automatic) = (self.alerts.outbox(), self.reclaimer.automatic.memory.clone());
            let unfinished = Unfinished {
                boot_id: self.boot_id.clone(),
                node: self.settings.node_name.clone(),
                open: self.messenger.open().take_while(|_| self.alerts.has_sinks()).cloned().collect(),
                outbox: outbox.clone(),
            };
            let state = State { ledger: answers::reporter(&self.ledger).saved(), outbox, automatic };
            (state, unfinished, self.ledger.digests())
        });
    }

    pub async fn save_at_last(&mut self) {
        let now = clock::now();
        self.saving.save_by(now);
        while self.saving.is_behind(now) {
            self.save_if_due(now);
            self.saving.writer.written().await;
        }
        if let Some(history) = &mut self.history
            && self.pacing.has_looked()
        {
            let (tell, written) = oneshot::channel::<()>();
            history.write(&self.ledger, Some(Box::new(move || drop(tell))));
            let _ = written.await;
        }
    }

    pub fn take_command(&mut self, command: Command) {
        match command {
            Command::Ask(query, reply) => {
                // Only a write shows whether the state can be saved, and only a call whether it is answered.
                if query == Query::Health {
                    self.saving.save_by(clock::now());
                    self.cluster.iter_mut().for_each(Cluster::check);
                    if let Some(history) = self.history.as_mut().filter(|_| self.pacing.has_looked()) {
                        history.write(&self.ledger, None);
                    }
                }
                self.questions.add(query, reply, clock::now());
            }
            Command::Watch(subscriber, subscribed) => {
                self.watchers.add(subscriber);
                self.aim_probes();
                let _ = subscribed.send(());
            }
            Command::Reclaimed(Deed { ports, owner, what }) => {
                if let Some(history) = &mut self.history {
                    history.recorder.note_reclaim(ports, owner, what, clock::moment());
                }
            }
            Command::Vetoed(sign) => self.counters.count_veto(sign),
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
            Page::Readiness if !self.pacing.has_looked() => Err("the first look has not ended yet"),
            Page::Health | Page::Readiness => Ok("ok\n".to_owned()),
            Page::Metrics => Ok(Scrape {
                gauges: answers::reporter(&self.ledger).gauges(),
                counters: &self.counters,
                events: self
                    .probes
                    .as_ref()
                    .map(|probes| probes.get_ref().counters.events())
                    .unwrap_or_default(),
                webhooks: self.alerts.tally,
                kubernetes: self.cluster.as_ref().map(Cluster::tally),
                auto_reclaim: self.reclaimer.is_on().then(|| self.reclaimer.stop()),
                is_history_written: self.history.as_ref().map(|history| history.writer.failure().is_none()),
                last_look_took: self.observer.last_look_took,
                usage: usage::now(self.started.as_of(clock::moment())),
                is_state_saved: self.saving.writer.is_saved(),
                log_lines_dropped: logging::lines_dropped(),
                version: VERSION,
            }
            .render()),
        };
        let _ = reply.send(body);
    }
}
