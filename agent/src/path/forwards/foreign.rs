//! The rules that take a port of the host's and are in no engine's chain.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};

use super::packet::{Share, reach, share};
use super::walk::{MAX_DEPTH, MAX_FORWARDS, MAX_STEPS, too_deep};
use crate::model::ruleset::{Action, Backend, Clause, Entry, Family, Span, Stage, Table};
use crate::model::{ForeignRule, Mapping, PortIndex, Protocol, addresses_overlap, text};
use crate::path::syntax;
use crate::profiles::{self, kubernetes};

/// `own` are the host's addresses. The rules are in the order in which a packet meets them.
pub fn find(tables: &[Table], own: &[IpAddr]) -> io::Result<Vec<ForeignRule>> {
    let mut hooks = Vec::from_iter(tables.iter().flat_map(|it| it.hooks.iter().map(move |hook| (it, hook))));
    hooks.sort_by_key(|(table, hook)| {
        (hook.stage, hook.priority, Reverse((table.serial, table.id.backend == Backend::Legacy)))
    });
    let mut found = Found::default();
    for (table, hook) in hooks {
        let (path, barriers) = (Vec::new(), Vec::new());
        Search { table, stage: hook.stage, own, path, barriers, found: &mut found }.chain(&hook.chain)?;
    }
    Ok(found.rules)
}

#[derive(Default)]
struct Found {
    rules: Vec<ForeignRule>,
    /// The host's own packets often meet the same rules as others' do.
    seen: BTreeSet<(String, Mapping)>,
    /// The addresses for which an engine's rule has been met.
    by_engines: PortIndex<(Stage, IpAddr)>,
    steps: usize,
}

struct Search<'a> {
    table: &'a Table,
    stage: Stage,
    own: &'a [IpAddr],
    /// The jumps that lead here and then the rule itself, each with its chain.
    path: Vec<(&'a str, &'a Entry)>,
    /// The paths to the rules that turn packets away, and whether each ends the table.
    barriers: Vec<(Vec<&'a Entry>, bool)>,
    found: &'a mut Found,
}

impl<'a> Search<'a> {
    fn chain(&mut self, chain: &'a str) -> io::Result<()> {
        let depth = self.path.len();
        let is_engines = profiles::chain(&self.table.id.name, chain).is_some();
        if depth > MAX_DEPTH {
            return Err(too_deep());
        }
        for entry in self.table.entries(chain) {
            self.spend(1)?;
            self.path.push((chain, entry));
            match &entry.action {
                _ if self.address(None).is_none() || self.ports().is_none() => {}
                Action::Jump(next) | Action::Goto(next) if !kubernetes::is_service_chain(next) => {
                    self.chain(next)?;
                    if matches!(entry.action, Action::Goto(_)) {
                        self.barriers.push((self.entries(), false));
                    }
                }
                Action::Jump(_) | Action::Goto(_) => self.take(entry, is_engines)?,
                action if action.changes_destination() => self.take(entry, is_engines)?,
                Action::Return | Action::Accept | Action::Drop => {
                    self.barriers.push((self.entries(), entry.action.is_verdict()))
                }
                _ => {}
            }
            self.path.pop();
        }
        self.barriers.retain(|(path, ends_the_table)| *ends_the_table || path.len() <= depth);
        Ok(())
    }

