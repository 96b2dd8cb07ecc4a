//! Docker, as root or rootless. The path has no version, so every daemon answers in its newest.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};
use foldhash::HashSet;
use serde::Deserialize;

use super::{Endpoint, Listing, Wanted, docker_starts, docker_store, docker_unserved, files, transport};
use crate::model::{
    Api, ContainerId, DockerDaemon, EngineState, ListedContainer, Protocol, Published, Runtime, Unserved,
    is_hex_id,
};
use crate::profiles::{docker, kubernetes};
use crate::sources::host::{self, Root};
use crate::sources::{census, cgroup};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Container {
    id: String,
    state: String,
    image: Option<String>,
    names: Option<Vec<String>>,
    ports: Option<Vec<PortBinding>>,
    labels: Option<BTreeMap<String, String>>,
    network_settings: Option<NetworkSettings>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct PortBinding {
    #[serde(rename = "IP")]
    ip: Option<String>,
    private_port: u16,
    public_port: Option<u16>,
    r#type: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NetworkSettings {
    networks: Option<BTreeMap<String, Option<Network>>>,
}

#[derive(Deserialize)]
struct Network {
    #[serde(rename = "IPAddress")]
    ipv4: Option<String>,
    #[serde(rename = "GlobalIPv6Address")]
    ipv6: Option<String>,
}

#[derive(Default)]
pub struct Known {
    store: docker_store::Known,
    writes_rules: bool,
}

pub async fn list(endpoint: &Endpoint, wanted: &Wanted, known: &mut Known) -> Result<Listing> {
    let all_starts = wanted.all_starts.then_some(&wanted.ids[..]);
    let mut containers = parse(&transport::get(endpoint, "/containers/json").await?)?;
    add_by_id(endpoint, &mut containers, &wanted.ids).await?;
    let sole_engine_of = endpoint.is_alone.then_some(Runtime::Docker);
    let mut listing = Listing { containers, lists_all_running: true, sole_engine_of, ..Listing::default() };
    // A user's daemon has its ports and rules in a network namespace of its own.
    if let (None, Some(listener), Some(home)) =
        (endpoint.user, endpoint.listener, endpoint.data_directory.clone())
    {
        let before = std::mem::take(known);
        match files::on_thread(endpoint, move |_| read_files(listener.pid, &home, before)).await.flatten() {
            Ok(read) => *known = read,
            Err(error) => listing.unreadable.push(format!(
                "cannot read its network store: {error:#}, so a port that it refuses from its records may look free"
            )),
        }
        listing.store = known.store.as_ref().map(|(_, store)| store.clone());
    }
    let with_bindings = docker_starts::not_running(&listing);
    add_by_id(endpoint, &mut listing.containers, &with_bindings).await?;
    docker_starts::mark(endpoint, &mut listing, with_bindings, all_starts).await?;
    // Only the bridge driver has bindings in the store, and other drivers publish in their own ways.
    let bindings =
        listing.store.iter().filter(|_| known.writes_rules).flat_map(|store| store.reservations.iter());
    let bridged: HashSet<&ContainerId> =
        bindings.filter_map(|binding| binding.record.container.as_ref()).collect();
    listing.containers.iter_mut().for_each(|listed| listed.has_rules = bridged.contains(&listed.owner.id));
    Ok(listing)
}

pub async fn unserved(
    endpoint: &Endpoint,
    listing: &Listing,
    known: &mut docker_unserved::Known,
) -> Option<Vec<Unserved>> {
    // One that is being started has its ports, or will say so.
    let is_busy = |it: &&ListedContainer| {
        it.state == EngineState::Starting || it.published.as_ref().is_some_and(|ports| !ports.is_empty())
    };
    let busy = listing.containers.iter().filter(is_busy).map(|it| it.owner.id.to_string()).collect();
    docker_unserved::list(endpoint, busy, known).await.ok()
}

pub fn daemon(endpoint: &Endpoint) -> Option<DockerDaemon> {
    let pid = endpoint.listener.filter(|_| endpoint.api == Api::Docker)?.pid;
    let path = host::without_var(&endpoint.path);
    let socket =
        if endpoint.mount_namespace.is_some() { format!("/proc/{pid}/root{path}") } else { path.to_owned() };
    let cgroups = host::read_text(&format!("/proc/{pid}/cgroup")).unwrap_or_default();
    Some(DockerDaemon { pid, socket, unit: cgroup::parse(&cgroups, &[]).service })
}

/// The only call that changes anything.
pub async fn start(endpoint: &Endpoint, id: &str) -> Result<()> {
    transport::post(endpoint, &format!("/containers/{id}/start")).await
}

/// Hosts keep thousands of exited containers, so those are asked for only by id.
async fn add_by_id(
    endpoint: &Endpoint,
    containers: &mut Vec<ListedContainer>,
    ids: &[ContainerId],
) -> Result<()> {
    let is_missing =
        |id: &&ContainerId| is_hex_id(id) && !containers.iter().any(|known| known.owner.id == **id);
    let missing: Vec<String> = ids.iter().filter(is_missing).map(|id| format!("%22{id}%22")).collect();
    if !missing.is_empty() {
        let path = format!("/containers/json?all=1&filters=%7B%22id%22:%5B{}%5D%7D", missing.join(","));
        containers.extend(parse(&transport::get(endpoint, &path).await?)?);
    }
    Ok(())
}

fn read_files(pid: u32, data_directory: &str, known: Known) -> Result<Known> {
    let daemon = census::identify_process(pid).context("the daemon has ended")?;
    let writes_rules = match &known.store {
        Some((_, store)) if store.daemon == daemon => known.writes_rules,
        _ => {
            let command = host::read_text(&format!("/proc/{pid}/cmdline"))?;
            let arguments: Vec<String> = command.split('\0').map(str::to_owned).collect();
            docker::writes_rules(&arguments, |path| Root(pid).read(path, 1 << 20).ok())
        }
    };
    Ok(Known { store: docker_store::read(daemon, data_directory, known.store)?, writes_rules })
}

fn parse(body: &[u8]) -> Result<Vec<ListedContainer>> {
    let containers: Vec<Container> =
        serde_json::from_slice(body).context("its answer is not a list of containers")?;
    containers.into_iter().map(describe).collect()
}

fn describe(container: Container) -> Result<ListedContainer> {
    anyhow::ensure!(is_hex_id(&container.id), "its answer has a container without an id");
    let state = match container.state.as_str() {
        "running" | "paused" => EngineState::Running,
        "restarting" => EngineState::Starting,
        "exited" | "dead" | "removing" => EngineState::Exited,
        _ => EngineState::Unclear,
    };
    let labels = container.labels.unwrap_or_default();
    let mut owner = kubernetes::owner(&container.id, Runtime::Docker, &labels);
    // A link gives a container further names, of the form /other/alias.
    let names = container.names.unwrap_or_default();
    let own_name = names.iter().map(|name| name.trim_start_matches('/')).find(|name| !name.contains('/'));
    owner.name = owner.name.or(own_name.and_then(kubernetes::name));
    let published = container.ports.into_iter().flatten().filter_map(|binding| {
        let address =
            binding.ip.and_then(|address| address.parse().ok()).unwrap_or(IpAddr::V4(Ipv4Addr::UNSPECIFIED));
        let host = SocketAddr::new(address, binding.public_port.filter(|port| *port != 0)?);
        Some(Published {
            protocol: Protocol::from_name(&binding.r#type)?,
            host,
            container_port: binding.private_port,
        })
    });
    let networks = container.network_settings.and_then(|settings| settings.networks).unwrap_or_default();
    let addresses = networks.into_values().flatten().flat_map(|network| [network.ipv4, network.ipv6]);
    Ok(ListedContainer {
        owner,
        state,
        compose: docker::compose(&labels),
        image: container.image.as_deref().and_then(kubernetes::name),
        published: (state == EngineState::Running).then(|| published.collect()),
        addresses: addresses.filter_map(|address| address?.parse().ok()).collect(),
        ..ListedContainer::default()
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn reply() -> String {
        r#"[{"Id": "ID", "State": "running", "Names": ["/db/web", "/web"], "Labels": null,
             "Ports": [{"PrivatePort": 443, "Type": "tcp"}, {"IP": "::", "PrivatePort": 80, "PublicPort": 8080, "Type": "tcp"},
                       {"IP": "0.0.0.0", "PrivatePort": 9, "PublicPort": 9, "Type": "sctp"}],
             "NetworkSettings": {"Networks": {"bridge": {"IPAddress": "172.17.0.2", "GlobalIPv6Address": ""}}}},
            {"Id": "ID", "State": "exited", "Names": ["/k8s_POD_x"], "Ports": null,
             "Labels": {"io.kubernetes.container.name": "POD", "io.kubernetes.pod.name": "web-0", "io.kubernetes.pod.namespace": "shop"}}]"#
            .replace("\"ID\"", &format!("\"{}\"", "a".repeat(64)))
    }

    #[test]
    fn names_ports_and_addresses_are_read() {
        let [web, sandbox] = &parse(reply().as_bytes()).unwrap()[..] else { panic!() };
        let published =
            Published { protocol: Protocol::Tcp, host: "[::]:8080".parse().unwrap(), container_port: 80 };
        assert_eq!((web.owner.label().as_str(), &web.published), ("web", &Some(vec![published])));
        assert_eq!(web.addresses, [IpAddr::from([172, 17, 0, 2])]);
        assert_eq!(
            (sandbox.owner.label().as_str(), sandbox.state, &sandbox.published),
            ("shop/web-0", EngineState::Exited, &None)
        );
    }

    #[test]
    fn garbage_is_an_error_and_never_an_empty_list() {
        for body in ["", "null", "{}", "[{}]", r#"[{"Id": "x", "State": "running"}]"#] {
            assert!(parse(body.as_bytes()).is_err(), "{body}");
        }
    }

    proptest! {
        #![proptest_config(crate::tests::fuzz::config())]
        #[test]
        fn a_damaged_reply_never_panics(bytes in crate::tests::fuzz::damaged(reply())) {
            let _ = parse(&bytes);
        }
    }
}
