//! The sockets of an earlier look. Finding holders means walking every descriptor on the node, so the
//! answer is used again for as long as nothing shows that it has changed.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;

use super::population::Population;
use super::sock_diag;
use super::tasks::{Difference, Task, Tasks};
use crate::model::{ContainerId, Origin, Process, Protocol, Socket, Time};
use crate::sources::host::proc::Proc;

/// A descriptor costs ten times as much through `/proc` as in the walk.
const MAX_NEWCOMERS: usize = 32;
const MAX_DESCRIPTORS: usize = 512;
/// A process's start is known only to this.
const CLOCK_TICK: Duration = Duration::from_millis(10);

pub struct KnownSockets {
    /// In order of inode.
    pub sockets: Arc<[Socket]>,
    /// What the probes had counted before they were read.
    changes: u64,
    holders: HashSet<u32>,
    /// The processes that were born during the walk, and so may have been missed by it.
    unchecked: Vec<u32>,
}

impl KnownSockets {
    /// The walk that found them `began` then.
    pub fn new(sockets: Arc<[Socket]>, changes: u64, tasks: &Tasks, began: Time) -> Self {
        let is_late = |task: &&Task| task.key().started + CLOCK_TICK >= began;
        let unchecked = tasks.live().filter(is_late).map(|task| task.key().pid).collect();
        let holders =
            sockets.iter().flat_map(|socket| &socket.holders).map(|holder| holder.key.pid).collect();
        Self { sockets, changes, holders, unchecked }
    }

    /// The probes do not see a socket that is bound by its first packet, starts to listen, connects or is
    /// shut down, so the kernel's list must agree too.
    pub fn are_all_there_is(&self, changes: Option<u64>) -> bool {
        if changes != Some(self.changes) {
            return false;
        }
        let is_in_state = |socket: &Socket, state| {
            socket.protocol == Protocol::Udp || socket.listening == (state == sock_diag::LISTEN)
        };
        let (mut matching, mut has_other) = (0, false);
        let listed = sock_diag::listening(|entry| match self.with_inode(entry.inode) {
            Some(socket) if socket.address == entry.local && is_in_state(socket, entry.state) => {
                matching += 1
            }
            _ => has_other = true,
        });
        listed.is_ok() && !has_other && matching == self.sockets.len()
    }

    fn with_inode(&self, inode: u64) -> Option<&Socket> {
        self.sockets.get(self.sockets.binary_search_by_key(&inode, |socket| socket.inode).ok()?)
    }

    /// Whether no holder has changed or gone, and no new process has inherited one of them.
    pub fn keep_their_holders(&mut self, proc: &mut Proc, tasks: &Tasks, difference: &Difference) -> bool {
        let unchecked = std::mem::take(&mut self.unchecked);
        let is_holder = |pid: &u32| self.holders.contains(pid);
        let is_plain_member = |pid: &u32| {
            tasks.get(*pid).is_some_and(|task| {
                let own_netns = tasks.get(1).and_then(|init| init.netns);
                task.cgroup.container.is_some() && task.netns != own_netns && !is_holder(&task.stat.parent)
            })
        };
        let newcomers: Vec<&u32> =
            difference.new.iter().chain(&unchecked).filter(|pid| !is_plain_member(pid)).collect();
        let mut budget = MAX_DESCRIPTORS;
        let mut has_none = |pid: &u32| {
            let Some(task) = tasks.get(*pid).filter(|task| task.is_alive) else { return true };
            let held = proc.descriptors_within(&task.directory, "socket", &mut budget).unwrap_or_default();
            budget > 0 && !held.iter().any(|(_, inode)| self.with_inode(*inode).is_some())
        };
        newcomers.len() <= MAX_NEWCOMERS
            && !difference.old.iter().any(|task| is_holder(&task.key().pid))
            && newcomers.into_iter().all(&mut has_none)
    }

    /// Whether no process has come or gone in a container that one of them was made in.
    pub fn keep_their_origins(&self, population: &Population, difference: &Difference) -> bool {
        let new = difference.new.iter().filter_map(|pid| population.tasks.get(*pid));
        let changed: HashSet<&ContainerId> =
            difference.old.iter().chain(new).flat_map(|task| &task.cgroup.ids).collect();
        let has_changed = |socket: &Socket| match &socket.origin {
            // An empty cgroup may be removed at any time.
            Origin::Container { id, .. } => {
                changed.contains(id) || !population.containers.by_id.contains_key(id)
            }
            _ => false,
        };
        // In these two cases an origin depends on which containers there are.
        !population.is_nested_node
            && population.containers.by_cgroup.is_empty()
            && !self.sockets.iter().any(has_changed)
    }

    pub fn are_described_as(&self, mut describe: impl FnMut(u32) -> Option<Arc<Process>>) -> bool {
        let mut holders = self.sockets.iter().flat_map(|socket| &socket.holders);
        holders.all(|holder| describe(holder.key.pid).as_ref() == Some(holder))
    }
}
