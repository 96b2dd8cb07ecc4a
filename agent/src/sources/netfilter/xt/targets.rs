//! iptables' targets.

use std::net::{IpAddr, SocketAddr};

use super::Extension;
use crate::model::ruleset::{
    Action, Bytes, Clause, Deed, Dnat, Effect, End, Entry, Family, Field, Logic, Other, Rejection, Span,
    Translation, Value,
};
use crate::sources::netfilter::{MAP_ADDRESS, MAP_PORT};
use crate::sources::netlink::array;

const SHIFT_PORT: u32 = 1 << 5;
/// They change nothing that portleak follows.
const HARMLESS: [&str; 13] = [
    "LOG", "NFLOG", "TRACE", "AUDIT", "TCPMSS", "CHECKSUM", "TOS", "DSCP", "CLASSIFY", "TTL", "HL", "TEE",
    "SECMARK",
];

/// `nf_nat_range`, or one of its kin.
struct Range {
    flags: u32,
    addresses: [IpAddr; 2],
    ports: Option<Span>,
    base: Option<u16>,
}

fn xor_into(field: Field, value: u32, mask: u32) -> Value {
    Value::Bits {
        value: Box::new(Value::Field(field)),
        mask: Bytes::native(!mask),
        xor: Bytes::native(value),
    }
}

