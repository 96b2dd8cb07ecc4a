//! Whether the agent is where it can see the host.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::thread::LinkNameSpaceType;

use super::tasks::{Task, Tasks};
use crate::model::Problem;
use crate::profiles;
use crate::sources::host::proc::Proc;
use crate::sources::host::{self, HOST};

const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

pub struct View {
    /// The node is itself a container, as under kind, or has a PID namespace of its own.
    pub is_nested_node: bool,
    /// As under WSL 2 and Talos: processes that are out of sight have ports on the same network.
    pub is_partial: bool,
    pub failure: Option<Problem>,
}

static HAS_LEFT_THE_HOST: AtomicBool = AtomicBool::new(false);

/// Moves a command into a process's network namespace, and says whether that is another one. Threads
/// that it starts afterwards are there too.
pub fn enter_network_of(pid: u32) -> io::Result<bool> {
    let namespace = host::open(&format!("/proc/{pid}/ns/net"))?;
    if namespace.metadata()?.ino() == host::metadata("/proc/self/ns/net")?.ino() {
        return Ok(false);
    }
    rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
    HAS_LEFT_THE_HOST.store(true, Ordering::Relaxed);
    Ok(true)
}

pub fn has_left_the_host() -> bool {
    HAS_LEFT_THE_HOST.load(Ordering::Relaxed)
}

/// Tells a node with a PID namespace of its own from a container that lacks the host's.
fn looks_like_a_node(tasks: &Tasks, is_partial: bool) -> bool {
    // An engine that has stopped has not moved the agent.
    static HAS_SEEN_AN_ENGINE: AtomicBool = AtomicBool::new(false);
    let is_proxy = |task: &Task| profiles::lists(|profile| profile.proxies, &task.stat.comm);
    if tasks.live().any(|task| task.is_of_an_engine() || is_proxy(task)) {
        HAS_SEEN_AN_ENGINE.store(true, Ordering::Relaxed);
    }
    // WSL calls its init `init(Ubuntu)`.
    let is_init = |task: &Task| matches!(task.stat.comm.split('(').next(), Some("systemd" | "init"));
    let has_had_an_engine =
        || profiles::ALL.iter().filter_map(|it| it.run_directory).any(|directory| HOST.has(directory));
    HAS_SEEN_AN_ENGINE.load(Ordering::Relaxed)
        || (tasks.get(1).is_some_and(is_init) && (!is_partial || has_had_an_engine()))
}

pub fn check(proc: &mut Proc, tasks: &Tasks, own_netns: Option<u64>) -> View {
    let is_nested_node = proc.namespace("self", "pid").is_ok_and(|inode| inode != INITIAL_PID_NAMESPACE);
    // Only the initial network namespace has this setting.
    let is_partial = is_nested_node && host::exists("/proc/sys/net/core/netdev_max_backlog");
    let init = tasks.get(1);
    let is_own_proc =
        proc.link(format_args!("self")).is_ok_and(|pid| pid == std::process::id().to_string().as_bytes());
    let failure = if !is_own_proc || (is_nested_node && !looks_like_a_node(tasks, is_partial)) {
        Some(Problem::new(
            "the host's processes are out of sight",
            "use the host's PID namespace (hostPID, or --pid=host); under WSL, start the engine in this distribution",
        ))
    } else if !has_left_the_host() && init.is_some_and(|init| init.netns.is_some() && init.netns != own_netns)
    {
        Some(Problem::new(
            "the host's network is out of sight",
            "use the host's network namespace (hostNetwork, or --network=host)",
        ))
    } else {
        None
    };
    View { is_nested_node, is_partial, failure }
}
