//! Where to search for open ports.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::{Door, Search};
use crate::model::ruleset::Family;
use crate::model::stack::{HOST, Node};
use crate::model::{ClaimReport, Protocol};

/// Every port at the host's own addresses.
pub fn search_host<'a>(node: &'a dyn Node, doors: &[Door<'a>], claims: &[ClaimReport]) -> Search<'a> {
    let mut search = Search::new(node);
    for door in doors {
        for protocol in Protocol::ALL {
            let taken = claims.iter().filter(|claim| claim.protocol == protocol).map(|claim| claim.port);
            search.try_all_ports(door, protocol, taken);
        }
    }
    search
}

/// What listens at the addresses of the namespaces behind the host, and what is taken on an inner address
/// of the host's, such as 127.0.0.1.
pub fn search_neighbours<'a>(node: &'a dyn Node, doors: &[Door<'a>], claims: &[ClaimReport]) -> Search<'a> {
    let mut targets: BTreeSet<(IpAddr, u16, Protocol)> = BTreeSet::new();
    let is_inner =
        |address: IpAddr| !address.is_unspecified() && doors.iter().all(|door| door.address != address);
    for claim in claims.iter().filter(|claim| is_inner(claim.address)) {
        targets.extend(claim.ports().each().map(|port| (claim.address, port.number, port.protocol)));
    }
    let inward = node.stack(HOST).links.iter().filter(|link| doors.iter().all(|door| door.link != *link));
    for id in BTreeSet::from_iter(inward.filter_map(|link| node.stack_behind(HOST, link))) {
        let stack = node.stack(id);
        let links = stack.links.iter().filter(|_| id != HOST);
        for own in links.flat_map(|link| Family::ALL.into_iter().flat_map(|family| link.routable(family))) {
            targets.extend(stack.listeners.iter().map(|it| (own.address, it.address.port(), it.protocol)));
        }
    }
    let mut search = Search::new(node);
    for same in doors.chunk_by(|a, b| a.link == b.link && a.address.is_ipv4() == b.address.is_ipv4()) {
        for (address, port, protocol) in
            targets.iter().filter(|it| it.0.is_ipv4() == same[0].address.is_ipv4())
        {
            search.try_port(&same[0].for_neighbours(*address), *protocol, *port);
        }
    }
    search
}
