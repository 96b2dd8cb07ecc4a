//! Links, addresses, routes and neighbours. The kernel answers for any namespace that the host has
//! a link into, by its id, so none has to be entered.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use super::netlink::{ACK, DUMP, Netlink, array, attribute, put_attribute};
use crate::model::text;

const GET_LINK: u16 = 18;
const GET_ADDRESS: u16 = 22;
const GET_ROUTE: u16 = 26;
const DELETE_NEIGHBOUR: u16 = 29;
const GET_NEIGHBOUR: u16 = 30;
const GET_NAMESPACE_ID: u16 = 90;
const LINK_HEADER: usize = 16;
const ADDRESS_HEADER: usize = 8;
/// A neighbour's is as long.
const ROUTE_HEADER: usize = 12;
const ID_HEADER: usize = 4;
/// In a link, and in that.
const INFO: u16 = 18;
const KIND: u16 = 1;
const MAX_ENTRIES: usize = 65_536;

pub type Mac = [u8; 6];
/// The host's number for another network namespace.
pub type NamespaceId = i32;

pub struct Route {
    pub is_local: bool,
    pub link: u32,
    pub gateway: Option<IpAddr>,
}

pub struct Neighbour {
    /// Who last answered for the address.
    pub mac: Option<Mac>,
    pub has_just_answered: bool,
    /// Someone has set the entry, and the kernel never asks.
    pub is_fixed: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub kind: LinkKind,
    pub mac: Option<Mac>,
    /// The namespace of a veth's other end.
    pub peer: Option<NamespaceId>,
    /// It is up, is not loopback, and passes on what arrives for others.
    pub forwards: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkKind {
    Bridge,
    /// A virtual machine's, as a rule.
    Tap,
    #[default]
    Other,
}

/// A device that is up, and has the kernel listen on a UDP port.
pub struct TunnelLink {
    pub kind: &'static str,
    pub name: String,
    pub port: Option<u16>,
}

pub struct Routing(Netlink);

fn request(header: &[u8], attributes: &[(u16, &[u8])]) -> Vec<u8> {
    let mut request = header.to_vec();
    attributes.iter().for_each(|(kind, value)| put_attribute(&mut request, *kind, value));
    request
}

fn unless_absent(result: io::Result<()>, none: &[i32]) -> io::Result<()> {
    result.or_else(|error| error.raw_os_error().filter(|code| none.contains(code)).map(drop).ok_or(error))
}

fn family_and_bytes(address: IpAddr) -> (u8, Vec<u8>) {
    match address {
        IpAddr::V4(address) => (libc::AF_INET as u8, address.octets().to_vec()),
        IpAddr::V6(address) => (libc::AF_INET6 as u8, address.octets().to_vec()),
    }
}

fn field<const N: usize>(reply: &[u8], header: usize, kind: u16) -> Option<[u8; N]> {
    attribute(reply.get(header..)?, kind)?.try_into().ok()
}

fn address_field(reply: &[u8], header: usize, kind: u16) -> Option<IpAddr> {
    field::<4>(reply, header, kind).map(IpAddr::from).or(field::<16>(reply, header, kind).map(IpAddr::from))
}

impl Routing {
    pub fn open() -> io::Result<Self> {
        let netlink = Netlink::open(None)?;
        netlink.check_strictly()?;
        Ok(Self(netlink))
    }

    fn list<T>(
        &mut self,
        kind: u16,
        request: &[u8],
        read: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut found = Vec::new();
        self.0.request(kind, DUMP, request, |_, reply| {
            found.extend(read(reply).filter(|_| found.len() <= MAX_ENTRIES))
        })?;
        // What was cut off would read as absent.
        if found.len() > MAX_ENTRIES { Err(io::ErrorKind::QuotaExceeded.into()) } else { Ok(found) }
    }

    /// The kernel says "there is none" with one of the errors in `none`. Any other shows nothing.
    fn get<T>(
        &mut self,
        kind: u16,
        request: &[u8],
        none: &[i32],
        read: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Option<T>> {
        let mut found = None;
        unless_absent(self.0.request(kind, 0, request, |_, reply| found = read(reply)), none)?;
        Ok(found)
    }

    pub fn namespaces(&mut self) -> io::Result<Vec<NamespaceId>> {
        self.list(GET_NAMESPACE_ID, &[0; ID_HEADER], read_id)
    }

    pub fn id_of(&mut self, namespace: &OwnedFd) -> io::Result<Option<NamespaceId>> {
        const DESCRIPTOR: u16 = 3;
        let request = request(&[0; ID_HEADER], &[(DESCRIPTOR, &namespace.as_raw_fd().to_ne_bytes())]);
        self.get(GET_NAMESPACE_ID, &request, &[], read_id)
    }

    /// Empty for a namespace that has just gone.
    pub fn addresses(&mut self, namespace: NamespaceId, family: i32) -> io::Result<Vec<IpAddr>> {
        const IN_NAMESPACE: u16 = 10;
        let header = [family as u8, 0, 0, 0, 0, 0, 0, 0];
        let request = request(&header, &[(IN_NAMESPACE, &namespace.to_ne_bytes())]);
        match self.list(GET_ADDRESS, &request, read_address) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(Vec::new()),
            result => result,
        }
    }

