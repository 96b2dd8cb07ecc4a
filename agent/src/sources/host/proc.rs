//! Small reads of `/proc`, with one buffer and no allocation: a look makes thousands of them.

use std::fmt::Arguments;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, Mode, OFlags};

use crate::model::text;
use crate::model::{ProcessKey, Time};

const MAX_FILE_BYTES: usize = 16 << 20;
const PAGE: usize = 4096;
const KERNEL_THREAD: u32 = 0x0020_0000;
const EXITING: u32 = 0x4;

pub struct Proc {
    root: OwnedFd,
    path: Vec<u8>,
    buffer: Vec<u8>,
}

impl Proc {
    pub fn open() -> io::Result<Self> {
        let root = fs::open("/proc", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { root, path: Vec::new(), buffer: vec![0; PAGE] })
    }

    fn set_path(&mut self, path: Arguments) -> io::Result<()> {
        self.path.clear();
        self.path.write_fmt(path)
    }

    pub fn open_at(&mut self, path: Arguments, flags: OFlags) -> io::Result<OwnedFd> {
        self.set_path(path)?;
        Ok(fs::openat(&self.root, &self.path[..], flags | OFlags::CLOEXEC, Mode::empty())?)
    }

    /// For a file that the kernel writes in one piece.
    pub fn read_short(&mut self, path: Arguments) -> io::Result<&[u8]> {
        self.read_file(path, true)
    }

    pub fn read(&mut self, path: Arguments) -> io::Result<&[u8]> {
        self.read_file(path, false)
    }

    fn read_file(&mut self, path: Arguments, in_one_piece: bool) -> io::Result<&[u8]> {
        let file = self.open_at(path, OFlags::RDONLY)?;
        let mut filled = 0;
        loop {
            if self.buffer.len() < filled + PAGE {
                if filled >= MAX_FILE_BYTES {
                    return Err(io::ErrorKind::FileTooLarge.into());
                }
                self.buffer.resize(2 * self.buffer.len(), 0);
            }
            let length = rustix::io::retry_on_intr(|| rustix::io::read(&file, &mut self.buffer[filled..]))?;
            filled += length;
            if length == 0 || (in_one_piece && filled < PAGE) {
                return Ok(&self.buffer[..filled]);
            }
        }
    }

    pub fn link(&mut self, path: Arguments) -> io::Result<&[u8]> {
        self.set_path(path)?;
        let length = fs::readlinkat_raw(&self.root, &self.path[..], &mut self.buffer[..])?;
        Ok(&self.buffer[..length])
    }

