//! What `why` and `wait --listening` read of a server: its sockets, its network, and whether it can run.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::census::{self, sock_diag};
use super::host::proc::Proc;
use super::host::{self, HOST, Root};
use crate::model::stack::Pause;
use crate::model::{Port, Protocol};
use crate::profiles;
use crate::profiles::profile::{PortHolder, Program};

/// A socket in a container's network. One that waits for clients has no peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ends {
    pub local: SocketAddr,
    pub peer: Option<SocketAddr>,
}

pub fn sockets_beside(pid: u32, protocol: Protocol) -> io::Result<Vec<Ends>> {
    let mut sockets = Vec::new();
    for is_ipv6 in [false, true] {
        sock_diag::from_proc(&pid.to_string(), protocol, is_ipv6, u32::MAX, &mut |entry| {
            sockets.push(Ends { local: entry.local, peer: Some(entry.peer).filter(|peer| peer.port() != 0) });
        })?;
    }
    Ok(sockets)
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

/// What it is, if it is a program with which an engine keeps a port or passes it on.
pub fn port_holder(pid: u32, comm: &str) -> Option<PortHolder> {
    let line = host::read(&format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let arguments = Vec::from_iter(String::from_utf8_lossy(&line).split_terminator('\0').map(str::to_owned));
    profiles::ALL.iter().find_map(|profile| (profile.port_holder)(&Program { comm, arguments: &arguments }))
}

pub fn is_proxy(pid: u32, comm: &str) -> bool {
    port_holder(pid, comm).is_some()
}

pub fn is_paused(pid: u32) -> bool {
    pause(pid).is_some()
}

pub fn pause(pid: u32) -> Option<Pause> {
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
    let frozen = cgroups.lines().any(|line| is_frozen(line) == Some(true)).then_some(Pause::Frozen);
    frozen.or(stat.is_ok_and(|stat| stat.is_stopped).then_some(Pause::Stopped))
}

/// Whether this is the init of a container of Podman's whose run state has been deleted under it.
pub fn is_lost_by_podman(init: u32) -> bool {
    let is_lost = || {
        let status = host::read_text(&format!("/proc/{init}/status")).ok()?;
        let conmon: u32 = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()?;
        let command = host::read_text(&format!("/proc/{conmon}/cmdline")).ok()?;
        let arguments = Vec::from_iter(command.split('\0').map(str::to_owned));
        let file =
            host::HOST.open(profiles::podman::recorded_pid_file(&arguments)?, rustix::fs::OFlags::PATH);
        Some(file.is_err_and(|error| error.kind() == io::ErrorKind::NotFound))
    };
    is_lost() == Some(true)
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
    }
}
