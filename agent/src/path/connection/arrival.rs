//! The ends of the connection: the listener, whoever has that, and the client.

use std::net::SocketAddr;

use super::branch::Branch;
use super::ending::{Forked, Obstacle, Reached, Step, Unsettled};
use super::packet::Leg;
use super::place::Place;
use super::{Client, Walk};
use crate::model::ruleset::{ChainKind, Doubt, Family, Rejection};
use crate::model::stack::{Duty, HOST, Link, LinkKind, Listener, Server, Stack, StackId};
use crate::model::{PathOutcome, Protocol};

/// The sockets that the kernel would choose from: the exact address before the wildcard, one that is bound to
/// the link before one that is not, and IPv4's own before one for both families.
fn listeners<'a>(
    stack: &'a Stack,
    protocol: Protocol,
    address: SocketAddr,
    link: Option<&Link>,
) -> Vec<&'a Listener> {
    let score = |it: &Listener| {
        let own = it.address.ip();
        let is_for_family =
            own.is_ipv4() == address.is_ipv4() || (own.is_ipv6() && it.is_ipv6_only != Some(true));
        let is_for_link = it.link.is_none_or(|index| {
            let looped =
                link.filter(|link| link.kind == LinkKind::Loopback).and(stack.link_with(address.ip()));
            looped.or(link).is_some_and(|link| link.index == index)
        });
        let takes_it = it.protocol == protocol
            && it.address.port() == address.port()
            && (own == address.ip() || (own.is_unspecified() && is_for_family));
        (takes_it && is_for_link).then_some((own == address.ip(), it.link.is_some(), own.is_ipv4()))
    };
    let best = stack.listeners.iter().filter_map(score).max();
    stack.listeners.iter().filter(|it| best.is_some() && score(it) == best).collect()
}

fn is_full(listener: &Listener) -> bool {
    listener.protocol == Protocol::Tcp && listener.backlog.is_some_and(|backlog| listener.waiting > backlog)
}

