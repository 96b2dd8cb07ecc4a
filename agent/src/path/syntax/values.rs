//! nf_tables' general tests and values in nft's words. They are for people to recognise a rule by, and never
//! go into a command.

use super::{Sets, protocol_name};
use crate::model::ruleset::{
    Action, Bytes, Clause, Datum, Effect, End, Entry, Family, Field, Layer, Logic, Lookup, Member, Network,
    Other, Rejection, Side, Test, Translation, Value, WayBack, until_nul,
};

const MAX_MEMBERS_SHOWN: usize = 8;
const STATES: [&str; 7] = ["invalid", "established", "related", "new", "", "", "untracked"];
const STATUSES: [&str; 6] = ["expected", "seen-reply", "assured", "confirmed", "snat", "dnat"];
const TCP_FLAGS: [&str; 8] = ["fin", "syn", "rst", "psh", "ack", "urg", "ecn", "cwr"];
const ROUTE_TYPES: [&str; 6] = ["unspec", "unicast", "local", "broadcast", "anycast", "multicast"];

pub fn verdict(action: &Action) -> Option<String> {
    Some(match action {
        Action::Jump(chain) => format!("jump {chain}"),
        Action::Goto(chain) => format!("goto {chain}"),
        Action::Return => "return".into(),
        Action::Accept => "accept".into(),
        Action::Drop => "drop".into(),
        _ => return None,
    })
}

/// nft leaves out the test of the protocol before such a clause.
pub fn reads_transport(clause: &Clause) -> bool {
    let Clause::Other(other) = clause else { return false };
    let value = match &other.meaning {
        Logic::Test(Test::Within { value, .. }) => Some(value),
        Logic::Test(Test::Member { lookup, .. }) => lookup.key.first().map(|(value, _)| value),
        _ => None,
    };
    matches!(value.and_then(field_of), Some(Field::Header { layer: Layer::Transport, .. }))
}

fn field_of(value: &Value) -> Option<Field> {
    match value {
        Value::Field(field) => Some(*field),
        Value::Bits { value, .. } | Value::Swapped { value, .. } => field_of(value),
        _ => None,
    }
}

fn flags(bits: u32, names: &[&str]) -> String {
    let set = names.iter().enumerate().filter(|(bit, _)| bits & (1 << bit) != 0).map(|(_, name)| *name);
    Some(Vec::from_iter(set).join(",")).filter(|names| !names.is_empty()).unwrap_or("0".to_owned())
}

fn pick<T>(end: End, source: T, destination: T) -> T {
    if end == End::Source { source } else { destination }
}

pub struct Speller<'a> {
    family: Option<Family>,
    /// `tcp`, `udp`, `icmp`, or `th` for any.
    transport: String,
    sets: &'a Sets<'a>,
}

impl<'a> Speller<'a> {
    pub fn new(family: Option<Family>, entry: &Entry, sets: &'a Sets<'a>) -> Self {
        let tested = entry
            .clauses
            .iter()
            .find_map(|it| if let Clause::Family(family) = it { Some(*family) } else { None });
        Self {
            family: family.or(tested),
            transport: entry.protocol().map_or("th".to_owned(), protocol_name),
            sets,
        }
    }

    pub fn clause(&self, other: &Other<Logic>) -> Option<String> {
        Some(match &other.meaning {
            _ if let Some(words) = &other.words => words.clone(),
            Logic::Test(Test::Within { value, length, ranges, negated }) => {
                let range = ranges.first()?;
                let [first, last] =
                    [*range.start(), *range.end()].map(|number| Bytes { number, length: *length });
                self.comparison(value, first, last, *negated)
            }
            Logic::Test(Test::Member { lookup, negated }) => {
                self.lookup(lookup, if *negated { "!= " } else { "" })
            }
            Logic::Effect(Effect::SetMark(value)) => {
                format!("meta mark set {}", self.value(value, Some(Field::Mark)))
            }
            Logic::Effect(Effect::SetConnectionMark(value)) => {
                format!("ct mark set {}", self.value(value, Some(Field::Mark)))
            }
            _ => "...".to_owned(),
        })
    }

    fn comparison(&self, value: &Value, first: Bytes, last: Bytes, negated: bool) -> String {
        let not = if negated { "!= " } else { "" };
        match value {
            // `ct state new,established` tests whether any of the bits is set.
            Value::Bits { value, mask, .. } if negated && last.number == 0 && self.is_of_flags(value) => {
                format!("{} {}", self.value(value, None), self.constant(value, *mask))
            }
            _ => format!("{} {not}{}", self.value(value, None), self.range(value, first, last)),
        }
    }

    fn is_of_flags(&self, value: &Value) -> bool {
        matches!(field_of(value), Some(field) if [Field::State, Field::Status, Field::transport(13, 1)].contains(&field))
    }