impl Extension<'_> {
    /// `None` if the target, or this use of it, is not understood.
    pub(super) fn target(&self, name: &str, entry: &mut Entry, family: Option<Family>) -> Option<()> {
        let words = |options: String| Some(["-j ", name, &options].concat());
        if let Some((options, effect)) = self.effect(name) {
            entry.uses_conntrack |= name == "CT" && effect != Effect::NoTrack;
            entry.clauses.push(Clause::Other(Other::extension(name, words(options), Logic::Effect(effect))));
            return Some(());
        }
        let (options, deed) = match name {
            "DNAT" if let Some(dnat) = self.range(family?).and_then(engines_dnat) => {
                entry.action = Action::Dnat(dnat);
                return Some(());
            }
            "DNAT" | "SNAT" | "REDIRECT" | "MASQUERADE" | "NETMAP" => self.translation(name, family?)?,
            "REJECT" => self.rejection(family?)?,
            "NFQUEUE" => (format!(" --queue-num {}", self.u16(0)?), Deed::Queue),
            _ => return None,
        };
        entry.action = Action::Other(Other::extension(name, words(options), deed));
        Some(())
    }

    fn effect(&self, name: &str) -> Option<(String, Effect)> {
        Some(match (name, self.revision) {
            ("MARK", 2) => {
                let [value, mask] = [self.u32(0)?, self.u32(4)?];
                (
                    format!(" --set-xmark {value:#x}/{mask:#x}"),
                    Effect::SetMark(xor_into(Field::Mark, value, mask)),
                )
            }
            ("CONNMARK", 1) => self.connection_mark(self.u8(12)?)?,
            ("CONNMARK", 2) if self.u8(13)? == 0 => self.connection_mark(self.u8(14)?)?,
            ("NOTRACK", _) => (String::new(), Effect::NoTrack),
            ("CT", _) if self.u16(0)? & 3 != 0 => (" --notrack".to_owned(), Effect::NoTrack),
            // A connection in another zone is another connection.
            ("CT", _) if self.u32(0)? == 0 => (" ...".to_owned(), Effect::Nothing),
            ("SET", 1..) => {
                let index = self.u16(0).filter(|added| *added != u16::MAX).or(self.u16(4))?;
                (" ...".to_owned(), Effect::Edit(index.to_string()))
            }
            _ if HARMLESS.contains(&name) => (" ...".to_owned(), Effect::Nothing),
            _ => return None,
        })
    }

    fn connection_mark(&self, mode: u8) -> Option<(String, Effect)> {
        let [value, own_mask, packets_mask] = [self.u32(0)?, self.u32(4)?, self.u32(8)?];
        let masks = format!("--nfmask {packets_mask:#x} --ctmask {own_mask:#x}");
        Some(match mode {
            0 => (
                format!(" --set-xmark {value:#x}/{own_mask:#x}"),
                Effect::SetConnectionMark(xor_into(Field::ConnectionMark, value, own_mask)),
            ),
            1 => (
                format!(" --save-mark {masks}"),
                Effect::CopyMark { to_connection: true, cleared: own_mask, copied: packets_mask },
            ),
            _ => (
                format!(" --restore-mark {masks}"),
                Effect::CopyMark { to_connection: false, cleared: packets_mask, copied: own_mask },
            ),
        })
    }

    /// IPv4's revision 0 is `nf_nat_ipv4_multi_range_compat`, and revision 2 is `nf_nat_range2`. Each has
    /// flags, the lowest and highest address, and the lowest and highest port.
    fn range(&self, family: Family) -> Option<Range> {
        let (range, address_bytes) = match (self.revision, family) {
            (0, Family::V4) => (self.payload.get(4..)?, 4),
            (0..=2, _) => (self.payload, 16),
            _ => return None,
        };
        let flags = u32::from_ne_bytes(array(range, 0)?);
        let address = |slot: usize| family.address(range.get(4 + slot * address_bytes..)?);
        let port = |slot: usize| array(range, 4 + 2 * address_bytes + 2 * slot).map(u16::from_be_bytes);
        Some(Range {
            flags,
            addresses: [address(0)?, address(1)?],
            ports: if flags & MAP_PORT == 0 { None } else { Some(Span::new(port(0)?, port(1)?)?) },
            base: if flags & SHIFT_PORT == 0 || self.revision < 2 { None } else { Some(port(2)?) },
        })
    }

    fn translation(&self, name: &str, family: Family) -> Option<(String, Deed)> {
        let Range { flags, addresses: [first, last], ports, .. } = self.range(family)?;
        let end = if matches!(name, "SNAT" | "MASQUERADE") { End::Source } else { End::Destination };
        let has_address = flags & MAP_ADDRESS != 0;
        let address = match name {
            "REDIRECT" | "MASQUERADE" => None,
            "NETMAP" => Some(Value::Unknown(name.into())),
            _ if !has_address => Some(Value::Field(Field::address(family, end))),
            _ if first == last => Some(Value::Constant(Bytes::address(first))),
            _ => Some(Value::Unknown("a range of addresses".into())),
        };
        let option = if end == End::Source { "--to-source" } else { "--to-destination" };
        let options = match (&address, ports) {
            (None, None) => String::new(),
            (None, Some(ports)) => format!(" --to-ports {}", ports.spell('-')),
            (Some(Value::Constant(_)), None) => format!(" {option} {first}"),
            (Some(Value::Constant(_)), Some(ports)) if ports.first == ports.last => {
                format!(" {option} {}", SocketAddr::new(first, ports.first))
            }
            (Some(Value::Field(_)), Some(ports)) => format!(" {option} :{}", ports.spell('-')),
            _ => " ...".to_owned(),
        };
        let port = ports.map(|ports| match ports.first == ports.last {
            true => Value::Constant(Bytes::of(&ports.first.to_be_bytes())),
            false => Value::Unknown("a range of ports".into()),
        });
        Some((options, Deed::Translate(Translation { end, family: Some(family), address, port })))
    }

    fn rejection(&self, family: Family) -> Option<(String, Deed)> {
        let (name, code) = match (family, self.u32(0)?) {
            (Family::V4, 7) | (Family::V6, 6) => {
                return Some((" --reject-with tcp-reset".to_owned(), Deed::Reject(Rejection::Reset)));
            }
            (Family::V4, 0) => ("icmp-net-unreachable", 0),
            (Family::V4, 1) => ("icmp-host-unreachable", 1),
            (Family::V4, 2) => ("icmp-proto-unreachable", 2),
            (Family::V4, 3) => ("icmp-port-unreachable", 3),
            (Family::V4, 5) => ("icmp-net-prohibited", 9),
            (Family::V4, 6) => ("icmp-host-prohibited", 10),
            (Family::V4, 8) => ("icmp-admin-prohibited", 13),
            (Family::V6, 0) => ("icmp6-no-route", 0),
            (Family::V6, 1) => ("icmp6-adm-prohibited", 1),
            (Family::V6, 3) => ("icmp6-addr-unreachable", 3),
            (Family::V6, 4) => ("icmp6-port-unreachable", 4),
            (Family::V6, 7) => ("icmp6-policy-fail", 5),
            (Family::V6, 8) => ("icmp6-reject-route", 6),
            _ => return None,
        };
        Some((format!(" --reject-with {name}"), Deed::Reject(Rejection::Unreachable([code; 2]))))
    }
}

fn engines_dnat(Range { flags, addresses: [first, last], ports, base }: Range) -> Option<Dnat> {
    let allowed = MAP_ADDRESS | MAP_PORT | if base.is_some() { SHIFT_PORT } else { 0 };
    (flags & !allowed == 0 && flags & MAP_ADDRESS != 0 && first == last).then_some(Dnat {
        address: first,
        ports,
        base,
    })
}
