//! The requests that nf_tables is sent.

use std::io::{self, ErrorKind};

use rustix::io::Errno;
use rustix::net::netlink::NETFILTER;

use crate::model::KernelRule;
use crate::model::ruleset::{TableId, until_nul};
use crate::sources::netfilter::modules;
use crate::sources::netlink::{self, Netlink, attribute, put_attribute, put_nested};

const SUBSYSTEM: u8 = 10;
const GET_TABLE: u8 = 1;
const GET_CHAIN: u8 = 4;
const NEW_RULE: u8 = 6;
const GET_RULE: u8 = 7;
const DELETE_RULE: u8 = 8;
const GET_SET: u8 = 10;
const NEW_ELEMENTS: u8 = 12;
const GET_ELEMENTS: u8 = 13;
const DELETE_ELEMENTS: u8 = 14;
const GET_GENERATION: u8 = 16;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const GENERATION: u16 = 1;
/// In a chain, a rule and a list of elements alike.
pub const TABLE: u16 = 1;
pub const CHAIN_NAME: u16 = 3;
pub const RULE_CHAIN: u16 = 2;
pub const RULE_HANDLE: u16 = 3;
pub const RULE_EXPRESSIONS: u16 = 4;
const RULE_COMPATIBILITY: u16 = 5;
pub const RULE_USER_DATA: u16 = 7;
const COMPATIBLE_PROTOCOL: u16 = 1;
const COMPATIBLE_FLAGS: u16 = 2;
const CREATE_AT_END: u16 = 0xc00;
pub const LIST_SET: u16 = 2;
pub const LIST_ELEMENTS: u16 = 3;
const LIST_ITEM: u16 = 1;
pub const ELEMENT_KEY: u16 = 1;
const DATA_VALUE: u16 = 1;

#[derive(Clone, Copy, Debug)]
pub enum Query<'a> {
    Tables,
    /// Of all tables.
    Chains,
    AllRules,
    Sets(&'a TableId),
    Chain(&'a TableId, &'a str),
    Rules(&'a TableId, &'a str),
    Elements(&'a TableId, &'a str),
}

/// The seam at which tests replay what a real kernel said.
pub trait Kernel {
    /// Passes each reply's family and attributes to `visit`.
    fn ask(&mut self, query: Query<'_>, visit: &mut dyn FnMut(u8, &[u8])) -> io::Result<()>;
}

pub enum Deletion<'a> {
    Rule { chain: &'a str, handle: u64 },
    Element { map: &'a str, key: &'a [u8] },
}

impl Deletion<'_> {
    fn request(&self, table: &TableId) -> Vec<u8> {
        match self {
            Self::Rule { chain, handle } => {
                let mut payload = naming(table, RULE_CHAIN, chain);
                put_attribute(&mut payload, RULE_HANDLE, &handle.to_be_bytes());
                payload
            }
            Self::Element { map, key } => {
                let mut payload = naming(table, LIST_SET, map);
                put_nested(&mut payload, LIST_ELEMENTS, |list| {
                    put_nested(list, LIST_ITEM, |item| {
                        put_nested(item, ELEMENT_KEY, |data| put_attribute(data, DATA_VALUE, key));
                    });
                });
                payload
            }
        }
    }
}

pub struct Nftables {
    netlink: Netlink,
    /// Changes with every transaction. All that is read belongs to this one, or is thrown away.
    pub generation: u32,
}

