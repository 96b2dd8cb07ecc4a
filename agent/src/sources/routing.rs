//! Links, addresses, routes and neighbours. The kernel answers for any namespace that the host has
//! a link into, by its id, so none has to be entered.
//!
//! Only the fields that matter are read. netlink-packet-route is no shorter to use, and refuses a whole
//! reply for one attribute that it cannot parse, such as a link's name that is not UTF-8.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use libc::{RTM_DELNEIGH, RTM_GETADDR, RTM_GETLINK, RTM_GETNEIGH, RTM_GETNSID, RTM_GETROUTE};

use super::netlink::{ACK, DUMP, Netlink, array, attribute, put_attribute};
use crate::model::text;

pub const LINK_HEADER: usize = 16;
pub const ADDRESS_HEADER: usize = 8;
/// A neighbour's is as long.
pub const ROUTE_HEADER: usize = 12;
const ID_HEADER: usize = 4;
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

/// Who last answered for an address, by the kernel's table of neighbours.
#[derive(Clone, Copy)]
pub struct LastAnswer {
    pub mac: Mac,
    /// The bridge's port on which it was heard, or else the link itself.
    pub exit: u32,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub kind: LinkKind,
    pub mac: Option<Mac>,
    /// The namespace of a veth's other end.
    pub peer: Option<NamespaceId>,
    /// It is a port of another link, such as a bridge.
    pub has_master: bool,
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

pub fn request(header: &[u8], attributes: &[(u16, &[u8])]) -> Vec<u8> {
    let mut request = header.to_vec();
    attributes.iter().for_each(|(kind, value)| put_attribute(&mut request, *kind, value));
    request
}

fn unless_absent(result: io::Result<()>, none: &[i32]) -> io::Result<()> {
    result.or_else(|error| error.raw_os_error().filter(|code| none.contains(code)).map(drop).ok_or(error))
}

pub fn family_and_bytes(address: IpAddr) -> (u8, Vec<u8>) {
    match address {
        IpAddr::V4(address) => (libc::AF_INET as u8, address.octets().to_vec()),
        IpAddr::V6(address) => (libc::AF_INET6 as u8, address.octets().to_vec()),
    }
}

pub fn field<const N: usize>(reply: &[u8], header: usize, kind: u16) -> Option<[u8; N]> {
    attribute(reply.get(header..)?, kind)?.try_into().ok()
}

pub fn address_field(reply: &[u8], header: usize, kind: u16) -> Option<IpAddr> {
    field::<4>(reply, header, kind).map(IpAddr::from).or(field::<16>(reply, header, kind).map(IpAddr::from))
}

impl Routing {
    pub fn open() -> io::Result<Self> {
        let netlink = Netlink::open(None)?;
        netlink.check_strictly()?;
        Ok(Self(netlink))
    }

    pub fn list<T>(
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
    pub fn get<T>(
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
        self.list(RTM_GETNSID, &[0; ID_HEADER], read_id)
    }

    pub fn id_of(&mut self, namespace: &OwnedFd) -> io::Result<Option<NamespaceId>> {
        const DESCRIPTOR: u16 = 3;
        let request = request(&[0; ID_HEADER], &[(DESCRIPTOR, &namespace.as_raw_fd().to_ne_bytes())]);
        self.get(RTM_GETNSID, &request, &[], read_id)
    }

    /// Empty for a namespace that has just gone.
    pub fn addresses(&mut self, namespace: NamespaceId, family: i32) -> io::Result<Vec<IpAddr>> {
        const IN_NAMESPACE: u16 = 10;
        let header = [family as u8, 0, 0, 0, 0, 0, 0, 0];
        let request = request(&header, &[(IN_NAMESPACE, &namespace.to_ne_bytes())]);
        match self.list(RTM_GETADDR, &request, read_address) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(Vec::new()),
            result => result,
        }
    }

    pub fn own_addresses(&mut self, family: i32) -> io::Result<Vec<IpAddr>> {
        self.list(RTM_GETADDR, &[family as u8, 0, 0, 0, 0, 0, 0, 0], read_address)
    }

    pub fn links_in(&mut self, namespace: NamespaceId) -> io::Result<Vec<Link>> {
        let request = request(&[0; LINK_HEADER], &[(libc::IFLA_TARGET_NETNSID, &namespace.to_ne_bytes())]);
        self.list(RTM_GETLINK, &request, read_link)
    }

    pub fn ports_of(&mut self, bridge: u32) -> io::Result<Vec<Link>> {
        let request = request(&[0; LINK_HEADER], &[(libc::IFLA_MASTER, &bridge.to_ne_bytes())]);
        self.list(RTM_GETLINK, &request, read_link)
    }

    pub fn tunnels(&mut self) -> io::Result<Vec<TunnelLink>> {
        self.list(RTM_GETLINK, &[0; LINK_HEADER], read_tunnel)
    }

    pub fn link(&mut self, namespace: Option<NamespaceId>, index: u32) -> io::Result<Option<Link>> {
        let mut request = vec![0; LINK_HEADER];
        request[4..8].copy_from_slice(&index.to_ne_bytes());
        if let Some(namespace) = namespace {
            put_attribute(&mut request, libc::IFLA_TARGET_NETNSID, &namespace.to_ne_bytes());
        }
        self.get(RTM_GETLINK, &request, &[libc::ENODEV], read_link)
    }

