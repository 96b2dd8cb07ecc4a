//! One of netfilter's hooks: every backend's chains, conntrack, NAT and IPVS, in the order of their priorities.

use super::branch::{Branch, merge};
use super::ending::{At, Forked, Obstacle};
use super::place::{Exit, Exits, Place};
use super::{MAX_STEPS, Walk, chains};
use crate::model::ruleset::{ChainKind, DNAT_PRIORITY, Doubt, End, Hook, Stage, Table};

const CONNTRACK_PRIORITY: i32 = -200;
/// So many of one priority are tried in every order.
const MAX_TIED: usize = 8;

#[derive(Clone, Copy)]
enum Function<'a> {
    Chain(&'a Table, &'a Hook),
    Track,
    Nat(End),
    Balance,
    Unbalance,
}

impl<'a> Walk<'a, '_> {
    /// Gives the branches that pass, and sees the others to their end.
    pub(super) fn hook(&mut self, place: Place<'a>, branch: Branch<'a>) -> Vec<Branch<'a>> {
        let mut exits = Exits::default();
        let mut passed = self.in_order(&place, self.functions(&place, &branch), vec![branch], &mut exits);
        if matches!(place.stage, Stage::Input | Stage::Postrouting) && !place.is_of_bridge {
            passed.iter_mut().for_each(|branch| branch.state.confirm());
        }
        for (branch, exit) in exits.0 {
            match exit {
                Exit::Stopped(obstacle, rejection) => self.stop(place, branch, obstacle, rejection),
                Exit::Unsettled(why) => self.endings.push(branch.unsettled(why)),
                Exit::Taken => self.send(place.stack, branch),
                Exit::HandedOn => self.leave(branch, None),
            }
        }
        passed
    }

    fn chains(&self, place: &Place, branch: &Branch, are_for_nat: bool) -> Vec<(i32, Function<'a>)> {
        let tables = self.node.stack(place.stack).rules.tables.iter();
        let tables = tables.filter(|table| table.id.scope.sees(branch.state.packet.family()));
        let hooks = tables.flat_map(|table| table.hooks.iter().map(move |hook| (table, hook)));
        let hooks = hooks
            .filter(|(table, hook)| (hook.kind == ChainKind::Nat) == are_for_nat && place.has(table, hook));
        hooks.map(|(table, hook)| (hook.priority, Function::Chain(table, hook))).collect()
    }

    fn functions(&self, place: &Place, branch: &Branch) -> Vec<(i32, Function<'a>)> {
        let stack = self.node.stack(place.stack);
        let mut functions = self.chains(place, branch, false);
        if place.is_of_bridge || place.is_of_link() {
            return functions;
        }
        if stack.tracked.contains(&branch.state.packet.family()) {
            functions.extend(match place.stage {
                Stage::Prerouting | Stage::Output => {
                    &[(CONNTRACK_PRIORITY, Function::Track), (DNAT_PRIORITY, Function::Nat(End::Destination))]
                        [..]
                }
                Stage::Input | Stage::Postrouting => &[(-DNAT_PRIORITY, Function::Nat(End::Source))],
                _ => &[],
            });
        }
        if !stack.services.is_empty() && !self.manner.is_for_a_daemon {
            functions.extend(match place.stage {
                Stage::Input => &[(98, Function::Unbalance), (99, Function::Balance)][..],
                Stage::Output => &[(-99, Function::Unbalance), (-98, Function::Balance)],
                Stage::Forward => &[(100, Function::Unbalance)],
                _ => &[],
            });
        }
        functions
    }

    fn in_order(
        &self,
        place: &Place<'a>,
        mut functions: Vec<(i32, Function<'a>)>,
        mut branches: Vec<Branch<'a>>,
        exits: &mut Exits<'a>,
    ) -> Vec<Branch<'a>> {
        functions.sort_by_key(|(priority, _)| *priority);
        for tied in functions.chunk_by(|a, b| a.0 == b.0) {
            branches = self.in_any_order(place, &Vec::from_iter(tied.iter().map(|it| it.1)), branches, exits);
        }
        branches
    }

    /// Of two with one priority, the one that was added later runs first. That shows only within a table.
    fn in_any_order(
        &self,
        place: &Place<'a>,
        tied: &[Function<'a>],
        branches: Vec<Branch<'a>>,
        exits: &mut Exits<'a>,
    ) -> Vec<Branch<'a>> {
        if !self.spend(if tied.len() > MAX_TIED { MAX_STEPS } else { 1 }) {
            return Vec::new();
        }
        let chain = |index: usize| match tied[index] {
            Function::Chain(table, hook) => Some(At {
                stack: place.stack,
                table,
                chain: &hook.chain,
                index: 0,
                trail: Vec::new(),
                member: None,
            }),
            _ => None,
        };
        let share_table =
            |a: usize, b: usize| chain(a).zip(chain(b)).is_some_and(|(a, b)| std::ptr::eq(a.table, b.table));
        // By the set of those that have run, a bit for each.
        let mut after = vec![Vec::new(); 1 << tied.len()];
        after[0] = branches;
        for done in 0..after.len() - 1 {
            let left = || (0..tied.len()).filter(move |index| done & (1 << index) == 0);
            let next = Vec::from_iter(
                left().filter(|own| !left().any(|later| later > *own && share_table(*own, later))),
            );
            let mut named = next.iter().filter_map(|index| chain(*index));
            let order = named
                .next()
                .filter(|_| next.len() > 1)
                .map(|first| Forked::Order(first.clone(), named.next().unwrap_or(first)));
            for branch in std::mem::take(&mut after[done]) {
                for &index in &next {
                    let branch = order
                        .clone()
                        .map_or_else(|| branch.clone(), |order| branch.forked(order, Doubt::Unread, index));
                    for passed in self.call(place, tied[index], branch, exits) {
                        merge(&mut after[done | 1 << index], passed);
                    }
                }
            }
        }
        after.pop().unwrap_or_default()
    }

    fn call(
        &self,
        place: &Place<'a>,
        function: Function<'a>,
        branch: Branch<'a>,
        exits: &mut Exits<'a>,
    ) -> Vec<Branch<'a>> {
        let before = branch.state.packet;
        let end = if matches!(place.stage, Stage::Prerouting | Stage::Output) {
            End::Destination
        } else {
            End::Source
        };
        let passed = match function {
            // The first NAT chain that binds a connection is the last to see it.
            Function::Chain(_, hook) if hook.kind == ChainKind::Nat && !branch.state.is_unbound(end) => {
                vec![branch]
            }
            Function::Chain(table, hook) => chains::run(self, place, (table, hook), branch, exits),
            Function::Track => self.track(place, branch, exits),
            Function::Nat(end) => self.nat(place, end, branch, exits),
            Function::Balance => self.balance(place, branch, exits),
            Function::Unbalance => vec![self.unbalance(place, branch)],
        };
        let needs_route = |branch: &Branch| match function {
            _ if place.stage != Stage::Output => false,
            Function::Chain(_, hook) => {
                hook.kind == ChainKind::Route && branch.state.packet.mark != before.mark
            }
            Function::Nat(_) => branch.state.packet.flow.destination.ip() != before.flow.destination.ip(),
            _ => false,
        };
        let mut routed = Vec::new();
        for mut branch in passed {
            match needs_route(&branch).then(|| self.route_out(place.stack, &mut branch)) {
                Some(Err(exit)) => exits.add(branch, *exit),
                _ => routed.push(branch),
            }
        }
        routed
    }

    fn track(&self, place: &Place<'a>, mut branch: Branch<'a>, exits: &mut Exits<'a>) -> Vec<Branch<'a>> {
        let is_new = branch.state.track(place.stack);
        let is_lifted =
            self.manner.lifted.iter().any(|obstacle| matches!(obstacle, Obstacle::ConntrackFull(_)));
        let full = self.node.stack(place.stack).conntrack.filter(|it| it.limit > 0 && it.count >= it.limit);
        let Some(table) = full.filter(|_| is_new && !is_lifted) else { return vec![branch] };
        let exit = Exit::Stopped(Obstacle::ConntrackFull(table), None);
        // A full table first tries to evict a connection that has had no reply.
        if table.evictions <= table.drops {
            exits.add(branch, exit);
            return Vec::new();
        }
        exits.add(branch.forked(Forked::Eviction, Doubt::Chance, 0), exit);
        vec![branch.forked(Forked::Eviction, Doubt::Chance, 1)]
    }

    fn nat(&self, place: &Place<'a>, end: End, branch: Branch<'a>, exits: &mut Exits<'a>) -> Vec<Branch<'a>> {
        let is_skipped = self.manner.is_for_a_daemon || !branch.state.is_unbound(end);
        let chains = if is_skipped { Vec::new() } else { self.chains(place, &branch, true) };
        let mut translated = Vec::new();
        for mut branch in self.in_order(place, chains, vec![branch], exits) {
            if branch.state.is_unbound(end) {
                branch.state.bind(end, None);
            }
            branch.state.translate(end);
            merge(&mut translated, branch);
        }
        translated
    }
}
