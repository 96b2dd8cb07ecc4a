//! What Linux 6.12 said about the rules of `captures/publish.sh`, as `captures/capture.py` saved it.

use std::io;

use proptest::sample::Index;

use crate::model::ruleset::{Family, TableId};
use crate::sources::netfilter::legacy::blob::{Blob, Info};
use crate::sources::netfilter::nftables::CHAIN_USES;
use crate::sources::netfilter::nftables::kernel::{self, Kernel, Query, text_attribute};
use crate::sources::netlink::{array, attributes, put_attribute};

pub struct Replay {
    /// Each message's type, family and attributes.
    pub messages: Vec<(u8, u8, Vec<u8>)>,
    pub dumped_chains: Vec<String>,
}

pub fn nftables() -> Replay {
    let mut bytes = &include_bytes!("captures/nftables.bin")[..];
    let mut messages = Vec::new();
    while let Some(length) = array(bytes, 0).map(u32::from_le_bytes) {
        let (message, rest) = bytes.split_at(length as usize);
        messages.push((message[4], message[16], message[20..].to_vec()));
        bytes = rest;
    }
    Replay { messages, dumped_chains: Vec::new() }
}

/// Its chains do not count their rules, since a hook that has lost them all would end the read.
pub fn damaged(damage: Vec<(Index, Index, u8)>) -> Replay {
    const CHAIN: u8 = 3;
    let mut kernel = nftables();
    for (_, _, fields) in kernel.messages.iter_mut().filter(|(kind, ..)| *kind == CHAIN) {
        let whole = std::mem::take(fields);
        for (kind, value) in attributes(&whole).filter(|(kind, _)| *kind != CHAIN_USES) {
            put_attribute(fields, kind, value);
        }
    }
    for (message, offset, byte) in damage {
        *offset.get_mut(&mut message.get_mut(&mut kernel.messages).2) = byte;
    }
    kernel
}

impl Kernel for Replay {
    fn ask(&mut self, query: Query<'_>, visit: &mut dyn FnMut(u8, &[u8])) -> io::Result<()> {
        let (wanted, filter) = match query {
            Query::Tables => (0, None),
            Query::Chains => (3, None),
            Query::AllRules => (6, None),
            Query::Sets(_) => (9, None),
            Query::Chain(table, chain) => (3, Some((table, kernel::CHAIN_NAME, chain))),
            Query::Rules(table, chain) => {
                self.dumped_chains.push(chain.to_owned());
                (6, Some((table, kernel::RULE_CHAIN, chain)))
            }
            Query::Elements(table, set) => (12, Some((table, kernel::LIST_SET, set))),
        };
        for (_, family, attributes) in self.messages.iter().filter(|(kind, ..)| *kind == wanted) {
            let passes = |(table, kind, name): (&TableId, u16, &str)| {
                *family == table.scope.number()
                    && text_attribute(attributes, 1) == Some(&table.name)
                    && text_attribute(attributes, kind) == Some(name)
            };
            if filter.is_none_or(passes) {
                visit(*family, attributes);
            }
        }
        Ok(())
    }
}

pub fn legacy_bytes(family: Family) -> Vec<u8> {
    match family {
        Family::V4 => include_bytes!("captures/iptables-legacy.bin").to_vec(),
        Family::V6 => include_bytes!("captures/ip6tables-legacy.bin").to_vec(),
    }
}

pub fn blob(family: Family, buffer: Vec<u8>) -> Blob {
    Blob { family, info: Info::parse(&array(&buffer, 0).unwrap()), buffer, start: Info::BYTES }
}

pub fn legacy(family: Family) -> Blob {
    blob(family, legacy_bytes(family))
}
