//! Settings: a flag beats a variable, which beats the file, which beats the default.

mod file;
#[cfg(test)]
mod tests;
pub mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};

use crate::ledger::{Ignore, Policy};
use crate::model::{Api, AutoPolicy, text};
use crate::notify::alerts::webhook::WebhookUrl;
use crate::sources::probes::Hook;
use crate::store::history::Retention;

const DEFAULT_FILE: &str = "/etc/portleak/config.toml";
const MAX_LIST: usize = 1000;
const MAX_WEBHOOKS: usize = 8;

#[derive(Clone, Copy)]
enum Default {
    One(&'static str),
    List,
}

/// Each is a key of the file, a flag with dashes, and a variable in capitals after `PORTLEAK_`.
const KEYS: [(&str, Default); 27] = [
    ("listen", Default::One("127.0.0.1:19642")),
    ("grace", Default::One("10s")),
    ("forward_grace", Default::One("60s")),
    ("interval", Default::One("15s")),
    ("state_dir", Default::One("/run/portleak")),
    ("node_name", Default::One("")),
    ("webhook", Default::List),
    ("broken_webhook", Default::List),
    ("webhook_headers_file", Default::One("")),
    ("engine", Default::List),
    ("ignore_port", Default::List),
    ("ignore_container", Default::List),
    ("ignore_namespace", Default::List),
    ("disable_hooks", Default::List),
    ("log_level", Default::One("info")),
    ("reclaim", Default::One("enabled")),
    ("auto_reclaim", Default::List),
    ("auto_reclaim_delay", Default::One("60s")),
    ("auto_reclaim_per_hour", Default::One("10")),
    ("auto_reclaim_breaker", Default::One("5")),
    ("auto_reclaim_pause_file", Default::One("/etc/portleak/paused")),
    ("history_dir", Default::One("/var/lib/portleak")),
    ("history_mib", Default::One("32")),
    ("history_age", Default::One("30d")),
    ("kubernetes_events", Default::One("disabled")),
    ("node_condition", Default::One("disabled")),
    ("read_key_file", Default::One("")),
];

/// A setting's text, and where it came from.
#[derive(Clone, Debug)]
struct Given {
    values: Vec<String>,
    origin: String,
    /// In the file.
    line: Option<usize>,
}

#[derive(Debug)]
pub struct Settings {
    pub listen: SocketAddr,
    pub policy: Policy,
    pub interval: Duration,
    pub state_dir: PathBuf,
    pub node_name: String,
    pub webhooks: Vec<WebhookUrl>,
    pub broken_webhooks: Vec<WebhookUrl>,
    pub engines: Vec<(Api, String)>,
    pub disabled_hooks: BTreeSet<Hook>,
    pub log_level: log::LevelFilter,
    pub may_reclaim: bool,
    pub automatic: AutoPolicy,
    pub pause_file: PathBuf,
    pub history: Option<Retention>,
    pub headers_file: Option<PathBuf>,
    pub has_events: bool,
    pub has_node_condition: bool,
    pub read_key_file: Option<PathBuf>,
    given: Layers,
}

#[derive(Debug)]
struct Layers(BTreeMap<&'static str, Given>);

impl Layers {
    fn list<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>> {
        let Some(given) = self.0.get(key) else { return Ok(Vec::new()) };
        let place =
            given.line.map_or(given.origin.clone(), |line| format!("{}, line {line}: {key}", given.origin));
        ensure!(given.values.len() <= MAX_LIST, "{place}: there are more than {MAX_LIST} values; give fewer");
        given
            .values
            .iter()
            .map(|value| parse(value.trim()).map_err(|problem| anyhow!("{place}: {problem}")))
            .collect()
    }

    fn one<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<T> {
        self.list(key, parse)?.pop().ok_or_else(|| anyhow!("{key} has no value; give it one"))
    }
}

impl Settings {
    /// `flags` gives the values that the command line has for a key.
    pub fn load(config: Option<&Path>, flags: impl Fn(&str) -> Vec<String>) -> Result<Self> {
        let mut variables = BTreeMap::new();
        for (name, value) in std::env::vars_os() {
            if let Some(name) = name.to_str().filter(|name| name.starts_with("PORTLEAK_")) {
                let value =
                    value.into_string().map_err(|_| anyhow!("{name} is not UTF-8 text; set it again"))?;
                variables.insert(name.to_owned(), value);
            }
        }
        let named =
            config.or(variables.get("PORTLEAK_CONFIG").filter(|path| !path.is_empty()).map(Path::new));
        let path = named.or(Some(Path::new(DEFAULT_FILE)).filter(|path| path.exists()));
        Self::resolve(path.map(file::read).transpose()?.unwrap_or_default(), &variables, flags)
    }

    fn resolve(
        mut given: BTreeMap<&'static str, Given>,
        variables: &BTreeMap<String, String>,
        flags: impl Fn(&str) -> Vec<String>,
    ) -> Result<Self> {
        for (key, default) in KEYS {
            let name = format!("PORTLEAK_{}", key.to_uppercase());
            if let Some(value) = variables.get(&name).filter(|value| !value.trim().is_empty()) {
                given.insert(key, Given { values: vec![value.clone()], origin: name, line: None });
            } else if !given.contains_key(key) {
                let values =
                    if let Default::One(value) = default { vec![value.to_owned()] } else { Vec::new() };
                given.insert(key, Given { values, origin: "default".to_owned(), line: None });
            }
        }
        // Kubernetes sets variables such as PORTLEAK_PORT itself, so only a near miss is a mistake.
        for name in variables.keys() {
            let key = name["PORTLEAK_".len()..].to_lowercase();
            if let Some((meant, _)) =
                KEYS.iter().find(|(known, _)| strsim::damerau_levenshtein(known, &key) == 1)
            {
                bail!("there is no variable {name}; the nearest is PORTLEAK_{}", meant.to_uppercase());
            }
        }
        for (key, values) in
            KEYS.map(|(key, _)| (key, flags(key))).into_iter().filter(|(_, values)| !values.is_empty())
        {
            given.insert(key, Given { values, origin: format!("--{}", key.replace('_', "-")), line: None });
        }
        for (key, _) in KEYS.iter().filter(|(_, default)| matches!(default, Default::List)) {
            if let Some(list) = given.get_mut(key) {
                list.values = list.values.iter().flat_map(|value| split(key, value)).collect();
            }
        }

        let given = Layers(given);
        let (bytes, age) = (
            given.one("history_mib", |it| values::number(it, 1..=256))? << 20,
            given.one("history_age", values::age)?,
        );
        let directory = given.one("history_dir", values::directory_or_off)?;
        let settings = Self {
            history: directory.map(|directory| Retention { directory, bytes: bytes as u64, age }),
            automatic: AutoPolicy {
                modes: values::modes(&given.list("auto_reclaim", values::mode)?),
                delay: given.one("auto_reclaim_delay", values::grace)?,
                per_hour: given.one("auto_reclaim_per_hour", |it| values::number(it, 1..=1000))?,
                breaker: given.one("auto_reclaim_breaker", |it| values::number(it, 2..=1000))?,
            },
            pause_file: given.one("auto_reclaim_pause_file", values::directory)?,
            headers_file: given.one("webhook_headers_file", values::optional_file)?,
            has_events: given.one("kubernetes_events", values::switch)?,
            has_node_condition: given.one("node_condition", values::switch)?,
            read_key_file: given.one("read_key_file", values::optional_file)?,
            listen: given.one("listen", values::listen)?,
            policy: Policy {
                grace: given.one("grace", values::grace)?,
                forward_grace: given.one("forward_grace", values::grace)?,
                ignore: Ignore {
                    ports: given.list("ignore_port", values::port_range)?,
                    containers: given.list("ignore_container", values::pattern)?,
                    namespaces: given.list("ignore_namespace", values::namespace)?,
                },
            },
            interval: given.one("interval", values::interval)?,
            state_dir: given.one("state_dir", values::directory)?,
            node_name: given.one("node_name", |name| Ok(values::node_name(name)))?,
            webhooks: given.list("webhook", values::webhook)?,
            broken_webhooks: given.list("broken_webhook", values::webhook)?,
            engines: given.list("engine", values::engine)?,
            disabled_hooks: given.list("disable_hooks", values::hook)?.into_iter().collect(),
            log_level: given.one("log_level", values::log_level)?,
            may_reclaim: given.one("reclaim", values::switch)?,
            given,
        };
        ensure!(
            settings.webhooks.len().max(settings.broken_webhooks.len()) <= MAX_WEBHOOKS,
            "there are more than {MAX_WEBHOOKS} webhooks; give fewer"
        );
        ensure!(
            settings.has_events || !settings.has_node_condition,
            "node_condition needs kubernetes_events; enable that too"
        );
        Ok(settings)
    }

    pub fn is_default(&self, key: &str) -> bool {
        self.given.0.get(key).is_none_or(|given| given.origin == "default")
    }

    /// Whether it is set in the file that the systemd unit reads.
    pub fn is_from_default_file(&self, key: &str) -> bool {
        self.given.0.get(key).is_some_and(|given| given.origin == DEFAULT_FILE)
    }

    /// The settings in force as a config file, each with its origin. Webhooks lose their secret part.
    pub fn describe(&self) -> String {
        let duration = |duration: Duration| vec![values::spell_duration(duration)];
        let mut out = String::new();
        for (key, default) in KEYS {
            let Some(given) = self.given.0.get(key) else { continue };
            let trimmed = given.values.iter().map(|value| value.trim().to_owned());
            let values: Vec<String> = match key {
                "listen" => vec![self.listen.to_string()],
                "grace" => duration(self.policy.grace),
                "forward_grace" => duration(self.policy.forward_grace),
                "interval" => duration(self.interval),
                "auto_reclaim_delay" => duration(self.automatic.delay),
                "node_name" => vec![self.node_name.clone()],
                "webhook" => self.webhooks.iter().map(WebhookUrl::to_string).collect(),
                "broken_webhook" => self.broken_webhooks.iter().map(WebhookUrl::to_string).collect(),
                "ignore_port" | "disable_hooks" | "log_level" | "reclaim" | "auto_reclaim"
                | "history_age" | "kubernetes_events" | "node_condition" => {
                    trimmed.map(|value| value.to_lowercase()).collect()
                }
                _ => trimmed.collect(),
            };
            let quoted: Vec<String> =
                values.iter().map(|value| serde_json::Value::from(value.as_str()).to_string()).collect();
            let value = if matches!(default, Default::List) {
                format!("[{}]", quoted.join(", "))
            } else {
                quoted.concat()
            };
            let origin = if given.line.is_some() { "config file" } else { &given.origin };
            let _ = writeln!(out, "{:<48} # {origin}", text::plain(&format!("{key} = {value}")));
        }
        out
    }
}

/// A URL or a path may have commas of its own, so a list of them is split only where the next one begins.
fn split(key: &str, list: &str) -> Vec<String> {
    let begins_value = |part: &str| match key {
        "webhook" | "broken_webhook" => values::begins_webhook(part),
        "engine" => part.contains('=') || part.trim().starts_with('/'),
        _ => true,
    };
    if list.trim().is_empty() {
        return vec![String::new()];
    }
    let mut values: Vec<String> = Vec::new();
    for part in list.split(',').filter(|part| !part.trim().is_empty()) {
        match values.last_mut() {
            Some(value) if !begins_value(part) => *value = format!("{value},{part}"),
            _ => values.push(part.to_owned()),
        }
    }
    values
}
