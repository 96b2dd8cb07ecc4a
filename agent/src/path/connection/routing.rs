//! A packet's way through one namespace's IP layer.

use std::net::{IpAddr, SocketAddr};

use super::alike::Variable;
use super::branch::Branch;
use super::ending::{Obstacle, Step, Unsettled};
use super::packet::{CLIENTS_PORT, Flow, Leg, Tracking};
use super::place::{Exit, Place};
use super::{Client, Walk};
use crate::model::ruleset::{Family, Rejection, Stage, bits};
use crate::model::stack::{HOST, Link, LinkKind, NoRoute, Route, RouteQuery, StackId};
use crate::model::{PathOutcome, Protocol};
use crate::profiles::firewalls::LINKS_OF_BPF_DATA_PLANES;

impl<'a> Walk<'a, '_> {
    pub(super) fn route(&self, id: StackId, to: IpAddr, query: RouteQuery) -> Result<Route, NoRoute> {
        if let Some(alike) = self.manner.alike {
            let routes = self.node.routes(id, Family::of(to)).ok_or(NoRoute::Unread)?;
            // Clients have been told apart by the host's plain routes beforehand.
            if (id != HOST || routes.has_policy) && [Some(to), query.source].contains(&Some(alike.client)) {
                routes
                    .networks
                    .iter()
                    .for_each(|(network, _)| alike.split_by_networks([*network].into_iter()));
            }
            for span in &routes.ports {
                alike.split(Variable::Port, [span.first.into()..=span.last.into()]);
            }
        }
        self.node.route(id, to, query)
    }

    /// Starts the connection that the branch asks about.
    pub(super) fn dial(&mut self, mut branch: Branch<'a>) {
        let destination = branch.question.destination;
        let source = match branch.question.client {
            Client::Remote { address, .. } | Client::Local { address: Some(address), .. } => address,
            Client::Local { stack, address: None } => {
                let query =
                    RouteQuery { flow: branch.state.packet.protocol_and_ports(), ..RouteQuery::default() };
                match self
                    .route(stack, destination.ip(), query)
                    .and_then(|it| it.source.ok_or(NoRoute::Missing))
                {
                    Ok(source) => source,
                    Err(NoRoute::Unread) => {
                        return self.endings.push(branch.unsettled(Unsettled::RoutesUnread));
                    }
                    Err(why) => {
                        return self.refused(branch, Obstacle::NoRoute { stack, to: destination.ip(), why });
                    }
                }
            }
        };
        branch.source.get_or_insert(source);
        branch.dialled = Flow { source: SocketAddr::new(source, CLIENTS_PORT), destination };
        self.send_clients(branch, Leg::Request);
    }

    pub(super) fn send_clients(&mut self, mut branch: Branch<'a>, leg: Leg) {
        branch.start_packet(branch.dialled, leg);
        match branch.question.client {
            Client::Local { stack, .. } => self.send(stack, branch),
            Client::Remote { link, .. } => match self.node.stack(HOST).link(link) {
                Some(link) => {
                    branch.note(Step::Arrives(link));
                    self.come_from_outside(link, branch);
                }
                None => self.endings.push(branch.unsettled(Unsettled::RoutesUnread)),
            },
        }
    }

    /// Gives the branch back unless its namespace cannot be followed.
    pub(super) fn enter(&mut self, id: StackId, mut branch: Branch<'a>) -> Option<Branch<'a>> {
        let stack = self.node.stack(id);
        branch.closed = branch.closed.or(stack.is_closed.then_some(id));
        branch.hops += 1;
        let unsettled = match &stack.failure {
            Some(problem) => Unsettled::Unread(problem),
            None if branch.hops > super::MAX_HOPS || self.is_spent() => Unsettled::TooMuch,
            None if stack.links.iter().any(|link| LINKS_OF_BPF_DATA_PLANES.contains(&&*link.name)) => {
                Unsettled::BpfDataPlane
            }
            None => return Some(branch),
        };
        self.endings.push(branch.unsettled(unsettled));
        None
    }

    /// A packet that the namespace itself sends.
    pub(super) fn send(&mut self, stack: StackId, branch: Branch<'a>) {
        let Some(mut branch) = self.enter(stack, branch) else { return };
        if let Err(exit) = self.route_out(stack, &mut branch) {
            return match *exit {
                Exit::Stopped(obstacle, _) if is_dialling(stack, &branch) => self.refused(branch, obstacle),
                Exit::Stopped(obstacle, _) => self.lost(branch, obstacle),
                _ => self.endings.push(branch.unsettled(Unsettled::RoutesUnread)),
            };
        }
        // The chains of this hook all see the first route's link, even after DNAT has changed it.
        let place = Place::new(stack, Stage::Output, None, self.link_of(stack, branch.state.route));
        for branch in self.hook(place, branch) {
            self.post_route(stack, None, branch);
        }
    }

    pub(super) fn route_out(&self, id: StackId, branch: &mut Branch<'a>) -> Result<(), Box<Exit<'a>>> {
        let packet = branch.state.packet;
        let to = packet.flow.destination.ip();
        let sender = packet.sender();
        let is_own = sender.is_loopback() || self.node.stack(id).link_with(sender).is_some();
        let mark = packet.mark.ok_or_else(|| Box::new(Exit::Unsettled(Unsettled::RoutesUnread)))?;
        let query = RouteQuery {
            source: is_own.then_some(sender),
            mark,
            flow: packet.protocol_and_ports(),
            ..RouteQuery::default()
        };
        let obstacle = match self.route(id, to, query) {
            Ok(route) => {
                branch.state.route = Some(route);
                return Ok(());
            }
            Err(NoRoute::Unread) => return Err(Exit::Unsettled(Unsettled::RoutesUnread).into()),
            Err(NoRoute::Discarded) if sender.is_loopback() => {
                let route = self.route(id, to, RouteQuery { source: None, ..query });
                Obstacle::Martian { stack: id, link: self.link_of(id, route.ok()) }
            }
            Err(why) => Obstacle::NoRoute { stack: id, to, why },
        };
        Err(Exit::Stopped(obstacle, None).into())
    }

    pub(super) fn link_of(&self, id: StackId, route: Option<Route>) -> Option<&'a Link> {
        let stack = self.node.stack(id);
        if route?.kind == bits::ROUTE_LOCAL { stack.loopback() } else { stack.link(route?.link) }
    }

    fn post_route(&mut self, stack: StackId, came_in: Option<&'a Link>, branch: Branch<'a>) {
        let Some(link) = self.link_of(stack, branch.state.route) else {
            return self.endings.push(branch.unsettled(Unsettled::RoutesUnread));
        };
        for branch in self.hook(Place::new(stack, Stage::Postrouting, came_in, Some(link)), branch) {
            self.transmit(stack, link, branch);
        }
    }

    /// A packet that has come in on `link`.
    pub(super) fn receive(&mut self, stack: StackId, link: &'a Link, branch: Branch<'a>) {
        for branch in self.hook(Place::new(stack, Stage::Prerouting, Some(link), None), branch) {
            if link.kind == LinkKind::Loopback {
                // It keeps the route that it was sent with.
                self.input(stack, link, branch);
            } else {
                self.route_in(stack, link, branch);
            }
        }
    }

    /// Whether br_netfilter keeps a frame on its bridge after DNAT. Only IPv4 needs forwarding for that.
    pub(super) fn stays_on(&self, stack: StackId, bridge: &Link, branch: &mut Branch<'a>) -> bool {
        let packet = branch.state.packet;
        let route = (packet.family() == Family::V6 || bridge.forwards_ipv4).then(|| {
            self.route(
                stack,
                packet.flow.destination.ip(),
                RouteQuery { mark: packet.mark.unwrap_or(0), ..RouteQuery::default() },
            )
        });
        branch.state.route = route.and_then(Result::ok);
        branch.state.route.is_some_and(|route| route.link == bridge.index && route.kind != bits::ROUTE_LOCAL)
    }

    pub(super) fn route_in(&mut self, id: StackId, link: &'a Link, mut branch: Branch<'a>) {
        let packet = branch.state.packet;
        let family = packet.family();
        let to = packet.flow.destination.ip();
        let Some(mark) = packet.mark else {
            return self.endings.push(branch.unsettled(Unsettled::RoutesUnread));
        };
        let sent = RouteQuery { mark, flow: packet.protocol_and_ports(), ..RouteQuery::default() };
        let arrived = RouteQuery { source: Some(packet.sender()), arrives_on: Some(link.index), ..sent };
        let is_for_here = self.route(id, to, sent).is_ok_and(|route| route.kind == bits::ROUTE_LOCAL);
        let forwards =
            if family == Family::V4 { link.forwards_ipv4 } else { self.node.stack(id).forwards_ipv6 };
        let off = Obstacle::NoForwarding { stack: id, link, family };
        let found = self.route(id, to, arrived);
        let found = match found {
            Ok(route) if route.kind == bits::ROUTE_LOCAL && !(to.is_loopback() && to.is_ipv6()) => {
                return self.input(id, link, branch);
            }
            _ if to.is_loopback() => {
                return self.lost(branch, Obstacle::Martian { stack: id, link: Some(link) });
            }
            _ if forwards || is_for_here => found,
            _ if self.manner.lifted.contains(&off) => self.route(id, to, sent),
            _ => return self.lost(branch, off),
        };
        let place = Place::new(id, Stage::Forward, Some(link), self.link_of(id, found.ok()));
        let (why, codes) = match found {
            Ok(route) => {
                branch.state.route = Some(route);
                for branch in self.hook(place, branch) {
                    self.post_route(id, Some(link), branch);
                }
                return;
            }
            Err(NoRoute::Unread) => return self.endings.push(branch.unsettled(Unsettled::RoutesUnread)),
            Err(NoRoute::Discarded) => {
                return self.lost(branch.clone(), self.why_discarded(id, link, &branch));
            }
            Err(why @ NoRoute::Missing) => (why, [0, 0]),
            Err(why @ NoRoute::Unreachable) => (why, [1, 0]),
            Err(why @ NoRoute::Prohibited) => (why, [13, 1]),
        };
        self.stop(
            place,
            branch,
            Obstacle::NoRoute { stack: id, to, why },
            Some(Rejection::Unreachable(codes)),
        );
    }

    /// The kernel has one error for a blackhole and for a sender that may not be on the link.
    fn why_discarded(&self, stack: StackId, link: &'a Link, branch: &Branch) -> Obstacle<'a> {
        let packet = branch.state.packet;
        let to = packet.flow.destination.ip();
        let sender = packet.sender();
        let back = self.link_of(stack, self.route(stack, sender, RouteQuery::default()).ok());
        match () {
            _ if sender.is_loopback() => Obstacle::Martian { stack, link: Some(link) },
            _ if back != Some(link) && self.route(stack, to, RouteQuery::default()).is_ok() => {
                Obstacle::ReversePath { stack, link, sender, back }
            }
            _ => Obstacle::NoRoute { stack, to, why: NoRoute::Discarded },
        }
    }

    fn input(&mut self, stack: StackId, link: &'a Link, branch: Branch<'a>) {
        let place = Place::new(stack, Stage::Input, Some(link), None);
        for branch in self.hook(place, branch) {
            self.deliver(place, branch);
        }
    }

    /// The packet goes no further. With a rejection, whoever has sent it is told.
    pub(super) fn stop(
        &mut self,
        place: Place<'a>,
        mut branch: Branch<'a>,
        obstacle: Obstacle<'a>,
        rejection: Option<Rejection>,
    ) {
        let packet = branch.state.packet;
        let is_udp = packet.protocol == Protocol::Udp;
        let is_own_hook =
            matches!(place.stage, Stage::Output | Stage::Postrouting) && place.came_in.is_none();
        // The call that sends a datagram fails, if that is dropped before it has left.
        let has_failed = matches!(
            obstacle,
            Obstacle::Filtered(_)
                | Obstacle::NoRoute { .. }
                | Obstacle::Martian { .. }
                | Obstacle::ConntrackFull(_)
        );
        if is_udp && is_own_hook && has_failed && !place.is_of_bridge && is_dialling(place.stack, &branch) {
            return self.refused(branch, obstacle);
        }
        let leg = match (packet.leg, rejection) {
            (Leg::Request | Leg::Ack, Some(Rejection::Reset)) if !is_udp => Leg::Reset,
            (Leg::Request, Some(Rejection::Unreachable(codes))) => {
                let dialled = packet.flow.destination.ip();
                let is_own =
                    dialled.is_loopback() || self.node.stack(place.stack).link_with(dialled).is_some();
                let back = self.route(place.stack, packet.sender(), RouteQuery::default());
                let sender = back.ok().and_then(|route| route.source).filter(|_| !is_own).unwrap_or(dialled);
                Leg::Error { code: codes[packet.family() as usize], sender }
            }
            _ => return self.lost(branch, obstacle),
        };
        // What a closed port answers is left for conntrack to recognise.
        let is_attached = !matches!(obstacle, Obstacle::NoListener { .. } | Obstacle::Untranslated { .. });
        // The reset for a bridged frame goes straight back, so no NAT is undone.
        let is_sent_back =
            place.stage == Stage::Ingress || place.is_of_bridge || (place.is_bridged && leg == Leg::Reset);
        branch.refusal = Some(obstacle);
        branch.start_packet(packet.flow.reversed(), leg);
        if let Tracking::Of { connection, is_reply, .. } = packet.tracking
            && is_attached
        {
            branch.state.packet.tracking =
                Tracking::Of { connection, is_reply: !is_reply, state: bits::STATE_RELATED };
        }
        match place.came_in.filter(|_| is_sent_back) {
            Some(link) => self.transmit(place.stack, link, branch),
            None => self.send(place.stack, branch),
        }
    }

    /// If it is an error that is lost, the obstacle is still what has caused that.
    pub(super) fn lost(&mut self, mut branch: Branch<'a>, obstacle: Obstacle<'a>) {
        let obstacle = branch.refusal.take().unwrap_or(obstacle);
        self.endings.push(branch.ended(PathOutcome::Dropped, Some(obstacle)));
    }

    /// A proxy hangs up on its own client, but has no way to pass on the refusal of a datagram.
    pub(super) fn refused(&mut self, branch: Branch<'a>, obstacle: Obstacle<'a>) {
        let is_unheard = branch.is_relayed && branch.question.protocol == Protocol::Udp;
        let outcome = if is_unheard { PathOutcome::Dropped } else { PathOutcome::Refused };
        self.endings.push(branch.ended(outcome, Some(obstacle)));
    }
}

/// Whether the packet is the first of a client in this namespace, as that has sent it.
fn is_dialling(id: StackId, branch: &Branch) -> bool {
    let packet = branch.state.packet;
    packet.leg == Leg::Request
        && !packet.is_balanced
        && matches!(branch.question.client, Client::Local { stack, .. } if stack == id)
}
