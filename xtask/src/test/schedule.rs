//! What runs beside what. A guest spends half its time waiting, and compilers get those moments.

use std::collections::{BTreeMap, BTreeSet};
use std::{panic, thread};

use anyhow::Result;

use super::catalog::Case;
use super::pool::{self, Binaries};
use super::{Args, Suite, Tally};
use crate::agent::Binary;
use crate::arch::Arch;
use crate::guest::{Extra, Image};
use crate::{cross, dist, first_release};

/// What a suite mostly does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    Building,
    InGuest,
}

/// The usual cases go first, while all that the others need is built.
pub fn run_cases(cases: Vec<Case>, args: &Args) -> Result<Tally> {
    let (on_nodes, cases): (Vec<_>, Vec<_>) =
        cases.into_iter().partition(|case| case.host.extra.kubernetes().is_some());
    let is_usual =
        |case: &Case| case.host.arch == Arch::Amd64 && case.host.extra != Extra::Dist && !case.has_alarmist();
    let (usual, others): (Vec<_>, Vec<_>) = cases.into_iter().partition(is_usual);
    let run = |cases: Vec<Case>, binaries: Binaries| match cases.is_empty() {
        true => Ok(Tally::default()),
        false => pool::run(cases, &binaries, args.jobs, args.verbose),
    };
    let for_usual = prepare(&usual, args)?;
    let (tally, for_others) = with_spare_time(|| run(usual, for_usual), || prepare(&others, args));
    let mut tally = tally?;
    tally += match for_others {
        Ok(binaries) => run(others, binaries)?,
        // The tests that need none of it still have something to say.
        Err(error) => Tally::attempt("building the alarmist, packages or other architectures", || Err(error)),
    };
    if !on_nodes.is_empty() {
        // Their image is the one that is released.
        let agents = [(Arch::Amd64, args.binary.as_released()?)].into();
        tally += run(on_nodes, Binaries { agents, alarmist: None })?;
    }
    Ok(tally)
}

pub fn run_suites(suites: Vec<(Work, Suite)>, binary: &Binary) -> Tally {
    let run = |wanted: Work| {
        let mut tally = Tally::default();
        suites.iter().filter(|(work, _)| *work == wanted).for_each(|(_, suite)| tally += suite(binary));
        tally
    };
    let (mut tally, of_building) = with_spare_time(|| run(Work::InGuest), || run(Work::Building));
    tally += of_building;
    tally
}

/// Does both, the second at the lowest priority.
fn with_spare_time<A, B: Send>(first: impl FnOnce() -> A, second: impl FnOnce() -> B + Send) -> (A, B) {
    thread::scope(|scope| {
        let second = scope.spawn(|| {
            // On Linux this holds for one thread, and for the programs that it starts.
            let _ = rustix::process::nice(19);
            second()
        });
        (first(), second.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
    })
}

fn prepare(cases: &[Case], args: &Args) -> Result<Binaries> {
    let architectures = |keep: fn(&&Case) -> bool| {
        Vec::from_iter(BTreeSet::from_iter(cases.iter().filter(keep).map(|case| case.host.arch)))
    };
    let (all, packaged) = (architectures(|_| true), architectures(|case| case.host.extra == Extra::Dist));
    if !packaged.is_empty() {
        dist::build(&packaged)?;
    }
    if packaged.contains(&Arch::Amd64) {
        first_release::build()?;
    }
    all.iter().try_for_each(|arch| Image::get(*arch).map(drop))?;

    // `--binary` is for the architecture that `--arch` names.
    let at_hand = args.arch.filter(|_| args.binary.is_named()).unwrap_or_default();
    let static_builds = Vec::from_iter(all.iter().copied().filter(|arch| *arch != at_hand));
    let programs = cross::agents(&static_builds, "release")?;
    let mut agents = BTreeMap::from_iter(static_builds.into_iter().zip(programs));
    if all.contains(&at_hand) {
        agents.insert(at_hand, if args.wide { args.binary.as_released()? } else { args.binary.path()? });
    }
    let alarmist = cases.iter().any(Case::has_alarmist).then(|| args.alarmist.path()).transpose()?;
    Ok(Binaries { agents, alarmist })
}