impl<'a> Walk<'a, '_> {
    /// The packet has passed the input hook.
    pub(super) fn deliver(&mut self, place: Place<'a>, mut branch: Branch<'a>) {
        let packet = branch.state.packet;
        let is_clients =
            matches!(branch.question.client, Client::Local { stack, .. } if stack == place.stack);
        match packet.leg {
            _ if self.manner.is_for_a_daemon => self.succeed(branch, PathOutcome::Served),
            Leg::Request => {
                for (mut branch, listener) in
                    self.choose(place.stack, packet.flow.destination, place.came_in, branch)
                {
                    let address = packet.flow.destination;
                    match listener {
                        None if packet.protocol == Protocol::Tcp => {
                            self.stop(
                                place,
                                branch,
                                Obstacle::NoListener { stack: place.stack, address },
                                Some(Rejection::Reset),
                            );
                        }
                        None => self.stop(
                            place,
                            branch,
                            Obstacle::NoListener { stack: place.stack, address },
                            Some(Rejection::PORT),
                        ),
                        Some(listener) if is_full(listener) => self.overflow(branch, listener),
                        Some(_) => {
                            branch.accepted = Some(packet.flow);
                            branch.start_packet(packet.flow.reversed(), Leg::Reply);
                            self.send(place.stack, branch);
                        }
                    }
                }
            }
            Leg::Ack if branch.accepted == Some(packet.flow) => self.serve(branch),
            // Nothing knows of this connection here.
            Leg::Ack => {
                branch.reached = None;
                self.stop(
                    place,
                    branch,
                    Obstacle::Untranslated { flow: packet.flow, bridge: None },
                    Some(Rejection::Reset),
                );
            }
            _ if is_clients => self.client_gets(branch),
            _ => self.lost(branch, Obstacle::Untranslated { flow: packet.flow, bridge: None }),
        }
    }

    /// The listener's accept queue has no room.
    fn overflow(&mut self, branch: Branch<'a>, listener: &Listener) {
        let server = branch.reached.as_ref().and_then(|reached| reached.server.as_ref());
        // Nobody accepts on a socket that only reserves the port, so its queue is not the cause.
        let obstacle = match server.map(|server| server.duty) {
            Some(Duty::Reserves) => Obstacle::Reserved,
            _ => Obstacle::QueueFull(*listener),
        };
        self.lost(branch, obstacle);
    }

    /// A branch for each way in which the listeners may take a connection.
    fn choose(
        &self,
        id: StackId,
        address: SocketAddr,
        link: Option<&Link>,
        branch: Branch<'a>,
    ) -> Vec<(Branch<'a>, Option<&'a Listener>)> {
        if let Some(alike) = self.manner.alike {
            let all =
                self.node.stack(id).listeners.iter().filter(|it| it.protocol == branch.question.protocol);
            alike.split_by_each_port(address.port(), all.map(|it| it.address.port()));
        }
        let mut found = listeners(self.node.stack(id), branch.question.protocol, address, link);
        found.sort_by_key(|listener| is_full(listener));
        found.dedup_by_key(|listener| is_full(listener));
        let (ways, what, doubt) = match found[..] {
            [] => (vec![None], Forked::Listener, Doubt::Chance),
            [one] if address.is_ipv4() && one.address.is_ipv6() && one.is_ipv6_only.is_none() => {
                (vec![Some(one), None], Forked::DualStack, Doubt::Unread)
            }
            _ => (found.into_iter().map(Some).collect(), Forked::Listener, Doubt::Chance),
        };
        let follow = |(way, listener): (usize, &Option<&'a Listener>)| {
            let mut branch =
                if ways.len() > 1 { branch.forked(what.clone(), doubt, way) } else { branch.clone() };
            let server = listener.map(|listener| self.node.server(id, listener));
            branch.reached = Some(Reached { stack: Some(id), address, server });
            (branch, *listener)
        };
        ways.iter().enumerate().map(follow).collect()
    }

    /// A packet has come back to whoever has dialled.
    pub(super) fn client_gets(&mut self, mut branch: Branch<'a>) {
        let packet = branch.state.packet;
        let is_udp = packet.protocol == Protocol::Udp;
        if packet.flow != branch.dialled.reversed() {
            let links = &self.node.stack(HOST).links;
            let is_between = |link: &&Link| {
                let has = |address: SocketAddr| link.addresses.iter().any(|own| own.contains(address.ip()));
                link.kind == LinkKind::Bridge
                    && link.filtered.is_empty()
                    && has(packet.flow.source)
                    && has(packet.flow.destination)
            };
            return self.lost(
                branch,
                Obstacle::Untranslated { flow: packet.flow, bridge: links.iter().find(is_between) },
            );
        }
        // A UDP client is not told that a network or a host is unreachable, since that may pass.
        let is_passing = match packet.leg {
            Leg::Error { code, .. } if packet.family() == Family::V4 => matches!(code, 0 | 1),
            Leg::Error { code, .. } => matches!(code, 0 | 3),
            _ => false,
        };
        match branch.refusal.take() {
            Some(obstacle) if is_udp && is_passing => self.lost(branch, obstacle),
            Some(obstacle) => self.refused(branch, obstacle),
            None if is_udp => self.serve(branch),
            None => self.send_clients(branch, Leg::Ack),
        }
    }

    /// The kernel has done its part, and the rest is up to whoever has the socket.
    fn serve(&mut self, mut branch: Branch<'a>) {
        let Some(Reached { stack: Some(stack), server: Some(server), .. }) = branch.reached.clone() else {
            return;
        };
        match server.duty {
            Duty::Reserves => self.lost(branch, Obstacle::Reserved),
            _ if server.pause.is_some() => self.lost(branch, Obstacle::Paused),
            Duty::Serves => self.succeed(branch, PathOutcome::Served),
            Duty::Hidden => self.endings.push(branch.unsettled(Unsettled::Relay)),
            Duty::Proxies(to) => {
                branch.steps.push(Step::Relayed { by: server, to });
                self.dial(branch.relayed(stack, to));
            }
            Duty::Carries { stack, port, keeps_family } => {
                self.carry(branch, server, (stack, port), keeps_family)
            }
        }
    }

    /// A rootless engine's helper connects to the container's own address, from within its namespace.
    fn carry(&mut self, mut branch: Branch<'a>, by: Server, (id, port): (StackId, u16), keeps_family: bool) {
        let stack = self.node.stack(id);
        let own = |family: Family| {
            stack.links.iter().flat_map(|link| link.routable(family)).next().map(|own| own.address)
        };
        let family = Family::of(branch.question.destination.ip());
        let address = match keeps_family {
            true => own(family).unwrap_or(family.loopback()),
            false => own(Family::V4).or(own(Family::V6)).unwrap_or(Family::V4.loopback()),
        };
        let to = SocketAddr::new(address, port);
        // Whether pasta takes the host's loopback to the container's depends on its version.
        let has_loopback =
            !listeners(stack, branch.question.protocol, SocketAddr::new(family.loopback(), port), None)
                .is_empty();
        let is_spliced = keeps_family && branch.dialled.source.ip().is_loopback() && has_loopback;
        let filters = stack.rules.tables.iter().any(|table| {
            table
                .hooks
                .iter()
                .any(|it| it.kind != ChainKind::Nat && (it.drops || !table.entries(&it.chain).is_empty()))
        });
        branch.steps.push(Step::Relayed { by, to });
        let Some(branch) = self.enter(id, branch.relayed(id, to)) else { return };
        for (branch, listener) in self.choose(id, to, None, branch) {
            match listener {
                None if is_spliced => self.endings.push(branch.unsettled(Unsettled::Relay)),
                None => self.refused(branch, Obstacle::NoListener { stack: id, address: to }),
                Some(listener) if is_full(listener) => self.overflow(branch, listener),
                // Each helper comes in by a way of its own, so its packets cannot be held against the rules.
                Some(_) if filters => self.endings.push(branch.unsettled(Unsettled::Relay)),
                Some(_) => self.serve(branch),
            }
        }
    }

    pub(super) fn succeed(&mut self, branch: Branch<'a>, outcome: PathOutcome) {
        self.endings.push(match branch.closed {
            Some(stack) => branch.unsettled(Unsettled::Closed(stack)),
            None => branch.ended(outcome, None),
        });
    }
}