    /// `directory` is a pid, or `PID/task/TID`.
    pub fn namespace(&mut self, directory: &str, kind: &str) -> io::Result<u64> {
        let link = self.link(format_args!("{directory}/ns/{kind}"))?;
        inode_in(link, kind).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    pub fn metadata(&mut self, path: Arguments) -> io::Result<fs::Stat> {
        self.set_path(path)?;
        Ok(fs::statat(&self.root, &self.path[..], AtFlags::empty())?)
    }

    /// Calls `visit` with each entry of a directory that is a number.
    pub fn numbers(&mut self, path: Arguments, mut visit: impl FnMut(&mut Self, u32)) -> io::Result<()> {
        self.numbers_with_inodes(path, |proc, number, _| visit(proc, number))
    }

    pub fn numbers_with_inodes(
        &mut self,
        path: Arguments,
        mut visit: impl FnMut(&mut Self, u32, u64),
    ) -> io::Result<()> {
        let directory = self.open_at(path, OFlags::DIRECTORY)?;
        let mut buffer = Vec::with_capacity(32 * 1024);
        let mut entries = fs::RawDir::new(directory, buffer.spare_capacity_mut());
        while let Some(entry) = entries.next() {
            let entry = entry?;
            if let Some(number) = entry.file_name().to_str().ok().and_then(|name| name.parse().ok()) {
                visit(self, number, entry.ino());
            }
        }
        Ok(())
    }

    /// A process's descriptors of one kind, such as `socket` or `pipe`: their numbers and inodes.
    pub fn descriptors(&mut self, directory: &str, kind: &str) -> io::Result<Vec<(u32, u64)>> {
        self.descriptors_within(directory, kind, &mut { usize::MAX })
    }

    /// The same, for as long as `budget` lasts. Each descriptor of any kind takes one from it.
    pub fn descriptors_within(
        &mut self,
        directory: &str,
        kind: &str,
        budget: &mut usize,
    ) -> io::Result<Vec<(u32, u64)>> {
        let mut found = Vec::new();
        self.numbers(format_args!("{directory}/fd"), |proc, number| {
            let Some(left) = budget.checked_sub(1) else { return };
            *budget = left;
            let link = proc.link(format_args!("{directory}/fd/{number}"));
            found.extend(link.ok().and_then(|link| inode_in(link, kind)).map(|inode| (number, inode)));
        })?;
        Ok(found)
    }

    /// The owner of `/proc/PID` is the effective user, which any set-user-id program changes.
    pub fn real_user(&mut self, pid: u32) -> io::Result<u32> {
        let status = self.read_short(format_args!("{pid}/status"))?;
        real_user_in(status).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    /// The name of the file that a process runs, which it cannot change as it can its own name.
    pub fn program(&mut self, directory: &str) -> io::Result<String> {
        let path = self.link(format_args!("{directory}/exe"))?;
        let path = path.strip_suffix(b" (deleted)").unwrap_or(path);
        Ok(text::name(path.rsplit(|byte| *byte == b'/').next().unwrap_or_default()))
    }

    pub fn stat(&mut self, directory: &str) -> io::Result<Stat> {
        Stat::parse(self.read_short(format_args!("{directory}/stat"))?)
            .ok_or_else(|| io::ErrorKind::InvalidData.into())
    }
}

/// The kernel escapes a newline in the process's name, so the line cannot be forged.
fn real_user_in(status: &[u8]) -> Option<u32> {
    let users = status.split(|byte| *byte == b'\n').find_map(|line| line.strip_prefix(b"Uid:"))?;
    str::from_utf8(users).ok()?.split_ascii_whitespace().next()?.parse().ok()
}

/// The number in `socket:[123]`.
pub fn inode_in(link: &[u8], kind: &str) -> Option<u64> {
    let digits = link.strip_prefix(kind.as_bytes())?.strip_prefix(b":[")?.strip_suffix(b"]")?;
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Whether an error only means that the process has gone.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH))
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stat {
    pub key: ProcessKey,
    pub comm: String,
    pub parent: u32,
    pub threads: u32,
    pub is_kernel_thread: bool,
    /// This thread has exited, or is doing so.
    pub has_exited: bool,
    pub is_stopped: bool,
    pub leads_session: bool,
}

impl Stat {
    /// The name sits in brackets and may itself hold any byte, brackets too.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (open, close) =
            (bytes.iter().position(|byte| *byte == b'(')?, bytes.iter().rposition(|byte| *byte == b')')?);
        let mut fields = bytes.get(close + 2..)?.split(|byte| *byte == b' ');
        let state = *fields.next()?.first()?;
        let mut number = |skipped: usize| str::from_utf8(fields.nth(skipped)?).ok()?.parse::<u64>().ok();
        let (parent, session) = (number(0)?, number(1));
        let (flags, threads, ticks) = (number(2)? as u32, number(10)?, number(1)?);
        let pid = str::from_utf8(&bytes[..open]).ok()?.trim_end().parse().ok()?;
        let started = Time(ticks.saturating_mul(1000) / rustix::param::clock_ticks_per_second());
        Some(Self {
            key: ProcessKey { pid, started },
            comm: text::name(bytes.get(open + 1..close)?),
            parent: parent as u32,
            threads: threads as u32,
            is_kernel_thread: flags & KERNEL_THREAD != 0,
            has_exited: matches!(state, b'Z' | b'X') || flags & EXITING != 0,
            is_stopped: matches!(state, b'T' | b't'),
            leads_session: session == Some(pid.into()),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const HOSTILE: &str = "42 (a) Z 1 \n(b) T 7 42 42 0 -1 4194560 1 2 3 4 5 6 7 8 20 0 3 0 1234 99 88\n";

    #[test]
    fn a_name_cannot_forge_the_other_fields() {
        let stat = Stat::parse(HOSTILE.as_bytes()).unwrap();
        assert_eq!((stat.comm.as_str(), stat.parent, stat.threads), ("a) Z 1 \n(b", 7, 3));
        assert_eq!(stat.key, ProcessKey { pid: 42, started: Time(12_340) });
        assert!(stat.is_stopped && stat.leads_session && !stat.has_exited);
    }

    #[test]
    fn the_user_is_the_real_one() {
        assert_eq!(real_user_in(b"Name:\tUid: 0\nUmask:\t0022\nUid:\t1000\t0\t0\t0\n"), Some(1000));
    }

    proptest! {
        #![proptest_config(crate::tests::fuzz::config())]
        #[test]
        fn a_damaged_stat_never_panics(bytes in crate::tests::fuzz::damaged(HOSTILE)) {
            let _ = (Stat::parse(&bytes), inode_in(&bytes, "42"));
        }
    }
}
