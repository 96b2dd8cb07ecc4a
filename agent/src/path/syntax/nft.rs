//! A rule or a map element as `nft --stateless list` prints it.

use super::values::{Speller, reads_transport, verdict};
use super::{Sets, destination, protocol_name};
use crate::model::ruleset::{Action, Clause, Deed, Element, Entry, Family, Logic, Network, Other, TableId};
use crate::model::text::{plain, shell_word};

pub fn command(statement: &str) -> String {
    format!("nft {}", shell_word(statement))
}

pub fn table(table: &TableId) -> String {
    format!("{} {}", table.scope.name(), table.name)
}

pub fn rule(table: &TableId, entry: &Entry, sets: &Sets) -> String {
    let speller = Speller::new(table.scope.family(), entry, sets);
    let action = match &entry.action {
        Action::Dnat(dnat) if table.scope.family().is_some() => {
            Some(format!("dnat to {}", destination(dnat)))
        }
        Action::Dnat(dnat) => {
            Some(format!("dnat {} to {}", keyword(Family::of(dnat.address)), destination(dnat)))
        }
        Action::DnatByMap { translation, .. } => Some(speller.translation(translation)),
        Action::Other(other) => Some(other.words.clone().unwrap_or_else(|| match &other.meaning {
            Deed::Reject(rejection) => speller.rejection(*rejection),
            Deed::Translate(translation) => speller.translation(translation),
            Deed::ByMap(lookup) => speller.lookup(lookup, "vmap "),
            Deed::Queue | Deed::Unknown => format!("{} ...", other.name),
        })),
        action => verdict(action),
    };
    let clauses = entry.clauses.iter().filter_map(|each| match each {
        Clause::Other(other) => speller.clause(other),
        _ => clause(each, entry),
    });
    clauses.chain(action).chain(entry.comment().map(comment)).collect::<Vec<_>>().join(" ")
}

pub fn other(other: &Other<Logic>, entry: &Entry, sets: &Sets) -> Option<String> {
    Speller::new(None, entry, sets).clause(other)
}

pub fn key(element: &Element) -> String {
    let address = element.address.map(|address| format!("{address} . ")).unwrap_or_default();
    format!("{address}{} . {}", protocol_name(element.protocol), element.port)
}

pub fn element(element: &Element) -> String {
    let comment = element.comment.as_deref().map(|text| format!(" {}", comment(text))).unwrap_or_default();
    format!("{}{comment} : {} . {}", key(element), element.target.ip(), element.target.port())
}

fn keyword(family: Family) -> &'static str {
    match family {
        Family::V4 => "ip",
        Family::V6 => "ip6",
    }
}

/// nft cannot escape a double quote, and one left in would let a comment add statements.
fn comment(text: &str) -> String {
    format!("comment \"{}\"", plain(text).replace('"', "'"))
}

/// nft adds the test for a family or a protocol by itself when a later clause needs one.
fn clause(clause: &Clause, entry: &Entry) -> Option<String> {
    let not = |negated: &bool| if *negated { "!= " } else { "" };
    let address = |field: &str, network: &Network, negated: &bool| {
        let value = network.single_address().map_or_else(|| network.to_string(), |single| single.to_string());
        format!("{} {field} {}{value}", keyword(Family::of(network.address)), not(negated))
    };
    let has = |test: fn(&Clause) -> bool| entry.clauses.iter().any(test);
    let header = || entry.protocol().map_or_else(|| "th".to_owned(), protocol_name);
    Some(match clause {
        Clause::Family(_) if has(|c| matches!(c, Clause::Source { .. } | Clause::Destination { .. })) => {
            return None;
        }
        Clause::Family(Family::V4) => "meta nfproto ipv4".into(),
        Clause::Family(Family::V6) => "meta nfproto ipv6".into(),
        Clause::Protocol(_)
            if has(|c| matches!(c, Clause::Ports(_) | Clause::PortList(_)) || reads_transport(c)) =>
        {
            return None;
        }
        Clause::Protocol(number) => format!("meta l4proto {}", protocol_name(*number)),
        Clause::Source { network, negated } => address("saddr", network, negated),
        Clause::Destination { network, negated } => address("daddr", network, negated),
        Clause::Interface { name, wildcard, negated } => {
            format!("iifname {}\"{name}{}\"", not(negated), if *wildcard { "*" } else { "" })
        }
        Clause::Local => "fib daddr type local".into(),
        Clause::Ports(span) => format!("{} dport {}", header(), span.spell('-')),
        Clause::PortList(spans) => {
            let spans: Vec<_> = spans.iter().map(|span| span.spell('-')).collect();
            format!("{} dport {{ {} }}", header(), spans.join(", "))
        }
        Clause::Counter => "counter".into(),
        Clause::MarkConnection(bits) => format!("ct mark set meta mark | {bits:#010x}"),
        Clause::Comment(_) | Clause::Other(_) => return None,
    })
}
