//! Turns a rule's expressions, which are a small register program, back into clauses and an action.

use std::io;

use super::kernel::{
    RULE_EXPRESSIONS, RULE_HANDLE, RULE_USER_DATA, be_u32, be_u64, data, text_attribute, user_comment,
};
use super::registers::{Registers, Slot, Value};
use crate::model::text;
use crate::sources::nat::entry::{Action, Clause, Dnat, Entry, Network, Span};
use crate::sources::nat::family::Family;
use crate::sources::nat::xt;
use crate::sources::netlink::{attribute, attributes};

const VERDICT_REGISTER: u32 = 0;
const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;
const EQUAL: u32 = 0;
const UNEQUAL: u32 = 1;
const AT_MOST: u32 = 3;
const AT_LEAST: u32 = 5;
const ROUTE_TYPE_LOCAL: u32 = 2;

/// A rule whose anonymous sets have not been fetched yet.
pub struct Decoded {
    handle: u64,
    clauses: Vec<Clause>,
    action: Action,
    by_iptables: bool,
    /// The index of a clause, and the set that it gets its ports from.
    port_sets: Vec<(usize, String)>,
    pub lookup: Option<PortLookup>,
}

/// A set or map of any sort that is searched for the packet's port.
#[derive(Clone)]
pub struct PortLookup {
    pub set: String,
    /// The index of the clause that stands for it.
    pub clause: usize,
    /// The key is the protocol and then the port.
    pub has_protocol: bool,
    /// It gives a target or a verdict.
    pub is_map: bool,
}

impl Decoded {
    pub fn finish(
        mut self,
        mut ports: impl FnMut(&str) -> io::Result<Option<Vec<Span>>>,
    ) -> io::Result<Entry> {
        for (index, set) in &self.port_sets {
            if let Some(spans) = ports(set)? {
                self.clauses[*index] = Clause::PortList(spans);
            }
        }
        Ok(Entry::new(self.handle, self.clauses, self.action, self.by_iptables))
    }
}

pub fn rule(rule: &[u8], family: Option<Family>) -> Decoded {
    let handle = be_u64(rule, RULE_HANDLE).unwrap_or(0);
    let decoded = Decoded {
        handle,
        clauses: Vec::new(),
        action: Action::Continue,
        by_iptables: false,
        port_sets: Vec::new(),
        lookup: None,
    };
    let mut machine = Machine { family, registers: Registers::default(), rule: decoded };
    for (_, expression) in attributes(attribute(rule, RULE_EXPRESSIONS).unwrap_or_default()) {
        let name = text_attribute(expression, 1).unwrap_or_default();
        if machine.run(name, attribute(expression, 2).unwrap_or_default()).is_none() {
            machine.give_up_on(name, attribute(expression, 2).unwrap_or_default());
        }
    }
    if let Some(comment) = attribute(rule, RULE_USER_DATA).and_then(user_comment) {
        machine
            .rule
            .clauses
            .push(Clause::comment(comment).unwrap_or_else(|| Clause::Unknown("its comment".into())));
    }
    machine.rule
}

struct Machine<'a> {
    /// An `inet` rule tests this before it reads an address.
    family: Option<Family>,
    registers: Registers<'a>,
    rule: Decoded,
}

fn slot(fields: &[u8], kind: u16) -> Option<Slot> {
    Slot::of_register(be_u32(fields, kind)?)
}

fn port(bytes: &[u8]) -> Option<u16> {
    bytes.try_into().ok().map(u16::from_be_bytes)
}

// The numbers of each expression's fields are those of `linux/netfilter/nf_tables.h`.
impl<'a> Machine<'a> {
    /// `None` if the expression, or this use of it, is not understood.
    fn run(&mut self, name: &str, fields: &'a [u8]) -> Option<()> {
        match name {
            "meta" => self.meta(fields)?,
            "payload" => self.payload(fields)?,
            "fib" => self.fib(fields)?,
            "bitwise" => self.bitwise(fields)?,
            "immediate" => self.immediate(fields)?,
            "cmp" => self.compare(fields)?,
            "range" => self.range(fields)?,
            "lookup" => self.lookup(fields)?,
            "ct" => self.mark_connection(fields)?,
            "nat" => self.rule.action = self.nat(fields)?,
            "counter" => self.rule.clauses.push(Clause::Counter),
            "match" => {
                let (name, revision) = (text_attribute(fields, 1)?, be_u32(fields, 2)?);
                self.rule.clauses.push(xt::clause(name.as_bytes(), revision, attribute(fields, 3)?));
            }
            "target" => {
                let (name, revision) = (text_attribute(fields, 1)?, be_u32(fields, 2)?);
                self.rule.action = xt::action(name.as_bytes(), revision, attribute(fields, 3)?, self.family);
                self.rule.by_iptables = true;
            }
            _ => return None,
        }
        Some(())
    }

