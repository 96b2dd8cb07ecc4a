//! One rule of any chain: what it tests and what it then does.

use std::fmt;
use std::net::IpAddr;

use super::{Deed, End, Family, Logic, Translation, Value};

/// Both ends are included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub first: u16,
    pub last: u16,
}

impl Span {
    pub const ALL: Self = Self { first: 0, last: u16::MAX };

    pub fn one(port: u16) -> Self {
        Self { first: port, last: port }
    }

    pub fn new(first: u16, last: u16) -> Option<Self> {
        (first <= last).then_some(Self { first, last })
    }

    pub fn contains(self, port: u16) -> bool {
        self.first <= port && port <= self.last
    }

    pub fn shared_with(self, other: Self) -> Option<Self> {
        Self::new(self.first.max(other.first), self.last.min(other.last))
    }

    pub fn spell(self, separator: char) -> String {
        let Self { first, last } = self;
        if first == last { first.to_string() } else { format!("{first}{separator}{last}") }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network {
    pub address: IpAddr,
    pub prefix: u8,
}

/// An address with its first bit at the top, so that both families share the arithmetic.
fn aligned_bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
        IpAddr::V6(address) => address.to_bits(),
    }
}

impl Network {
    /// `None` unless the mask is a prefix and the address has no bit outside it.
    pub fn masked(address: IpAddr, mask: IpAddr) -> Option<Self> {
        let mask = aligned_bits(mask);
        (mask.leading_ones() == mask.count_ones() && aligned_bits(address) & !mask == 0)
            .then_some(Self { address, prefix: mask.count_ones() as u8 })
    }

    pub fn single_address(self) -> Option<IpAddr> {
        (usize::from(self.prefix) == 8 * Family::of(self.address).address_bytes()).then_some(self.address)
    }

    pub fn contains(self, address: IpAddr) -> bool {
        let same_bits = (aligned_bits(address) ^ aligned_bits(self.address)).leading_zeros();
        address.is_ipv4() == self.address.is_ipv4() && same_bits >= u32::from(self.prefix)
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.prefix)
    }
}

/// Clauses keep their order, because iptables and netavark find a rule again by comparing them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Clause {
    Family(Family),
    Protocol(u8),
    Source {
        network: Network,
        negated: bool,
    },
    Destination {
        network: Network,
        negated: bool,
    },
    /// With `wildcard`, every interface whose name starts this way.
    Interface {
        name: String,
        wildcard: bool,
        negated: bool,
    },
    /// The destination is one of the host's addresses.
    Local,
    Ports(Span),
    PortList(Vec<Span>),
    Comment(String),
    Counter,
    /// netavark's `ct mark set meta mark | BITS`.
    MarkConnection(u32),
    Other(Box<Other<Logic>>),
}

/// A clause or an action of a form in which no engine publishes a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Other<T> {
    /// That of iptables' extension, or of nf_tables' expression.
    pub name: String,
    /// As its tool spells it, unless that follows from `meaning`.
    pub words: Option<String>,
    pub is_extension: bool,
    pub meaning: T,
}

impl<T> Other<T> {
    pub fn expression(name: &str, words: Option<String>, meaning: T) -> Box<Self> {
        Box::new(Self { name: name.to_owned(), words, is_extension: false, meaning })
    }

    pub fn extension(name: &str, words: Option<String>, meaning: T) -> Box<Self> {
        Box::new(Self { name: name.to_owned(), words, is_extension: true, meaning })
    }
}

impl Clause {
    /// From a name that ends at its first NUL, or has none if it is a prefix.
    pub fn interface(bytes: &[u8], negated: bool) -> Option<Self> {
        let name = until_nul(bytes);
        let ordinary = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
        (!name.is_empty() && name.iter().all(ordinary)).then(|| Self::Interface {
            name: String::from_utf8_lossy(name).into_owned(),
            wildcard: name.len() == bytes.len(),
            negated,
        })
    }

    pub fn comment(bytes: &[u8]) -> Option<Self> {
        str::from_utf8(until_nul(bytes)).ok().map(|text| Self::Comment(text.to_owned()))
    }
}

pub fn until_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.iter().position(|byte| *byte == 0).unwrap_or(bytes.len())]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dnat {
    pub address: IpAddr,
    /// `None` leaves the port as it is.
    pub ports: Option<Span>,
    /// The host port that goes to the first of `ports`, in a shifted range.
    pub base: Option<u16>,
}

