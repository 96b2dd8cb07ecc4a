//! nf_tables' registers, holding what a value means instead of the value.

use crate::sources::nat::family::Family;

const SLOTS: usize = 16;
const SLOT_BYTES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Family,
    Protocol,
    DestinationPort,
    InputInterface,
    Mark,
    /// The mark with these bits set.
    MarkWith(u32),
    DestinationType,
    /// The first `length` bytes of an address in the header, perhaps masked.
    Address {
        family: Family,
        is_source: bool,
        length: usize,
        mask: Option<&'a [u8]>,
    },
    Constant(&'a [u8]),
    /// What a map holds for the packet's protocol and port, and perhaps its address.
    Mapped {
        map: &'a str,
        keyed_by_address: bool,
    },
}

/// A place in the register file, in 32-bit words.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Slot(usize);

impl Slot {
    /// Registers 1 to 4 are 128 bits wide. Registers 8 to 23 are the same memory in 32-bit steps.
    pub fn of_register(register: u32) -> Option<Self> {
        match register as usize {
            wide @ 1..=4 => Some(Self((wide - 1) * 4)),
            narrow @ 8..=23 => Some(Self(narrow - 8)),
            _ => None,
        }
    }

    /// Where the next part of a concatenation is, after a part of this length.
    pub fn after(self, bytes: usize) -> Self {
        Self(self.0 + bytes.div_ceil(SLOT_BYTES))
    }
}

#[derive(Default)]
pub struct Registers<'a>([Option<Value<'a>>; SLOTS]);

impl<'a> Registers<'a> {
    pub fn get(&self, slot: Slot) -> Option<Value<'a>> {
        self.0.get(slot.0).copied().flatten()
    }

    pub fn set(&mut self, slot: Slot, bytes: usize, mut value: Option<Value<'a>>) {
        for covered in self.0.iter_mut().take(slot.after(bytes.max(1)).0).skip(slot.0) {
            *covered = value.take();
        }
    }
}
