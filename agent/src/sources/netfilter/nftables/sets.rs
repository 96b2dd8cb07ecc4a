//! The members of any set or map, and those of a set of ports and of a map of published ports.

use std::io;
use std::net::SocketAddr;

use super::expressions;
use super::kernel::{ELEMENT_KEY, Kernel, LIST_ELEMENTS, Query, be_u32, data, user_comment};
use crate::model::ruleset::{Bytes, Datum, Element, Family, Member, Span, TableId};
use crate::sources::netfilter::part;
use crate::sources::netlink::{array, attribute, attributes};

const ELEMENT_DATA: u16 = 2;
const ELEMENT_FLAGS: u16 = 3;
const ELEMENT_USER_DATA: u16 = 6;
const ELEMENT_KEY_END: u16 = 10;
const INTERVAL_END: u32 = 1;
/// A longer list of ports is no engine's, and counts as not understood.
const MAX_PORT_KEYS: usize = 256;

/// One element more than `limit` at most, so that the caller can tell.
fn fetch<T>(
    kernel: &mut impl Kernel,
    query: Query<'_>,
    limit: usize,
    parse: impl Fn(&[u8]) -> T,
) -> io::Result<Vec<T>> {
    let mut parsed = Vec::new();
    kernel.ask(query, &mut |_, reply| {
        let list = attributes(attribute(reply, LIST_ELEMENTS).unwrap_or_default());
        parsed.extend(list.take(limit + 1 - parsed.len()).map(|(_, element)| parse(element)));
    })?;
    Ok(parsed)
}

/// `None` if there are more than `limit`.
pub fn members(
    kernel: &mut impl Kernel,
    table: &TableId,
    set: &str,
    has_intervals: bool,
    limit: usize,
) -> io::Result<Option<Vec<Member>>> {
    let mut keys = fetch(kernel, Query::Elements(table, set), limit, |element| {
        let value = data(element, ELEMENT_DATA).map(|bytes| Datum::Bytes(bytes.to_vec()));
        let verdict = || attribute(element, ELEMENT_DATA).and_then(expressions::verdict).map(Datum::Verdict);
        let member = Member {
            first: data(element, ELEMENT_KEY).unwrap_or_default().to_vec(),
            last: data(element, ELEMENT_KEY_END).map(<[u8]>::to_vec),
            datum: value.or_else(verdict),
            comment: attribute(element, ELEMENT_USER_DATA)
                .and_then(user_comment)
                .map(crate::model::text::name),
        };
        (member, be_u32(element, ELEMENT_FLAGS).unwrap_or(0) & INTERVAL_END == 0)
    })?;
    if keys.len() > limit {
        return Ok(None);
    }
    keys.sort_by(|(a, a_starts), (b, b_starts)| (&a.first, a_starts).cmp(&(&b.first, b_starts)));
    // An interval of one value ends before the next key, or else at the largest value.
    for index in 0..keys.len() {
        let length = keys[index].0.first.len();
        if has_intervals && keys[index].0.last.is_none() && (1..=16).contains(&length) {
            let outside = keys.get(index + 1).map(|(next, _)| Bytes::of(&next.first).number);
            let number = outside.map_or(Bytes::largest(length), |outside| outside.saturating_sub(1));
            keys[index].0.last = Some(Bytes { number, length }.to_vec());
        }
    }
    Ok(Some(keys.into_iter().filter(|(_, is_start)| *is_start).map(|(member, _)| member).collect()))
}

pub fn ports(kernel: &mut impl Kernel, table: &TableId, set: &str) -> io::Result<Option<Vec<Span>>> {
    let keys = fetch(kernel, Query::Elements(table, set), MAX_PORT_KEYS, |element| {
        let is_start = be_u32(element, ELEMENT_FLAGS).unwrap_or(0) & INTERVAL_END == 0;
        Some((u16::from_be_bytes(data(element, ELEMENT_KEY)?.try_into().ok()?), is_start))
    })?;
    let keys: Option<Vec<_>> = keys.into_iter().collect();
    Ok(keys.filter(|keys| keys.len() <= MAX_PORT_KEYS).map(spans))
}

/// The keys of a set or map that are a protocol and a port, or a range of ports.
pub fn services(kernel: &mut impl Kernel, table: &TableId, set: &str) -> io::Result<Vec<(u8, Span)>> {
    let keys = fetch(kernel, Query::Elements(table, set), part::MAX_ENTRIES, |element| {
        let key: [u8; 8] = data(element, ELEMENT_KEY)?.try_into().ok()?;
        let end = data(element, ELEMENT_KEY_END).unwrap_or(&key);
        Some((key[0], Span::new(u16::from_be_bytes(array(&key, 4)?), u16::from_be_bytes(array(end, 4)?))?))
    })?;
    Ok(keys.into_iter().flatten().collect())
}

/// In a set of intervals each start is followed by the first port that is outside again, unless the
/// interval runs to the last port.
fn spans(mut keys: Vec<(u16, bool)>) -> Vec<Span> {
    keys.sort_unstable();
    let has_intervals = keys.iter().any(|(_, is_start)| !is_start);
    let starts = keys.iter().enumerate().filter(|(_, (_, is_start))| *is_start);
    let span = |(index, &(first, _)): (usize, &(u16, bool))| match keys.get(index + 1) {
        _ if !has_intervals => Some(Span::one(first)),
        Some((outside, _)) => Span::new(first, outside.checked_sub(1)?),
        None => Span::new(first, u16::MAX),
    };
    starts.filter_map(span).collect()
}

pub fn elements(
    kernel: &mut impl Kernel,
    table: &TableId,
    map: &str,
    family: Family,
    keyed_by_address: bool,
) -> io::Result<Vec<Option<Element>>> {
    let parse = |bytes: &[u8]| element(bytes, family, keyed_by_address);
    let mut elements = fetch(kernel, Query::Elements(table, map), part::MAX_ENTRIES, parse)?;
    if elements.len() > part::MAX_ENTRIES {
        return Err(part::too_many_entries());
    }
    // A hash table's order changes as it grows.
    elements.sort_by_key(|element| {
        element.as_ref().map(|element| (element.port, element.protocol, element.address))
    });
    Ok(elements)
}

/// `[address .] protocol . port : address . port`, with each part padded to four bytes.
fn element(bytes: &[u8], family: Family, keyed_by_address: bool) -> Option<Element> {
    let (key, value) = (data(bytes, ELEMENT_KEY)?, data(bytes, ELEMENT_DATA)?);
    let address_bytes = family.address_bytes();
    let service: [u8; 8] = key.get(if keyed_by_address { address_bytes } else { 0 }..)?.try_into().ok()?;
    if value.len() != address_bytes + 4 || attribute(bytes, ELEMENT_KEY_END).is_some() {
        return None;
    }
    let comment = attribute(bytes, ELEMENT_USER_DATA).and_then(user_comment);
    Some(Element {
        key: key.to_vec(),
        address: family.address(key).filter(|_| keyed_by_address),
        protocol: service[0],
        port: u16::from_be_bytes(array(&service, 4)?),
        target: SocketAddr::new(family.address(value)?, u16::from_be_bytes(array(value, address_bytes)?)),
        comment: comment.map(crate::model::text::name),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_holds_ports_or_intervals() {
        assert_eq!(spans(vec![(443, true), (80, true)]), [Span::one(80), Span::one(443)]);
        let keys = vec![(60000, true), (91, false), (81, true), (81, false), (80, true), (0, false)];
        let expected = [Span::one(80), Span { first: 81, last: 90 }, Span { first: 60000, last: u16::MAX }];
        assert_eq!(spans(keys), expected);
    }
}
