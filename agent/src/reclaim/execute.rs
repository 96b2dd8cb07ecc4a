//! The only place where portleak changes anything on the host.

use std::time::Duration;

use anyhow::Result;

use super::veto::Veto;
use crate::model::{DeletedRule, Effect, Operation, Plan, Sign, Step};
use crate::sources::{clock, conntrack, nat, signals};

const MAX_STEPS: usize = 10_000;
/// A range has a rule for each port. They are deleted on one reading of the node for this long.
const ONE_READING_LASTS: Duration = Duration::from_millis(500);

pub enum Progress<'a> {
    Step(&'a Step, Result<Effect>),
    Vetoed(Sign),
}

/// Has the plans made anew and the veto asked before every step, and tells of each. A veto stops the whole
/// of its plan, and a step that fails stops everything.
pub fn carry_out(
    mut plan_anew: impl FnMut() -> Result<Vec<Plan>>,
    veto: &Veto,
    mut tell: impl FnMut(&Plan, Progress),
) -> Result<()> {
    let mut tried: Vec<Operation> = Vec::new();
    let mut vetoed = Vec::new();
    while tried.len() < MAX_STEPS {
        let plans = plan_anew()?;
        let is_new = |step: &&Step| !tried.iter().any(|old| old.same_as(&step.operation));
        let mut open = plans.iter().filter(|plan| !vetoed.contains(&(plan.ports, plan.owner.clone())));
        let Some(plan) = open.find(|plan| plan.steps.iter().any(|step| is_new(&step))) else { break };
        if let Some(sign) = veto.check(&[plan.intents()]).pop().flatten() {
            vetoed.push((plan.ports, plan.owner.clone()));
            tell(plan, Progress::Vetoed(sign));
            continue;
        }
        let checked = clock::now();
        let steps = Vec::from_iter(plan.steps.iter().filter(is_new));
        for (index, step) in steps.iter().enumerate() {
            let is_rule = matches!(step.operation, Operation::DeleteRule(_));
            if index > 0 && !(is_rule && clock::now() < checked + ONE_READING_LASTS) {
                break;
            }
            // Once a rule is gone no plan has its flows any more, so the two are one step.
            let its_flows = steps.iter().filter(|other| match (&step.operation, &other.operation) {
                (Operation::DeleteRule(rule), Operation::DeleteFlows(flows)) => rule.mapping == *flows,
                _ => false,
            });
            for step in [step].into_iter().chain(its_flows) {
                tried.push(step.operation.clone());
                let effect = perform(&step.operation);
                let has_failed = effect.is_err();
                tell(plan, Progress::Step(step, effect));
                if has_failed {
                    return Ok(());
                }
            }
        }
    }
    Ok(())
}

fn perform(operation: &Operation) -> Result<Effect> {
    Ok(match operation {
        Operation::DeleteRule(forward) => {
            let (removed, backup) = nat::remove(forward)?;
            Effect::DeletedRules(removed, backup)
        }
        Operation::DeleteFlows(mapping) => Effect::DeletedFlows(conntrack::delete(mapping)?),
        Operation::DeleteUntranslatedFlows(host) => {
            Effect::DeletedFlows(conntrack::delete_untranslated(*host)?)
        }
        Operation::EndProcess { key, .. } => Effect::Ended(signals::end_process(*key)?),
    })
}

/// Returns those that were still missing. The last to be deleted took the shared jump along, so it goes first.
pub fn put_back(rules: Vec<DeletedRule>) -> Result<Vec<DeletedRule>> {
    let present = nat::forwards()?;
    let mut restored = Vec::new();
    for rule in rules.into_iter().rev() {
        if !present.iter().any(|forward| forward.mapping.carries(&rule.mapping)) {
            nat::put_back(&rule.mapping, &rule.backup)?;
            restored.push(rule);
        }
    }
    Ok(restored)
}
