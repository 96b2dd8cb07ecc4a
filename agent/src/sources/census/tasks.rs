//! The table of processes. It is kept from look to look, and only what has changed is read again.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;

use foldhash::HashMap;

use crate::model::text;
use crate::model::{Problem, ProcessKey};
use crate::profiles::profile::Part;
use crate::profiles::{self, containerd};
use crate::sources::cgroup::{self, Cgroup};
use crate::sources::host::proc::{Proc, Stat, is_gone};
use crate::sources::probes::Fingerprint;

const MAX_PROCESSES: usize = 131_072;
const MAX_ARGUMENTS: usize = 256;
pub const MAX_ANCESTORS: usize = 64;

pub struct Task {
    pub stat: Stat,
    /// Under `/proc`. A leader that has exited shows nothing, so then it is a live thread's.
    pub directory: String,
    /// False for a zombie.
    pub is_alive: bool,
    pub netns: Option<u64>,
    pub cgroup: Rc<Cgroup>,
    /// From before it was read.
    pub fingerprint: Option<Fingerprint>,
    /// It has the name of a daemon that runs containers, and is some other program.
    pub is_namesake: bool,
    uid: OnceCell<u32>,
}

impl Task {
    #[cfg(test)]
    pub fn made_up(pid: u32, cgroup: &str, netns: u64) -> Self {
        Self {
            stat: Stat { key: ProcessKey { pid, ..ProcessKey::default() }, ..Stat::default() },
            directory: pid.to_string(),
            is_alive: true,
            netns: Some(netns),
            cgroup: Rc::new(cgroup::parse(&format!("0::{cgroup}"), &[])),
            fingerprint: None,
            is_namesake: false,
            uid: OnceCell::new(),
        }
    }

    pub fn key(&self) -> ProcessKey {
        self.stat.key
    }

    pub fn is_on_host(&self) -> bool {
        self.is_alive && self.cgroup.container.is_none()
    }

    pub fn is_shim(&self) -> bool {
        containerd::is_shim(&self.stat.comm)
    }

    pub fn is_conmon(&self) -> bool {
        self.stat.comm == "conmon"
    }

    /// An engine's daemon or command, or the supervisor of a container.
    pub fn is_of_an_engine(&self) -> bool {
        let comm = self.stat.comm.as_str();
        let mut executors = profiles::ALL.iter().filter_map(|profile| profile.executor.as_ref());
        self.is_shim()
            || self.is_conmon()
            || profiles::daemon(comm).is_some()
            || executors.any(|it| it.name == comm)
    }

    /// An engine that is no daemon, such as `podman`.
    pub fn is_engine_command(&self) -> bool {
        self.is_on_host()
            && profiles::daemon(&self.stat.comm).is_some_and(|(_, daemon)| daemon.part == Part::Command)
    }

    pub fn is_network_helper(&self) -> bool {
        self.is_on_host() && profiles::lists(|profile| profile.network_helpers, &self.stat.comm)
    }

    /// PID 1, or a user's systemd.
    pub fn is_service_manager(&self) -> bool {
        self.key().pid == 1 || self.stat.comm == "systemd"
    }

    pub fn adopts_orphans(&self) -> bool {
        self.is_service_manager() || self.is_conmon() || self.is_shim()
    }

    /// Go may leave any one thread in a container's network.
    pub fn has_thread_in(&self, proc: &mut Proc, netns: Option<u64>) -> bool {
        if self.netns == netns {
            return true;
        }
        let (pid, mut has_one) = (self.key().pid, false);
        let listed = proc.numbers(format_args!("{pid}/task"), |proc, thread| {
            has_one = has_one || proc.namespace(&format!("{pid}/task/{thread}"), "net").ok() == netns;
        });
        has_one || listed.is_err()
    }

    /// The real user, or `None` for root.
    pub fn user(&self, proc: &mut Proc) -> Option<u32> {
        const NOBODY: u32 = 65_534;
        let uid = self.uid.get_or_init(|| proc.real_user(self.key().pid).unwrap_or(NOBODY));
        Some(*uid).filter(|uid| *uid != 0)
    }
}

/// Pids with the inode of their directory, which a reused pid does not inherit. They need no second read.
pub type KernelThreads = BTreeSet<(u32, u64)>;

#[derive(Default)]
pub struct Tasks {
    /// Boxed, since a tree that grows at one end leaves half of each node empty.
    pub by_pid: BTreeMap<u32, Box<Task>>,
    /// Why the table is not complete.
    pub failure: Option<Problem>,
}

/// What an update has found.
#[derive(Default)]
pub struct Difference {
    /// As they were: the processes that have gone or changed.
    pub old: Vec<Task>,
    /// The pids that are new or have changed.
    pub new: Vec<u32>,
}

