//! Each command as a question to the nodes, and their answers as one.

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use portleak_contract::Verdict;
use portleak_contract::text::count;
use serde_json::Value;

use crate::agents::Agents;
use crate::args::{Cli, Command, Format, Options};
use crate::kubectl::Kubectl;
use crate::output::{self, Answers, items};
use crate::pod::Pod;

/// So many nodes get their whole story told.
const MAX_STORIES: usize = 10;

/// What is asked, in the words of the agent's own commands.
struct Request {
    name: &'static str,
    flags: Vec<String>,
    subject: Vec<String>,
}

impl Request {
    fn with(&self, more: &[&str]) -> Vec<String> {
        let flags = self.flags.iter().map(String::as_str).chain(more.iter().copied());
        let words =
            [self.name].into_iter().chain(flags).chain(["--"]).chain(self.subject.iter().map(String::as_str));
        words.map(str::to_owned).collect()
    }
}

fn flag(name: &str, value: &Option<String>) -> Option<String> {
    value.as_ref().map(|value| format!("--{name}={value}"))
}

fn request(command: &Command, options: &Options) -> Request {
    let (name, flags, subject) = match command {
        Command::Scan { pod } => ("scan", Vec::new(), pod.as_slice()),
        Command::Why { subject, from, strict } => {
            ("why", vec![flag("from", from), strict.then(|| "--strict".to_owned())], &subject[..])
        }
        Command::Exposed { from, allow } => {
            let allow = (!allow.is_empty()).then(|| allow.join(","));
            ("exposed", vec![flag("from", from), flag("allow", &allow)], &[][..])
        }
        Command::Ports { subject, state } => {
            ("ports", vec![flag("state", state), flag("namespace", &options.namespace)], &subject[..])
        }
        Command::History { subject, since, at } => {
            ("history", vec![flag("since", since), flag("at", at)], &subject[..])
        }
        Command::Reclaim { subject, all, .. } => {
            ("reclaim", vec![all.then(|| "--all".to_owned())], &subject[..])
        }
    };
    Request { name, flags: flags.into_iter().flatten().collect(), subject: subject.to_vec() }
}

/// Puts a pod's host ports in place of `pod/NAME`, and returns its node.
fn resolve_pod(request: &mut Request, kubectl: &Kubectl, options: &Options) -> Result<Option<String>> {
    let name = request.subject.iter().find_map(|word| {
        word.strip_prefix("pod/").or(word.strip_prefix("pods/")).or(word.strip_prefix("po/"))
    });
    let Some(name) = name else {
        ensure!(
            request.name != "scan" || request.subject.is_empty(),
            "write a pod as pod/NAME, and a node as --node NAME"
        );
        return Ok(None);
    };
    ensure!(
        request.subject.len() == 1 && options.node.is_empty(),
        "a pod stands for its node and its ports, so give it alone"
    );
    let (namespace, pod) = (flag("namespace", &options.namespace), format!("pod/{name}"));
    let pod: Pod = kubectl.get(&Vec::from_iter(namespace.iter().chain([&pod]).map(String::as_str)))?;
    let (label, ports) = (format!("{}/{}", pod.metadata.namespace, pod.metadata.name), pod.host_ports());
    request.flags.retain(|flag| !flag.starts_with("--namespace="));
    match (request.name, ports.is_empty()) {
        ("scan", _) => request.subject.clear(),
        (_, false) => request.subject = ports,
        // A pod on the host's network need not declare its ports.
        ("why" | "history", true) => request.subject = vec![label.clone()],
        (name, true) => {
            request.subject.clear();
            request.flags.push(format!("--{}={label}", if name == "ports" { "container" } else { "owner" }));
        }
    }
    let unscheduled = || {
        format!(
            "pod {label} has no node yet, so no leak keeps it waiting; `kubectl describe` gives the scheduler's reason"
        )
    };
    pod.spec.node_name.with_context(unscheduled).map(Some)
}