    pub fn route(&mut self, address: IpAddr) -> io::Result<Option<Route>> {
        // No route, and those of the types unreachable, prohibit and blackhole.
        const NONE: [i32; 4] = [libc::ENETUNREACH, libc::EHOSTUNREACH, libc::EACCES, libc::EINVAL];
        let (family, bytes) = family_and_bytes(address);
        let mut header = [0; ROUTE_HEADER];
        header[..2].copy_from_slice(&[family, 8 * bytes.len() as u8]);
        self.get(RTM_GETROUTE, &request(&header, &[(libc::RTA_DST, &bytes)]), &NONE, |reply| {
            Some(Route {
                is_local: *reply.get(7)? == libc::RTN_LOCAL,
                link: u32::from_ne_bytes(field(reply, ROUTE_HEADER, libc::RTA_OIF)?),
                gateway: address_field(reply, ROUTE_HEADER, libc::RTA_GATEWAY),
            })
        })
    }

    pub fn neighbour(&mut self, link: u32, address: IpAddr) -> io::Result<Option<Neighbour>> {
        self.get(RTM_GETNEIGH, &naming_neighbour(link, address), &[libc::ENOENT, libc::ENODEV], |reply| {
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
        let deleted = self.0.request(RTM_DELNEIGH, ACK, &naming_neighbour(link, address), |_, _| {});
        unless_absent(deleted, &[libc::ENOENT, libc::ENODEV])
    }

    pub fn last_answer(&mut self, link: u32, address: IpAddr) -> io::Result<Option<LastAnswer>> {
        let Some(mac) = self.neighbour(link, address)?.and_then(|neighbour| neighbour.mac) else {
            return Ok(None);
        };
        Ok(Some(LastAnswer { mac, exit: self.port_with(link, mac)?.unwrap_or(link) }))
    }

    /// The port on which a bridge last heard from `mac`.
    fn port_with(&mut self, bridge: u32, mac: Mac) -> io::Result<Option<u32>> {
        const MASTER: u16 = 9;
        let mut header = [0; ROUTE_HEADER];
        header[0] = libc::AF_BRIDGE as u8;
        let request = request(&header, &[(libc::NDA_LLADDR, &mac), (MASTER, &bridge.to_ne_bytes())]);
        self.get(RTM_GETNEIGH, &request, &[libc::ENOENT, libc::EINVAL, libc::EOPNOTSUPP], |reply| {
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

pub fn read_address(reply: &[u8]) -> Option<IpAddr> {
    [libc::IFA_LOCAL, libc::IFA_ADDRESS]
        .into_iter()
        .find_map(|kind| address_field(reply, ADDRESS_HEADER, kind))
}

fn read_id(reply: &[u8]) -> Option<NamespaceId> {
    const ID: u16 = 1;
    field(reply, ID_HEADER, ID).map(i32::from_ne_bytes).filter(|id| *id >= 0)
}

fn read_tunnel(reply: &[u8]) -> Option<TunnelLink> {
    (i32::from_ne_bytes(array(reply, 8)?) & libc::IFF_UP != 0).then_some(())?;
    let attributes = reply.get(LINK_HEADER..)?;
    let info = attribute(attributes, libc::IFLA_LINKINFO)?;
    let port = |kind: u16| field(attribute(info, libc::IFLA_INFO_DATA)?, 0, kind).map(u16::from_be_bytes);
    let (kind, port) = match attribute(info, libc::IFLA_INFO_KIND)? {
        b"vxlan\0" => ("VXLAN", Some(port(15)?)),
        b"geneve\0" => ("Geneve", Some(port(5)?)),
        b"bareudp\0" => ("bareudp", Some(port(1)?)),
        b"wireguard\0" => ("WireGuard", None),
        _ => return None,
    };
    Some(TunnelLink {
        kind,
        name: text::name(attribute(attributes, libc::IFLA_IFNAME)?.strip_suffix(b"\0")?),
        port,
    })
}

pub fn read_link(reply: &[u8]) -> Option<Link> {
    let flags = i32::from_ne_bytes(array(reply, 8)?);
    let attributes = reply.get(LINK_HEADER..)?;
    let by_family = attribute(attributes, libc::IFLA_AF_SPEC);
    let info = attribute(attributes, libc::IFLA_LINKINFO);
    // Each family's settings begin with `forwarding`.
    let forwards = |family: i32, settings: u16| {
        let settings = attribute(attribute(by_family?, family as u16)?, settings)?;
        Some(array::<4>(settings, 0)? != [0; 4])
    };
    Some(Link {
        index: u32::from_ne_bytes(array(reply, 4)?),
        name: String::from_utf8_lossy(attribute(attributes, libc::IFLA_IFNAME).unwrap_or_default())
            .trim_end_matches('\0')
            .to_owned(),
        kind: match info.and_then(|info| attribute(info, libc::IFLA_INFO_KIND)) {
            Some(b"bridge\0") => LinkKind::Bridge,
            Some(b"tun\0") if array(reply, 2) == Some(libc::ARPHRD_ETHER.to_ne_bytes()) => LinkKind::Tap,
            _ => LinkKind::Other,
        },
        mac: field(reply, LINK_HEADER, libc::IFLA_ADDRESS),
        peer: field(reply, LINK_HEADER, libc::IFLA_LINK_NETNSID).map(i32::from_ne_bytes),
        has_master: attribute(attributes, libc::IFLA_MASTER).is_some(),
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
