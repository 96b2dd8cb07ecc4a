//! iptables' matches, but for those that ask conntrack.

use super::{Extension, Options, flag_names};
use crate::model::ruleset::{
    Bytes, Clause, Doubt, End, Family, Field, Side, Span, Test, Value, WayBack, bits, until_nul,
};
use crate::model::text;
use crate::sources::netlink::array;

const MULTIPORT_DESTINATION: u8 = 1;
const MULTIPORT_SLOTS: usize = 15;
const COMMENT_BYTES: usize = 256;
const TCP_FLAGS: [&str; 6] = ["FIN", "SYN", "RST", "PSH", "ACK", "URG"];
const ADDRESS_TYPES: [&str; 9] = [
    "UNSPEC",
    "UNICAST",
    "LOCAL",
    "BROADCAST",
    "ANYCAST",
    "MULTICAST",
    "BLACKHOLE",
    "UNREACHABLE",
    "PROHIBIT",
];

pub(super) fn ports(field: Field, spans: &[Span], negated: bool) -> Test {
    let ranges = spans.iter().map(|span| span.first.into()..=span.last.into()).collect();
    Test::Within { value: Value::Field(field), length: 2, ranges, negated }
}

fn byte_within(field: Field, first: u8, last: u8) -> Test {
    Test::Within {
        value: Value::Field(field),
        length: 1,
        ranges: vec![first.into()..=last.into()],
        negated: false,
    }
}

