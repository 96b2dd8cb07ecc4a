//! Follows a table from its hooks as a packet would, and collects the forwards in the order in
//! which it meets them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use super::commands::Syntax;
use super::leaf::{self, Leaf};
use super::packet::{Share, reach, share};
use crate::model::ruleset::{Action, Clause, Element, Entry, Span, Stage, Table};
use crate::model::text;
use crate::model::{Mapping, Protocol, Reach, Rule};
use crate::profiles::dialect::ChainRole;
use crate::profiles::{self, KnownChain};

/// A range counts as one.
pub const MAX_FORWARDS: usize = 100_000;
/// The kernel's own limit for nf_tables.
pub const MAX_DEPTH: usize = 16;
/// Rules looked at. A shared chain is searched once for each jump to it, so this allows some
/// 4,000 separately published ports on one netavark network.
pub const MAX_STEPS: usize = 100_000_000;
/// What entering a chain or testing a packet costs, in steps.
const SLOW_STEP: usize = 16;

pub struct Route<'a> {
    pub mapping: Mapping,
    pub stage: Stage,
    pub priority: i32,
    pub reach: Reach,
    pub leaf: Leaf<'a>,
    pub rule: Arc<Rule>,
}

#[derive(Default)]
pub struct Findings<'a> {
    pub routes: Vec<Route<'a>>,
    pub unreadable: BTreeSet<String>,
    /// The interfaces whose packets pass some rule by.
    pub spared: BTreeSet<&'a str>,
}

pub fn walk(table: &Table) -> io::Result<Findings<'_>> {
    let mut hooks = Vec::from_iter(table.hooks.iter().filter(|hook| hook.may_dnat()));
    hooks.sort_by_key(|hook| (hook.stage, hook.priority));
    let mut walk = Walk {
        table,
        hook: (Stage::Prerouting, 0),
        path: Vec::new(),
        barriers: Vec::new(),
        leaves: BTreeMap::new(),
        steps: 0,
        listed: 0,
        findings: Findings::default(),
    };
    for hook in hooks {
        walk.hook = (hook.stage, hook.priority);
        walk.barriers.clear();
        walk.chain(&hook.chain, Span::ALL)?;
    }
    Ok(walk.findings)
}

pub fn too_deep() -> io::Error {
    io::Error::other(format!("chains are nested over {MAX_DEPTH} deep, which is the limit"))
}

/// A rule that turns packets away from all that follows it.
struct Barrier<'a> {
    /// The jumps that lead to it, and then the rule itself.
    entries: Vec<&'a Entry>,
    /// Accept and drop do; a return ends only its own chain.
    ends_the_table: bool,
}

/// A leaf is often met on several paths, and each may let other ports through.
struct SeenLeaf {
    rule: Arc<Rule>,
    unreached: Vec<Mapping>,
}

struct Walk<'a> {
    table: &'a Table,
    hook: (Stage, i32),
    path: Vec<&'a Entry>,
    barriers: Vec<Barrier<'a>>,
    /// By the rule's handle, the element's position and the ports that a jump lends it.
    leaves: BTreeMap<(u64, usize, Option<Span>), Option<SeenLeaf>>,
    steps: usize,
    listed: usize,
    findings: Findings<'a>,
}

impl<'a> Walk<'a> {
    fn chain(&mut self, chain: &'a str, ports: Span) -> io::Result<()> {
        if self.path.len() > MAX_DEPTH {
            return Err(too_deep());
        }
        let entries = self.table.entries(chain);
        self.spend(entries.len() + SLOW_STEP + self.barriers.len())?;
        let recognised = profiles::chain(&self.table.id.name, chain);
        let depth = self.path.len();
        for (index, entry) in entries.iter().enumerate() {
            if let Some(ports) = entry.span.shared_with(ports) {
                let jump = self.path.last().copied();
                self.entry(
                    Leaf { table: self.table, chain, index, entry, element: None, jump },
                    recognised,
                    ports,
                )?;
            }
        }
        self.barriers.retain(|barrier| barrier.ends_the_table || barrier.entries.len() <= depth);
        Ok(())
    }

    fn entry(&mut self, at: Leaf<'a>, recognised: Option<KnownChain>, ports: Span) -> io::Result<()> {
        self.spend(SLOW_STEP)?;
        let entry = at.entry;
        if entry.protocol().is_some_and(|number| Protocol::from_number(number).is_none()) {
            return Ok(());
        }
        match (&entry.action, recognised) {
            (Action::Jump(next) | Action::Goto(next), _) => {
                if self.table.chains.contains_key(next) {
                    // Elsewhere an unknown test is taken to let some packets through.
                    match entry
                        .other_clause()
                        .filter(|_| recognised.is_some_and(|it| !it.dialect.has_conditions))
                    {
                        Some(other) => self.complain(&at, &leaf::this_use(other, "match")),
                        None => {
                            self.path.push(entry);
                            self.chain(next, ports)?;
                            self.path.pop();
                        }
                    }
                }
                if matches!(entry.action, Action::Goto(_)) {
                    self.bar(entry);
                }
            }
            (Action::Return | Action::Accept | Action::Drop, _) => self.bar(entry),
            (Action::Continue, _) | (_, None) => {}
            (Action::Other(other), _) => self.complain(&at, &leaf::this_use(other, "target")),
            (Action::Dnat(_), Some(known @ KnownChain { role: ChainRole::Publishes, .. })) => {
                self.leaf(at, 0, known)?
            }
            (Action::DnatByMap { map, .. }, Some(known @ KnownChain { role: ChainRole::Publishes, .. })) => {
                let elements: &'a [Option<Element>] = self.table.maps.get(map).map_or(&[None], Vec::as_slice);
                for (position, element) in elements.iter().enumerate() {
                    match element {
                        Some(element) => self.leaf(Leaf { element: Some(element), ..at }, position, known)?,
                        None => self.complain(&at, "an element of its map"),
                    }
                }
            }
            (_, Some(known)) if known.dialect.plumbing_port.map(Span::one) == Some(entry.span) => {}
            _ => self.complain(&at, "a DNAT in this chain"),
        }
        Ok(())
    }

