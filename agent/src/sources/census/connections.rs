//! The connections that have a port as their own, for `why`. They are never claims.

use std::io;

use super::sock_diag::{self, Entry, TIME_WAIT};
use super::tasks::Tasks;
use crate::model::{Connection, Holder, PortPattern, socket_covers};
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

/// Open connections come first, then the closed ones that will last longest.
pub fn connections(pattern: PortPattern) -> io::Result<Vec<Connection>> {
    let mut entries: Vec<Entry> = Vec::new();
    sock_diag::connections(pattern.number, |entry| {
        let on_address = pattern.address.is_none_or(|address| socket_covers(address, entry.local.ip()));
        if on_address && pattern.protocol.is_none_or(|protocol| protocol == entry.protocol) {
            entries.push(entry);
            entries.sort_by_key(|entry| (entry.inode == 0, std::cmp::Reverse(entry.timer_millis)));
            entries.truncate(MAX_CONNECTIONS);
        }
    })?;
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
