//! What `why` reads of its ports that no look does. A connection is never a claim.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, UdpSocket};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketType};

use super::sock_diag::{self, Entry, TIME_WAIT};
use super::tasks::Tasks;
use crate::model::{
    Connection, EphemeralPorts, Holder, Port, PortFacts, PortPattern, Protocol, TRIAL_THREAD, socket_covers,
};
use crate::sources::host;
use crate::sources::host::proc::Proc;

const MAX_CONNECTIONS: usize = 16;
const STATES: [&str; 12] = [
    "UNKNOWN",
    "ESTAB",
    "SYN-SENT",
    "SYN-RECV",
    "FIN-WAIT-1",
    "FIN-WAIT-2",
    "TIME-WAIT",
    "UNCONN",
    "CLOSE-WAIT",
    "LAST-ACK",
    "LISTEN",
    "CLOSING",
];

pub fn port_facts(patterns: &[PortPattern]) -> io::Result<PortFacts> {
    let port_of = |entry: &Entry| Port { number: entry.local.port(), protocol: entry.protocol };
    let (mut served, mut dual_stack) = (BTreeSet::new(), Vec::new());
    sock_diag::listening(|entry| {
        if patterns.iter().any(|pattern| pattern.overlaps(port_of(&entry).into())) {
            served.extend(entry.local.ip().is_unspecified().then(|| port_of(&entry)));
            let is_only = entry
                .is_ipv6_only
                .filter(|_| entry.local.ip().is_unspecified() && dual_stack.len() < MAX_CONNECTIONS);
            dual_stack.extend(is_only.map(|is_only| (port_of(&entry), !is_only)));
        }
    })?;
    let only_port = if let [one] = patterns
        && one.number == one.last
    {
        one.number
    } else {
        0
    };
    let mut entries: Vec<Entry> = Vec::new();
    sock_diag::connections(only_port, |entry| {
        let is_asked = |pattern: &PortPattern| {
            pattern.overlaps(port_of(&entry).into())
                && pattern.address.is_none_or(|address| socket_covers(address, entry.local.ip()))
        };
        if patterns.iter().any(is_asked) && !served.contains(&port_of(&entry)) {
            entries.push(entry);
            // Open connections come first, then the closed ones that will last longest.
            entries.sort_by_key(|entry| (entry.inode == 0, std::cmp::Reverse(entry.timer_millis)));
            entries.truncate(MAX_CONNECTIONS);
        }
    })?;
    let first_unprivileged_port = setting("ip_unprivileged_port_start").first().copied().unwrap_or(0);
    let lacks = |address: &IpAddr| {
        UdpSocket::bind((*address, 0)).is_err_and(|it| it.kind() == io::ErrorKind::AddrNotAvailable)
    };
    let missing_addresses = patterns.iter().filter_map(|it| it.one_address()).filter(lacks).collect();
    let range = setting("ip_local_port_range");
    Ok(PortFacts {
        connections: describe(&entries, &range)?,
        dual_stack,
        first_unprivileged_port,
        ephemeral: ephemeral_ports(&range),
        missing_addresses,
    })
}

fn ephemeral_ports(range: &[u16]) -> EphemeralPorts {
    let [first, last] = *range else { return EphemeralPorts::default() };
    let reserved = host::read_text("/proc/sys/net/ipv4/ip_local_reserved_ports").unwrap_or_default();
    EphemeralPorts { first, last, reserved: reserved.split(',').flat_map(str::parse).collect() }
}

fn setting(name: &str) -> Vec<u16> {
    let text = host::read_text(&format!("/proc/sys/net/ipv4/{name}")).unwrap_or_default();
    text.split_whitespace().filter_map(|number| number.parse().ok()).collect()
}

/// The side that has connected has a port from the ephemeral range, unless it chose its own.
fn was_accepted(entry: &Entry, ephemeral: &[u16]) -> Option<bool> {
    let [first, last] = *ephemeral else { return None };
    let is_own_ephemeral = (first..=last).contains(&entry.local.port());
    // Other systems' ranges reach higher than Linux's.
    let is_peers_ephemeral = entry.peer.port() >= first;
    match entry.protocol {
        Protocol::Tcp => (is_own_ephemeral != is_peers_ephemeral).then_some(is_peers_ephemeral),
        Protocol::Udp => Some(false),
    }
}

/// The kernel does not show a socket's SO_REUSEADDR, so this tries a bind. That is in nobody's way: the
/// connection already refuses every bind without the option, and one with it can share the port.
fn is_reusable(entry: &Entry) -> Option<bool> {
    let address = entry.local;
    let bind = move || {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = net::socket(family, SocketType::STREAM, None)?;
        net::sockopt::set_socket_reuseaddr(&socket, true)?;
        net::bind(&socket, &address)
    };
    (entry.protocol == Protocol::Tcp).then_some(())?;
    match std::thread::Builder::new().name(TRIAL_THREAD.into()).spawn(bind).ok()?.join().ok()? {
        Ok(()) => Some(true),
        Err(error) => (error == Errno::ADDRINUSE).then_some(false),
    }
}

fn describe(entries: &[Entry], ephemeral: &[u16]) -> io::Result<Vec<Connection>> {
    let mut connections: Vec<Connection> = entries
        .iter()
        .map(|entry| Connection {
            protocol: entry.protocol,
            local: entry.local,
            peer: entry.peer,
            state: (*STATES.get(usize::from(entry.state)).unwrap_or(&STATES[0])).to_owned(),
            seconds_left: (entry.state == TIME_WAIT || entry.inode == 0)
                .then_some(entry.timer_millis.div_ceil(1000)),
            holders: Vec::new(),
            accepted: was_accepted(entry, ephemeral),
            reusable: is_reusable(entry),
        })
        .collect();
    if entries.iter().any(|entry| entry.inode != 0) {
        let mut proc = Proc::open()?;
        for task in Tasks::read(&mut proc, &mut Default::default()).live() {
            let held = proc.descriptors(&task.directory, "socket").unwrap_or_default();
            for (entry, connection) in entries.iter().zip(&mut connections) {
                if connection.holders.len() < 4 && held.iter().any(|(_, inode)| *inode == entry.inode) {
                    connection.holders.push(Holder {
                        pid: task.key().pid,
                        comm: task.stat.comm.clone(),
                        unit: task.cgroup.service.clone(),
                    });
                }
            }
        }
    }
    Ok(connections)
}