    fn entries(&self) -> Vec<&'a Entry> {
        self.path.iter().map(|(_, entry)| *entry).collect()
    }

    fn clauses(&self) -> impl DoubleEndedIterator<Item = &'a Clause> {
        self.path.iter().flat_map(|(_, entry)| &entry.clauses)
    }

    fn ports(&self) -> Option<Span> {
        self.path.iter().try_fold(Span::ALL, |ports, (_, entry)| ports.shared_with(entry.span))
    }

    /// The address of the host's that the path is for. `None` if it is for another machine's or a Service's.
    fn address(&self, family: Option<Family>) -> Option<IpAddr> {
        let network = self.clauses().rev().find_map(|clause| match clause {
            Clause::Destination { network, negated: false } if network.prefix > 0 => Some(network),
            _ => None,
        });
        match network {
            None => Some(family.unwrap_or(Family::V4).every_address()),
            Some(network) => self.own.iter().copied().find(|own| network.contains(*own)),
        }
    }

    /// A rule for every port is a proxy's for traffic that passes through, unless it names the host.
    fn is_for_the_host(&self) -> bool {
        let names_host =
            |it: &Clause| matches!(it, Clause::Local | Clause::Destination { negated: false, .. });
        self.ports() != Some(Span::ALL)
            || (self.clauses().any(names_host) && !self.clauses().any(|it| matches!(it, Clause::Other(_))))
    }

    fn take(&mut self, leaf: &Entry, is_engines: bool) -> io::Result<()> {
        let Some(ports) = self.ports().filter(|_| self.is_for_the_host()) else { return Ok(()) };
        let families = Family::ALL.into_iter().filter(|it| self.table.id.scope.sees(*it));
        for (family, protocol) in families.flat_map(|it| Protocol::ALL.map(|protocol| (it, protocol))) {
            let Some(address) = self.address(Some(family)).filter(|it| Family::of(*it) == family) else {
                continue;
            };
            let (path, mut mappings) = (self.entries(), Vec::new());
            for port in ports.first.max(1)..=ports.last {
                let Some(target) = target(leaf, family, port) else { continue };
                let one = Mapping::new(protocol, SocketAddr::new(address, port), target);
                if path.iter().all(|entry| share(entry, &one) != Share::None) && !self.is_barred(&one)? {
                    one.append_to(&mut mappings);
                }
            }
            for mapping in mappings {
                if is_engines {
                    self.found.by_engines.insert(mapping.ports(), (self.stage, address));
                } else {
                    self.add(mapping);
                }
            }
        }
        self.spend(usize::from(ports.last - ports.first))
    }

    fn is_barred(&mut self, one: &Mapping) -> io::Result<bool> {
        self.spend(self.barriers.len())?;
        Ok(self.barriers.iter().any(|(path, _)| path.iter().all(|entry| share(entry, one) == Share::All)))
    }

    fn add(&mut self, mapping: Mapping) {
        // People know a rule by the place where it names the port.
        let names_port = self.path.iter().find(|(_, entry)| entry.span != Span::ALL);
        let Some((chain, entry)) = names_port.or(self.path.last()) else { return };
        let place = text::name(syntax::place(&self.table.id, self.table.is_of_iptables(), chain).as_bytes());
        if !self.found.seen.insert((place.clone(), mapping)) {
            return;
        }
        let is_rival = |(stage, other): &(Stage, IpAddr)| {
            *stage == self.stage && addresses_overlap(*other, mapping.host.ip())
        };
        let barriers = self.barriers.iter().map(|(path, _)| &path[..]);
        let rule = ForeignRule {
            mapping,
            place,
            comment: entry.comment().map(|comment| text::name(comment.as_bytes())),
            reach: reach(self.stage, &self.entries(), barriers, &mapping),
            source: self.clauses().rev().find_map(|clause| match clause {
                Clause::Source { network, negated: false } => Some(network.to_string()),
                _ => None,
            }),
            interface: self.clauses().rev().find_map(|clause| match clause {
                Clause::Interface { name, wildcard, negated: false } => {
                    Some(format!("{name}{}", if *wildcard { "*" } else { "" }))
                }
                _ => None,
            }),
            is_before_engines: !self.found.by_engines.on(mapping.first_port()).any(is_rival),
        };
        self.found.rules.push(rule);
    }

    fn spend(&mut self, steps: usize) -> io::Result<()> {
        self.found.steps += steps;
        if self.found.steps > MAX_STEPS || self.found.rules.len() > MAX_FORWARDS {
            return Err(io::Error::other("there are too many to follow"));
        }
        Ok(())
    }
}

/// `None` if the rule is for the other family.
fn target(leaf: &Entry, family: Family, port: u16) -> Option<SocketAddr> {
    match &leaf.action {
        Action::Dnat(dnat) => (Family::of(dnat.address) == family)
            .then(|| SocketAddr::new(dnat.address, dnat.target_port(port).unwrap_or(0))),
        action => Some(SocketAddr::new(family.every_address(), action.redirected_port().unwrap_or(0))),
    }
}