impl Tasks {
    pub fn read(proc: &mut Proc, kernel_threads: &mut KernelThreads) -> Self {
        let known = std::mem::take(kernel_threads);
        let (mut tasks, mut reader) = (Self::default(), Reader::new(proc));
        let listed = proc.numbers_with_inodes(format_args!("."), |proc, pid, inode| {
            let task = if known.contains(&(pid, inode)) { Ok(None) } else { reader.task(proc, pid) };
            // The kernel gives inode 1 to an entry that it could not set up.
            kernel_threads.extend((matches!(task, Ok(None)) && inode > 1).then_some((pid, inode)));
            tasks.enter(pid, task, &mut reader);
        });
        tasks.check_access(&reader);
        if let Err(error) = listed {
            tasks.failure = Some(Problem::without_fix(format!("cannot list /proc: {error}")));
        }
        tasks
    }

    /// Reads the processes whose fingerprint is not the one in the table. `now` is in order of pid.
    pub fn update(&mut self, proc: &mut Proc, now: &[(u32, Option<Fingerprint>)]) -> Difference {
        let (mut outdated, mut unread) = (Vec::new(), Vec::new());
        let mut known = self.by_pid.iter().peekable();
        for (pid, fingerprint) in now {
            outdated.extend(std::iter::from_fn(|| known.next_if(|(own, _)| *own < pid)).map(|(pid, _)| *pid));
            let task = known.next_if(|(own, _)| *own == pid);
            if task.is_none_or(|(_, task)| fingerprint.is_none() || task.fingerprint != *fingerprint) {
                outdated.extend(task.map(|_| *pid));
                unread.push((*pid, *fingerprint));
            }
        }
        outdated.extend(known.map(|(pid, _)| *pid));
        let old = outdated.iter().filter_map(|pid| self.by_pid.remove(pid)).map(|task| *task).collect();
        if !unread.is_empty() {
            let mut reader = Reader::new(proc);
            for &(pid, fingerprint) in &unread {
                let task = reader.task(proc, pid).map(|task| task.map(|task| Task { fingerprint, ..task }));
                self.enter(pid, task, &mut reader);
            }
            self.check_access(&reader);
        }
        Difference { old, new: unread.into_iter().map(|(pid, _)| pid).collect() }
    }

    fn enter(&mut self, pid: u32, task: io::Result<Option<Task>>, reader: &mut Reader) {
        match task {
            Ok(Some(_)) if self.by_pid.len() >= MAX_PROCESSES => {
                self.failure =
                    Some(Problem::without_fix(format!("there are more than {MAX_PROCESSES} processes")));
            }
            Ok(Some(task)) => {
                reader.denied += usize::from(task.is_alive && task.netns.is_none());
                self.by_pid.insert(pid, Box::new(task));
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => reader.denied += 1,
            Err(error) if !is_gone(&error) => {
                self.failure = Some(Problem::without_fix(format!("cannot read process {pid}: {error}")))
            }
            _ => {}
        }
    }

    fn check_access(&mut self, Reader { denied, .. }: &Reader) {
        if *denied > 0 || !self.by_pid.contains_key(&1) {
            let how_many = if *denied > 0 { denied.to_string() } else { "some".to_owned() };
            self.failure = Some(Problem::new(
                format!("{how_many} of the processes may not be inspected"),
                "run as root, with CAP_SYS_PTRACE",
            ));
        }
    }

    pub fn live(&self) -> impl Iterator<Item = &Task> {
        self.all().filter(|task| task.is_alive)
    }

    pub fn all(&self) -> impl Iterator<Item = &Task> {
        self.by_pid.values().map(Box::as_ref)
    }

    pub fn get(&self, pid: u32) -> Option<&Task> {
        self.by_pid.get(&pid).map(Box::as_ref)
    }

    pub fn parent(&self, task: &Task) -> Option<&Task> {
        self.get(task.stat.parent)
    }

    /// Its parent first. Pids are reused while the table is read, so the caller bounds this.
    pub fn ancestors(&self, task: &Task) -> impl Iterator<Item = &Task> {
        std::iter::successors(self.parent(task), |task| self.parent(task))
    }
}

struct Reader {
    host_ids: Vec<crate::model::ContainerId>,
    /// Most processes share their cgroup with others.
    places: HashMap<Vec<u8>, Rc<Cgroup>>,
    denied: usize,
}

impl Reader {
    fn new(proc: &mut Proc) -> Self {
        let init = proc.read_short(format_args!("1/cgroup")).map(String::from_utf8_lossy).unwrap_or_default();
        Self { host_ids: cgroup::parse(&init, &[]).ids, places: HashMap::default(), denied: 0 }
    }

