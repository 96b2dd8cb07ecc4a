//! What the automatic mode did, or why it did nothing, in words.

use super::advice::nothing_to_do;
use crate::model::text::count;
use crate::model::{
    Act, AutoOutcome, AutoPolicy, DeletedRule, Leak, Outcome, Owner, PastLeak, Port, Reclaimed, Stop,
};

/// It follows "automatic reclaim".
pub fn act_in_words(act: &Act) -> String {
    let reason = act.reason.as_deref().unwrap_or_default();
    let steps = act.steps.join("; ");
    match act.outcome {
        AutoOutcome::Done => format!("has freed it: {steps}"),
        AutoOutcome::Failed if steps.is_empty() => format!("has failed: {reason}"),
        AutoOutcome::Failed => format!("has failed: {reason}. Before that it {steps}"),
        AutoOutcome::Refused => format!("refuses: {reason}"),
        AutoOutcome::Stopped => format!("is stopped: {reason}"),
        AutoOutcome::PutBack => format!("was wrong to free it, because {reason}. It has {steps}"),
        AutoOutcome::DryRun => format!("is a dry run, and would {steps}"),
    }
}

/// For the log and the history.
pub fn act_as_record(act: &Act) -> String {
    format!("automatic reclaim {}", act_in_words(act))
}

pub fn summarise(report: &Reclaimed, ended: anyhow::Result<()>) -> Act {
    let steps = first_few(report.ports.iter().flat_map(|port| &port.done).map(|done| &done.what));
    let failure = report.ports.iter().find_map(|port| port.failure.clone());
    let remaining = report.ports.iter().flat_map(|port| &port.remaining).max_by_key(|claim| claim.state);
    let reason = match (ended, report.outcome) {
        (Err(error), _) => Some(format!("{error:#}")),
        (_, Outcome::Refused)
            if let Some(refusal) = report.ports.iter().find_map(|port| port.refusal.as_ref()) =>
        {
            return Act { outcome: AutoOutcome::Refused, reason: Some(refusal.reason.clone()), steps };
        }
        (_, Outcome::Done) if steps.is_empty() => {
            return Act::without_steps(AutoOutcome::Refused, "the leak had ended by itself".to_owned());
        }
        (_, Outcome::Done) => None,
        _ => failure.or_else(|| {
            Some(format!("the port is still taken: {}", remaining.map_or("", |claim| &claim.evidence)))
        }),
    };
    Act { outcome: if reason.is_some() { AutoOutcome::Failed } else { AutoOutcome::Done }, reason, steps }
}

pub fn first_few<'a>(steps: impl Iterator<Item = &'a String>) -> Vec<String> {
    steps.take(16).cloned().collect()
}

/// What the agent says when it has put back, or failed to put back, the rules of a leak that has ended.
pub fn put_back(
    past: &PastLeak,
    needed_by: &Owner,
    rules: &[DeletedRule],
    failure: Option<String>,
) -> (Leak, Act) {
    let port = Port { number: past.port, protocol: past.protocol };
    let leak = Leak {
        id: past.id.clone(),
        kind: past.kind,
        protocol: past.protocol,
        port: past.port,
        range: past.range,
        is_one_entry: false,
        since: past.since,
        owner: past.owner.clone(),
        owner_restarted: past.owner.as_ref().is_some_and(|owner| owner.id == needed_by.id),
        blocking: false,
        blocked: Vec::new(),
        misroutes_to: None,
        turned_away: 0,
        kept_down: Vec::new(),
        reclaims_at: None,
        claims: Vec::new(),
        remedy: nothing_to_do(port),
    };
    let need = format!("{needed_by} is alive and needs {}", count(rules.len(), "deleted rule"));
    let put_back = |rule: &DeletedRule| {
        format!(
            "put back the rule from {} to {}",
            rule.mapping.host_in_words(),
            rule.mapping.target_in_words()
        )
    };
    let act = match failure {
        None => Act {
            outcome: AutoOutcome::PutBack,
            reason: Some(need),
            steps: rules.iter().take(16).map(put_back).collect(),
        },
        Some(failure) => Act::without_steps(
            AutoOutcome::Failed,
            format!("{need}; {failure}. reclaim.log has the commands"),
        ),
    };
    (leak, act)
}

pub fn why_stopped(stop: Stop, policy: &AutoPolicy) -> String {
    let until = "It stays so for an hour, and until those leaks have been freed by hand";
    match stop {
        Stop::Paused => "it has been paused".to_owned(),
        Stop::ManyLeaks => {
            format!(
                "{} or more have leaked ports at once, or in quick succession. {until}",
                count(policy.breaker, "container")
            )
        }
        Stop::PortComesBack => format!("a port has leaked again after two attempts to free it. {until}"),
        Stop::RuleWasNeeded => {
            "it has deleted a rule that a live container needed. It stays so for an hour".to_owned()
        }
        Stop::Budget => format!("it has used its {} for this hour", count(policy.per_hour, "attempt")),
    }
}
