//! One `ipt_entry` or `ip6t_entry`: a fixed header, matches, and a target.

use crate::sources::nat::entry::{Action, Clause, Entry, Network, until_nul};
use crate::sources::nat::family::Family;
use crate::sources::nat::xt;
use crate::sources::netlink::array;

/// Before a match's or a target's payload: its size, its name and its revision.
const EXTENSION_HEADER: usize = 32;
const INTERFACE_BYTES: usize = 16;
const INVERT_INTERFACE: u8 = 0x01;
const INVERT_SOURCE: u8 = 0x08;
const INVERT_DESTINATION: u8 = 0x10;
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

    /// The standard target has no name. Its payload is an offset, or a negative verdict.
    pub fn verdict(&self) -> Option<i32> {
        array(self.bytes, self.payload_offset())
            .filter(|_| self.bytes[self.target + 2] == 0)
            .map(i32::from_ne_bytes)
    }
}

struct Extension<'a> {
    name: &'a [u8],
    revision: u32,
    payload: &'a [u8],
}

/// The first extension in `bytes`, and what follows it.
fn extension(bytes: &[u8]) -> Option<(Extension<'_>, &[u8])> {
    let (bytes, rest) = bytes.split_at_checked(usize::from(u16::from_ne_bytes(array(bytes, 0)?)))?;
    let (header, payload) = bytes.split_at_checked(EXTENSION_HEADER)?;
    Some((Extension { name: until_nul(&header[2..31]), revision: header[31].into(), payload }, rest))
}

pub fn entry(raw: &Raw<'_>, family: Family, name_at: impl FnOnce(usize) -> Option<String>) -> Option<Entry> {
    let layout = Layout::of(family);
    let mut clauses = header_clauses(raw.bytes, family)
        .unwrap_or_else(|| vec![Clause::Unknown("its test of addresses, interfaces or protocol".into())]);
    let mut matches = &raw.bytes[layout.matches..raw.target];
    while !matches.is_empty() {
        let (found, rest) = extension(matches)?;
        clauses.push(xt::clause(found.name, found.revision, found.payload));
        matches = rest;
    }
    let action = match raw.verdict() {
        Some(ACCEPT | DROP) => Action::Stop,
        Some(RETURN) => Action::Return,
        Some(next) if usize::try_from(next) == Ok(raw.offset + raw.bytes.len()) => Action::Continue,
        Some(verdict) => match usize::try_from(verdict).ok().and_then(name_at) {
            Some(chain) if raw.bytes[layout.flags] & layout.goto_flag != 0 => Action::Goto(chain),
            Some(chain) => Action::Jump(chain),
            None => Action::Unknown("its verdict".into()),
        },
        None => {
            let (target, _) = extension(&raw.bytes[raw.target..])?;
            xt::action(target.name, target.revision, target.payload, Some(family))
        }
    };
    Some(Entry::new(raw.offset as u64, clauses, action, true))
}

fn header_clauses(bytes: &[u8], family: Family) -> Option<Vec<Clause>> {
    let layout = Layout::of(family);
    let [flags, inversions] = array(bytes, layout.flags)?;
    let interfaces = 4 * family.address_bytes();
    let address = |slot: usize| family.address(bytes.get(slot * family.address_bytes()..)?);
    let interface = |slot: usize| array::<INTERFACE_BYTES>(bytes, interfaces + slot * INTERFACE_BYTES);
    if flags & !(layout.goto_flag | layout.harmless_flags) != 0
        || inversions & !(INVERT_INTERFACE | INVERT_SOURCE | INVERT_DESTINATION) != 0
        || interface(3)? != [0; INTERFACE_BYTES]
    {
        return None;
    }
    let mut clauses = Vec::new();
    let (network, negated) = (Network::masked(address(0)?, address(2)?)?, inversions & INVERT_SOURCE != 0);
    if network.prefix != 0 || negated {
        clauses.push(Clause::Source { network, negated });
    }
    let (network, negated) =
        (Network::masked(address(1)?, address(3)?)?, inversions & INVERT_DESTINATION != 0);
    if network.prefix != 0 || negated {
        clauses.push(Clause::Destination { network, negated });
    }
    let (compared, negated) = (until_nul(&interface(2)?).len(), inversions & INVERT_INTERFACE != 0);
    if compared != 0 || negated {
        clauses.push(Clause::interface(&interface(0)?[..compared], negated)?);
    }
    match u16::from_ne_bytes(array(bytes, interfaces + 4 * INTERFACE_BYTES)?) {
        0 => {}
        protocol => clauses.push(Clause::Protocol(protocol.try_into().ok()?)),
    }
    Some(clauses)
}
