//! What a network namespace that has no process is there for.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use foldhash::{HashMap, HashSet};
use rustix::fs::OFlags;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::sock_diag;
use super::tasks::Tasks;
use crate::model::{EmptyNetwork, Network, Purpose, Runtime};
use crate::profiles;
use crate::sources::host;
use crate::sources::host::Root;
use crate::sources::host::proc::{Proc, inode_in};
use crate::sources::nat;
use crate::sources::routing::{NamespaceId, Routing};

const MAX_MOUNTS: usize = 8192;

struct Mount {
    inode: u64,
    root: Root,
    path: String,
}

#[derive(Default)]
pub struct EmptyNetworks(HashMap<NamespaceId, Mount>);

impl EmptyNetworks {
    pub fn find(
        proc: &mut Proc,
        tasks: &Tasks,
        inhabited: &[Network],
        routing: &mut Routing,
    ) -> io::Result<Self> {
        let mut seen: HashSet<u64> = inhabited.iter().map(|network| network.inode).collect();
        let mut found = HashMap::default();
        // A dockerd from a snap or in a container has mounts that the host does not see.
        for task in tasks.live().filter(|task| {
            task.key().pid == 1
                || profiles::daemon(&task.stat.comm).is_some_and(|(runtime, _)| runtime == Runtime::Docker)
        }) {
            if task.user(proc).is_some() {
                continue;
            }
            let mountinfo = proc.read(format_args!("{}/mountinfo", task.directory)).unwrap_or_default();
            for (inode, path) in
                String::from_utf8_lossy(mountinfo).lines().filter_map(mounted_network).take(MAX_MOUNTS)
            {
                let mount = Mount { inode, root: Root(task.key().pid), path: path.to_owned() };
                if seen.insert(inode)
                    && let Some(file) = mount.open()
                    && let Some(id) = routing.id_of(&file)?
                {
                    found.insert(id, mount);
                }
            }
        }
        Ok(Self(found))
    }

    pub fn has(&self, namespace: NamespaceId) -> bool {
        self.0.contains_key(&namespace)
    }

    pub fn describe(&self, namespace: NamespaceId, routing: &mut Routing) -> io::Result<EmptyNetwork> {
        let mount = self.0.get(&namespace);
        // A new namespace inherits `ip_forward` from the host, so with one link that says nothing.
        let purpose = if mount.is_some_and(|mount| is_for_one_container(&mount.path)) {
            Purpose::OneContainer
        } else if routing.links_in(namespace)?.iter().filter(|link| link.forwards).count() > 1 {
            Purpose::Forwarding
        } else {
            mount.and_then(Mount::open).and_then(look_inside).unwrap_or(Purpose::Unknown)
        };
        Ok(EmptyNetwork { inode: mount.map(|mount| mount.inode), purpose })
    }
}

impl Mount {
    fn open(&self) -> Option<OwnedFd> {
        let handle = self.root.open(&self.path, OFlags::PATH).ok()?;
        // Something else may have the path by now, and merely opening a device can have an effect.
        let is_it = rustix::fs::fstat(&handle).is_ok_and(|stat| stat.st_ino == self.inode);
        host::open(&host::path_of(&is_it.then_some(handle)?)).ok().map(OwnedFd::from)
    }
}

fn mounted_network(line: &str) -> Option<(u64, &str)> {
    let mut fields = line.split(' ').skip(3);
    Some((inode_in(fields.next()?.as_bytes(), "net")?, fields.next()?))
}

fn is_for_one_container(path: &str) -> bool {
    let Some((directory, name)) = path.rsplit_once("/netns/") else { return false };
    profiles::ALL.iter().any(|profile| (profile.is_containers_network)(directory, name))
}

/// Entering takes CAP_SYS_ADMIN. A thread of its own does it, and ends there.
fn look_inside(namespace: OwnedFd) -> Option<Purpose> {
    let look = move || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).ok()?;
        drop(namespace);
        let mut is_in_use = nat::has_nftables().ok()?;
        for (name, headings) in [("ip_tables_names", 0), ("ip6_tables_names", 0), ("ip_vs", 3), ("packet", 1)]
        {
            match host::read_text(&format!("/proc/thread-self/net/{name}")) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                table => is_in_use |= table.ok()?.lines().count() > headings,
            }
        }
        sock_diag::claims(|_| is_in_use = true).ok()?;
        Some(if is_in_use { Purpose::Forwarding } else { Purpose::Idle })
    };
    std::thread::Builder::new().spawn(look).ok()?.join().ok()?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_dockers_and_podmans_own_names_are_for_one_container() {
        for (path, expected) in [
            ("/run/docker/netns/0f3a9c1b7e22", true),
            ("/run/netns/netns-3f9a1c52-7be0-41d6-a8c3-90d25e6f47b1", true),
            ("/run/docker/netns/ingress_sbox", false),
            ("/run/docker/netns/1-0f3a9c1b7e", false),
            ("/run/netns/0f3a9c1b7e22", false),
            ("/run/netns/cni-3f9a1c52-7be0-41d6-a8c3-90d25e6f47b1", false),
            ("/run/netns/3f9a1c52-7be0-41d6-a8c3-90d25e6f47b1", false),
        ] {
            let line = format!("50 47 0:4 net:[4026532177] {path} rw shared:91 - nsfs nsfs rw");
            let (inode, path) = mounted_network(&line).unwrap();
            assert_eq!((inode, is_for_one_container(path)), (4_026_532_177, expected), "{path}");
        }
    }
}
