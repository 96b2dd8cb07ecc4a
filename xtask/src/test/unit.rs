//! The tests that need no guest.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};

use super::Tally;
use crate::shell::{self, Run};
use crate::{paths, tools};

/// Runs the tests whose name contains `filter`, and counts them.
pub fn run(filter: &str) -> Result<Tally> {
    let mut cargo = shell::cargo()
        .args(["test", "--locked", "--no-fail-fast", "--", "--format=terse", filter])
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start cargo")?;
    let mut tally = Tally::default();
    for line in BufReader::new(cargo.stdout.take().context("cargo has no output")?).lines() {
        let line = line?;
        println!("{line}");
        tally += summary(&line).unwrap_or_default();
    }
    ensure!(cargo.wait()?.success() || tally.failed > 0, "the unit tests did not run to their end");
    ensure!(
        tally.passed + tally.failed > 0,
        "no test is called `{filter}`; `cargo xtask test --list` prints the cases"
    );
    Ok(tally)
}

pub fn goldens_fit_the_released_schema() -> Result<()> {
    let python = tools::pip("schema", &["jsonschema==4.25.1"])?.join("python");
    shell::command(python).arg(paths::repo("tests/check_goldens.py")).run()
}

fn summary(line: &str) -> Option<Tally> {
    let mut numbers = line.strip_prefix("test result: ")?.split(' ').filter_map(|word| word.parse().ok());
    Some(Tally { passed: numbers.next()?, failed: numbers.next()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_come_from_the_summary_line_alone() {
        let tally = summary("test result: FAILED. 41 passed; 2 failed; 1 ignored; finished in 0.2s").unwrap();
        assert_eq!((tally.passed, tally.failed), (41, 2));
        assert!(summary("running 44 tests").is_none());
    }
}
