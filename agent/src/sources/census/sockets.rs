//! The sockets that take a port, with the pids that hold them and the cgroup that they were made in.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use foldhash::{HashMap, HashSet};

use super::origins::MadeIn;
use super::quota::Quota;
use super::sock_diag::{self, LISTEN};
use super::tasks::{Task, Tasks, has_exited};
use crate::model::{Problem, Protocol};
use crate::sources::host::proc::{Proc, is_gone};
use crate::sources::probes::{Iterators, Listed};

pub const MAX_SOCKETS: usize = 65_536;
const MAX_HOLDINGS: usize = 1 << 20;

pub struct Found {
    pub protocol: Protocol,
    pub address: SocketAddr,
    pub listening: bool,
    pub made: MadeIn,
    pub pids: Vec<u32>,
    pub uid: Option<u32>,
}

impl Found {
    /// Only an iterator tells a tunnel's socket from one in flight.
    pub fn may_be_kernels(&self) -> bool {
        self.pids.is_empty() && matches!(self.made, MadeIn::Unknown | MadeIn::Cgroup(_))
    }
}

/// By inode.
#[derive(Default)]
pub struct Sockets {
    pub by_inode: BTreeMap<u64, Found>,
    pub failure: Option<Problem>,
    /// Set where there are too many to list them all.
    pub quota: Option<Quota>,
    holdings: usize,
}

fn made(listed: &Listed) -> MadeIn {
    let trail = MadeIn::Trail(listed.origin.to_vec());
    if listed.is_kernels { MadeIn::ByKernel(Box::new(trail)) } else { trail }
}

impl Sockets {
    pub fn within(quota: Option<Quota>) -> Self {
        Self { quota, ..Self::default() }
    }

    /// Whether the node has too many to list them all.
    pub fn is_crowded(&self) -> bool {
        let (sockets, holdings) =
            self.quota.as_ref().map_or((self.by_inode.len(), self.holdings), Quota::totals);
        sockets >= MAX_SOCKETS || holdings >= MAX_HOLDINGS
    }

    fn add(&mut self, inode: u64, new: impl FnOnce() -> Found) -> Option<&mut Found> {
        if (self.by_inode.len() >= MAX_SOCKETS && !self.by_inode.contains_key(&inode))
            || self.holdings >= MAX_HOLDINGS
        {
            self.failure = Some(Problem::without_fix(format!(
                "there are more than {MAX_SOCKETS} sockets, or {MAX_HOLDINGS} descriptors of them"
            )));
            return None;
        }
        Some(self.by_inode.entry(inode).or_insert_with(new))
    }

    pub fn add_held(&mut self, iterators: &mut Iterators) -> Result<(), Problem> {
        iterators.held_sockets(|listed| {
            if self.quota.as_mut().is_some_and(|quota| !quota.admits_held(&listed)) {
                return;
            }
            let Listed { protocol, address, listening, .. } = listed;
            let new =
                || Found { protocol, address, listening, made: made(&listed), pids: Vec::new(), uid: None };
            let Some(found) = self.add(listed.inode, new) else { return };
            if let Some(pid) = listed.pid.filter(|pid| found.pids.last() != Some(pid)) {
                found.pids.push(pid);
                self.holdings += 1;
            }
        })
    }

    pub fn add_hashed(&mut self, is_wanted: impl Fn(u64) -> bool) {
        let dumped = sock_diag::claims(|entry| {
            let made = entry.cgroup.map_or(MadeIn::Unknown, MadeIn::Cgroup);
            let (protocol, address, listening) = (entry.protocol, entry.local, entry.state == LISTEN);
            // A socket that is being torn down has lost its inode.
            let new = || Found { protocol, address, listening, made, pids: Vec::new(), uid: None };
            if entry.inode != 0
                && is_wanted(entry.inode)
                && self.quota.as_ref().is_none_or(|quota| quota.admits(entry.inode))
                && let Some(found) = self.add(entry.inode, new)
            {
                found.uid = Some(entry.uid);
            }
        });
        if let Err(error) = dumped {
            self.failure = Some(Problem::without_fix(format!("cannot list sockets: {error}")));
        }
    }

