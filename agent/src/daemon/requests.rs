//! What the agent is asked for, over the control socket and HTTP.

use std::sync::Arc;

use super::agent::{Agent, Followers};
use super::answers::{answer, reporter};
use super::history::History;
use super::reach::ReachWatch;
use super::senses::{Costs, Senses};
use crate::logging;
use crate::model::{Answer, Depth, Explanation, Health, Moment, Query, Scan};
use crate::notify::kubernetes::Cluster;
use crate::serve::control::{Command, Deed, VERSION};
use crate::serve::http::{Page, PageRequest};
use crate::serve::metrics::Scrape;
use crate::sources::observer;

impl<S: Senses> Agent<S> {
    pub fn take_command(&mut self, command: Command) {
        let now = self.senses.now();
        match command {
            Command::Ask(query, reply) => {
                if query == Query::Health {
                    self.saving.save_by(now.time);
                    self.followers.each().for_each(|it| it.prove(&self.ledger, now));
                }
                if let (Some(reach), Query::History) = (&mut self.reach, &query) {
                    reach.hurry();
                }
                self.questions.add(query, reply, now.time);
            }
            Command::Watch(subscriber, subscribed) => {
                self.followers.watchers.add(subscriber);
                self.aim_probes();
                let _ = subscribed.send(());
            }
            Command::Reclaimed(Deed { ports, owner, what }) => {
                if let Some(history) = &mut self.followers.history {
                    history.recorder.note_reclaim(ports, owner, what, now);
                }
            }
            Command::Vetoed(sign) => self.followers.counters.count_veto(sign),
            Command::Unwatch => {
                self.followers.watchers.forget_departed();
                self.aim_probes();
            }
        }
    }

    pub(super) fn answer_questions(&mut self, now: Moment) {
        let progress = self.senses.progress();
        let is_calling = self.followers.cluster.as_ref().is_some_and(Cluster::is_calling);
        let expects_more = self.questions.next_due().is_some()
            && (progress.expects_engines
                || self.saving.is_behind(now.time)
                || (is_calling && self.questions.has(&Query::Health))
                || (self.questions.has(&Query::History)
                    && self.reach.as_ref().is_some_and(ReachWatch::is_behind))
                || self.ledger.extras(now.time).depth == Depth::Full);
        let claims = self.ledger.count_claims();
        while let Some(question) =
            self.questions.take_ready(now.time, expects_more, progress.is_stuck, claims)
        {
            let mut answer = answer(&self.ledger, &question.query, observer::fresh_since(question.asked));
            match &mut answer {
                Answer::Health { sources, .. } => sources.extend(self.own_health()),
                Answer::Scan(Scan { leaks, .. }) | Answer::Why(Explanation { leaks, .. }, _) => {
                    self.reclaimer.foretell(&self.ledger, leaks);
                }
                _ => {}
            }
            match (&mut self.followers.history, answer) {
                (Some(history), Answer::History(_)) if history.writer.has_begun() => {
                    let answer = Arc::new(Answer::History(Some(history.directory.clone())));
                    history.write(
                        &self.ledger,
                        now,
                        Some(Box::new(move || drop(question.reply.send(answer)))),
                    );
                }
                (_, answer) => self.questions.reply(question, answer),
            }
        }
    }

    fn own_health(&self) -> Vec<Health> {
        let Followers { history, cluster, notifier, .. } = &self.followers;
        let mut all = vec![self.saving.writer.health(), History::health(history.as_ref())];
        all.extend(self.reclaimer.health());
        all.extend(cluster.iter().flat_map(Cluster::health));
        all.extend(notifier.queues.health());
        all
    }

    pub fn serve_page(&mut self, PageRequest { page, reply }: PageRequest) {
        if reply.is_closed() {
            return;
        }
        if matches!(page, Page::Metrics) {
            self.take_losses();
        }
        let _ = reply.send(match page {
            Page::Readiness if !self.ledger.has_looked() => Err("the first look has not ended yet"),
            Page::Health | Page::Readiness => Ok("ok\n".to_owned()),
            Page::Metrics => Ok(self.scrape().render()),
        });
    }

    fn scrape(&self) -> Scrape<'_> {
        let Followers { counters, history, cluster, notifier, .. } = &self.followers;
        let Costs { events, last_look_took, usage } = self.senses.costs();
        Scrape {
            gauges: reporter(&self.ledger).gauges(),
            counters,
            events,
            webhooks: notifier.queues.tally,
            kubernetes: cluster.as_ref().map(Cluster::tally),
            auto_reclaim: self.reclaimer.is_on().then(|| self.reclaimer.stop()),
            is_history_written: history.as_ref().map(|history| history.writer.failure().is_none()),
            last_look_took,
            usage,
            is_state_saved: self.saving.writer.is_saved(),
            log_lines_dropped: logging::lines_dropped(),
            version: VERSION,
        }
    }
}
