//! Files as another process sees them. Through PID 1's root the agent reads the host's files from
//! inside a container, with nothing mounted.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::time::SystemTime;

use rustix::fs::{self, Dir, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

pub const HOST: Root = Root(1);
const MAX_ENTRIES: usize = 65_536;

/// The root directory of the process with this pid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Root(pub u32);

impl Root {
    /// Symbolic links, such as `/var/run`, are followed inside that root.
    pub fn open(self, path: &str, flags: OFlags) -> io::Result<OwnedFd> {
        let flags = flags | OFlags::CLOEXEC;
        let root = fs::open(format!("/proc/{}/root", self.0), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        match fs::openat2(&root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT) {
            // Older seccomp profiles do not know the call, and a rename elsewhere can interrupt it.
            Err(Errno::NOSYS | Errno::PERM | Errno::AGAIN) => {
                Ok(fs::openat(&root, path.trim_start_matches('/'), flags, Mode::empty())?)
            }
            result => Ok(result?),
        }
    }

    pub fn has(self, path: &str) -> bool {
        self.open(path, OFlags::PATH).is_ok()
    }

    /// True also for a symbolic link that leads nowhere.
    pub fn has_entry(self, path: &str) -> bool {
        self.open(path, OFlags::PATH | OFlags::NOFOLLOW).is_ok()
    }

    /// Tells one file or directory from another, whatever path each process has for it.
    pub fn identity(self, path: &str) -> io::Result<String> {
        let stat = fs::fstat(self.open(path, OFlags::PATH)?)?;
        Ok(format!("{}:{}", stat.st_dev, stat.st_ino))
    }

    pub fn modified(self, path: &str) -> io::Result<SystemTime> {
        File::from(self.open(path, OFlags::PATH)?).metadata()?.modified()
    }

    /// The number in a pid file.
    pub fn read_pid(self, path: &str) -> Option<u32> {
        str::from_utf8(&self.read(path, 32).ok()?).ok()?.trim().parse().ok()
    }

    pub fn read(self, path: &str, limit: u64) -> io::Result<Vec<u8>> {
        read_regular(self.open(path, OFlags::PATH)?, limit)
    }

    pub fn open_regular(self, path: &str) -> io::Result<File> {
        open_regular(self.open(path, OFlags::PATH)?)
    }

    /// Empty if there is no such directory.
    pub fn try_list(self, path: &str) -> io::Result<Vec<String>> {
        match self.open(path, OFlags::DIRECTORY).and_then(entries) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            listed => listed,
        }
    }

    /// For a directory whose absence proves nothing.
    pub fn list(self, path: &str) -> Vec<String> {
        self.try_list(path).unwrap_or_default()
    }
}

/// Opens for reading what was opened with `O_PATH`. Its name may be an outsider's choice, and merely
/// opening a device or a pipe can block or have an effect.
fn open_regular(handle: OwnedFd) -> io::Result<File> {
    if !fs::FileType::from_raw_mode(fs::fstat(&handle)?.st_mode).is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    File::open(path_of(&handle))
}

pub fn read_regular(handle: OwnedFd, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open_regular(handle)?.take(limit + 1).read_to_end(&mut bytes)?;
    match bytes.len() as u64 > limit {
        true => Err(io::Error::other(format!("it is larger than {limit} bytes"))),
        false => Ok(bytes),
    }
}

/// `/var/run` is a link to `/run`, and programs use either.
pub fn without_var(path: &str) -> &str {
    path.strip_prefix("/var").filter(|rest| rest.starts_with("/run/")).unwrap_or(path)
}

/// A short path that leads to whatever is open as `handle`.
pub fn path_of(handle: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(handle))
}

pub fn entries(directory: OwnedFd) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in Dir::new(directory)? {
        // What was cut off would read as absent.
        if names.len() >= MAX_ENTRIES {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        names.extend(
            entry?.file_name().to_str().ok().filter(|name| !matches!(*name, "." | "..")).map(str::to_owned),
        );
    }
    Ok(names)
}
