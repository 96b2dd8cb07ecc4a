//! `cargo xtask bench`: portleak's cost beside its peers', counted in a guest's instructions.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use crate::agent::Binary;
use crate::arch::Arch;
use crate::guest::{Guest, Job};
use crate::shell::{self, Run};
use crate::{cross, tools};

/// All but the first run in a guest each, from tests/bench.
const PARTS: [&str; 7] = ["size", "probes", "node", "events", "legacy", "engines", "stale"];

#[derive(clap::Args)]
pub struct Args {
    /// Measure only these parts
    #[arg(value_parser = PARTS)]
    parts: Vec<String>,
    #[command(flatten)]
    binary: Binary,
}

pub fn run(args: Args) -> Result<()> {
    let binary = args.binary.path()?;
    let mut missed = Vec::new();
    eprintln!("==> Thousands and millions are instructions, and % is of one core.");
    for part in PARTS {
        if args.parts.is_empty() || args.parts.iter().any(|wanted| wanted == part) {
            eprintln!("==> Measuring: {part}");
            let started = Instant::now();
            let meets_targets = match part {
                "size" => size(&binary).map(|()| true)?,
                // Only the image's binary ever writes Events.
                "events" if !args.binary.is_named() => in_a_guest(part, &cross::agent(Arch::Amd64)?)?,
                _ => in_a_guest(part, &binary)?,
            };
            eprintln!("==> Measuring: {part}: done after {} s", started.elapsed().as_secs());
            if !meets_targets {
                missed.push(part);
            }
        }
    }
    ensure!(missed.is_empty(), "these parts missed a target: {}", missed.join(", "));
    Ok(())
}

fn size(binary: &Path) -> Result<()> {
    let megabytes = binary.metadata()?.len() as f64 / 1e6;
    println!("{:<56}{megabytes:>9.2} MB", "the binary");
    Ok(())
}

fn in_a_guest(part: &str, binary: &Path) -> Result<bool> {
    let job = Job::python(&format!("bench {part}"), binary)?;
    if part == "probes" {
        shell::command(tools::program("gcc", "build-essential")?)
            .args(["-O2", "-Wall", "-Wextra", "-Werror", "-static", "tests/bench/load.c", "-o"])
            .arg(job.path().join("load"))
            .read()?;
    }
    let time_limit = Duration::from_secs(3600);
    let guest = Guest { bare: part != "engines", count_instructions: true, time_limit, ..Guest::default() };
    match guest.run(&job, |line| println!("{line}"))? {
        0 => Ok(true),
        1 => Ok(false),
        _ => bail!("the benchmark broke off"),
    }
}
