//! What `ports -o wide` reads of each socket that no look does.

use std::collections::BTreeMap;
use std::io;

use super::sock_diag::{self, LISTEN};
use crate::model::{AcceptQueue, ClaimReport};
use crate::sources::host::proc::Proc;
use crate::sources::host::{self, HOST};

const MAX_COMMAND_BYTES: usize = 1024;

pub fn add_details(claims: &mut [ClaimReport]) -> io::Result<()> {
    let mut queues = BTreeMap::new();
    sock_diag::listening(|entry| {
        let [waiting, limit] = entry.queues;
        if entry.state == LISTEN && limit > 0 {
            // Of listeners that share a port, the fullest is the one to show.
            let queue = queues.entry(entry.local).or_insert(AcceptQueue { waiting, limit });
            queue.waiting = queue.waiting.max(waiting);
        }
    })?;
    let accounts =
        String::from_utf8_lossy(&HOST.read("/etc/passwd", 16 << 20).unwrap_or_default()).into_owned();
    let mut processes = BTreeMap::new();
    for ClaimReport { details, holders, address, port, listening, .. } in claims {
        let Some(details) = details else { continue };
        details.accept_queue =
            queues.get(&(*address, *port).into()).copied().filter(|_| *listening == Some(true));
        if let Some(holder) = holders.first() {
            let describe = || (user(holder.pid, &accounts), command(holder.pid));
            (details.user, details.command) = processes.entry(holder.pid).or_insert_with(describe).clone();
        }
    }
    Ok(())
}

fn user(pid: u32, accounts: &str) -> Option<String> {
    Some(user_name(Proc::open().ok()?.real_user(pid).ok()?, accounts))
}

/// `accounts` is the text of /etc/passwd.
pub fn user_name(uid: u32, accounts: &str) -> String {
    let uid = uid.to_string();
    let account = accounts.lines().find(|line| line.split(':').nth(2) == Some(&uid));
    account.and_then(|line| line.split(':').next()).map_or(uid, str::to_owned)
}

fn command(pid: u32) -> Option<String> {
    let mut bytes = Vec::new();
    let file = host::open(&format!("/proc/{pid}/cmdline")).ok()?;
    io::Read::read_to_end(&mut io::Read::take(file, MAX_COMMAND_BYTES as u64), &mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).trim_end_matches('\0').replace('\0', " "))
}
