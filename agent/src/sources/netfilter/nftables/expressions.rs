//! Turns a rule's expressions, which are a small register program, back into clauses and an action. The
//! numbers of each expression's fields are those of `linux/netfilter/nf_tables.h`.

use std::sync::Arc;

use super::kernel::{
    RULE_EXPRESSIONS, RULE_HANDLE, RULE_USER_DATA, be_u32, be_u64, data, text_attribute, user_comment,
};
use super::registers::{Registers, Slot};
use super::{loads, recognise};
use crate::model::ruleset::{
    Action, Bytes, Clause, Deed, Doubt, Effect, End, Entry, Family, Field, Logic, Lookup, Other, Rejection,
    Span, Test, Translation, Value,
};
use crate::model::text;
use crate::sources::netfilter::xt::Extension;
use crate::sources::netfilter::{MAP_ADDRESS, MAP_PORT};
use crate::sources::netlink::{attribute, attributes};

const VERDICT_REGISTER: u32 = 0;
/// The kernel's own limit. It also bounds how deep values nest.
const MAX_EXPRESSIONS: usize = 128;
const TRACKING: [&str; 6] = ["ct", "nat", "masq", "redir", "connlimit", "synproxy"];

pub fn rule(rule: &[u8], family: Option<Family>) -> Entry {
    let entry = Entry::new(be_u64(rule, RULE_HANDLE).unwrap_or(0), Vec::new(), Action::Continue, false);
    let mut machine = Machine { family, registers: Registers::default(), entry };
    for (_, expression) in
        attributes(attribute(rule, RULE_EXPRESSIONS).unwrap_or_default()).take(MAX_EXPRESSIONS)
    {
        let name = text_attribute(expression, 1).unwrap_or_default();
        machine.entry.uses_conntrack |= TRACKING.contains(&name);
        if machine.run(name, attribute(expression, 2).unwrap_or_default()).is_none() {
            machine.give_up_on(&text::name(name.as_bytes()));
        }
    }
    if let Some(comment) = attribute(rule, RULE_USER_DATA).and_then(user_comment) {
        match Clause::comment(comment) {
            Some(comment) => machine.entry.clauses.push(comment),
            None => machine.effect("comment", "comment ...", Effect::Nothing),
        }
    }
    machine.entry.finished()
}

/// The verdict in an `nft_data`.
pub fn verdict(data: &[u8]) -> Option<Action> {
    let verdict = attribute(data, 2)?;
    let chain = || text_attribute(verdict, 2).map(str::to_owned);
    Some(match be_u32(verdict, 1)?.cast_signed() {
        0 => Action::Drop,
        1 => Action::Accept,
        -1 | -2 => Action::Continue,
        -3 => Action::Jump(chain()?),
        -4 => Action::Goto(chain()?),
        -5 => Action::Return,
        _ => return None,
    })
}

struct Machine {
    /// An `inet` rule tests this before it reads an address.
    family: Option<Family>,
    registers: Registers,
    entry: Entry,
}

fn slot(fields: &[u8], kind: u16) -> Option<Slot> {
    Slot::of_register(be_u32(fields, kind)?)
}

fn constant(fields: &[u8], kind: u16) -> Option<Bytes> {
    data(fields, kind).filter(|bytes| bytes.len() <= 16).map(Bytes::of)
}

fn extension(fields: &[u8]) -> Option<Extension<'_>> {
    let name = text_attribute(fields, 1)?.as_bytes();
    Some(Extension { name, revision: be_u32(fields, 2)?, payload: attribute(fields, 3)? })
}

