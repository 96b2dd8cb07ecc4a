//! Which rules go with a stale forward. It decides only; `removal` carries it out.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::commands::{Ahead, Syntax};
use super::leaf::Leaf;
use super::packet::{Share, share};
use super::walk::{Route, walk};
use crate::model::ruleset::{Action, Clause, Entry, IPTABLES_TABLE, Span, Table};
use crate::model::{Forward, Mapping, PortIndex, PortRange, Removed, RuleOwner, text};
use crate::profiles;
use crate::profiles::dialect::ChainRole;

pub struct Step<'a> {
    pub at: Leaf<'a>,
    pub removed: Removed,
}

/// The positions of a chain's rules, by the ports that they can match.
#[derive(Default)]
struct Positions {
    of_one_port: BTreeSet<(u16, usize)>,
    of_several: Vec<(Span, usize)>,
}

/// Plans for any number of forwards from one reading of a table. Each plan counts on those before it.
pub struct Planner<'a> {
    table: &'a Table,
    routes: PortIndex<Route<'a>>,
    positions: BTreeMap<&'a str, Positions>,
    dispatching: Vec<&'a str>,
    /// The owner that each rule names.
    owners: BTreeMap<(&'a str, usize), RuleOwner>,
    /// With the key, for an element of a map.
    gone: BTreeSet<(&'a str, usize, Option<&'a [u8]>)>,
}

fn role(table: &Table, chain: &str) -> Option<ChainRole> {
    profiles::chain(&table.id.name, chain).map(|known| known.role)
}

fn identity<'a>(at: &Leaf<'a>) -> (&'a str, usize, Option<&'a [u8]>) {
    (at.chain, at.index, at.element.map(|element| &element.key[..]))
}

impl<'a> Planner<'a> {
    pub fn new(table: &'a Table) -> io::Result<Self> {
        let routes = walk(table)?.routes;
        let mut positions: BTreeMap<&str, Positions> = BTreeMap::new();
        for (chain, entries) in &table.chains {
            let own = positions.entry(chain).or_default();
            for (index, Entry { span, .. }) in entries.iter().enumerate() {
                if span.first == span.last {
                    own.of_one_port.insert((span.first, index));
                } else {
                    own.of_several.push((*span, index));
                }
            }
        }
        let owner =
            |route: &Route<'a>| Some(((route.leaf.chain, route.leaf.index), route.rule.owner.clone()?));
        Ok(Self {
            table,
            dispatching: positions
                .keys()
                .copied()
                .filter(|it| role(table, it) == Some(ChainRole::Dispatches))
                .collect(),
            positions,
            owners: routes.iter().rev().filter_map(owner).collect(),
            routes: routes.into_iter().map(|route| (route.mapping.ports(), route)).collect(),
            gone: BTreeSet::new(),
        })
    }

