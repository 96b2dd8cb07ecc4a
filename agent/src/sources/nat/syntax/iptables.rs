//! A rule as `iptables -S` prints it, but quoted for a shell.

use std::net::IpAddr;

use super::{protocol_name, tool};
use crate::model::text::shell_word;
use crate::sources::nat::entry::{Action, Clause, Dnat, Entry, Span};
use crate::sources::nat::table::{Backend, TableId};

/// It names the backend, because plain `iptables` may be either.
pub fn command(table: TableId, operation: &str, entry: &Entry) -> String {
    let backend = if table.backend == Backend::Legacy { "legacy" } else { "nft" };
    format!("{}-{backend} -w -t {} {operation} {}", tool(table), table.name, rule(entry))
}

pub fn rule(entry: &Entry) -> String {
    let mut clauses: Vec<&Clause> = entry.clauses.iter().collect();
    // The header's fields have a fixed order. Extensions keep theirs.
    clauses.sort_by_key(|clause| match clause {
        Clause::Source { .. } => 0,
        Clause::Destination { .. } => 1,
        Clause::Interface { .. } => 2,
        Clause::Protocol(_) => 3,
        _ => 4,
    });
    let words = clauses.into_iter().filter_map(|each| clause(each, entry)).chain(action(&entry.action));
    words.collect::<Vec<_>>().join(" ")
}

fn clause(clause: &Clause, entry: &Entry) -> Option<String> {
    let not = |negated: &bool| if *negated { "! " } else { "" };
    Some(match clause {
        Clause::Source { network, negated } => format!("{}-s {network}", not(negated)),
        Clause::Destination { network, negated } => format!("{}-d {network}", not(negated)),
        Clause::Interface { name, wildcard, negated } => {
            format!("{}-i {name}{}", not(negated), if *wildcard { "+" } else { "" })
        }
        Clause::Protocol(number) => format!("-p {}", protocol_name(*number)),
        Clause::Local => "-m addrtype --dst-type LOCAL".into(),
        Clause::Ports(Span::ALL) => format!("-m {}", protocol_name(entry.protocol()?)),
        Clause::Ports(span) => format!("-m {} --dport {}", protocol_name(entry.protocol()?), span.spell(':')),
        Clause::PortList(spans) => {
            let spans: Vec<_> = spans.iter().map(|span| span.spell(':')).collect();
            format!("-m multiport --dports {}", spans.join(","))
        }
        Clause::Comment(text) => format!("-m comment --comment {}", shell_word(text)),
        Clause::Family(_) | Clause::Counter | Clause::MarkConnection(_) | Clause::Unknown(_) => return None,
    })
}

fn action(action: &Action) -> Option<String> {
    match action {
        Action::Jump(chain) => Some(format!("-j {}", shell_word(chain))),
        Action::Goto(chain) => Some(format!("-g {}", shell_word(chain))),
        Action::Dnat(dnat) => Some(format!("-j DNAT --to-destination {}", shell_word(&destination(dnat)))),
        _ => None,
    }
}

pub fn destination(dnat: &Dnat) -> String {
    let Some(ports) = dnat.ports.map(|ports| ports.spell('-')) else { return dnat.address.to_string() };
    let base = dnat.base.map(|base| format!("/{base}")).unwrap_or_default();
    match dnat.address {
        IpAddr::V4(address) => format!("{address}:{ports}{base}"),
        IpAddr::V6(address) => format!("[{address}]:{ports}{base}"),
    }
}
