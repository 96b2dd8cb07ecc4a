//! Deletes stale forwards' rules, from a fresh read that nothing can overtake, and puts them back.

use std::io;

use crate::model::ruleset::{Action, Family, IPTABLES_TABLE, Table, TableId};
use crate::model::{Backup, Forward, KernelRule, Mapping, Removed};
use crate::path::forwards::plan::{Planner, Step};
use crate::sources::netfilter::legacy::{self, Legacy};
use crate::sources::netfilter::nftables::kernel::{Deletion, Nftables};
use crate::sources::netfilter::{explain, nftables, retrying};

type Deleted = (Vec<Removed>, Backup);

/// For each forward, what has become of it so far.
type Outcomes = Vec<Option<io::Result<Deleted>>>;

/// A transaction has to fit the socket's buffer, and the kernel finds a rule by walking its chain.
const RULES_PER_COMMIT: usize = 256;

/// Deletes the rule behind each forward, and its companions that no other rule needs. Nothing is
/// returned for one that is already gone. The restore commands of each work in the order given.
pub fn remove(forwards: &[&Forward], keeps_copies: bool) -> Vec<anyhow::Result<Deleted>> {
    let mut outcomes: Outcomes = forwards.iter().map(|_| None).collect();
    let mut attempt = || {
        retrying(|| from_nftables(forwards, keeps_copies, &mut outcomes))?;
        Family::ALL
            .into_iter()
            .try_for_each(|family| retrying(|| from_legacy(family, forwards, &mut outcomes)))
    };
    let failure = if forwards.is_empty() { None } else { attempt().err() };
    let tell = |(forward, outcome): (&&Forward, Option<io::Result<Deleted>>)| {
        let fail = |error: &io::Error| {
            Err(explain(&format!("delete the rule in {}", forward.rule.place), error).into())
        };
        match outcome {
            Some(outcome) => outcome.or_else(|error| fail(&error)),
            None => failure.as_ref().map_or(Ok(Deleted::default()), fail),
        }
    };
    forwards.iter().zip(outcomes).map(tell).collect()
}

/// The steps for those of the open forwards that the table has, each with the forward's position.
fn plans<'a>(
    table: &'a Table,
    forwards: &[&Forward],
    outcomes: &mut Outcomes,
) -> io::Result<Vec<(usize, Vec<Step<'a>>)>> {
    let mut planner = Planner::new(table)?;
    let mut plans = Vec::new();
    for (at, (forward, outcome)) in forwards.iter().zip(outcomes).enumerate().filter(|(_, it)| it.1.is_none())
    {
        match planner.plan(forward) {
            Ok(steps) if steps.is_empty() => {}
            Ok(steps) => plans.push((at, steps)),
            Err(error) => *outcome = Some(Err(error)),
        }
    }
    Ok(plans)
}

fn done(steps: &[Step], backup: Backup) -> Option<io::Result<Deleted>> {
    Some(Ok((steps.iter().map(|step| step.removed.clone()).collect(), backup)))
}

/// Adds the rules at the end of their chains, all or none.
pub fn put_back(mapping: &Mapping, backup: &Backup) -> anyhow::Result<()> {
    let attempt = || {
        if !matches!(backup[..], [KernelRule::Legacy { .. }, ..]) {
            return Nftables::open()?.ok_or(io::ErrorKind::NotFound)?.add(backup);
        }
        let kernel =
            Legacy::open(Family::of(mapping.target.ip()), IPTABLES_TABLE)?.ok_or(io::ErrorKind::NotFound)?;
        let _lock = legacy::lock()?;
        kernel.add(&kernel.read()?, backup)
    };
    Ok(retrying(attempt).map_err(|error| explain("put the rule back", &error))?)
}

fn from_nftables(forwards: &[&Forward], keeps_copies: bool, outcomes: &mut Outcomes) -> io::Result<()> {
    let Some(mut kernel) = Nftables::open()? else { return Ok(()) };
    for table in kernel.consistently(nftables::tables)? {
        for plans in plans(&table, forwards, outcomes)?.chunks(RULES_PER_COMMIT) {
            let copy = |kernel: &mut Nftables, steps: &[Step]| {
                back_up(kernel, &table.id, if keeps_copies { steps } else { &[] })
            };
            let backups: Vec<Backup> =
                kernel.consistently(|kernel| plans.iter().map(|(_, steps)| copy(kernel, steps)).collect())?;
            kernel.delete(
                &table.id,
                &Vec::from_iter(plans.iter().flat_map(|(_, steps)| steps).map(deletion)),
            )?;
            // Any other number shows that someone else has changed the rules.
            kernel.generation = kernel.generation.wrapping_add(1);
            for ((at, steps), backup) in plans.iter().zip(backups) {
                outcomes[*at] = done(steps, backup);
            }
        }
    }
    Ok(())
}

fn back_up(kernel: &mut Nftables, table: &TableId, steps: &[Step]) -> io::Result<Backup> {
    steps.iter().map(|step| kernel.copy(table, &deletion(step), step.at.entry.protocol())).collect()
}

fn deletion<'a>(step: &Step<'a>) -> Deletion<'a> {
    match (&step.at.entry.action, step.at.element) {
        (Action::DnatByMap { map, .. }, Some(element)) => Deletion::Element { map, key: &element.key },
        _ => Deletion::Rule { chain: step.at.chain, handle: step.at.entry.handle },
    }
}

fn from_legacy(family: Family, forwards: &[&Forward], outcomes: &mut Outcomes) -> io::Result<()> {
    let is_open = |(forward, outcome): (&&Forward, &Option<_>)| {
        outcome.is_none() && Family::of(forward.mapping.target.ip()) == family
    };
    if !forwards.iter().zip(&*outcomes).any(is_open) {
        return Ok(());
    }
    let Some(kernel) = Legacy::open(family, IPTABLES_TABLE)? else { return Ok(()) };
    let _lock = legacy::lock()?;
    let blob = kernel.read()?;
    let table = blob.table()?;
    let plans = plans(&table, forwards, outcomes)?;
    let copy = |steps: &[Step]| steps.iter().map(|step| blob.copy(step.at.chain, step.at.entry)).collect();
    let backups: Vec<Backup> = plans.iter().map(|(_, steps)| copy(steps)).collect::<io::Result<_>>()?;
    if !plans.is_empty() {
        kernel.delete(
            &blob,
            &Vec::from_iter(plans.iter().flat_map(|(_, steps)| steps).map(|step| step.at.entry.handle)),
        )?;
    }
    for ((at, steps), backup) in plans.iter().zip(backups) {
        outcomes[*at] = done(steps, backup);
    }
    Ok(())
}
