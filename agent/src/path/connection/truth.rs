//! A value of which some bits are not known, and what a test of it comes to.

use std::ops::RangeInclusive;

use super::alike::Trace;
use super::packet::Byte;
use crate::model::ruleset::{Bytes, Doubt};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Truth {
    No,
    Maybe(Doubt),
    Yes,
}

impl From<bool> for Truth {
    fn from(is_true: bool) -> Self {
        if is_true { Self::Yes } else { Self::No }
    }
}

impl Truth {
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Maybe(a), Self::Maybe(b)) => Self::Maybe(a.max(b)),
            _ => self.min(other),
        }
    }

    pub fn inverted_if(self, inverted: bool) -> Self {
        match self {
            Self::No | Self::Yes => ((self == Self::Yes) != inverted).into(),
            maybe => maybe,
        }
    }
}

/// A value of which the bits in `free` can be anything, for the reason in `doubt`.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub bits: u128,
    pub free: u128,
    pub length: usize,
    pub doubt: Doubt,
    pub trace: Option<Trace>,
}

impl From<Bytes> for Reading {
    fn from(bytes: Bytes) -> Self {
        Self { bits: bytes.number, free: 0, length: bytes.length, doubt: Doubt::Unread, trace: None }
    }
}

impl Reading {
    pub fn anything(doubt: Doubt) -> Self {
        Self { bits: 0, free: u128::MAX, length: 16, doubt, trace: None }
    }

    pub fn of(bytes: impl Iterator<Item = Byte>, doubt: Doubt) -> Self {
        bytes.take(16).fold(Self { bits: 0, free: 0, length: 0, doubt, trace: None }, |all, byte| Self {
            bits: all.bits << 8 | u128::from(byte.bits),
            free: all.free << 8 | u128::from(byte.free),
            length: all.length + 1,
            ..all
        })
    }

    pub fn mark(mark: Option<u32>) -> Self {
        mark.map_or(Self::anything(Doubt::Unread), |mark| Bytes::native(mark).into())
    }

    /// Its first bytes. A register has zeros after a short value.
    pub fn cut(self, length: usize) -> Self {
        let length = length.min(16);
        let fit = |number: u128| match length.checked_sub(self.length) {
            Some(more) => number.checked_shl(8 * more as u32).unwrap_or(0),
            None => number.checked_shr(8 * (self.length - length) as u32).unwrap_or(0),
        };
        let kept = |trace: Trace| Trace {
            bits: trace.bits.min((8 * length as u32).saturating_sub(trace.skip)),
            ..trace
        };
        let trace = self.trace.map(kept).filter(|trace| trace.bits > 0);
        Self { bits: fit(self.bits), free: fit(self.free), length, doubt: self.doubt, trace }
    }

    pub fn exactly(self) -> Option<Bytes> {
        (self.free == 0).then_some(Bytes { number: self.bits, length: self.length })
    }

    pub fn within(self, range: &RangeInclusive<u128>) -> Truth {
        let highest = self.bits | self.free;
        let differs = range.start() == range.end() && range.start() & !self.free != self.bits;
        match () {
            _ if differs || highest < *range.start() || self.bits > *range.end() => Truth::No,
            _ if range.contains(&self.bits) && range.contains(&highest) => Truth::Yes,
            _ => Truth::Maybe(self.doubt),
        }
    }
}
