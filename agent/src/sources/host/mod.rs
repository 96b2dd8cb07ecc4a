//! The one way to the host's files and to `/proc`.

mod files;
pub mod proc;

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;

use rustix::thread::{CapabilitySet, CapabilitySets};

pub use files::*;

/// A file of `/proc` or `/sys` that is the same for every process, or is about this one.
pub fn open(path: &str) -> io::Result<File> {
    File::open(path)
}

pub fn read(path: &str) -> io::Result<Vec<u8>> {
    std::fs::read(path)
}

pub fn read_text(path: &str) -> io::Result<String> {
    std::fs::read_to_string(path)
}

pub fn read_link(path: &str) -> io::Result<String> {
    Ok(std::fs::read_link(path)?.to_string_lossy().into_owned())
}

pub fn metadata(path: &str) -> io::Result<std::fs::Metadata> {
    std::fs::metadata(path)
}

pub fn exists(path: &str) -> bool {
    metadata(path).is_ok()
}

/// A lock file of the host's, which is made if it is missing.
pub fn open_lock(path: &str) -> io::Result<File> {
    let create =
        |_| OpenOptions::new().append(true).create(true).mode(0o600).open(format!("/proc/1/root{path}"));
    HOST.open(path, rustix::fs::OFlags::RDONLY).map(File::from).or_else(create)
}

/// `name` may be the number itself.
pub fn group_id(name: &str) -> Option<u32> {
    let in_file = || {
        let groups = String::from_utf8(HOST.read("/etc/group", 16 << 20).ok()?).ok()?;
        groups.lines().find(|line| line.split(':').next() == Some(name))?.split(':').nth(2)?.parse().ok()
    };
    name.parse().ok().or_else(in_file)
}

/// Whether this process may see every other, as root may.
pub fn is_privileged() -> bool {
    let may_inspect = |own: CapabilitySets| own.effective.contains(CapabilitySet::SYS_PTRACE);
    rustix::process::geteuid().is_root() || rustix::thread::capabilities(None).is_ok_and(may_inspect)
}
