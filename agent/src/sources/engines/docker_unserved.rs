//! The ports that Docker's containers ask for and do not have: after a start that failed, in a network that
//! publishes nothing, or because they have exited.
//!
//! They come from Docker's files. Its list has neither errors nor settings, and a question about one container
//! hangs for as long as that is being started.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Endpoint, files, transport};
use crate::model::{Fate, Protocol, Published, Runtime, Unserved, addresses_overlap, is_hex_id, text};
use crate::profiles::{docker, kubernetes};

/// The containers that have changed last.
const MAX_CONTAINERS: usize = 128;
const MAX_PORTS: usize = 64;
const MAX_FILE_BYTES: u64 = 8 << 20;

/// By container, for as long as its file stays as it is.
#[derive(Clone, Default)]
pub struct Known(BTreeMap<String, (SystemTime, Vec<Unserved>)>);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Record {
    name: String,
    state: State,
    config: Config,
    network_settings: Option<NetworkSettings>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct State {
    running: bool,
    error: String,
    exit_code: i64,
    finished_at: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Config {
    labels: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NetworkSettings {
    networks: Option<BTreeMap<String, serde::de::IgnoredAny>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Network {
    internal: bool,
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

/// The newest first. `publishing` are the containers that run and have ports.
pub async fn list(endpoint: &Endpoint, publishing: Vec<String>, known: &mut Known) -> Result<Vec<Unserved>> {
    let before = known.clone();
    *known = files::on_thread(endpoint, move |endpoint| read_all(endpoint, &publishing, before)).await?;
    let mut all = Vec::from_iter(known.0.values().flat_map(|(_, own)| own).cloned());
    all.sort_by_key(|it| std::cmp::Reverse(it.unix_millis));
    let mut internal: BTreeMap<String, bool> = BTreeMap::new();
    for unserved in &mut all {
        let Fate::Ignored { network, is_internal } = &mut unserved.fate else { continue };
        if !internal.contains_key(network) {
            let answer = transport::get(endpoint, &format!("/networks/{network}")).await.unwrap_or_default();
            internal.insert(
                network.clone(),
                serde_json::from_slice(&answer).is_ok_and(|it: Network| it.internal),
            );
        }
        *is_internal = internal[network];
    }
    Ok(all)
}

fn read_all(endpoint: &Endpoint, publishing: &[String], mut known: Known) -> Known {
    let Some(home) = endpoint.data_directory.as_ref().map(|it| format!("{it}/containers")) else {
        return Known::default();
    };
    let ids = endpoint.root.list(&home).into_iter().filter(|id| is_hex_id(id) && !publishing.contains(id));
    let changed =
        |id: String| Some((endpoint.root.modified(&format!("{home}/{id}/config.v2.json")).ok()?, id));
    let mut newest = Vec::from_iter(ids.filter_map(changed));
    newest.sort_unstable_by(|a, b| b.cmp(a));
    let each = newest.into_iter().take(MAX_CONTAINERS).map(|(changed, id)| {
        let as_before = known.0.remove(&id).filter(|(then, _)| *then == changed);
        let anew =
            || (changed, read_one(endpoint, &format!("{home}/{id}"), &id, changed).unwrap_or_default());
        (id.clone(), as_before.unwrap_or_else(anew))
    });
    Known(each.collect())
}

fn read<T: DeserializeOwned>(endpoint: &Endpoint, path: &str) -> Option<T> {
    serde_json::from_slice(&endpoint.root.read(path, MAX_FILE_BYTES).ok()?).ok()
}

fn read_one(endpoint: &Endpoint, directory: &str, id: &str, changed: SystemTime) -> Option<Vec<Unserved>> {
    let settings: HostConfig = read(endpoint, &format!("{directory}/hostconfig.json"))?;
    let wanted = Vec::from_iter(settings.published());
    wanted.first()?;
    let Record { name, state, config, network_settings } =
        read(endpoint, &format!("{directory}/config.v2.json"))?;
    let labels = config.labels.unwrap_or_default();
    let mut container = kubernetes::owner(id, Runtime::Docker, &labels);
    container.name = container.name.or(kubernetes::name(name.trim_start_matches('/')));
    let (time, fates) = if state.running {
        let network = text::name(network_settings?.networks?.into_keys().next()?.as_bytes());
        let ignored = Fate::Ignored { network, is_internal: false };
        (changed, Vec::from_iter(wanted.into_iter().map(|port| (port, ignored.clone()))))
    } else if state.error.is_empty() {
        let exited = Fate::Exited(state.exit_code as u8);
        let finished = humantime::parse_rfc3339(&state.finished_at).ok()?;
        (finished, Vec::from_iter(wanted.into_iter().map(|port| (port, exited.clone()))))
    } else {
        (changed, vec![failure(&state.error, &wanted)?])
    };
    let unix_millis = time.duration_since(UNIX_EPOCH).ok()?.as_millis() as u64;
    let compose = docker::compose(&labels);
    let unserved = |(wanted, fate)| Unserved {
        container: container.clone(),
        compose: compose.clone(),
        wanted,
        fate,
        unix_millis,
    };
    Some(fates.into_iter().take(MAX_PORTS).map(unserved).collect())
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

/// Docker has no field for which port it was, only the error's own words.
fn failure(error: &str, wanted: &[Published]) -> Option<(Published, Fate)> {
    // The host's port comes first. Docker 28 goes on with the container's address and port.
    let number_in = |part: &str| {
        let (digits, rest) = part.split_at(part.find(|c: char| !c.is_ascii_digit()).unwrap_or(part.len()));
        digits.parse::<u16>().ok().filter(|_| !rest.starts_with('.'))
    };
    let without_ipv6: String = error.split(['[', ']']).step_by(2).collect();
    let mut numbers = without_ipv6.split(':').skip(1).filter_map(number_in);
    let number = numbers.find(|number| wanted.iter().any(|port| port.host.port() == *number))?;
    let mut named = wanted.iter().filter(|port| port.host.port() == number);
    let says = |words: &str| error.contains(words);
    let has_its_address = |port: &&Published| says(&port.host.to_string());
    let other_protocol = |port: &&Published| if port.protocol == Protocol::Tcp { "udp" } else { "tcp" };
    let has_its_protocol = |port: &&Published| {
        !says(&format!("listen {}", other_protocol(port))) && !says(&format!("/{}:", other_protocol(port)))
    };
    let port = *named.clone().filter(has_its_protocol).max_by_key(has_its_address).or(named.next())?;
    let collides = |other: &&Published| {
        other.port() == port.port() && addresses_overlap(other.host.ip(), port.host.ip())
    };
    let fate = match () {
        _ if says("cannot assign requested address") => Fate::NoSuchAddress,
        _ if !says("port is already allocated") && !says("address already in use") => return None,
        _ if wanted.iter().filter(collides).count() > 1 => Fate::AskedTwice,
        _ => Fate::InUse,
    };
    Some((port, fate))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_two_bindings_the_refused_one_is_blamed() {
        let bindings = serde_json::json!({"PortBindings": {
            "53/tcp": [{"HostPort": "53"}], "53/udp": [{"HostPort": "53"}],
            "80/tcp": [{"HostPort": "8080"}], "9000/tcp": [{"HostPort": "80"}], "9001/tcp": [{"HostPort": "172"}]}});
        let wanted = Vec::from_iter(serde_json::from_value::<HostConfig>(bindings).unwrap().published());
        for (binding, expected) in [
            ("for 0.0.0.0:53:172.17.0.2:53/udp", "53/udp"),
            ("for 0.0.0.0:53:172.17.0.2:53/tcp", "53/tcp"),
            ("0.0.0.0:53/udp", "53/udp"),
            ("for 0.0.0.0:8080:172.17.0.2:80/tcp", "8080/tcp"),
            ("for 0.0.0.0:80:172.17.0.2:9000/tcp", "80/tcp"),
            ("[2001:db8::80]:8080/tcp", "8080/tcp"),
        ] {
            let error = format!("failed to bind host port {binding}: address already in use");
            assert_eq!(failure(&error, &wanted).unwrap().0.port().to_string(), expected, "{binding}");
        }
    }

    #[test]
    fn the_refused_port_is_one_that_the_container_asked_for() {
        let bindings = serde_json::json!({"PortBindings": {
            "5353/udp": [{"HostPort": "53"}], "80/tcp": [{"HostPort": "81"}], "81/tcp": [{"HostPort": "81"}], "82/tcp": null}});
        let wanted = Vec::from_iter(serde_json::from_value::<HostConfig>(bindings).unwrap().published());
        for (error, expected) in [
            (
                "driver failed on endpoint web: Bind for 0.0.0.0:53 failed: port is already allocated",
                Some((53, Fate::InUse)),
            ),
            (
                "Error starting userland proxy: listen udp4 0.0.0.0:53: bind: address already in use",
                Some((53, Fate::InUse)),
            ),
            (
                "failed to bind host port 0.0.0.0:53/udp: cannot assign requested address",
                Some((53, Fate::NoSuchAddress)),
            ),
            ("Bind for 0.0.0.0:81 failed: port is already allocated", Some((81, Fate::AskedTwice))),
            ("Bind for 0.0.0.0:54 failed: port is already allocated", None),
            ("executable file not found", None),
        ] {
            assert_eq!(failure(error, &wanted).map(|(port, fate)| (port.host.port(), fate)), expected);
        }
    }
}
