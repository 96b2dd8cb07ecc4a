//! `cargo xtask deploy`: writes the generated files of deploy/ and dashboards/, and checks them all.

mod alerts;
pub mod chart;
pub mod compose;
mod dashboards;
pub mod grafana;
mod metrics;
pub mod programs;

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::{paths, shell};

#[derive(clap::Args)]
pub struct Args {
    /// Write nothing, and fail if a generated file differs from what its source gives
    #[arg(long)]
    check: bool,
}

pub fn run(args: Args) -> Result<()> {
    if !args.check {
        generate(|file, text| {
            fs::write(paths::repo(file), text).with_context(|| format!("cannot write {file}"))
        })?;
    }
    check()
}

/// Every check that needs no guest.
pub fn check() -> Result<()> {
    generate(|file, text| {
        let fresh = fs::read_to_string(paths::repo(file)).is_ok_and(|found| found == text);
        ensure!(fresh, "{file} is not what its source gives; edit the source, then run `cargo xtask deploy`");
        Ok(())
    })?;
    let promtool = programs::promtool()?;
    metrics::lint(&promtool)?;
    shell::step("Checking the chart", chart::check)?;
    shell::step("Checking the alerts", || alerts::check(&promtool))?;
    shell::step("Checking the dashboards", || dashboards::check(&promtool))
}

/// Hands over each generated file's path and text. Helm reads nothing outside a chart, hence the copies.
fn generate(mut deliver: impl FnMut(&str, &str) -> Result<()>) -> Result<()> {
    for name in dashboards::NAMES {
        let json = dashboards::build(name)?;
        deliver(&format!("dashboards/portleak-{name}.json"), &json)?;
        deliver(&format!("{}/files/portleak-{name}.json", chart::DIRECTORY), &json)?;
    }
    let rules =
        format!("# A copy of {}, made by `cargo xtask deploy`.\n{}", alerts::RULES, read(alerts::RULES)?);
    deliver(&format!("{}/files/alerts.yaml", chart::DIRECTORY), &rules)?;
    deliver(chart::MANIFEST, &chart::plain_manifest()?)
}

/// The text of a file in the checkout.
pub fn read(file: &str) -> Result<String> {
    fs::read_to_string(paths::repo(file)).with_context(|| format!("cannot read {file}"))
}