impl Extension<'_> {
    /// The forms that engines write.
    pub(super) fn engines_clause(&self) -> Option<Clause> {
        let is_zero = |offset: usize, length: usize| {
            self.payload.get(offset..offset + length).is_some_and(|bytes| bytes.iter().all(|byte| *byte == 0))
        };
        let is_local = || self.u16(0) == Some(0) && self.u16(2) == Some(1 << bits::ROUTE_LOCAL);
        match (self.name, self.revision) {
            (b"tcp", 0) if self.span(0)? == Span::ALL && is_zero(8, 4) => self.span(4).map(Clause::Ports),
            (b"udp", 0) if self.span(0)? == Span::ALL && is_zero(8, 1) => self.span(4).map(Clause::Ports),
            (b"multiport", 1) if self.u8(0)? == MULTIPORT_DESTINATION && is_zero(47, 1) => {
                self.port_list().map(Clause::PortList)
            }
            (b"addrtype", 0) if is_local() && is_zero(4, 8) => Some(Clause::Local),
            (b"addrtype", 1) if is_local() && is_zero(4, 4) => Some(Clause::Local),
            (b"comment", 0) => Clause::comment(self.payload.get(..COMMENT_BYTES)?),
            _ => None,
        }
    }

    pub(super) fn options(&self, family: Option<Family>) -> Option<Options> {
        match (self.name, self.revision) {
            (b"tcp", 0) => self.tcp(),
            (b"udp", 0) => self.both_ports(self.u8(8)?),
            (b"multiport", 1) => self.multiport(),
            (b"addrtype", 0) => {
                self.address_types(u32::from(self.u32(4)? != 0) | u32::from(self.u32(8)? != 0) << 1)
            }
            (b"addrtype", 1) => self.address_types(self.u32(4)?),
            (b"conntrack", 3) => self.conntrack(family),
            (b"state", 0) => self.state(),
            (b"mark", 1) => self.mark(Field::Mark),
            (b"connmark", 1) => self.mark(Field::ConnectionMark),
            (b"iprange", 1) => self.address_ranges(family),
            (b"set", 1..=4) => self.ipset(),
            (b"icmp" | b"icmp6", 0) => self.icmp(),
            (b"pkttype", 0) => self.packet_type(),
            (b"rpfilter", 0) => self.reverse_path(),
            (b"physdev", 0) => self.bridged(),
            (b"limit", 0) => self.limit(),
            (b"recent", 0 | 1) => self.recent(),
            (b"statistic", 0) => self.statistic(),
            (b"comment" | b"nfacct", _) => Some(Options::elided(Test::ALWAYS)),
            // They match only packets with an IPv6 extension header.
            (b"rt" | b"frag" | b"hbh" | b"dst", _) => Some(Options::elided(Test::ALWAYS.inverted_if(true))),
            (b"hashlimit" | b"connlimit" | b"quota", _) => Some(Options::elided(Test::Unsure(Doubt::Rate))),
            (b"owner" | b"cgroup" | b"bpf", _) => Some(Options::elided(Test::Unsure(Doubt::Program))),
            _ => None,
        }
    }

    fn span(&self, offset: usize) -> Option<Span> {
        Span::new(self.u16(offset)?, self.u16(offset + 2)?)
    }

    /// `xt_tcp` and `xt_udp` start with the source ports and the destination ports.
    fn both_ports(&self, inversions: u8) -> Option<Options> {
        let mut options = Options::default();
        for (slot, end, option) in [(0, End::Source, "--sport"), (1, End::Destination, "--dport")] {
            let span = self.span(4 * slot)?;
            let negated = inversions & (1 << slot) != 0;
            if span != Span::ALL || negated {
                let words = format!("{option} {}", span.spell(':'));
                options.add(negated, &words, ports(Field::port(end), &[span], negated));
            }
        }
        Some(options)
    }

    fn tcp(&self) -> Option<Options> {
        let [option, mask, flags, inversions] = array(self.payload, 8)?;
        let mut options = self.both_ports(inversions)?;
        if option != 0 {
            options.add(inversions & 8 != 0, &format!("--tcp-option {option}"), Test::Unsure(Doubt::Unread));
        }
        let negated = inversions & 4 != 0;
        if mask != 0 || flags != 0 || negated {
            let [of, set] = [mask, flags].map(|bits| flag_names(bits.into(), &TCP_FLAGS));
            let value = Value::masked(Field::transport(13, 1), Bytes::of(&[mask]));
            options.add(
                negated,
                &format!("--tcp-flags {of} {set}"),
                Test::equals(value, Bytes::of(&[flags]), negated),
            );
        }
        Some(options)
    }

    /// `xt_multiport_v1`: direction, count, ports, a flag on each port that starts a range, inversion.
    fn port_list(&self) -> Option<Vec<Span>> {
        let starts_range: [u8; MULTIPORT_SLOTS] = array(self.payload, 32)?;
        let mut slots = starts_range.get(..usize::from(self.u8(1)?))?.iter().enumerate();
        let port = |slot: usize| self.u16(2 + 2 * slot);
        let mut spans = Vec::new();
        while let Some((slot, is_range)) = slots.next() {
            let last = if *is_range == 0 { slot } else { slots.next()?.0 };
            spans.push(Span::new(port(slot)?, port(last)?)?);
        }
        Some(spans)
    }

    fn multiport(&self) -> Option<Options> {
        let (option, ends): (_, &[End]) = match self.u8(0)? {
            0 => ("--sports", &[End::Source]),
            MULTIPORT_DESTINATION => ("--dports", &[End::Destination]),
            _ => ("--ports", &[End::Source, End::Destination]),
        };
        let spans = self.port_list()?;
        let negated = self.u8(47)? != 0;
        let list = Vec::from_iter(spans.iter().map(|span| span.spell(':'))).join(",");
        let test = Test::Any(ends.iter().map(|end| ports(Field::port(*end), &spans, false)).collect());
        Some(Options::of(negated, &format!("{option} {list}"), test.inverted_if(negated)))
    }

    fn address_types(&self, flags: u32) -> Option<Options> {
        let on = [(4, Side::In), (8, Side::Out)].into_iter().find(|(bit, _)| flags & bit != 0).map(|it| it.1);
        let mut options = Options::default();
        for (slot, end, option) in [(0, End::Source, "--src-type"), (1, End::Destination, "--dst-type")] {
            let types = u32::from(self.u16(2 * slot)?);
            let negated = flags & (1 << slot) != 0;
            let numbers = (0..16).filter(|it| types & (1 << it) != 0).map(|it| Bytes::native(it).number);
            let ranges = numbers.map(|number| number..=number).collect();
            let test = Test::Within {
                value: Value::Field(Field::AddressType { end, on }),
                length: 4,
                ranges,
                negated,
            };
            if types != 0 {
                options.add(negated, &format!("{option} {}", flag_names(types, &ADDRESS_TYPES)), test);
            }
        }
        options.words +=
            on.map_or("", |side| if side == Side::In { " --limit-iface-in" } else { " --limit-iface-out" });
        Some(options)
    }

    fn mark(&self, field: Field) -> Option<Options> {
        let mark = self.u32(0)?;
        let mask = self.u32(4)?;
        let negated = self.u8(8)? != 0;
        let words = if mask == u32::MAX {
            format!("--mark {mark:#x}")
        } else {
            format!("--mark {mark:#x}/{mask:#x}")
        };
        let test = Test::equals(Value::masked(field, Bytes::native(mask)), Bytes::native(mark), negated);
        Some(Options::of(negated, &words, test))
    }

    fn address_ranges(&self, family: Option<Family>) -> Option<Options> {
        let flags = self.u8(64)?;
        let mut options = Options::default();
        for (slot, end, option) in [(0, End::Source, "--src-range"), (1, End::Destination, "--dst-range")] {
            let first = self.address(32 * slot, family)?;
            let last = self.address(32 * slot + 16, family)?;
            let negated = flags & (16 << slot) != 0;
            let test = Test::Within {
                value: Value::Field(Field::address(family?, end)),
                length: family?.address_bytes(),
                ranges: vec![Bytes::address(first).number..=Bytes::address(last).number],
                negated,
            };
            if flags & (1 << slot) != 0 {
                options.add(negated, &format!("{option} {first}-{last}"), test);
            }
        }
        Some(options)
    }

    /// The set's name is not in the rule, so its words are made later.
    fn ipset(&self) -> Option<Options> {
        const RETURN_NOMATCH: u8 = 1 << 7;
        let flags = self.u8(3).filter(|flags| flags & RETURN_NOMATCH == 0)?;
        // Later revisions can also test the member's counters.
        if self.revision >= 3 && self.payload.get(4..)?.iter().any(|byte| *byte != 0) {
            return None;
        }
        let end = |part: u8| if flags & (1 << part) != 0 { End::Source } else { End::Destination };
        let ends = (1..=self.u8(2)?.min(6)).map(end).collect();
        let test = Test::Ipset { index: self.u16(0)?, ends, negated: flags & 1 != 0 };
        Some(Options { words: String::new(), tests: vec![test] })
    }

    fn icmp(&self) -> Option<Options> {
        const ANY: u8 = 0xff;
        let [kind, first, last, inversions] = array(self.payload, 0)?;
        let is_ipv4 = self.name == b"icmp";
        let test = match kind {
            ANY if is_ipv4 => Test::ALWAYS,
            _ => Test::All(vec![
                byte_within(Field::transport(0, 1), kind, kind),
                byte_within(Field::transport(1, 1), first, last),
            ]),
        };
        let code = if first == last { format!("/{first}") } else { String::new() };
        let words = format!("--{}-type {kind}{code}", if is_ipv4 { "icmp" } else { "icmpv6" });
        Some(Options::of(inversions & 1 != 0, &words, test.inverted_if(inversions & 1 != 0)))
    }

    fn packet_type(&self) -> Option<Options> {
        let kind = u8::try_from(self.u32(0)?).ok()?;
        let name = ["unicast", "broadcast", "multicast", "otherhost"].get(usize::from(kind))?;
        let negated = self.u32(4)? != 0;
        let test = Test::equals(Value::Field(Field::PacketType), Bytes::of(&[kind]), negated);
        Some(Options::of(negated, &format!("--pkt-type {name}"), test))
    }

    fn reverse_path(&self) -> Option<Options> {
        let flags = self.u8(0)?;
        let through = Some(Side::In).filter(|_| flags & 1 == 0);
        let route =
            Field::Route { end: End::Source, by_mark: flags & 2 != 0, through, result: WayBack::Index };
        let names = ["--loose", "--validmark", "--accept-local", "--invert"].into_iter().enumerate();
        let words =
            names.filter(|(bit, _)| flags & (1 << bit) != 0).flat_map(|(_, name)| [" ", name]).collect();
        Some(Options {
            words,
            tests: vec![Test::equals(Value::Field(route), Bytes::native(0), flags & 8 == 0)],
        })
    }

    fn bridged(&self) -> Option<Options> {
        const BRIDGED: u8 = 4;
        let [inversions, BRIDGED] = array(self.payload, 64)? else { return None };
        let negated = inversions & BRIDGED != 0;
        let test = Test::equals(Value::Field(Field::IsBridged), Bytes::of(&[1]), negated);
        Some(Options::of(negated, "--physdev-is-bridged", test))
    }

    fn limit(&self) -> Option<Options> {
        const TICKS_A_SECOND: u32 = 10_000;
        let period = self.u32(0).filter(|period| *period > 0)?;
        let units = [("sec", 1), ("min", 60), ("hour", 3600), ("day", 86_400)];
        let (unit, seconds) = units.into_iter().find(|(_, seconds)| seconds * TICKS_A_SECOND >= period)?;
        let words = format!("--limit {}/{unit}", seconds * TICKS_A_SECOND / period);
        Some(Options::of(false, &words, Test::Unsure(Doubt::Rate)))
    }

    fn recent(&self) -> Option<Options> {
        const SET: u8 = 2;
        let [mode, inverted] = array(self.payload, 8)?;
        let mut words = flag_names(mode.into(), &["--rcheck", "--set", "--update", "--remove"]);
        for (option, value) in [("seconds", self.u32(0)?), ("hitcount", self.u32(4)?)] {
            if value != 0 {
                words += &format!(" --{option} {value}");
            }
        }
        words += &format!(" --name {}", text::name(until_nul(self.payload.get(10..210)?)));
        let test =
            if mode & SET != 0 { Test::ALWAYS.inverted_if(inverted != 0) } else { Test::Unsure(Doubt::Rate) };
        Some(Options::of(inverted != 0, &words, test))
    }

    fn statistic(&self) -> Option<Options> {
        let words = match self.u16(0)? {
            0 => {
                format!("--mode random --probability {:.5}", f64::from(self.u32(4)?) / f64::from(1_u32 << 31))
            }
            _ => format!("--mode nth --every {}", u64::from(self.u32(4)?) + 1),
        };
        Some(Options::of(self.u16(2)? != 0, &words, Test::Unsure(Doubt::Chance)))
    }
}
