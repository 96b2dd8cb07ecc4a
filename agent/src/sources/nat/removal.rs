//! Deletes a stale forward's rules, from a fresh read that nothing can overtake.

use std::io;

use super::entry::Action;
use super::family::Family;
use super::legacy::{self, Legacy};
use super::nftables::kernel::{Deletion, Nftables};
use super::plan::{Step, plan};
use super::{explain, nftables, retrying};
use crate::model::{Forward, Removed};

/// Deletes the rule behind `forward`, and its companions that no other rule needs. Nothing is
/// returned if it is already gone. The restore commands work in the order given.
pub fn remove(forward: &Forward) -> anyhow::Result<Vec<Removed>> {
    let attempt = || {
        let removed = retrying(|| from_nftables(forward))?;
        if removed.is_empty() { retrying(|| from_legacy(forward)) } else { Ok(removed) }
    };
    Ok(attempt().map_err(|error| explain(&format!("delete the rule in {}", forward.rule.place), &error))?)
}

fn from_nftables(forward: &Forward) -> io::Result<Vec<Removed>> {
    let Some(mut kernel) = Nftables::open()? else { return Ok(Vec::new()) };
    for table in kernel.consistently(nftables::tables)? {
        let steps = plan(&table, forward)?;
        if !steps.is_empty() {
            kernel.delete(table.id, &steps.iter().map(deletion).collect::<Vec<_>>())?;
            return Ok(steps.into_iter().map(|step| step.removed).collect());
        }
    }
    Ok(Vec::new())
}

fn deletion<'a>(step: &Step<'a>) -> Deletion<'a> {
    match (&step.at.entry.action, step.at.element) {
        (Action::DnatByMap { map, .. }, Some(element)) => Deletion::Element { map, key: &element.key },
        _ => Deletion::Rule { chain: step.at.chain, handle: step.at.entry.handle },
    }
}

fn from_legacy(forward: &Forward) -> io::Result<Vec<Removed>> {
    let Some(kernel) = Legacy::open(Family::of(forward.mapping.target.ip()))? else { return Ok(Vec::new()) };
    let _lock = legacy::lock()?;
    let blob = kernel.read()?;
    let table = blob.table()?;
    let steps = plan(&table, forward)?;
    if !steps.is_empty() {
        kernel.delete(&blob, &steps.iter().map(|step| step.at.entry.handle).collect::<Vec<_>>())?;
    }
    Ok(steps.into_iter().map(|step| step.removed).collect())
}
