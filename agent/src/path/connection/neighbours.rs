//! What is at the other end of a link.

use std::net::IpAddr;

use crate::model::ruleset::Family;
use crate::model::stack::{HOST, Link, LinkKind, Node, RouteQuery, StackId, is_routable, stranger};

pub fn default_link(node: &dyn Node, family: Family) -> Option<&Link> {
    node.stack(HOST).link(node.route(HOST, stranger(family), RouteQuery::default()).ok()?.link)
}

/// What has an address on a link.
#[derive(Clone, Copy, PartialEq)]
pub enum Neighbour<'a> {
    /// The namespace behind this veth, which is the link itself or a port of it.
    Behind(&'a Link),
    OtherMachine,
    Nobody,
    Unclear,
}

/// A container that has handed its address to a virtual machine keeps a link-local one.
fn is_its_own(address: IpAddr) -> bool {
    is_routable(address) && !matches!(address, IpAddr::V4(address) if address.is_link_local())
}

pub fn neighbour<'a>(node: &'a dyn Node, id: StackId, link: &'a Link, address: IpAddr) -> Neighbour<'a> {
    let behind = |veth: &'a Link| match node.addresses_behind(id, veth) {
        _ if veth.kind == LinkKind::Dummy || !veth.is_running => Neighbour::Nobody,
        _ if veth.kind == LinkKind::Switch => Neighbour::Unclear,
        _ if veth.kind != LinkKind::Veth => Neighbour::OtherMachine,
        Some(addresses) if addresses.contains(&address) => Neighbour::Behind(veth),
        // A sandbox with a stack of its own shows no address, and neither does a bare switch.
        Some(addresses) if addresses.iter().copied().any(is_its_own) => Neighbour::Nobody,
        _ => Neighbour::Unclear,
    };
    let is_port = |port: &&Link| port.bridge == Some(link.index) && link.is_running;
    let exits: Vec<&Link> = match link.kind {
        LinkKind::Bridge => node.stack(id).links.iter().filter(is_port).collect(),
        _ => vec![link],
    };
    let mut best = Neighbour::Nobody;
    for exit in &exits {
        match behind(exit) {
            found @ Neighbour::Behind(_) => return found,
            Neighbour::Nobody => {}
            Neighbour::OtherMachine if best == Neighbour::Unclear => {}
            other => best = other,
        }
    }
    let may_answer = |exit: &Link| exit.is_running && node.may_answer_behind(id, link, exit, address);
    if best == Neighbour::Nobody && exits.into_iter().any(may_answer) { Neighbour::Unclear } else { best }
}
