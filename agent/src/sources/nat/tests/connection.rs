//! One connection through tables that no kernel would keep. `tests/cases/random_paths.py` holds the walk against a real one.

use std::net::IpAddr;
use std::rc::Rc;

use proptest::prelude::*;
use proptest::sample::Index;

use super::replay;
use super::written::table;
use crate::model::ruleset::{ChainKind, Family, Ipset, Network, Ruleset, Table, bits};
use crate::model::stack::{
    Duty, IpsetKey, IpsetListing, Link, LinkKind, Listener, NoRoute, Node, Route, RouteQuery, Routes, Server,
    Stack, StackId,
};
use crate::model::{Path, PathOutcome, Protocol, text};
use crate::path::connection::{Client, Question, predict};
use crate::path::syntax;
use crate::report::path::Teller;
use crate::sources::netfilter::nftables::whole;

const OWN: [u8; 4] = [192, 0, 2, 1];

/// One link, and a server on port 80.
struct Host(Stack);

impl Host {
    fn with(tables: Vec<Table>) -> Self {
        let addresses = vec![Network { address: OWN.into(), prefix: 24 }];
        let links = vec![
            Link { index: 1, name: "lo".into(), kind: LinkKind::Loopback, ..Link::default() },
            Link {
                index: 2,
                name: "eth0".into(),
                is_running: true,
                forwards_ipv4: true,
                addresses,
                ..Link::default()
            },
        ];
        let address = ([0; 4], 80).into();
        let listener = Listener {
            protocol: Protocol::Tcp,
            address,
            inode: 1,
            link: None,
            is_ipv6_only: None,
            waiting: 0,
            backlog: None,
        };
        let rules = Ruleset { tables, ..Ruleset::default() };
        Self(Stack { rules, links, listeners: vec![listener], tracked: vec![Family::V4], ..Stack::default() })
    }

    fn dial(&self, port: u16) -> Path {
        let client = Client::Remote { address: [192, 0, 2, 2].into(), link: 2 };
        let question = Question { client, protocol: Protocol::Tcp, destination: (OWN, port).into() };
        Teller { node: self, question, from: "outside", claims: &[] }.path(&predict(self, question))
    }
}

impl Node for Host {
    fn stack(&self, _: StackId) -> &Stack {
        &self.0
    }

    fn route(&self, _: StackId, destination: IpAddr, _: RouteQuery) -> Result<Route, NoRoute> {
        let kind = if destination == IpAddr::from(OWN) { bits::ROUTE_LOCAL } else { bits::ROUTE_UNICAST };
        Ok(Route { kind, link: 2, gateway: None, source: Some(OWN.into()) })
    }

    fn has_member(&self, _: StackId, _: &Ipset, _: &IpsetKey) -> Option<bool> {
        None
    }

    fn routes(&self, _: StackId, family: Family) -> Option<Rc<Routes>> {
        let networks = [(family.every_address(), 0), (OWN.into(), 32)];
        let networks = networks.map(|(address, prefix)| (Network { address, prefix }, Some(2)));
        Some(Rc::new(Routes { networks: networks.into(), ..Routes::default() }))
    }

    fn members(&self, _: StackId, _: &Ipset) -> Option<Rc<IpsetListing>> {
        None
    }

    fn addresses_behind(&self, _: StackId, _: &Link) -> Option<Vec<IpAddr>> {
        None
    }

    fn may_answer_behind(&self, _: StackId, _: &Link, _: &Link, _: IpAddr) -> bool {
        false
    }

    fn stack_behind(&self, _: StackId, _: &Link) -> Option<StackId> {
        None
    }

    fn server(&self, _: StackId, _: &Listener) -> Server {
        Server { holders: Vec::new(), owner: None, tool: Default::default(), duty: Duty::Serves, pause: None }
    }
}

/// Its `PREROUTING` is a filter chain that drops what it does not accept.
fn filter(rules: &str) -> Table {
    let mut table = table("site", rules);
    table.hooks.truncate(1);
    table.hooks[0].kind = ChainKind::Filter;
    table.hooks[0].priority = 0;
    table.hooks[0].drops = true;
    table
}

#[test]
fn a_doubt_counts_only_if_it_changes_the_result() {
    let outcome = |rules: &str| Host::with(vec![filter(rules)]).dial(80).outcome;
    assert_eq!(outcome("PREROUTING strange accept"), PathOutcome::Unknown);
    assert_eq!(outcome("PREROUTING strange udp accept"), PathOutcome::Dropped);
    let harmless =
        "PREROUTING strange jump=A \n A strange return \n PREROUTING strange accept \n".repeat(200);
    assert_eq!(outcome(&format!("{harmless} PREROUTING accept")), PathOutcome::Served);
}

#[test]
fn rules_past_the_bounds_leave_the_outcome_unknown() {
    let fan = |level: u32| format!("L{level} jump=L{}\n", level + 1).repeat(8);
    let explosive = format!("PREROUTING jump=L0\n{}", (0..12).map(fan).collect::<String>());
    for rules in [&explosive, "PREROUTING jump=A \n A jump=A"] {
        let path = Host::with(vec![filter(rules)]).dial(80);
        assert_eq!(path.outcome, PathOutcome::Unknown);
        assert!(path.reason.unwrap().contains("too many"));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, ..crate::tests::fuzz::config() })]

    #[test]
    fn damaged_rules_are_followed_and_quoted(damage in prop::collection::vec((any::<Index>(), any::<Index>(), 0..24_u8), 1..400)) {
        let mut kernel = replay::damaged(damage);
        let host = Host::with(whole::tables(&mut kernel).unwrap());
        for table in &host.0.rules.tables {
            table.chains.values().flatten().for_each(|entry| drop(syntax::quote(&host.0.rules, table, entry)));
        }
        for command in [80, 8001, 8401].into_iter().filter_map(|port| host.dial(port).remedy).flat_map(|it| it.by_hand) {
            prop_assert_eq!(text::plain(&command), command.as_str());
        }
    }
}
