//! What the namespaces and mounts of a process outside any container's cgroup say of where it came from.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use rustix::fs::OFlags;

use super::containers::Containers;
use super::tasks::{MAX_ANCESTORS, Task, Tasks};
use crate::model::{Account, ContainerId, Isolation, is_hex_id};
use crate::sources::host::proc::Proc;

/// `host_mounts` is PID 1's mount namespace.
pub fn of(
    proc: &mut Proc,
    task: &Task,
    host_mounts: Option<u64>,
    tasks: &Tasks,
    containers: &Containers,
) -> Option<Isolation> {
    let mounts = proc.namespace(&task.directory, "mnt").ok().filter(|own| Some(*own) != host_mounts)?;
    let mut root = |directory: &str| {
        proc.metadata(format_args!("{directory}/root/")).map(|stat| (stat.st_dev, stat.st_ino)).ok()
    };
    if root(&task.directory) == root("1") {
        return None;
    }
    let mountinfo = proc.read(format_args!("{}/mountinfo", task.directory)).unwrap_or_default();
    let mut isolation = read_mounts(&String::from_utf8_lossy(mountinfo));
    let has_own_pids = proc.namespace(&task.directory, "pid").ok() != proc.namespace("1", "pid").ok();

    let mut shares_mounts =
        |other: &Task| proc.namespace(&other.directory, "mnt").is_ok_and(|own| own == mounts);
    // `ctr` mounts no file that has the id in its path.
    isolation.mounts_of = isolation.mounts_of.or_else(|| {
        let mut sightings = containers.by_id.values();
        let first = |pid: u32| tasks.get(pid);
        let found =
            sightings.find(|one| one.oldest.and_then(|key| first(key.pid)).is_some_and(&mut shares_mounts));
        found.map(|sighting| sighting.owner.id.clone())
    });
    let parent = tasks.ancestors(task).take(MAX_ANCESTORS).find(|ancestor| !shares_mounts(ancestor));
    isolation.is_supervised = has_own_pids || parent.is_some_and(|parent| !parent.adopts_orphans());
    Some(isolation)
}

/// Engines mount three files from a directory that is named after the container.
fn read_mounts(mountinfo: &str) -> Isolation {
    let source_of = |file: &str| {
        mountinfo.lines().find_map(|line| {
            let mut fields = line.split(' ').skip(3);
            let (source, target) = (fields.next()?, fields.next()?);
            Some((source, source.split('/').rfind(|name| target == file && is_hex_id(name))?))
        })
    };
    let named = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"].into_iter().find_map(source_of);
    let is_runtimes_dev = |line: &str| line.split(' ').nth(4) == Some("/dev") && line.contains("size=65536k");
    Isolation {
        mounts_of: named.map(|(_, id)| ContainerId::from(id)),
        had_cgroup: named.is_some_and(|(source, _)| {
            ["//deleted", "containers/", "/sandboxes/"].iter().any(|part| source.contains(part))
        }),
        made_by_runtime: mountinfo.lines().any(is_runtimes_dev),
        is_supervised: false,
    }
}

/// A rootless container's processes have uids that are only lent to its user, so the namespace is asked.
pub fn account(proc: &mut Proc, task: &Task) -> Option<Account> {
    const MAX_NESTING: usize = 33;
    let (uid, ours) = (task.user(proc).unwrap_or(0), proc.namespace("self", "user").ok());
    let Ok(namespace) = proc.open_at(format_args!("{}/ns/user", task.directory), OFlags::RDONLY) else {
        // A kernel without user namespaces has no such file.
        return ours.is_none().then_some(Account { uid, user: uid });
    };
    let (mut namespace, mut user) = (File::from(namespace), uid);
    for _ in 0..MAX_NESTING {
        if Some(namespace.metadata().ok()?.ino()) == ours {
            return Some(Account { uid, user });
        }
        // SAFETY: this request writes one uid, and `user` has room for it.
        if unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_OWNER_UID, &raw mut user) } < 0 {
            return None;
        }
        // SAFETY: this request takes no argument.
        let parent = unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_PARENT) };
        // SAFETY: a result that is not negative is a new descriptor, which nothing else owns.
        namespace = (parent >= 0).then(|| unsafe { OwnedFd::from_raw_fd(parent) })?.into();
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn mount(source: &str, target: &str) -> String {
        format!("2 0 8:1 {} {target} rw - ext4 /dev/sda rw\n", source.replace("ID", &"a".repeat(64)))
    }

    #[test]
    fn only_an_engines_own_mounts_name_a_container() {
        for (source, target, is_named, had_cgroup) in [
            ("/var/lib/docker/containers/ID", "/logs", false, false),
            ("/var/lib/docker/containers/ID/hostname", "/etc/hostname", true, true),
            ("/var/lib/otherd/engines/ID/hostname", "/etc/hostname", true, false),
            ("/var/lib/otherd/engines/ID/hosts//deleted", "/etc/hosts", true, true),
        ] {
            let read = read_mounts(&mount(source, target));
            assert_eq!(
                (read.mounts_of, read.had_cgroup),
                (is_named.then(|| "a".repeat(64).into()), had_cgroup)
            );
        }
    }

    proptest! {
        #![proptest_config(crate::tests::fuzz::config())]
        #[test]
        fn damaged_mounts_never_panic(bytes in crate::tests::fuzz::damaged(mount("/ID", "/etc/hosts"))) {
            read_mounts(&String::from_utf8_lossy(&bytes));
        }
    }
}