pub fn run(Cli { command, options }: Cli) -> Result<ExitCode> {
    let (kubectl, mut request) = (Kubectl::new(&options)?, request(&command, &options));
    let nodes =
        resolve_pod(&mut request, &kubectl, &options)?.map_or(options.node.clone(), |node| vec![node]);
    let agents = Agents::find(&kubectl, &options, nodes)?;
    let (nodes, is_json) = (agents.nodes(), options.output == Format::Json);
    if let Command::Reclaim { if_leaked, .. } = command
        && (if_leaked || nodes.len() > 1)
    {
        request.flags.push("--if-leaked".to_owned());
    }
    let mut answers = Answers::of(agents.ask_all(&nodes, &request.with(&["--output=json"])))?;
    let mut exit = None;
    match command {
        Command::Reclaim { yes: true, .. } => carry_out(&agents, &request, &mut answers, is_json)?,
        _ if is_json => {}
        Command::Scan { .. } => output::scan(&answers)?,
        Command::Exposed { .. } => output::exposed(&answers)?,
        Command::Ports { .. } => output::ports(&answers)?,
        _ => tell_stories(&agents, &request, &mut answers)?,
    }
    if let Command::Reclaim { all: false, if_leaked: false, .. } = command
        && answers.blind.is_empty()
    {
        exit = answers.reports.values().all(|(_, report)| !is_worth_telling("reclaim", report)).then_some(1);
    }
    if is_json {
        output::json(&answers)?
    } else {
        output::blind(&answers)?
    }
    Ok(ExitCode::from(exit.unwrap_or(answers.exit_status())))
}

fn is_worth_telling(command: &str, report: &Value) -> bool {
    match command {
        "why" => report["verdict"] != Verdict::Free.name(),
        "history" => items(report, "entries").any(|entry| !entry["port"].is_null()),
        _ => items(report, "ports").next().is_some(),
    }
}

/// In the nodes' own words, for those that have something to say, and the worst first.
fn tell_stories(agents: &Agents, request: &Request, answers: &mut Answers) -> Result<()> {
    let is_alone = agents.nodes().len() == 1;
    let mut worth: Vec<_> = answers
        .reports
        .iter()
        .filter(|(_, (_, report))| is_alone || is_worth_telling(request.name, report))
        .collect();
    worth.sort_by_key(|(_, (status, _))| *status != 1);
    let nodes: Vec<String> = worth.into_iter().map(|(node, _)| node.clone()).collect();
    let (told, untold) = nodes.split_at(nodes.len().min(MAX_STORIES));
    let mut stories = agents.ask_all(&Vec::from_iter(told.iter().map(String::as_str)), &request.with(&[]));
    for (node, story) in told.iter().filter_map(|node| Some((node, stories.remove(node)?))) {
        match story {
            Ok(story) => output::story(node, &story)?,
            Err(error) => answers.lose(node, &error),
        }
    }
    if !untold.is_empty() {
        output::line(&format!("Ask these with --node: {}", untold.join(", ")))?;
    }
    let quiet = answers.reports.len().saturating_sub(nodes.len());
    let what = match request.name {
        "why" => "It is free",
        "history" => "Nothing is recorded",
        _ => "There is nothing to reclaim",
    };
    if quiet > 0 {
        output::line(&format!("{what} on {}.", count(quiet, "node")))?;
    }
    match told.iter().find(|node| answers.reports.get(*node).is_some_and(|(status, _)| *status == 1)) {
        Some(node) => {
            output::line(&format!("From here, run a portleak command as: kubectl portleak ... --node {node}"))
        }
        None => Ok(()),
    }
}

/// One node after another. Each plans anew, and checks each step.
fn carry_out(agents: &Agents, request: &Request, answers: &mut Answers, is_json: bool) -> Result<()> {
    let planned = answers.reports.iter().filter(|(_, (_, report))| is_worth_telling("reclaim", report));
    let nodes: Vec<String> = planned.map(|(node, _)| node.clone()).collect();
    if nodes.is_empty() && !is_json {
        output::line(&format!("There is nothing to reclaim on {}.", count(answers.reports.len(), "node")))?;
    }
    for node in nodes {
        match agents
            .exec(&node, &request.with(if is_json { &["--yes", "--output=json"] } else { &["--yes"] }))
        {
            Ok(printed) if is_json => answers.add(node, Ok(printed)),
            Ok(printed) => {
                output::story(&node, &printed)?;
                answers.reports.entry(node).and_modify(|(status, _)| *status = printed.status);
            }
            Err(error) => {
                answers.reports.entry(node.clone()).and_modify(|(status, _)| *status = 1);
                let needs = "--yes runs in the agent's pod, which takes get on pods and create on pods/exec";
                output::remark(&format!("cannot reclaim on {node}: {error:#}; {needs}"));
            }
        }
    }
    Ok(())
}
