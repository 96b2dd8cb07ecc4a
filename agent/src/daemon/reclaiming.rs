//! Carries plans out and checks the result, for the command and the automatic mode alike.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::answers::mismatch;
use crate::model::{
    Answer, Backup, ClaimReport, Detail, Done, Effect, Forward, Operation, Outcome, Plan, PortIndex,
    PortRange, PortReport, Query, Reclaimed, Sign, SignKind, text,
};
use crate::reclaim::execute::{self, Progress};
use crate::reclaim::start;
use crate::reclaim::veto::Veto;
use crate::report::{self, advice};
use crate::serve::control::Deed;
use crate::sources::clock;
use crate::store::state;

/// A socket closes a moment after the last of its holders has died.
const TIME_TO_CLEAR: Duration = Duration::from_secs(3);
/// An engine that was waiting for its proxy to end then finishes the teardown.
const TIME_FOR_ENGINE: Duration = Duration::from_secs(15);

/// Each answer comes from a look that began after the question.
pub type Ask<'a> = &'a mut dyn FnMut(&Query) -> Result<Answer>;

pub fn plans(ask: Ask, query: &Query) -> Result<(String, Vec<Plan>)> {
    match ask(query)? {
        Answer::Plans { node, plans } => Ok((node, plans)),
        _ => Err(mismatch()),
    }
}

/// What a [`Deed`] is about.
pub enum News<'a> {
    Done(&'a Done),
    Failed,
    Vetoed(SignKind),
}

/// Puts a refusal in place of each plan that the veto stops.
pub fn vet(veto: &Veto, plans: &mut [Plan]) -> Vec<Option<SignKind>> {
    let signs = veto.check(&Vec::from_iter(plans.iter().map(Plan::intents)));
    for (plan, sign) in plans.iter_mut().zip(&signs) {
        if let Some(sign) = sign {
            plan.refusal = Some(report::veto::refusal(sign, plan.port));
            plan.steps.clear();
        }
    }
    signs.iter().map(|sign| sign.as_ref().map(Sign::kind)).collect()
}

pub fn journal(state_dir: &Path, ports: PortRange, what: &str) {
    if let Err(error) = state::journal(state_dir, &text::plain(&format!("{ports}: {what}"))) {
        log::warn!("cannot add to reclaim.log in {}: {error}", state_dir.display());
    }
}

/// A report that is being filled in.
pub struct Reclaiming {
    pub report: Reclaimed,
    /// The rules that were deleted, each with its copy.
    pub deleted: Vec<(Forward, Backup)>,
    /// Where each port and each range is in the report.
    places: BTreeMap<PortRange, usize>,
}

impl Reclaiming {
    pub fn new(report: Reclaimed) -> Self {
        let mut places = BTreeMap::new();
        for (at, one) in report.ports.iter().enumerate() {
            places.entry(PortRange::new(one.protocol, one.port, one.port)).or_insert(at);
            places.entry(one.ports()).or_insert(at);
        }
        Self { report, deleted: Vec::new(), places }
    }

    fn port(&mut self, plan: &Plan) -> &mut PortReport {
        let names = [plan.port.into(), plan.ports];
        let known = names.iter().filter_map(|ports| self.places.get(ports)).min().copied();
        let at = known.unwrap_or(self.report.ports.len());
        if known.is_none() {
            self.places.extend(names.map(|ports| (ports, at)));
            self.report.ports.push(plan.report());
        }
        &mut self.report.ports[at]
    }
}

