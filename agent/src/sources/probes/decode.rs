//! From the kernel programs' bytes to the model.

use std::mem::{MaybeUninit, size_of};
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU64;

use super::abi::{self, CGROUP_REMOVED, Endpoint, ProcessRecord, SOCKET_RECORD_HEADER, SocketRecord};
use crate::model::text;
use crate::model::{Call, Event, Happening, Owner, Protocol, TRIAL_THREAD, Time};
use crate::sources::cgroup;

/// Types for which any bytes are a value.
trait Plain: Copy {}
impl Plain for abi::Event {}
impl Plain for SocketRecord {}
impl Plain for ProcessRecord {}

/// What `bytes` lacks reads as zeroes.
fn read<T: Plain>(bytes: &[u8]) -> T {
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: no more is copied than both have, and every bit pattern is a valid `Plain`.
    unsafe {
        value
            .as_mut_ptr()
            .cast::<u8>()
            .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len().min(size_of::<T>()));
        value.assume_init()
    }
}

fn endpoint(endpoint: &Endpoint) -> Option<(Protocol, SocketAddr)> {
    let [a, b, c, d, ..] = endpoint.address;
    let address = if endpoint.is_ipv6 != 0 {
        IpAddr::from(endpoint.address).to_canonical()
    } else {
        [a, b, c, d].into()
    };
    Some((Protocol::from_number(endpoint.protocol)?, SocketAddr::new(address, endpoint.port)))
}

/// A cgroup's name and whether it has been removed, then its parent's, and so on.
pub fn trail(names: &[u8]) -> impl Iterator<Item = (&str, bool)> {
    names.split(|byte| *byte == 0).filter_map(|entry| {
        let (state, name) = entry.split_first()?;
        Some((str::from_utf8(name).unwrap_or("?"), *state == CGROUP_REMOVED))
    })
}

fn exit_status(result: i32) -> Option<u8> {
    let [signal, code, ..] = result.to_le_bytes();
    (result >= abi::EXITING).then_some(if signal == 0 { code } else { 128 | signal })
}

pub fn event(bytes: &[u8]) -> Option<Event> {
    let raw: abi::Event = read(bytes);
    let socket = |call: Call| {
        let (protocol, address) = endpoint(&raw.endpoint)?;
        Some(Happening::Socket {
            call,
            protocol,
            address,
            errno: (raw.result < 0).then_some(raw.result.saturating_neg()),
        })
    };
    let kind = u8::try_from(raw.kind).ok()?;
    let happening = match kind {
        abi::BIND | abi::REFUSED_ELSEWHERE if raw.comm.starts_with(TRIAL_THREAD.as_bytes()) => return None,
        abi::REFUSED_ELSEWHERE => {
            let (protocol, address) = endpoint(&raw.endpoint)?;
            Happening::RefusedElsewhere { protocol, address }
        }
        abi::BIND => socket(Call::Bind)?,
        abi::LISTEN => socket(Call::Listen)?,
        abi::RELEASE => socket(Call::Release)?,
        abi::LEGACY_RULES => Happening::LegacyRulesReplaced,
        abi::EXIT => Happening::Exit,
        abi::CGROUP if raw.result != 0 => Happening::CgroupFilled,
        abi::CGROUP => Happening::CgroupEmptied,
        _ => return None,
    };
    let names: Vec<&str> =
        trail(raw.cgroup.names.get(..raw.cgroup.length as usize)?).map(|(name, _)| name).collect();
    // A cgroup below a container's own says nothing of the container's life.
    let found = cgroup::innermost_container(&names).filter(|(depth, ..)| kind != abi::CGROUP || *depth == 0);
    Some(Event {
        time: Time(raw.time / 1_000_000),
        happening,
        exit_status: exit_status(raw.result),
        pid: raw.pid,
        comm: text::name(raw.comm.split(|byte| *byte == 0).next().unwrap_or_default()),
        container: found.map(|(_, id, runtime)| Owner::new(id.into(), runtime)),
    })
}

/// One socket in one descriptor table.
pub struct Listed<'a> {
    pub inode: u64,
    pub pid: Option<u32>,
    pub protocol: Protocol,
    pub address: SocketAddr,
    pub listening: bool,
    pub is_kernels: bool,
    /// For [`trail`].
    pub origin: &'a [u8],
}

/// Visits the whole records at the start of `bytes`, and returns how many bytes they took.
pub fn records(bytes: &[u8], mut visit: impl FnMut(Listed)) -> usize {
    let mut used = 0;
    while let Some(header) = bytes.get(used..used + SOCKET_RECORD_HEADER) {
        let raw: SocketRecord = read(header);
        let length = raw.origin.length.min(raw.origin.names.len() as u64) as usize;
        let Some(origin) = bytes[used + SOCKET_RECORD_HEADER..].get(..length) else { break };
        used += SOCKET_RECORD_HEADER + length;
        if let Some((protocol, address)) = endpoint(&raw.endpoint) {
            let (listening, is_kernels) =
                (raw.flags & abi::SOCKET_LISTENING != 0, raw.flags & abi::SOCKET_KERNEL != 0);
            let pid = Some(raw.pid).filter(|pid| *pid != 0);
            visit(Listed { inode: raw.inode, pid, protocol, address, listening, is_kernels, origin });
        }
    }
    used
}

/// Changes with a process's name, program, parent, user, cgroups, namespaces and addresses.
pub type Fingerprint = NonZeroU64;

/// The same for processes. One without a fingerprint may have changed at any time.
pub fn processes(bytes: &[u8], found: &mut Vec<(u32, Option<Fingerprint>)>) -> usize {
    let (records, rest) = bytes.as_chunks::<{ size_of::<ProcessRecord>() }>();
    let records = records.iter().map(|bytes| read::<ProcessRecord>(bytes));
    found.extend(records.map(|record| (record.pid, Fingerprint::new(record.fingerprint))));
    bytes.len() - rest.len()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn refused_bind() -> Vec<u8> {
        let name = format!("\x01docker-{}.scope\0\x01system.slice\0", "a".repeat(64));
        let words = [0, 4242, -98].map(i32::to_ne_bytes).concat();
        let endpoint = [&[127, 0, 0, 1][..], &[9; 12], &80u16.to_ne_bytes(), &[6, 0]].concat();
        let length = (name.len() as u64).to_ne_bytes();
        [&5_000_000u64.to_ne_bytes()[..], &words, &endpoint, b"nginx\0junkjunk..", &length, name.as_bytes()]
            .concat()
    }

    #[test]
    fn a_refused_bind_is_decoded() {
        let event = event(&refused_bind()).unwrap();
        let address = "127.0.0.1:80".parse().unwrap();
        assert_eq!(
            event.happening,
            Happening::Socket { call: Call::Bind, protocol: Protocol::Tcp, address, errno: Some(98) }
        );
        assert_eq!((event.time, event.pid, event.comm.as_str()), (Time(5), 4242, "nginx"));
        assert_eq!(&*event.container.unwrap().id, "a".repeat(64));
    }

    proptest! {
        #![proptest_config(crate::tests::fuzz::config())]
        #[test]
        fn damaged_records_never_panic(bytes in crate::tests::fuzz::damaged(refused_bind())) {
            let _ = event(&bytes);
            prop_assert!(processes(&bytes, &mut Vec::new()) <= bytes.len());
            prop_assert!(records(&bytes, |listed| trail(listed.origin).for_each(drop)) <= bytes.len());
        }
    }
}
