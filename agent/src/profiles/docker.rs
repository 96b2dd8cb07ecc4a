//! Docker, as root or rootless. Its rules share one chain, and none names its container.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use super::dialect::{ChainRole, Dialect, Home};
use super::profile::{Aftermath, Daemon, Fix, LostRule, Part, PortHolder, Profile, Program, option};
use crate::model::text::{count, shell_word};
use crate::model::{Api, Compose, EngineNetwork, EngineRecord, Kept, Runtime, Tool, short_id};

/// dockerd keeps this file of its data directory open, and no two daemons can share it.
pub const FILE_IN_DATA_DIRECTORY: &str = "/volumes/metadata.db";
/// Its networks and their port bindings, also in the data directory.
pub const NETWORK_STORE: &str = "/network/files/local-kv.db";

const DEFAULT_NETWORK: &str = "bridge";
pub const DEFAULT_SOCKET: &str = "/run/docker.sock";

pub const PROFILE: Profile = Profile {
    runtime: Some(Runtime::Docker),
    cgroup_prefixes: &["docker-"],
    container_parents: &["docker"],
    own_cgroups: &["docker"],
    run_directory: Some("/run/docker"),
    daemons: &[
        Daemon { name: "dockerd*root*", part: Part::RunsContainers, apis: &[] },
        Daemon { name: "dockerd*", part: Part::RunsContainers, apis: &[Api::Docker] },
        Daemon { name: "cri-dockerd", part: Part::Client, apis: &[Api::Cri] },
    ],
    host_port_holders: &["cri-dockerd"],
    works_through: Some(Runtime::Containerd),
    cri_name: Some("docker"),
    port_holder,
    proxies: &["docker-proxy*"],
    helper_programs: &["docker-proxy*"],
    dialect: Some(Dialect {
        home: Home { table: "docker-bridges", base_chains: ["nat-PREROUTING", "nat-OUTPUT"] },
        iptables_chains: &[("DOCKER", ChainRole::Publishes)],
        nftables_chains: &[("nat-prerouting-and-output", ChainRole::Publishes)],
        ..Dialect::PLAIN
    }),
    // `ip netns` has /run/netns, and Swarm's own namespaces have words for names.
    is_containers_network: |directory, name| {
        directory != "/run" && name.len() == 12 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
    },
    mac_for,
    client: Some("docker"),
    after_reclaim,
    release,
    republish,
    ..Profile::NONE
};

fn port_holder(Program { comm, arguments }: &Program) -> Option<PortHolder> {
    if *comm == "rootlesskit" {
        return Some(PortHolder::Shared);
    }
    // Distributions and wrappers give docker-proxy other names, but dockerd gives each the same options.
    option(arguments, &["-host-ip", "--host-ip"]).and(option(arguments, &["-host-port", "--host-port"]))?;
    let address = option(arguments, &["-container-ip", "--container-ip"])?.parse().ok();
    let port = option(arguments, &["-container-port", "--container-port"]).and_then(|port| port.parse().ok());
    Some(PortHolder::ToTarget(address.zip(port).map(|(address, port)| SocketAddr::new(address, port))))
}

/// Until version 28.
fn mac_for(address: IpAddr) -> Option<[u8; 6]> {
    let IpAddr::V4(address) = address else { return None };
    let [a, b, c, d] = address.octets();
    Some([0x02, 0x42, a, b, c, d])
}

/// The daemon's data directory, if `source` is one of the files that it mounts into this container.
pub fn data_directory<'a>(source: &'a str, id: &str) -> Option<&'a str> {
    Some(source.split_once(&format!("/containers/{id}/"))?.0)
}

fn after_reclaim(aftermath: &Aftermath) -> Option<String> {
    let removal = aftermath.id.as_ref().filter(|_| aftermath.is_listed_running);
    let next = removal.map_or(format!("If it stays so: {}", aftermath.tool.restart_docker()), |id| {
        format!(
            "If it still lists the container once it does: {} {id}",
            aftermath.tool.command("docker rm -f")
        )
    });
    (aftermath.is_engine_down)
        .then(|| format!("Docker does not answer, and may keep its own reservation of the port. {next}"))
}

