//! From what the kernel says of a socket's cgroup to where the socket was made.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use foldhash::HashMap;
use rustix::fs::OFlags;

use super::containers::Containers;
use crate::model::Origin;
use crate::sources::cgroup;
use crate::sources::host::{self, HOST};
use crate::sources::probes;

/// What the kernel has said of where a socket was made.
#[derive(Clone, Debug, Default)]
pub enum MadeIn {
    #[default]
    Unknown,
    /// With what is known of who had the kernel make it.
    ByKernel(Box<Self>),
    Trail(Vec<u8>),
    Cgroup(u64),
}

pub struct Origins<'a> {
    containers: &'a Containers,
    /// Under cgroup v2 alone, a socket always knows its cgroup.
    is_unified: bool,
    /// The node is itself a container, whose id the kernel shows around everything on it.
    is_nested_node: bool,
    by_cgroup_id: HashMap<u64, Origin>,
    /// Sockets come in runs from one cgroup.
    last: Option<(Vec<u8>, Origin)>,
}

impl<'a> Origins<'a> {
    pub fn new(containers: &'a Containers, is_unified: bool, is_nested_node: bool) -> Self {
        Self { containers, is_unified, is_nested_node, by_cgroup_id: HashMap::default(), last: None }
    }

    pub fn of(&mut self, made: &MadeIn) -> Origin {
        match made {
            MadeIn::ByKernel(_) => Origin::Kernel,
            MadeIn::Trail(bytes) => match &self.last {
                Some((last, origin)) if last == bytes => origin.clone(),
                _ => {
                    let (names, removed): (Vec<&str>, Vec<bool>) = probes::trail(bytes).unzip();
                    let origin = self.of_names(&names, &removed);
                    self.last.insert((bytes.clone(), origin)).1.clone()
                }
            },
            MadeIn::Cgroup(id) if self.is_unified => {
                self.by_cgroup_id.get(id).cloned().unwrap_or_else(|| {
                    let origin = match path_of_cgroup(*id) {
                        Ok(path) => self.of_names(&path.rsplit('/').collect::<Vec<_>>(), &[]),
                        Err(error) if error.raw_os_error() == Some(libc::ESTALE) => Origin::RemovedCgroup,
                        Err(_) => Origin::Unknown,
                    };
                    self.by_cgroup_id.entry(*id).or_insert(origin).clone()
                })
            }
            MadeIn::Cgroup(_) | MadeIn::Unknown => Origin::Unknown,
        }
    }

    /// `names` runs from the cgroup to its ancestors.
    fn of_names(&self, names: &[&str], removed: &[bool]) -> Origin {
        let is_removed = |depth: usize| removed.get(depth) == Some(&true);
        if let Some((depth, id, runtime)) = cgroup::innermost_container(names) {
            return match self.is_nested_node && !is_removed(depth) && !self.containers.by_id.contains_key(id)
            {
                true => Origin::Unknown,
                false => Origin::Container { id: id.into(), runtime, cgroup_removed: is_removed(depth) },
            };
        }
        if let [own, parent, ..] = names
            && let Some((_, id)) = self
                .containers
                .by_cgroup
                .iter()
                .find(|(path, _)| path.rsplit('/').take(2).eq([*own, *parent]))
        {
            return Origin::Container { id: id.clone(), runtime: None, cgroup_removed: is_removed(0) };
        }
        if self.is_unified && !names.is_empty() { Origin::Host } else { Origin::Unknown }
    }
}

/// A cgroup's id is also its file handle. One that has been removed is stale.
fn path_of_cgroup(id: u64) -> io::Result<String> {
    const KERNFS: i32 = 0xfe;
    #[repr(C)]
    struct Handle {
        bytes: u32,
        kind: i32,
        id: u64,
    }
    let mount = HOST.open("/sys/fs/cgroup", OFlags::DIRECTORY)?;
    if !HOST.has("/sys/fs/cgroup/cgroup.controllers") {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let handle = Handle { bytes: 8, kind: KERNFS, id };
    // SAFETY: `handle` is a `struct file_handle` with as many bytes as it declares, and outlives the call.
    let result = unsafe {
        libc::syscall(
            libc::SYS_open_by_handle_at,
            mount.as_raw_fd(),
            &raw const handle,
            libc::O_PATH | libc::O_CLOEXEC,
        )
    };
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the call has returned a new descriptor, which nothing else owns.
    let cgroup = unsafe { OwnedFd::from_raw_fd(result as i32) };
    host::read_link(&host::path_of(&cgroup))
}
