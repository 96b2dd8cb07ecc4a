//! Whether a packet is in a set, a map or an ipset.

use super::alike::{Alike, Variable};
use super::packet::CLIENTS_PORT;
use super::reading::Reader;
use super::truth::{Reading, Truth};
use crate::model::ruleset::{Bytes, Datum, Doubt, End, Ipset, IpsetPart, Layer, Lookup, Member, Side, Value};
use crate::model::stack::IpsetKey;
use crate::path::numbers::Range;

/// The most numbers that are tried for one that is drawn.
const MAX_ROLLS: u32 = 1024;

/// The members of a set that a packet's key may be. `None` among them is a miss.
pub struct Candidates<'a> {
    pub members: Vec<Option<&'a Member>>,
    pub doubt: Doubt,
}

impl<'a> Reader<'_, 'a> {
    pub fn mapped(&self, lookup: &Lookup, offset: usize) -> Option<Reading> {
        let member = match self.member {
            Some(member) => member,
            None => match self.candidates(lookup)? {
                found if found.members.len() > 1 => return Some(Reading::anything(found.doubt)),
                found => (*found.members.first()?)?,
            },
        };
        Some(match &member.datum {
            Some(Datum::Bytes(bytes)) => Bytes::of(bytes.get(offset..)?).into(),
            _ => Reading::anything(Doubt::Unread),
        })
    }

    /// `None` if the packet lacks a part of the key.
    pub fn candidates(&self, lookup: &Lookup) -> Option<Candidates<'a>> {
        static UNSEEN: Member = Member { first: Vec::new(), last: None, datum: None, comment: None };
        let unsure = |doubt: Doubt| Some(Candidates { members: vec![Some(&UNSEEN), None], doubt });
        let Some((set, Some(members))) = self.table.sets.get(&lookup.set).map(|set| (set, &set.members))
        else {
            return unsure(Doubt::Unread);
        };
        let Some(key) = set.parts_of(lookup) else { return unsure(Doubt::Unread) };
        let rolls = key.iter().find_map(|(value, _)| rolls_in(value)).filter(|count| *count <= MAX_ROLLS);
        let mut found = Candidates { members: Vec::new(), doubt: Doubt::Chance };
        for roll in 0..rolls.unwrap_or(1) {
            let reader = Self { roll: rolls.map(|_| roll), member: None, ..*self };
            let parts: Vec<Reading> =
                key.iter().map(|(value, length)| reader.read(value, *length)).collect::<Option<_>>()?;
            self.walk.spend(members.len() / 8).then_some(())?;
            found.add_matches(members, &parts);
            self.walk.manner.alike.inspect(|alike| split_by_members(alike, members, &parts));
        }
        if self.state.edited.contains(&(self.place.stack, &lookup.set)) {
            return unsure(Doubt::Rate);
        }
        Some(found)
    }

    pub fn is_in_ipset(&self, index: u16, ends: &[End]) -> Truth {
        let packet = &self.state.packet;
        let set = self.walk.node.stack(self.place.stack).rules.ipsets.get(&index);
        let Some((set, Some(parts))) = set.map(|set| (set, &set.parts)) else {
            return Truth::Maybe(Doubt::Unread);
        };
        if ends.len() < parts.len() || set.family.is_some_and(|family| family != packet.family()) {
            return Truth::No;
        } else if self.state.edited.contains(&(self.place.stack, &index.to_string())) {
            return Truth::Maybe(Doubt::Rate);
        }
        let mut key = IpsetKey::default();
        for (part, end) in parts.iter().zip(ends) {
            let port = if *end == End::Source { packet.flow.source } else { packet.flow.destination }.port();
            match part {
                IpsetPart::Address => key.addresses.push(self.address(*end)),
                IpsetPart::Link => {
                    match self.place.link(if *end == End::Source { Side::In } else { Side::Out }) {
                        Some(link) => key.link = Some(link.name.clone()),
                        None => return Truth::No,
                    }
                }
                IpsetPart::Port if packet.is_icmp() => return Truth::No,
                _ if port == CLIENTS_PORT && !packet.is_icmp() => return Truth::Maybe(Doubt::Chance),
                IpsetPart::Port => key.port = Some(port),
                IpsetPart::ProtocolAndPort => {
                    let type_and_code = self.header(Layer::Transport, 0, 2).bits as u16;
                    key.port = Some(if packet.is_icmp() { type_and_code } else { port });
                    key.protocol = Some(packet.protocol_number());
                }
            }
        }
        if self.walk.manner.alike.is_some_and(|alike| self.split_by_ipset(alike, set, &key).is_none()) {
            return Truth::Maybe(Doubt::Unread);
        }
        self.walk
            .node
            .has_member(self.place.stack, set, &key)
            .map_or(Truth::Maybe(Doubt::Unread), Truth::from)
    }

    /// `None` if its members cannot be listed.
    fn split_by_ipset(&self, alike: &Alike, set: &Ipset, key: &IpsetKey) -> Option<()> {
        let has_client = key.addresses.contains(&alike.client) && alike.has_several(Variable::Client);
        let port = key.port.filter(|port| *port == alike.port && alike.has_several(Variable::Port));
        if has_client || port.is_some() {
            let listing = self.walk.node.members(self.place.stack, set)?;
            self.walk.spend(listing.networks.len() / 8);
            let networks = listing.networks.iter().copied().filter(|_| has_client);
            match listing.is_plain {
                true => alike.split_by_networks(networks),
                false => networks.for_each(|one| alike.split_by_networks([one].into_iter())),
            }
            port.inspect(|port| alike.split_by_each_port(*port, listing.ports.iter().copied()));
        }
        Some(())
    }
}

