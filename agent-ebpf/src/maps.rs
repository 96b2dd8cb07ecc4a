//! The maps. The agent sets each size that is 1 here when it loads the programs.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LruHashMap, PerCpuArray, PerCpuHashMap, RingBuf};
use portleak_ebpf::{EVENT_KINDS, Endpoint, Loss, Quota, SocketRecord, Trail, WAKE_EVERYTHING};

#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(1, 0);

#[map]
pub static COUNTERS: PerCpuArray<u64> = PerCpuArray::with_max_entries(2 * EVENT_KINDS, 0);

/// Which ports' events wake the agent.
#[map]
pub static WAKE: Array<u64> = Array::with_max_entries(WAKE_EVERYTHING + 1, 0);

#[map]
pub static QUOTA: Array<Quota> = Array::with_max_entries(1, 0);

/// Pids, in the agent's namespace, whose exit wakes the agent.
#[map]
pub static WATCHED_PIDS: HashMap<u32, u8> = HashMap::with_max_entries(1, 0);

/// Processes that have bound a port. Their exit is counted, and shown by `watch`.
#[map]
pub static BINDERS: HashMap<u32, u8> = HashMap::with_max_entries(1, 0);

/// By inode, the cgroup that a socket was bound in. Under cgroup v1 a socket does not remember it.
#[map]
pub static ORIGINS: LruHashMap<u64, Trail> = LruHashMap::with_max_entries(1, 0);

/// The ports whose failed attempts are counted. See `PROXIED`.
#[map]
pub static DIALLED: HashMap<Endpoint, u32> = HashMap::with_max_entries(1, 0);

/// The attempts that have been counted: for TCP with their sequence number, and for UDP with the second of their
/// last datagram.
#[map]
pub static ATTEMPTS: LruHashMap<[u32; 10], u32> = LruHashMap::with_max_entries(1, 0);

#[map]
pub static LOSSES: PerCpuHashMap<Loss, u64> = PerCpuHashMap::with_max_entries(1, 0);

/// Records are too large for the stack. Only the one thread that runs the iterators uses this.
#[map]
pub static RECORD: PerCpuArray<SocketRecord> = PerCpuArray::with_max_entries(1, 0);

/// Never written: the zeroes that a new entry of `ORIGINS` starts from.
#[map]
pub static EMPTY_TRAIL: Array<Trail> = Array::with_max_entries(1, 0);
