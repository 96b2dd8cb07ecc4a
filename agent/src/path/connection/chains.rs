//! Runs a base chain, and those that it leads to.

use std::net::{IpAddr, SocketAddr};

use super::alike::Variable;
use super::branch::{Branch, State, merge};
use super::ending::{At, Fork, Forked, Obstacle, Step, Stopped, Unsettled};
use super::packet::{Leg, Tracking};
use super::place::{Exit, Exits, Place};
use super::reading::Reader;
use super::truth::Truth;
use super::{MAX_BRANCHES, MAX_STEPS, Walk};
use crate::model::ruleset::{
    Action, Bytes, Clause, Datum, Deed, Doubt, Effect, End, Entry, Family, Hook, Logic, Lookup, Member,
    Rejection, Side, Stage, Table, Translation, Value, bits,
};
use crate::model::stack::RouteQuery;
use crate::profiles::firewalls;

/// Legacy iptables has no limit of its own.
const MAX_DEPTH: usize = 64;

pub struct Run<'r, 'a> {
    walk: &'r Walk<'a, 'r>,
    place: &'r Place<'a>,
    table: &'a Table,
    trail: Vec<(&'a str, &'a Entry)>,
    member: Option<&'a Member>,
    accepted: Vec<Branch<'a>>,
    exits: &'r mut Exits<'a>,
}

/// Where the branches in one chain go after a rule.
#[derive(Default)]
struct Onward<'a> {
    next: Vec<Branch<'a>>,
    returned: Vec<Branch<'a>>,
}

/// Gives the branches that the chain accepts.
pub fn run<'r, 'a>(
    walk: &'r Walk<'a, 'r>,
    place: &'r Place<'a>,
    (table, hook): (&'a Table, &'a Hook),
    branch: Branch<'a>,
    exits: &'r mut Exits<'a>,
) -> Vec<Branch<'a>> {
    let mut run = Run { walk, place, table, trail: Vec::new(), member: None, accepted: Vec::new(), exits };
    let policy = run.at(&hook.chain, table.entries(&hook.chain).len());
    for branch in run.chain(&hook.chain, branch) {
        match hook.drops {
            true => run.stop(branch, policy.clone(), None),
            false => merge(&mut run.accepted, branch),
        }
    }
    run.accepted
}

