//! Whether a rule matches the packets that are sent to a published port.

use std::net::IpAddr;

use crate::model::ruleset::{Clause, Entry, Family, Network, Stage};
use crate::model::{Mapping, Reach};

/// How many of the packets. A rule that tests the sender, for one, matches some.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Share {
    None,
    Some,
    All,
}

impl From<bool> for Share {
    fn from(matches: bool) -> Self {
        if matches { Self::All } else { Self::None }
    }
}

/// `mapping` is for one port.
pub fn share(entry: &Entry, mapping: &Mapping) -> Share {
    if !entry.span.contains(mapping.host.port()) {
        return Share::None;
    }
    entry.clauses.iter().map(|clause| clause_share(clause, mapping)).min().unwrap_or(Share::All)
}

/// Whose packets come down `path`, past the paths to the rules that turn some away. A range is judged by its first port.
pub fn reach<'a>(
    stage: Stage,
    path: &[&Entry],
    barriers: impl Iterator<Item = &'a [&'a Entry]>,
    mapping: &Mapping,
) -> Reach {
    let is_local_only = |network: &Network| match network.address {
        IpAddr::V4(address) => address.is_loopback(),
        IpAddr::V6(address) => address.is_loopback() || address.is_unicast_link_local(),
    };
    let spares_insiders = |clause: &Clause| match clause {
        Clause::Interface { wildcard, negated, .. } => *negated && !wildcard,
        Clause::Source { network, negated } | Clause::Destination { network, negated } => {
            *negated && is_local_only(network)
        }
        _ => false,
    };
    let clauses = path.iter().flat_map(|entry| &entry.clauses);
    let mut limits = clauses.filter(|clause| clause_share(clause, mapping) != Share::All).peekable();
    let mut barriers =
        barriers.filter(|path| path.iter().all(|entry| share(entry, mapping) != Share::None)).peekable();
    let is_for_a_bridge = |path: &[&Entry]| path.last().is_some_and(|it| it.only_interface().is_some());
    match stage {
        Stage::Output => Reach::HostOnly,
        _ if limits.peek().is_none() && barriers.peek().is_none() => Reach::Everyone,
        _ if limits.all(spares_insiders) && barriers.all(is_for_a_bridge) => Reach::Outsiders,
        _ => Reach::SomeSenders,
    }
}

fn clause_share(clause: &Clause, mapping: &Mapping) -> Share {
    let (address, port) = (mapping.host.ip(), mapping.host.port());
    let other_family = |network: &Network| network.address.is_ipv4() != address.is_ipv4();
    match clause {
        Clause::Family(family) => (*family == Family::of(address)).into(),
        Clause::Protocol(number) => (*number == mapping.protocol.number()).into(),
        Clause::Ports(span) => span.contains(port).into(),
        Clause::PortList(spans) => spans.iter().any(|span| span.contains(port)).into(),
        Clause::Source { network, .. } | Clause::Destination { network, .. } if other_family(network) => {
            Share::None
        }
        Clause::Destination { network, negated } if !address.is_unspecified() => {
            (network.contains(address) != *negated).into()
        }
        Clause::Source { .. } | Clause::Destination { .. } | Clause::Interface { .. } | Clause::Other(_) => {
            Share::Some
        }
        Clause::Local | Clause::Comment(_) | Clause::Counter | Clause::MarkConnection(_) => Share::All,
    }
}
