//! Tables written as text, one rule a line: `CHAIN CLAUSE... ACTION [# COMMENT]`.

use std::net::SocketAddr;

use crate::model::ruleset::{
    Action, Backend, ChainKind, Clause, DNAT_PRIORITY, Dnat, Doubt, Entry, Family, Hook, IPTABLES_TABLE,
    Logic, Network, Other, Scope, Span, Stage, Table, TableId, Test,
};
use crate::sources::netfilter::part;

pub fn iptables(rules: &str) -> Table {
    table(IPTABLES_TABLE, rules)
}

pub fn table(name: &'static str, rules: &str) -> Table {
    let lines = rules.lines().map(str::trim).filter(|line| !line.is_empty());
    let entries: Vec<_> =
        lines.zip(1..).map(|(line, handle)| entry(line, handle, name == IPTABLES_TABLE)).collect();
    let hooks = [("PREROUTING", Stage::Prerouting), ("OUTPUT", Stage::Output)];
    let hooks = hooks.map(|(chain, stage)| Hook::new(chain, stage, DNAT_PRIORITY, ChainKind::Nat));
    let id = TableId { backend: Backend::Nftables, scope: Scope::One(Family::V4), name: name.into() };
    let fetch = |wanted: &str| {
        Ok(entries.iter().filter(|(chain, _)| *chain == wanted).map(|(_, entry)| entry.clone()).collect())
    };
    part::load(id, hooks.into(), crate::profiles::may_lead_to_a_port, fetch).unwrap()
}

fn entry(line: &str, handle: u64, by_iptables: bool) -> (&str, Entry) {
    let (rule, comment) =
        line.split_once(" # ").map_or((line, None), |(rule, comment)| (rule, Some(comment)));
    let mut words = rule.split_whitespace();
    let chain = words.next().unwrap();
    let (mut clauses, mut action) = (Vec::new(), Action::Continue);
    for word in words {
        let (key, value) = word.split_once('=').unwrap_or((word, ""));
        match key {
            "tcp" | "udp" => {
                clauses.push(Clause::Protocol(if key == "tcp" { 6 } else { 17 }));
                clauses.push(match value {
                    "" => Clause::Ports(Span::ALL),
                    _ if value.contains(',') => Clause::PortList(value.split(',').map(span).collect()),
                    _ => Clause::Ports(span(value)),
                });
            }
            "from" => clauses.push(Clause::Source { network: network(value), negated: false }),
            "to" | "!to" => {
                clauses.push(Clause::Destination { network: network(value), negated: key == "!to" })
            }
            "in" => clauses.push(Clause::Interface { name: value.into(), wildcard: false, negated: false }),
            "strange" => clauses.push(Clause::Other(Other::extension(
                "strange",
                None,
                Logic::Test(Test::Unsure(Doubt::Unread)),
            ))),
            "jump" => action = Action::Jump(value.into()),
            "goto" => action = Action::Goto(value.into()),
            "return" => action = Action::Return,
            "accept" => action = Action::Accept,
            "dnat" => {
                let target: SocketAddr = value.parse().unwrap();
                action = Action::Dnat(Dnat {
                    address: target.ip(),
                    ports: Some(Span::one(target.port())),
                    base: None,
                });
            }
            _ => panic!("{word}"),
        }
    }
    clauses.extend(comment.map(|text| Clause::Comment(text.into())));
    (chain, Entry::new(handle, clauses, action, by_iptables))
}

fn span(text: &str) -> Span {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Span::new(first.parse().unwrap(), last.parse().unwrap()).unwrap()
}

fn network(text: &str) -> Network {
    let (address, prefix) = text.split_once('/').unwrap_or((text, "32"));
    Network { address: address.parse().unwrap(), prefix: prefix.parse().unwrap() }
}
