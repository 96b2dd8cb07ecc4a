//! What a rule reads of a packet, and whether its tests pass.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::Walk;
use super::branch::State;
use super::packet::{Byte, CLIENTS_PORT, Tracking, port_byte};
use super::place::Place;
use crate::model::ruleset::{
    Bytes, Clause, Datum, Doubt, End, Family, Field, IpsetPart, Layer, Logic, Lookup, Member, Network, Scope,
    Side, Span, Table, Test, Value, WayBack, bits,
};
use crate::model::stack::{IpsetKey, Link, LinkKind, NoRoute, RouteQuery};

/// The most numbers that are tried for one that is drawn.
const MAX_ROLLS: u32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Truth {
    No,
    Maybe(Doubt),
    Yes,
}

impl From<bool> for Truth {
    fn from(is_true: bool) -> Self {
        if is_true { Self::Yes } else { Self::No }
    }
}

impl Truth {
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Maybe(a), Self::Maybe(b)) => Self::Maybe(a.max(b)),
            _ => self.min(other),
        }
    }

    fn inverted_if(self, inverted: bool) -> Self {
        match self {
            Self::No | Self::Yes => ((self == Self::Yes) != inverted).into(),
            maybe => maybe,
        }
    }
}

/// A value of which the bits in `free` can be anything, for the reason in `doubt`.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    bits: u128,
    free: u128,
    length: usize,
    doubt: Doubt,
}

impl From<Bytes> for Reading {
    fn from(bytes: Bytes) -> Self {
        Self { bits: bytes.number, free: 0, length: bytes.length, doubt: Doubt::Unread }
    }
}

impl Reading {
    fn anything(doubt: Doubt) -> Self {
        Self { bits: 0, free: u128::MAX, length: 16, doubt }
    }

    fn of(bytes: impl Iterator<Item = Byte>, doubt: Doubt) -> Self {
        bytes.take(16).fold(Self { bits: 0, free: 0, length: 0, doubt }, |all, byte| Self {
            bits: all.bits << 8 | u128::from(byte.bits),
            free: all.free << 8 | u128::from(byte.free),
            length: all.length + 1,
            doubt,
        })
    }

    fn mark(mark: Option<u32>) -> Self {
        mark.map_or(Self::anything(Doubt::Unread), |mark| Bytes::native(mark).into())
    }

    /// Its first bytes. A register has zeros after a short value.
    fn cut(self, length: usize) -> Self {
        let length = length.min(16);
        let fit = |number: u128| match length.checked_sub(self.length) {
            Some(more) => number.checked_shl(8 * more as u32).unwrap_or(0),
            None => number.checked_shr(8 * (self.length - length) as u32).unwrap_or(0),
        };
        Self { bits: fit(self.bits), free: fit(self.free), length, doubt: self.doubt }
    }

    pub fn exactly(self) -> Option<Bytes> {
        (self.free == 0).then_some(Bytes { number: self.bits, length: self.length })
    }

    fn within(self, range: &RangeInclusive<u128>) -> Truth {
        let highest = self.bits | self.free;
        let differs = range.start() == range.end() && range.start() & !self.free != self.bits;
        match () {
            _ if differs || highest < *range.start() || self.bits > *range.end() => Truth::No,
            _ if range.contains(&self.bits) && range.contains(&highest) => Truth::Yes,
            _ => Truth::Maybe(self.doubt),
        }
    }
}