    pub fn own_addresses(&mut self, family: i32) -> io::Result<Vec<IpAddr>> {
        self.list(GET_ADDRESS, &[family as u8, 0, 0, 0, 0, 0, 0, 0], read_address)
    }

    pub fn links_in(&mut self, namespace: NamespaceId) -> io::Result<Vec<Link>> {
        const IN_NAMESPACE: u16 = 46;
        self.list(
            GET_LINK,
            &request(&[0; LINK_HEADER], &[(IN_NAMESPACE, &namespace.to_ne_bytes())]),
            read_link,
        )
    }

    pub fn ports_of(&mut self, bridge: u32) -> io::Result<Vec<Link>> {
        const MASTER: u16 = 10;
        self.list(GET_LINK, &request(&[0; LINK_HEADER], &[(MASTER, &bridge.to_ne_bytes())]), read_link)
    }

    pub fn tunnels(&mut self) -> io::Result<Vec<TunnelLink>> {
        self.list(GET_LINK, &[0; LINK_HEADER], read_tunnel)
    }

    pub fn link(&mut self, index: u32) -> io::Result<Option<Link>> {
        let mut header = [0; LINK_HEADER];
        header[4..8].copy_from_slice(&index.to_ne_bytes());
        self.get(GET_LINK, &header, &[libc::ENODEV], read_link)
    }

    pub fn route(&mut self, address: IpAddr) -> io::Result<Option<Route>> {
        // No route, and those of the types unreachable, prohibit and blackhole.
        const NONE: [i32; 4] = [libc::ENETUNREACH, libc::EHOSTUNREACH, libc::EACCES, libc::EINVAL];
        const DESTINATION: u16 = 1;
        const OUT_LINK: u16 = 4;
        const GATEWAY: u16 = 5;
        let (family, bytes) = family_and_bytes(address);
        let mut header = [0; ROUTE_HEADER];
        header[..2].copy_from_slice(&[family, 8 * bytes.len() as u8]);
        self.get(GET_ROUTE, &request(&header, &[(DESTINATION, &bytes)]), &NONE, |reply| {
            Some(Route {
                is_local: *reply.get(7)? == libc::RTN_LOCAL,
                link: u32::from_ne_bytes(field(reply, ROUTE_HEADER, OUT_LINK)?),
                gateway: address_field(reply, ROUTE_HEADER, GATEWAY),
            })
        })
    }

    pub fn neighbour(&mut self, link: u32, address: IpAddr) -> io::Result<Option<Neighbour>> {
        self.get(GET_NEIGHBOUR, &naming_neighbour(link, address), &[libc::ENOENT, libc::ENODEV], |reply| {
            let state = u16::from_ne_bytes(array(reply, 8)?);
            Some(Neighbour {
                mac: field(reply, ROUTE_HEADER, libc::NDA_LLADDR),
                has_just_answered: state == libc::NUD_REACHABLE,
                is_fixed: state & (libc::NUD_PERMANENT | libc::NUD_NOARP) != 0,
            })
        })
    }

    /// The kernel then asks the link again, with the next packet for that address.
    pub fn forget_neighbour(&mut self, link: u32, address: IpAddr) -> io::Result<()> {
        let deleted = self.0.request(DELETE_NEIGHBOUR, ACK, &naming_neighbour(link, address), |_, _| {});
        unless_absent(deleted, &[libc::ENOENT, libc::ENODEV])
    }

