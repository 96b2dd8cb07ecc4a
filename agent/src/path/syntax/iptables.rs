//! A rule as `iptables -S` prints it, but quoted for a shell.

use super::{Sets, destination, iptables_program, nft, protocol_name};
use crate::model::ruleset::{
    Action, Bytes, Clause, End, Entry, Field, Logic, Other, Side, Span, TableId, Test, Value, until_nul,
};
use crate::model::text::shell_word;

pub fn command(table: &TableId, operation: &str, entry: &Entry) -> String {
    format!("{} -w -t {} {operation} {}", iptables_program(table), table.name, rule(entry, &Sets::NONE))
}

pub fn rule(entry: &Entry, sets: &Sets) -> String {
    let mut clauses: Vec<&Clause> = entry.clauses.iter().collect();
    // The header's fields have a fixed order. Extensions keep theirs.
    clauses.sort_by_key(|clause| match clause {
        Clause::Source { .. } => 0,
        Clause::Destination { .. } => 1,
        Clause::Interface { .. } => 2,
        Clause::Other(other) if link_test(other).is_some() => 2,
        Clause::Protocol(_) => 3,
        Clause::Other(other) if matches!(other.meaning, Logic::Effect(_)) => 5,
        _ => 4,
    });
    let words = clauses.into_iter().filter_map(|each| clause(each, entry, sets)).chain(action(entry));
    words.collect::<Vec<_>>().join(" ")
}

fn clause(clause: &Clause, entry: &Entry, sets: &Sets) -> Option<String> {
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
        Clause::Other(it) => other(it, entry, sets).or_else(|| nft::other(it, entry, sets))?,
        Clause::Family(_) | Clause::Counter | Clause::MarkConnection(_) => return None,
    })
}

fn link_test(other: &Other<Logic>) -> Option<(Side, Vec<u8>, bool)> {
    let Logic::Test(Test::Within { value: Value::Field(Field::LinkName(side)), length, ranges, negated }) =
        &other.meaning
    else {
        return None;
    };
    Some((*side, Bytes { number: *ranges.first()?.start(), length: *length }.to_vec(), *negated))
}

/// iptables-nft writes some of its matches as nf_tables' own expressions.
fn other(other: &Other<Logic>, entry: &Entry, sets: &Sets) -> Option<String> {
    let not = |negated: bool| if negated { "! " } else { "" };
    if let Some((side, bytes, negated)) = link_test(other) {
        let name = String::from_utf8_lossy(until_nul(&bytes));
        let option = if side == Side::In { "-i" } else { "-o" };
        return Some(format!(
            "{}{option} {name}{}",
            not(negated),
            if name.len() == bytes.len() { "+" } else { "" }
        ));
    }
    if other.name == "limit" && !other.is_extension {
        return Some(other.words.as_ref()?.replace("limit rate ", "-m limit --limit "));
    }
    let Logic::Test(test) = &other.meaning else { return other.words.clone() };
    match test {
        Test::All(tests) if let [Test::Ipset { index, ends, negated }] = &tests[..] => {
            let name = sets.ipsets.and_then(|all| all.get(index)).map_or("...", |set| &set.name);
            let ends = Vec::from_iter(ends.iter().map(|end| if *end == End::Source { "src" } else { "dst" }));
            Some(format!("-m set {}--match-set {} {}", not(*negated), shell_word(name), ends.join(",")))
        }
        Test::Within { value: Value::Field(field), ranges, negated, .. } if let [range] = &ranges[..] => {
            let span = Span { first: *range.start() as u16, last: *range.end() as u16 };
            let option = match *field {
                Field::Protocol => {
                    return Some(format!("{}-p {}", not(*negated), protocol_name(span.first as u8)));
                }
                _ if *field == Field::port(End::Source) => "--sport",
                _ if *field == Field::port(End::Destination) => "--dport",
                _ => return None,
            };
            Some(format!(
                "-m {} {}{option} {}",
                protocol_name(entry.protocol()?),
                not(*negated),
                span.spell(':')
            ))
        }
        _ => other.words.clone(),
    }
}

fn action(entry: &Entry) -> Option<String> {
    match &entry.action {
        Action::Accept => Some("-j ACCEPT".into()),
        Action::Drop => Some("-j DROP".into()),
        Action::Return => Some("-j RETURN".into()),
        Action::Other(other) => Some(other.words.clone().unwrap_or_else(|| other.name.clone())),
        Action::Jump(chain) => Some(format!("-j {}", shell_word(chain))),
        Action::Goto(chain) => Some(format!("-g {}", shell_word(chain))),
        Action::Dnat(dnat) => Some(format!("-j DNAT --to-destination {}", shell_word(&destination(dnat)))),
        _ => None,
    }
}
