//! What a rule reads of a packet, and whether its tests pass.

use std::net::IpAddr;

use super::Walk;
use super::alike::{Alike, Trace, Variable};
use super::branch::State;
use super::packet::{Tracking, port_byte};
use super::place::Place;
use super::truth::{Reading, Truth};
use crate::model::ruleset::{
    Bytes, Clause, Doubt, End, Family, Field, Layer, Logic, Member, Network, Scope, Side, Span, Table, Test,
    Value, WayBack, bits,
};
use crate::model::stack::{Link, LinkKind, NoRoute, RouteQuery};
use crate::path::numbers::Range;

#[derive(Clone, Copy)]
pub struct Reader<'r, 'a> {
    pub walk: &'r Walk<'a, 'r>,
    pub place: &'r Place<'a>,
    pub table: &'a Table,
    pub state: &'r State<'a>,
    /// What a map is taken to hold for the packet.
    pub member: Option<&'a Member>,
    /// The number that is taken to be drawn.
    pub roll: Option<u32>,
}

impl<'a> Reader<'_, 'a> {
    /// A clause that tests nothing passes.
    pub fn passes(&self, clause: &Clause) -> Truth {
        let packet = &self.state.packet;
        let is_in = |network: &Network, address: IpAddr, negated: bool| {
            self.alike()
                .filter(|it| it.client == address)
                .inspect(|it| it.split_by_networks([*network].into_iter()));
            (network.contains(address) != negated).into()
        };
        match clause {
            Clause::Family(family) => (*family == packet.family()).into(),
            Clause::Protocol(number) => (*number == packet.protocol_number()).into(),
            Clause::Source { network, negated } => is_in(network, packet.sender(), *negated),
            Clause::Destination { network, negated } => {
                is_in(network, packet.flow.destination.ip(), *negated)
            }
            Clause::Interface { name, wildcard, negated } => {
                let own = self.place.link(Side::In).map_or("", |link| &link.name);
                (if *wildcard { own.starts_with(name) } else { own == name } != *negated).into()
            }
            Clause::Local => {
                let local = Bytes::native(bits::ROUTE_LOCAL).number;
                self.address_type(End::Destination, None).cut(4).within(&(local..=local))
            }
            Clause::Ports(span) => self.has_port_in(&[*span]),
            Clause::PortList(spans) => self.has_port_in(spans),
            Clause::Other(other) if let Logic::Test(test) = &other.meaning => self.test(test),
            Clause::Comment(_) | Clause::Counter | Clause::MarkConnection(_) | Clause::Other(_) => Truth::Yes,
        }
    }

    fn has_port_in(&self, spans: &[Span]) -> Truth {
        let port = self.header(Layer::Transport, 2, 2);
        self.is_within(port, spans.iter().map(|span| span.first.into()..=span.last.into()))
    }

    fn is_within(&self, reading: Reading, ranges: impl Iterator<Item = Range> + Clone) -> Truth {
        if let Some((alike, trace)) = self.alike().zip(reading.trace) {
            alike.split_traced(trace, reading.length, ranges.clone());
        }
        ranges.map(|range| reading.within(&range)).max().unwrap_or(Truth::No)
    }

    fn alike(&self) -> Option<&Alike> {
        self.walk.manner.alike
    }

    pub fn tells_clients_apart(&self, clause: &Clause) -> bool {
        self.alike().is_some_and(|alike| match clause {
            Clause::Source { .. } => self.address(End::Source) == alike.client,
            Clause::Destination { .. } => self.address(End::Destination) == alike.client,
            _ => false,
        })
    }

    /// Reads a value that is to be written elsewhere, where nothing shows any more what it was made of.
    pub fn copy(&self, value: &Value, length: usize) -> Option<Reading> {
        let reading = self.read(value, length)?;
        self.alike().zip(reading.trace).inspect(|(alike, trace)| alike.pin(trace.variable));
        Some(Reading { trace: None, ..reading })
    }

    fn test(&self, test: &Test) -> Truth {
        match test {
            Test::Within { value, length, ranges, negated } => {
                let Some(reading) = self.read(value, *length) else { return Truth::No };
                self.is_within(reading, ranges.iter().cloned()).inverted_if(*negated)
            }
            Test::Member { lookup, negated } => match self.candidates(lookup) {
                None => Truth::No,
                Some(found) if found.members.iter().all(Option::is_some) => (!negated).into(),
                Some(found) if found.members.len() == 1 => (*negated).into(),
                Some(found) => Truth::Maybe(found.doubt),
            },
            Test::Ipset { index, ends, negated } => self.is_in_ipset(*index, ends).inverted_if(*negated),
            Test::All(tests) => tests.iter().fold(Truth::Yes, |all, test| all.and(self.test(test))),
            Test::Any(tests) => tests.iter().map(|test| self.test(test)).max().unwrap_or(Truth::No),
            Test::Not(test) => self.test(test).inverted_if(true),
            Test::Unsure(doubt) => Truth::Maybe(*doubt),
        }
    }

    /// `None` if the packet has no such thing, which ends the rule.
    pub fn read(&self, value: &Value, length: usize) -> Option<Reading> {
        self.walk.spend(1).then_some(())?;
        let reading = match value {
            Value::Field(field) => self.field(*field)?,
            Value::Constant(bytes) => (*bytes).into(),
            Value::Bits { value, mask, xor } => {
                let whole = self.read(value, mask.length)?;
                let free = whole.free & mask.number;
                let trace =
                    self.alike().zip(whole.trace).and_then(|(alike, it)| alike.masked(it, *mask, *xor));
                Reading { bits: ((whole.bits & mask.number) ^ xor.number) & !free, free, trace, ..whole }
            }
            Value::Swapped { value, length } => {
                let whole = self.copy(value, *length)?;
                let swap = |number: u128| match cfg!(target_endian = "little") {
                    true => number.swap_bytes().checked_shr(128 - 8 * whole.length as u32).unwrap_or(0),
                    false => number,
                };
                Reading { bits: swap(whole.bits), free: swap(whole.free), ..whole }
            }
            Value::Mapped { lookup, offset } => self.mapped(lookup, *offset)?,
            Value::Roll { first, .. } if let Some(roll) = self.roll => {
                Bytes::native(first.wrapping_add(roll)).into()
            }
            Value::Roll { .. } => Reading::anything(Doubt::Chance),
            Value::Unknown(_) => Reading::anything(Doubt::Unread),
        };
        Some(reading.cut(length))
    }

    pub fn header(&self, layer: Layer, offset: usize, length: usize) -> Reading {
        let packet = &self.state.packet;
        let is_of_ports = layer == Layer::Transport && offset + length <= 4 && !packet.is_icmp();
        let bytes = (offset..offset + length).map(|at| packet.byte(layer, at));
        let reading = Reading::of(bytes, if is_of_ports { Doubt::Chance } else { Doubt::Unread });
        let trace = self.alike().and_then(|alike| self.trace(alike, layer, offset));
        Reading { trace, ..reading }.cut(length)
    }

    /// Where the client's address or the dialled port is in what is read from this offset on.
    fn trace(&self, alike: &Alike, layer: Layer, offset: usize) -> Option<Trace> {
        let packet = &self.state.packet;
        let variable = if layer == Layer::Network { Variable::Client } else { Variable::Port };
        let field = |end: End, port: u16| match layer {
            _ if !alike.has_several(variable) => None,
            Layer::Network if self.address(end) == alike.client => Some(Field::address(packet.family(), end)),
            Layer::Transport if port == alike.port && !packet.is_icmp() => Some(Field::port(end)),
            _ => None,
        };
        let field = field(End::Source, packet.flow.source.port())
            .or_else(|| field(End::Destination, packet.flow.destination.port()));
        let Some(Field::Header { offset: own, length, .. }) = field else { return None };
        if own < offset && offset < own + length {
            alike.pin(variable);
        }
        Some(Trace { variable, skip: 8 * own.checked_sub(offset)? as u32, bits: 8 * length as u32 })
    }

    fn traced(&self, reading: Reading, variable: Variable, is_it: impl FnOnce(&Alike) -> bool) -> Reading {
        let trace = Trace { variable, skip: 0, bits: 8 * reading.length as u32 };
        Reading { trace: self.alike().is_some_and(is_it).then_some(trace), ..reading }
    }

    pub fn address(&self, end: End) -> IpAddr {
        if end == End::Source { self.state.packet.sender() } else { self.state.packet.flow.destination.ip() }
    }

    fn field(&self, field: Field) -> Option<Reading> {
        let packet = &self.state.packet;
        let byte = |value: u8| Reading::from(Bytes::of(&[value]));
        Some(match field {
            Field::Header { layer, offset, length } => self.header(layer, offset, length),
            Field::Family if matches!(self.table.id.scope, Scope::Bridge | Scope::Netdev) => {
                byte(self.table.id.scope.number())
            }
            Field::Family => byte(packet.family().number()),
            Field::EtherType => self.header(Layer::Link, 12, 2),
            Field::Protocol => byte(packet.protocol_number()),
            // A frame that passes through is for this host or for another, as the kernel's version has it.
            Field::PacketType if self.place.is_bridged => Reading { free: 3, ..byte(0) },
            Field::PacketType => byte(0),
            Field::Mark => Reading::mark(packet.mark),
            Field::LinkName(side) => name_of(self.place.link(side)),
            Field::LinkIndex(side) => {
                Bytes::native(self.place.link(side).map_or(0, |link| link.index)).into()
            }
            Field::LinkType(side) => Bytes::of(&self.place.link(side)?.hardware.to_ne_bytes()).into(),
            Field::IsBridged => byte(self.place.is_bridged.into()),
            Field::ExtensionHeader(asks_for_presence) => asks_for_presence.then(|| byte(0))?,
            Field::AddressType { end, on } => self.address_type(end, on),
            Field::Route { end, by_mark, through, result } => self.way_back(end, by_mark, through, result),
            // Whether a bridge's rules see connections is a matter of which modules are loaded.
            _ if self.table.id.scope == Scope::Bridge => Reading::anything(Doubt::Unread),
            _ => self.of_connection(field)?,
        })
    }

    fn of_connection(&self, field: Field) -> Option<Reading> {
        let tracking = self.state.packet.tracking;
        let end_of = |is_reply: bool, end: End| {
            let flow = self.state.connection().map(|it| if is_reply { it.reply } else { it.original })?;
            Some(if end == End::Source { flow.source } else { flow.destination })
        };
        Some(match (field, tracking) {
            (Field::State, Tracking::Invalid) => Bytes::native(bits::STATE_INVALID).into(),
            (Field::State, Tracking::Untracked) => Bytes::native(bits::STATE_UNTRACKED).into(),
            (Field::State, Tracking::Of { state, .. }) => Bytes::native(state).into(),
            (Field::Direction, Tracking::Of { is_reply, .. }) => Bytes::of(&[is_reply.into()]).into(),
            (Field::ConnectionProtocol, Tracking::Of { .. }) => {
                Bytes::of(&[self.state.packet.protocol.number()]).into()
            }
            (Field::Status, _) => Bytes::native(self.state.connection()?.status).into(),
            (Field::ConnectionMark, _) => Reading::mark(self.state.connection()?.mark),
            (Field::ConnectionAddress { is_reply, end }, _) => {
                let address = end_of(is_reply, end)?.ip();
                self.traced(Bytes::address(address).into(), Variable::Client, |it| it.client == address)
            }
            (Field::ConnectionPort { is_reply, end }, _) => {
                let port = end_of(is_reply, end)?.port();
                let reading = Reading::of((0..2).map(|index| port_byte(port, index)), Doubt::Chance);
                self.traced(reading, Variable::Port, |it| it.port == port)
            }
            _ => return None,
        })
    }

    fn address_type(&self, end: End, on: Option<Side>) -> Reading {
        let address = self.address(end);
        let is_own = |link: &Link| {
            link.addresses.iter().any(|own| {
                own.address == address || (link.kind == LinkKind::Loopback && own.contains(address))
            })
        };
        let kind = match (
            on.and_then(|side| self.place.link(side)),
            self.walk.route(self.place.stack, address, RouteQuery::default()),
        ) {
            (_, Err(NoRoute::Unread)) => return Reading::anything(Doubt::Unread),
            (Some(link), Ok(route)) if route.kind == bits::ROUTE_LOCAL && !is_own(link) => {
                bits::ROUTE_UNICAST
            }
            (_, Ok(route)) => route.kind,
            (_, Err(_)) if Family::of(address) == Family::V6 => libc::RTN_UNREACHABLE.into(),
            (_, Err(_)) => bits::ROUTE_UNICAST,
        };
        Bytes::native(kind).into()
    }

    fn way_back(&self, end: End, by_mark: bool, through: Option<Side>, result: WayBack) -> Reading {
        let address = self.address(end);
        let wanted = through.and_then(|side| self.place.link(side));
        let Some(mark) = (if by_mark { self.state.packet.mark } else { Some(0) }) else {
            return Reading::anything(Doubt::Unread);
        };
        // Only for IPv6 does a link narrow the search, and not force its result.
        let leaves_by = wanted.filter(|_| address.is_ipv6()).map(|link| link.index);
        let found = match self.walk.route(
            self.place.stack,
            address,
            RouteQuery { mark, leaves_by, ..RouteQuery::default() },
        ) {
            _ if let Some(link) =
                self.place.link(Side::In).filter(|link| link.kind == LinkKind::Loopback) =>
            {
                Some(link)
            }
            Err(NoRoute::Unread) => return Reading::anything(Doubt::Unread),
            Ok(route)
                if route.kind != bits::ROUTE_LOCAL && wanted.is_none_or(|link| link.index == route.link) =>
            {
                self.walk.node.stack(self.place.stack).link(route.link)
            }
            _ => None,
        };
        match result {
            WayBack::Index => Bytes::native(found.map_or(0, |link| link.index)).into(),
            WayBack::Name => name_of(found),
            WayBack::Exists => Bytes::of(&[found.is_some().into()]).into(),
        }
    }
}

fn name_of(link: Option<&Link>) -> Reading {
    Reading::from(Bytes::of(link.map_or("", |link| &link.name).as_bytes())).cut(16)
}