impl Machine {
    /// `None` if the expression, or this use of it, is not understood.
    fn run(&mut self, name: &str, fields: &[u8]) -> Option<()> {
        if let Some(load) = loads::load(name, fields, self.family) {
            self.registers.set(slot(fields, load.register)?, load.length, load.value);
            return Some(());
        }
        match name {
            "immediate" => self.immediate(fields)?,
            "bitwise" => self.bitwise(fields)?,
            "byteorder" => self.swap(fields)?,
            "cmp" => self.compare(fields)?,
            "range" => self.range(fields)?,
            "lookup" => self.lookup(fields)?,
            "meta" => self.set_meta(fields)?,
            "ct" => self.set_connection(fields)?,
            "dynset" => self.edit_set(fields)?,
            "objref" => self.object(fields)?,
            "nat" => self.nat(fields)?,
            "masq" => self.translate_to_own(name, End::Source, self.source(fields, 2)),
            "redir" => self.translate_to_own(name, End::Destination, self.source(fields, 1)),
            "reject" => self.deed(name, Deed::Reject(rejection(fields)?)),
            "queue" => self.deed(name, Deed::Queue),
            "notrack" => self.effect(name, name, Effect::NoTrack),
            "log" | "last" | "dup" | "flow_offload" | "exthdr" => self.effect(name, name, Effect::Nothing),
            "limit" => self.limit(fields)?,
            "quota" | "connlimit" => self.unsure(name, format!("{name} ..."), Doubt::Rate),
            "counter" => self.entry.clauses.push(Clause::Counter),
            "match" => extension(fields)?.add_match(&mut self.entry, self.family),
            "target" => extension(fields)?.add_target(&mut self.entry, self.family),
            _ => return None,
        }
        Some(())
    }

    /// It may have written any register. Unless it only tests, it may also be the action.
    fn give_up_on(&mut self, name: &str) {
        self.registers = Registers::default();
        if matches!(name, "bitwise" | "byteorder" | "cmp" | "range" | "osf" | "xfrm" | "tunnel" | "inner") {
            self.unsure(name, format!("{name} ..."), Doubt::Unread);
        } else {
            self.deed(name, Deed::Unknown);
        }
    }

    fn test(&mut self, name: &str, test: Test) {
        let other = |test: Test| Clause::Other(Other::expression(name, None, Logic::Test(test)));
        self.entry.clauses.push(recognise::clause(&test, self.family).unwrap_or_else(|| other(test)));
    }

    fn unsure(&mut self, name: &str, words: String, doubt: Doubt) {
        let other = Other::expression(name, Some(words), Logic::Test(Test::Unsure(doubt)));
        self.entry.clauses.push(Clause::Other(other));
    }

    fn effect(&mut self, name: &str, words: &str, effect: Effect) {
        let words = Some(words.to_owned()).filter(|words| !words.is_empty());
        self.entry.clauses.push(Clause::Other(Other::expression(name, words, Logic::Effect(effect))));
    }

    fn deed(&mut self, name: &str, deed: Deed) {
        self.act(Action::Other(Other::expression(name, None, deed)));
    }

    /// What follows a deed that is not understood may never run.
    fn act(&mut self, action: Action) {
        if self.entry.action == Action::Continue {
            self.entry.action = action;
        }
    }

    fn source(&self, fields: &[u8], kind: u16) -> Option<Value> {
        let unknown = || Value::Unknown("...".into());
        Some(self.registers.get(slot(fields, kind)?).map_or_else(unknown, |(value, _)| value.clone()))
    }

    /// The first `length` bytes from a register on. It is unknown where they span several values.
    fn sized(&self, fields: &[u8], kind: u16, length: usize) -> Option<Value> {
        Some(match self.registers.get(slot(fields, kind)?) {
            Some((value, own)) if length <= own.next_multiple_of(4) => value.clone(),
            Some((value @ Value::Mapped { .. }, _)) => value.clone(),
            _ => Value::Unknown("...".into()),
        })
    }

    fn immediate(&mut self, fields: &[u8]) -> Option<()> {
        if be_u32(fields, 1)? == VERDICT_REGISTER {
            self.act(verdict(attribute(fields, 2)?)?);
        } else {
            let constant = constant(fields, 2)?;
            self.registers.set(slot(fields, 1)?, constant.length, Value::Constant(constant));
        }
        Some(())
    }