impl<'a> Run<'_, 'a> {
    fn at(&self, chain: &'a str, index: usize) -> At<'a> {
        At {
            stack: self.place.stack,
            table: self.table,
            chain,
            index,
            trail: self.trail.clone(),
            member: self.member,
        }
    }

    fn reader<'s>(&'s self, state: &'s State<'a>) -> Reader<'s, 'a> {
        Reader { walk: self.walk, place: self.place, table: self.table, state, member: None, roll: None }
    }

    /// Gives the branches that return from it.
    fn chain(&mut self, chain: &'a str, branch: Branch<'a>) -> Vec<Branch<'a>> {
        let entries = self.table.entries(chain);
        let mut onward = Onward { next: vec![branch], returned: Vec::new() };
        for index in 0..=entries.len() {
            let is_too_much =
                self.trail.len() > MAX_DEPTH || self.accepted.len() + onward.next.len() > MAX_BRANCHES;
            if !self.walk.spend(if is_too_much { MAX_STEPS } else { onward.next.len() })
                || onward.next.is_empty()
            {
                break;
            }
            self.let_excepted_pass(chain, index, &mut onward);
            let Some(entry) = entries.get(index) else { break };
            if onward.next.iter().any(|branch| self.may_match(entry, &branch.state)) {
                for branch in std::mem::take(&mut onward.next) {
                    self.rule((chain, index, entry), branch, &mut onward);
                }
            }
        }
        onward.next.into_iter().for_each(|branch| merge(&mut onward.returned, branch));
        onward.returned
    }

    /// Most rules fail at their first tests, and nothing need be moved for those.
    fn may_match(&self, entry: &Entry, state: &State<'a>) -> bool {
        let reader = self.reader(state);
        let tests = entry.clauses.iter().take_while(|clause| !has_effect(clause));
        // A rule for another port must not tell clients apart.
        let mut plain = tests.filter(|it| !matches!(it, Clause::Other(_)) && !reader.tells_clients_apart(it));
        plain.all(|clause| reader.passes(clause) != Truth::No)
    }

    /// Stands for the exception that the advice would put in front of a rule.
    fn let_excepted_pass(&mut self, chain: &'a str, index: usize, onward: &mut Onward<'a>) {
        for lifted in self.walk.manner.lifted {
            let Obstacle::Filtered(stopped) = lifted else { continue };
            if stopped.at.index != index
                || stopped.at.chain != chain
                || !std::ptr::eq(stopped.at.table, self.table)
            {
                continue;
            }
            let is_excepted = |branch: &mut Branch| match stopped.is_excepted_by_connection() {
                true => branch.state.connection().map(|it| it.original) == stopped.original,
                false => branch.state.packet.flow == stopped.flow,
            };
            let passed =
                if firewalls::exception_returns(chain) { &mut onward.returned } else { &mut self.accepted };
            onward.next.extract_if(.., is_excepted).for_each(|branch| merge(passed, branch));
        }
    }

    fn rule(
        &mut self,
        (chain, index, entry): (&'a str, usize, &'a Entry),
        mut branch: Branch<'a>,
        onward: &mut Onward<'a>,
    ) {
        let mut truth = Truth::Yes;
        // A doubt forks the walk only once the rule does something.
        let mut part_ways = |run: &Self, truth: &mut Truth, branch: &mut Branch<'a>| {
            if let Truth::Maybe(doubt) = std::mem::replace(truth, Truth::Yes) {
                let what = Forked::Rule(run.at(chain, index));
                merge(&mut onward.next, branch.forked(what.clone(), doubt, 0));
                branch.forks.push(Fork { what, doubt, way: 1 });
            }
        };
        for clause in &entry.clauses {
            truth = truth.and(self.reader(&branch.state).passes(clause));
            if truth != Truth::No && has_effect(clause) {
                part_ways(self, &mut truth, &mut branch);
                truth = self.apply(clause, &mut branch.state).is_some().into();
            }
            if truth == Truth::No {
                return merge(&mut onward.next, branch);
            }
        }
        if entry.action != Action::Continue {
            part_ways(self, &mut truth, &mut branch);
        }
        self.act(self.at(chain, index), &entry.action, branch, onward);
    }

    /// `None` if the packet lacks what the clause reads, which ends the rule.
    fn apply(&self, clause: &'a Clause, state: &mut State<'a>) -> Option<()> {
        let number = |value: &Value| Some(self.reader(state).copy(value, 4)?.exactly().map(Bytes::to_native));
        let set_connections =
            |state: &mut State, mark: Option<u32>| state.connection_mut().map(|it| it.mark = mark);
        let Clause::Other(other) = clause else {
            let Clause::MarkConnection(bits) = clause else { return Some(()) };
            set_connections(state, state.packet.mark.map(|mark| mark | bits));
            return Some(());
        };
        match &other.meaning {
            Logic::Effect(Effect::SetMark(value)) => state.packet.mark = number(value)?,
            Logic::Effect(Effect::SetConnectionMark(value)) => {
                let mark = number(value)?;
                set_connections(state, mark);
            }
            Logic::Effect(Effect::CopyMark { to_connection, cleared, copied }) => {
                let own = state.connection()?.mark;
                let copy = |to: Option<u32>, from: Option<u32>| Some((to? & !cleared) ^ (from? & copied));
                match to_connection {
                    true => set_connections(state, copy(own, state.packet.mark))?,
                    false => state.packet.mark = copy(state.packet.mark, own),
                }
            }
            Logic::Effect(Effect::NoTrack) if state.packet.tracking == Tracking::Invalid => {
                state.packet.tracking = Tracking::Untracked;
            }
            Logic::Effect(Effect::Edit(set)) if !state.edited.contains(&(self.place.stack, set)) => {
                state.edited.push((self.place.stack, set));
            }
            _ => {}
        }
        Some(())
    }

    fn act(&mut self, at: At<'a>, action: &'a Action, branch: Branch<'a>, onward: &mut Onward<'a>) {
        match action {
            Action::Continue => merge(&mut onward.next, branch),
            Action::Return => merge(&mut onward.returned, branch),
            Action::Accept => merge(&mut self.accepted, branch),
            Action::Drop => self.stop(branch, at, None),
            Action::Jump(next) | Action::Goto(next) => {
                self.trail.extend(at.entry().map(|entry| (at.chain, entry)));
                let after =
                    if matches!(action, Action::Jump(_)) { &mut onward.next } else { &mut onward.returned };
                self.chain(next, branch).into_iter().for_each(|branch| merge(after, branch));
                self.trail.pop();
            }
            Action::Dnat(dnat) if Family::of(dnat.address) != branch.state.packet.family() => {
                merge(&mut onward.next, branch)
            }
            Action::Dnat(dnat) => {
                if let Some(alike) =
                    self.walk.manner.alike.filter(|_| dnat.ports.is_some_and(|it| it.first < it.last))
                {
                    alike.pin(Variable::Port);
                }
                let port = dnat.target_port(branch.state.packet.flow.destination.port());
                self.bind(branch, at, End::Destination, port.map(|port| SocketAddr::new(dnat.address, port)));
            }
            Action::DnatByMap { translation, .. } => self.translate(at, translation, branch, onward),
            Action::Other(other) => match &other.meaning {
                Deed::Reject(rejection) => self.stop(branch, at, Some(*rejection)),
                Deed::Translate(translation) => self.translate(at, translation, branch, onward),
                Deed::ByMap(lookup) => self.act_by_map(at, lookup, branch, onward),
                Deed::Queue => {
                    merge(&mut self.accepted, branch.forked(Forked::Rule(at.clone()), Doubt::Program, 2));
                    self.stop(branch.forked(Forked::Rule(at.clone()), Doubt::Program, 3), at, None);
                }
                Deed::Unknown => self.exits.add(branch, Exit::Unsettled(Unsettled::Action(at))),
            },
        }
    }

    /// A branch for each member of a map that the packet may be, and one for a miss.
    fn for_members(
        &self,
        at: &At<'a>,
        lookup: &Lookup,
        branch: Branch<'a>,
    ) -> Vec<(Option<&'a Member>, Branch<'a>)> {
        match self.reader(&branch.state).candidates(lookup) {
            Some(found) if found.members.len() > 1 => {
                let fork =
                    |(way, member)| (member, branch.forked(Forked::Rule(at.clone()), found.doubt, 2 + way));
                self.walk.spend(if found.members.len() > MAX_BRANCHES { MAX_STEPS } else { 0 });
                found.members.iter().copied().take(MAX_BRANCHES).enumerate().map(fork).collect()
            }
            found => vec![(found.and_then(|found| *found.members.first()?), branch)],
        }
    }

    fn act_by_map(&mut self, at: At<'a>, lookup: &Lookup, branch: Branch<'a>, onward: &mut Onward<'a>) {
        for (member, branch) in self.for_members(&at, lookup, branch) {
            match member.map(|member| &member.datum) {
                None => merge(&mut onward.next, branch),
                Some(Some(Datum::Verdict(verdict))) => {
                    let earlier = std::mem::replace(&mut self.member, member);
                    self.act(At { member, ..at.clone() }, verdict, branch, onward);
                    self.member = earlier;
                }
                Some(_) => self.exits.add(branch, Exit::Unsettled(Unsettled::Action(at.clone()))),
            }
        }
    }

    fn translate(
        &mut self,
        at: At<'a>,
        translation: &Translation,
        branch: Branch<'a>,
        onward: &mut Onward<'a>,
    ) {
        if translation.family.is_some_and(|family| family != branch.state.packet.family()) {
            return merge(&mut onward.next, branch);
        }
        let map = translation.address.iter().chain(&translation.port).find_map(|value| match value {
            Value::Mapped { lookup, .. } => Some(lookup),
            _ => None,
        });
        let Some(lookup) = map else {
            let target = self.target(translation, self.reader(&branch.state));
            return self.bind(branch, at, translation.end, target);
        };
        for (member, branch) in self.for_members(&at, lookup, branch) {
            match member {
                None => merge(&mut onward.next, branch),
                Some(_) => {
                    let target = self.target(translation, Reader { member, ..self.reader(&branch.state) });
                    self.bind(branch, at.clone(), translation.end, target);
                }
            }
        }
    }

    /// `None` if it cannot be told.
    fn target(&self, translation: &Translation, reader: Reader<'_, 'a>) -> Option<SocketAddr> {
        let packet = &reader.state.packet;
        let family = packet.family();
        let address = match &translation.address {
            Some(value) => {
                family.address(&reader.copy(value, family.address_bytes())?.exactly()?.to_vec())?
            }
            None => self.own_address(translation.end, reader.state)?,
        };
        let port = match &translation.port {
            // One port of the client's is as good as another.
            _ if translation.end == End::Source => packet.flow.source.port(),
            Some(value) => reader.copy(value, 2)?.exactly()?.number as u16,
            None => packet.flow.destination.port(),
        };
        Some(SocketAddr::new(address, port))
    }

    /// As REDIRECT and MASQUERADE choose it.
    fn own_address(&self, end: End, state: &State) -> Option<IpAddr> {
        let family = state.packet.family();
        let destination = state.packet.flow.destination.ip();
        if end == End::Destination {
            return match self.place.link(Side::In).filter(|_| self.place.stage != Stage::Output) {
                Some(link) => link.routable(family).next().map(|own| own.address),
                None => Some(family.loopback()),
            };
        } else if family == Family::V6 {
            let query = RouteQuery { mark: state.packet.mark?, ..RouteQuery::default() };
            return self.walk.route(self.place.stack, destination, query).ok()?.source;
        }
        let next_hop = state.route.and_then(|route| route.gateway).unwrap_or(destination);
        let link = self.place.link(Side::Out)?;
        let elsewhere =
            self.walk.node.stack(self.place.stack).links.iter().flat_map(|link| link.routable(family));
        let nearest = link.routable(family).find(|own| own.contains(next_hop));
        nearest.or(link.routable(family).chain(elsewhere).next()).map(|own| own.address)
    }

    fn bind(&mut self, mut branch: Branch<'a>, at: At<'a>, end: End, target: Option<SocketAddr>) {
        let Some(to) = target.filter(|_| branch.state.is_unbound(end)) else {
            return self.exits.add(branch, Exit::Unsettled(Unsettled::Action(at)));
        };
        if end == End::Destination && to != branch.state.packet.flow.destination {
            branch.note(Step::Translated { at, to });
        }
        branch.state.bind(end, Some(to));
        merge(&mut self.accepted, branch);
    }

    fn stop(&mut self, branch: Branch<'a>, at: At<'a>, rejection: Option<Rejection>) {
        let packet = branch.state.packet;
        let connection = branch.state.connection();
        let stopped = Stopped {
            at,
            stage: self.place.stage,
            // Which error is lost makes no difference.
            leg: if packet.is_icmp() { Leg::Reset } else { packet.leg },
            flow: packet.flow,
            rejects: rejection.is_some(),
            original: connection.map(|it| it.original),
            is_translated: connection.is_some_and(|it| it.has(bits::STATUS_DNAT)),
        };
        self.exits.add(branch, Exit::Stopped(Obstacle::Filtered(stopped), rejection));
    }
}

fn has_effect(clause: &Clause) -> bool {
    match clause {
        Clause::MarkConnection(_) => true,
        Clause::Other(other) => matches!(&other.meaning, Logic::Effect(effect) if *effect != Effect::Nothing),
        _ => false,
    }
}
