//! With `start`, the only place where portleak changes anything on the host.

use std::collections::BTreeSet;

use anyhow::Result;

use super::veto::Veto;
use crate::model::{DeletedRule, Effect, Forward, Object, Operation, OperationKey, Plan, Sign, Step};
use crate::sources::{conntrack, knock, nat, signals};

/// Each has a look of its own.
const MAX_ROUNDS: usize = 10_000;

pub enum Progress<'a> {
    Step(&'a Step, Result<Effect>),
    Vetoed(Sign),
}

/// Has the plans made anew and the veto asked before every step, and tells of each. The deletion of many
/// rules is one step. A veto stops the whole of its plan, and a step that fails stops everything.
pub fn carry_out(
    mut plan_anew: impl FnMut() -> Result<Vec<Plan>>,
    veto: &Veto,
    mut tell: impl FnMut(&Plan, Progress),
) -> Result<()> {
    let (mut tried, mut vetoed) = (BTreeSet::new(), BTreeSet::new());
    let name = |plan: &Plan| (plan.ports, plan.owner.as_ref().map(|owner| owner.id.clone()));
    for _ in 0..MAX_ROUNDS {
        let plans = plan_anew()?;
        let round = next_round(plans.iter().filter(|plan| !vetoed.contains(&name(plan))), &tried);
        if round.is_empty() {
            break;
        }
        let signs = veto.check(&Vec::from_iter(round.iter().map(|(plan, _)| plan.intents())));
        let mut allowed = Vec::new();
        for ((plan, steps), sign) in round.into_iter().zip(signs) {
            match sign {
                Some(sign) => {
                    vetoed.insert(name(plan));
                    tell(plan, Progress::Vetoed(sign));
                }
                None => allowed.extend(steps.into_iter().map(|step| (plan, step))),
            }
        }
        allowed.retain(|(_, step)| tried.insert(step.operation.key()));
        if !take_steps(&allowed, veto.is_automatic, &mut tell) {
            break;
        }
    }
    Ok(())
}

fn rule_of(step: &Step) -> Option<&Forward> {
    if let Operation::DeleteRule(rule) = &step.operation { Some(rule) } else { None }
}

/// The rules of as many plans as the veto can test at once, or else the next step of one plan.
fn next_round<'a>(
    plans: impl Iterator<Item = &'a Plan>,
    tried: &BTreeSet<OperationKey>,
) -> Vec<(&'a Plan, Vec<&'a Step>)> {
    let (mut round, mut targets) = (Vec::new(), BTreeSet::new());
    for plan in plans {
        let mut steps =
            Vec::from_iter(plan.steps.iter().filter(|step| !tried.contains(&step.operation.key())));
        let rules = BTreeSet::from_iter(steps.iter().filter_map(|step| Some(rule_of(step)?.mapping)));
        if rules.is_empty() {
            if round.is_empty() && !steps.is_empty() {
                return vec![(plan, vec![steps[0]])];
            }
            continue;
        }
        let own = plan
            .intents()
            .into_iter()
            .filter_map(|it| if let Object::Traffic(it) = it.object { Some(it.target) } else { None });
        targets.extend(own);
        if targets.len() > knock::MAX_TARGETS && !round.is_empty() {
            break;
        }
        // Once a rule is gone no plan has its flows any more, so the two go together.
        steps.retain(|step| match &step.operation {
            Operation::DeleteRule(_) => true,
            Operation::DeleteFlows(flows) => rules.contains(flows),
            _ => false,
        });
        round.push((plan, steps));
    }
    round
}

/// Returns whether all have worked. Only the agent keeps copies, since only it puts rules back.
fn take_steps(steps: &[(&Plan, &Step)], keeps_copies: bool, tell: &mut impl FnMut(&Plan, Progress)) -> bool {
    let rules = Vec::from_iter(steps.iter().filter_map(|(_, step)| rule_of(step)));
    let mut deletions = nat::remove(&rules, keeps_copies).into_iter();
    let mut failed = BTreeSet::new();
    for (plan, step) in steps {
        let effect = match &step.operation {
            Operation::DeleteRule(_) => {
                let Some(deleted) = deletions.next() else { continue };
                deleted.map(|(removed, backup)| Effect::DeletedRules(removed, backup))
            }
            _ if failed.contains(&plan.ports) => continue,
            Operation::DeleteFlows(mapping) => conntrack::delete(mapping).map(Effect::DeletedFlows),
            Operation::DeleteUntranslatedFlows(host) => {
                conntrack::delete_untranslated(*host).map(Effect::DeletedFlows)
            }
            Operation::EndProcess { key, .. } => signals::end_process(*key).map(Effect::Ended),
        };
        failed.extend(effect.is_err().then_some(plan.ports));
        tell(plan, Progress::Step(step, effect));
    }
    failed.is_empty()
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
