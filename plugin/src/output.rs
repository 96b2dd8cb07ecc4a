//! The nodes' answers together. A node may have been taken over, so all that it says is made plain.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::{Result, anyhow, bail};
use portleak_contract::SCHEMA;
use portleak_contract::sealed::Printed;
use portleak_contract::text::{self, count, plain};
use serde_json::{Value, json};
use tabwriter::TabWriter;

/// The JSON has them all.
const MAX_FIXES: usize = 5;

#[derive(Default)]
pub struct Answers {
    /// By node: the command's exit status and its JSON.
    pub reports: BTreeMap<String, (i32, Value)>,
    /// By node: why it has not answered.
    pub blind: BTreeMap<String, String>,
}

impl Answers {
    /// If every agent calls the question itself wrong, that is the error.
    pub fn of(printed: BTreeMap<String, Result<Printed>>) -> Result<Self> {
        let mut answered = printed.values().flatten().peekable();
        if let Some(first) = answered.peek().copied()
            && answered.all(|it| it.status == 2 && it.err == first.err)
        {
            bail!("{}", complaint(first));
        }
        let mut answers = Self::default();
        printed.into_iter().for_each(|(node, printed)| answers.add(node, printed));
        Ok(answers)
    }

    pub fn add(&mut self, node: String, printed: Result<Printed>) {
        let report = |printed: Printed| {
            let json = serde_json::from_str(&printed.out).ok().filter(|json: &Value| json["error"].is_null());
            json.map(|json| (printed.status, json)).ok_or_else(|| anyhow!("{}", complaint(&printed)))
        };
        match printed.and_then(report) {
            Ok(report) => drop(self.reports.insert(node, report)),
            Err(error) => self.lose(&node, &error),
        }
    }

    pub fn lose(&mut self, node: &str, error: &anyhow::Error) {
        self.blind.insert(node.to_owned(), format!("{error:#}"));
    }

    pub fn exit_status(&self) -> u8 {
        let has = |wanted: i32| self.reports.values().any(|(status, _)| *status == wanted);
        [(has(1), 1), (has(2), 2), (has(3) || !self.blind.is_empty(), 3)]
            .into_iter()
            .find(|(is_so, _)| *is_so)
            .map_or(0, |(_, status)| status)
    }

    fn each<'a>(&'a self, list: &'a str) -> impl Iterator<Item = (&'a str, &'a Value)> {
        self.reports
            .iter()
            .flat_map(move |(node, (_, report))| items(report, list).map(move |item| (node.as_str(), item)))
    }
}

fn complaint(printed: &Printed) -> &str {
    printed.err.lines().next().unwrap_or("its agent has printed nothing").trim_start_matches("error: ")
}

pub fn items<'a>(report: &'a Value, list: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    report[list].as_array().into_iter().flatten()
}

pub fn remark(line: &str) {
    let _ = writeln!(io::stderr(), "{}", plain(line));
}

/// A reader that has gone, such as `head`, is no error.
fn print(text: &[u8]) -> Result<()> {
    match io::stdout().write_all(text) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn line(line: &str) -> Result<()> {
    print(format!("{}\n", plain(line)).as_bytes())
}

pub fn story(node: &str, Printed { out, err, .. }: &Printed) -> Result<()> {
    line(&format!("== {node}"))?;
    out.lines().chain(err.lines()).chain([""]).try_for_each(line)
}

pub fn json(answers: &Answers) -> Result<()> {
    let nodes = answers
        .reports
        .iter()
        .map(|(node, (status, report))| json!({"node": node, "status": status, "report": report}));
    let blind = answers.blind.iter().map(|(node, reason)| json!({"node": node, "reason": reason}));
    let all = json!({"schema": SCHEMA, "nodes": Vec::from_iter(nodes), "blind": Vec::from_iter(blind)});
    print(format!("{}\n", text::json_for_terminal(&serde_json::to_string_pretty(&all)?)).as_bytes())
}

pub fn blind(answers: &Answers) -> Result<()> {
    let mut by_reason: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    answers.blind.iter().for_each(|(node, reason)| by_reason.entry(reason).or_default().push(node));
    by_reason
        .into_iter()
        .try_for_each(|(reason, nodes)| line(&format!("Blind: {}: {reason}", nodes.join(", "))))
}

/// The JSON has an entry for each port of a range, and those make one row.
fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Result<()> {
    let (mut rows, mut table) = (Vec::from_iter(rows), TabWriter::new(Vec::new()));
    rows.dedup();
    for row in [header.map(str::to_owned)].iter().chain(&rows).filter(|_| !rows.is_empty()) {
        writeln!(
            table,
            "{}",
            row.each_ref().map(|cell| if cell.is_empty() { "-".into() } else { plain(cell) }).join("\t")
        )?;
    }
    table.flush()?;
    print(&table.into_inner().map_err(|error| anyhow!("{error}"))?)
}

fn word(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| if value.is_null() { String::new() } else { value.to_string() }, str::to_owned)
}

fn port(item: &Value) -> String {
    let numbers = match &item["range"] {
        Value::Null if item["last_port"].as_u64() > item["port"].as_u64() => {
            format!("{}-{}", item["port"], item["last_port"])
        }
        Value::Null => word(&item["port"]),
        range => format!("{}-{}", range["first"], range["last"]),
    };
    format!("{numbers}/{}", word(&item["protocol"]))
}

