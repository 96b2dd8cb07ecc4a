//! What a profile can say. In a name, `*` stands for any text.

use std::net::{IpAddr, SocketAddr};

use super::dialect::Dialect;
use crate::model::{Api, ContainerId, EngineRecord, Owner, Runtime, Tool};

pub struct Profile {
    /// `None` for something that has no containers of its own that portleak can name.
    pub runtime: Option<Runtime>,
    /// What comes before the id in the name of a container's cgroup.
    pub cgroup_prefixes: &'static [&'static str],
    /// The cgroups in which a bare id is one of its containers, and those in which it is a pod.
    pub container_parents: &'static [&'static str],
    pub pod_parents: &'static [&'static str],
    /// The cgroups that it runs in or puts its containers under, without `.service` or `.slice`.
    pub own_cgroups: &'static [&'static str],
    /// The cgroups of its virtual machines and system containers.
    pub guest_cgroups: &'static [&'static str],

    pub daemons: &'static [Daemon],
    /// Those of them that may hold a socket for each `KUBE-HP` rule.
    pub host_port_holders: &'static [&'static str],
    /// It is there once the engine has run since the node booted.
    pub run_directory: Option<&'static str>,
    /// The engine beneath it, which it waits for.
    pub works_through: Option<Runtime>,
    /// What it calls itself over the CRI.
    pub cri_name: Option<&'static str>,
    pub conmon_owner: fn(arguments: &[String]) -> Option<Owner>,
    pub executor: Option<Executor>,
    pub port_holder: fn(&Program) -> Option<PortHolder>,
    /// Programs that carry a container's traffic, and do not keep its network alive.
    pub network_helpers: &'static [&'static str],
    /// Its daemon's children that are busy with traffic, and not with starting or stopping.
    pub proxies: &'static [&'static str],
    /// The files that its port holders are run from. Any program can take a name or an option of theirs.
    pub helper_programs: &'static [&'static str],

    pub dialect: Option<Dialect>,
    /// Whether a namespace that is mounted as `DIRECTORY/netns/NAME` was made for one container.
    pub is_containers_network: fn(directory: &str, name: &str) -> bool,
    /// The MAC that it gives a container with this address.
    pub mac_for: fn(IpAddr) -> Option<[u8; 6]>,
    /// Where CNI's host-local plugin notes whom it has given each address to.
    pub lease_directories: &'static [&'static str],

    /// Its command line, which has `stop`, `start`, `restart` and `unpause`. Only an engine that has one is held to
    /// keeping a socket or a rule on each port that it lists.
    pub client: Option<&'static str>,
    /// What it still wants done once a leaked port has been freed.
    pub after_reclaim: fn(&Aftermath) -> Option<String>,
    /// The one thing that makes it drop a port from its own records, given how many containers it runs.
    pub release: fn(&EngineRecord, usize, &Tool) -> Option<Fix>,
    /// What makes it write a live container's rules again.
    pub republish: fn(&LostRule) -> Option<Fix>,
}

impl Profile {
    pub const NONE: Self = Self {
        runtime: None,
        cgroup_prefixes: &[],
        container_parents: &[],
        pod_parents: &[],
        own_cgroups: &[],
        guest_cgroups: &[],
        daemons: &[],
        host_port_holders: &[],
        run_directory: None,
        works_through: None,
        cri_name: None,
        conmon_owner: |_| None,
        executor: None,
        port_holder: |_| None,
        network_helpers: &[],
        proxies: &[],
        helper_programs: &[],
        dialect: None,
        is_containers_network: |_, _| false,
        mac_for: |_| None,
        lease_directories: &[],
        client: None,
        after_reclaim: |_| None,
        release: |_, _, _| None,
        republish: |_| None,
    };

    /// The source that tells whether its daemon answers.
    pub fn source(&self) -> Option<&'static str> {
        self.daemons.iter().find_map(|daemon| daemon.apis.first()).map(|api| api.source())
    }
}

/// An engine's own process, which is never signalled.
pub struct Daemon {
    pub name: &'static str,
    pub part: Part,
    /// What its socket answers.
    pub apis: &'static [Api],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    /// It stays, and a container's processes may be dropped into its cgroup.
    RunsContainers,
    /// It starts or stops containers, and then exits.
    Command,
    /// It has another daemon do that.
    Client,
}

/// A process that supervises one task of an allocation, and stays until the task's exit is collected.
pub struct Executor {
    pub name: &'static str,
    pub allocation: fn(arguments: &[String]) -> Option<&str>,
    /// Whether a process of that name is one that launches executors and collects their tasks.
    pub is_client: fn(arguments: &[String]) -> bool,
}

/// A process outside any container that holds a socket.
pub struct Program<'a> {
    pub comm: &'a str,
    pub arguments: &'a [String],
}

/// How to tell which container a program holds a port for.
#[derive(Debug, PartialEq, Eq)]
pub enum PortHolder {
    /// It forwards the ports of all of one user's containers.
    Shared,
    /// The same, and ports are added to it as containers start.
    SharedOnDemand,
    /// For the system container that has this init. Its output goes to `NAME/FILE`.
    ForInit(u32),
    Supervisor(ContainerId),
    For(ContainerId),
    /// `None` if the target cannot be read.
    ToTarget(Option<SocketAddr>),
    /// It keeps the container's network namespace open.
    ByNamespace,
    /// It shares a pipe with the container's conmon, and may have the id in the name of its socket.
    ByPipe,
    /// Its pid is in `DIRECTORY/*/ID/FILE`.
    ByPidFile {
        directory: &'static str,
        file: &'static str,
    },
}

/// What a person can do, where portleak does nothing itself.
pub struct Fix {
    pub summary: String,
    pub commands: Vec<String>,
    /// What those commands would stop.
    pub would_stop: Option<String>,
}

impl Fix {
    pub fn new(summary: &str, commands: &[&str], would_stop: Option<String>) -> Self {
        let commands = commands.iter().map(|command| (*command).to_owned()).collect();
        Self { summary: summary.to_owned(), commands, would_stop }
    }
}

pub struct LostRule<'a> {
    pub owner: &'a Owner,
    /// Packets still reach other rules of the engine's, so its chains are whole.
    pub has_other_rules: bool,
    /// How many containers the engine runs.
    pub running: usize,
    pub tool: Tool,
}

pub struct Aftermath {
    /// The dead container's, quoted for a shell, unless it runs again.
    pub id: Option<String>,
    pub is_listed_running: bool,
    pub is_engine_down: bool,
    pub tool: Tool,
}

/// Whether these are the arguments of an OCI runtime, or of a wrapper around one, that is making a container.
pub fn is_creating(arguments: &[String]) -> bool {
    let has = |words: &[&str]| arguments.iter().any(|argument| words.contains(&argument.as_str()));
    has(&["create", "restore"]) && has(&["--bundle", "-b"])
}

/// The value of the first of these options, written `-x value` or `-x=value`.
pub fn option<'a>(arguments: &'a [String], names: &[&str]) -> Option<&'a str> {
    arguments.iter().enumerate().find_map(|(index, word)| match word.split_once('=') {
        Some((name, value)) if names.contains(&name) => Some(value),
        _ => names.contains(&word.as_str()).then(|| arguments.get(index + 1).map(String::as_str))?,
    })
}
