//! Finds the other network namespaces, and reads one from within.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::read::{self, Loaded};
use crate::model::stack::Stack;
use crate::model::{Owner, Published, Resident};
use crate::sources::host::proc::Proc;
use crate::sources::host::{self, HOST};

pub const OWN: &str = "/proc/thread-self/ns/net";
/// Where namespaces without a process are kept.
const MOUNTS: [&str; 2] = ["/run/netns", "/run/docker/netns"];

#[derive(Default)]
pub struct Namespace {
    pub inode: u64,
    pub path: String,
    pub pids: Vec<u32>,
    owner: Option<Owner>,
    published: Vec<Published>,
    pub loaded: OnceCell<Loaded>,
}

pub fn own_inode() -> Option<u64> {
    Some(host::metadata(OWN).ok()?.ino())
}

/// The inode of each process's.
pub fn of_processes() -> BTreeMap<u32, u64> {
    let mut inodes = BTreeMap::new();
    let visit = |proc: &mut Proc, pid: u32| {
        inodes.extend(proc.namespace(&pid.to_string(), "net").ok().map(|inode| (pid, inode)))
    };
    // A namespace that is missed is out of sight, and a walk that comes to it says so.
    let _ = Proc::open().and_then(|mut proc| proc.numbers(format_args!("."), visit));
    inodes
}

pub fn others(residents: &[Resident]) -> Vec<Namespace> {
    let inodes = of_processes();
    let mut found: BTreeMap<u64, Namespace> = BTreeMap::new();
    for (&pid, &inode) in &inodes {
        let new = || Namespace { inode, path: format!("/proc/{pid}/ns/net"), ..Namespace::default() };
        found.entry(inode).or_insert_with(new).pids.push(pid);
    }
    for resident in residents {
        if let Some(namespace) = inodes.get(&resident.pid).and_then(|inode| found.get_mut(inode)) {
            namespace.owner.get_or_insert_with(|| resident.owner.clone());
            namespace.published.extend(&resident.published);
        }
    }
    let processes = host::metadata(OWN).map(|own| own.dev()).ok();
    for path in MOUNTS.iter().flat_map(|directory| {
        HOST.list(directory).into_iter().map(move |name| format!("/proc/1/root{directory}/{name}"))
    }) {
        // Only a namespace's own file is on that device, and anything else might block whoever opens it.
        if let Some(inode) =
            host::metadata(&path).ok().filter(|file| Some(file.dev()) == processes).map(|file| file.ino())
        {
            found.entry(inode).or_insert(Namespace { inode, path, ..Namespace::default() });
        }
    }
    let own = own_inode();
    found.into_values().filter(|namespace| Some(namespace.inode) != own).collect()
}

impl Namespace {
    /// Entering it takes CAP_SYS_ADMIN. Without that it is read from outside, as far as that goes.
    pub fn read(&self, host: &Loaded) -> Loaded {
        let path = self.path.clone();
        let from_within = move || {
            move_into_link_name_space(host::open(&path).ok()?.as_fd(), Some(LinkNameSpaceType::Network))
                .ok()?;
            Some(read::here())
        };
        let entered =
            std::thread::Builder::new().spawn(from_within).ok().and_then(|thread| thread.join().ok()?);
        let pid = self.pids.first().copied();
        let loaded = entered.unwrap_or_else(|| read::from_outside(host, &self.path, pid));
        let stack =
            Stack { owner: self.owner.clone(), published: self.published.clone(), pid, ..loaded.stack };
        Loaded { stack, ..loaded }
    }
}
