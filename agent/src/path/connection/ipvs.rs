//! IPVS, which kube-proxy and Swarm use to choose a backend.

use std::net::SocketAddr;

use super::Walk;
use super::branch::{Balanced, Branch};
use super::ending::{Forked, Obstacle, Step};
use super::packet::{Leg, Tracking};
use super::place::{Exit, Exits, Place};
use crate::model::ruleset::{Doubt, Rejection, bits};
use crate::model::stack::{RealServer, ServiceKey};

impl<'a> Walk<'a, '_> {
    pub(super) fn balance(
        &self,
        place: &Place<'a>,
        branch: Branch<'a>,
        exits: &mut Exits<'a>,
    ) -> Vec<Branch<'a>> {
        let packet = branch.state.packet;
        let service = packet.flow.destination;
        let chosen = branch.state.balanced.iter().find(|it| it.stack == place.stack && it.service == service);
        let keys = [
            ServiceKey::Mark(packet.mark.unwrap_or(0)),
            ServiceKey::Address(packet.protocol, service),
            ServiceKey::Address(packet.protocol, SocketAddr::new(service.ip(), 0)),
        ];
        let services = &self.node.stack(place.stack).services;
        if let Some(alike) = self.manner.alike {
            let ports = services.iter().filter_map(|it| match it.key {
                ServiceKey::Address(_, address) if address.ip() == service.ip() => Some(address.port()),
                _ => None,
            });
            alike.split_by_each_port(service.port(), ports);
        }
        let backends = match (packet.leg, chosen) {
            _ if packet.is_balanced => return vec![branch],
            (Leg::Ack, Some(chosen)) => &[RealServer { address: chosen.backend, is_translated: true }][..],
            (Leg::Request, _)
                if let Some(found) =
                    keys.iter().find_map(|key| services.iter().find(|it| it.key == *key)) =>
            {
                &found.backends
            }
            _ => return vec![branch],
        };
        if backends.is_empty() {
            exits.add(branch, Exit::Stopped(Obstacle::NoBackend { service }, Some(Rejection::PORT)));
            return Vec::new();
        }
        let fork = |(way, backend): (usize, &RealServer)| {
            let branch = if backends.len() > 1 {
                branch.forked(Forked::Backend, Doubt::Chance, way)
            } else {
                branch.clone()
            };
            self.hand_to(place, *backend, branch, exits)
        };
        backends.iter().take(super::MAX_BRANCHES + 1).enumerate().filter_map(fork).collect()
    }

    /// Gives the branch back if the backend is in this namespace, since the packet then goes on its way.
    fn hand_to(
        &self,
        place: &Place<'a>,
        server: RealServer,
        mut branch: Branch<'a>,
        exits: &mut Exits<'a>,
    ) -> Option<Branch<'a>> {
        let stack = self.node.stack(place.stack);
        let service = branch.state.packet.flow.destination;
        let backend = SocketAddr::new(
            server.address.ip(),
            if server.address.port() == 0 { service } else { server.address }.port(),
        );
        let is_here = backend.ip().is_loopback() || stack.link_with(backend.ip()).is_some();
        branch.note(Step::Balanced { to: backend });
        let state = &mut branch.state;
        state.packet.is_balanced = true;
        if server.is_translated && backend.is_ipv4() == service.is_ipv4() {
            state.packet.flow.destination = backend;
            state.balanced.push(Balanced { stack: place.stack, service, backend });
        } else if !is_here {
            state.packet.flow.destination = backend;
            exits.add(branch, Exit::HandedOn);
            return None;
        }
        if !stack.services_are_tracked {
            state.packet.tracking = Tracking::Untracked;
        } else if let Some(connection) =
            state.connection_mut().filter(|it| server.is_translated && !it.has(bits::STATUS_CONFIRMED))
        {
            connection.reply.source = backend;
        }
        if is_here {
            return Some(branch);
        }
        exits.add(branch, Exit::Taken);
        None
    }

    /// A backend's answer is given the service's address.
    pub(super) fn unbalance(&self, place: &Place<'a>, mut branch: Branch<'a>) -> Branch<'a> {
        let state = &mut branch.state;
        let is_its = |it: &&Balanced| it.stack == place.stack && it.backend == state.packet.flow.source;
        if let Some(&chosen) = state.balanced.iter().find(is_its).filter(|_| !state.packet.leg.is_clients()) {
            state.packet.set_source(chosen.service);
        }
        branch
    }
}
