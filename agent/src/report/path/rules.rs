//! A rule as its writer would name it.

use std::net::SocketAddr;

use super::Teller;
use crate::model::ruleset::{Action, Backend, Clause, Deed, Entry, Logic, Span, Test};
use crate::model::{PathRule, Protocol, text};
use crate::path::connection::At;
use crate::path::syntax;
use crate::profiles::firewalls::{self, Traces, Writer};

const MAX_RULE_BYTES: usize = 1024;

pub struct Quoted {
    pub rule: PathRule,
    pub writer: Option<Writer>,
    /// `rule 1 of filter DOCKER-USER`
    pub place: String,
}

impl Quoted {
    pub fn service(&self) -> Option<String> {
        if let Some(Writer::KubeProxy { service }) = &self.writer { service.clone() } else { None }
    }
}

fn table_name(at: &At) -> String {
    let id = &at.table.id;
    text::name(
        if at.table.is_of_iptables() { id.name.clone() } else { format!("{} {}", id.scope.name(), id.name) }
            .as_bytes(),
    )
}

/// `filter INPUT`, `legacy filter INPUT` or `inet site forward`
pub fn chain_name(at: &At) -> String {
    let backend = if at.table.id.backend == Backend::Legacy { "legacy " } else { "" };
    format!("{backend}{} {}", table_name(at), text::name(at.chain.as_bytes()))
}

type Ports = (Span, Option<Protocol>);

/// The one port, or range, and the one network of senders that a rule is for, if it tests nothing else.
pub fn plain_match(entry: &Entry) -> Option<(Option<String>, Option<Ports>)> {
    let mut source = None;
    for clause in &entry.clauses {
        match clause {
            Clause::Source { network, negated: false } => {
                source = Some(network.single_address().map_or(network.to_string(), |one| one.to_string()));
            }
            Clause::Protocol(_) | Clause::Ports(_) | Clause::Comment(_) | Clause::Counter => {}
            Clause::PortList(spans) if spans.len() == 1 => {}
            _ => return None,
        }
    }
    Some((
        source,
        (entry.span != Span::ALL).then(|| (entry.span, entry.protocol().and_then(Protocol::from_number))),
    ))
}

/// As `ufw show added` has it.
pub fn in_ufws_words(at: &At) -> Option<String> {
    let (chain, entry) = match at.trail.last() {
        Some(jump) if at.chain.contains("-user-limit") => *jump,
        _ => (at.chain, at.entry()?),
    };
    let action = match &entry.action {
        Action::Drop => "deny",
        Action::Jump(_) => "limit",
        _ => "reject",
    };
    let route = if chain.ends_with("-forward") { "route " } else { "" };
    let ports =
        |(span, protocol): Ports| span.spell(':') + &protocol.map(|it| format!("/{it}")).unwrap_or_default();
    let rest = match plain_match(entry) {
        Some((None, Some(own))) => ports(own),
        Some((Some(source), None)) => format!("from {source}"),
        Some((Some(source), Some((span, protocol)))) => {
            format!(
                "from {source} to any port {}{}",
                span.spell(':'),
                protocol.map(|it| format!(" proto {it}")).unwrap_or_default()
            )
        }
        _ if action == "limit" => ports((entry.span, entry.protocol().and_then(Protocol::from_number))),
        _ => "...".to_owned(),
    };
    Some(format!("ufw {route}{action} {rest}"))
}

impl<'a> Teller<'a> {
    pub(super) fn quote(self, at: &At<'a>) -> Quoted {
        let rules = &self.node.stack(at.stack).rules;
        let by_iptables = at.table.is_of_iptables();
        let mut text = match at.entry() {
            Some(entry) => syntax::quote(rules, at.table, entry),
            None if by_iptables => format!("-P {} DROP", at.chain),
            None => "policy drop".to_owned(),
        };
        text.truncate(text.floor_char_boundary(MAX_RULE_BYTES));
        let writer = firewalls::writer(&self.traces(at));
        let backend = match at.table.id.backend {
            Backend::Legacy => "iptables-legacy",
            Backend::Nftables if by_iptables => "iptables-nft",
            Backend::Nftables => "nftables",
        };
        let what =
            if at.entry().is_some() { format!("rule {}", at.index + 1) } else { "the policy".to_owned() };
        let inside =
            if at.stack == super::HOST { String::new() } else { format!(" inside {}", self.place(at.stack)) };
        Quoted {
            rule: PathRule {
                backend: backend.to_owned(),
                table: table_name(at),
                chain: text::name(at.chain.as_bytes()),
                text,
                writer: writer.as_ref().map(Writer::name),
            },
            writer,
            place: format!("{what} of {}{inside}", chain_name(at)),
        }
    }

    fn traces(self, at: &At<'a>) -> Traces<'a> {
        let ipsets = &self.node.stack(at.stack).rules.ipsets;
        let entries = || at.trail.iter().map(|(_, jump)| *jump).chain(at.entry());
        let set = |clause: &'a Clause| {
            let Clause::Other(other) = clause else { return None };
            match &other.meaning {
                Logic::Test(Test::Member { lookup, .. }) => Some(lookup.set.as_str()),
                Logic::Test(Test::All(tests)) if let [Test::Ipset { index, .. }] = &tests[..] => {
                    Some(ipsets.get(index)?.name.as_str())
                }
                _ => None,
            }
        };
        let earlier = at.table.entries(at.chain).iter().take(at.index).rev();
        Traces {
            table: at.table,
            chains: at.trail.iter().map(|(chain, _)| *chain).chain([at.chain]).collect(),
            comments: entries()
                .filter_map(Entry::comment)
                .chain(at.member.and_then(|it| it.comment.as_deref()))
                .collect(),
            sets: at.entry().into_iter().flat_map(|entry| &entry.clauses).filter_map(set).collect(),
            earlier_jumps: earlier.filter_map(Entry::leads_to).collect(),
            is_policy: at.entry().is_none(),
        }
    }

    /// `Docker's DNAT to 172.17.0.2:80`
    pub(super) fn translation(self, at: &At<'a>, to: SocketAddr) -> String {
        let quoted = self.quote(at);
        let is_redirect = matches!(at.entry().and_then(|it| it.action.deed()), Some(Deed::Translate(it)) if it.address.is_none());
        let kind = if is_redirect { "REDIRECT" } else { "DNAT" };
        match (quoted.service(), quoted.writer) {
            (Some(service), _) => format!("Service {service} to {to}"),
            (None, Some(writer)) => format!("{}'s {kind} to {to}", writer.name()),
            (None, None) => format!("{kind} to {to} by {}", quoted.place),
        }
    }
}