/// Each step, the failure of one and each veto go to `reclaim.log` and then to `tell`.
pub fn carry_out(
    ask: Ask,
    query: &Query,
    veto: &Veto,
    work: &mut Reclaiming,
    state_dir: &Path,
    tell: &mut dyn FnMut(Deed, News),
) -> Result<()> {
    let mut record = |plan: &Plan, what: String, news: News| {
        journal(state_dir, plan.ports, &what);
        tell(Deed { ports: plan.ports, owner: plan.owner.clone(), what }, news);
    };
    let take = |plan: &Plan, progress: Progress| match progress {
        Progress::Step(step, Ok(effect)) => {
            work.port(plan).kept_down.clone_from(&plan.kept_down);
            for done in advice::done(&step.operation, &effect) {
                let undo =
                    done.restore_command.as_ref().map(|command| format!("; to put it back: {command}"));
                record(plan, done.what.clone() + &undo.unwrap_or_default(), News::Done(&done));
                work.port(plan).done.push(done);
            }
            if let (Operation::DeleteRule(rule), Effect::DeletedRules(_, backup)) = (&step.operation, effect)
            {
                work.deleted.push((rule.clone(), backup));
            }
        }
        Progress::Step(step, Err(error)) => {
            let failure = work.port(plan).failure.insert(format!("cannot {}: {error:#}", step.action));
            record(plan, failure.clone(), News::Failed);
        }
        Progress::Vetoed(sign) => {
            let refusal = report::veto::refusal(&sign, plan.port);
            let stopped = format!("stopped, because {}", refusal.reason);
            record(plan, stopped.clone(), News::Vetoed(sign.kind()));
            let port = work.port(plan);
            port.sign = Some(sign.kind());
            if port.done.is_empty() {
                port.refusal = Some(refusal);
                port.steps.clear();
                work.report.outcome = Outcome::Refused;
            } else {
                port.failure = Some(stopped);
            }
        }
    };
    execute::carry_out(|| Ok(plans(ask, query)?.1), veto, take)?;
    match work.report.ports.iter().all(|port| port.refusal.is_some()) {
        true => Ok(()),
        false => check(ask, query, work),
    }
}

/// On each port that is free now, starts the container that has failed on it last. A second would only fail again.
pub fn start_kept_down(report: &mut Reclaimed, state_dir: &Path, tell: &mut dyn FnMut(Deed, News)) {
    let is_free =
        |port: &&mut PortReport| !port.done.is_empty() && port.failure.is_none() && port.remaining.is_empty();
    for port in report.ports.iter_mut().filter(is_free) {
        let Some(at) = port.kept_down.iter().position(|it| it.start_command.is_some()) else { continue };
        let container = port.kept_down[at].container.clone();
        let started =
            start::start(&port.kept_down[at]).map_err(|error| format!("cannot start {container}: {error:#}"));
        let done = Done {
            what: started.clone().err().unwrap_or(format!("started {container}")),
            restore_command: None,
        };
        journal(state_dir, port.ports(), &done.what);
        let deed = Deed { ports: port.ports(), owner: Some(container), what: done.what.clone() };
        tell(deed, if started.is_ok() { News::Done(&done) } else { News::Failed });
        if started.is_ok() {
            port.kept_down.remove(at);
            port.done.push(done);
            port.has_started = true;
        } else {
            port.failure = Some(done.what);
            report.outcome = Outcome::Failed;
        }
    }
}

/// Looks at what takes each port now. A leak on another address or of another owner is not ours to clear.
fn check(ask: Ask, query: &Query, work: &mut Reclaiming) -> Result<()> {
    let began = clock::now();
    let uncleared = loop {
        let (_, mut fresh) = plans(ask, query)?;
        fresh.retain(|plan| {
            (plan.leaked || (plan.broken && plan.refusal.is_none())) && work.port(plan).refusal.is_none()
        });
        let Answer::Ports(now) = ask(&Query::Ports { patterns: Vec::new(), detail: Detail::Usual })? else {
            return Err(mismatch());
        };
        let taken: PortIndex<usize> = now.ports.iter().map(ClaimReport::ports).zip(0..).collect();
        for port in &mut work.report.ports {
            let places = BTreeSet::from_iter(port.ports().each().flat_map(|one| taken.on(one)));
            port.remaining = places.into_iter().map(|at| now.ports[*at].clone()).collect();
        }
        let is_reserved = work.report.ports.iter().any(PortReport::is_reserved);
        let limit = began + if is_reserved { TIME_FOR_ENGINE } else { TIME_TO_CLEAR };
        if (fresh.is_empty() && !is_reserved) || clock::now() > limit {
            break fresh;
        }
        std::thread::sleep(Duration::from_millis(250));
    };
    let is_cleared = uncleared.is_empty() && !work.report.ports.iter().any(PortReport::is_reserved);
    for plan in uncleared {
        let port = work.port(&plan);
        let stopped = plan.refusal.map(|refusal| format!("stopped, because {}", refusal.reason));
        let is_back = plan.broken.then(|| "flows still pass the rule by".to_owned());
        port.failure = port.failure.take().or(stopped).or(is_back);
    }
    let has_failed = work.report.ports.iter().any(|port| port.failure.is_some());
    work.report.outcome = match work.report.outcome {
        _ if !is_cleared => Outcome::Failed,
        Outcome::Planned if has_failed => Outcome::Failed,
        Outcome::Planned => Outcome::Done,
        refused => refused,
    };
    Ok(())
}
