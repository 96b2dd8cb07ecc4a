//! Podman has no daemon to ask, and asking its socket would start one. Its files give names and
//! ports, and never say whether a container runs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Listing, sqlite};
use crate::model::text;
use crate::model::{ContainerId, ListedContainer, Owner, Protocol, Published, Runtime, is_hex_id};
use crate::profiles::kubernetes;
use crate::profiles::podman::FORWARDS;
use crate::sources::host::HOST;

const DRIVER: &str = "/run/containers/networks/firewall/firewall-driver";
const MAX_FILE_BYTES: u64 = 8 << 20;
const USERS_STORE: &str = ".local/share/containers/storage";
const MAX_DATABASE_BYTES: u64 = 16 << 20;
const MAX_ROOTLESS: usize = 1024;
const MAX_PORTS: usize = 65_536;

/// What netavark keeps for each container and network, to restore its rules after a firewall reload.
#[derive(Deserialize)]
struct Forwards {
    container_id: String,
    port_mappings: Option<Vec<PortMapping>>,
    container_ip_v4: Option<IpAddr>,
    container_ip_v6: Option<IpAddr>,
    /// Nothing is forwarded to such a network.
    #[serde(default)]
    internal: bool,
}

#[derive(Deserialize)]
struct PortMapping {
    container_port: u16,
    host_ip: String,
    host_port: u16,
    protocol: String,
    range: u16,
}

#[derive(Deserialize)]
struct Stored {
    id: String,
    names: Option<Vec<String>>,
    /// JSON, as a text.
    metadata: Option<String>,
}

#[derive(Deserialize)]
struct Metadata {
    #[serde(rename = "image-name")]
    image: String,
}

/// A container's settings in Podman's database.
#[derive(Deserialize)]
struct Settings {
    id: String,
    #[serde(rename = "createNetNS", default)]
    has_own_network: bool,
    #[serde(rename = "newPortMappings")]
    port_mappings: Option<Vec<PortMapping>>,
}

/// The ports of a user's running containers, which never change.
#[derive(Clone, Default)]
pub struct Known(BTreeMap<String, Vec<Published>>);

impl Known {
    /// A rootless container's ports are nowhere but in the database and in the process that forwards them.
    fn update(&mut self, uid: u32) {
        let states =
            ["crun", "runc"].into_iter().flat_map(|runtime| HOST.list(&format!("/run/user/{uid}/{runtime}")));
        let running = BTreeSet::from_iter(states.filter(|id| is_hex_id(id)).take(MAX_ROOTLESS));
        self.0.retain(|id, _| running.contains(id));
        if running.len() == self.0.len() {
            return;
        }
        let path = home_of(uid).map(|home| format!("{home}/{USERS_STORE}/db.sql"));
        let file = path.and_then(|path| HOST.read(&path, MAX_DATABASE_BYTES).ok()).unwrap_or_default();
        let mut room = MAX_PORTS.saturating_sub(self.0.values().map(Vec::len).sum());
        for settings in sqlite::rows(&file).into_iter().flatten().filter_map(|row| settings_in(&row)) {
            if running.contains(&settings.id) && !self.0.contains_key(&settings.id) {
                let mappings = settings.port_mappings.filter(|_| settings.has_own_network);
                let ports = Vec::from_iter(published(&mappings.unwrap_or_default()).take(room));
                room -= ports.len();
                self.0.insert(settings.id, ports);
            }
        }
        for id in running {
            self.0.entry(id).or_default();
        }
    }
}

fn settings_in(row: &[u8]) -> Option<Settings> {
    const START: &[u8] = br#"{"spec":"#;
    let json = &row[row.windows(START.len()).take(1024).position(|bytes| bytes == START)?..];
    serde_json::Deserializer::from_slice(json).into_iter().next()?.ok()
}

pub fn list(user: Option<u32>, wanted: &[ContainerId], known: &mut Known) -> Listing {
    let mut unreadable = Vec::new();
    let mut found: BTreeMap<String, ListedContainer> = BTreeMap::new();
    user.into_iter().for_each(|uid| known.update(uid));
    let names = if user.is_none() { HOST.try_list(FORWARDS) } else { Ok(Vec::new()) };
    unreadable.extend(names.as_ref().err().map(|error| format!("cannot list {FORWARDS}: {error}")));
    for name in names.unwrap_or_default() {
        if let Some(forwards) = read(&format!("{FORWARDS}/{name}"), &mut unreadable) {
            add_forwards(&mut found, forwards);
        }
    }
    let driver = if found.is_empty() { Vec::new() } else { HOST.read(DRIVER, 64).unwrap_or_default() };
    let is_read =
        ["iptables", "nftables", "firewalld"].iter().any(|known| known.as_bytes() == driver.trim_ascii());
    found.values_mut().for_each(|listed| listed.has_rules &= is_read);
    for path in if found.is_empty() && wanted.is_empty() { Vec::new() } else { stores(user) } {
        for stored in read::<Vec<Stored>>(&path, &mut unreadable).unwrap_or_default() {
            if found.contains_key(&stored.id) || wanted.iter().any(|id| **id == stored.id) {
                let name = stored.names.iter().flatten().find_map(|name| kubernetes::name(name));
                // CRI-O shares this store, and its runtime says what its containers are called.
                if let Some(name) = name.filter(|name| !name.starts_with("k8s_")) {
                    let metadata =
                        stored.metadata.and_then(|json| serde_json::from_slice(json.as_bytes()).ok());
                    let listed = entry(&mut found, &stored.id);
                    listed.image = metadata.and_then(|it: Metadata| kubernetes::name(&it.image));
                    listed.owner.name = Some(name);
                }
            }
        }
    }
    for (id, ports) in known.0.iter().filter(|(_, ports)| !ports.is_empty()) {
        entry(&mut found, id).published = Some(ports.clone());
    }
    Listing { containers: found.into_values().collect(), unreadable, ..Listing::default() }
}