    /// `(source & mask) ^ xor`. Shifts have no mask.
    fn bitwise(&mut self, fields: &[u8]) -> Option<()> {
        let length = be_u32(fields, 3)? as usize;
        let value = match constant(fields, 4).zip(constant(fields, 5)) {
            Some((mask, xor)) if mask.length == xor.length => {
                Value::Bits { value: Box::new(self.sized(fields, 1, mask.length)?), mask, xor }
            }
            _ => Value::Unknown("...".into()),
        };
        self.registers.set(slot(fields, 2)?, length, value);
        Some(())
    }

    fn swap(&mut self, fields: &[u8]) -> Option<()> {
        let length =
            be_u32(fields, 4).filter(|length| *length <= 8 && Some(*length) == be_u32(fields, 5))? as usize;
        let value = Value::Swapped { value: Box::new(self.sized(fields, 1, length)?), length };
        self.registers.set(slot(fields, 2)?, length, value);
        Some(())
    }

    fn compare(&mut self, fields: &[u8]) -> Option<()> {
        const AT_MOST: u32 = 3;
        let constant = constant(fields, 3)?;
        let Bytes { number, length } = constant;
        let value = self.sized(fields, 1, length)?;
        let operator = be_u32(fields, 2)?;
        let (range, negated) = match operator {
            0 | 1 => (number..=number, operator == 1),
            2 | 5 => (number..=Bytes::largest(length), operator == 2),
            AT_MOST | 4 => (0..=number, operator == 4),
            _ => return None,
        };
        // Older versions of nft write a range as two comparisons.
        if let Some(Clause::Ports(span @ Span { last: u16::MAX, .. })) = self.entry.clauses.last_mut()
            && (operator, length, &value) == (AT_MOST, 2, &recognise::DESTINATION_PORT)
        {
            *span = Span::new(span.first, number as u16)?;
            return Some(());
        }
        match (&value, operator) {
            (Value::Field(Field::Family), 0) => self.family = Family::from_number(number as u8),
            (Value::Field(Field::EtherType), 0) => self.family = Family::of_ether_type(number as u16),
            _ => {}
        }
        self.test(name_of(&value), Test::Within { value, length, ranges: vec![range], negated });
        Some(())
    }

    fn range(&mut self, fields: &[u8]) -> Option<()> {
        let Bytes { number: first, length } = constant(fields, 3)?;
        let ranges = vec![first..=constant(fields, 4)?.number];
        let value = self.sized(fields, 1, length)?;
        self.test("range", Test::Within { value, length, ranges, negated: be_u32(fields, 2)? != 0 });
        Some(())
    }

    fn lookup(&mut self, fields: &[u8]) -> Option<()> {
        let lookup =
            Lookup { set: text_attribute(fields, 1)?.to_owned(), key: self.registers.row(slot(fields, 2)?) };
        let negated = be_u32(fields, 5).is_some_and(|flags| flags != 0);
        match be_u32(fields, 3) {
            None => self.test("lookup", Test::Member { lookup, negated }),
            Some(VERDICT_REGISTER) => self.deed("lookup", Deed::ByMap(lookup)),
            Some(register) => {
                let lookup = Arc::new(lookup);
                let at = |offset: usize| Value::Mapped { lookup: lookup.clone(), offset };
                self.registers.fill_from(Slot::of_register(register)?, at);
            }
        }
        Some(())
    }

    fn set_meta(&mut self, fields: &[u8]) -> Option<()> {
        match be_u32(fields, 2)? {
            3 => self.effect("meta", "", Effect::SetMark(self.source(fields, 3)?)),
            2 | 12 | 14 => self.effect("meta", "meta ... set ...", Effect::Nothing),
            _ => return None,
        }
        Some(())
    }

    fn set_connection(&mut self, fields: &[u8]) -> Option<()> {
        let value = self.source(fields, 4)?;
        match be_u32(fields, 2)? {
            3 if let Some(clause) = recognise::mark_connection(&value) => self.entry.clauses.push(clause),
            3 => self.effect("ct", "", Effect::SetConnectionMark(value)),
            4 | 13 | 18 => self.effect("ct", "ct ... set ...", Effect::Nothing),
            _ => return None,
        }
        Some(())
    }