    /// The port on which a bridge last heard from `mac`.
    pub fn port_with(&mut self, bridge: u32, mac: Mac) -> io::Result<Option<u32>> {
        const MASTER: u16 = 9;
        let mut header = [0; ROUTE_HEADER];
        header[0] = libc::AF_BRIDGE as u8;
        let request = request(&header, &[(libc::NDA_LLADDR, &mac), (MASTER, &bridge.to_ne_bytes())]);
        self.get(GET_NEIGHBOUR, &request, &[libc::ENOENT, libc::EINVAL, libc::EOPNOTSUPP], |reply| {
            array(reply, 4).map(u32::from_ne_bytes)
        })
    }
}

fn naming_neighbour(link: u32, address: IpAddr) -> Vec<u8> {
    let (family, bytes) = family_and_bytes(address);
    let mut header = [0; ROUTE_HEADER];
    header[0] = family;
    header[4..8].copy_from_slice(&link.to_ne_bytes());
    request(&header, &[(libc::NDA_DST, &bytes)])
}

fn read_address(reply: &[u8]) -> Option<IpAddr> {
    const ADDRESS: u16 = 1;
    const LOCAL: u16 = 2;
    [LOCAL, ADDRESS].into_iter().find_map(|kind| address_field(reply, ADDRESS_HEADER, kind))
}

fn read_id(reply: &[u8]) -> Option<NamespaceId> {
    const ID: u16 = 1;
    field(reply, ID_HEADER, ID).map(i32::from_ne_bytes).filter(|id| *id >= 0)
}

fn read_tunnel(reply: &[u8]) -> Option<TunnelLink> {
    const NAME: u16 = 3;
    const SETTINGS: u16 = 2;
    (i32::from_ne_bytes(array(reply, 8)?) & libc::IFF_UP != 0).then_some(())?;
    let attributes = reply.get(LINK_HEADER..)?;
    let info = attribute(attributes, INFO)?;
    let port = |kind: u16| field(attribute(info, SETTINGS)?, 0, kind).map(u16::from_be_bytes);
    let (kind, port) = match attribute(info, KIND)? {
        b"vxlan\0" => ("VXLAN", Some(port(15)?)),
        b"geneve\0" => ("Geneve", Some(port(5)?)),
        b"bareudp\0" => ("bareudp", Some(port(1)?)),
        b"wireguard\0" => ("WireGuard", None),
        _ => return None,
    };
    Some(TunnelLink { kind, name: text::name(attribute(attributes, NAME)?.strip_suffix(b"\0")?), port })
}

fn read_link(reply: &[u8]) -> Option<Link> {
    const MAC: u16 = 1;
    const NAME: u16 = 3;
    const BY_FAMILY: u16 = 26;
    const PEER_NAMESPACE: u16 = 37;
    let (flags, attributes) = (i32::from_ne_bytes(array(reply, 8)?), reply.get(LINK_HEADER..)?);
    // Each family's settings begin with `forwarding`.
    let forwards = |family: i32, settings: u16| {
        let settings = attribute(attribute(attribute(attributes, BY_FAMILY)?, family as u16)?, settings)?;
        Some(array::<4>(settings, 0)? != [0; 4])
    };
    Some(Link {
        index: u32::from_ne_bytes(array(reply, 4)?),
        name: String::from_utf8_lossy(attribute(attributes, NAME).unwrap_or_default())
            .trim_end_matches('\0')
            .to_owned(),
        kind: match attribute(attributes, INFO).and_then(|info| attribute(info, KIND)) {
            Some(b"bridge\0") => LinkKind::Bridge,
            Some(b"tun\0") if array(reply, 2) == Some(libc::ARPHRD_ETHER.to_ne_bytes()) => LinkKind::Tap,
            _ => LinkKind::Other,
        },
        mac: field(reply, LINK_HEADER, MAC),
        peer: field(reply, LINK_HEADER, PEER_NAMESPACE).map(i32::from_ne_bytes),
        forwards: flags & (libc::IFF_UP | libc::IFF_LOOPBACK) == libc::IFF_UP
            && [forwards(libc::AF_INET, 1), forwards(libc::AF_INET6, 2)].contains(&Some(true)),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::netlink::put_nested;
    use super::*;

    fn bridge() -> Vec<u8> {
        let mut reply = [0, 7, libc::IFF_UP, 0].map(i32::to_ne_bytes).concat();
        put_nested(&mut reply, 18, |info| put_attribute(info, 1, b"bridge\0"));
        put_nested(&mut reply, 26, |all| {
            put_nested(all, 2, |ipv4| put_attribute(ipv4, 1, &1u32.to_ne_bytes()))
        });
        reply
    }

    #[test]
    fn a_link_is_read() {
        assert_eq!(
            read_link(&bridge()),
            Some(Link { index: 7, kind: LinkKind::Bridge, forwards: true, ..Link::default() })
        );
    }

    #[test]
    fn only_the_kernels_word_for_none_is_an_absence() {
        let outcome = |code| unless_absent(Err(io::Error::from_raw_os_error(code)), &[libc::ENOENT]).is_ok();
        assert!(outcome(libc::ENOENT));
        assert!(![libc::ENOBUFS, libc::EAGAIN, libc::ENOMEM].into_iter().any(outcome));
    }

    proptest! {
        #![proptest_config(crate::tests::fuzz::config())]
        #[test]
        fn a_damaged_reply_never_panics(bytes in crate::tests::fuzz::damaged(bridge())) {
            let _ = (read_link(&bytes), read_id(&bytes), address_field(&bytes, LINK_HEADER, 18));
        }
    }
}
