//! Carries observations to the ledger, and hands each change to its followers.

use std::collections::BTreeSet;

use super::answers::reporter;
use super::automatic::AutoReclaimer;
use super::follower::Follower;
use super::history::History;
use super::look_pacing::LookPacing;
use super::questions::Questions;
use super::reach::ReachWatch;
use super::saving::Saving;
use super::senses::Senses;
use crate::ledger::Ledger;
use crate::logging::HealthLog;
use crate::model::{
    Act, AutoReclaim, Change, Depth, Extras, Followed, Happening, Leak, Observation, Port, Time,
};
use crate::notify::alerts::notifier::Notifier;
use crate::notify::kubernetes::{Called, Cluster};
use crate::serve::counters::Counters;
use crate::serve::watch::Watchers;
use crate::sources::engines::Wanted;
use crate::store::state::State;

pub struct Followers {
    pub health_log: HealthLog,
    pub counters: Counters,
    pub watchers: Watchers,
    pub history: Option<History>,
    pub cluster: Option<Cluster>,
    pub notifier: Notifier,
}

impl Followers {
    pub fn each(&mut self) -> impl Iterator<Item = &mut dyn Follower> {
        let Self { health_log, counters, watchers, history, cluster, notifier } = self;
        let all: [Option<&mut dyn Follower>; _] = [
            Some(health_log),
            Some(counters),
            Some(watchers),
            history.as_mut().map(|it| it as _),
            cluster.as_mut().map(|it| it as _),
            Some(notifier),
        ];
        all.into_iter().flatten()
    }
}

pub struct Agent<S> {
    pub senses: S,
    pub ledger: Ledger,
    pub followers: Followers,
    pub saving: Saving,
    pub reclaimer: AutoReclaimer,
    pub pacing: LookPacing,
    pub questions: Questions,
    /// `None` on a made-up node.
    pub reach: Option<ReachWatch>,
    /// The ports whose events the ledger needs.
    pub ledger_ports: BTreeSet<Port>,
}

impl<S: Senses> Agent<S> {
    /// Returns when there will be more to do.
    pub fn do_what_is_due(&mut self) -> Time {
        let now = self.senses.now();
        if std::mem::take(&mut self.followers.notifier.has_new_calls) {
            self.saving.hold_calls(now.time);
        }
        self.save_if_due(now.time);
        if self.saving.releases_calls(now.time) {
            self.followers.notifier.queues.send();
        }
        let of_followers = self.followers.each().filter_map(|it| it.do_what_is_due(&self.ledger, now)).min();
        let of_reach = self.reach.as_mut().and_then(|it| it.do_what_is_due(&mut self.ledger, now.time));
        self.answer_questions(now);
        let next_look = self.look_if_due(now.time);
        [of_followers, of_reach, self.questions.next_due(), self.saving.next_due()]
            .into_iter()
            .flatten()
            .fold(next_look, Time::min)
    }

    fn look_if_due(&mut self, now: Time) -> Time {
        let asked_for = self.questions.depth_needed();
        let for_reclaim = self.reclaimer.automatic.next_look(&self.ledger);
        let planned = for_reclaim.into_iter().fold(self.pacing.next_look(&self.ledger), Time::min);
        let look_at = if asked_for.is_some() { now } else { planned };
        if look_at <= now && !self.senses.progress().is_looking {
            let extras = self.ledger.extras(now);
            let depth = asked_for.into_iter().fold(extras.depth.max(self.pacing.depth(now)), Depth::max);
            self.senses.look(Extras { depth, ..extras });
        }
        if self.senses.progress().is_looking { now + self.pacing.interval } else { look_at }
    }

    pub fn take_events(&mut self) {
        let (events, lost) = self.senses.events();
        let now = self.senses.now();
        for event in events {
            if let (Some(reach), Happening::LegacyRulesReplaced) = (&self.reach, event.happening) {
                reach.news.note_legacy_commit(&event.comm);
                continue;
            }
            self.followers.each().for_each(|it| it.take_event(&event, &self.ledger, now));
            self.observe(Observation::Event(event));
        }
        if lost > 0 {
            self.followers.watchers.tell_loss(lost);
            self.observe(Observation::EventsLost);
        }
    }

