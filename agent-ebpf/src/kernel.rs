//! Reads kernel structures at offsets that the agent found in the running kernel's BTF.

use core::mem::{MaybeUninit, size_of};

use aya_ebpf::helpers::generated::{bpf_get_current_task, bpf_probe_read_kernel, bpf_probe_read_kernel_str};
use portleak_ebpf::{
    CGROUP_LIVE, CGROUP_REMOVED, EXITING, Endpoint, INITIAL_PID_NAMESPACE, NAME_BYTES, Settings, Trail,
};

pub const AF_INET6: u16 = 10;
pub const TCP_CLOSE: u8 = 7;
pub const TCP_LISTEN: u8 = 10;
const FILE_TYPE_MASK: u16 = 0o170000;
const FILE_TYPE_SOCKET: u16 = 0o140000;
const CSS_ONLINE: u32 = 1 << 1;
const CGROUP_DEPTH: usize = 8;
const PID_NAMESPACE_DEPTH: u32 = 8;
/// `struct upid` is a number and a pointer to its namespace.
const UPID_BYTES: u32 = 16;

#[unsafe(no_mangle)]
pub static SETTINGS: MaybeUninit<Settings> = MaybeUninit::zeroed();

macro_rules! setting {
    ($($member:ident).+) => {
        // SAFETY: the agent fills SETTINGS before loading. The read is volatile so that the
        // compiler does not fold in the zero that it sees.
        unsafe { core::ptr::read_volatile(&raw const (*$crate::kernel::SETTINGS.as_ptr()).$($member).+) }
    };
}
macro_rules! at {
    ($member:ident) => {
        $crate::kernel::setting!(offsets.$member)
    };
}
pub(crate) use {at, setting};

/// A kernel address whose type the verifier knows, so that reading a member is a single load. It must be
/// an object or null: some kernels do not survive such a load from an address in user space.
#[derive(Clone, Copy)]
pub struct Typed(pub *const u8);

impl Typed {
    #[inline(always)]
    pub fn read<T: Copy>(self, offset: u32) -> T {
        // SAFETY: the verifier checks the load against the kernel's BTF, and a fault reads as zero.
        unsafe { self.0.wrapping_add(offset as usize).cast::<T>().read_volatile() }
    }

    #[inline(always)]
    pub fn follow(self, offset: u32) -> Self {
        Self(self.read(offset))
    }
}

/// Any kernel address. Reading costs a helper call, and a bad address reads as zero.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Address(pub u64);

impl Address {
    #[inline(always)]
    pub fn read<T: Copy>(self, offset: u32) -> T {
        let mut value = MaybeUninit::<T>::uninit();
        let from = self.0.wrapping_add(offset.into());
        // SAFETY: the helper writes all of `value`, with zeroes if it fails, and T is plain integers.
        unsafe {
            bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, from as *const _);
            value.assume_init()
        }
    }

    #[inline(always)]
    pub fn follow(self, offset: u32) -> Self {
        Self(self.read(offset))
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }
}

impl From<Typed> for Address {
    #[inline(always)]
    fn from(typed: Typed) -> Self {
        Self(typed.0 as u64)
    }
}

#[inline(always)]
pub fn current_task() -> Address {
    // SAFETY: the helper takes nothing and cannot fail.
    Address(unsafe { bpf_get_current_task() })
}

/// `EXITING` with the current process's wait status, or 0 if it goes on.
#[inline(always)]
pub fn exit_result() -> i32 {
    const IS_EXITING: u32 = 4;
    let task = current_task();
    match task.read::<u32>(at!(task_flags)) & IS_EXITING {
        0 => 0,
        _ => EXITING | task.read::<i32>(at!(task_exit_code)) & (EXITING - 1),
    }
}

/// The IP protocol whose ports a socket takes. Multipath TCP, the default for Go's listeners,
/// takes TCP's; a raw socket takes none.
#[inline(always)]
pub fn port_protocol(socket_type: u16, protocol: u16) -> Option<u8> {
    match (socket_type, protocol) {
        (1, 6 | 262) => Some(6),
        (2, 17) => Some(17),
        _ => None,
    }
}

#[inline(always)]
pub fn sock_of(file: Typed) -> Option<Address> {
    if file.follow(at!(file_inode)).read::<u16>(at!(inode_mode)) & FILE_TYPE_MASK != FILE_TYPE_SOCKET {
        return None;
    }
    // Null for a socket's path opened with O_PATH.
    let socket = Address::from(file).follow(at!(file_private));
    if socket.is_null() { None } else { Some(socket.follow(at!(socket_sk))) }
}

