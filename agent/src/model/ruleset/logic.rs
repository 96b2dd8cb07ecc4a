//! What a rule reads, tests and does, beyond the few forms in which engines publish a port.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

/// The kernel's numbers for what rules test.
pub mod bits {
    pub const STATE_INVALID: u32 = 1;
    pub const STATE_ESTABLISHED: u32 = 2;
    pub const STATE_RELATED: u32 = 4;
    pub const STATE_NEW: u32 = 8;
    pub const STATE_UNTRACKED: u32 = 64;
    pub const STATUS_SEEN_REPLY: u32 = 2;
    pub const STATUS_ASSURED: u32 = 4;
    pub const STATUS_CONFIRMED: u32 = 8;
    pub const STATUS_SNAT: u32 = 16;
    pub const STATUS_DNAT: u32 = 32;
    pub const ROUTE_UNICAST: u32 = 1;
    pub const ROUTE_LOCAL: u32 = 2;
}

/// At most 16 bytes, read as one big-endian number, which is how the kernel orders them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes {
    pub number: u128,
    pub length: usize,
}

impl Bytes {
    pub fn of(bytes: &[u8]) -> Self {
        let bytes = &bytes[..bytes.len().min(16)];
        let number = bytes.iter().fold(0, |number, byte| number << 8 | u128::from(*byte));
        Self { number, length: bytes.len() }
    }

    /// Marks, states and indexes are kept in the machine's own byte order.
    pub fn native(value: u32) -> Self {
        Self::of(&value.to_ne_bytes())
    }

    pub fn address(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self::of(&address.octets()),
            IpAddr::V6(address) => Self::of(&address.octets()),
        }
    }

    pub fn to_vec(self) -> Vec<u8> {
        self.number.to_be_bytes()[16 - self.length..].to_vec()
    }

    pub fn to_native(self) -> u32 {
        u32::from_ne_bytes((self.number as u32).to_be_bytes())
    }

    /// The largest number of this length.
    pub fn largest(length: usize) -> u128 {
        u128::MAX.checked_shr(128 - 8 * length.min(16) as u32).unwrap_or(0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Source,
    Destination,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    In,
    Out,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    Link,
    Network,
    Transport,
}

/// What a search for the route to one of the packet's addresses gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WayBack {
    Index,
    Name,
    Exists,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Header {
        layer: Layer,
        offset: usize,
        length: usize,
    },
    Family,
    EtherType,
    Protocol,
    PacketType,
    Mark,
    LinkName(Side),
    LinkIndex(Side),
    LinkType(Side),
    IsBridged,
    /// No packet that portleak follows has an IPv6 extension header. With `true`, it is only asked for.
    ExtensionHeader(bool),
    /// With a side, only the addresses of that link count as the host's.
    AddressType {
        end: End,
        on: Option<Side>,
    },
    Route {
        end: End,
        by_mark: bool,
        through: Option<Side>,
        result: WayBack,
    },
    State,
    Status,
    Direction,
    ConnectionMark,
    ConnectionProtocol,
    ConnectionAddress {
        is_reply: bool,
        end: End,
    },
    ConnectionPort {
        is_reply: bool,
        end: End,
    },
}

impl Field {
    pub const fn transport(offset: usize, length: usize) -> Self {
        Self::Header { layer: Layer::Transport, offset, length }
    }

    pub const fn network(offset: usize, length: usize) -> Self {
        Self::Header { layer: Layer::Network, offset, length }
    }

    pub const fn port(end: End) -> Self {
        Self::transport(if matches!(end, End::Source) { 0 } else { 2 }, 2)
    }

    pub fn address(family: super::Family, end: End) -> Self {
        let length = family.address_bytes();
        let source = if length == 4 { 12 } else { 8 };
        Self::network(if end == End::Source { source } else { source + length }, length)
    }
}

/// Whoever reads a value says how many of its first bytes count.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Field(Field),
    Constant(Bytes),
    /// `(value & mask) ^ xor`
    Bits {
        value: Box<Value>,
        mask: Bytes,
        xor: Bytes,
    },
    /// Turned from the machine's byte order to the network's, or back.
    Swapped {
        value: Box<Value>,
        length: usize,
    },
    /// What a map holds for the packet, from this byte on.
    Mapped {
        lookup: Arc<Lookup>,
        offset: usize,
    },
    /// One of so many numbers from `first` on, drawn for each connection.
    Roll {
        first: u32,
        count: u32,
    },
    /// With its name.
    Unknown(Arc<str>),
}

impl Value {
    pub fn masked(field: Field, mask: Bytes) -> Self {
        Self::Bits { value: Box::new(Self::Field(field)), mask, xor: Bytes { number: 0, ..mask } }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lookup {
    pub set: String,
    /// The values that follow one another from the key's start, with their lengths. The set says how many count.
    pub key: Vec<(Value, usize)>,
}

/// Why nobody can tell beforehand whether a packet passes a test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    Chance,
    /// On how many packets or connections have come before.
    Rate,
    Program,
    /// portleak cannot evaluate it.
    Unread,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Test {
    /// A value that the packet lacks fails it, negated or not.
    Within {
        value: Value,
        length: usize,
        ranges: Vec<RangeInclusive<u128>>,
        negated: bool,
    },
    Member {
        lookup: Lookup,
        negated: bool,
    },
    /// `ends` has the end of the packet for each of the set's parts.
    Ipset {
        index: u16,
        ends: Vec<End>,
        negated: bool,
    },
    All(Vec<Test>),
    Any(Vec<Test>),
    Not(Box<Test>),
    Unsure(Doubt),
}

impl Test {
    pub const ALWAYS: Self = Self::All(Vec::new());

    pub fn equals(value: Value, bytes: Bytes, negated: bool) -> Self {
        Self::Within { value, length: bytes.length, ranges: vec![bytes.number..=bytes.number], negated }
    }

    pub fn has_any_of(field: Field, flags: u32) -> Self {
        Self::equals(Value::masked(field, Bytes::native(flags)), Bytes::native(0), true)
    }

    pub fn inverted_if(self, inverted: bool) -> Self {
        if inverted { Self::Not(Box::new(self)) } else { self }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    SetMark(Value),
    SetConnectionMark(Value),
    /// `(to & !cleared) ^ (from & copied)`, between the packet's mark and the connection's.
    CopyMark {
        to_connection: bool,
        cleared: u32,
        copied: u32,
    },
    NoTrack,
    /// Adds to a set or deletes from it, so that later packets may fare otherwise. An ipset's name is its index.
    Edit(String),
    /// Logging, counting and the like.
    Nothing,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Logic {
    Test(Test),
    Effect(Effect),
}

/// What a rejected client is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    Reset,
    /// ICMP's "destination unreachable", with its code for IPv4 and for IPv6.
    Unreachable([u8; 2]),
}

impl Rejection {
    pub const PORT: Self = Self::Unreachable([3, 4]);
    pub const HOST: Self = Self::Unreachable([1, 3]);
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Translation {
    pub end: End,
    /// The family that it is for, where the table has both.
    pub family: Option<super::Family>,
    /// `None` is an address of the host's own, as REDIRECT and MASQUERADE choose it.
    pub address: Option<Value>,
    pub port: Option<Value>,
}

/// An action beyond those in which engines publish a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Deed {
    Reject(Rejection),
    Translate(Translation),
    /// The verdict that a map holds for the packet.
    ByMap(Lookup),
    /// A program gives the verdict.
    Queue,
    Unknown,
}