    fn range(&self, value: &Value, first: Bytes, last: Bytes) -> String {
        let address = |bytes: Bytes| {
            Family::ALL.into_iter().find(|it| it.address_bytes() == bytes.length)?.address(&bytes.to_vec())
        };
        let mask = Bytes { number: !(first.number ^ last.number), ..first };
        let is_address = self.name(field_of(value).unwrap_or(Field::Mark)).ends_with("addr");
        match address(first).zip(address(mask)).and_then(|(first, mask)| Network::masked(first, mask)) {
            _ if first == last => self.constant(value, first),
            Some(network) if is_address => network.to_string(),
            _ => format!("{}-{}", self.constant(value, first), self.constant(value, last)),
        }
    }

    /// A constant that `value` is compared with.
    fn constant(&self, value: &Value, bytes: Bytes) -> String {
        let all = bytes.to_vec();
        let native =
            if matches!(value, Value::Swapped { .. }) { bytes.number as u32 } else { bytes.to_native() };
        let named = |names: &[&str], index: u32| {
            names.get(index as usize).map_or(index.to_string(), |name| (*name).to_owned())
        };
        let Some(field) = field_of(value) else {
            return if bytes.length == 4 { native.to_string() } else { format!("{:#x}", bytes.number) };
        };
        match field {
            Field::State => flags(native, &STATES),
            Field::Status => flags(native, &STATUSES),
            Field::Direction => named(&["original", "reply"], bytes.number as u32),
            Field::PacketType => named(&["host", "broadcast", "multicast", "other"], bytes.number as u32),
            Field::AddressType { .. } => named(&ROUTE_TYPES, native),
            Field::Mark | Field::ConnectionMark => format!("{native:#010x}"),
            Field::LinkName(_) | Field::Route { result: WayBack::Name, .. } => {
                let name = until_nul(&all);
                format!(
                    "\"{}{}\"",
                    String::from_utf8_lossy(name),
                    if name.len() == all.len() { "*" } else { "" }
                )
            }
            Field::Route { result: WayBack::Exists, .. } => {
                named(&["missing", "exists"], u32::from(bytes.number != 0))
            }
            Field::LinkIndex(_) | Field::Route { .. } => native.to_string(),
            Field::Protocol | Field::ConnectionProtocol => protocol_name(bytes.number as u8),
            Field::EtherType => format!("{:#06x}", bytes.number),
            _ if field == Field::transport(13, 1) => flags(bytes.number as u32, &TCP_FLAGS),
            _ if self.name(field).ends_with("addr") => {
                let family = if bytes.length > 4 { Family::V6 } else { self.family.unwrap_or(Family::V4) };
                family.address(&[all, vec![0; 16]].concat()).map(|it| it.to_string()).unwrap_or_default()
            }
            _ => bytes.number.to_string(),
        }
    }

    /// A constant is spelled as a value of `like`.
    fn value(&self, value: &Value, like: Option<Field>) -> String {
        match value {
            Value::Field(field) => self.name(*field),
            Value::Constant(bytes) => self.constant(&like.map_or(value.clone(), Value::Field), *bytes),
            Value::Bits { value, mask, xor } if xor.number == 0 => {
                format!("{} & {}", self.value(value, like), self.constant(value, *mask))
            }
            Value::Bits { value, mask, xor } if mask.number ^ xor.number == Bytes::largest(mask.length) => {
                format!("{} | {}", self.value(value, like), self.constant(value, *xor))
            }
            Value::Bits { value, mask, xor } => {
                format!(
                    "{} & {} ^ {}",
                    self.value(value, like),
                    self.constant(value, *mask),
                    self.constant(value, *xor)
                )
            }
            Value::Swapped { value, .. } => self.value(value, like),
            Value::Mapped { lookup, .. } if lookup.set.starts_with("__") => "... map { ... }".to_owned(),
            Value::Mapped { lookup, .. } => format!("... map @{}", lookup.set),
            Value::Roll { count, .. } => format!("numgen ... mod {count}"),
            Value::Unknown(name) => name.to_string(),
        }
    }

    fn name(&self, field: Field) -> String {
        let side = |side: Side| if side == Side::In { "iif" } else { "oif" };
        let direction = |is_reply: bool| if is_reply { "reply" } else { "original" };
        let fib = |end: End, by_mark: bool, link: Option<Side>| {
            let parts = [Some(pick(end, "saddr", "daddr")), by_mark.then_some("mark"), link.map(side)];
            format!("fib {}", Vec::from_iter(parts.into_iter().flatten()).join(" . "))
        };
        match field {
            Field::Header { layer, offset, length } => self.header(layer, offset, length),
            Field::Family => "meta nfproto".into(),
            Field::EtherType => "meta protocol".into(),
            Field::Protocol => "meta l4proto".into(),
            Field::PacketType => "meta pkttype".into(),
            Field::Mark => "meta mark".into(),
            Field::LinkName(own) => format!("{}name", side(own)),
            Field::LinkIndex(own) => side(own).into(),
            Field::LinkType(own) => format!("meta {}type", side(own)),
            Field::IsBridged => "bridged".into(),
            Field::ExtensionHeader(_) => "exthdr ...".into(),
            Field::AddressType { end, on } => format!("{} type", fib(end, false, on)),
            Field::Route { end, by_mark, through, .. } => format!("{} oif", fib(end, by_mark, through)),
            Field::State => "ct state".into(),
            Field::Status => "ct status".into(),
            Field::Direction => "ct direction".into(),
            Field::ConnectionMark => "ct mark".into(),
            Field::ConnectionProtocol => "ct protocol".into(),
            Field::ConnectionAddress { is_reply, end } => {
                format!("ct {} {}", direction(is_reply), pick(end, "saddr", "daddr"))
            }
            Field::ConnectionPort { is_reply, end } => {
                format!("ct {} proto-{}", direction(is_reply), pick(end, "src", "dst"))
            }
        }
    }