    /// It may have written any register. Unless it only tests or notes, it may also be the action.
    fn give_up_on(&mut self, name: &str, fields: &[u8]) {
        let what = format!("this use of the {} expression", text::name(name.as_bytes()));
        if matches!(name, "nat" | "redir") {
            let to_own_port = match self.source(fields, 1) {
                Some(Value::Constant(bytes)) if name == "redir" => port(bytes),
                _ => None,
            };
            self.rule.action = Action::Divert { name: what, to_own_port };
            return;
        }
        self.registers = Registers::default();
        let is_passive =
            matches!(name, "meta" | "payload" | "fib" | "bitwise" | "cmp" | "range" | "ct" | "log" | "limit");
        if !is_passive && self.rule.action == Action::Continue {
            self.rule.action = Action::Unknown(what.clone());
        }
        self.rule.clauses.push(Clause::Unknown(what));
    }

    fn source(&self, fields: &[u8], kind: u16) -> Option<Value<'a>> {
        self.registers.get(slot(fields, kind)?)
    }

    fn meta(&mut self, fields: &[u8]) -> Option<()> {
        let (value, bytes) = match be_u32(fields, 2)? {
            3 => (Value::Mark, 4),
            6 => (Value::InputInterface, 16),
            15 => (Value::Family, 1),
            16 => (Value::Protocol, 1),
            _ => return None,
        };
        self.registers.set(slot(fields, 1)?, bytes, Some(value));
        Some(())
    }

    fn payload(&mut self, fields: &[u8]) -> Option<()> {
        let length = be_u32(fields, 4)? as usize;
        let value = match (be_u32(fields, 2)?, self.family, be_u32(fields, 3)?, length) {
            (TRANSPORT_HEADER, _, 2, 2) => Value::DestinationPort,
            (NETWORK_HEADER, Some(Family::V4), 9, 1) | (NETWORK_HEADER, Some(Family::V6), 6, 1) => {
                Value::Protocol
            }
            (NETWORK_HEADER, Some(family @ Family::V4), offset @ (12 | 16), 1..=4)
            | (NETWORK_HEADER, Some(family @ Family::V6), offset @ (8 | 24), 1..=16) => {
                Value::Address { family, is_source: offset < 16, length, mask: None }
            }
            _ => return None,
        };
        self.registers.set(slot(fields, 1)?, length, Some(value));
        Some(())
    }

    fn fib(&mut self, fields: &[u8]) -> Option<()> {
        const ADDRESS_TYPE: u32 = 3;
        const OF_DESTINATION: u32 = 1 << 1;
        ((be_u32(fields, 2)?, be_u32(fields, 3)?) == (ADDRESS_TYPE, OF_DESTINATION)).then_some(())?;
        self.registers.set(slot(fields, 1)?, 4, Some(Value::DestinationType));
        Some(())
    }

    /// `(source & mask) ^ xor`. The other operations have no mask.
    fn bitwise(&mut self, fields: &'a [u8]) -> Option<()> {
        let (mask, xor) = (data(fields, 4)?, data(fields, 5)?);
        let value = match self.source(fields, 1)? {
            Value::Address { family, is_source, length, mask: None } if xor.iter().all(|byte| *byte == 0) => {
                Value::Address { family, is_source, length, mask: Some(mask.get(..length)?) }
            }
            Value::Mark => {
                let bits = u32::from_ne_bytes(xor.try_into().ok()?);
                (mask == (!bits).to_ne_bytes()).then_some(Value::MarkWith(bits))?
            }
            _ => return None,
        };
        self.registers.set(slot(fields, 2)?, mask.len(), Some(value));
        Some(())
    }

    fn immediate(&mut self, fields: &'a [u8]) -> Option<()> {
        if be_u32(fields, 1)? != VERDICT_REGISTER {
            let constant = data(fields, 2)?;
            self.registers.set(slot(fields, 1)?, constant.len(), Some(Value::Constant(constant)));
            return Some(());
        }
        let verdict = attribute(attribute(fields, 2)?, 2)?;
        let chain = || text_attribute(verdict, 2).map(str::to_owned);
        self.rule.action = match be_u32(verdict, 1)?.cast_signed() {
            0 | 1 => Action::Stop,
            -1 => Action::Continue,
            -3 => Action::Jump(chain()?),
            -4 => Action::Goto(chain()?),
            -5 => Action::Return,
            _ => return None,
        };
        Some(())
    }

    fn compare(&mut self, fields: &[u8]) -> Option<()> {
        let (operator, constant) = (be_u32(fields, 2)?, data(fields, 3)?);
        let negated = operator == UNEQUAL;
        let clause = match (self.source(fields, 1)?, operator, constant) {
            (Value::Family, EQUAL, [number]) => {
                self.family = Family::from_number(*number);
                Clause::Family(self.family?)
            }
            (Value::Protocol, EQUAL, [number]) => Clause::Protocol(*number),
            (Value::DestinationPort, EQUAL, _) => Clause::Ports(Span::one(port(constant)?)),
            (Value::DestinationPort, AT_LEAST, _) => Clause::Ports(Span::new(port(constant)?, u16::MAX)?),
            (Value::DestinationPort, AT_MOST, _) => {
                // Older versions of nft write a range as two comparisons.
                if let Some(Clause::Ports(span @ Span { last: u16::MAX, .. })) = self.rule.clauses.last_mut()
                {
                    *span = Span::new(span.first, port(constant)?)?;
                    return Some(());
                }
                Clause::Ports(Span::new(0, port(constant)?)?)
            }
            (Value::DestinationType, EQUAL, _) if constant == ROUTE_TYPE_LOCAL.to_ne_bytes() => Clause::Local,
            (Value::InputInterface, EQUAL | UNEQUAL, _) => Clause::interface(constant, negated)?,
            (Value::Address { family, is_source, length, mask }, EQUAL | UNEQUAL, _)
                if constant.len() == length =>
            {
                let padded = |bytes: &[u8]| family.address(&[bytes, &[0; 16]].concat());
                let network =
                    Network::masked(padded(constant)?, padded(mask.unwrap_or(&[0xff; 16][..length]))?)?;
                if is_source {
                    Clause::Source { network, negated }
                } else {
                    Clause::Destination { network, negated }
                }
            }
            _ => return None,
        };
        self.rule.clauses.push(clause);
        Some(())
    }

    fn range(&mut self, fields: &[u8]) -> Option<()> {
        (self.source(fields, 1)? == Value::DestinationPort && be_u32(fields, 2)? == EQUAL).then_some(())?;
        self.rule.clauses.push(Clause::Ports(Span::new(port(data(fields, 3)?)?, port(data(fields, 4)?)?)?));
        Some(())
    }

    fn lookup(&mut self, fields: &'a [u8]) -> Option<()> {
        let (set, key) = (text_attribute(fields, 1)?, slot(fields, 2)?);
        let is_inverted = be_u32(fields, 5).is_some_and(|flags| flags != 0);
        let is_port = |slot: Slot| self.registers.get(slot) == Some(Value::DestinationPort);
        let has_protocol = self.registers.get(key) == Some(Value::Protocol) && is_port(key.after(1));
        if (has_protocol || is_port(key)) && !is_inverted {
            let (clause, is_map) = (self.rule.clauses.len(), attribute(fields, 3).is_some());
            self.rule.lookup = Some(PortLookup { set: set.to_owned(), clause, has_protocol, is_map });
        }
        if attribute(fields, 3).is_none() {
            // A named set can change without a transaction, which the reader would not notice.
            if self.registers.get(key) == Some(Value::DestinationPort)
                && set.starts_with("__set")
                && !is_inverted
            {
                self.rule.port_sets.push((self.rule.clauses.len(), set.to_owned()));
            }
            self.rule.clauses.push(Clause::Unknown("this use of a set".into()));
            return Some(());
        }
        let (keyed_by_address, protocol) = match self.registers.get(key)? {
            Value::Address { is_source: false, length, mask: None, .. } => (true, key.after(length)),
            _ => (false, key),
        };
        let is_plain_name = set.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let parts = (self.registers.get(protocol)?, self.registers.get(protocol.after(1))?);
        (is_plain_name && parts == (Value::Protocol, Value::DestinationPort)).then_some(())?;
        self.registers = Registers::default();
        self.registers.set(slot(fields, 3)?, 1, Some(Value::Mapped { map: set, keyed_by_address }));
        Some(())
    }

    fn mark_connection(&mut self, fields: &[u8]) -> Option<()> {
        const KEY_MARK: u32 = 3;
        let (KEY_MARK, Value::MarkWith(bits)) = (be_u32(fields, 2)?, self.source(fields, 4)?) else {
            return None;
        };
        self.rule.clauses.push(Clause::MarkConnection(bits));
        Some(())
    }

    fn nat(&self, fields: &[u8]) -> Option<Action> {
        const DNAT: u32 = 1;
        let family = Family::from_number(be_u32(fields, 2)?.try_into().ok()?)?;
        let other_flags = be_u32(fields, 7).unwrap_or(0) & !(xt::MAP_ADDRESS | xt::MAP_PORT);
        let (address, first_port) = (slot(fields, 3)?, slot(fields, 5));
        let last_port = slot(fields, 6).or(first_port);
        let is_one_address = slot(fields, 4).is_none_or(|last| last == address);
        (be_u32(fields, 1)? == DNAT && other_flags == 0 && is_one_address).then_some(())?;
        let constant_port = |slot: Slot| match self.registers.get(slot)? {
            Value::Constant(bytes) => port(bytes),
            _ => None,
        };
        match self.registers.get(address)? {
            Value::Constant(bytes) => {
                let ports = match first_port {
                    Some(first) => Some(Span::new(constant_port(first)?, constant_port(last_port?)?)?),
                    None => None,
                };
                Some(Action::Dnat(Dnat { address: family.address(bytes)?, ports, base: None }))
            }
            Value::Mapped { map, keyed_by_address } => {
                let port_follows =
                    first_port? == address.after(family.address_bytes()) && last_port == first_port;
                port_follows.then(|| Action::DnatByMap { map: map.to_owned(), family, keyed_by_address })
            }
            _ => None,
        }
    }
}
