//! What crosses between the kernel programs and the agent. No type here has padding, and every
//! bit pattern is valid. The agent compiles this same file through a symbolic link, so that its
//! crate can be packaged alone.

/// Byte offsets of kernel struct members, read from the running kernel's BTF.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Offsets {
    pub socket_sk: u32,
    pub socket_file: u32,
    /// From a `struct socket` to the number of the inode that is allocated with it.
    pub socket_inode_number: u32,
    pub sock_family: u32,
    pub sock_state: u32,
    pub sock_port: u32,
    pub sock_peer_port: u32,
    pub sock_address4: u32,
    pub sock_address6: u32,
    pub sock_net: u32,
    pub sock_type: u32,
    pub sock_protocol: u32,
    pub sock_socket: u32,
    pub sock_cgroup: u32,
    pub net_inode: u32,
    pub file_inode: u32,
    pub file_private: u32,
    pub inode_mode: u32,
    pub task_tgid: u32,
    pub task_comm: u32,
    pub task_flags: u32,
    pub task_exit_code: u32,
    pub task_leader: u32,
    pub task_pid: u32,
    pub task_signal: u32,
    pub task_nsproxy: u32,
    pub task_cgroups: u32,
    pub signal_live: u32,
    pub nsproxy_net: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub pid_namespace_inode: u32,
    pub css_set_unified: u32,
    /// The slot of the cgroup v1 `pids` controller, or 0 on a host with cgroup v2 alone.
    pub css_set_legacy: u32,
    pub css_cgroup: u32,
    pub cgroup_parent: u32,
    pub cgroup_flags: u32,
    pub cgroup_node: u32,
    pub node_name: u32,
}

/// The offsets that only a process's fingerprint needs. All are 0 if the kernel lacks one.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct FingerprintOffsets {
    pub task_thread_id: u32,
    pub task_flags: u32,
    pub task_started: u32,
    pub task_execs: u32,
    pub task_parent: u32,
    pub task_credentials: u32,
    pub credentials_user: u32,
    pub signal_flags: u32,
    pub net_route_changes: u32,
    /// 0 on a kernel without IPv6.
    pub net_address6_changes: u32,
}

/// The offsets that only the count of turned-away clients needs. All are 0 if the kernel lacks one.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct PacketOffsets {
    pub skb_head: u32,
    pub skb_network_header: u32,
    pub skb_protocol: u32,
    pub skb_packet_type: u32,
    pub skb_device: u32,
    pub skb_sock: u32,
    pub device_net: u32,
    pub sock_waiting: u32,
    pub sock_backlog: u32,
    /// These two alone are 0 on a kernel without conntrack.
    pub skb_connection: u32,
    pub connection_original: u32,
}

/// Fixed before the programs load, so the verifier takes each member for a constant.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Settings {
    pub offsets: Offsets,
    pub fingerprint: FingerprintOffsets,
    pub packet: PacketOffsets,
    /// The kernel's number for a drop by netfilter, or 0 if it gives no reasons.
    pub netfilter_drop: u32,
    /// The inode of the agent's network namespace.
    pub netns: u32,
    /// The inode of the agent's PID namespace.
    pub pidns: u32,
    /// Bits `1 << kind` of the events that the socket state tracepoint stands in for.
    pub state_hook_events: u32,
}

pub const INITIAL_PID_NAMESPACE: u32 = 0xEFFF_FFFC;

pub const BIND: u8 = 0;
pub const LISTEN: u8 = 1;
pub const RELEASE: u8 = 2;
pub const EXIT: u8 = 3;
/// A cgroup got its first process (`result` 1) or lost its last (0).
pub const CGROUP: u8 = 4;
/// A process was handed a socket that takes a port. It is only counted.
pub const RECEIVE: u8 = 5;
/// A legacy iptables table may have been replaced. It is sent if it was.
pub const LEGACY_RULES: u8 = 6;
/// A bind in another network namespace failed with EADDRINUSE.
pub const REFUSED_ELSEWHERE: u8 = 7;
/// The history would have had an event, but the quota was used up. It is only counted.
pub const OVER_QUOTA: u8 = 8;
/// A server's socket came or went in another network namespace. It is only counted.
pub const SERVER_ELSEWHERE: u8 = 9;
/// The counters map holds what was seen of each kind, then what was lost of each.
pub const EVENT_KINDS: u32 = 10;

