//! A namespace's links, with all that decides what they do with a packet, and its routes.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use libc::{RTM_GETADDR, RTM_GETLINK, RTM_GETROUTE, RTM_GETRULE};

use crate::model::ruleset::{Family, Network, Span, until_nul};
use crate::model::stack::{Link, LinkKind, NoRoute, Peer, Route, RouteQuery, Routes};
use crate::sources::host;
use crate::sources::netlink::{array, attribute, put_attribute};
use crate::sources::routing::{
    ADDRESS_HEADER, LINK_HEADER, ROUTE_HEADER, Routing, address_field, family_and_bytes, field, request,
};

const HAS_CARRIER: i32 = 1 << 16;
const PORT_IS_HAIRPIN: u16 = 4;
/// A bridge's own switches for br_netfilter, by family.
const BRIDGE_CALLS_IP: [u16; 2] = [36, 37];
const XDP_IS_ATTACHED: u16 = 2;
const IPV4_SETTINGS: u16 = 1;
const ROUTE_PROTOCOL: u16 = 27;
const ROUTE_PORTS: [u16; 2] = [28, 29];
const RULE_PORTS: [u16; 2] = [23, 24];
const RULE_PRIORITY: u16 = 6;
const KERNELS_RULES: [u32; 3] = [0, 32_766, 32_767];

/// `filtering` has, for each family, whether br_netfilter is on for all bridges. It is `None` if that is not loaded.
pub fn list(routing: &mut Routing, filtering: [Option<bool>; 2]) -> io::Result<Vec<Link>> {
    let mut links = routing.list(RTM_GETLINK, &[0; LINK_HEADER], |reply| read_link(reply, filtering))?;
    links.sort_by_key(|link| link.index);
    for (index, network) in routing.list(RTM_GETADDR, &[0; ADDRESS_HEADER], read_address)? {
        if let Ok(at) = links.binary_search_by_key(&index, |link| link.index) {
            links[at].addresses.push(network);
        }
    }
    Ok(links)
}

/// The number by which the namespace of `routing` knows another.
pub fn number_of(routing: &mut Routing, path: &str) -> Option<i32> {
    routing.id_of(&OwnedFd::from(host::open(path).ok()?)).ok()?
}

pub fn addresses_in(routing: &mut Routing, namespace: i32) -> io::Result<Vec<IpAddr>> {
    Ok([routing.addresses(namespace, libc::AF_INET)?, routing.addresses(namespace, libc::AF_INET6)?].concat())
}

fn read_address(reply: &[u8]) -> Option<(u32, Network)> {
    let address = [libc::IFA_LOCAL, libc::IFA_ADDRESS]
        .into_iter()
        .find_map(|kind| address_field(reply, ADDRESS_HEADER, kind))?;
    let prefix = (*reply.get(1)?).min(8 * Family::of(address).address_bytes() as u8);
    Some((u32::from_ne_bytes(array(reply, 4)?), Network { address, prefix }))
}

fn read_link(reply: &[u8], filtering: [Option<bool>; 2]) -> Option<Link> {
    let flags = i32::from_ne_bytes(array(reply, 8)?);
    let attributes = reply.get(LINK_HEADER..)?;
    let nested = |path: &[u16]| path.iter().try_fold(attributes, |bytes, kind| attribute(bytes, *kind));
    let is_set = |path: &[u16]| nested(path).is_some_and(|bytes| bytes.iter().take(4).any(|byte| *byte != 0));
    let number = |kind: u16| field(reply, LINK_HEADER, kind).map(u32::from_ne_bytes);
    let kind = match nested(&[libc::IFLA_LINKINFO, libc::IFLA_INFO_KIND]).map(until_nul) {
        _ if flags & libc::IFF_LOOPBACK != 0 => LinkKind::Loopback,
        Some(b"bridge") => LinkKind::Bridge,
        Some(b"veth" | b"netkit") => LinkKind::Veth,
        Some(b"dummy") => LinkKind::Dummy,
        Some(b"openvswitch") => LinkKind::Switch,
        _ => LinkKind::Other,
    };
    let is_port =
        nested(&[libc::IFLA_LINKINFO, libc::IFLA_INFO_SLAVE_KIND]).map(until_nul) == Some(b"bridge");
    let is_filtered = |family: &Family| {
        let own = [libc::IFLA_LINKINFO, libc::IFLA_INFO_DATA, BRIDGE_CALLS_IP[*family as usize]];
        kind == LinkKind::Bridge && filtering[*family as usize].is_some_and(|for_all| for_all || is_set(&own))
    };
    let namespace = number(libc::IFLA_LINK_NETNSID).map(u32::cast_signed);
    Some(Link {
        index: u32::from_ne_bytes(array(reply, 4)?),
        name: String::from_utf8_lossy(until_nul(nested(&[libc::IFLA_IFNAME])?)).into_owned(),
        kind,
        hardware: u16::from_ne_bytes(array(reply, 2)?),
        is_running: flags & libc::IFF_UP != 0 && flags & HAS_CARRIER != 0,
        addresses: Vec::new(),
        bridge: number(libc::IFLA_MASTER).filter(|_| is_port),
        peer: number(libc::IFLA_LINK)
            .filter(|_| kind == LinkKind::Veth)
            .map(|index| Peer { namespace, index }),
        // Its IPv4 settings begin with `forwarding`.
        forwards_ipv4: is_set(&[libc::IFLA_AF_SPEC, libc::AF_INET as u16, IPV4_SETTINGS]),
        is_hairpin: is_port && is_set(&[libc::IFLA_LINKINFO, libc::IFLA_INFO_SLAVE_DATA, PORT_IS_HAIRPIN]),
        is_promiscuous: is_set(&[libc::IFLA_PROMISCUITY]),
        filtered: Family::ALL.into_iter().filter(is_filtered).collect(),
        has_xdp: is_set(&[libc::IFLA_XDP, XDP_IS_ATTACHED]),
    })
}

