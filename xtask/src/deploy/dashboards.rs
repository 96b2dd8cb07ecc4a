//! Builds the dashboards with Grafana's SDK, and holds them to the conventions of Grafana's linter.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::shell::{self, Run};
use crate::{paths, tools};

pub const NAMES: [&str; 2] = ["fleet", "node"];
const SELECTOR: &str = r#"{job=~"$job", instance=~"$instance""#;

/// One query of one panel.
struct Query {
    panel: String,
    expression: String,
}

impl Query {
    /// What Grafana would send, with its variables filled in.
    fn filled_in(&self) -> String {
        self.expression
            .replace("$job", "portleak")
            .replace("$instance", "node")
            .replace("$__rate_interval", "1m")
    }
}

pub fn build(name: &str) -> Result<String> {
    python_tool("python")?.args(["build.py", name]).read()
}

/// Every query of both dashboards, as they are checked in.
fn queries() -> Result<Vec<Query>> {
    let mut queries = Vec::new();
    for (title, panel) in panels()? {
        for target in panel["targets"].as_array().with_context(|| format!("{title} has no query"))? {
            let expression =
                target["expr"].as_str().with_context(|| format!("{title} has an empty query"))?;
            queries.push(Query { panel: title.clone(), expression: expression.to_owned() });
        }
    }
    Ok(queries)
}

pub fn check(promtool: &Path) -> Result<()> {
    python_tool("ruff")?.arg("check").read()?;
    python_tool("ruff")?.args(["format", "--diff"]).read()?;
    python_tool("mypy")?.arg(".").read()?;
    super::grafana::check_schema()?;

    for (title, panel) in panels()? {
        for field in ["/title", "/description", "/fieldConfig/defaults/unit"] {
            let text = panel.pointer(field).and_then(Value::as_str);
            ensure!(text.is_some_and(|text| !text.is_empty()), "{title} lacks {field}");
        }
        ensure!(panel["datasource"]["uid"] == "${datasource}", "{title} ignores the data source variable");
    }
    let mut rules = Vec::new();
    for query in queries()? {
        let Query { panel, expression } = &query;
        let count = |text: &str| expression.matches(text).count();
        ensure!(count(SELECTOR) == count("{").max(1), "{panel} has a selector without job and instance");
        // The first row is about now, and says that it looks back 5 minutes.
        ensure!(count("[$__rate_interval]") + count("[5m]") == count("["), "{panel} has a fixed range");
        super::metrics::check_names(expression).with_context(|| panel.clone())?;
        rules.push(json!({"record": format!("query{}", rules.len()), "expr": query.filled_in()}));
    }
    // promtool parses PromQL only as part of a rule file, and JSON is YAML.
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, json!({"groups": [{"name": "panels", "rules": rules}]}).to_string())?;
    shell::command(promtool).args(["check", "rules"]).arg(file.path()).read().map(drop)
}

/// Each panel but the row headings, with a name for messages.
fn panels() -> Result<Vec<(String, Value)>> {
    let mut panels = Vec::new();
    for name in NAMES {
        let dashboard: Value =
            serde_json::from_str(&super::read(&format!("dashboards/portleak-{name}.json"))?)?;
        let all = dashboard["panels"].as_array().with_context(|| format!("{name} has no panels"))?;
        let graphs = all.iter().filter(|panel| panel["type"] != "row");
        panels.extend(graphs.map(|panel| (format!("panel {} of {name}", panel["title"]), panel.clone())));
    }
    Ok(panels)
}

fn python_tool(program: &str) -> Result<Command> {
    let programs =
        tools::pip("dashboards", &["grafana-foundation-sdk==0.0.21", "ruff==0.17.8", "mypy==2.5.0"])?;
    let mut command = shell::command(programs.join(program));
    command.current_dir(paths::repo("dashboards/source"));
    Ok(command)
}