fn entry<'a>(found: &'a mut BTreeMap<String, ListedContainer>, id: &str) -> &'a mut ListedContainer {
    found.entry(id.to_owned()).or_insert_with(|| ListedContainer {
        owner: Owner::new(id.into(), Some(Runtime::Podman)),
        ..ListedContainer::default()
    })
}

fn add_forwards(found: &mut BTreeMap<String, ListedContainer>, forwards: Forwards) {
    if !is_hex_id(&forwards.container_id) {
        return;
    }
    let described = entry(found, &forwards.container_id);
    described.has_rules |= !forwards.internal;
    described.addresses.extend([forwards.container_ip_v4, forwards.container_ip_v6].into_iter().flatten());
    described.published =
        Some(published(&forwards.port_mappings.unwrap_or_default()).take(MAX_PORTS).collect());
}

fn published(mappings: &[PortMapping]) -> impl Iterator<Item = Published> {
    mappings.iter().flat_map(|mapping| {
        let address = mapping.host_ip.parse().unwrap_or(IpAddr::V4(Ipv4Addr::UNSPECIFIED));
        let protocols = mapping.protocol.split(',').filter_map(Protocol::from_name);
        protocols.flat_map(move |protocol| {
            (0..mapping.range.max(1)).filter_map(move |step| {
                let host = SocketAddr::new(address, mapping.host_port.checked_add(step)?);
                Some(Published { protocol, host, container_port: mapping.container_port.checked_add(step)? })
            })
        })
    })
}

/// The files in which the default store lists its containers.
fn stores(user: Option<u32>) -> Vec<String> {
    let roots = match user {
        None => vec!["/var/lib/containers/storage".to_owned(), "/run/containers/storage".to_owned()],
        Some(uid) => home_of(uid).map(|home| format!("{home}/{USERS_STORE}")).into_iter().collect(),
    };
    let mut paths = Vec::new();
    for root in roots {
        for directory in HOST.list(&root).into_iter().filter(|name| name.ends_with("-containers")).take(4) {
            paths.extend(
                ["containers", "volatile-containers"].map(|file| format!("{root}/{directory}/{file}.json")),
            );
        }
    }
    paths
}

fn home_of(uid: u32) -> Option<String> {
    let accounts = String::from_utf8(HOST.read("/etc/passwd", MAX_FILE_BYTES).ok()?).ok()?;
    accounts.lines().find_map(|line| {
        let fields: Vec<&str> = line.split(':').collect();
        (fields.get(2)?.parse() == Ok(uid)).then(|| fields.get(5).map(|home| (*home).to_owned()))?
    })
}

fn read<T: DeserializeOwned>(path: &str, unreadable: &mut Vec<String>) -> Option<T> {
    let problem = match HOST.read(path, MAX_FILE_BYTES) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return None,
        Err(error) => error.to_string(),
        // netavark is writing it.
        Ok(bytes) if bytes.is_empty() => return None,
        Ok(bytes) => match serde_json::from_slice(&bytes) {
            Ok(value) => return Some(value),
            // The error's own text would quote the file.
            Err(error) => {
                format!("it is not the expected JSON, at line {} column {}", error.line(), error.column())
            }
        },
    };
    unreadable.push(format!("cannot read {}: {problem}", text::name(path.as_bytes())));
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn file() -> String {
        let mapping =
            r#"{"container_port":80,"host_ip":"","host_port":65534,"protocol":"tcp,udp","range":3}"#;
        format!(
            r#"{{"container_id":"{}","port_mappings":[{mapping}],"container_ip_v4":"10.88.0.2","container_ip_v6":null}}"#,
            "a".repeat(64)
        )
    }

    #[test]
    fn a_range_is_spelled_out_and_stops_at_the_last_port() {
        let mut found = BTreeMap::new();
        add_forwards(&mut found, serde_json::from_str(&file()).unwrap());
        let ports: Vec<_> = found
            .into_values()
            .flat_map(|one| one.published.unwrap())
            .map(|one| format!("{}>{}", one.port(), one.container_port))
            .collect();
        assert_eq!(ports, ["65534/tcp>80", "65535/tcp>81", "65534/udp>80", "65535/udp>81"]);
    }

    proptest! {
        #![proptest_config(crate::tests::fuzz::config())]
        #[test]
        fn a_damaged_file_never_panics(bytes in crate::tests::fuzz::damaged(file())) {
            if let Ok(forwards) = serde_json::from_slice(&bytes) {
                add_forwards(&mut BTreeMap::new(), forwards);
            }
        }
    }
}
