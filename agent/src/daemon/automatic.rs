//! Frees leaks without being asked. It does so on a thread that asks the agent as the command does.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio::sync::{mpsc, oneshot};

use super::answers;
use super::reclaiming::{self, News, Reclaiming};
use crate::ledger::Ledger;
use crate::model::{
    Act, Answer, Api, AutoOutcome, AutoReclaim, Backup, Change, DeletedRule, Forward, Health, Leak, Mode,
    Outcome, Owner, PastLeak, Plan, Problem, Query, Reclaimed, Stop, Subject, Time, planned,
};
use crate::reclaim::automatic::{Automatic, Due};
use crate::reclaim::execute;
use crate::reclaim::veto::Veto;
use crate::report;
use crate::report::automatic::{self as words, first_few, summarise};
use crate::serve::control::{Command, Deed};
use crate::sources::clock;

/// The rest wait for the next look.
const MAX_DECISIONS_AT_ONCE: usize = 16;

/// What its thread works with.
#[derive(Clone)]
pub struct Means {
    pub pause_file: PathBuf,
    pub state_dir: PathBuf,
    pub engines: Vec<(Api, String)>,
    pub agent: mpsc::Sender<Command>,
}

pub struct AutoReclaimer {
    pub automatic: Automatic,
    means: Means,
    attempt: Option<oneshot::Receiver<Ended>>,
}

/// What the thread has come to. Each has the leak as it was before.
enum Ended {
    Acted(Leak, Act, Vec<DeletedRule>),
    /// The veto has stopped it before its first step.
    Vetoed(Leak, Act),
    DryRun(Leak, Act),
    /// `None` if the rules were back already.
    PutBack(Option<(Leak, Act)>),
}

/// A file that may be there, and cannot be looked at, pauses it too.
fn is_paused(file: &Path) -> bool {
    std::fs::metadata(file).map_or_else(|error| error.kind() != ErrorKind::NotFound, |_| true)
}

impl AutoReclaimer {
    pub fn new(automatic: Automatic, means: Means) -> Self {
        Self { automatic, means, attempt: None }
    }

    pub fn is_on(&self) -> bool {
        !self.automatic.policy.modes.is_empty()
    }

    pub fn stop(&self) -> Option<Stop> {
        self.automatic.stop(is_paused(&self.means.pause_file))
    }

    pub fn health(&self) -> Option<Health> {
        let policy = &self.automatic.policy;
        let modes = Vec::from_iter(
            policy.modes.iter().map(|(kind, mode)| format!("{}={}", kind.name(), mode.name())),
        );
        let outcome = match self.is_on().then(|| self.stop())? {
            None => Ok(modes.join(", ")),
            Some(Stop::Paused) => {
                Ok(format!("it is paused, for as long as {} is there", self.means.pause_file.display()))
            }
            Some(stop) => Err(Problem::new(
                format!("it is stopped: {}", words::why_stopped(stop, policy)),
                "see portleak scan, and free what you can with portleak reclaim --all",
            )),
        };
        Some(Health::new("auto_reclaim", outcome))
    }

    /// Tells of each of these leaks when its delay ends, if nothing that is known now would stop the attempt.
    pub fn foretell(&self, ledger: &Ledger, leaks: &mut [Leak]) {
        let is_free_to_act = self.is_on() && self.stop().is_none();
        for leak in leaks.iter_mut().filter(|leak| is_free_to_act && leak.remedy.reclaimable) {
            leak.reclaims_at =
                self.automatic.acts_at(ledger, leak.ports()).map(|time| ledger.now().at(time).timestamp());
        }
    }

    /// After each look. Returns what is settled without an attempt.
    pub fn decide(&mut self, ledger: &Ledger, now: Time) -> Vec<Change> {
        let mut changes = Vec::new();
        if !self.is_on() {
            return changes;
        }
        self.automatic.follow(ledger, now);
        if self.attempt.is_some() {
            return changes;
        } else if let Some((container, rules)) = self.automatic.take_needed(ledger) {
            // Neither a pause nor the breaker stops this, since it undoes the agent's own work.
            let state_dir = self.means.state_dir.clone();
            self.start(move || Ended::PutBack(put_back(&container, rules, &state_dir)));
            return changes;
        }
        self.automatic.resume_unless(|| is_paused(&self.means.pause_file));
        for _ in 0..MAX_DECISIONS_AT_ONCE {
            let Some(due) = self.automatic.take_due(ledger) else { break };
            changes.extend(self.decide_one(due, ledger, now));
            if self.attempt.is_some() {
                break;
            }
        }
        changes
    }

    fn decide_one(&mut self, Due { ports, mode }: Due, ledger: &Ledger, now: Time) -> Option<Change> {
        let leak = report::for_later(answers::reporter(ledger).leak_on(ports)?);
        let (subject, automatic) = (Subject::Port(leak.key().into()), Some(self.automatic.kinds(mode)));
        let query = Query::Plan { subject, begun: vec![ports], automatic };
        // The thread asks again, and gets a full look for that.
        let Answer::Plans { node, plans } = answers::answer(ledger, &query, Time::ANY) else { return None };
        let plan = plans.first()?.clone();
        let stop = self.stop().filter(|_| plan.refusal.is_none());
        let veto = Veto::automatic(&self.means.engines, mode == Mode::On);
        let act = match (&plan.refusal, stop, mode) {
            (Some(refusal), ..) => Act::without_steps(AutoOutcome::Refused, refusal.reason.clone()),
            (_, Some(stop), _) => {
                Act::without_steps(AutoOutcome::Stopped, words::why_stopped(stop, &self.automatic.policy))
            }
            (.., Mode::On) => {
                self.automatic.note_attempt(ports, now);
                self.start_freeing(leak, query, veto, planned(node, &plans));
                return None;
            }
            _ => {
                self.start(move || Ended::DryRun(leak, dry_run(&veto, plan)));
                return None;
            }
        };
        let is_news = self.automatic.is_news(ports, act.outcome, stop);
        is_news.then(|| Change::AutoReclaim(Box::new(AutoReclaim { leak, is_still_leaked: true, act })))
    }

