//! The other clients and ports for which a walk would have gone the same way.
//!
//! Whenever the walk tests the client's address or the dialled port, those that would have had another result
//! are taken out. What is left at the end needs no walk of its own. Taking out too much only costs more walks.

use std::cell::RefCell;
use std::net::IpAddr;

use crate::model::ruleset::{Bytes, Family, Network};
use crate::path::numbers::{self, Numbers, Range};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variable {
    Client,
    Port,
}

pub struct Alike {
    pub client: IpAddr,
    pub port: u16,
    left: [RefCell<Numbers>; 2],
}

/// Where in a value that a rule reads the variable's first bits are.
#[derive(Clone, Copy, Debug)]
pub struct Trace {
    pub variable: Variable,
    /// How many bits come before them.
    pub skip: u32,
    pub bits: u32,
}

impl Alike {
    /// The walk is for `client` and `port`, which are among those that follow.
    pub fn new(client: IpAddr, port: u16, clients: Numbers, ports: Numbers) -> Self {
        Self { client, port, left: [clients.into(), ports.into()] }
    }

    /// The clients, and the ports.
    pub fn finish(self) -> [Numbers; 2] {
        self.left.map(RefCell::into_inner)
    }

    fn value(&self, variable: Variable) -> Bytes {
        match variable {
            Variable::Client => Bytes::address(self.client),
            Variable::Port => Bytes::of(&self.port.to_be_bytes()),
        }
    }

    pub fn has_several(&self, variable: Variable) -> bool {
        self.left[variable as usize].borrow().has_several()
    }

    /// The walk has asked whether the variable is in one of these.
    pub fn split(&self, variable: Variable, ranges: impl IntoIterator<Item = Range, IntoIter: Clone>) {
        let ranges = ranges.into_iter();
        let mut left = self.left[variable as usize].borrow_mut();
        let value = self.value(variable).number;
        match () {
            _ if !left.has_several() => {}
            _ if ranges.clone().any(|range| range.contains(&value)) => *left = left.within(ranges),
            _ => left.remove(ranges),
        }
    }

    /// The walk has used the variable's very value.
    pub fn pin(&self, variable: Variable) {
        let value = self.value(variable).number;
        self.split(variable, [value..=value]);
    }

    pub fn split_by_networks(&self, networks: impl Iterator<Item = Network> + Clone) {
        let of_family = networks.filter(|it| Family::of(it.address) == Family::of(self.client));
        self.split(Variable::Client, of_family.map(numbers::of_network));
    }

    /// The walk has searched for `port` among these, each of which leads elsewhere.
    pub fn split_by_each_port(&self, port: u16, ports: impl Iterator<Item = u16>) {
        if port == self.port && self.has_several(Variable::Port) {
            ports.for_each(|port| self.split(Variable::Port, [port.into()..=port.into()]));
        }
    }

    /// The variable's values that put the same bits as `number` has into a value of `length` bytes.
    fn block(&self, trace: Trace, length: usize, number: u128) -> Range {
        let width = self.value(trace.variable).length;
        let at_top = number.checked_shl(128 - 8 * length as u32 + trace.skip).unwrap_or(0);
        let own = at_top >> (128 - 8 * width as u32);
        let free = Bytes::largest(width).checked_shr(trace.bits).unwrap_or(0);
        own & !free..=own | free
    }

    /// The walk has asked whether a value of `length` bytes is in one of these.
    pub fn split_traced(&self, trace: Trace, length: usize, ranges: impl Iterator<Item = Range> + Clone) {
        let block = |number: &u128| self.block(trace, length, *number);
        if trace.bits == 8 * length as u32 {
            let whole = |range: Range| *block(range.start()).start()..=*block(range.end()).end();
            return self.split(trace.variable, ranges.map(whole));
        }
        // Other bits have a say too, so each end of a range is a case of its own.
        for range in ranges {
            self.split(trace.variable, [block(range.start())]);
            if range.start() != range.end() {
                self.split(trace.variable, [block(range.end())]);
                self.split(trace.variable, [0..=*block(range.start()).end()]);
                self.split(trace.variable, [0..=*block(range.end()).end()]);
            }
        }
    }

    /// What is left of a trace in a value of which only the bits of `mask` stay, and those of `xor` are then flipped.
    pub fn masked(&self, trace: Trace, mask: Bytes, xor: Bytes) -> Option<Trace> {
        let own = |bytes: Bytes| {
            let at_top = bytes.number.checked_shl(128 - 8 * mask.length as u32 + trace.skip).unwrap_or(0);
            at_top & !u128::MAX.checked_shr(trace.bits).unwrap_or(0)
        };
        let bits = own(mask).leading_ones();
        if bits != own(mask).count_ones() || own(xor) != 0 {
            self.pin(trace.variable);
            return None;
        }
        (bits > 0).then_some(Trace { bits, ..trace })
    }
}
