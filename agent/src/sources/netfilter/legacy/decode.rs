//! One `ipt_entry` or `ip6t_entry`: a fixed header, matches, and a target.

use crate::model::ruleset::{
    Action, Bytes, Clause, Deed, Doubt, End, Entry, Family, Field, Logic, Network, Other, Side, Test, Value,
    until_nul,
};
use crate::sources::netfilter::xt::Extension;
use crate::sources::netlink::array;

/// Before a match's or a target's payload: its size, its name and its revision.
const EXTENSION_HEADER: usize = 32;
const INTERFACE_BYTES: usize = 16;
const INVERT_IN: u8 = 0x01;
const INVERT_OUT: u8 = 0x02;
const INVERT_SOURCE: u8 = 0x08;
const INVERT_DESTINATION: u8 = 0x10;
const INVERT_FRAGMENT: u8 = 0x20;
const INVERT_PROTOCOL: u8 = 0x40;
/// In IPv4's flags.
const FRAGMENT: u8 = 0x1;
const DROP: i32 = -1;
const ACCEPT: i32 = -2;
const RETURN: i32 = -5;

/// Both headers start with two addresses, their masks, two interfaces, their masks and the protocol.
pub struct Layout {
    flags: usize,
    goto_flag: u8,
    /// IPv6 has a flag that says that the protocol is set.
    harmless_flags: u8,
    target_offset: usize,
    matches: usize,
}

impl Layout {
    pub fn of(family: Family) -> &'static Self {
        match family {
            Family::V4 => {
                &Self { flags: 82, goto_flag: 0x2, harmless_flags: 0, target_offset: 88, matches: 112 }
            }
            Family::V6 => {
                &Self { flags: 131, goto_flag: 0x4, harmless_flags: 0x1, target_offset: 140, matches: 168 }
            }
        }
    }
}

pub struct Raw<'a> {
    pub offset: usize,
    pub bytes: &'a [u8],
    target: usize,
}

impl<'a> Raw<'a> {
    pub fn parse(rest: &'a [u8], offset: usize, layout: &Layout) -> Option<Self> {
        let field = |at: usize| array(rest, at).map(|bytes| usize::from(u16::from_ne_bytes(bytes)));
        let (target, size) = (field(layout.target_offset)?, field(layout.target_offset + 2)?);
        (layout.matches <= target && target + EXTENSION_HEADER <= size).then_some(Self {
            offset,
            bytes: rest.get(..size)?,
            target,
        })
    }

    pub fn payload_offset(&self) -> usize {
        self.target + EXTENSION_HEADER
    }

    /// The name of the chain that starts after this entry, with its padding.
    pub fn chain_name(&self) -> Option<&'a [u8]> {
        self.bytes[self.target + 2..].starts_with(b"ERROR\0").then(|| &self.bytes[self.payload_offset()..])
    }

    pub fn drops(&self) -> bool {
        self.verdict() == Some(DROP)
    }

    /// The standard target has no name. Its payload is an offset, or a negative verdict.
    pub fn verdict(&self) -> Option<i32> {
        array(self.bytes, self.payload_offset())
            .filter(|_| self.bytes[self.target + 2] == 0)
            .map(i32::from_ne_bytes)
    }
}

/// The first extension in `bytes`, and what follows it.
fn extension(bytes: &[u8]) -> Option<(Extension<'_>, &[u8])> {
    let (bytes, rest) = bytes.split_at_checked(usize::from(u16::from_ne_bytes(array(bytes, 0)?)))?;
    let (header, payload) = bytes.split_at_checked(EXTENSION_HEADER)?;
    Some((Extension { name: until_nul(&header[2..31]), revision: header[31].into(), payload }, rest))
}