    fn start(&mut self, work: impl FnOnce() -> Ended + Send + 'static) {
        let (sender, ended) = oneshot::channel();
        let thread = std::thread::Builder::new().name("portleak-reclaim".into());
        let _ = thread.spawn(move || sender.send(work()).is_ok());
        self.attempt = Some(ended);
    }

    fn start_freeing(&mut self, mut leak: Leak, query: Query, veto: Veto, report: Reclaimed) {
        let Means { agent, pause_file, state_dir, .. } = self.means.clone();
        let starts = self.automatic.policy.starts;
        self.start(move || {
            let mut ask = |query: &Query| -> Result<Answer> {
                let (reply, answer) = oneshot::channel();
                let _ = agent.blocking_send(Command::Ask(query.clone(), reply));
                let answer = answer.blocking_recv().context("the agent is stopping")?;
                ensure!(!is_paused(&pause_file), "it has been paused");
                Ok(Arc::unwrap_or_clone(answer))
            };
            let mut tell = |deed: Deed, news: News| {
                let mut level = log::Level::Info;
                if let News::Vetoed(sign) = news {
                    level = log::Level::Warn;
                    let _ = agent.blocking_send(Command::Vetoed(sign));
                }
                log::log!(level, "automatic reclaim: {}: {}", deed.ports, deed.what);
            };
            let mut work = Reclaiming::new(report);
            let ended = reclaiming::carry_out(&mut ask, &query, &veto, &mut work, &state_dir, &mut tell);
            let Reclaiming { mut report, deleted, .. } = work;
            if starts && ended.is_ok() {
                reclaiming::start_kept_down(&mut report, &state_dir, &mut tell);
            }
            leak.kept_down = report.ports.iter().flat_map(|port| port.kept_down.clone()).collect();
            let act = summarise(&report, ended);
            if report.outcome == Outcome::Refused && act.steps.is_empty() {
                return Ended::Vetoed(leak, act);
            }
            let deleted = deleted_rules(&leak, deleted);
            Ended::Acted(leak, act, deleted)
        });
    }

    /// Waits for the thread to end, and returns what is news. Cancelling it loses nothing.
    pub async fn ended(&mut self) -> Option<(Leak, Act)> {
        let Some(attempt) = &mut self.attempt else { return std::future::pending().await };
        let ended = attempt.await;
        self.attempt = None;
        let (leak, act) =
            match ended.inspect_err(|_| log::error!("automatic reclaim: its thread has ended")).ok()? {
                Ended::Acted(leak, act, deleted) => {
                    self.automatic.note_deleted(deleted);
                    return Some((leak, act));
                }
                Ended::PutBack(told) => {
                    return told.inspect(|_| self.automatic.trip_for_needed_rule(clock::now()));
                }
                Ended::Vetoed(leak, act) => {
                    self.automatic.take_back_attempt();
                    (leak, act)
                }
                Ended::DryRun(leak, act) => (leak, act),
            };
        self.automatic.is_news(leak.ports(), act.outcome, None).then_some((leak, act))
    }
}

fn dry_run(veto: &Veto, plan: Plan) -> Act {
    let mut plans = [plan];
    reclaiming::vet(veto, &mut plans);
    let [plan] = plans;
    let steps = first_few(plan.steps.iter().map(|step| &step.action));
    match plan.refusal {
        Some(refusal) => Act::without_steps(AutoOutcome::Refused, refusal.reason),
        None => Act { outcome: AutoOutcome::DryRun, reason: None, steps },
    }
}

fn deleted_rules(leak: &Leak, deleted: Vec<(Forward, Backup)>) -> Vec<DeletedRule> {
    let now = clock::moment();
    let past = PastLeak {
        id: leak.id.clone(),
        kind: leak.kind,
        protocol: leak.protocol,
        port: leak.port,
        range: leak.range,
        owner: leak.owner.clone(),
        since: leak.since,
        until: now.timestamp(),
    };
    let keep = |(Forward { mapping, rule, .. }, backup): (Forward, Backup)| DeletedRule {
        at: now.time,
        leak: past.clone(),
        mapping,
        mark: rule.owner.clone(),
        backup,
        needed_since: None,
    };
    deleted.into_iter().filter(|(_, backup)| !backup.is_empty()).map(keep).collect()
}

fn put_back(container: &Owner, rules: Vec<DeletedRule>, state_dir: &Path) -> Option<(Leak, Act)> {
    let past = rules.first()?.leak.clone();
    let (leak, act) = match execute::put_back(rules.clone()) {
        Ok(restored) if restored.is_empty() => return None,
        Ok(restored) => words::put_back(&past, container, &restored, None),
        Err(error) => words::put_back(&past, container, &rules, Some(format!("{error:#}"))),
    };
    let what = words::act_as_record(&act);
    log::warn!("{}: {what}", leak.ports());
    reclaiming::journal(state_dir, leak.ports(), &what);
    Some((leak, act))
}
