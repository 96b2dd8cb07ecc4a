//! On a node with too many sockets, each user and container gets a share, so that one cannot hide the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use foldhash::HashMap;

use super::containers::Containers;
use super::origins::{MadeIn, Origins};
use super::sock_diag;
use crate::model::{ContainerId, Origin, Owner, Port, PortRange, PortSet};
use crate::sources::probes::Listed;

const SOCKETS_OF_ONE: usize = 4096;
const DESCRIPTORS_OF_ONE: usize = 65_536;

/// A user can make up any number of containers, so a rootless one counts as its user.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Party {
    User(u32),
    Container(ContainerId),
    /// What this user has made in containers that have ended, which is where the leaks are.
    Ended(u32),
    /// For a socket that is only bound, which the kernel lists with its user only from 6.8 on.
    BoundOnly,
}

#[derive(Default)]
struct Share {
    sockets: usize,
    descriptors: usize,
}

#[derive(Default)]
pub struct Quota {
    shares: BTreeMap<Party, Share>,
    /// By inode.
    admitted: HashMap<u64, Party>,
    left_out: BTreeSet<Port>,
}

impl Quota {
    pub fn allot(containers: &Containers, origins: &mut Origins, most: usize) -> io::Result<Self> {
        let mut quota = Self::default();
        sock_diag::claims(|entry| {
            let is_roots = |id: &ContainerId| containers.by_id.get(id).is_some_and(|it| it.user.is_none());
            let party = match origins.of(&entry.cgroup.map_or(MadeIn::Unknown, MadeIn::Cgroup)) {
                Origin::Container { id, .. } if is_roots(&id) => Party::Container(id),
                Origin::Container { id, .. } if !containers.by_id.contains_key(&id) => {
                    Party::Ended(entry.uid)
                }
                Origin::RemovedCgroup => Party::Ended(entry.uid),
                _ => Party::User(entry.uid),
            };
            // One more than `most`, so that the reader sees that even the shares are too much.
            if quota.admitted.len() <= most {
                quota.admit(
                    party,
                    entry.inode,
                    Port { number: entry.local.port(), protocol: entry.protocol },
                );
            }
        })?;
        Ok(quota)
    }

    fn admit(&mut self, party: Party, inode: u64, port: Port) {
        let share = self.shares.entry(party.clone()).or_default();
        share.sockets += 1;
        if share.sockets <= SOCKETS_OF_ONE {
            self.admitted.insert(inode, party);
        } else {
            self.left_out.insert(port);
        }
    }

    pub fn admits(&self, inode: u64) -> bool {
        self.admitted.contains_key(&inode)
    }

    /// Counts one descriptor of a socket, and says whether there is room for it.
    pub fn admits_held(&mut self, listed: &Listed) -> bool {
        let port = Port { number: listed.address.port(), protocol: listed.protocol };
        if !self.admits(listed.inode) && !self.left_out.contains(&port) {
            self.admit(Party::BoundOnly, listed.inode, port);
        }
        self.admits_descriptor(listed.inode)
    }

    pub fn admits_descriptor(&mut self, inode: u64) -> bool {
        self.admitted.get(&inode).and_then(|party| self.shares.get_mut(party)).is_some_and(|share| {
            share.descriptors += 1;
            share.descriptors <= DESCRIPTORS_OF_ONE
        })
    }

    /// How many sockets and descriptors of listed sockets there are in all.
    pub fn totals(&self) -> (usize, usize) {
        let shares = || self.shares.values();
        (shares().map(|it| it.sockets).sum(), shares().map(|it| it.descriptors).sum())
    }

    pub fn ports_left_out(&self) -> PortSet {
        self.left_out.iter().map(|port| PortRange::from(*port)).collect()
    }

    /// A line for each who has more than their share.
    pub fn excess(&self, containers: &Containers) -> Vec<String> {
        let is_over =
            |share: &Share| share.sockets > SOCKETS_OF_ONE || share.descriptors > DESCRIPTORS_OF_ONE;
        let line = |(party, share): (&Party, &Share)| {
            let (who, fix) = match party {
                Party::User(uid) | Party::Ended(uid) => (
                    format!("user {uid}"),
                    format!(
                        "see them with ss -tulpne | grep uid:{uid}, and lower that user's limit on open files"
                    ),
                ),
                Party::Container(id) => {
                    let owner =
                        containers.by_id.get(id).map_or(Owner::new(id.clone(), None), |it| it.owner.clone());
                    (
                        owner.to_string(),
                        "lower its limit on open files, or give it a network of its own".to_owned(),
                    )
                }
                Party::BoundOnly => (
                    "a process that binds and never listens".to_owned(),
                    "find it with lsof -nP | grep TCP".to_owned(),
                ),
            };
            match share.sockets.checked_sub(SOCKETS_OF_ONE).filter(|more| *more > 0) {
                Some(more) => {
                    format!("{who} has {} sockets, of which {more} are not judged; {fix}", share.sockets)
                }
                None => format!(
                    "{who} has {} descriptors of sockets, so some holders are not named; {fix}",
                    share.descriptors
                ),
            }
        };
        self.shares.iter().filter(|(_, share)| is_over(share)).map(line).collect()
    }
}