/// The kernel runs its real lookup, with the policy rules and the reverse-path filter, on a packet that it then frees.
pub fn route(routing: &mut Routing, destination: IpAddr, query: RouteQuery) -> Result<Route, NoRoute> {
    let (family, bytes) = family_and_bytes(destination);
    let bits = 8 * bytes.len() as u8;
    let mut header = [0; ROUTE_HEADER];
    header[..3].copy_from_slice(&[family, bits, if query.source.is_some() { bits } else { 0 }]);
    let mut request =
        request(&header, &[(libc::RTA_DST, &bytes), (libc::RTA_MARK, &query.mark.to_ne_bytes())]);
    let mut add = |kind: u16, value: &[u8]| put_attribute(&mut request, kind, value);
    query.source.inspect(|source| add(libc::RTA_SRC, &family_and_bytes(*source).1));
    query.arrives_on.inspect(|link| add(libc::RTA_IIF, &link.to_ne_bytes()));
    query.leaves_by.inspect(|link| add(libc::RTA_OIF, &link.to_ne_bytes()));
    if let Some((protocol, source, destination)) = query.flow {
        add(ROUTE_PROTOCOL, &[protocol]);
        add(ROUTE_PORTS[0], &source.to_be_bytes());
        add(ROUTE_PORTS[1], &destination.to_be_bytes());
    }
    let read = |reply: &[u8]| {
        Some(Route {
            kind: (*reply.get(7)?).into(),
            link: u32::from_ne_bytes(field(reply, ROUTE_HEADER, libc::RTA_OIF)?),
            gateway: address_field(reply, ROUTE_HEADER, libc::RTA_GATEWAY),
            source: address_field(reply, ROUTE_HEADER, libc::RTA_PREFSRC),
        })
    };
    let found = routing.get(RTM_GETROUTE, &request, &[], read).map_err(|error| match error.raw_os_error() {
        Some(libc::ENETUNREACH) => NoRoute::Missing,
        Some(libc::EHOSTUNREACH) => NoRoute::Unreachable,
        Some(libc::EACCES) => NoRoute::Prohibited,
        Some(libc::EINVAL | libc::EXDEV) => NoRoute::Discarded,
        _ => NoRoute::Unread,
    });
    found?.ok_or(NoRoute::Unread)
}

/// The host's own IPv4 packets take turns between equal default routes, and so do the kernel's answers. Forwarded
/// packets and the reverse-path filter keep to the first of them.
pub fn first_route(routing: &mut Routing, destination: IpAddr) -> Result<Route, NoRoute> {
    let one = route(routing, destination, RouteQuery::default())?;
    if destination.is_ipv6() || one.gateway.is_none() {
        return Ok(one);
    }
    let other = route(routing, destination, RouteQuery::default())?;
    if other.link == one.link {
        return Ok(one);
    }
    let mut header = [0; ROUTE_HEADER];
    header[0] = Family::V4.number();
    let as_default = |reply: &[u8]| {
        let link = u32::from_ne_bytes(field(reply, ROUTE_HEADER, libc::RTA_OIF)?);
        let is_default = matches!(reply, [_, 0, _, _, libc::RT_TABLE_MAIN, ..]);
        [one, other].into_iter().find(|it| is_default && it.link == link)
    };
    let defaults = routing.list(RTM_GETROUTE, &header, as_default).map_err(|_| NoRoute::Unread)?;
    Ok(defaults.first().copied().unwrap_or(one))
}

/// A rule's header is laid out like a route's, and has its two networks under the same attributes.
pub fn routes(routing: &mut Routing, family: Family) -> io::Result<Routes> {
    let mut header = [0; ROUTE_HEADER];
    header[0] = family.number();
    let network = |reply: &[u8], kind: u16| {
        let address = address_field(reply, ROUTE_HEADER, kind).unwrap_or(family.every_address());
        Some(Network { address, prefix: *reply.get(usize::from(kind))? })
    };
    let route = |reply: &[u8]| {
        let link = field(reply, ROUTE_HEADER, libc::RTA_OIF).map(u32::from_ne_bytes);
        Some((network(reply, libc::RTA_DST)?, link))
    };
    let mut routes = Routes { networks: routing.list(RTM_GETROUTE, &header, route)?, ..Routes::default() };
    let rules = match routing.list(RTM_GETRULE, &header, |reply| Some(reply.to_vec())) {
        // The kernel was built without them.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EAFNOSUPPORT)) => {
            Vec::new()
        }
        rules => rules?,
    };
    for rule in rules {
        let priority = field(&rule, ROUTE_HEADER, RULE_PRIORITY).map_or(0, u32::from_ne_bytes);
        let named = [libc::RTA_DST, libc::RTA_SRC].into_iter().filter_map(|kind| network(&rule, kind));
        routes.networks.extend(named.filter(|it| it.prefix > 0).map(|it| (it, None)));
        routes.has_policy |= !KERNELS_RULES.contains(&priority);
        for [a, b, c, d] in RULE_PORTS.into_iter().filter_map(|kind| field(&rule, ROUTE_HEADER, kind)) {
            routes.ports.extend(Span::new(u16::from_ne_bytes([a, b]), u16::from_ne_bytes([c, d])));
        }
    }
    Ok(routes)
}