    pub fn take_observations(&mut self, observations: Vec<Observation>) {
        // What happened before a look ended is told before the look is.
        self.take_events();
        self.take_losses();
        let mut look = None;
        for observation in observations {
            if let Observation::Snapshot(snapshot) = &observation {
                look = Some((snapshot.started.time, snapshot.depth));
            }
            self.observe(observation);
        }
        let now = self.senses.now();
        let interests = self.ledger.interests();
        if let Some((started, depth)) = look {
            self.pacing.looked(started, depth, now.time);
            let is_needed = interests.ask_engines
                || self.senses.progress().has_new_engine
                || self.questions.need_all_engines();
            if self.pacing.take_turn_of_engines(started, is_needed) {
                let unserved = self.questions.need_unserved() || !self.ledger.leaks().is_empty();
                self.senses.ask_engines(&Wanted { ids: interests.ids, unserved, all_starts: false });
            }
            self.questions.looked(started, depth, now.time, is_needed);
            if let Some((total, history)) = self.senses.renew_quota().zip(self.followers.history.as_mut()) {
                history.note_over_quota(total, now);
            }
        }
        self.ledger_ports = interests.ports;
        self.aim_probes();
        self.senses.wake_for_exits(interests.pids);
        let digests = self.ledger.digests();
        self.saving.compare(digests, now.time);
        if let Some(reach) = self.reach.as_mut().filter(|_| self.ledger.has_looked()) {
            reach.take_round(&mut self.ledger, digests.ports, self.senses.servers_elsewhere(), now.time);
        }
        self.followers.each().for_each(|it| it.take_round(&self.ledger, digests, now));
        if self.ledger.has_looked() {
            self.reclaim_what_is_due();
        }
    }

    pub fn take_losses(&mut self) {
        let now = self.senses.now().time;
        let new = self.reach.as_mut().map(|reach| reach.take_losses(&self.ledger, now));
        new.into_iter()
            .filter(|new| !new.is_empty())
            .for_each(|new| self.observe(Observation::TurnedAway(new)));
    }

    pub fn take_followed(&mut self, followed: Followed) {
        self.observe(Observation::Followed(Box::new(followed)));
    }

    fn reclaim_what_is_due(&mut self) {
        let now = self.senses.now().time;
        let memory = self.reclaimer.automatic.memory.clone();
        let changes = self.reclaimer.decide(&self.ledger, now);
        if self.reclaimer.automatic.memory != memory {
            self.saving.save_by(now);
        }
        self.tell(&changes);
    }

    pub fn take_reclaim(&mut self, leak: Leak, act: Act) {
        let is_still_leaked = self.ledger.leaks().contains_key(&leak.ports());
        self.tell(&[Change::AutoReclaim(Box::new(AutoReclaim { leak, is_still_leaked, act }))]);
        self.reclaim_what_is_due();
    }

    /// After an attempt to deliver a call, which may have been the last for that call.
    pub fn take_attempt(&mut self, is_over: bool) {
        if is_over && self.saving.note_delivery(self.senses.now().time) {
            self.followers.notifier.queues.send();
        }
    }

    pub fn take_api_call(&mut self, called: Called) {
        let now = self.senses.now().time;
        if let Some(pods) = self.followers.cluster.as_mut().and_then(|cluster| cluster.take_call(called, now))
        {
            self.observe(Observation::Pods(pods));
        }
    }

    pub fn aim_probes(&mut self) {
        let watchers = &self.followers.watchers;
        let ports = self.ledger_ports.iter().copied().chain(watchers.wanted_ports());
        self.senses.wake_for_ports(ports, watchers.want_everything());
    }

    fn observe(&mut self, observation: Observation) {
        let changes = self.ledger.observe(observation, self.senses.now().time);
        let changes =
            Vec::from_iter(changes.into_iter().filter_map(|change| reporter(&self.ledger).change(change)));
        self.tell(&changes);
    }

    fn tell(&mut self, changes: &[Change]) {
        if !changes.is_empty() {
            let now = self.senses.now();
            self.followers.each().for_each(|it| it.take_changes(changes, &self.ledger, now));
        }
    }

    fn save_if_due(&mut self, now: Time) {
        self.saving.do_what_is_due(now, || {
            let unfinished = self.followers.notifier.unfinished();
            let state = State {
                ledger: reporter(&self.ledger).saved(),
                outbox: unfinished.outbox.clone(),
                automatic: self.reclaimer.automatic.memory.clone(),
            };
            (state, unfinished, self.ledger.digests())
        });
    }

    pub async fn save_at_last(&mut self) {
        let now = self.senses.now().time;
        self.saving.save_by(now);
        while self.saving.is_behind(now) {
            self.save_if_due(now);
            self.saving.writer.written().await;
        }
        if let Some(history) = self.followers.history.as_mut().filter(|_| self.ledger.has_looked()) {
            let (tell, written) = tokio::sync::oneshot::channel::<()>();
            history.write(&self.ledger, self.senses.now(), Some(Box::new(move || drop(tell))));
            let _ = written.await;
        }
    }
}