fn rolls_in(value: &Value) -> Option<u32> {
    match value {
        Value::Roll { count, .. } => Some(*count),
        Value::Bits { value, .. } | Value::Swapped { value, .. } => rolls_in(value),
        _ => None,
    }
}

impl<'a> Candidates<'a> {
    fn add_matches(&mut self, members: &'a [Member], key: &[Reading]) {
        for member in members.iter().filter(|member| !member.first.is_empty()) {
            match is_key(member, key, |_| false) {
                Truth::No => {}
                Truth::Yes => return self.add(Some(member)),
                Truth::Maybe(doubt) => {
                    self.doubt = self.doubt.max(doubt);
                    self.members.push(Some(member));
                }
            }
        }
        self.add(members.iter().find(|member| member.first.is_empty()));
    }

    fn add(&mut self, member: Option<&'a Member>) {
        let address = |member: &Option<&Member>| member.map(std::ptr::from_ref);
        if !self.members.iter().any(|known| address(known) == address(&member)) {
            self.members.push(member);
        }
    }
}

/// For each part of the key, the values that a member has.
fn ranges_of<'a>(member: &'a Member, key: &'a [Reading]) -> impl Iterator<Item = Range> + 'a {
    key.iter().scan(0, move |offset, part| {
        let number =
            |bytes: &[u8]| bytes.get(*offset..*offset + part.length).map_or(0, |it| Bytes::of(it).number);
        let range = number(&member.first)..=number(member.last.as_ref().unwrap_or(&member.first));
        *offset += part.length.next_multiple_of(4);
        Some(range)
    })
}

/// The parts for which `is_left_out` holds may be anything.
fn is_key(member: &Member, key: &[Reading], is_left_out: impl Fn(&Reading) -> bool) -> Truth {
    let mut truth = Truth::Yes;
    for (part, range) in key.iter().zip(ranges_of(member, key)).filter(|(part, _)| !is_left_out(part)) {
        truth = truth.and(part.within(&range));
        if truth == Truth::No {
            break;
        }
    }
    truth
}

fn split_by_members(alike: &Alike, members: &[Member], key: &[Reading]) {
    let traced = key.iter().enumerate().filter_map(|(index, part)| Some((index, part.length, part.trace?)));
    for (index, length, trace) in traced.clone().filter(|(.., trace)| alike.has_several(trace.variable)) {
        let fit = |member: &Member| is_key(member, key, |part| part.trace.is_some());
        let rivals = members.iter().filter(|member| !member.first.is_empty() && fit(member) != Truth::No);
        let range = |member: &Member| ranges_of(member, key).nth(index);
        // Members that lead to the same thing count as one, so that a long blocklist takes two walks.
        let is_alone = traced.clone().count() == 1;
        let datum = rivals.clone().next().map(|member| &member.datum);
        let is_usual =
            |member: &&Member| is_alone && Some(&member.datum) == datum && fit(member) == Truth::Yes;
        alike.split_traced(trace, length, rivals.clone().filter(is_usual).filter_map(range));
        for own in rivals.filter(|member| !is_usual(member)).filter_map(range) {
            alike.split_traced(trace, length, [own].into_iter());
        }
    }
}
