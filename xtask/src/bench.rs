//! `cargo xtask bench`: portleak's cost beside its peers', counted in a guest's instructions.

use std::time::Duration;

use anyhow::{Result, bail};

use crate::agent::Binary;
use crate::guest::{Guest, Job};
use crate::shell::{self, Run};
use crate::tools;

pub fn run(binary: Binary) -> Result<()> {
    let job = Job::python("bench", &binary.path()?)?;
    shell::command(tools::program("gcc", "build-essential")?)
        .args(["-O2", "-Wall", "-Wextra", "-Werror", "-static", "tests/bench/load.c", "-o"])
        .arg(job.path().join("load"))
        .read()?;
    let time_limit = Duration::from_secs(3600);
    let guest = Guest { bare: true, count_instructions: true, time_limit, ..Guest::default() };
    eprintln!("==> Measuring, for about 10 minutes. Thousands and millions are instructions.");
    match guest.run(&job, |line| println!("{line}"))? {
        0 => Ok(()),
        1 => bail!("a figure missed its target"),
        _ => bail!("the benchmark broke off"),
    }
}
