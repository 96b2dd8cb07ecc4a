//! The port bindings in Docker's network store. Its API shows only those of running containers.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::bolt::{self, Commit, ReadAt};
use crate::model::{
    EngineNetwork, EngineRecord, EngineStore, Kept, Mapping, ProcessKey, Protocol, Reservation, Runtime,
    is_hex_id, text,
};
use crate::profiles::{docker, kubernetes};
use crate::sources::host::Root;

const BUCKET: &str = "libnetwork";
const KEY_PREFIX: &str = "docker/network/v1.0/";
/// Before its JSON, a value has the number of the write that made it.
const INDEX_BYTES: usize = 8;
const MAX_BINDINGS: usize = 262_144;
const ATTEMPTS: usize = 4;

/// What the last read found.
pub type Known = Option<(Commit, EngineStore)>;

/// The bridge driver's record of an endpoint.
#[derive(Deserialize)]
struct Bindings {
    id: String,
    nid: String,
    #[serde(rename = "PortMapping")]
    ports: Option<Vec<Binding>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Binding {
    proto: u8,
    #[serde(rename = "IP")]
    ip: String,
    port: u16,
    #[serde(rename = "HostIP")]
    host_ip: String,
    host_port: u16,
}

/// An endpoint or a network.
#[derive(Deserialize)]
struct Named {
    id: String,
    name: String,
    /// The one that an endpoint has joined.
    sandbox: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Sandbox {
    #[serde(rename = "ID", default)]
    id: String,
    cid: String,
    eps: Option<Vec<Attachment>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Attachment {
    eid: String,
    nid: String,
}

#[derive(Default)]
struct Records {
    bindings: Vec<Bindings>,
    ports: usize,
    /// Of endpoints and networks, by id.
    names: BTreeMap<String, String>,
    /// By endpoint: its container and its network.
    attached: BTreeMap<String, (String, String)>,
    /// A sandbox lists its endpoints only once its container has a process. Until then these two tie them.
    sandbox_by_endpoint: BTreeMap<String, String>,
    container_by_sandbox: BTreeMap<String, String>,
}

/// `None` if the daemon has no store yet.
pub fn read(daemon: ProcessKey, data_directory: &str, known: Known) -> Result<Known> {
    let file = match Root(daemon.pid).open_regular(&format!("{data_directory}{}", docker::NETWORK_STORE)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    read_from(&|buffer, offset| file.read_exact_at(buffer, offset), daemon, known).map(Some)
}

fn read_from(file: ReadAt, daemon: ProcessKey, known: Known) -> Result<(Commit, EngineStore)> {
    let mut commit = bolt::last_commit(file)?;
    if let Some(known) = known.filter(|(then, store)| *then == commit && store.daemon == daemon) {
        return Ok(known);
    }
    for _ in 0..ATTEMPTS {
        let mut records = Records::default();
        let read = bolt::read_bucket(file, commit, BUCKET, |key, value| records.add(key, value));
        if std::mem::replace(&mut commit, bolt::last_commit(file)?) == commit {
            return read
                .map(|()| (commit, EngineStore { daemon, reservations: records.reservations(daemon) }));
        }
    }
    bail!("it changed during each of {ATTEMPTS} attempts")
}

fn parse<T: DeserializeOwned>(value: &[u8]) -> Result<T> {
    // The error's own text would quote the file.
    serde_json::from_slice(value.get(INDEX_BYTES..).unwrap_or_default())
        .map_err(|_| anyhow!("a record has a form that portleak does not know"))
}

impl Records {
    fn add(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let key = str::from_utf8(key).unwrap_or_default().strip_prefix(KEY_PREFIX).unwrap_or_default();
        // Older versions keep an empty value for each directory.
        match key.split_once('/').filter(|_| value.len() > INDEX_BYTES).map(|(kind, _)| kind) {
            Some("bridge-endpoint") => {
                let bindings: Bindings = parse(value)?;
                self.ports += bindings.ports.as_ref().map_or(0, Vec::len);
                ensure!(self.ports <= MAX_BINDINGS, "it has over {MAX_BINDINGS} port bindings");
                self.bindings.push(bindings);
            }
            Some("endpoint" | "network") => {
                let Named { id, name, sandbox } = parse(value)?;
                self.sandbox_by_endpoint.extend(sandbox.map(|sandbox| (id.clone(), sandbox)));
                self.names.insert(id, name);
            }
            Some("sandbox") => {
                let Sandbox { id, cid, eps } = parse(value)?;
                self.container_by_sandbox.insert(id, cid.clone());
                self.attached.extend(eps.into_iter().flatten().map(|it| (it.eid, (cid.clone(), it.nid))));
            }
            _ => {}
        }
        Ok(())
    }

    fn reservations(&self, daemon: ProcessKey) -> Arc<[Reservation]> {
        let mut reservations = Vec::new();
        for Bindings { id, nid, ports } in &self.bindings {
            let Some(ports) = ports.as_ref().filter(|ports| !ports.is_empty()) else { continue };
            let name_of = |id: &str| kubernetes::name(self.names.get(id)?);
            let container = self.attached.get(id).map(|(container, _)| container.as_str());
            let joined = self.sandbox_by_endpoint.get(id).and_then(|it| self.container_by_sandbox.get(it));
            let others = self.attached.iter().filter(|(other, (_, network))| *other != id && network == nid);
            let record = Arc::new(EngineRecord {
                kept: match (self.names.contains_key(id), container) {
                    (true, Some(_)) => Kept::Sandbox,
                    (true, None) => Kept::Endpoint,
                    (false, _) => Kept::Binding,
                },
                container: container
                    .or(joined.map(String::as_str))
                    .filter(|id| is_hex_id(id))
                    .map(Into::into),
                name: name_of(id),
                network: Some(EngineNetwork {
                    id: text::name(nid.as_bytes()).into(),
                    name: name_of(nid),
                    containers: others.count() as u32,
                }),
            });
            let reserve =
                |mapping| Reservation { mapping, record: record.clone(), engine: Runtime::Docker, daemon };
            reservations.extend(ports.iter().filter_map(Binding::mapping).map(reserve));
        }
        reservations.into()
    }
}

impl Binding {
    /// `None` for SCTP, and on a routed network, where no host port is taken.
    fn mapping(&self) -> Option<Mapping> {
        let host = self.host_ip.parse().unwrap_or(IpAddr::V4(Ipv4Addr::UNSPECIFIED));
        let (host, target) =
            (SocketAddr::new(host, self.host_port), SocketAddr::new(self.ip.parse().ok()?, self.port));
        (self.host_port != 0).then_some(Mapping::new(Protocol::from_number(self.proto)?, host, target))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Time;
    use crate::tests::fuzz;

    const DAEMON: ProcessKey = ProcessKey { pid: 7, started: Time(1) };
    const BINDING: (&str, &str) = (
        "bridge-endpoint/e1/",
        r#"{"id":"e1","nid":"n1","PortMapping":[{"Proto":6,"IP":"172.18.0.2","Port":80,"HostIP":"::","HostPort":8443},
            {"Proto":132,"IP":"172.18.0.2","Port":80,"HostIP":"","HostPort":8444}]}"#,
    );
    const NETWORK: (&str, &str) = ("network/n1/", r#"{"id":"n1","name":"shopnet"}"#);
    const ENDPOINT: (&str, &str) = ("endpoint/n1/e1/", r#"{"id":"e1","name":"portal"}"#);
    const SANDBOX: (&str, &str) = ("sandbox/s1/", r#"{"Cid":"c1","Eps":[{"Eid":"e1","Nid":"n1"}]}"#);

    fn store(records: &[(&str, &str)]) -> Vec<u8> {
        let stored = |(key, json): &(&str, &str)| (format!("{KEY_PREFIX}{key}"), format!("12345678{json}"));
        bolt::sample(BUCKET, &Vec::from_iter(records.iter().map(stored)))
    }

    fn read_bytes(file: &[u8], buffer: &mut [u8], offset: u64) -> std::io::Result<()> {
        std::io::Read::read_exact(&mut file.get(offset as usize..).unwrap_or_default(), buffer)
    }

    fn reservations(file: &[u8]) -> Result<Arc<[Reservation]>> {
        Ok(read_from(&|buffer, offset| read_bytes(file, buffer, offset), DAEMON, None)?.1.reservations)
    }

    #[test]
    fn the_records_that_are_left_tell_the_state() {
        let records = [NETWORK, BINDING, ENDPOINT, SANDBOX];
        for (count, kept) in [(2, Kept::Binding), (3, Kept::Endpoint), (4, Kept::Sandbox)] {
            let found = reservations(&store(&records[..count])).unwrap();
            let [Reservation { mapping, record, .. }] = &found[..] else { panic!("{found:?}") };
            assert_eq!(format!("{} {}", mapping.host, mapping.target), "[::]:8443 172.18.0.2:80");
            assert_eq!((record.kept, record.name.as_deref()), (kept, (count > 2).then_some("portal")));
            assert_eq!(record.network.as_ref().unwrap().name.as_deref(), Some("shopnet"));
        }
    }

    #[test]
    fn the_endpoint_of_a_container_that_is_starting_leads_to_it() {
        let sandbox = format!(r#"{{"ID":"s1","Cid":"{}","Eps":null}}"#, "c".repeat(64));
        let endpoint = (ENDPOINT.0, r#"{"id":"e1","name":"portal","sandbox":"s1"}"#);
        let found = reservations(&store(&[BINDING, endpoint, (SANDBOX.0, &sandbox)])).unwrap();
        assert_eq!(found[0].record.container.as_deref(), Some(&*"c".repeat(64)));
    }

    #[test]
    fn an_unknown_record_is_refused_without_being_quoted() {
        let error = reservations(&store(&[(BINDING.0, r#"{"id":["secret"]}"#)])).unwrap_err();
        assert_eq!(error.to_string(), "a record has a form that portleak does not know");
    }

    #[test]
    fn a_half_written_commit_leaves_the_one_before() {
        let mut file = store(&[BINDING]);
        file[4096 + 70] ^= 1;
        assert_eq!(reservations(&file).unwrap().len(), 1);
        file[70] ^= 1;
        assert_eq!(reservations(&file).unwrap_err().to_string(), "it is no bbolt file");
    }

    proptest::proptest! {
        #![proptest_config(fuzz::config())]
        #[test]
        fn damaged_pages_never_panic(bucket in fuzz::damaged(&store(&[NETWORK, BINDING, ENDPOINT, SANDBOX])[8192..8800])) {
            let mut file = store(&[]);
            file.splice(8192..8192 + bucket.len(), bucket);
            proptest::prop_assert!(reservations(&file).map_or(0, |found| found.len()) <= 2);
        }
    }
}
