//! nf_tables' registers, holding what a value means instead of the value.

use crate::model::ruleset::Value;

const SLOTS: usize = 16;
const SLOT_BYTES: usize = 4;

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
        Self(self.0.saturating_add(bytes.div_ceil(SLOT_BYTES).max(1)))
    }
}

/// Each value with its length in bytes.
#[derive(Default)]
pub struct Registers([Option<(Value, usize)>; SLOTS]);

impl Registers {
    pub fn get(&self, slot: Slot) -> Option<&(Value, usize)> {
        self.0.get(slot.0)?.as_ref()
    }

    pub fn set(&mut self, slot: Slot, bytes: usize, value: Value) {
        let mut value = Some((value, bytes));
        for covered in self.0.iter_mut().take(slot.after(bytes).0).skip(slot.0) {
            *covered = value.take();
        }
    }

    /// For what a map gives, whose length the rule does not tell. `at` is given each word's offset.
    pub fn fill_from(&mut self, slot: Slot, at: impl Fn(usize) -> Value) {
        for (word, covered) in self.0.iter_mut().skip(slot.0).enumerate() {
            *covered = Some((at(word * SLOT_BYTES), SLOT_BYTES));
        }
    }

    /// The values that follow one another from `slot` on.
    pub fn row(&self, mut slot: Slot) -> Vec<(Value, usize)> {
        let mut row = Vec::new();
        // What one map has given is a key of another only by itself, or keys would nest without end.
        while let Some(part) =
            self.get(slot).filter(|it| row.is_empty() || !matches!(it.0, Value::Mapped { .. }))
        {
            slot = slot.after(part.1);
            row.push(part.clone());
        }
        row
    }
}
