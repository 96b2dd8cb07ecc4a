//! Finds the forms in which engines publish a port among a rule's general tests.

use crate::model::ruleset::{
    Action, Bytes, Clause, Dnat, End, Family, Field, Layer, Lookup, Network, Side, Span, Test, Translation,
    Value, bits,
};

pub const DESTINATION_PORT: Value = Value::Field(Field::port(End::Destination));

pub fn clause(test: &Test, family: Option<Family>) -> Option<Clause> {
    let Test::Within { value, length, ranges, negated } = test else { return None };
    let [range] = &ranges[..] else { return None };
    if *value == DESTINATION_PORT && *length == 2 && !negated {
        return Span::new(*range.start() as u16, *range.end() as u16).map(Clause::Ports);
    }
    let constant =
        (range.start() == range.end()).then_some(Bytes { number: *range.start(), length: *length })?;
    match (value, *negated, &constant.to_vec()[..]) {
        (Value::Field(Field::Family), false, [number]) => Family::from_number(*number).map(Clause::Family),
        (_, false, [number]) if is_protocol(value, family) => Some(Clause::Protocol(*number)),
        (Value::Field(Field::AddressType { end: End::Destination, on: None }), false, _) => {
            (constant == Bytes::native(bits::ROUTE_LOCAL)).then_some(Clause::Local)
        }
        (Value::Field(Field::LinkName(Side::In)), negated, name) => Clause::interface(name, negated),
        (Value::Bits { value, mask, xor }, negated, bytes) if xor.number == 0 => {
            address(value, family?, bytes, mask.to_vec().get(..*length)?, negated)
        }
        (_, negated, bytes) => address(value, family?, bytes, &[0xff; 16][..*length], negated),
    }
}

pub fn is_protocol(value: &Value, family: Option<Family>) -> bool {
    let in_header = family.map(|family| Field::network(if family == Family::V4 { 9 } else { 6 }, 1));
    matches!(value, Value::Field(field) if *field == Field::Protocol || Some(*field) == in_header)
}

/// nft loads only the first bytes of an address where a network ends at a whole byte.
fn address_end(value: &Value, family: Family) -> Option<(End, usize)> {
    let Value::Field(Field::Header { layer: Layer::Network, offset, length }) = *value else { return None };
    let whole = Field::network(offset, family.address_bytes());
    let end =
        [End::Source, End::Destination].into_iter().find(|end| Field::address(family, *end) == whole)?;
    (length <= family.address_bytes()).then_some((end, length))
}

fn address(value: &Value, family: Family, bytes: &[u8], mask: &[u8], negated: bool) -> Option<Clause> {
    let (end, _) = address_end(value, family).filter(|(_, length)| *length == bytes.len())?;
    let padded = |bytes: &[u8]| family.address(&[bytes, &[0; 16]].concat());
    let network = Network::masked(padded(bytes)?, padded(mask)?)?;
    Some(match end {
        End::Source => Clause::Source { network, negated },
        End::Destination => Clause::Destination { network, negated },
    })
}

/// netavark's `ct mark set meta mark | BITS`.
pub fn mark_connection(value: &Value) -> Option<Clause> {
    let Value::Bits { value, mask, xor } = value else { return None };
    let bits = xor.to_native();
    (**value == Value::Field(Field::Mark) && *mask == Bytes::native(!bits))
        .then_some(Clause::MarkConnection(bits))
}

/// `last_port` ends the range that the translation's own port begins.
pub fn dnat(translation: &Translation, last_port: Option<&Value>, of_rule: Option<Family>) -> Option<Action> {
    let family = translation.family.filter(|_| translation.end == End::Destination)?;
    let port = |value: &Value| match value {
        Value::Constant(Bytes { number, length: 2 }) => Some(*number as u16),
        _ => None,
    };
    match translation.address.as_ref()? {
        Value::Constant(address) => {
            let ports = match &translation.port {
                Some(first) => Some(Span::new(port(first)?, port(last_port.unwrap_or(first))?)?),
                None => None,
            };
            Some(Action::Dnat(Dnat { address: family.address(&address.to_vec())?, ports, base: None }))
        }
        Value::Mapped { lookup, offset: 0 } => {
            let follows = Value::Mapped { lookup: lookup.clone(), offset: family.address_bytes() };
            (translation.port.as_ref() == Some(&follows) && last_port.is_none_or(|last| *last == follows))
                .then_some(())?;
            Some(Action::DnatByMap {
                map: lookup.set.clone(),
                family,
                keyed_by_address: is_keyed_by_address(lookup, of_rule)?,
                translation: Box::new(translation.clone()),
            })
        }
        _ => None,
    }
}

/// `None` unless the key is `[address .] protocol . port`.
fn is_keyed_by_address(lookup: &Lookup, family: Option<Family>) -> Option<bool> {
    let first = family.and_then(|family| address_end(&lookup.key.first()?.0, family));
    let has_address = matches!(first, Some((End::Destination, _)));
    let [(protocol, _), (port, _), ..] = lookup.key.get(usize::from(has_address)..)? else { return None };
    let is_plain_name = lookup.set.bytes().all(|byte| byte.is_ascii_alphanumeric());
    (is_plain_name && is_protocol(protocol, family) && *port == DESTINATION_PORT).then_some(has_address)
}