    fn bar(&mut self, entry: &'a Entry) {
        self.findings.spared.extend(entry.only_interface());
        let entries = self.path.iter().copied().chain([entry]).collect();
        self.barriers.push(Barrier { entries, ends_the_table: entry.action.is_verdict() });
    }

    fn leaf(&mut self, at: Leaf<'a>, position: usize, known: KnownChain) -> io::Result<()> {
        let borrows_ports = at.element.is_none() && at.entry.span == Span::ALL;
        let key = (at.entry.handle, position, at.jump.filter(|_| borrows_ports).map(|jump| jump.span));
        let mut met = match self.leaves.remove(&key) {
            Some(met) => met,
            None => self.meet(&at, known)?,
        };
        self.spend(SLOW_STEP)?;
        if let Some(SeenLeaf { rule, unreached }) = &mut met {
            let ports: usize = unreached.iter().map(|mapping| mapping.ports().count()).sum();
            self.spend(ports * SLOW_STEP * (1 + self.barriers.len()))?;
            let ((stage, priority), mut reached) = (self.hook, Vec::new());
            for one in std::mem::take(unreached).into_iter().flat_map(Mapping::each) {
                one.append_to(if self.reaches(at.entry, &one) { &mut reached } else { unreached });
            }
            for mapping in reached {
                let reach = self.reach(at.entry, &mapping);
                self.findings.routes.push(Route {
                    mapping,
                    stage,
                    priority,
                    reach,
                    leaf: at,
                    rule: rule.clone(),
                });
            }
        }
        self.leaves.insert(key, met);
        Ok(())
    }

    fn meet(&mut self, at: &Leaf<'a>, known: KnownChain) -> io::Result<Option<SeenLeaf>> {
        let unreached = leaf::mappings(at).inspect_err(|name| self.complain(at, name)).unwrap_or_default();
        let (Some(first), Some(last)) = (unreached.first(), unreached.last()) else { return Ok(None) };
        self.listed += unreached.len();
        if self.listed > MAX_FORWARDS {
            return Err(io::Error::other(format!(
                "a table has over {MAX_FORWARDS} forwards, which is the limit"
            )));
        }
        let syntax = Syntax::for_entry(&self.table.id, at.entry);
        let rule = Rule {
            maker: known.maker,
            owner: (known.dialect.owner)(&at.signature(known.dialect)),
            ports: first.host.port()..=last.ports().last(),
            place: syntax.place(at.chain),
            text: syntax.leaf_text(at),
            bridge: at.entry.clauses.iter().find_map(|clause| match clause {
                Clause::Interface { name, wildcard: false, negated: true } => Some(name.clone()),
                _ => None,
            }),
            delete_commands: vec![match &known.dialect.kept {
                Some(kept) => (kept.delete_command)(at.chain, first),
                None => syntax.delete_command(at),
            }],
            keeper: known.dialect.kept.as_ref().map(|kept| kept.keeper),
        };
        Ok(Some(SeenLeaf { rule: Arc::new(rule), unreached }))
    }

    fn reaches(&self, leaf: &Entry, mapping: &Mapping) -> bool {
        let takes_all =
            |barrier: &Barrier<'_>| barrier.entries.iter().all(|entry| share(entry, mapping) == Share::All);
        self.path.iter().copied().chain([leaf]).all(|entry| share(entry, mapping) != Share::None)
            && !self.barriers.iter().any(takes_all)
    }

    fn reach(&mut self, leaf: &'a Entry, mapping: &Mapping) -> Reach {
        self.path.push(leaf);
        let reach = reach(self.hook.0, &self.path, self.barriers.iter().map(|it| &it.entries[..]), mapping);
        let clauses = self.path.iter().flat_map(|entry| &entry.clauses);
        self.findings.spared.extend(clauses.filter_map(|clause| match clause {
            Clause::Interface { name, negated: true, .. } => Some(name.as_str()),
            _ => None,
        }));
        self.path.pop();
        reach
    }

    fn complain(&mut self, at: &Leaf<'_>, what: &str) {
        let place = Syntax::for_table(&self.table.id).place(at.chain);
        let line =
            format!("{place}, rule {}: portleak does not understand {}", at.index + 1, text::plain(what));
        self.findings.unreadable.insert(line);
    }

    fn spend(&mut self, steps: usize) -> io::Result<()> {
        self.steps = self.steps.saturating_add(steps);
        if self.steps > MAX_STEPS {
            return Err(io::Error::other(format!(
                "following a table's jumps takes over {MAX_STEPS} steps, which is the limit"
            )));
        }
        Ok(())
    }
}
