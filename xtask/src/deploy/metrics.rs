//! The agent's golden scrape, which the alerts and the dashboards are held against.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::shell::{self, Run};

const GOLDEN_SCRAPE: &str = "agent/tests/golden/metrics.txt";

pub fn lint(promtool: &Path) -> Result<()> {
    let script = format!(r#""$0" check metrics < {GOLDEN_SCRAPE}"#);
    shell::command("sh").args(["-c", &script]).arg(promtool).read().map(drop)
}

/// Fails if this PromQL selects a metric that the agent does not serve.
pub fn check_names(promql: &str) -> Result<()> {
    let scrape = super::read(GOLDEN_SCRAPE)?;
    let words = promql.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for metric in words.filter(|word| word.starts_with("portleak_") || word.starts_with("process_")) {
        let served = scrape.lines().any(|line| line.split(['{', ' ']).next() == Some(metric));
        ensure!(served, "{metric} is not in {GOLDEN_SCRAPE}");
    }
    Ok(())
}
