//! What `wait --listening` reads of a server: its sockets, its network, and whether it can run.

use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::census;
use super::host::proc::Proc;
use super::host::{self, HOST, Root};
use crate::model::{Port, Protocol};
use crate::profiles;
use crate::profiles::profile::Program;

/// A socket in a container's network. One that waits for clients has no peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ends {
    pub local: SocketAddr,
    pub peer: Option<SocketAddr>,
}

pub fn sockets_beside(pid: u32, protocol: Protocol) -> io::Result<Vec<Ends>> {
    let mut sockets = Vec::new();
    for family in ["", "6"] {
        let file = match host::open(&format!("/proc/{pid}/net/{protocol}{family}")) {
            Err(error) if family == "6" && error.kind() == io::ErrorKind::NotFound => continue,
            file => file?,
        };
        for line in BufReader::new(file).lines().skip(1) {
            sockets.extend(ends(&line?));
        }
    }
    Ok(sockets)
}

fn ends(line: &str) -> Option<Ends> {
    let mut fields = line.split_ascii_whitespace().skip(1).map(|field| {
        let (address, port) = field.split_once(':')?;
        let words =
            address.as_bytes().chunks(8).map(|word| u32::from_str_radix(str::from_utf8(word).ok()?, 16).ok());
        let bytes = words.map(|word| word.map(u32::to_ne_bytes)).collect::<Option<Vec<_>>>()?.concat();
        let address = match <[u8; 4]>::try_from(&bytes[..]) {
            Ok(four) => IpAddr::from(four),
            Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
        };
        Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?))
    });
    Some(Ends { local: fields.next()??, peer: fields.next()?.filter(|peer| peer.port() != 0) })
}

/// Whether a socket on `::` of this port takes IPv4 too. `None` if there is none, or it cannot be told.
pub fn takes_ipv4(port: Port) -> Option<bool> {
    let facts = census::port_facts(&[port.into()]).ok()?;
    facts.dual_stack.iter().map(|(_, is_dual)| *is_dual).max()
}

/// The same in a process's network, which takes CAP_SYS_ADMIN.
pub fn takes_ipv4_beside(pid: u32, port: Port) -> Option<bool> {
    let namespace = host::open(&format!("/proc/{pid}/ns/net")).ok()?;
    let look = move || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).ok()?;
        takes_ipv4(port)
    };
    std::thread::Builder::new().spawn(look).ok()?.join().ok()?
}

pub fn network_of(pid: u32) -> Option<u64> {
    Some(host::metadata(&format!("/proc/{pid}/ns/net")).ok()?.ino())
}

/// Whether it is a program with which an engine passes a port on.
pub fn is_proxy(pid: u32, comm: &str) -> bool {
    let line = host::read(&format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let arguments = Vec::from_iter(String::from_utf8_lossy(&line).split_terminator('\0').map(str::to_owned));
    profiles::ALL
        .iter()
        .any(|profile| (profile.port_holder)(&Program { comm, arguments: &arguments }).is_some())
}

/// Frozen with its cgroup, or stopped by a signal. The kernel still completes connections for it.
pub fn is_paused(pid: u32) -> bool {
    let stat = Proc::open().and_then(|mut proc| proc.stat(&pid.to_string()));
    let cgroups = host::read_text(&format!("/proc/{pid}/cgroup")).unwrap_or_default();
    let is_frozen = |line: &str| {
        let mut fields = line.splitn(3, ':').skip(1);
        let (mount, file, word) = match fields.next()? {
            "" => ("/sys/fs/cgroup", "cgroup.events", "frozen 1"),
            "freezer" => ("/sys/fs/cgroup/freezer", "freezer.state", "FROZEN"),
            _ => return None,
        };
        // From another cgroup namespace the path leads nowhere, but a container has its own cgroup mounted.
        let (root, path) = match fields.next()? {
            path if path.starts_with("/..") => (Root(pid), ""),
            path => (HOST, path),
        };
        let state = root.read(&format!("{mount}{path}/{file}"), 4096).ok()?;
        Some(String::from_utf8_lossy(&state).lines().any(|line| line == word))
    };
    stat.is_ok_and(|stat| stat.is_stopped) || cgroups.lines().any(|line| is_frozen(line) == Some(true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_and_its_connection_are_read() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let local = listener.local_addr().unwrap();
        let client = std::net::TcpStream::connect(local).unwrap();
        let sockets = sockets_beside(std::process::id(), Protocol::Tcp).unwrap();
        assert!(sockets.contains(&Ends { local, peer: None }));
        assert!(sockets.contains(&Ends { local, peer: client.local_addr().ok() }));
        assert_eq!(["", "0: 1:1", "0: é:1 0:0"].map(ends), [None; 3]);
    }
}
