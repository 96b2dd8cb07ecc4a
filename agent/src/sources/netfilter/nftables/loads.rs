//! The expressions that put something of the packet into a register. The numbers of each expression's
//! fields are those of `linux/netfilter/nf_tables.h`.

use super::kernel::be_u32;
use crate::model::ruleset::{End, Family, Field, Layer, Side, Value, WayBack};
use crate::sources::netlink::attribute;

pub struct Load {
    /// The field of the expression that names the register.
    pub register: u16,
    pub value: Value,
    pub length: usize,
}

/// `None` for an expression of another sort, and for one that sets something.
pub fn load(name: &str, fields: &[u8], family: Option<Family>) -> Option<Load> {
    let (register, loaded) = match name {
        "meta" => (1, meta(be_u32(fields, 2)?)),
        "payload" => (1, payload(fields)?),
        "ct" => (1, connection(fields, family)?),
        "fib" => (1, fib(fields)?),
        "exthdr" => (1, extension_header(fields)?),
        "numgen" => (1, roll(be_u32(fields, 4), be_u32(fields, 2)?)),
        "hash" => (2, roll(be_u32(fields, 6), be_u32(fields, 4)?)),
        "rt" => (1, unknown("rt", 4)),
        "socket" => (2, unknown("socket", 4)),
        _ => return None,
    };
    attribute(fields, register).map(|_| Load { register, value: loaded.0, length: loaded.1 })
}

fn known(field: Field, length: usize) -> (Value, usize) {
    (Value::Field(field), length)
}

fn unknown(name: &str, length: usize) -> (Value, usize) {
    (Value::Unknown(name.into()), length)
}

fn roll(first: Option<u32>, count: u32) -> (Value, usize) {
    (Value::Roll { first: first.unwrap_or(0), count }, 4)
}

fn meta(key: u32) -> (Value, usize) {
    match key {
        0 => unknown("meta length", 4),
        1 => known(Field::EtherType, 2),
        3 => known(Field::Mark, 4),
        4 => known(Field::LinkIndex(Side::In), 4),
        5 => known(Field::LinkIndex(Side::Out), 4),
        6 => known(Field::LinkName(Side::In), 16),
        7 => known(Field::LinkName(Side::Out), 16),
        8 => known(Field::LinkType(Side::In), 2),
        9 => known(Field::LinkType(Side::Out), 2),
        10 => unknown("meta skuid", 4),
        11 => unknown("meta skgid", 4),
        15 => known(Field::Family, 1),
        16 => known(Field::Protocol, 1),
        17 | 18 | 26 | 27 | 34 => unknown("meta ...", 16),
        19 => known(Field::PacketType, 1),
        30 => unknown("meta time", 8),
        31 => unknown("meta day", 1),
        32 => unknown("meta hour", 4),
        _ => unknown("meta ...", 4),
    }
}

fn payload(fields: &[u8]) -> Option<(Value, usize)> {
    let offset = be_u32(fields, 3)? as usize;
    let length = be_u32(fields, 4)? as usize;
    let layer = [Layer::Link, Layer::Network, Layer::Transport].get(be_u32(fields, 2)? as usize);
    Some(match layer {
        Some(&layer) if length <= 16 && offset < 256 => {
            known(Field::Header { layer, offset, length }, length)
        }
        _ => unknown("@...", length),
    })
}

fn connection(fields: &[u8], family: Option<Family>) -> Option<(Value, usize)> {
    let is_reply = attribute(fields, 3) == Some(&[1]);
    let address =
        |end: End, family: Family| known(Field::ConnectionAddress { is_reply, end }, family.address_bytes());
    Some(match be_u32(fields, 2)? {
        0 => known(Field::State, 4),
        1 => known(Field::Direction, 1),
        2 => known(Field::Status, 4),
        3 => known(Field::ConnectionMark, 4),
        6 => unknown("ct helper", 16),
        7 => known(Field::Family, 1),
        8 => address(End::Source, family.unwrap_or(Family::V6)),
        9 => address(End::Destination, family.unwrap_or(Family::V6)),
        10 => known(Field::ConnectionProtocol, 1),
        11 => known(Field::ConnectionPort { is_reply, end: End::Source }, 2),
        12 => known(Field::ConnectionPort { is_reply, end: End::Destination }, 2),
        19 => address(End::Source, Family::V4),
        20 => address(End::Destination, Family::V4),
        21 => address(End::Source, Family::V6),
        22 => address(End::Destination, Family::V6),
        _ => unknown("ct ...", 4),
    })
}

fn fib(fields: &[u8]) -> Option<(Value, usize)> {
    let flags = be_u32(fields, 3)?;
    let end = if flags & 1 != 0 { End::Source } else { End::Destination };
    let through =
        [(8, Side::In), (16, Side::Out)].into_iter().find(|(bit, _)| flags & bit != 0).map(|it| it.1);
    let by_mark = flags & 4 != 0;
    let route =
        |result: WayBack, length: usize| known(Field::Route { end, by_mark, through, result }, length);
    Some(match be_u32(fields, 2)? {
        3 if by_mark => unknown("fib ... type", 4),
        3 => known(Field::AddressType { end, on: through }, 4),
        _ if flags & 32 != 0 => route(WayBack::Exists, 4),
        1 => route(WayBack::Index, 4),
        _ => route(WayBack::Name, 16),
    })
}

fn extension_header(fields: &[u8]) -> Option<(Value, usize)> {
    const OF_IPV6: u32 = 0;
    let length = be_u32(fields, 4)? as usize;
    let asks_for_presence = be_u32(fields, 5).is_some_and(|flags| flags & 1 != 0);
    Some(match be_u32(fields, 6).unwrap_or(OF_IPV6) {
        OF_IPV6 => known(Field::ExtensionHeader(asks_for_presence), length),
        _ => unknown("option ...", length),
    })
}
