//! The addresses that clients outside can dial, and the addresses that those clients can have.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::model::ruleset::{Bytes, Family, Network, bits};
use crate::model::stack::{HOST, Link, Node, RouteQuery};
use crate::path::connection::{Client, clients};
use crate::path::numbers::{self, Numbers, of_network};

/// One address, as the clients on one link dial it.
#[derive(Clone)]
pub struct Door<'a> {
    pub link: &'a Link,
    pub address: IpAddr,
    /// Those whose replies may leave by the link.
    pub clients: Numbers,
    /// No client there can have these, so it makes no difference whether a network that is named has them.
    pub unused: Numbers,
}

/// The unspecified, loopback, link-local and multicast addresses.
fn nobodys(family: Family) -> Numbers {
    let v4 = |first: u8, prefix: u8| Network { address: Ipv4Addr::new(first, 0, 0, 0).into(), prefix };
    let v6 = |first: u16, prefix: u8| Network {
        address: Ipv6Addr::new(first, 0, 0, 0, 0, 0, 0, 0).into(),
        prefix,
    };
    let networks = match family {
        Family::V4 => [v4(0, 8), v4(127, 8), v4(224, 3)],
        Family::V6 => [v6(0, 8), v6(0xfe80, 10), v6(0xff00, 8)],
    };
    networks.into_iter().map(of_network).collect()
}

impl<'a> Door<'a> {
    /// `None` if the routes cannot be read.
    pub fn all(node: &'a dyn Node) -> Option<Vec<Self>> {
        let mut doors = Vec::new();
        let host = node.stack(HOST);
        for link in host.links.iter().filter(|link| link.bridge.is_none()) {
            // An address that is put on loopback is meant to be routed here.
            let of_family = |family: Family| {
                let on_loopback = host.loopback().filter(|_| link.routable(family).next().is_some());
                link.routable(family).chain(on_loopback.into_iter().flat_map(move |it| it.routable(family)))
            };
            for own in
                Family::ALL.into_iter().flat_map(of_family).filter(|_| clients::leads_outside(node, link))
            {
                doors.push(Self::at(node, link, own.address)?);
            }
        }
        Some(doors)
    }

    /// Those of the link that a client at this address is on, for it alone.
    pub fn for_client(node: &'a dyn Node, client: IpAddr) -> Vec<Self> {
        let Some((Client::Remote { link, .. }, _)) = clients::at(node, client, None) else {
            return Vec::new();
        };
        let number = Bytes::address(client).number;
        let door = |link: &'a Link, own: Network| Self {
            link,
            address: own.address,
            clients: (number..=number).into(),
            unused: Numbers::default(),
        };
        let link = node.stack(HOST).link(link).into_iter();
        link.flat_map(|link| link.routable(Family::of(client)).map(move |own| door(link, own))).collect()
    }

    /// Addresses whose longest route is the same are routed alike, so the kernel is asked about one of them.
    fn at(node: &dyn Node, link: &'a Link, address: IpAddr) -> Option<Self> {
        let family = Family::of(address);
        let routes = node.routes(HOST, family)?;
        let mut networks = routes.networks.clone();
        networks.sort_by_key(|(network, own)| (u8::MAX - network.prefix, *own != Some(link.index)));
        let mut left = Numbers::from(0..=Bytes::largest(family.address_bytes()));
        left.remove(nobodys(family).ranges());
        let mut clients = Numbers::default();
        let mut elsewhere = Numbers::default();
        let mut covered = Numbers::default();
        for (network, own) in networks {
            let group = left.within([of_network(network)]);
            left.remove(group.ranges());
            let Some(first) = group.first() else { continue };
            let query = RouteQuery { source: Some(address), ..RouteQuery::default() };
            let back = node.route(HOST, numbers::address(family, first), query).ok();
            let is_remote = back.is_none_or(|route| route.kind == bits::ROUTE_UNICAST);
            // A mark may yet choose a route of another table.
            let may_lead_here = routes.has_policy && own == Some(link.index);
            if is_remote && (may_lead_here || back.is_some_and(|route| route.link == link.index)) {
                clients.extend(group.ranges());
                covered.extend([of_network(network)]);
            } else if back.is_some() {
                elsewhere.extend(group.ranges());
            }
        }
        let mut unused = elsewhere.within(covered.ranges());
        unused.extend(nobodys(family).ranges());
        Some(Self { link, address, clients, unused })
    }

    /// Only a neighbour on the link can have a packet for an address that is not the host's sent here.
    pub fn for_neighbours(&self, address: IpAddr) -> Self {
        let subnets = self.link.routable(Family::of(self.address)).map(of_network);
        Self { address, clients: self.clients.within(subnets), ..self.clone() }
    }

    /// The networks that name these clients, and whether they had to be widened to stay within `most`.
    pub fn networks(&self, clients: &Numbers, most: usize) -> (Vec<Network>, bool) {
        let family = Family::of(self.address);
        let mut others = Numbers::from(0..=Bytes::largest(family.address_bytes()));
        others.remove(clients.ranges().chain(self.unused.ranges()));
        let whole = 8 * family.address_bytes() as u8;
        let within = |longest: u8| Some((clients.networks(family, &others, longest, most)?, longest < whole));
        (0..=whole).rev().step_by(8).find_map(within).unwrap_or_default()
    }
}