pub const EXITING: i32 = 1 << 16;

/// From here on, the kernel hands ports out to clients.
pub const FIRST_EPHEMERAL_PORT: u16 = 32768;
pub const QUOTA_GROUPS: usize = 128;
pub const QUOTA_PER_GROUP: u16 = 24;
pub const QUOTA_IN_ALL: u16 = 256;

/// How many events nobody has asked for were sent since the agent last zeroed this. Ports are in
/// groups, so that a storm on one does not hide the others.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Quota {
    pub in_all: u16,
    pub by_group: [u16; QUOTA_GROUPS],
}

/// The wake map has one bit for each TCP port, then one for each UDP port, then a word that
/// asks for every event.
pub const WAKE_EVERYTHING: u32 = 2 * 65536 / 64;

pub const fn wake_bit(protocol: u8, port: u16) -> (u32, u64) {
    let table = if protocol == 17 { 65536 / 64 } else { 0 };
    (table + port as u32 / 64, 1 << (port % 64))
}

/// Fits `kubepods-besteffort-podUID.slice:cri-containerd:ID`, the longest name that an engine makes.
pub const NAME_BYTES: usize = 160;
pub const CONTAINER_ID_BYTES: usize = 64;
pub const CGROUP_LIVE: u8 = 1;
pub const CGROUP_REMOVED: u8 = 2;

/// The names of a cgroup and its ancestors, innermost first. Each is a `CGROUP_*` byte, the name
/// and a NUL.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Trail {
    pub length: u64,
    pub names: [u8; 2 * NAME_BYTES + 8],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Endpoint {
    /// An IPv4 address takes the first four bytes.
    pub address: [u8; 16],
    pub port: u16,
    pub protocol: u8,
    pub is_ipv6: u8,
}

/// In the map of what is dialled, a key without an address is a port on any of the host's addresses, and one
/// without a port is such an address. Any other is a container's, and its value is the host port that leads there.
/// With this bit, a proxy of the host's dials it.
pub const PROXIED: u32 = 1 << 16;
/// In place of the kernel's reason.
pub const QUEUE_FULL: u32 = u32::MAX;
/// portleak's own test connections have this time to live, and are no clients.
pub const OWN_TIME_TO_LIVE: u8 = 251;

/// The key of a count of failed attempts.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Loss {
    pub reason: u32,
    pub port: u16,
    pub protocol: u16,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Event {
    /// Nanoseconds since boot, suspend included.
    pub time: u64,
    pub kind: u32,
    /// In the agent's PID namespace; 0 for a process outside it.
    pub pid: u32,
    /// Zero, or a negative errno. For an exit, or a release by a process that is exiting, `EXITING` with its wait status.
    pub result: i32,
    pub endpoint: Endpoint,
    pub comm: [u8; 16],
    pub cgroup: Trail,
}

pub const SOCKET_LISTENING: u32 = 1;
/// No file leads to the socket: the kernel made it for itself.
pub const SOCKET_KERNEL: u32 = 2;

/// One socket as an iterator writes it. Only the used part of `origin.names` is written.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct SocketRecord {
    pub inode: u64,
    /// The process in whose descriptor table it was found, or 0.
    pub pid: u32,
    pub flags: u32,
    pub endpoint: Endpoint,
    pub reserved: u32,
    pub origin: Trail,
}

pub const SOCKET_RECORD_HEADER: usize = core::mem::offset_of!(SocketRecord, origin.names);

/// One process as the task iterator writes it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ProcessRecord {
    /// Changes with anything that the census reads of the process. 0 if that cannot be told.
    pub fingerprint: u64,
    pub pid: u32,
    pub reserved: u32,
}
