//! The ports that a Compose project publishes. Compose itself merges its files and fills in their variables.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::model::PortPattern;

#[derive(Deserialize)]
pub struct Project {
    pub name: String,
    services: BTreeMap<String, Service>,
}

#[derive(Deserialize)]
struct Service {
    #[serde(default)]
    ports: Vec<Mapping>,
}

#[derive(Deserialize)]
struct Mapping {
    /// A text or a number, and none where Docker is to pick the port.
    published: Option<Value>,
    protocol: Option<String>,
    host_ip: Option<String>,
}

impl Project {
    /// With no file, Compose looks for its usual ones.
    pub fn read(files: &[PathBuf]) -> Result<Self> {
        let mut command = Command::new("docker");
        command.arg("compose").args(files.iter().flat_map(|file| ["--file".as_ref(), file.as_os_str()]));
        let output = command.args(["config", "--format", "json"]).stdin(Stdio::null()).output();
        let output = output.context("cannot run `docker compose`; install it, or name the ports")?;
        ensure!(
            output.status.success(),
            "`docker compose config` fails: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
        serde_json::from_slice(&output.stdout)
            .context("cannot read what `docker compose config` prints; name the ports")
    }

    pub fn ports(&self) -> Result<Vec<PortPattern>> {
        let written = |mapping: &Mapping| {
            let published = mapping.published.as_ref()?;
            let numbers = published.as_str().map_or(published.to_string(), str::to_owned);
            let protocol = mapping.protocol.as_deref().unwrap_or("tcp");
            let is_fixed = !["", "0"].contains(&&*numbers) && protocol != "sctp";
            is_fixed
                .then(|| format!("{}:{numbers}/{protocol}", mapping.host_ip.as_deref().unwrap_or_default()))
        };
        let each = self.services.values().flat_map(|service| &service.ports).filter_map(written);
        each.map(|text| text.parse().map_err(|problem| anyhow!("the project publishes {text}: {problem}")))
            .collect()
    }
}
