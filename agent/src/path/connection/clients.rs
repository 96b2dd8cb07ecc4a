//! Where a client is, and which address of the host's it dials.

use std::net::IpAddr;

use super::Client;
use super::neighbours::{Neighbour, default_link, neighbour};
use crate::model::ruleset::{Bytes, Family, Network, bits};
use crate::model::stack::{HOST, Link, LinkKind, Node, RouteQuery, stranger};

/// Whether other machines may be on a link of the host's.
pub fn leads_outside(node: &dyn Node, link: &Link) -> bool {
    let mut ports = node.stack(HOST).links.iter().filter(|port| port.bridge == Some(link.index));
    let is_uplink = || Family::ALL.into_iter().any(|family| default_link(node, family) == Some(link));
    match link.kind {
        _ if !link.is_running => false,
        LinkKind::Other | LinkKind::Switch => true,
        LinkKind::Loopback | LinkKind::Dummy => false,
        LinkKind::Bridge => is_uplink() || ports.any(|port| port.kind == LinkKind::Other),
        LinkKind::Veth => {
            is_uplink() || node.stack_behind(HOST, link).is_none_or(|id| node.stack(id).owner.is_none())
        }
    }
}

/// A client outside, and the address of the link that it comes in on. Where no default route leads out, it is
/// a neighbour on the link that is most like an uplink.
pub fn outside(node: &dyn Node, family: Family) -> Option<(Client, IpAddr)> {
    if let Some(link) = default_link(node, family)
        && let Some(own) = link.routable(family).next()
    {
        return Some((Client::Remote { address: stranger(family), link: link.index }, own.address));
    }
    let has_room = |own: &Network| usize::from(own.prefix) + 2 <= 8 * family.address_bytes();
    let links = node
        .stack(HOST)
        .links
        .iter()
        .filter(|link| link.is_running && link.routable(family).any(|it| has_room(&it)));
    let uplink = Family::ALL.into_iter().find_map(|family| default_link(node, family));
    let rank = |link: &Link| match link.kind {
        _ if Some(link) == uplink => Some(0),
        LinkKind::Other => Some(1),
        LinkKind::Veth if leads_outside(node, link) => Some(2),
        _ => None,
    };
    let (_, link) = links.filter_map(|link| Some((rank(link)?, link))).min_by_key(|(rank, _)| *rank)?;
    let own = link.routable(family).find(has_room)?;
    let host_bits = 8 * family.address_bytes() as u32 - u32::from(own.prefix);
    let bytes = Bytes::address(own.address);
    let first = bytes.number.checked_shr(host_bits).unwrap_or(0).checked_shl(host_bits).unwrap_or(0) + 1;
    let number = if first == bytes.number { first + 1 } else { first };
    let address = family.address(&Bytes { number, ..bytes }.to_vec())?;
    Some((Client::Remote { address, link: link.index }, own.address))
}

/// The client that has this address, and the host's address that is nearest to it. `dialled` is the one that
/// it was said to dial.
pub fn at(node: &dyn Node, address: IpAddr, dialled: Option<IpAddr>) -> Option<(Client, IpAddr)> {
    let family = Family::of(address);
    let host = node.stack(HOST);
    let route = node.route(HOST, address, RouteQuery::default()).ok();
    if route.is_some_and(|route| route.kind == bits::ROUTE_LOCAL) {
        return Some((Client::Local { stack: HOST, address: Some(address) }, address));
    }
    let routed = route.and_then(|route| Some((host.link(route.link)?, route.gateway.unwrap_or(address))));
    let other =
        dialled.and_then(|dialled| host.link_with(dialled)).filter(|link| link.kind != LinkKind::Loopback);
    let other = other.or_else(|| match outside(node, family)? {
        (Client::Remote { link, .. }, _) => host.link(link),
        _ => None,
    });
    let link = match routed.map(|(link, next_hop)| (link, neighbour(node, HOST, link, next_hop))) {
        Some((link, Neighbour::Behind(veth)))
            if route.is_some_and(|route| route.gateway.is_none())
                && let Some(stack) =
                    node.stack_behind(HOST, veth).filter(|id| node.stack(*id).owner.is_some()) =>
        {
            let own = link.routable(family).next().map(|own| own.address).or(route?.source)?;
            return Some((Client::Local { stack, address: Some(address) }, own));
        }
        // A network of an engine's may have taken the client's subnet. The client is not on it for that.
        Some((link, Neighbour::Nobody)) if link.kind != LinkKind::Veth => other.unwrap_or(link),
        Some((link, _)) => link,
        None => other?,
    };
    let nearest = link.routable(family).find(|own| own.contains(address)).or(link.routable(family).next());
    let own = nearest.map(|own| own.address).or(route.and_then(|route| route.source)).or(dialled)?;
    Some((Client::Remote { address, link: link.index }, own))
}
