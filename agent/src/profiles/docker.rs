//! Docker, as root or rootless. Its rules share one chain, and none names its container.

use std::net::{IpAddr, SocketAddr};

use super::dialect::{ChainRole, Dialect, Home};
use super::profile::{Aftermath, Daemon, Part, PortHolder, Profile, Program, option};
use crate::model::text::shell_word;
use crate::model::{Api, Owner, Runtime};

/// dockerd keeps this file of its data directory open, and no two daemons can share it.
pub const FILE_IN_DATA_DIRECTORY: &str = "/volumes/metadata.db";

pub const PROFILE: Profile = Profile {
    runtime: Some(Runtime::Docker),
    cgroup_prefixes: &["docker-"],
    container_parents: &["docker"],
    own_cgroups: &["docker"],
    daemons: &[
        Daemon { name: "dockerd*root*", part: Part::RunsContainers, apis: &[] },
        Daemon { name: "dockerd*", part: Part::RunsContainers, apis: &[Api::Docker] },
        Daemon { name: "cri-dockerd", part: Part::Client, apis: &[Api::Cri] },
    ],
    works_through: Some(Runtime::Containerd),
    cri_name: Some("docker"),
    port_holder,
    proxies: &["docker-proxy*"],
    dialect: Some(Dialect {
        home: Home { table: "docker-bridges", base_chains: ["nat-PREROUTING", "nat-OUTPUT"] },
        iptables_chains: &[("DOCKER", ChainRole::Publishes)],
        nftables_chains: &[("nat-prerouting-and-output", ChainRole::Publishes)],
        shares_chains: false,
        plumbing_port: None,
        owner: |_| None,
    }),
    // `ip netns` has /run/netns, and Swarm's own namespaces have words for names.
    is_containers_network: |directory, name| {
        directory != "/run" && name.len() == 12 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
    },
    mac_for,
    stop_command: Some("docker stop"),
    after_reclaim,
    why_refused,
    ..Profile::NONE
};

fn port_holder(Program { comm, arguments }: &Program) -> Option<PortHolder> {
    if *comm == "rootlesskit" {
        return Some(PortHolder::Shared);
    }
    // docker-proxy is known by its arguments, because distributions and wrappers give it other names.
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
    match aftermath {
        Aftermath { id: Some(id), is_listed_running: true, .. } => Some(format!(
            "Docker has not noticed the death, and keeps its own reservation of the port. To drop that: docker rm -f {id}"
        )),
        Aftermath { is_engine_down: true, .. } => Some(
            "Docker does not answer, and may keep its own reservation of the port. If it stays so: systemctl restart docker".to_owned(),
        ),
        _ => None,
    }
}

/// Docker's allocator refuses a port before any bind, so the kernel knows nothing of it.
fn why_refused(still_listed: Option<&Owner>) -> Option<String> {
    Some(match still_listed {
        Some(owner) => format!(
            "Docker says \"port is already allocated\" because it counts it as {owner}'s, which is dead. To drop that: docker rm -f {}",
            shell_word(owner.short_id())
        ),
        None => "If Docker still says \"port is already allocated\", it has a stale endpoint in its own memory, which the \
                 kernel cannot show. Find it with `docker network inspect NETWORK`, and remove it with `docker network \
                 disconnect -f NETWORK NAME`. If there is none, only a restart of dockerd clears it."
            .to_owned(),
    })
}
