//! Runs the alerts' test cases on the plain rule file and on the chart's.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use super::{chart, read};
use crate::shell::{self, Run};

pub const RULES: &str = "deploy/prometheus/alerts.yaml";
const CASES: &str = "deploy/prometheus/alerts.test.yaml";
const RUNBOOK: &str = "docs/alerts.md";

pub fn check(promtool: &Path) -> Result<()> {
    let (rules, cases, runbook) = (read(RULES)?, read(CASES)?, read(RUNBOOK)?);
    for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        ensure!(runbook.contains(&format!("\n## {alert}\n")), "{RUNBOOK} has no section on {alert}");
        ensure!(cases.contains(&format!("- alertname: {alert}\n")), "in {CASES}, {alert} never fires");
        ensure!(cases.contains(&format!("{{alertname: {alert},")), "in {CASES}, {alert} is never quiet");
    }
    super::metrics::check_names(&rules)?;

    let directory = tempfile::tempdir()?;
    fs::write(directory.path().join("cases.yaml"), cases)?;
    for rules in [rules, chart::rule_file()?] {
        fs::write(directory.path().join("alerts.yaml"), rules)?;
        for arguments in [["check", "rules", "alerts.yaml"], ["test", "rules", "cases.yaml"]] {
            shell::command(promtool).current_dir(&directory).args(arguments).read()?;
        }
    }
    shell::command(promtool)
        .args(["check", "config", "--syntax-only", "deploy/compose/prometheus.yaml"])
        .read()?;
    Ok(())
}