/// The protocol and the state of a TCP or UDP socket that has no peer, in the agent's network namespace.
#[inline(always)]
pub fn unconnected_on_host(sock: Address) -> Option<(u8, u8)> {
    let state: u8 = sock.read(at!(sock_state));
    if state != TCP_LISTEN && (state != TCP_CLOSE || sock.read::<u16>(at!(sock_peer_port)) != 0) {
        return None;
    }
    // Netlink's protocol numbers overlap IP's, but its family is neither of these.
    if !matches!(sock.read::<u16>(at!(sock_family)), 2 | 10)
        || sock.follow(at!(sock_net)).read::<u32>(at!(net_inode)) != setting!(netns)
    {
        return None;
    }
    Some((port_protocol(sock.read(at!(sock_type)), sock.read(at!(sock_protocol)))?, state))
}

#[inline(always)]
pub fn read_endpoint(endpoint: &mut Endpoint, sock: Address, protocol: u8) {
    endpoint.protocol = protocol;
    endpoint.port = sock.read(at!(sock_port));
    let is_ipv6 = sock.read::<u16>(at!(sock_family)) == AF_INET6;
    endpoint.is_ipv6 = is_ipv6.into();
    endpoint.address = sock.read(if is_ipv6 { at!(sock_address6) } else { at!(sock_address4) });
}

/// The task's process id as the agent would see it, or 0.
#[inline(always)]
pub fn visible_pid(task: Address) -> u32 {
    let pidns = setting!(pidns);
    if pidns == INITIAL_PID_NAMESPACE {
        return task.read(at!(task_tgid));
    }
    let pid = task.follow(at!(task_leader)).follow(at!(task_pid));
    let deepest: u32 = pid.read(at!(pid_level));
    // With a branch for each level, the verifier would check all that follows once for each, and give up.
    let mut number = 0;
    for level in 1..PID_NAMESPACE_DEPTH {
        let upid = at!(pid_numbers) + level * UPID_BYTES;
        let inode: u32 = pid.follow(upid + 8).read(at!(pid_namespace_inode));
        number |= pid.read::<u32>(upid) & ones_if_less(inode ^ pidns, 1) & ones_if_less(level - 1, deepest);
    }
    number
}

#[inline(always)]
fn ones_if_less(a: u32, b: u32) -> u32 {
    let difference = u64::from(a).wrapping_sub(b.into());
    // SAFETY: the pointer comes from a reference. The read keeps the compiler from making this a branch.
    (unsafe { (&raw const difference).read_volatile() } >> 32) as u32
}

#[inline(always)]
pub fn task_cgroup(task: Address) -> Address {
    let set = task.follow(at!(task_cgroups));
    match at!(css_set_legacy) {
        0 => set.follow(at!(css_set_unified)),
        slot => set.follow(slot).follow(at!(css_cgroup)),
    }
}

/// Copies a cgroup's own name and returns its length with the NUL, or a negative errno.
#[inline(always)]
pub fn read_cgroup_name(into: &mut [u8], cgroup: Address) -> i64 {
    let name = cgroup.follow(at!(cgroup_node)).follow(at!(node_name));
    // SAFETY: the helper writes no more than the length that it is given.
    unsafe { bpf_probe_read_kernel_str(into.as_mut_ptr().cast(), into.len() as u32, name.0 as *const _) }
}

/// A removed cgroup keeps its name for as long as a socket refers to it.
#[inline(always)]
pub fn read_trail(trail: &mut Trail, mut cgroup: Address) {
    trail.length = 0;
    for _ in 0..CGROUP_DEPTH {
        // Read back from memory, the length has no history, which keeps the verifier's work linear.
        // SAFETY: the pointer comes from a reference.
        let used = unsafe { (&raw const trail.length).read_volatile() } as usize;
        if cgroup.is_null() || used > NAME_BYTES {
            return;
        }
        let online = cgroup.read::<u32>(at!(cgroup_flags)) & CSS_ONLINE != 0;
        let entry = &mut trail.names[used..][..1 + NAME_BYTES];
        entry[0] = if online { CGROUP_LIVE } else { CGROUP_REMOVED };
        let copied = read_cgroup_name(&mut entry[1..], cgroup);
        if copied <= 0 {
            return;
        }
        trail.length = used as u64 + 1 + copied as u64;
        cgroup = cgroup.follow(at!(cgroup_parent));
    }
}
