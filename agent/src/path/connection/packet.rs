//! One packet of the connection.

use std::net::{IpAddr, SocketAddr};

use crate::model::Protocol;
use crate::model::ruleset::{Family, Layer};

/// Stands for the port that the client's kernel picks, which is one from 32768 up.
pub const CLIENTS_PORT: u16 = 0;
const EPHEMERAL: u16 = 0x8000;
const ANY: Byte = Byte { bits: 0, free: 0xff };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

impl Flow {
    pub fn reversed(self) -> Self {
        Self { source: self.destination, destination: self.source }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leg {
    /// A SYN, or the first datagram.
    Request,
    Reply,
    Ack,
    Reset,
    /// ICMP's "destination unreachable". Its flow is that of a reply to the packet that it quotes.
    Error {
        code: u8,
        sender: IpAddr,
    },
}

impl Leg {
    pub fn is_clients(self) -> bool {
        matches!(self, Self::Request | Self::Ack)
    }
}

/// What conntrack has made of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracking {
    /// Also before conntrack has seen it.
    Invalid,
    Untracked,
    Of {
        connection: usize,
        is_reply: bool,
        state: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    pub protocol: Protocol,
    pub flow: Flow,
    pub leg: Leg,
    /// `None` once a rule has set it to what cannot be told.
    pub mark: Option<u32>,
    pub tracking: Tracking,
    /// IPVS has chosen where it goes.
    pub is_balanced: bool,
}

/// The bits in `free` can be anything.
#[derive(Clone, Copy)]
pub struct Byte {
    pub bits: u8,
    pub free: u8,
}

impl From<u8> for Byte {
    fn from(bits: u8) -> Self {
        Self { bits, free: 0 }
    }
}

pub fn port_byte(port: u16, index: usize) -> Byte {
    match port {
        CLIENTS_PORT => {
            Byte { bits: EPHEMERAL.to_be_bytes()[index], free: (EPHEMERAL - 1).to_be_bytes()[index] }
        }
        port => port.to_be_bytes()[index].into(),
    }
}

fn address_byte(address: IpAddr, index: usize) -> Byte {
    match address {
        IpAddr::V4(address) => address.octets()[index].into(),
        IpAddr::V6(address) => address.octets()[index].into(),
    }
}

impl Packet {
    pub fn new(protocol: Protocol, flow: Flow, leg: Leg) -> Self {
        Self { protocol, flow, leg, mark: Some(0), tracking: Tracking::Invalid, is_balanced: false }
    }

    pub fn family(&self) -> Family {
        Family::of(self.flow.destination.ip())
    }

    /// The source in its IP header.
    pub fn sender(&self) -> IpAddr {
        if let Leg::Error { sender, .. } = self.leg { sender } else { self.flow.source.ip() }
    }

    pub fn set_source(&mut self, source: SocketAddr) {
        self.flow.source = source;
        if let Leg::Error { sender, .. } = &mut self.leg {
            *sender = source.ip();
        }
    }

    pub fn is_icmp(&self) -> bool {
        matches!(self.leg, Leg::Error { .. })
    }

    pub fn protocol_number(&self) -> u8 {
        match (self.leg, self.family()) {
            (Leg::Error { .. }, Family::V4) => 1,
            (Leg::Error { .. }, Family::V6) => 58,
            _ => self.protocol.number(),
        }
    }

    /// For a search of the routes, which can depend on them.
    pub fn protocol_and_ports(&self) -> Option<(u8, u16, u16)> {
        let known = |port: u16| if port == CLIENTS_PORT { EPHEMERAL } else { port };
        let Flow { source, destination } = self.flow;
        (!self.is_icmp()).then(|| (self.protocol.number(), known(source.port()), known(destination.port())))
    }

    pub fn byte(&self, layer: Layer, offset: usize) -> Byte {
        const DONT_FRAGMENT: u8 = 0x40;
        let destination = self.flow.destination.ip();
        match (layer, self.family(), offset) {
            (Layer::Link, family, 12 | 13) => family.ether_type().to_be_bytes()[offset - 12].into(),
            (Layer::Network, Family::V4, 0) => 0x45.into(),
            (Layer::Network, Family::V4, 6) => Byte { bits: 0, free: DONT_FRAGMENT },
            (Layer::Network, Family::V4, 7) => 0.into(),
            (Layer::Network, Family::V6, 0) => Byte { bits: 0x60, free: 0x0f },
            (Layer::Network, Family::V4, 9) | (Layer::Network, Family::V6, 6) => {
                self.protocol_number().into()
            }
            (Layer::Network, Family::V4, 12..16) => address_byte(self.sender(), offset - 12),
            (Layer::Network, Family::V4, 16..20) => address_byte(destination, offset - 16),
            (Layer::Network, Family::V6, 8..24) => address_byte(self.sender(), offset - 8),
            (Layer::Network, Family::V6, 24..40) => address_byte(destination, offset - 24),
            (Layer::Transport, ..) => self.transport_byte(offset),
            _ => ANY,
        }
    }

    fn transport_byte(&self, offset: usize) -> Byte {
        const SYN: u8 = 0x02;
        const RST: u8 = 0x04;
        const ACK: u8 = 0x10;
        match (self.leg, offset) {
            (Leg::Error { .. }, 0) => if self.family() == Family::V4 { 3 } else { 1 }.into(),
            (Leg::Error { code, .. }, 1) => code.into(),
            (Leg::Error { .. }, _) => ANY,
            (_, 0 | 1) => port_byte(self.flow.source.port(), offset),
            (_, 2 | 3) => port_byte(self.flow.destination.port(), offset - 2),
            _ if self.protocol == Protocol::Udp => ANY,
            (Leg::Request, 13) => SYN.into(),
            (Leg::Reply, 13) => (SYN | ACK).into(),
            (Leg::Ack, 13) => ACK.into(),
            (Leg::Reset, 13) => (RST | ACK).into(),
            _ => ANY,
        }
    }
}