    /// With an expression of its own for each member, it is a meter.
    fn edit_set(&mut self, fields: &[u8]) -> Option<()> {
        let set = text_attribute(fields, 1)?;
        let several = attributes(attribute(fields, 10).unwrap_or_default()).map(|(_, expression)| expression);
        let mut own = attribute(fields, 7).into_iter().chain(several);
        self.effect("dynset", &format!("update @{set} {{ ... }}"), Effect::Edit(set.to_owned()));
        if own.any(|expression| text_attribute(expression, 1) != Some("counter")) {
            self.unsure("dynset", "limit ...".to_owned(), Doubt::Rate);
        }
        Some(())
    }

    fn object(&mut self, fields: &[u8]) -> Option<()> {
        let name = text::name(text_attribute(fields, 2)?.as_bytes());
        match be_u32(fields, 1)? {
            1 | 3 | 7 | 8 | 9 => self.effect("objref", &format!("name \"{name}\""), Effect::Nothing),
            2 | 4 | 5 => self.unsure("objref", format!("limit name \"{name}\""), Doubt::Rate),
            _ => return None,
        }
        Some(())
    }

    fn limit(&mut self, fields: &[u8]) -> Option<()> {
        let over = if be_u32(fields, 5).is_some_and(|flags| flags != 0) { "over " } else { "" };
        let units = [(1, "second"), (60, "minute"), (3600, "hour"), (86_400, "day")];
        let unit = units
            .into_iter()
            .find(|(seconds, _)| Some(*seconds) == be_u64(fields, 2))
            .map_or("week", |it| it.1);
        self.unsure("limit", format!("limit rate {over}{}/{unit}", be_u64(fields, 1)?), Doubt::Rate);
        Some(())
    }

    fn translate_to_own(&mut self, name: &str, end: End, port: Option<Value>) {
        self.deed(name, Deed::Translate(Translation { end, family: None, address: None, port }));
    }

    fn nat(&mut self, fields: &[u8]) -> Option<()> {
        const NETMAP: u32 = 1 << 6;
        let end = if be_u32(fields, 1)? == 0 { End::Source } else { End::Destination };
        let family = Family::from_number(be_u32(fields, 2)?.try_into().ok()?);
        let flags = be_u32(fields, 7).unwrap_or(0);
        let unknown = |what: &str| Some(Value::Unknown(what.into()));
        let address = match (self.source(fields, 3), self.source(fields, 4)) {
            (None, _) => {
                family.map_or(unknown("..."), |family| Some(Value::Field(Field::address(family, end))))
            }
            (first, last) if flags & NETMAP == 0 && (last.is_none() || last == first) => first,
            _ => unknown("a range of addresses"),
        };
        let mut translation = Translation { end, family, address, port: self.source(fields, 5) };
        let last_port = self.source(fields, 6);
        if flags & !(MAP_ADDRESS | MAP_PORT) == 0
            && let Some(action) = recognise::dnat(&translation, last_port.as_ref(), self.family)
        {
            self.act(action);
            return Some(());
        }
        if last_port.is_some() && last_port != translation.port {
            translation.port = unknown("a range of ports");
        }
        self.deed("nat", Deed::Translate(translation));
        Some(())
    }
}

/// The expression that a message names for a test of this value.
fn name_of(value: &Value) -> &'static str {
    if matches!(value, Value::Roll { .. }) { "numgen" } else { "cmp" }
}

fn rejection(fields: &[u8]) -> Option<Rejection> {
    let code = attribute(fields, 2).and_then(|code| code.first().copied());
    Some(match be_u32(fields, 1)? {
        0 => Rejection::Unreachable([code?; 2]),
        1 => Rejection::Reset,
        _ => Rejection::Unreachable(*[[0, 0], [3, 4], [1, 3], [13, 1]].get(usize::from(code?))?),
    })
}
