//! The sockets as any user may see them: all of them, but only that user's own holders.

use std::collections::BTreeMap;
use std::io;

use super::details::user_name;
use super::sock_diag::{self, LISTEN};
use crate::model::{Holder, OpenSocket, PortPattern, PortRange, text};
use crate::sources::host;
use crate::sources::host::proc::Proc;

const MAX_SOCKETS: usize = 65_536;
const MAX_HOLDERS: usize = 8;

/// With no pattern, every port.
pub fn open_view(patterns: &[PortPattern]) -> io::Result<Vec<OpenSocket>> {
    let accounts = host::read_text("/etc/passwd").unwrap_or_default();
    let mut sockets: BTreeMap<u64, OpenSocket> = BTreeMap::new();
    sock_diag::claims(|entry| {
        let ports = PortRange::new(entry.protocol, entry.local.port(), entry.local.port());
        let is_asked =
            patterns.is_empty() || patterns.iter().any(|it| it.is_taken_by(ports, entry.local.ip()));
        if is_asked && entry.peer.port() == 0 && sockets.len() < MAX_SOCKETS {
            let socket = OpenSocket {
                protocol: entry.protocol,
                address: entry.local,
                is_listening: entry.state == LISTEN,
                user: user_name(entry.uid, &accounts),
                holders: Vec::new(),
            };
            sockets.insert(entry.inode, socket);
        }
    })?;
    Proc::open()?.numbers(format_args!("."), |proc: &mut Proc, pid: u32| {
        for (_, inode) in proc.descriptors(&pid.to_string(), "socket").unwrap_or_default() {
            let Some(socket) = sockets.get_mut(&inode).filter(|it| it.holders.len() < MAX_HOLDERS) else {
                continue;
            };
            let comm = proc.read_short(format_args!("{pid}/comm")).map(|it| text::name(it.trim_ascii_end()));
            socket.holders.extend(comm.map(|comm| Holder { pid, comm, unit: None }));
            socket.holders.dedup();
        }
    })?;
    let mut sockets = Vec::from_iter(sockets.into_values());
    sockets.sort_by_key(|it| (it.address.port(), it.protocol, it.address));
    Ok(sockets)
}