impl Nftables {
    /// `None` on a kernel that is not running nf_tables.
    pub fn open() -> io::Result<Option<Self>> {
        if !modules::nftables_may_be_present() {
            return Ok(None);
        }
        let open = || {
            let mut netlink = Netlink::open(Some(NETFILTER))?;
            generation(&mut netlink).map(|generation| Self { netlink, generation })
        };
        match open() {
            // The first is a kernel without nfnetlink, the second one without the subsystem.
            Err(error)
                if matches!(Errno::from_io_error(&error), Some(Errno::PROTONOSUPPORT | Errno::INVAL)) =>
            {
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    /// Runs `read`, and ends in `ErrorKind::Interrupted` if the ruleset changed meanwhile.
    pub fn consistently<T>(&mut self, read: impl FnOnce(&mut Self) -> io::Result<T>) -> io::Result<T> {
        let result = read(self);
        if generation(&mut self.netlink)? == self.generation {
            result
        } else {
            Err(ErrorKind::Interrupted.into())
        }
    }

    /// The request that would make a rule or an element again. iptables' matches are checked against `protocol`.
    pub fn copy(
        &mut self,
        table: &TableId,
        of: &Deletion<'_>,
        protocol: Option<u8>,
    ) -> io::Result<KernelRule> {
        let kind = if matches!(of, Deletion::Rule { .. }) { GET_RULE } else { GET_ELEMENTS };
        let mut reply = Vec::new();
        self.netlink.request(message(kind), 0, &of.request(table), |_, bytes| reply = bytes.to_vec())?;
        let fields = reply.get(4..).unwrap_or_default();
        let keep = |request: &mut Vec<u8>, kind: u16| {
            attribute(fields, kind).into_iter().for_each(|value| put_attribute(request, kind, value));
        };
        Ok(match of {
            Deletion::Rule { chain, .. } => {
                let mut request = naming(table, RULE_CHAIN, chain);
                keep(&mut request, RULE_EXPRESSIONS);
                keep(&mut request, RULE_USER_DATA);
                put_nested(&mut request, RULE_COMPATIBILITY, |fields| {
                    put_attribute(
                        fields,
                        COMPATIBLE_PROTOCOL,
                        &u32::from(protocol.unwrap_or(0)).to_be_bytes(),
                    );
                    put_attribute(fields, COMPATIBLE_FLAGS, &[0; 4]);
                });
                KernelRule::Rule(request)
            }
            Deletion::Element { map, .. } => {
                let mut request = naming(table, LIST_SET, map);
                keep(&mut request, LIST_ELEMENTS);
                KernelRule::Element(request)
            }
        })
    }

    pub fn add(&mut self, copies: &[KernelRule]) -> io::Result<()> {
        let changes = copies.iter().filter_map(|copy| match copy {
            KernelRule::Rule(request) => Some((message(NEW_RULE), CREATE_AT_END, request.clone())),
            KernelRule::Element(request) => Some((message(NEW_ELEMENTS), CREATE_AT_END, request.clone())),
            KernelRule::Legacy { .. } => None,
        });
        self.commit(changes.collect())
    }

    pub fn delete(&mut self, table: &TableId, deletions: &[Deletion<'_>]) -> io::Result<()> {
        let change = |deletion: &Deletion| {
            let kind = if matches!(deletion, Deletion::Rule { .. }) { DELETE_RULE } else { DELETE_ELEMENTS };
            (message(kind), 0, deletion.request(table))
        };
        self.commit(deletions.iter().map(change).collect())
    }

    /// All or nothing, and nothing (`ErrorKind::Interrupted`) if the ruleset has changed at all.
    fn commit(&mut self, mut messages: Vec<(u16, u16, Vec<u8>)>) -> io::Result<()> {
        let Some((_, flags, _)) = messages.last_mut() else { return Ok(()) };
        *flags |= netlink::ACK;
        let batch_header = vec![0, 0, 0, SUBSYSTEM];
        let mut begin = batch_header.clone();
        put_attribute(&mut begin, GENERATION, &self.generation.to_be_bytes());
        messages.insert(0, (BATCH_BEGIN, 0, begin));
        messages.push((BATCH_END, 0, batch_header));
        self.netlink.batch(&messages).map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::RESTART) => ErrorKind::Interrupted.into(),
            _ => error,
        })
    }
}

impl Kernel for Nftables {
    fn ask(&mut self, query: Query<'_>, visit: &mut dyn FnMut(u8, &[u8])) -> io::Result<()> {
        let (kind, flags, payload) = match query {
            Query::Tables => (GET_TABLE, netlink::DUMP, vec![0; 4]),
            Query::Chains => (GET_CHAIN, netlink::DUMP, vec![0; 4]),
            Query::AllRules => (GET_RULE, netlink::DUMP, vec![0; 4]),
            Query::Sets(table) => (GET_SET, netlink::DUMP, in_table(table)),
            Query::Chain(table, chain) => (GET_CHAIN, 0, naming(table, CHAIN_NAME, chain)),
            Query::Rules(table, chain) => (GET_RULE, netlink::DUMP, naming(table, RULE_CHAIN, chain)),
            Query::Elements(table, set) => (GET_ELEMENTS, netlink::DUMP, naming(table, LIST_SET, set)),
        };
        self.netlink.request(message(kind), flags, &payload, |_, reply| {
            if let Some(([family, ..], attributes)) = reply.split_first_chunk::<4>() {
                visit(*family, attributes);
            }
        })
    }
}

fn generation(netlink: &mut Netlink) -> io::Result<u32> {
    let mut generation = None;
    netlink.request(message(GET_GENERATION), 0, &[0; 4], |_, reply| {
        generation = reply.get(4..).and_then(|attributes| be_u32(attributes, GENERATION));
    })?;
    generation.ok_or_else(|| io::Error::other("the kernel did not give the ruleset's generation"))
}

fn message(kind: u8) -> u16 {
    u16::from_be_bytes([SUBSYSTEM, kind])
}

fn in_table(table: &TableId) -> Vec<u8> {
    let mut payload = vec![table.scope.number(), 0, 0, 0];
    put_attribute(&mut payload, TABLE, &[table.name.as_bytes(), &[0]].concat());
    payload
}

/// The start of a request about one named thing in a table.
fn naming(table: &TableId, kind: u16, name: &str) -> Vec<u8> {
    let mut payload = in_table(table);
    put_attribute(&mut payload, kind, &[name.as_bytes(), &[0]].concat());
    payload
}

pub fn be_u32(attributes: &[u8], kind: u16) -> Option<u32> {
    attribute(attributes, kind)?.try_into().ok().map(u32::from_be_bytes)
}

pub fn be_u64(attributes: &[u8], kind: u16) -> Option<u64> {
    attribute(attributes, kind)?.try_into().ok().map(u64::from_be_bytes)
}

pub fn text_attribute(attributes: &[u8], kind: u16) -> Option<&str> {
    str::from_utf8(until_nul(attribute(attributes, kind)?)).ok()
}

/// The bytes of an `nft_data` attribute that is not a verdict.
pub fn data(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    attribute(attribute(attributes, kind)?, DATA_VALUE)
}

/// User data is a list of type, length and value, a byte each for the first two. Type 0 is the comment.
pub fn user_comment(mut user_data: &[u8]) -> Option<&[u8]> {
    loop {
        let ([kind, length], rest) = user_data.split_first_chunk()?;
        let (value, rest) = rest.split_at_checked(usize::from(*length))?;
        if *kind == 0 {
            return Some(until_nul(value));
        }
        user_data = rest;
    }
}