/// `docker network disconnect -f` is never advised. It fails without a sandbox, and it goes by
/// name, so it would cut off a new container that has the dead one's.
fn release(record: &EngineRecord, running: usize, tool: &Tool) -> Option<Fix> {
    let restart = &*tool.restart_docker();
    let restart_stops = stopped_by_restart(running);
    Some(match (record.kept, &record.network) {
        (Kept::Container, _) => {
            let remove = format!(
                "{} {}",
                tool.command("docker rm -f"),
                shell_word(short_id(record.container.as_ref()?))
            );
            Fix::new("Have Docker remove the dead container", &[&remove], None)
        }
        (Kept::InMemory | Kept::Sandbox, _) => Fix::new("Restart Docker once", &[restart], restart_stops),
        // The first start deletes the records, but only after it has allocated their ports again.
        (Kept::Endpoint, _) => Fix::new("Restart Docker twice", &[restart, restart], restart_stops),
        // A daemon makes this network anew whenever it starts with no container running.
        (Kept::Binding, Some(EngineNetwork { name: Some(name), .. })) if &**name == DEFAULT_NETWORK => {
            Fix::new(
                "Restart Docker with no container running, since its default network cannot be removed",
                &[
                    &format!("{} | xargs -r {}", tool.command("docker ps -q"), tool.command("docker stop")),
                    restart,
                ],
                (running > 0).then(|| format!("its {}", count(running, "running container"))),
            )
        }
        (Kept::Binding, network) => {
            let EngineNetwork { id, name, containers } = network.as_ref()?;
            let (name, attached) = (name.as_ref().unwrap_or(id), *containers as usize);
            Fix::new(
                &format!("Remove the network {name}, and create it again if it is needed"),
                &[&format!("{} {}", tool.command("docker network rm"), shell_word(short_id(id)))],
                (attached > 0).then(|| {
                    format!("the {} on that network, which must leave it first", count(attached, "container"))
                }),
            )
        }
    })
}

fn stopped_by_restart(running: usize) -> Option<String> {
    (running > 0).then(|| format!("its {}, unless live restore is on", count(running, "running container")))
}

/// Only a starting daemon makes its chains, and the jumps to them.
fn republish(&LostRule { owner, has_other_rules, running, ref tool }: &LostRule) -> Option<Fix> {
    let with_id = |command: &str| format!("{} {}", tool.command(command), shell_word(owner.short_id()));
    Some(match has_other_rules {
        true => Fix::new(
            "Restart the container, so that Docker writes its rule again",
            &[&with_id("docker restart")],
            Some(owner.to_string()),
        ),
        false => Fix::new(
            "Restart Docker, so that it writes its chains again",
            &[&tool.restart_docker(), &with_id("docker start")],
            stopped_by_restart(running),
        ),
    })
}

/// Whether a daemon with these arguments writes NAT rules. `read` gives the bytes of a file.
pub fn writes_rules(arguments: &[String], read: impl Fn(&str) -> Option<Vec<u8>>) -> bool {
    let file =
        read(option(arguments, &["--config-file"]).unwrap_or("/etc/docker/daemon.json")).unwrap_or_default();
    let settings = serde_json::from_slice::<serde_json::Value>(
        file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&file),
    );
    let is_off = |value: &str| ["0", "f", "false"].contains(&&*value.to_lowercase());
    !arguments.iter().any(|word| word.strip_prefix("--iptables=").is_some_and(is_off))
        && !settings.is_ok_and(|settings| settings["iptables"] == false)
}

pub fn compose(labels: &BTreeMap<String, String>) -> Option<Compose> {
    let label = |name: &str| super::kubernetes::name(labels.get(&format!("com.docker.compose.{name}"))?);
    Some(Compose { project: label("project")?, service: label("service")? })
}

/// Whether it is the containerd namespace of a dockerd: `moby`, or with `userns-remap` `moby-UID.GID`.
pub fn is_own_namespace(name: &str) -> bool {
    name.split(['-', '.']).any(|word| word == "moby")
}
