//! The network namespaces that have a process. Their addresses are read from `/proc`, so that none has to be entered.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use foldhash::HashMap;
use rustix::fs::OFlags;

use super::containers::Containers;
use super::supervision::Supervision;
use super::tasks::{Task, Tasks};
use crate::model::{Network, Problem};
use crate::sources::host::proc::{Proc, is_gone};
use crate::sources::probes::Fingerprint;

const MAX_ADDRESSES: usize = 256;
/// A container that is a router may have a million routes, and is not allowed to slow the look.
const MAX_LINES: usize = 100_000;

/// By inode, the addresses of each network, and the process that they were read through. That
/// process's fingerprint changes when they do.
#[derive(Default)]
pub struct Addresses(HashMap<u64, (Fingerprint, Vec<IpAddr>)>);

pub fn find(
    proc: &mut Proc,
    tasks: &Tasks,
    containers: &Containers,
    supervision: &Supervision,
    own_netns: Option<u64>,
    known: &mut Addresses,
) -> Result<Arc<[Network]>, Problem> {
    let inhabitants = tasks.live().filter(|task| task.netns != own_netns && !task.is_network_helper());
    let mut inhabitants: Vec<(u64, &Task)> =
        inhabitants.filter_map(|task| Some((task.netns?, task))).collect();
    inhabitants.sort_by_key(|(netns, _)| *netns);
    known.0.retain(|inode, _| inhabitants.binary_search_by_key(inode, |(netns, _)| *netns).is_ok());
    let describe = |same: &[(u64, &Task)]| {
        let (inode, tasks) = (same[0].0, || same.iter().map(|(_, task)| *task));
        let is_current = |read_at: &Fingerprint| tasks().any(|task| task.fingerprint == Some(*read_at));
        let addresses = match known.0.get(&inode) {
            _ if containers.unreachable.contains(&inode) => Vec::new(),
            Some((read_at, addresses)) if is_current(read_at) => addresses.clone(),
            _ => {
                let (fingerprint, addresses) = addresses_of_any(proc, tasks())?;
                known.0.extend(fingerprint.map(|fingerprint| (inode, (fingerprint, addresses.clone()))));
                addresses
            }
        };
        let services = tasks().filter(|task| supervision.own_path(task).is_some());
        Ok(Network { inode, addresses, oldest_service: services.map(|task| task.key().started).min() })
    };
    inhabitants.chunk_by(|a, b| a.0 == b.0).map(describe).collect()
}

fn addresses_of_any<'a>(
    proc: &mut Proc,
    tasks: impl Iterator<Item = &'a Task>,
) -> Result<(Option<Fingerprint>, Vec<IpAddr>), Problem> {
    for task in tasks {
        match addresses(proc, &task.directory) {
            Ok(addresses) => return Ok((task.fingerprint, addresses)),
            Err(error) if is_gone(&error) || error.raw_os_error() == Some(libc::EINVAL) => {}
            Err(error) => {
                let pid = task.key().pid;
                return Err(Problem::without_fix(format!(
                    "cannot read the addresses of process {pid}: {error}"
                )));
            }
        }
    }
    Ok((None, Vec::new()))
}

fn addresses(proc: &mut Proc, directory: &str) -> io::Result<Vec<IpAddr>> {
    let mut open = |name: &str| {
        proc.open_at(format_args!("{directory}/net/{name}"), OFlags::RDONLY)
            .map(|file| BufReader::new(File::from(file)))
    };
    let mut found = ipv4(open("fib_trie")?);
    // The file is missing where IPv6 is off. What is missed here is looked up later, over rtnetlink.
    found.extend(open("if_inet6").map(ipv6).unwrap_or_default());
    found.retain(|address| !address.is_loopback());
    found.sort();
    found.dedup();
    found.truncate(MAX_ADDRESSES);
    Ok(found)
}

fn lines(file: impl BufRead) -> impl Iterator<Item = String> {
    file.split(b'\n')
        .map_while(Result::ok)
        .take(MAX_LINES)
        .map(|line| String::from_utf8_lossy(&line).into_owned())
}

/// An address of the namespace's own is a leaf with a host route of type LOCAL.
fn ipv4(file: impl BufRead) -> Vec<IpAddr> {
    let (mut found, mut leaf) = (Vec::new(), None::<IpAddr>);
    for line in lines(file) {
        match line.trim().strip_prefix("|-- ") {
            Some(address) => leaf = address.parse().ok(),
            None if line.trim() == "/32 host LOCAL" => found.extend(leaf),
            None => {}
        }
    }
    found
}

fn ipv6(file: impl BufRead) -> Vec<IpAddr> {
    let addresses =
        lines(file).filter_map(|line| u128::from_str_radix(line.get(..32)?, 16).ok().map(Ipv6Addr::from));
    addresses.filter(|address| !address.is_unicast_link_local()).map(IpAddr::from).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TRIE: &str = "Main:\n  +-- 0.0.0.0/0 3 0 5\n     |-- 172.17.0.0\n        /16 link UNICAST\n     |-- 172.17.0.2\n        /32 host LOCAL\n     |-- 172.17.255.255\n        /32 link BROADCAST\n";
    const INET6: &str = "fd000000000000000000000000000002 05 40 00 82 eth0\nfe800000000000000042acfffe110002 05 40 20 80 eth0\n";

    #[test]
    fn only_the_namespaces_own_addresses_are_taken() {
        assert_eq!(ipv4(TRIE.as_bytes()), ["172.17.0.2".parse::<IpAddr>().unwrap()]);
        assert_eq!(ipv6(INET6.as_bytes()), ["fd00::2".parse::<IpAddr>().unwrap()]);
    }

    proptest! {
        #![proptest_config(crate::tests::fuzz::config())]
        #[test]
        fn damaged_tables_never_panic(bytes in crate::tests::fuzz::damaged(format!("{TRIE}{INET6}"))) {
            let _ = (ipv4(&bytes[..]), ipv6(&bytes[..]));
        }
    }
}