    /// The forward's rule, its exact duplicates, and the companions that serve nothing else, in the
    /// order in which they can be put back. Empty if this table does not have the rule.
    pub fn plan(&mut self, forward: &Forward) -> io::Result<Vec<Step<'a>>> {
        let wanted = &forward.rule;
        let is_wanted = |route: &&Route<'a>| {
            route.mapping.covers(&forward.mapping)
                && route.rule.place == wanted.place
                && route.rule.text == wanted.text
                && !self.gone.contains(&identity(&route.leaf))
        };
        let stale = Vec::from_iter(self.routes.on(forward.mapping.first_port()).filter(is_wanted));
        let Some(&Route { leaf: first, ref rule, .. }) = stale.first().copied() else {
            return Ok(Vec::new());
        };
        // A netavark rule gains an owner when its stale twin goes. It loses one when a new container shares it.
        if wanted.owner.is_some() && stale.iter().any(|route| route.rule.owner != wanted.owner) {
            return Err(io::Error::other("the rule no longer belongs to the same container; look again"));
        }
        let mut doomed =
            Vec::from_iter(stale.iter().map(|route| route.leaf).filter(|at| self.gone.insert(identity(at))));
        if first.element.is_none() {
            let ports = Span { first: *rule.ports.start(), last: *rule.ports.end() };
            doomed.extend(self.companions(first, ports, rule.owner.as_ref()));
            self.gone.extend(doomed.iter().map(identity));
        }
        // Jumps come last, so that no packet enters a chain that is only half restored.
        doomed.sort_by_key(|at| (at.chain != first.chain, at.chain, at.index));

        let syntax = Syntax::for_entry(&self.table.id, first.entry);
        let step = |at: &Leaf<'a>| {
            let what = format!("{}: {}", syntax.place(at.chain), text::plain(&syntax.leaf_text(at)));
            let restore_command = syntax.restore_command(at, self.ahead(at, &doomed, &forward.mapping));
            Step { at: *at, removed: Removed { what, restore_command } }
        };
        Ok(doomed.iter().map(step).collect())
    }

    /// The rules of a chain that are left and can match one of these ports, with their positions, in no order.
    fn left(&self, chain: &'a str, ports: Span) -> impl Iterator<Item = (usize, &'a Entry)> {
        let (positions, entries) = (&self.positions[chain], self.table.entries(chain));
        let single =
            positions.of_one_port.range((ports.first, 0)..=(ports.last, usize::MAX)).map(|(_, index)| *index);
        let several = positions.of_several.iter().filter(move |(own, _)| own.shared_with(ports).is_some());
        let all = single.chain(several.map(|(_, index)| *index));
        all.filter(move |index| !self.gone.contains(&(chain, *index, None)))
            .map(|index| (index, &entries[index]))
    }

    /// The jumps to the leaf's chain and the hairpin marks in it that were written for its ports.
    fn companions(&self, leaf: Leaf<'a>, ports: Span, owner: Option<&RuleOwner>) -> Vec<Leaf<'a>> {
        let mut companions = Vec::new();
        for chain in self.dispatching.iter().copied().chain([leaf.chain]) {
            for (index, entry) in self.left(chain, ports) {
                let Some(next) = entry.leads_to() else { continue };
                let is_companion = match chain == leaf.chain {
                    true => role(self.table, next) == Some(ChainRole::Marks),
                    false => next == leaf.chain,
                };
                if is_companion
                    && entry.span != Span::ALL
                    && entry.other_clause().is_none()
                    && serves(entry, leaf.entry.protocol(), ports)
                    && self.is_spare(entry, leaf, owner)
                {
                    companions.push(Leaf { chain, index, entry, ..leaf });
                }
            }
        }
        companions
    }

    /// Whether every rule that is left in the chain can do without `companion`.
    fn is_spare(&self, companion: &Entry, leaf: Leaf<'a>, owner: Option<&RuleOwner>) -> bool {
        let mut left = self.left(leaf.chain, companion.span).filter(|(_, entry)| {
            matches!(entry.action, Action::Dnat(_) | Action::DnatByMap { .. } | Action::Other(_))
                && serves(companion, entry.protocol(), entry.span)
        });
        // Where a jump names its container, another known container has a jump of its own.
        let is_own_jump = self.table.id.name == IPTABLES_TABLE
            && matches!(owner, Some(RuleOwner::ContainerId(id)) if companion.comment().is_some_and(|text| text.ends_with(id)));
        let is_anothers =
            |index: usize| self.owners.get(&(leaf.chain, index)).is_some_and(|it| Some(it) != owner);
        left.all(|(index, _)| is_own_jump && is_anothers(index))
    }

    /// `doomed` are put back with it, and those of earlier plans only afterwards.
    fn ahead(&self, at: &Leaf<'a>, doomed: &[Leaf<'a>], mapping: &Mapping) -> Option<Ahead> {
        let competes = |entry: &Entry| {
            let ports = PortRange::new(mapping.protocol, entry.span.first, entry.span.last);
            mapping.part(ports).is_some_and(|part| part.each().any(|one| share(entry, &one) != Share::None))
        };
        let later = self.left(at.chain, Span { first: mapping.host.port(), last: mapping.ports().last() });
        let (_, rival) =
            later.filter(|(index, entry)| *index > at.index && competes(entry)).min_by_key(|it| it.0)?;
        let before = self.gone.range((at.chain, 0, None)..(at.chain, at.index, None));
        let missing =
            before.filter(|gone| gone.2.is_none() && !doomed.iter().any(|it| identity(it) == **gone)).count();
        Some(Ahead { position: at.index + 1 - missing, of: rival.handle })
    }
}

#[cfg(test)]
pub fn plan<'a>(table: &'a Table, forward: &Forward) -> io::Result<Vec<Step<'a>>> {
    Planner::new(table)?.plan(forward)
}

/// Whether `entry` matches any of these ports. `None` is every protocol.
fn serves(entry: &Entry, protocol: Option<u8>, ports: Span) -> bool {
    let overlaps = |span: &Span| span.shared_with(ports).is_some();
    entry.clauses.iter().all(|clause| match clause {
        Clause::Protocol(number) => protocol.is_none_or(|protocol| protocol == *number),
        Clause::Ports(span) => overlaps(span),
        Clause::PortList(spans) => spans.iter().any(overlaps),
        _ => true,
    })
}
