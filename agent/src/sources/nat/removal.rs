//! Deletes a stale forward's rules, from a fresh read that nothing can overtake, and puts them back.

use std::io;

use super::entry::Action;
use super::family::Family;
use super::legacy::{self, Legacy};
use super::nftables::kernel::{Deletion, Nftables};
use super::plan::{Step, plan};
use super::table::TableId;
use super::{explain, nftables, retrying};
use crate::model::{Backup, Forward, KernelRule, Mapping, Removed};

type Deleted = (Vec<Removed>, Backup);

/// Deletes the rule behind `forward`, and its companions that no other rule needs. Nothing is
/// returned if it is already gone. The restore commands work in the order given.
pub fn remove(forward: &Forward) -> anyhow::Result<Deleted> {
    let attempt = || {
        let deleted = retrying(|| from_nftables(forward))?;
        if deleted.0.is_empty() { retrying(|| from_legacy(forward)) } else { Ok(deleted) }
    };
    Ok(attempt().map_err(|error| explain(&format!("delete the rule in {}", forward.rule.place), &error))?)
}

/// Adds the rules at the end of their chains, all or none.
pub fn put_back(mapping: &Mapping, backup: &Backup) -> anyhow::Result<()> {
    let attempt = || {
        if !matches!(backup[..], [KernelRule::Legacy { .. }, ..]) {
            return Nftables::open()?.ok_or(io::ErrorKind::NotFound)?.add(backup);
        }
        let kernel = Legacy::open(Family::of(mapping.target.ip()))?.ok_or(io::ErrorKind::NotFound)?;
        let _lock = legacy::lock()?;
        kernel.add(&kernel.read()?, backup)
    };
    Ok(retrying(attempt).map_err(|error| explain("put the rule back", &error))?)
}

fn from_nftables(forward: &Forward) -> io::Result<Deleted> {
    let Some(mut kernel) = Nftables::open()? else { return Ok(Deleted::default()) };
    for table in kernel.consistently(nftables::tables)? {
        let steps = plan(&table, forward)?;
        if !steps.is_empty() {
            let backup = kernel.consistently(|kernel| back_up(kernel, table.id, &steps))?;
            kernel.delete(table.id, &steps.iter().map(deletion).collect::<Vec<_>>())?;
            return Ok((steps.into_iter().map(|step| step.removed).collect(), backup));
        }
    }
    Ok(Deleted::default())
}

fn back_up(kernel: &mut Nftables, table: TableId, steps: &[Step]) -> io::Result<Backup> {
    steps.iter().map(|step| kernel.copy(table, &deletion(step), step.at.entry.protocol())).collect()
}

fn deletion<'a>(step: &Step<'a>) -> Deletion<'a> {
    match (&step.at.entry.action, step.at.element) {
        (Action::DnatByMap { map, .. }, Some(element)) => Deletion::Element { map, key: &element.key },
        _ => Deletion::Rule { chain: step.at.chain, handle: step.at.entry.handle },
    }
}

fn from_legacy(forward: &Forward) -> io::Result<Deleted> {
    let Some(kernel) = Legacy::open(Family::of(forward.mapping.target.ip()))? else {
        return Ok(Deleted::default());
    };
    let _lock = legacy::lock()?;
    let blob = kernel.read()?;
    let table = blob.table()?;
    let steps = plan(&table, forward)?;
    let backup =
        steps.iter().map(|step| blob.copy(step.at.chain, step.at.entry)).collect::<io::Result<_>>()?;
    if !steps.is_empty() {
        kernel.delete(&blob, &steps.iter().map(|step| step.at.entry.handle).collect::<Vec<_>>())?;
    }
    Ok((steps.into_iter().map(|step| step.removed).collect(), backup))
}
