//! When to search conntrack for flows that pass a rule by. A search walks the whole table, and such a
//! flow can begin only while its rule is away, so most looks have no reason to.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::model::{Flows, Forward, Mapping, PortSet, Protocol, Reach, Time};
use crate::sources::conntrack;
use crate::sources::routing::Routing;

/// kube-proxy may change the ruleset several times a second.
const BETWEEN_SEARCHES: Duration = Duration::from_secs(10);

/// Each costs a question to the kernel.
const MAX_SENDERS: usize = 1024;

#[derive(Default)]
pub struct FlowSearch {
    rules_have_changed: bool,
    not_before: Time,
    spared: Arc<[String]>,
}

impl FlowSearch {
    pub fn note_rules(&mut self, may_have_been_away: bool, spared: Arc<[String]>) {
        self.spared = spared;
        self.rules_have_changed |= may_have_been_away;
    }

    /// `None` if no search is due.
    pub fn run(&mut self, forwards: &[Forward], is_wanted: bool, now: Time) -> Result<Option<Vec<Flows>>> {
        if !(is_wanted || (self.rules_have_changed && self.not_before <= now)) {
            return Ok(None);
        }
        let mut found = Vec::new();
        for (family, is_ipv4) in [(libc::AF_INET, true), (libc::AF_INET6, false)] {
            let ports = |reaches: &[Reach]| -> PortSet {
                let open = forwards.iter().filter(|it| reaches.contains(&it.reach)).map(|it| it.mapping);
                open.filter(|it| it.protocol == Protocol::Udp && it.host.is_ipv4() == is_ipv4)
                    .map(|it| it.ports())
                    .collect()
            };
            let (for_everyone, mut outsiders) = (ports(&[Reach::Everyone]), BTreeMap::new());
            let would_be_taken = |flow: &Mapping, sender: IpAddr| {
                let may_ask = outsiders.len() < MAX_SENDERS || outsiders.contains_key(&sender);
                for_everyone.covers(flow.ports())
                    || (may_ask
                        && !flow.host.ip().is_loopback()
                        && *outsiders
                            .entry(sender)
                            .or_insert_with(|| self.is_outsider(sender).unwrap_or(false)))
            };
            let ports = ports(&[Reach::Everyone, Reach::Outsiders]);
            found.extend(conntrack::untranslated_flows(&ports, family, would_be_taken)?);
        }
        (self.rules_have_changed, self.not_before) = (false, now + BETWEEN_SEARCHES);
        Ok(Some(found))
    }

    /// An engine leaves the senders on its own bridges to its proxy.
    fn is_outsider(&self, sender: IpAddr) -> Option<bool> {
        let mut routing = Routing::open().ok()?;
        let route = routing.route(sender).ok()??;
        let link = routing.link(None, route.link).ok()??;
        let is_link_local = matches!(sender, IpAddr::V6(sender) if sender.is_unicast_link_local());
        Some(!is_link_local && !self.spared.contains(&link.name))
    }
}
