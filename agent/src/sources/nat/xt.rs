//! iptables' extensions. Their payloads are the same in a legacy table and in nf_tables.

use super::entry::{Action, Clause, Dnat, Span};
use super::family::Family;
use crate::model::text;
use crate::sources::netlink::array;

const MULTIPORT_DESTINATION: u8 = 1;
const MULTIPORT_SLOTS: usize = 15;
const ADDRTYPE_LOCAL: u16 = 1 << 2;
const COMMENT_BYTES: usize = 256;
pub const MAP_ADDRESS: u32 = 1 << 0;
pub const MAP_PORT: u32 = 1 << 1;
const SHIFT_PORT: u32 = 1 << 5;

pub fn clause(name: &[u8], revision: u32, payload: &[u8]) -> Clause {
    let known = match (name, revision) {
        (b"tcp", 0) => destination_ports(payload, 4),
        (b"udp", 0) => destination_ports(payload, 1),
        (b"multiport", 1) => port_list(payload),
        (b"addrtype", 0) => local_destination(payload, 8),
        (b"addrtype", 1) => local_destination(payload, 4),
        (b"comment", 0) => payload.get(..COMMENT_BYTES).and_then(Clause::comment),
        _ => None,
    };
    known.unwrap_or_else(|| Clause::Unknown(format!("this use of the {} match", text::name(name))))
}

pub fn action(name: &[u8], revision: u32, payload: &[u8], family: Option<Family>) -> Action {
    let known = match name {
        b"DNAT" => family.and_then(|family| dnat(revision, payload, family)).map(Action::Dnat),
        b"LOG" | b"NFLOG" | b"MARK" | b"CONNMARK" => Some(Action::Continue),
        _ => None,
    };
    known.unwrap_or_else(|| {
        let what = format!("this use of the {} target", text::name(name));
        match name {
            b"REDIRECT" => Action::Divert { name: what, to_own_port: redirect_port(payload, family) },
            b"DNAT" | b"NETMAP" => Action::Divert { name: what, to_own_port: None },
            _ => Action::Unknown(what),
        }
    })
}

/// The payload is that of DNAT's first revision in each family.
fn redirect_port(payload: &[u8], family: Option<Family>) -> Option<u16> {
    let offset = if family? == Family::V4 { 16 } else { 36 };
    array(payload, offset).map(u16::from_be_bytes).filter(|port| *port != 0)
}

fn native_u16(payload: &[u8], offset: usize) -> Option<u16> {
    array(payload, offset).map(u16::from_ne_bytes)
}

fn all_zero(payload: &[u8], offset: usize, length: usize) -> Option<bool> {
    Some(payload.get(offset..offset + length)?.iter().all(|byte| *byte == 0))
}

/// `xt_tcp` and `xt_udp`: source ports, destination ports, then options and inversions.
fn destination_ports(payload: &[u8], option_bytes: usize) -> Option<Clause> {
    let span = |offset: usize| Span::new(native_u16(payload, offset)?, native_u16(payload, offset + 2)?);
    (span(0)? == Span::ALL && all_zero(payload, 8, option_bytes)?).then_some(Clause::Ports(span(4)?))
}

/// `xt_multiport_v1`: direction, count, ports, a flag on each port that starts a range, inversion.
fn port_list(payload: &[u8]) -> Option<Clause> {
    let [direction, count] = array(payload, 0)?;
    let starts_range: [u8; MULTIPORT_SLOTS] = array(payload, 32)?;
    if direction != MULTIPORT_DESTINATION || !all_zero(payload, 47, 1)? {
        return None;
    }
    let mut slots = starts_range.get(..usize::from(count))?.iter().enumerate();
    let port = |slot: usize| native_u16(payload, 2 + 2 * slot);
    let mut spans = Vec::new();
    while let Some((slot, is_range)) = slots.next() {
        let last = if *is_range == 0 { slot } else { slots.next()?.0 };
        spans.push(Span::new(port(slot)?, port(last)?)?);
    }
    Some(Clause::PortList(spans))
}

/// `xt_addrtype_info`: source types, destination types, then inversions and limits.
fn local_destination(payload: &[u8], flag_bytes: usize) -> Option<Clause> {
    let types = (native_u16(payload, 0)?, native_u16(payload, 2)?);
    (types == (0, ADDRTYPE_LOCAL) && all_zero(payload, 4, flag_bytes)?).then_some(Clause::Local)
}

/// Revision 0 is `nf_nat_ipv4_multi_range_compat`, 1 is `nf_nat_range` and 2 is `nf_nat_range2`.
/// Each has flags, the lowest and highest address, and the lowest and highest port.
fn dnat(revision: u32, payload: &[u8], family: Family) -> Option<Dnat> {
    let (range, address_bytes, allowed) = match (revision, family) {
        (0, Family::V4) => (payload.get(4..)?, 4, MAP_ADDRESS | MAP_PORT),
        (1, _) => (payload, 16, MAP_ADDRESS | MAP_PORT),
        (2, _) => (payload, 16, MAP_ADDRESS | MAP_PORT | SHIFT_PORT),
        _ => return None,
    };
    let flags = u32::from_ne_bytes(array(range, 0)?);
    let address = |slot: usize| family.address(range.get(4 + slot * address_bytes..)?);
    let port = |slot: usize| array(range, 4 + 2 * address_bytes + 2 * slot).map(u16::from_be_bytes);
    if flags & !allowed != 0 || flags & MAP_ADDRESS == 0 || address(0)? != address(1)? {
        return None;
    }
    Some(Dnat {
        address: address(0)?,
        ports: if flags & MAP_PORT == 0 { None } else { Some(Span::new(port(0)?, port(1)?)?) },
        base: if flags & SHIFT_PORT == 0 { None } else { Some(port(2)?) },
    })
}
