//! The requests that nf_tables is sent.

use std::io::{self, ErrorKind};

use rustix::io::Errno;
use rustix::net::netlink::NETFILTER;

use crate::sources::nat::entry::until_nul;
use crate::sources::nat::family::Family;
use crate::sources::nat::modules;
use crate::sources::nat::table::TableId;
use crate::sources::netlink::{self, Netlink, attribute, put_attribute, put_nested};

pub const INET: u8 = 1;
const SUBSYSTEM: u8 = 10;
const GET_TABLE: u8 = 1;
const GET_CHAIN: u8 = 4;
const GET_RULE: u8 = 7;
const DELETE_RULE: u8 = 8;
const GET_ELEMENTS: u8 = 13;
const DELETE_ELEMENTS: u8 = 14;
const GET_GENERATION: u8 = 16;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const GENERATION: u16 = 1;
/// In a chain, a rule and a list of elements alike.
const TABLE: u16 = 1;
pub const CHAIN_NAME: u16 = 3;
pub const RULE_CHAIN: u16 = 2;
pub const RULE_HANDLE: u16 = 3;
pub const LIST_SET: u16 = 2;
pub const LIST_ELEMENTS: u16 = 3;
const LIST_ITEM: u16 = 1;
pub const ELEMENT_KEY: u16 = 1;
const DATA_VALUE: u16 = 1;

#[derive(Clone, Copy, Debug)]
pub enum Query<'a> {
    Tables,
    Chain(TableId, &'a str),
    Rules(TableId, &'a str),
    Elements(TableId, &'a str),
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

    /// All or nothing, and nothing (`ErrorKind::Interrupted`) if the ruleset has changed at all.
    pub fn delete(&mut self, table: TableId, deletions: &[Deletion<'_>]) -> io::Result<()> {
        let batch_header = vec![0, 0, 0, SUBSYSTEM];
        let mut begin = batch_header.clone();
        put_attribute(&mut begin, GENERATION, &self.generation.to_be_bytes());
        let mut messages = vec![(BATCH_BEGIN, 0, begin)];
        for (index, deletion) in deletions.iter().enumerate() {
            let (kind, payload) = match deletion {
                Deletion::Rule { chain, handle } => {
                    let mut payload = naming(table, RULE_CHAIN, chain);
                    put_attribute(&mut payload, RULE_HANDLE, &handle.to_be_bytes());
                    (DELETE_RULE, payload)
                }
                Deletion::Element { map, key } => {
                    let mut payload = naming(table, LIST_SET, map);
                    put_nested(&mut payload, LIST_ELEMENTS, |list| {
                        put_nested(list, LIST_ITEM, |item| {
                            put_nested(item, ELEMENT_KEY, |data| put_attribute(data, DATA_VALUE, key));
                        });
                    });
                    (DELETE_ELEMENTS, payload)
                }
            };
            let flags = if index + 1 == deletions.len() { netlink::ACK } else { 0 };
            messages.push((message(kind), flags, payload));
        }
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

/// The start of a request about one named thing in a table.
fn naming(table: TableId, kind: u16, name: &str) -> Vec<u8> {
    let mut payload = vec![table.family.map_or(INET, Family::number), 0, 0, 0];
    put_attribute(&mut payload, TABLE, &[table.name.as_bytes(), &[0]].concat());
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
