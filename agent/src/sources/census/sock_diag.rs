//! The kernel's own list of sockets, which includes those that no process holds.

use std::io;
use std::net::{IpAddr, SocketAddr};

use crate::model::Protocol;
use crate::sources::host;
use crate::sources::netlink::{self, Netlink, array};

const ALL_TCP: u16 = 18;
const BY_FAMILY: u16 = 20;
const IPV6_ONLY: u16 = 11;
const CGROUP_ID: u16 = 21;
const MESSAGE_BYTES: usize = 72;
pub const TIME_WAIT: u8 = 6;
pub const CLOSED: u8 = 7;
pub const LISTEN: u8 = 10;
/// Since Linux 6.8, asks for TCP sockets that are only bound.
const BOUND_INACTIVE: u8 = 13;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub protocol: Protocol,
    pub state: u8,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub inode: u64,
    /// The link that it is bound to, or 0.
    pub link: u32,
    pub uid: u32,
    /// Until its timer fires.
    pub timer_millis: u32,
    pub cgroup: Option<u64>,
    /// For a listener, the connections that wait to be accepted, and how many may.
    pub queues: [u32; 2],
    pub is_ipv6_only: Option<bool>,
}

/// The sockets that take a port without being connected.
pub fn claims(visit: impl FnMut(Entry)) -> io::Result<()> {
    unconnected(1 << LISTEN | 1 << BOUND_INACTIVE, visit)
}

/// The same without the TCP sockets that are only bound, which take a walk of a large table.
pub fn listening(visit: impl FnMut(Entry)) -> io::Result<()> {
    unconnected(1 << LISTEN, visit)
}

fn unconnected(tcp_states: u32, mut visit: impl FnMut(Entry)) -> io::Result<()> {
    dump(tcp_states, 1 << CLOSED, 0, |entry| {
        if entry.local.port() != 0 && entry.peer.port() == 0 {
            visit(entry);
        }
    })
}

/// The connected sockets whose own port is `port`, or with 0 all of them.
pub fn connections(port: u16, mut visit: impl FnMut(Entry)) -> io::Result<()> {
    const ALL_STATES: u32 = 0xffe;
    let states = ALL_STATES & !(1 << LISTEN | 1 << CLOSED);
    dump(states, states, port, |entry| {
        if [0, entry.local.port()].contains(&port) {
            visit(entry);
        }
    })
}

fn dump(tcp_states: u32, udp_states: u32, port: u16, mut visit: impl FnMut(Entry)) -> io::Result<()> {
    for (protocol, states) in [(Protocol::Tcp, tcp_states), (Protocol::Udp, udp_states)] {
        // The older request takes both families in one walk of the tables, but there is none for UDP.
        if protocol == Protocol::Tcp {
            let mut request = [0; 60];
            request[4..6].copy_from_slice(&port.to_be_bytes());
            request[52..56].copy_from_slice(&states.to_ne_bytes());
            if ask(protocol, ALL_TCP, &request, &mut visit).is_ok() {
                continue;
            }
        }
        for family in [libc::AF_INET, libc::AF_INET6] {
            let mut request = [0; 56];
            request[..2].copy_from_slice(&[family as u8, protocol.number()]);
            request[4..8].copy_from_slice(&states.to_ne_bytes());
            request[8..10].copy_from_slice(&port.to_be_bytes());
            match ask(protocol, BY_FAMILY, &request, &mut visit) {
                // The kernel was built without this kind of diagnostics.
                Err(error)
                    if matches!(
                        error.raw_os_error(),
                        Some(libc::ENOENT | libc::EPROTONOSUPPORT | libc::EINVAL)
                    ) =>
                {
                    from_proc("thread-self", protocol, family == libc::AF_INET6, states, &mut visit)?;
                }
                result => result?,
            }
        }
    }
    Ok(())
}

fn ask(protocol: Protocol, kind: u16, request: &[u8], visit: &mut impl FnMut(Entry)) -> io::Result<()> {
    let mut socket = Netlink::open(Some(rustix::net::netlink::SOCK_DIAG))?;
    socket.request(kind, netlink::DUMP, request, |_, bytes| {
        parse(protocol, bytes).into_iter().for_each(&mut *visit)
    })
}