pub fn entry(raw: &Raw<'_>, family: Family, name_at: impl FnOnce(usize) -> Option<String>) -> Option<Entry> {
    let layout = Layout::of(family);
    let mut entry = Entry::new(raw.offset as u64, header_clauses(raw.bytes, family)?, Action::Continue, true);
    let mut matches = &raw.bytes[layout.matches..raw.target];
    while !matches.is_empty() {
        let (found, rest) = extension(matches)?;
        found.add_match(&mut entry, Some(family));
        matches = rest;
    }
    match raw.verdict() {
        Some(ACCEPT) => entry.action = Action::Accept,
        Some(DROP) => entry.action = Action::Drop,
        Some(RETURN) => entry.action = Action::Return,
        Some(next) if usize::try_from(next) == Ok(raw.offset + raw.bytes.len()) => {}
        Some(verdict) => {
            entry.action = match usize::try_from(verdict).ok().and_then(name_at) {
                Some(chain) if raw.bytes[layout.flags] & layout.goto_flag != 0 => Action::Goto(chain),
                Some(chain) => Action::Jump(chain),
                None => Action::Other(Other::extension("standard", None, Deed::Unknown)),
            }
        }
        None => extension(&raw.bytes[raw.target..])?.0.add_target(&mut entry, Some(family)),
    }
    Some(entry.finished())
}

fn header_clauses(bytes: &[u8], family: Family) -> Option<Vec<Clause>> {
    let layout = Layout::of(family);
    let [flags, inversions] = array(bytes, layout.flags)?;
    let other = |test: Test| Clause::Other(Other::expression("header", None, Logic::Test(test)));
    let mut clauses = Vec::new();
    let address = |slot: usize| family.address(bytes.get(slot * family.address_bytes()..)?);
    for (slot, end, inversion) in [(0, End::Source, INVERT_SOURCE), (1, End::Destination, INVERT_DESTINATION)]
    {
        let negated = inversions & inversion != 0;
        let mask = address(slot + 2)?;
        match Network::masked(address(slot)?, mask) {
            Some(network) if network.prefix == 0 && !negated => {}
            Some(network) if end == End::Source => clauses.push(Clause::Source { network, negated }),
            Some(network) => clauses.push(Clause::Destination { network, negated }),
            None => {
                let value = Value::masked(Field::address(family, end), Bytes::address(mask));
                clauses.push(other(Test::equals(value, Bytes::address(address(slot)?), negated)));
            }
        }
    }
    let interfaces = 4 * family.address_bytes();
    let interface = |slot: usize| array::<INTERFACE_BYTES>(bytes, interfaces + slot * INTERFACE_BYTES);
    for (slot, side, inversion) in [(0, Side::In, INVERT_IN), (1, Side::Out, INVERT_OUT)] {
        let negated = inversions & inversion != 0;
        let name = &interface(slot)?[..until_nul(&interface(slot + 2)?).len()];
        if !name.is_empty() || negated {
            let test = || other(Test::equals(Value::Field(Field::LinkName(side)), Bytes::of(name), negated));
            clauses.push(Clause::interface(name, negated).filter(|_| side == Side::In).unwrap_or_else(test));
        }
    }
    match u16::from_ne_bytes(array(bytes, interfaces + 4 * INTERFACE_BYTES)?).try_into().ok()? {
        0 => {}
        protocol if inversions & INVERT_PROTOCOL == 0 => clauses.push(Clause::Protocol(protocol)),
        protocol => {
            clauses.push(other(Test::equals(Value::Field(Field::Protocol), Bytes::of(&[protocol]), true)))
        }
    }
    match flags & !(layout.goto_flag | layout.harmless_flags) {
        0 => {}
        FRAGMENT if family == Family::V4 => {
            let offset = Value::masked(Field::network(6, 2), Bytes::of(&[0x1f, 0xff]));
            clauses.push(other(Test::equals(offset, Bytes::of(&[0, 0]), inversions & INVERT_FRAGMENT == 0)));
        }
        _ => clauses.push(other(Test::Unsure(Doubt::Unread))),
    }
    Some(clauses)
}