    /// `None` for a kernel thread.
    fn task(&mut self, proc: &mut Proc, pid: u32) -> io::Result<Option<Task>> {
        let leader = pid.to_string();
        let stat = proc.stat(&leader)?;
        if stat.is_kernel_thread {
            return Ok(None);
        }
        let live = if stat.has_exited { live_thread(proc, &stat)? } else { Some(leader.clone()) };
        let mut task = Task {
            stat,
            is_alive: live.is_some(),
            directory: live.unwrap_or(leader),
            netns: None,
            cgroup: Rc::default(),
            fingerprint: None,
            is_namesake: false,
            uid: OnceCell::new(),
        };
        if !task.is_alive {
            return Ok(Some(task));
        }
        let file = proc.read_short(format_args!("{}/cgroup", task.directory))?;
        task.cgroup = self.places.get(file).cloned().unwrap_or_else(|| {
            let place = Rc::new(cgroup::parse(&String::from_utf8_lossy(file), &self.host_ids));
            self.places.insert(file.to_vec(), place.clone());
            place
        });
        task.netns = proc.namespace(&task.directory, "net").ok();
        task.is_namesake = profiles::runs_containers(&task.stat.comm)
            && proc.program(&task.directory).is_ok_and(|program| profiles::daemon(&program).is_none());
        // The kernel also says "permission denied" of a thread that has just gone.
        if task.netns.is_none() && has_exited(proc, &task.directory)? {
            let leader = proc.stat(&pid.to_string())?;
            let other = live_thread(proc, &leader)?;
            task.netns = other.as_ref().and_then(|directory| proc.namespace(directory, "net").ok());
            task.is_alive = task.netns.is_some();
            task.directory = other.unwrap_or(task.directory);
        }
        // Without root, the thread that has made a container's network cannot leave it. That may be the main one.
        if task.netns.is_some()
            && task.is_engine_command()
            && let Some(hosts) = host_network(proc)
            && task.has_thread_in(proc, Some(hosts))
        {
            task.netns = Some(hosts);
        }
        Ok(Some(task))
    }
}

/// The host's network is that of PID 1.
pub fn host_network(proc: &mut Proc) -> Option<u64> {
    proc.namespace("1", "net").ok()
}

/// A read that fails for any other reason shows no exit.
pub fn has_exited(proc: &mut Proc, directory: &str) -> io::Result<bool> {
    match proc.stat(directory) {
        Err(error) if is_gone(&error) => Ok(true),
        stat => Ok(stat?.has_exited),
    }
}

fn live_thread(proc: &mut Proc, leader: &Stat) -> io::Result<Option<String>> {
    let pid = leader.key.pid;
    let mut found = Ok(None);
    if leader.threads > 1 {
        proc.numbers(format_args!("{pid}/task"), |proc, thread| {
            if matches!(found, Ok(None)) {
                let directory = format!("{pid}/task/{thread}");
                found = has_exited(proc, &directory).map(|has_exited| (!has_exited).then_some(directory));
            }
        })?;
    }
    found
}

/// Command lines, read once for each process, since reading one waits for its memory's lock.
#[derive(Default)]
pub struct Arguments(HashMap<ProcessKey, (String, std::sync::Arc<[String]>)>);

impl Arguments {
    pub fn of(&mut self, proc: &mut Proc, task: &Task) -> std::sync::Arc<[String]> {
        if let Some((_, known)) = self.0.get(&task.key()).filter(|(comm, _)| *comm == task.stat.comm) {
            return known.clone();
        }
        let bytes = proc.read_short(format_args!("{}/cmdline", task.directory)).unwrap_or_default();
        let words: std::sync::Arc<[String]> =
            bytes.split(|byte| *byte == 0).take(MAX_ARGUMENTS).map(text::name).collect();
        // It is empty in the middle of an exec.
        if !bytes.is_empty() {
            self.0.insert(task.key(), (task.stat.comm.clone(), words.clone()));
        }
        words
    }

    pub fn keep_live(&mut self, tasks: &Tasks) {
        self.0.retain(|key, _| tasks.get(key.pid).is_some_and(|task| task.key() == *key));
    }

    pub fn forget(&mut self, task: &Task) {
        self.0.remove(&task.key());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a table with PID 1 in it is complete, after the read of another process has failed.
    fn is_complete_after(code: i32) -> bool {
        let mut reader = Reader { host_ids: Vec::new(), places: HashMap::default(), denied: 0 };
        let mut tasks = Tasks::default();
        tasks.enter(1, Ok(Some(Task::made_up(1, "/", 1))), &mut reader);
        tasks.enter(2, Err(io::Error::from_raw_os_error(code)), &mut reader);
        tasks.check_access(&reader);
        tasks.failure.is_none()
    }

    #[test]
    fn a_process_that_cannot_be_read_has_not_gone() {
        for code in [libc::ENOENT, libc::ESRCH] {
            assert!(is_complete_after(code), "{code}");
        }
        for code in [libc::EACCES, libc::EMFILE, libc::ENOMEM, libc::EIO] {
            assert!(!is_complete_after(code), "{code}");
        }
    }
}