    /// The slow way to the holders: every descriptor's link in `/proc`.
    pub fn add_holders(&mut self, proc: &mut Proc, tasks: &Tasks) {
        for task in tasks.live() {
            let pid = task.key().pid;
            match proc.descriptors(&task.directory, "socket") {
                Ok(descriptors) => {
                    for (_, inode) in descriptors {
                        let Some(found) =
                            self.by_inode.get_mut(&inode).filter(|_| self.holdings < MAX_HOLDINGS)
                        else {
                            continue;
                        };
                        let has_room = self.quota.as_mut().is_none_or(|quota| quota.admits_descriptor(inode));
                        if has_room && found.pids.last() != Some(&pid) {
                            found.pids.push(pid);
                            self.holdings += 1;
                        }
                    }
                }
                Err(error) if is_gone(&error) || has_exited(proc, &task.directory).unwrap_or(false) => {}
                Err(error) => {
                    self.failure = Some(Problem::new(
                        format!("cannot read other processes' descriptors: {error}"),
                        "run as root, with CAP_DAC_READ_SEARCH",
                    ));
                }
            }
        }
    }

    /// A socket that nobody holds is the kernel's if no descriptor is in flight anywhere. That is
    /// slow to learn, so `known` keeps the answers from one look to the next.
    pub fn find_kernels(&mut self, proc: &mut Proc, tasks: &Tasks, known: &mut HashSet<u64>) {
        let unheld = self.by_inode.iter().filter(|(_, found)| found.may_be_kernels());
        let unheld: HashSet<u64> = unheld.map(|(inode, _)| *inode).collect();
        if unheld.is_subset(known) || !tasks.live().any(|task| has_descriptors_queued(proc, task)) {
            *known = unheld;
        }
        for (_, found) in
            self.by_inode.iter_mut().filter(|(inode, found)| found.may_be_kernels() && known.contains(inode))
        {
            found.made = MadeIn::ByKernel(Box::new(std::mem::take(&mut found.made)));
        }
    }

    /// Finds the origin of the sockets that nobody holds. That means walking every connection of
    /// the protocol, so `known` keeps the answers from one look to the next.
    pub fn trace_unheld(&mut self, iterators: &mut Iterators, known: &mut HashMap<u64, MadeIn>) {
        known.retain(|inode, _| self.by_inode.contains_key(inode));
        let lacks_origin = |found: &Found| matches!(found.made, MadeIn::Unknown | MadeIn::Cgroup(_));
        for protocol in Protocol::ALL {
            let is_new = |(inode, found): &(&u64, &Found)| {
                found.protocol == protocol && lacks_origin(found) && !known.contains_key(inode)
            };
            let new: Vec<u64> = self.by_inode.iter().filter(is_new).map(|(inode, _)| *inode).collect();
            if !new.is_empty() {
                known.extend(new.into_iter().map(|inode| (inode, MadeIn::Unknown)));
                let _ = iterators.hashed_sockets(protocol, |listed| {
                    if let Some(origin) = known.get_mut(&listed.inode) {
                        *origin = made(&listed);
                    }
                });
            }
        }
        for (inode, made) in known.iter().filter(|(_, made)| !matches!(made, MadeIn::Unknown)) {
            if let Some(found) = self.by_inode.get_mut(inode).filter(|found| lacks_origin(found)) {
                found.made = made.clone();
            }
        }
    }
}

fn has_descriptors_queued(proc: &mut Proc, task: &Task) -> bool {
    proc.descriptors(&task.directory, "socket").unwrap_or_default().into_iter().any(|(number, _)| {
        let info = proc.read_short(format_args!("{}/fdinfo/{number}", task.directory)).unwrap_or_default();
        String::from_utf8_lossy(info).lines().any(|line| line.starts_with("scm_fds:") && line != "scm_fds: 0")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_that_does_not_fit_makes_the_list_incomplete() {
        let new = || Found {
            protocol: Protocol::Tcp,
            address: ([0, 0, 0, 0], 80).into(),
            listening: true,
            made: MadeIn::Unknown,
            pids: Vec::new(),
            uid: None,
        };
        let mut sockets = Sockets::default();
        for inode in 0..MAX_SOCKETS as u64 {
            sockets.add(inode, new);
        }
        assert!(sockets.add(0, new).is_some() && sockets.failure.is_none());
        assert!(sockets.add(u64::MAX, new).is_none() && sockets.failure.is_some());
    }
}
