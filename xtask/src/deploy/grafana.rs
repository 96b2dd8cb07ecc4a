//! The tests of tests/dashboards, which put the dashboards through Grafana's own libraries.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use super::programs;
use crate::guest::{Guest, Job};
use crate::shell::{self, Run};
use crate::{agent, paths, tools};

const DIRECTORY: &str = "tests/dashboards";

pub fn check_schema() -> Result<()> {
    let mut biome = shell::command(modules()?.join(".bin/biome"));
    biome.current_dir(paths::repo(DIRECTORY)).args(["check", "--error-on-warnings"]).read()?;
    node_test("schema.test.cjs")?.run()
}

/// A guest makes trouble, and prints what its Prometheus answers.
pub fn test(binary: &agent::Binary) -> Result<()> {
    let job = Job::python("dashboards.record", &binary.as_released()?)?;
    job.add("prometheus", programs::servers()?.join("prometheus"))?;
    job.add("dashboards", paths::repo("dashboards"))?;
    let mut printed = String::new();
    let status =
        Guest { bare: true, ..Guest::default() }.run(&job, |line| printed += &format!("{line}\n"))?;
    ensure!(status == 0, "{printed}");
    let answers = paths::target("dashboard-answers.json");
    fs::write(&answers, printed)?;
    node_test("panels.test.cjs")?.env("ANSWERS", answers).run()
}

fn node_test(file: &str) -> Result<Command> {
    let mut node = shell::command(tools::program("node", "nodejs")?);
    node.current_dir(paths::repo(DIRECTORY)).env("NODE_PATH", modules()?);
    node.args(["--test", "--test-reporter=spec", file]);
    Ok(node)
}

/// They are in the cache, because all of tests/ is copied into every guest.
fn modules() -> Result<PathBuf> {
    let lock = super::read(&format!("{DIRECTORY}/package-lock.json"))?;
    let directory = paths::cached("npm-dashboards", &lock, |directory| {
        for file in ["package.json", "package-lock.json"] {
            fs::copy(paths::repo(DIRECTORY).join(file), directory.join(file))?;
        }
        shell::command(tools::program("npm", "npm")?)
            .current_dir(directory)
            .args(["ci", "--ignore-scripts", "--no-audit", "--no-fund"])
            .run_as_step("Installing Grafana's libraries")
    })?;
    Ok(directory.join("node_modules"))
}
