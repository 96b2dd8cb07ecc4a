//! Reads the kernel's type information in place. aya's own reader is private, and costs too much
//! time and memory to run twice.

use std::ffi::CStr;

use anyhow::{Context, Result, bail, ensure};

use crate::sources::netlink::array;

const MAGIC: u16 = 0xeb9f;
const HEADER_BYTES: u32 = 24;
const POINTER: u8 = 2;
const STRUCT: u8 = 4;
const UNION: u8 = 5;
const ENUM: u8 = 6;
pub const TYPEDEF: u8 = 8;
pub const FUNCTION: u8 = 12;
const KINDS: usize = 20;
const MAX_NESTING: u32 = 8;

pub struct Types<'a> {
    types: &'a [u8],
    strings: &'a [u8],
    /// By type id, where its record starts.
    starts: Vec<u32>,
    /// By kind: the id and the name's offset of each named type.
    named: [Vec<(u32, u32)>; KINDS],
}

fn word(bytes: &[u8], offset: usize) -> Option<u32> {
    array(bytes, offset).map(u32::from_ne_bytes)
}

fn kind_and_length(info: u32) -> (u8, usize) {
    ((info >> 24) as u8 & 0x1f, info as usize & 0xffff)
}

impl<'a> Types<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        ensure!(array(bytes, 0).map(u16::from_ne_bytes) == Some(MAGIC), "it is not BTF");
        let section = |at: usize| {
            let start = word(bytes, 4)? as usize + word(bytes, at)? as usize;
            bytes.get(start..start + word(bytes, at + 4)? as usize)
        };
        let (types, strings) = section(8).zip(section(16)).context("it is cut short")?;
        let mut parsed = Self { types, strings, starts: vec![0], named: Default::default() };
        let mut at = 0;
        while let (Some(name), Some(info)) = (word(types, at), word(types, at + 4)) {
            let (kind, length) = kind_and_length(info);
            if matches!(kind, STRUCT | ENUM | TYPEDEF | FUNCTION) {
                parsed.named[usize::from(kind)].push((parsed.starts.len() as u32, name));
            }
            parsed.starts.push(at as u32);
            at += 12
                + match kind {
                    2 | 7..=12 | 16 | 18 => 0,
                    1 | 14 | 17 => 4,
                    3 => 12,
                    6 | 13 => 8 * length,
                    4 | 5 | 15 | 19 => 12 * length,
                    _ => bail!("it has a kind of type ({kind}) that is newer than this portleak"),
                };
        }
        Ok(parsed)
    }

    fn is_called(&self, offset: u32, name: &str) -> bool {
        let start = offset as usize;
        self.strings.get(start + name.len()) == Some(&0) && self.strings[start..].starts_with(name.as_bytes())
    }

    fn find(&self, kind: u8, name: &str) -> impl Iterator<Item = u32> {
        self.named[usize::from(kind)]
            .iter()
            .filter(move |(_, own)| self.is_called(*own, name))
            .map(|(id, _)| *id)
    }

    pub fn has(&self, kind: u8, name: &str) -> bool {
        self.find(kind, name).next().is_some()
    }

    /// A type's `info` word and its items of `size` bytes each.
    fn items(&self, id: u32, size: usize) -> Option<(u32, std::slice::ChunksExact<'a, u8>)> {
        let at = *self.starts.get(id as usize)? as usize;
        let info = word(self.types, at + 4)?;
        Some((info, self.types.get(at + 12..at + 12 + size * kind_and_length(info).1)?.chunks_exact(size)))
    }

    /// The byte offset of a member, which may sit inside anonymous structs and unions.
    pub fn offset(&self, structure: &str, member: &str) -> Result<u32> {
        let found = self.find(STRUCT, structure).find_map(|id| self.member(id, member, MAX_NESTING));
        found.with_context(|| format!("struct {structure} has no member {member}"))
    }

    fn member(&self, id: u32, name: &str, depth: u32) -> Option<u32> {
        let (info, mut members) =
            self.items(id, 12).filter(|(info, _)| matches!(kind_and_length(*info).0, STRUCT | UNION))?;
        members.find_map(|member| {
            let has_bit_fields = info >> 31 == 1;
            let offset = (word(member, 8)? & if has_bit_fields { 0xff_ffff } else { u32::MAX }) / 8;
            match word(member, 0)? {
                0 => self.member(word(member, 4)?, name, depth.checked_sub(1)?)?.checked_add(offset),
                own => self.is_called(own, name).then_some(offset),
            }
        })
    }

    pub fn enumerator(&self, enumeration: &str, name: &str) -> Option<u32> {
        self.enumerators(enumeration).find(|(own, _)| *own == name).map(|(_, value)| value)
    }

    pub fn enumerators(&self, enumeration: &str) -> impl Iterator<Item = (&'a str, u32)> {
        let items =
            self.find(ENUM, enumeration).filter_map(|id| self.items(id, 8)).flat_map(|(_, items)| items);
        items.filter_map(|item| {
            let name = CStr::from_bytes_until_nul(self.strings.get(word(item, 0)? as usize..)?).ok()?;
            Some((name.to_str().ok()?, word(item, 4)?))
        })
    }

    /// BTF in which these types have their ids and all others are blank: enough to attach by name.
    /// With aya's full parse in its place, each command without an agent would take about 25 ms longer.
    pub fn skeleton(&self, wanted: &[(u8, String)]) -> Vec<u8> {
        let found: Vec<_> = wanted
            .iter()
            .filter_map(|(kind, name)| Some((self.find(*kind, name).next()?, *kind, name)))
            .collect();
        let record = |name: u32, kind: u8| [name, u32::from(kind) << 24, 0].map(u32::to_ne_bytes).concat();
        let mut types =
            record(0, POINTER).repeat(found.iter().map(|(id, ..)| *id as usize).max().unwrap_or(0));
        let mut strings = vec![0];
        for (id, kind, name) in found {
            types[12 * (id as usize - 1)..][..12].copy_from_slice(&record(strings.len() as u32, kind));
            strings.extend(name.bytes().chain([0]));
        }
        let sizes = [HEADER_BYTES, 0, types.len() as u32, types.len() as u32, strings.len() as u32];
        [&MAGIC.to_ne_bytes()[..], &[1, 0], &sizes.map(u32::to_ne_bytes).concat(), &types, &strings].concat()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `struct { int a; union { int b; }; }` called s, and a function f.
    fn sample() -> Vec<u8> {
        let types: [u32; 21] = [
            1,
            4 << 24 | 2,
            16,
            3,
            0,
            0,
            0,
            2,
            64,
            0,
            5 << 24 | 1,
            8,
            5,
            0,
            32,
            7,
            12 << 24,
            0,
            0,
            2 << 24,
            0,
        ];
        let header: [u32; 6] = [0x0001_eb9f, 24, 0, 84, 84, 9];
        let words = header.iter().chain(&types).flat_map(|word| word.to_ne_bytes());
        words.chain(*b"\0s\0a\0b\0f\0").collect()
    }

    #[test]
    fn a_member_of_an_anonymous_union_is_found() {
        let bytes = sample();
        let types = Types::parse(&bytes).unwrap();
        assert_eq!((types.offset("s", "a").unwrap(), types.offset("s", "b").unwrap()), (0, 12));
        assert_eq!(types.offset("s", "c").unwrap_err().to_string(), "struct s has no member c");
    }

    #[test]
    fn aya_finds_a_function_under_its_own_id_in_the_skeleton() {
        let bytes = sample();
        let skeleton = Types::parse(&bytes).unwrap().skeleton(&[(FUNCTION, "f".into())]);
        assert!(aya::Btf::parse(&skeleton, Default::default()).is_ok());
        assert_eq!(Types::parse(&skeleton).unwrap().find(FUNCTION, "f").collect::<Vec<_>>(), [3]);
    }

    proptest! {
        #![proptest_config(crate::tests::fuzz::config())]
        #[test]
        fn damaged_btf_never_panics(bytes in crate::tests::fuzz::damaged(sample())) {
            if let Ok(types) = Types::parse(&bytes) {
                let _ = (types.offset("s", "b"), types.enumerator("s", "a"), types.skeleton(&[(FUNCTION, "f".into())]));
            }
        }
    }
}
