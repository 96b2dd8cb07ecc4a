//! Conntrack, and the NAT that it carries out.

use std::net::SocketAddr;

use super::branch::{Connection, State};
use super::packet::{Leg, Tracking};
use crate::model::Protocol;
use crate::model::ruleset::{End, bits};
use crate::model::stack::StackId;

impl State<'_> {
    pub fn connection(&self) -> Option<&Connection> {
        let Tracking::Of { connection, .. } = self.packet.tracking else { return None };
        self.connections.get(connection)
    }

    pub fn connection_mut(&mut self) -> Option<&mut Connection> {
        let Tracking::Of { connection, .. } = self.packet.tracking else { return None };
        self.connections.get_mut(connection)
    }

    /// Says whether the packet has begun a connection. One that comes back over loopback is not seen again.
    pub fn track(&mut self, stack: StackId) -> bool {
        let packet = &mut self.packet;
        if packet.tracking != Tracking::Invalid {
            return false;
        }
        let is_tcp = packet.protocol == Protocol::Tcp;
        let found = self.connections.iter_mut().enumerate().find(|(_, it)| {
            it.stack == stack
                && it.has(bits::STATUS_CONFIRMED)
                && [it.original, it.reply].contains(&packet.flow)
        });
        let Some((connection, known)) = found else {
            // Of TCP, only a SYN or a bare ACK can begin one.
            if !(packet.leg.is_clients() || (packet.leg == Leg::Reply && !is_tcp)) {
                return false;
            }
            packet.tracking =
                Tracking::Of { connection: self.connections.len(), is_reply: false, state: bits::STATE_NEW };
            let original = packet.flow;
            let reply = original.reversed();
            self.connections.push(Connection {
                stack,
                original,
                reply,
                status: 0,
                mark: Some(0),
                is_bound: [false; 2],
            });
            return true;
        };
        let is_reply = known.original != packet.flow;
        let has_reply = known.has(bits::STATUS_SEEN_REPLY);
        let state = match packet.leg {
            Leg::Error { .. } => bits::STATE_RELATED,
            _ if is_reply => bits::STATE_ESTABLISHED,
            Leg::Ack if !has_reply => return false,
            _ if has_reply => bits::STATE_ESTABLISHED,
            _ => bits::STATE_NEW,
        };
        known.status |= match packet.leg {
            Leg::Error { .. } => 0,
            Leg::Ack => bits::STATUS_ASSURED,
            _ if is_reply => bits::STATUS_SEEN_REPLY,
            _ => 0,
        };
        packet.tracking = Tracking::Of { connection, is_reply, state };
        false
    }

    /// The end of the last hook keeps a connection. One whose first packet is dropped is forgotten.
    pub fn confirm(&mut self) {
        if let Tracking::Of { state: bits::STATE_NEW, .. } = self.packet.tracking
            && let Some(connection) = self.connection_mut()
        {
            connection.status |= bits::STATUS_CONFIRMED;
        }
    }

    /// Whether the NAT chains are yet to see this connection.
    pub fn is_unbound(&self, end: End) -> bool {
        matches!(self.packet.tracking, Tracking::Of { state: bits::STATE_NEW, .. })
            && self.connection().is_some_and(|it| !it.is_bound[end as usize])
    }

    /// Without an address, that end stays as it is.
    pub fn bind(&mut self, end: End, to: Option<SocketAddr>) {
        let Some(connection) = self.connection_mut() else { return };
        connection.is_bound[end as usize] = true;
        let (own, status) = match end {
            End::Source => (&mut connection.reply.destination, bits::STATUS_SNAT),
            End::Destination => (&mut connection.reply.source, bits::STATUS_DNAT),
        };
        if let Some(to) = to.filter(|to| to != own) {
            *own = to;
            connection.status |= status;
        }
    }

    /// Rewrites one end of the packet as its connection is bound. A reply has the other end's NAT undone.
    pub fn translate(&mut self, end: End) {
        let Tracking::Of { is_reply, .. } = self.packet.tracking else { return };
        let Some(&connection) = self.connection() else { return };
        let wanted = if is_reply { connection.original } else { connection.reply }.reversed();
        let status = if (end == End::Source) != is_reply { bits::STATUS_SNAT } else { bits::STATUS_DNAT };
        match end {
            _ if !connection.has(status) => {}
            End::Source => self.packet.set_source(wanted.source),
            End::Destination => self.packet.flow.destination = wanted.destination,
        }
    }
}
