//! Legacy iptables, where a whole table is read and replaced through socket options.

pub mod blob;
mod decode;

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use self::blob::{Blob, Edited, Info};
use crate::model::KernelRule;
use crate::model::ruleset::Family;
use crate::sources::host;

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const SET_REPLACE: i32 = 64;
const SET_ADD_COUNTERS: i32 = 65;
const NAME_BYTES: usize = 32;
/// The table's name, a count, and padding. `ipt_get_entries` and `xt_counters_info` start this way.
const HEADER_BYTES: usize = 40;
const COUNTER_BYTES: usize = 16;
const MAX_TABLE_BYTES: usize = 64 << 20;
const LOCK: &str = "/run/xtables.lock";
const LOCK_PATIENCE: Duration = Duration::from_secs(10);

pub struct Legacy {
    socket: OwnedFd,
    family: Family,
    table: String,
}

pub fn tables_in_use(family: Family) -> io::Result<Vec<String>> {
    let prefix = if family == Family::V4 { "ip" } else { "ip6" };
    match host::read_text(&format!("/proc/thread-self/net/{prefix}_tables_names")) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        names => Ok(names?.lines().filter(|name| name.len() < NAME_BYTES).map(str::to_owned).collect()),
    }
}

pub fn is_in_use(family: Family, table: &str) -> io::Result<bool> {
    Ok(tables_in_use(family)?.iter().any(|name| name == table))
}

impl Legacy {
    /// `None` if the table is not in use. Asking for it then would load it.
    pub fn open(family: Family, table: &str) -> io::Result<Option<Self>> {
        if !is_in_use(family, table)? {
            return Ok(None);
        }
        let domain = if family == Family::V4 { AddressFamily::INET } else { AddressFamily::INET6 };
        // iptables uses a raw socket. Any kind will do, and this one needs no CAP_NET_RAW.
        match net::socket_with(domain, SocketType::DGRAM, SocketFlags::CLOEXEC, None) {
            Ok(socket) => Ok(Some(Self { socket, family, table: table.to_owned() })),
            Err(rustix::io::Errno::AFNOSUPPORT) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Ends in `ErrorKind::Interrupted` if the table was replaced meanwhile.
    pub fn read(&self) -> io::Result<Blob> {
        let info = self.info()?;
        if info.size as usize > MAX_TABLE_BYTES {
            return Err(io::Error::other(format!(
                "the table is over {} MiB, which is the limit",
                MAX_TABLE_BYTES >> 20
            )));
        }
        let mut buffer = vec![0; HEADER_BYTES + info.size as usize];
        buffer[..HEADER_BYTES].copy_from_slice(&self.header(info.size));
        self.get(GET_ENTRIES, &mut buffer)?;
        if self.info()? != info {
            return Err(ErrorKind::Interrupted.into());
        }
        Ok(Blob { family: self.family, info, buffer, start: HEADER_BYTES })
    }

    /// Replaces `old` with a copy that lacks the entries at these offsets. The caller holds the lock.
    pub fn delete(&self, old: &Blob, offsets: &[u64]) -> io::Result<()> {
        self.replace(old, old.without(offsets)?)
    }

    /// The same, with these rules added.
    pub fn add(&self, old: &Blob, copies: &[KernelRule]) -> io::Result<()> {
        self.replace(old, old.with(copies)?)
    }

    fn replace(&self, old: &Blob, (new, origins): Edited) -> io::Result<()> {
        let mut counters = vec![0_u8; old.info.count as usize * COUNTER_BYTES];
        let mut request = self.header(0)[..NAME_BYTES].to_vec();
        let Info { valid_hooks, starts, policies, count, size } = new.info;
        let fields = [&[valid_hooks, count, size][..], &starts, &policies, &[old.info.count]].concat();
        request.extend(fields.into_iter().flat_map(u32::to_ne_bytes));
        request.extend(counters.as_mut_ptr().expose_provenance().to_ne_bytes());
        request.resize(request.len().next_multiple_of(8), 0);
        request.extend_from_slice(new.bytes());
        // SAFETY: the request points at `counters`, which is alive, is not borrowed, and has room for
        // the number of counters that the request gives. The kernel writes no more than that.
        unsafe { self.set(SET_REPLACE, &request) }?;

        // The new table counts from zero, and the kernel has handed back the old one's counters.
        let mut request = self.header(count).to_vec();
        for origin in origins {
            let counter = origin.and_then(|index| counters.chunks_exact(COUNTER_BYTES).nth(index));
            request.extend_from_slice(counter.unwrap_or(&[0; COUNTER_BYTES]));
        }
        // SAFETY: this request holds no pointer.
        if let Err(error) = unsafe { self.set(SET_ADD_COUNTERS, &request) } {
            log::warn!("the legacy nat table's packet counters were reset: {error}");
        }
        Ok(())
    }

    fn info(&self) -> io::Result<Info> {
        let mut buffer = [0; Info::BYTES];
        buffer[..HEADER_BYTES].copy_from_slice(&self.header(0));
        self.get(GET_INFO, &mut buffer)?;
        Ok(Info::parse(&buffer))
    }

    fn header(&self, count: u32) -> [u8; HEADER_BYTES] {
        let mut header = [0; HEADER_BYTES];
        header[..self.table.len()].copy_from_slice(self.table.as_bytes());
        header[NAME_BYTES..][..4].copy_from_slice(&count.to_ne_bytes());
        header
    }

    fn level(&self) -> i32 {
        match self.family {
            Family::V4 => libc::IPPROTO_IP,
            Family::V6 => libc::IPPROTO_IPV6,
        }
    }

    fn get(&self, option: i32, buffer: &mut [u8]) -> io::Result<()> {
        let mut length = buffer.len() as libc::socklen_t;
        let socket = self.socket.as_raw_fd();
        // SAFETY: `buffer` is writable for `length` bytes, and the kernel refuses to write more.
        outcome(unsafe {
            libc::getsockopt(socket, self.level(), option, buffer.as_mut_ptr().cast(), &mut length)
        })
    }

    /// # Safety
    /// Any pointer in `request` must be one that the kernel may write through.
    unsafe fn set(&self, option: i32, request: &[u8]) -> io::Result<()> {
        let (socket, length) = (self.socket.as_raw_fd(), request.len() as libc::socklen_t);
        // SAFETY: `request` is readable for `length` bytes, and the caller vouches for its contents.
        outcome(unsafe { libc::setsockopt(socket, self.level(), option, request.as_ptr().cast(), length) })
    }
}

/// EAGAIN says that the table no longer has the size that was asked for.
fn outcome(status: i32) -> io::Result<()> {
    match (status, io::Error::last_os_error()) {
        (0, _) => Ok(()),
        (_, error) if error.kind() == ErrorKind::WouldBlock => Err(ErrorKind::Interrupted.into()),
        (_, error) => Err(error),
    }
}

/// Keeps the host's iptables out until the file is dropped. Without it, replacing the table could
/// undo a change made since it was read.
pub fn lock() -> io::Result<File> {
    let explain =
        |error: io::Error| io::Error::other(format!("cannot take the host's xtables lock, {LOCK}: {error}"));
    let file = host::open_lock(LOCK).map_err(explain)?;
    let started = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(explain(error)),
            Err(TryLockError::WouldBlock) if started.elapsed() > LOCK_PATIENCE => {
                return Err(explain(io::Error::other("another program keeps it; `lslocks` shows which")));
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(20)),
        }
    }
}
