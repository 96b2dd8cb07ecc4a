//! `portleak reclaim`. The ledger makes the plan, and makes it anew before every step.

mod act;
pub mod report;

use std::time::Duration;

use anyhow::Result;
pub use report::Reclaimed;

use self::report::{Done, Outcome};
use super::Exit;
use super::args::{Format, Reclaim};
use super::judge::{Judge, mismatch};
use super::screen::{self, Screen};
use crate::model::{Answer, Operation, Plan, Query, Refusal, Subject};
use crate::settings::Settings;
use crate::sources::clock;

/// A socket closes a moment after the last of its holders has died.
const TIME_TO_CLEAR: Duration = Duration::from_secs(3);
const MAX_STEPS: usize = 10_000;

pub fn run(settings: &Settings, args: Reclaim) -> Result<Exit> {
    let subject = args.port.map_or(Subject::Container(args.owner.unwrap_or_default()), Subject::Port);
    let mut judge = Judge::new(settings);
    let (node, mut plans) = plans(&mut judge, &subject)?;
    if args.yes && !settings.may_reclaim {
        plans.iter_mut().filter(|plan| plan.refusal.is_none()).for_each(switch_off);
    }
    let mut report = Reclaimed::new(node, &plans);
    let (mut screen, is_text) = (Screen::new(), args.common.output == Format::Text);
    if is_text {
        report.show_plans(&mut screen, &subject, args.yes);
        screen.flush()?;
    }
    if args.yes && plans.iter().any(|plan| plan.refusal.is_none()) {
        carry_out(settings, &mut judge, &subject, &mut report, |done| {
            if is_text {
                report::show_done(&mut screen, done);
                let _ = screen.flush();
            }
        })?;
        check(&mut judge, &subject, &mut report)?;
        if is_text {
            report.show_result(&mut screen);
            screen.flush()?;
        }
    }
    if !is_text {
        screen::print_json(&report)?;
    }
    Ok(if matches!(report.outcome, Outcome::Planned | Outcome::Done) { Exit::Fine } else { Exit::Trouble })
}

fn plans(judge: &mut Judge, subject: &Subject) -> Result<(String, Vec<Plan>)> {
    match judge.ask(&Query::Plan(subject.clone()))? {
        Answer::Plans { node, plans } => Ok((node, plans)),
        _ => Err(mismatch()),
    }
}

fn switch_off(plan: &mut Plan) {
    plan.refusal = Some(Refusal {
        reason: "reclaim is disabled here, by the chart's reclaim.enabled or the setting reclaim".to_owned(),
        instead: "Enable it, or run this on the node".to_owned(),
        commands: plan.steps.drain(..).flat_map(|step| step.commands).collect(),
        would_stop: None,
    });
}

fn carry_out(
    settings: &Settings,
    judge: &mut Judge,
    subject: &Subject,
    report: &mut Reclaimed,
    mut show: impl FnMut(&Done),
) -> Result<()> {
    let mut tried: Vec<Operation> = Vec::new();
    while tried.len() < MAX_STEPS {
        let (_, fresh) = plans(judge, subject)?;
        let is_new = |operation: &Operation| !tried.iter().any(|old| old.same_as(operation));
        let next = fresh
            .iter()
            .find_map(|plan| Some((plan, plan.steps.iter().find(|step| is_new(&step.operation))?)));
        let Some((plan, step)) = next else {
            for plan in fresh.iter().filter(|plan| plan.leaked) {
                let port = report.port(plan);
                let refused_since = plan.refusal.as_ref().filter(|_| port.refusal.is_none());
                port.failure = refused_since.map(|refusal| format!("stopped, because {}", refusal.reason));
            }
            break;
        };
        // Once a rule is gone no plan has its flows any more, so the two are one step.
        let its_flows = plan.steps.iter().filter(|other| {
            matches!((&step.operation, &other.operation), (Operation::DeleteRule(rule), Operation::DeleteFlows(flows)) if rule.mapping == *flows)
        });
        for step in [step].into_iter().chain(its_flows) {
            tried.push(step.operation.clone());
            match act::perform(settings, plan.port, step) {
                Ok(done) => report.port(plan).done.extend(done.into_iter().inspect(&mut show)),
                Err(error) => {
                    report.port(plan).failure = Some(format!("cannot {}: {error:#}", step.action));
                    return Ok(());
                }
            }
        }
    }
    Ok(())
}

/// Looks at what takes each port now. A leak on another address or of another owner is not ours to clear.
fn check(judge: &mut Judge, subject: &Subject, report: &mut Reclaimed) -> Result<()> {
    let limit = clock::now() + TIME_TO_CLEAR;
    let is_cleared = loop {
        let (_, fresh) = plans(judge, subject)?;
        let is_cleared = !fresh.iter().any(|plan| plan.leaked && report.port(plan).refusal.is_none());
        if is_cleared || clock::now() > limit {
            break is_cleared;
        }
        std::thread::sleep(Duration::from_millis(250));
    };
    let Answer::Ports(now) = judge.ask(&Query::Ports)? else { return Err(mismatch()) };
    for port in &mut report.ports {
        let on_port =
            now.ports.iter().filter(|claim| (claim.port, claim.protocol) == (port.port, port.protocol));
        port.remaining = on_port.cloned().collect();
    }
    let has_failed = report.ports.iter().any(|port| port.failure.is_some());
    report.outcome = match report.outcome {
        _ if !is_cleared => Outcome::Failed,
        Outcome::Planned if has_failed => Outcome::Failed,
        Outcome::Planned => Outcome::Done,
        refused => refused,
    };
    Ok(())
}
