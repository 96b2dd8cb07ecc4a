//! Settings: a flag beats a variable, which beats the file, which beats the default.

mod file;
pub mod flags;
mod layers;
pub mod table;
#[cfg(test)]
mod tests;
pub mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use self::file::DEFAULT_FILE;
use self::layers::{Layers, Origin};
use crate::ledger::{Ignore, Policy};
use crate::model::{Api, AutoPolicy, PortPattern};
use crate::notify::alerts::webhook::WebhookUrl;
use crate::sources::probes::Hook;
use crate::store::history::Retention;

const MAX_WEBHOOKS: usize = 8;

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
    pub read_group: Option<String>,
    given: Layers,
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
        file: Layers,
        variables: &BTreeMap<String, String>,
        flags: impl Fn(&str) -> Vec<String>,
    ) -> Result<Self> {
        let given = file.under(variables, flags)?;
        let bytes = given.one("history_mib", |it| values::number(it, 1..=256))? << 20;
        let age = given.one("history_age", values::age)?;
        let directory = given.one("history_dir", values::directory_or_off)?;
        let ranges = |(numbers, protocol): (RangeInclusive<u16>, _)| {
            PortPattern { number: *numbers.start(), last: *numbers.end(), protocol, address: None }.ranges()
        };
        let settings = Self {
            history: directory.map(|directory| Retention { directory, bytes: bytes as u64, age }),
            automatic: AutoPolicy {
                modes: values::modes(&given.list("auto_reclaim", values::mode)?),
                delay: given.one("auto_reclaim_delay", values::grace)?,
                per_hour: given.one("auto_reclaim_per_hour", |it| values::number(it, 1..=1000))?,
                breaker: given.one("auto_reclaim_breaker", |it| values::number(it, 2..=1000))?,
                starts: given.one("auto_reclaim_start", values::switch)?,
            },
            pause_file: given.one("auto_reclaim_pause_file", values::directory)?,
            headers_file: given.one("webhook_headers_file", values::optional_file)?,
            has_events: given.one("kubernetes_events", values::switch)?,
            has_node_condition: given.one("node_condition", values::switch)?,
            read_key_file: given.one("read_key_file", values::optional_file)?,
            read_group: given.one("read_group", values::group)?,
            listen: given.one("listen", values::listen)?,
            policy: Policy {
                grace: given.one("grace", values::grace)?,
                forward_grace: given.one("forward_grace", values::grace)?,
                allow_exposed: given
                    .list("allow_exposed", values::port_range)?
                    .into_iter()
                    .flat_map(ranges)
                    .collect(),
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
        matches!(self.given.origin(key), Origin::Default)
    }

    /// Whether it is set in the file that the systemd unit reads.
    pub fn is_from_default_file(&self, key: &str) -> bool {
        matches!(self.given.origin(key), Origin::File { path, .. } if path == DEFAULT_FILE)
    }

    /// The settings in force as a config file, each with its origin. Webhooks lose their secret part.
    pub fn describe(&self) -> String {
        self.given.describe()
    }
}
