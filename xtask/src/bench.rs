//! `cargo xtask bench`: portleak's cost beside its peers', counted in a guest's instructions.

use std::num::NonZero;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Result, bail, ensure};

use crate::agent::Binary;
use crate::guest::{Guest, Job};
use crate::shell::{self, Run};
use crate::tools;

/// Each has a guest of its own, and is in tests/bench. The longest start first.
const PARTS: [&str; 6] = ["node", "legacy", "stale", "large", "paths", "probes"];

#[derive(clap::Args)]
pub struct Args {
    /// Measure only these parts
    #[arg(value_parser = PARTS)]
    parts: Vec<String>,
    /// How many guests run side by side. Each counts only its own instructions
    #[arg(short, long, default_value = "2")]
    jobs: NonZero<usize>,
    #[command(flatten)]
    binary: Binary,
}

pub fn run(args: Args) -> Result<()> {
    let binary = args.binary.as_released()?;
    eprintln!("==> Thousands, millions and billions are instructions, and % is of one core.");
    println!("{} is {:.2} MB", binary.display(), binary.metadata()?.len() as f64 / 1e6);

    let is_wanted = |part: &&str| args.parts.is_empty() || args.parts.iter().any(|wanted| wanted == part);
    let queue = Mutex::new(PARTS.into_iter().filter(is_wanted));
    let next_part = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || Vec::from_iter(std::iter::from_fn(next_part).filter(|part| !passes(part, &binary)));
    let failed: Vec<_> = thread::scope(|scope| {
        let workers = Vec::from_iter((0..args.jobs.get()).map(|_| scope.spawn(work)));
        let ended = workers.into_iter().map(|worker| worker.join());
        ended.flat_map(|failed| failed.unwrap_or_else(|cause| panic::resume_unwind(cause))).collect()
    });
    ensure!(failed.is_empty(), "these parts failed: {}", failed.join(", "));
    Ok(())
}

fn passes(part: &str, binary: &Path) -> bool {
    eprintln!("==> Measuring {part}: started");
    let started = Instant::now();
    let result = measure(part, binary);
    let outcome = result.as_ref().map_or_else(|error| format!("{error:#}"), |()| "done".into());
    eprintln!("==> Measuring {part}: {outcome} after {} s", started.elapsed().as_secs());
    result.is_ok()
}

fn measure(part: &str, binary: &Path) -> Result<()> {
    let job = Job::python(&format!("bench {part}"), binary)?;
    if part == "probes" {
        shell::command(tools::program("gcc", "build-essential")?)
            .args(["-O2", "-Wall", "-Wextra", "-Werror", "-static", "tests/bench/load.c", "-o"])
            .arg(job.path().join("load"))
            .read()?;
    }
    let time_limit = Duration::from_secs(3600);
    let guest = Guest { bare: true, count_instructions: true, time_limit, ..Guest::default() };
    let show = |line: &str| {
        if !line.is_empty() {
            println!("{part:<8}{line}");
        }
    };
    match guest.run(&job, show)? {
        0 => Ok(()),
        1 => bail!("missed a target"),
        _ => bail!("broke off"),
    }
}