impl Dnat {
    /// `None` where the kernel picks a port for each connection.
    pub fn target_port(&self, host_port: u16) -> Option<u16> {
        match (self.ports, self.base) {
            (None, _) => Some(host_port),
            (Some(Span { first, last }), Some(base)) => {
                let offset = u32::from(host_port.wrapping_sub(base)) % (u32::from(last - first) + 1);
                Some(first + offset as u16)
            }
            (Some(ports), None) if ports.first == ports.last => Some(ports.first),
            (Some(ports), None) => ports.contains(host_port).then_some(host_port),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// The packet goes on to the next rule.
    Continue,
    Jump(String),
    Goto(String),
    Return,
    Accept,
    Drop,
    Dnat(Dnat),
    /// The target is looked up in the named map, by protocol and port and perhaps address.
    DnatByMap {
        map: String,
        family: Family,
        keyed_by_address: bool,
        translation: Box<Translation>,
    },
    Other(Box<Other<Deed>>),
}

impl Action {
    /// Whether no later rule of the table sees the packet.
    pub fn is_verdict(&self) -> bool {
        matches!(self, Self::Accept | Self::Drop)
    }

    pub fn deed(&self) -> Option<&Deed> {
        if let Self::Other(other) = self { Some(&other.meaning) } else { None }
    }

    pub fn changes_destination(&self) -> bool {
        matches!(self, Self::Dnat(_) | Self::DnatByMap { .. })
            || matches!(self.deed(), Some(Deed::Translate(Translation { end: End::Destination, .. })))
    }

    /// The port of the host's own that a REDIRECT names.
    pub fn redirected_port(&self) -> Option<u16> {
        match self.deed()? {
            Deed::Translate(Translation { address: None, port: Some(Value::Constant(port)), .. }) => {
                port.number.try_into().ok()
            }
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// What deletes it: nf_tables' handle, or its offset in a legacy table.
    pub handle: u64,
    pub clauses: Vec<Clause>,
    pub action: Action,
    /// Whether its action is an iptables extension, so that iptables is the tool for it.
    pub by_iptables: bool,
    /// Whether it has the kernel track connections.
    pub uses_conntrack: bool,
    /// Covers every port that it can match. Kept because a shared chain is searched once per jump.
    pub span: Span,
}

impl Entry {
    pub fn new(handle: u64, clauses: Vec<Clause>, action: Action, by_iptables: bool) -> Self {
        Self { handle, clauses, action, by_iptables, uses_conntrack: false, span: Span::ALL }.finished()
    }

    /// For when its clauses have changed.
    pub fn finished(mut self) -> Self {
        let cover = |a: Span, b: Span| Span { first: a.first.min(b.first), last: a.last.max(b.last) };
        let span = self.clauses.iter().find_map(|clause| match clause {
            Clause::Ports(span) => Some(*span).filter(|span| *span != Span::ALL),
            Clause::PortList(spans) => spans.iter().copied().reduce(cover),
            _ => None,
        });
        self.span = span.unwrap_or(Span::ALL);
        self.clauses.shrink_to_fit();
        self
    }

    pub fn protocol(&self) -> Option<u8> {
        self.clauses.iter().find_map(|clause| match clause {
            Clause::Protocol(number) => Some(*number),
            _ => None,
        })
    }

    pub fn comment(&self) -> Option<&str> {
        self.clauses.iter().find_map(|clause| match clause {
            Clause::Comment(text) => Some(text.as_str()),
            _ => None,
        })
    }

    pub fn other_clause(&self) -> Option<&Other<Logic>> {
        self.clauses.iter().find_map(|clause| match clause {
            Clause::Other(other) => Some(&**other),
            _ => None,
        })
    }

    /// The one interface whose packets it matches.
    pub fn only_interface(&self) -> Option<&str> {
        self.clauses.iter().find_map(|clause| match clause {
            Clause::Interface { name, wildcard: false, negated: false } => Some(name.as_str()),
            _ => None,
        })
    }

    pub fn leads_to(&self) -> Option<&str> {
        match &self.action {
            Action::Jump(chain) | Action::Goto(chain) => Some(chain),
            _ => None,
        }
    }
}