fn parse(protocol: Protocol, bytes: &[u8]) -> Option<Entry> {
    let [family, state] = array(bytes, 0)?;
    let endpoint = |port: usize, address: usize| {
        let address = match i32::from(family) {
            libc::AF_INET6 => IpAddr::from(array::<16>(bytes, address)?).to_canonical(),
            _ => IpAddr::from(array::<4>(bytes, address)?),
        };
        Some(SocketAddr::new(address, u16::from_be_bytes(array(bytes, port)?)))
    };
    let cgroup = netlink::attribute(bytes.get(MESSAGE_BYTES..)?, CGROUP_ID).and_then(|value| array(value, 0));
    let ipv6_only = (i32::from(family) == libc::AF_INET6)
        .then(|| netlink::attribute(&bytes[MESSAGE_BYTES..], IPV6_ONLY))
        .flatten();
    Some(Entry {
        protocol,
        state,
        local: endpoint(4, 8)?,
        peer: endpoint(6, 24)?,
        link: u32::from_ne_bytes(array(bytes, 40)?),
        timer_millis: u32::from_ne_bytes(array(bytes, 52)?),
        uid: u32::from_ne_bytes(array(bytes, 64)?),
        inode: u32::from_ne_bytes(array(bytes, 68)?).into(),
        cgroup: cgroup.map(u64::from_ne_bytes),
        queues: [array(bytes, 56)?, array(bytes, 60)?].map(u32::from_ne_bytes),
        is_ipv6_only: ipv6_only.map(|value| value != [0]),
    })
}

/// `process` is a directory of `/proc`. `states` has a bit for each that is wanted.
pub fn from_proc(
    process: &str,
    protocol: Protocol,
    is_ipv6: bool,
    states: u32,
    visit: &mut impl FnMut(Entry),
) -> io::Result<()> {
    use std::io::BufRead;
    let file = match host::open(&format!("/proc/{process}/net/{protocol}{}", if is_ipv6 { "6" } else { "" }))
    {
        Err(error) if is_ipv6 && error.kind() == io::ErrorKind::NotFound => return Ok(()),
        file => file?,
    };
    for line in io::BufReader::new(file).lines().skip(1) {
        let entry = parse_line(protocol, &line?)
            .filter(|entry| states.checked_shr(entry.state.into()).unwrap_or(0) & 1 != 0);
        entry.into_iter().for_each(&mut *visit);
    }
    Ok(())
}

fn parse_line(protocol: Protocol, line: &str) -> Option<Entry> {
    let fields: Vec<&str> = line.split_ascii_whitespace().collect();
    let endpoint = |field: &str| {
        let (address, port) = field.split_once(':')?;
        let word = |index: usize| {
            u32::from_str_radix(address.get(8 * index..8 * index + 8)?, 16).ok().map(u32::to_ne_bytes)
        };
        let address = match address.len() {
            8 => IpAddr::from(word(0)?),
            _ => IpAddr::from(array::<16>(&[word(0)?, word(1)?, word(2)?, word(3)?].concat(), 0)?)
                .to_canonical(),
        };
        Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?))
    };
    let ticks = u32::from_str_radix(fields.get(5)?.split_once(':')?.1, 16).ok()?;
    Some(Entry {
        protocol,
        state: u8::from_str_radix(fields.get(3)?, 16).ok()?,
        local: endpoint(fields.get(1)?)?,
        peer: endpoint(fields.get(2)?)?,
        uid: fields.get(7)?.parse().ok()?,
        inode: fields.get(9)?.parse().ok()?,
        timer_millis: ticks.saturating_mul(10),
        link: 0,
        cgroup: None,
        queues: [0; 2],
        is_ipv6_only: None,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LINE: &str = "0: 00000000000000000000000001000000:0050 00000000000000000000000000000000:0000 0A 00000000:00000000 00:00000064 00000000 0 0 4711 1";

    #[test]
    fn a_line_of_proc_net_is_read() {
        let entry = parse_line(Protocol::Tcp, LINE).unwrap();
        assert_eq!(
            (entry.local, entry.state, entry.inode, entry.timer_millis),
            ("[::1]:80".parse().unwrap(), LISTEN, 4711, 1000)
        );
    }

    proptest! {
        #![proptest_config(crate::tests::fuzz::config())]
        #[test]
        fn damaged_entries_never_panic(bytes in crate::tests::fuzz::damaged(LINE)) {
            let _ = (parse(Protocol::Udp, &bytes), parse_line(Protocol::Tcp, &String::from_utf8_lossy(&bytes)));
        }
    }
}