    fn header(&self, layer: Layer, offset: usize, length: usize) -> String {
        let is_ipv6 = self.family == Some(Family::V6);
        let transport = |name: &str| format!("{} {name}", self.transport);
        match (layer, offset, length) {
            (Layer::Transport, 0, 2) => transport("sport"),
            (Layer::Transport, 2, 2) => transport("dport"),
            (Layer::Transport, 13, 1) => transport("flags"),
            (Layer::Transport, 0, 1) => transport("type"),
            (Layer::Network, 8, _) if is_ipv6 => "ip6 saddr".into(),
            (Layer::Network, 24, _) if is_ipv6 => "ip6 daddr".into(),
            (Layer::Network, 7, 1) if is_ipv6 => "ip6 hoplimit".into(),
            (Layer::Network, 12, _) if !is_ipv6 => "ip saddr".into(),
            (Layer::Network, 16, _) if !is_ipv6 => "ip daddr".into(),
            (Layer::Network, 8, 1) => "ip ttl".into(),
            (Layer::Network, 9, 1) => "ip protocol".into(),
            _ => format!("@{},{},{}", ["ll", "nh", "th"][layer as usize], 8 * offset, 8 * length),
        }
    }

    /// `between` goes between the key and the set.
    pub fn lookup(&self, lookup: &Lookup, between: &str) -> String {
        let set = self.sets.own.and_then(|sets| sets.get(&lookup.set));
        let parts = set.and_then(|set| set.parts_of(lookup)).unwrap_or_default();
        let key = Vec::from_iter(parts.iter().map(|(value, _)| self.value(value, None))).join(" . ");
        let Some(members) = set.and_then(|set| set.members.as_ref()).filter(|_| lookup.set.starts_with("__"))
        else {
            return format!("{key} {between}@{}", lookup.set);
        };
        let shown = members.iter().take(MAX_MEMBERS_SHOWN).map(|member| self.member(&parts, member));
        let shown =
            Vec::from_iter(shown.chain((members.len() > MAX_MEMBERS_SHOWN).then(|| "...".to_owned())));
        format!("{key} {between}{{ {} }}", shown.join(", "))
    }

    fn member(&self, parts: &[(&Value, usize)], member: &Member) -> String {
        let mut offset = 0;
        let mut words = Vec::new();
        for (value, length) in parts.iter().filter(|_| !member.first.is_empty()) {
            let part = |bytes: &[u8]| Bytes::of(bytes.get(offset..offset + length).unwrap_or_default());
            words.push(self.range(
                value,
                part(&member.first),
                part(member.last.as_ref().unwrap_or(&member.first)),
            ));
            offset += length.next_multiple_of(4);
        }
        let key = if words.is_empty() { "*".to_owned() } else { words.join(" . ") };
        match &member.datum {
            Some(Datum::Verdict(action)) => {
                format!("{key} : {}", verdict(action).unwrap_or("continue".into()))
            }
            _ => key,
        }
    }

    pub fn translation(&self, translation: &Translation) -> String {
        let family = translation.family.unwrap_or(Family::V4);
        let address = translation
            .address
            .as_ref()
            .map(|it| self.value(it, Some(Field::address(family, translation.end))));
        let port = translation
            .port
            .as_ref()
            .filter(|port| !matches!(port, Value::Mapped { .. }) || address.is_none());
        let port = port.map(|port| format!(":{}", self.value(port, Some(Field::port(End::Destination)))));
        match (address, port) {
            (Some(address), port) => {
                format!("{} to {address}{}", pick(translation.end, "snat", "dnat"), port.unwrap_or_default())
            }
            (None, Some(port)) => format!("{} to {port}", pick(translation.end, "masquerade", "redirect")),
            (None, None) => pick(translation.end, "masquerade", "redirect").to_owned(),
        }
    }

    pub fn rejection(&self, rejection: Rejection) -> String {
        let with = match rejection {
            Rejection::Reset => " with tcp reset",
            Rejection::Unreachable([3, 4] | [3, 3] | [4, 4]) => "",
            Rejection::Unreachable([13, 1]) => " with icmpx admin-prohibited",
            Rejection::Unreachable(_) => " with ...",
        };
        format!("reject{with}")
    }
}
