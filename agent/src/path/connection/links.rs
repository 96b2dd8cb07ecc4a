//! A packet's way from one namespace to the next, over veths and bridges.

use std::net::IpAddr;

use super::branch::Branch;
use super::clients::leads_outside;
use super::ending::{Forked, Obstacle, Reached, Step, Unsettled};
use super::neighbours::{Neighbour, default_link, neighbour};
use super::packet::{Leg, Tracking};
use super::place::Place;
use super::{Client, Walk};
use crate::model::PathOutcome;
use crate::model::ruleset::{Doubt, Family, Rejection, Stage};
use crate::model::stack::{HOST, Link, LinkKind, StackId};

fn next_hop(branch: &Branch) -> IpAddr {
    branch.state.route.and_then(|route| route.gateway).unwrap_or(branch.state.packet.flow.destination.ip())
}

fn of_bridge<'a>(
    stack: StackId,
    stage: Stage,
    came_in: Option<&'a Link>,
    goes_out: Option<&'a Link>,
) -> Place<'a> {
    Place { is_of_bridge: true, ..Place::new(stack, stage, came_in, goes_out) }
}

impl<'a> Walk<'a, '_> {
    /// Gives the branches that pass all these hooks.
    fn hooks(&mut self, places: &[Place<'a>], branch: Branch<'a>) -> Vec<Branch<'a>> {
        let mut branches = vec![branch];
        for place in places {
            branches = branches.into_iter().flat_map(|branch| self.hook(*place, branch)).collect();
        }
        branches
    }

    pub(super) fn transmit(&mut self, stack: StackId, link: &'a Link, branch: Branch<'a>) {
        for branch in self.hook(Place::new(stack, Stage::Egress, None, Some(link)), branch) {
            self.put_on(stack, link, branch);
        }
    }

    fn put_on(&mut self, stack: StackId, link: &'a Link, branch: Branch<'a>) {
        let packet = branch.state.packet;
        let address = next_hop(&branch);
        let is_clients_link = stack == HOST
            && matches!(branch.question.client, Client::Remote { link: own, .. } if own == link.index);
        let to = packet.flow.destination.ip();
        let is_for_client = to == branch.dialled.source.ip() && !packet.leg.is_clients();
        if is_clients_link && is_for_client {
            return self.client_gets(branch);
        } else if link.kind == LinkKind::Loopback {
            return self.arrive(stack, link, address, branch);
        }
        let is_uplink =
            is_clients_link || (stack == HOST && default_link(self.node, packet.family()) == Some(link));
        // A namespace's way out is to the host, which may answer for an address that it does not have.
        let leads_home = stack != HOST && link.kind == LinkKind::Veth && link.is_running;
        // A namespace that stands for the outside may have a second link to the host.
        let leads_to_client = || {
            matches!(branch.question.client, Client::Remote { .. })
                && leads_outside(self.node, link)
                && self.node.addresses_behind(HOST, link).is_some_and(|all| all.contains(&to))
        };
        let found = match () {
            _ if leads_home => Neighbour::Behind(link),
            _ if is_uplink && link.kind != LinkKind::Bridge => Neighbour::OtherMachine,
            _ if is_for_client && stack == HOST && link.kind == LinkKind::Veth && leads_to_client() => {
                Neighbour::OtherMachine
            }
            _ => neighbour(self.node, stack, link, address),
        };
        match found {
            Neighbour::Behind(veth) if veth == link => self.cross(stack, veth, address, branch),
            Neighbour::Behind(port) => {
                let places = [Stage::Output, Stage::Postrouting]
                    .map(|stage| of_bridge(stack, stage, None, Some(port)));
                for branch in self.hooks(&places, branch) {
                    self.cross(stack, port, address, branch);
                }
            }
            absent => {
                self.find_nobody(Place::new(stack, Stage::Forward, None, Some(link)), absent, address, branch)
            }
        }
    }

    /// `place` has the link on which no namespace in sight has the address.
    fn find_nobody(&mut self, place: Place<'a>, found: Neighbour, address: IpAddr, branch: Branch<'a>) {
        let Some(link) = place.goes_out else { return };
        let stack = place.stack;
        match found {
            Neighbour::OtherMachine if branch.state.packet.leg.is_clients() => self.leave(branch, Some(link)),
            Neighbour::OtherMachine => self.endings.push(branch.unsettled(Unsettled::OtherWayBack(link))),
            Neighbour::Nobody => {
                let others =
                    self.node.stack(stack).links.iter().filter(|it| it.bridge.is_none() && *it != link);
                let mut near = others.filter(|it| it.addresses.iter().any(|own| own.contains(address)));
                let found_on =
                    near.find(|it| matches!(neighbour(self.node, stack, it, address), Neighbour::Behind(_)));
                // The kernel gives up after some seconds, and says so. A dummy link asks nobody.
                let rejection = (link.kind != LinkKind::Dummy).then_some(Rejection::HOST);
                self.stop(place, branch, Obstacle::NobodyThere { stack, link, address, found_on }, rejection);
            }
            _ => self.endings.push(branch.unsettled(Unsettled::OutOfSight { link, address })),
        }
    }

    /// The packet goes to another machine.
    pub(super) fn leave(&mut self, mut branch: Branch<'a>, link: Option<&'a Link>) {
        if branch.state.packet.sender().is_loopback() {
            return self.lost(branch, Obstacle::Martian { stack: HOST, link });
        }
        link.into_iter().for_each(|link| branch.note(Step::Leaves(link)));
        branch.reached =
            Some(Reached { stack: None, address: branch.state.packet.flow.destination, server: None });
        self.succeed(branch, PathOutcome::Forwarded);
    }

    /// The mark and the conntrack entry stay behind.
    fn cross(&mut self, stack: StackId, veth: &'a Link, address: IpAddr, mut branch: Branch<'a>) {
        let other = self.node.stack_behind(stack, veth);
        let end = other
            .zip(veth.peer)
            .and_then(|(other, peer)| Some((other, self.node.stack(other).link(peer.index)?)));
        let Some((other, link)) = end else {
            return self.endings.push(branch.unsettled(Unsettled::OutOfSight { link: veth, address }));
        };
        let packet = &mut branch.state.packet;
        packet.tracking = Tracking::Invalid;
        packet.is_balanced = false;
        if other != stack {
            packet.mark = Some(0);
        }
        if packet.leg == Leg::Request && other != HOST {
            branch.reached =
                Some(Reached { stack: Some(other), address: packet.flow.destination, server: None });
        }
        let is_blind = self.node.stack(stack).is_closed;
        let is_ipv6_loopback = |it: IpAddr| it.is_loopback() && Family::of(it) == Family::V6;
        match () {
            _ if is_ipv6_loopback(branch.state.packet.sender()) => {
                self.lost(branch, Obstacle::Martian { stack: other, link: Some(link) })
            }
            _ if is_blind => self.arrive(other, link, self.guess_next_hop(other, link, address), branch),
            _ => self.arrive(other, link, address, branch),
        }
    }

    /// For a namespace whose routes cannot be read: its own subnet is on the link, and the rest behind the bridge.
    fn guess_next_hop(&self, id: StackId, port: &Link, address: IpAddr) -> IpAddr {
        let bridge = port.bridge.and_then(|index| self.node.stack(id).link(index));
        let own = bridge.and_then(|bridge| bridge.routable(Family::of(address)).next());
        own.filter(|own| !own.contains(address)).map_or(address, |own| own.address)
    }

    pub(super) fn come_from_outside(&mut self, link: &'a Link, branch: Branch<'a>) {
        let ports = self.node.stack(HOST).links.iter().filter(|port| port.bridge == Some(link.index));
        let port = match neighbour(self.node, HOST, link, branch.dialled.source.ip()) {
            Neighbour::Behind(port) => Some(port),
            _ => ports.min_by_key(|port| port.kind == LinkKind::Veth),
        };
        let own = link.addresses.first().map_or(branch.dialled.destination.ip(), |own| own.address);
        self.arrive(HOST, port.unwrap_or(link), own, branch);
    }

    /// A frame for whoever has `address` comes in on a link.
    fn arrive(&mut self, stack: StackId, link: &'a Link, address: IpAddr, branch: Branch<'a>) {
        let Some(mut branch) = self.enter(stack, branch) else { return };
        branch.state.route = None;
        if link.has_xdp && branch.state.packet.leg == Leg::Request {
            let dropped = branch.forked(Forked::Xdp(link), Doubt::Program, 0);
            self.endings.push(dropped.ended(PathOutcome::Dropped, None));
            branch = branch.forked(Forked::Xdp(link), Doubt::Program, 1);
        }
        let bridge = link.bridge.and_then(|index| self.node.stack(stack).link(index));
        for branch in self.hook(Place::new(stack, Stage::Ingress, Some(link), None), branch) {
            match bridge {
                Some(bridge) => self.switch(stack, bridge, link, address, branch),
                None => self.receive(stack, link, branch),
            }
        }
    }

    fn switch(
        &mut self,
        stack: StackId,
        bridge: &'a Link,
        port: &'a Link,
        address: IpAddr,
        branch: Branch<'a>,
    ) {
        let first = of_bridge(stack, Stage::Prerouting, Some(port), None);
        let is_for_here = self.node.stack(stack).link_with(address).is_some();
        let way_up =
            [Place { stage: Stage::Input, ..first }, Place::new(stack, Stage::Ingress, Some(bridge), None)];
        for branch in self.hook(first, branch) {
            if bridge.filtered.contains(&branch.state.packet.family()) {
                // br_netfilter runs IP's prerouting hook before the bridge decides where the frame goes.
                let before = branch.state.packet.flow.destination.ip();
                for mut branch in self.hook(Place::new(stack, Stage::Prerouting, Some(bridge), None), branch)
                {
                    let is_redirected = branch.state.packet.flow.destination.ip() != before;
                    if is_redirected && self.stays_on(stack, bridge, &mut branch) {
                        self.forward_frame(stack, bridge, port, next_hop(&branch), branch);
                    } else if is_redirected || is_for_here {
                        self.hooks(&way_up, branch)
                            .into_iter()
                            .for_each(|it| self.route_in(stack, bridge, it));
                    } else {
                        self.forward_frame(stack, bridge, port, address, branch);
                    }
                }
            } else if is_for_here {
                self.hooks(&way_up, branch).into_iter().for_each(|it| self.receive(stack, bridge, it));
            } else {
                self.forward_frame(stack, bridge, port, address, branch);
            }
        }
    }

    fn forward_frame(
        &mut self,
        stack: StackId,
        bridge: &'a Link,
        port: &'a Link,
        address: IpAddr,
        branch: Branch<'a>,
    ) {
        let through_ip =
            |stage: Stage| Place { is_bridged: true, ..Place::new(stack, stage, Some(bridge), Some(bridge)) };
        let out = match neighbour(self.node, stack, bridge, address) {
            Neighbour::Behind(out) if out != port || port.is_hairpin => out,
            // A bridge that listens to everything takes a copy, and routes that.
            Neighbour::Behind(_) if bridge.is_promiscuous => return self.route_in(stack, bridge, branch),
            Neighbour::Behind(_) => return self.lost(branch, Obstacle::NoHairpin { port }),
            absent => return self.find_nobody(through_ip(Stage::Forward), absent, address, branch),
        };
        let mut places = Vec::new();
        for stage in [Stage::Forward, Stage::Postrouting] {
            places.push(of_bridge(stack, stage, Some(port), Some(out)));
            places.extend(bridge.filtered.contains(&branch.state.packet.family()).then(|| through_ip(stage)));
        }
        for branch in self.hooks(&places, branch) {
            self.cross(stack, out, address, branch);
        }
    }
}