/// The members of a set that a packet's key may be. `None` among them is a miss.
pub struct Candidates<'a> {
    pub members: Vec<Option<&'a Member>>,
    pub doubt: Doubt,
}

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
        let is_in =
            |network: &Network, address: IpAddr, negated: bool| (network.contains(address) != negated).into();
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
        spans
            .iter()
            .map(|span| port.within(&(span.first.into()..=span.last.into())))
            .max()
            .unwrap_or(Truth::No)
    }

    fn test(&self, test: &Test) -> Truth {
        match test {
            Test::Within { value, length, ranges, negated } => {
                let Some(reading) = self.read(value, *length) else { return Truth::No };
                ranges
                    .iter()
                    .map(|range| reading.within(range))
                    .max()
                    .unwrap_or(Truth::No)
                    .inverted_if(*negated)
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
                Reading { bits: ((whole.bits & mask.number) ^ xor.number) & !free, free, ..whole }
            }
            Value::Swapped { value, length } => {
                let whole = self.read(value, *length)?;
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

    fn mapped(&self, lookup: &Lookup, offset: usize) -> Option<Reading> {
        let member = match self.member {
            Some(member) => member,
            None => match self.candidates(lookup)? {
                found if found.members.len() > 1 => return Some(Reading::anything(found.doubt)),
                found => (*found.members.first()?)?,
            },
        };
        Some(match &member.datum {
            Some(Datum::Bytes(bytes)) => Bytes::of(bytes.get(offset..)?).into(),
            _ => Reading::anything(Doubt::Unread),
        })
    }

    /// `None` if the packet lacks a part of the key.
    pub fn candidates(&self, lookup: &Lookup) -> Option<Candidates<'a>> {
        static UNSEEN: Member = Member { first: Vec::new(), last: None, datum: None, comment: None };
        let unsure = |doubt: Doubt| Some(Candidates { members: vec![Some(&UNSEEN), None], doubt });
        let Some((set, Some(members))) = self.table.sets.get(&lookup.set).map(|set| (set, &set.members))
        else {
            return unsure(Doubt::Unread);
        };
        let Some(key) = set.parts_of(lookup) else { return unsure(Doubt::Unread) };
        let rolls = key.iter().find_map(|(value, _)| rolls_in(value)).filter(|count| *count <= MAX_ROLLS);
        let mut found = Candidates { members: Vec::new(), doubt: Doubt::Chance };
        for roll in 0..rolls.unwrap_or(1) {
            let reader = Self { roll: rolls.map(|_| roll), member: None, ..*self };
            let parts: Vec<Reading> =
                key.iter().map(|(value, length)| reader.read(value, *length)).collect::<Option<_>>()?;
            self.walk.spend(members.len() / 8).then_some(())?;
            found.add_matches(members, &parts);
        }
        if self.state.edited.contains(&(self.place.stack, &lookup.set)) {
            return unsure(Doubt::Rate);
        }
        Some(found)
    }

    fn is_in_ipset(&self, index: u16, ends: &[End]) -> Truth {
        let packet = &self.state.packet;
        let set = self.walk.node.stack(self.place.stack).rules.ipsets.get(&index);
        let Some((set, Some(parts))) = set.map(|set| (set, &set.parts)) else {
            return Truth::Maybe(Doubt::Unread);
        };
        if ends.len() < parts.len() || set.family.is_some_and(|family| family != packet.family()) {
            return Truth::No;
        } else if self.state.edited.contains(&(self.place.stack, &index.to_string())) {
            return Truth::Maybe(Doubt::Rate);
        }
        let mut key = IpsetKey::default();
        for (part, end) in parts.iter().zip(ends) {
            let port = if *end == End::Source { packet.flow.source } else { packet.flow.destination }.port();
            match part {
                IpsetPart::Address => key.addresses.push(self.address(*end)),
                IpsetPart::Link => {
                    match self.place.link(if *end == End::Source { Side::In } else { Side::Out }) {
                        Some(link) => key.link = Some(link.name.clone()),
                        None => return Truth::No,
                    }
                }
                IpsetPart::Port if packet.is_icmp() => return Truth::No,
                _ if port == CLIENTS_PORT && !packet.is_icmp() => return Truth::Maybe(Doubt::Chance),
                IpsetPart::Port => key.port = Some(port),
                IpsetPart::ProtocolAndPort => {
                    let type_and_code = self.header(Layer::Transport, 0, 2).bits as u16;
                    key.port = Some(if packet.is_icmp() { type_and_code } else { port });
                    key.protocol = Some(packet.protocol_number());
                }
            }
        }
        self.walk
            .node
            .has_member(self.place.stack, set, &key)
            .map_or(Truth::Maybe(Doubt::Unread), Truth::from)
    }

    fn header(&self, layer: Layer, offset: usize, length: usize) -> Reading {
        let packet = &self.state.packet;
        let is_of_ports = layer == Layer::Transport && offset + length <= 4 && !packet.is_icmp();
        let bytes = (offset..offset + length).map(|at| packet.byte(layer, at));
        Reading::of(bytes, if is_of_ports { Doubt::Chance } else { Doubt::Unread })
    }

    fn address(&self, end: End) -> IpAddr {
        if end == End::Source { self.state.packet.sender() } else { self.state.packet.flow.destination.ip() }
    }

    fn field(&self, field: Field) -> Option<Reading> {
        let packet = &self.state.packet;
        let byte = |value: u8| Bytes::of(&[value]).into();
        Some(match field {
            Field::Header { layer, offset, length } => self.header(layer, offset, length),
            Field::Family if matches!(self.table.id.scope, Scope::Bridge | Scope::Netdev) => {
                byte(self.table.id.scope.number())
            }
            Field::Family => byte(packet.family().number()),
            Field::EtherType => self.header(Layer::Link, 12, 2),
            Field::Protocol => byte(packet.protocol_number()),
            // A frame that passes through is for this host or for another, as the kernel's version has it.
            Field::PacketType if self.place.is_bridged => {
                Reading { bits: 0, free: 3, length: 1, doubt: Doubt::Unread }
            }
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
                Bytes::address(end_of(is_reply, end)?.ip()).into()
            }
            (Field::ConnectionPort { is_reply, end }, _) => {
                let port = end_of(is_reply, end)?.port();
                Reading::of((0..2).map(|index| port_byte(port, index)), Doubt::Chance)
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
            self.walk.node.route(self.place.stack, address, RouteQuery::default()),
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
        let found = match self.walk.node.route(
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

fn rolls_in(value: &Value) -> Option<u32> {
    match value {
        Value::Roll { count, .. } => Some(*count),
        Value::Bits { value, .. } | Value::Swapped { value, .. } => rolls_in(value),
        _ => None,
    }
}

impl<'a> Candidates<'a> {
    fn add_matches(&mut self, members: &'a [Member], key: &[Reading]) {
        for member in members.iter().filter(|member| !member.first.is_empty()) {
            match is_key(member, key) {
                Truth::No => {}
                Truth::Yes => return self.add(Some(member)),
                Truth::Maybe(doubt) => {
                    self.doubt = self.doubt.max(doubt);
                    self.members.push(Some(member));
                }
            }
        }
        self.add(members.iter().find(|member| member.first.is_empty()));
    }

    fn add(&mut self, member: Option<&'a Member>) {
        let address = |member: &Option<&Member>| member.map(std::ptr::from_ref);
        if !self.members.iter().any(|known| address(known) == address(&member)) {
            self.members.push(member);
        }
    }
}

fn is_key(member: &Member, key: &[Reading]) -> Truth {
    let mut offset = 0;
    let mut truth = Truth::Yes;
    for part in key {
        let number =
            |bytes: &[u8]| bytes.get(offset..offset + part.length).map_or(0, |bytes| Bytes::of(bytes).number);
        truth = truth.and(
            part.within(&(number(&member.first)..=number(member.last.as_ref().unwrap_or(&member.first)))),
        );
        if truth == Truth::No {
            break;
        }
        offset += part.length.next_multiple_of(4);
    }
    truth
}