fn name(owner: &Value) -> String {
    match [&owner["pod"], &owner["name"], &owner["container"]].into_iter().position(|it| !it.is_null()) {
        Some(0) => format!("{}/{}", word(&owner["namespace"]), word(&owner["pod"])),
        Some(_) => word(&owner["name"]) + &word(&owner["container"]),
        None => text::name(word(&owner["id"]).as_bytes()).chars().take(12).collect(),
    }
}

pub fn scan(answers: &Answers) -> Result<()> {
    let row = |(node, item): (&str, &Value)| {
        let blocked: Vec<String> = items(item, "blocked").map(name).collect();
        let harm = match &item["misroutes_to"] {
            Value::Null if !blocked.is_empty() => format!("blocks {}", blocked.join(", ")),
            Value::Null if item["blocking"] == true => "blocking".to_owned(),
            Value::Null if item["blocking"].is_null() => "unreachable".to_owned(),
            Value::Null => String::new(),
            other => format!("misroutes to {}", name(other)),
        };
        [node.to_owned(), port(item), word(&item["kind"]), name(&item["owner"]), word(&item["since"]), harm]
    };
    let troubles = || answers.each("leaks").chain(answers.each("broken"));
    table(["NODE", "PORT", "KIND", "OWNER", "SINCE", "HARM"], troubles().map(row))?;
    let nodes = count(answers.reports.len() + answers.blind.len(), "node");
    match (troubles().next(), answers.exit_status()) {
        (Some((node, item)), _) => line(&format!("Next: kubectl portleak why {} --node {node}", port(item)))?,
        (None, 0) => line(&format!("No leaks on {nodes}."))?,
        (None, _) => {
            line(&format!("Cannot tell whether a port is leaked: not everything on {nodes} could be seen."))?
        }
    }
    let unknown = answers
        .each("unknown")
        .map(|(node, claim)| format!("Unknown: {node}: {}: {}", port(claim), word(&claim["reason"])));
    unknown.take(20).try_for_each(|it| line(&it))?;
    blind_spots(answers)
}

pub fn ports(answers: &Answers) -> Result<()> {
    let row = |(node, claim): (&str, &Value)| {
        let holder = items(claim, "holders").next().map(|it| format!("{} {}", word(&it["comm"]), it["pid"]));
        [
            node.to_owned(),
            port(claim),
            word(&claim["address"]),
            word(&claim["type"]),
            if claim["broken"].is_null() { word(&claim["state"]) } else { "broken".to_owned() },
            name(&claim["owner"]),
            holder.unwrap_or_default(),
        ]
    };
    table(["NODE", "PORT", "ADDRESS", "TYPE", "STATE", "OWNER", "HELD BY"], answers.each("ports").map(row))?;
    blind_spots(answers)
}

pub fn exposed(answers: &Answers) -> Result<()> {
    let row = |(node, open): (&str, &Value)| {
        let reaches = &open["reaches"];
        let holder =
            items(reaches, "holders").next().map(|it| format!("{} {}", word(&it["comm"]), it["pid"]));
        let server = match &reaches["owner"] {
            _ if !open["service"].is_null() => format!("Service {}", word(&open["service"])),
            Value::Null => holder.unwrap_or_else(|| word(&reaches["address"])),
            owner => name(owner),
        };
        let clients = match &Vec::from_iter(items(open, "open_to").map(word))[..] {
            few @ ([_] | [_, _]) => few.join(", "),
            many => count(many.len(), "network"),
        };
        let note = match () {
            _ if open["bypasses_firewall"] == true => "past the firewall",
            _ if open["surprise"] == true => "not allowed",
            _ => "",
        };
        [node.to_owned(), port(open), word(&open["to"]), clients, server, note.to_owned()]
    };
    let mut all = Vec::from_iter(answers.each("exposed"));
    all.sort_by_key(|(_, open)| open["surprise"] != true);
    table(["NODE", "PORT", "ADDRESS", "OPEN TO", "ANSWERS", "NOTE"], all.iter().copied().map(row))?;
    for (node, open) in all.iter().filter(|(_, open)| open["surprise"] == true).take(MAX_FIXES) {
        line(&format!("Fix {} on {node}: {}", port(open), word(&open["remedy"]["summary"])))?;
        items(&open["remedy"], "by_hand").try_for_each(|command| line(&format!("  {}", word(command))))?;
    }
    if all.is_empty() {
        line(&format!("No port is open to clients outside on {}.", count(answers.reports.len(), "node")))?;
    }
    blind_spots(answers)
}

fn blind_spots(answers: &Answers) -> Result<()> {
    answers.each("blind_spots").try_for_each(|(node, spot)| {
        line(&format!("Blind spot: {node}: {}: {}", word(&spot["source"]), word(&spot["reason"])))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answers(nodes: &[Option<i32>]) -> Result<Answers> {
        let printed = |status: i32| Printed {
            status,
            out: if status == 2 { "" } else { "{}" }.into(),
            err: "error: no such time".into(),
        };
        let each = nodes
            .iter()
            .enumerate()
            .map(|(at, status)| (at.to_string(), status.map(printed).ok_or(anyhow!("no answer"))));
        Answers::of(each.collect())
    }

    #[test]
    fn a_node_that_does_not_answer_keeps_the_cluster_from_being_called_well() {
        for (nodes, status) in [
            (&[Some(0), Some(0)][..], 0),
            (&[Some(0), None], 3),
            (&[None], 3),
            (&[Some(0), Some(2)], 3),
            (&[Some(1), None], 1),
        ] {
            assert_eq!(answers(nodes).unwrap().exit_status(), status, "{nodes:?}");
        }
        assert_eq!(answers(&[Some(2), Some(2), None]).err().unwrap().to_string(), "no such time");
    }
}
