//! The `docker run`s that Docker refused for a port. Only its API says which container it was.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{Endpoint, transport};
use crate::model::{Protocol, Published, RefusedStart, Runtime, is_hex_id};
use crate::profiles::kubernetes;

/// The newest eight containers that have never run.
const CREATED: &str = "/containers/json?all=1&limit=8&filters=%7B%22status%22:%5B%22created%22%5D%7D";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Created {
    id: String,
    created: u64,
    labels: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Details {
    name: String,
    state: State,
    host_config: HostConfig,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct State {
    error: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct HostConfig {
    /// By `80/tcp`.
    port_bindings: Option<BTreeMap<String, Option<Vec<Binding>>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Binding {
    host_ip: Option<String>,
    host_port: String,
}

pub async fn list(endpoint: &Endpoint) -> Result<Vec<RefusedStart>> {
    let created: Vec<Created> = serde_json::from_slice(&transport::get(endpoint, CREATED).await?)
        .context("its answer is not a list of containers")?;
    let mut refused = Vec::new();
    for Created { id, created, labels } in created.into_iter().filter(|it| is_hex_id(&it.id)).take(8) {
        // It may have been removed meanwhile.
        let Ok(body) = transport::get(endpoint, &format!("/containers/{id}/json")).await else { continue };
        let Ok(details) = serde_json::from_slice::<Details>(&body) else { continue };
        let mut container = kubernetes::owner(&id, Runtime::Docker, &labels.unwrap_or_default());
        container.name = container.name.or(kubernetes::name(details.name.trim_start_matches('/')));
        refused.extend(details.refused_port().map(|wanted| RefusedStart {
            container,
            wanted,
            unix_seconds: created,
            daemon_pid: endpoint.listener.map_or(0, |listener| listener.pid),
        }));
    }
    Ok(refused)
}

impl HostConfig {
    /// The fixed host ports that the container asks for.
    pub fn published(&self) -> impl Iterator<Item = Published> {
        let bindings = self.port_bindings.iter().flatten();
        let bindings =
            bindings.flat_map(|(inner, hosts)| hosts.iter().flatten().map(move |host| (inner, host)));
        bindings.filter_map(|(inner, host)| {
            let (container_port, protocol) = inner.split_once('/')?;
            let address = host.host_ip.as_ref().and_then(|address| address.parse().ok());
            Some(Published {
                protocol: Protocol::from_name(protocol)?,
                host: SocketAddr::new(address.unwrap_or([0; 4].into()), host.host_port.parse().ok()?),
                container_port: container_port.parse().ok()?,
            })
        })
    }
}

impl Details {
    /// The API has no field for which port it was, only the error's own words.
    fn refused_port(&self) -> Option<Published> {
        let error = &self.state.error;
        ["port is already allocated", "address already in use"]
            .iter()
            .find(|words| error.contains(*words))?;
        let is_named = |port: &str| {
            error
                .split(':')
                .skip(1)
                .any(|part| part.split(|c: char| !c.is_ascii_digit()).next() == Some(port))
        };
        self.host_config.published().find(|wanted| is_named(&wanted.host.port().to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_refused_port_is_one_that_the_container_asked_for() {
        for (error, expected) in [
            (
                "driver failed on endpoint web: Bind for 0.0.0.0:53 failed: port is already allocated",
                Some("0.0.0.0:53"),
            ),
            (
                "Error starting userland proxy: listen udp4 0.0.0.0:53: bind: address already in use",
                Some("0.0.0.0:53"),
            ),
            ("failed to bind host port 0.0.0.0:53/udp: address already in use", Some("0.0.0.0:53")),
            ("Bind for 0.0.0.0:54 failed: port is already allocated", None),
            ("executable file not found", None),
        ] {
            let bindings =
                serde_json::json!({"PortBindings": {"5353/udp": [{"HostPort": "53"}], "80/tcp": null}});
            let details =
                serde_json::json!({"Name": "/web", "State": {"Error": error}, "HostConfig": bindings});
            let found = serde_json::from_value::<Details>(details).unwrap().refused_port();
            assert_eq!(
                found.map(|it| (it.protocol, it.host)),
                expected.map(|it| (Protocol::Udp, it.parse().unwrap()))
            );
        }
    }
}
