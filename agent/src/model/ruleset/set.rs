//! nf_tables' sets and maps, and ipsets.

use super::{Action, Family, Lookup, Value};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Set {
    pub key_bytes: usize,
    /// `None` if it has too many to read.
    pub members: Option<Vec<Member>>,
}

impl Set {
    /// The values that make up a rule's key to it, each with its length. `None` if they do not add up.
    pub fn parts_of<'a>(&self, lookup: &'a Lookup) -> Option<Vec<(&'a Value, usize)>> {
        let mut parts = Vec::new();
        let mut left = self.key_bytes;
        for (value, length) in &lookup.key {
            let length = if matches!(value, Value::Mapped { .. }) { left } else { left.min(*length) };
            parts.push((value, Some(length).filter(|length| *length <= 16)?));
            left = left.saturating_sub(length.next_multiple_of(4));
            if left == 0 {
                return Some(parts);
            }
        }
        None
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// Each part of the key is padded to four bytes. It is empty for a member that takes what no other does.
    pub first: Vec<u8>,
    /// Where each part's range ends, unless the member is one key.
    pub last: Option<Vec<u8>>,
    pub datum: Option<Datum>,
    pub comment: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Datum {
    Bytes(Vec<u8>),
    Verdict(Action),
}

/// The kernel is asked about its members one at a time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ipset {
    pub name: String,
    pub family: Option<Family>,
    /// `None` for a type that portleak cannot ask about.
    pub parts: Option<Vec<IpsetPart>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpsetPart {
    Address,
    ProtocolAndPort,
    Port,
    Link,
}
