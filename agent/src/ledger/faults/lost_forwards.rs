//! Published ports whose rule or forwarder has gone, or whose rule has lost the jump that leads to it.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use foldhash::HashSet;

use super::{is_placeholder, suspect};
use crate::ledger::Ledger;
use crate::ledger::leaks::FEWEST_RULES_IN_A_RANGE;
use crate::ledger::state::{Claim, Fault, Ownership, Resource, Run, Symptom};
use crate::model::{
    Breakage, ForeignRule, Forward, Mapping, Port, PortRange, PortSet, Process, Protocol, Published, Reach,
    Role, RunKey, addresses_overlap, socket_covers,
};
use crate::profiles;

impl Ledger {
    pub(super) fn lost_forwards(&self) -> Vec<Fault> {
        let in_use = OnceCell::new();
        // A container that is stopping, or was disconnected, has lost its address too.
        let has_address = |run: &Run, address: IpAddr| {
            let shown = || self.look.networks.iter().flat_map(|network| &network.addresses).collect();
            let in_use: &HashSet<&IpAddr> = in_use.get_or_init(shown);
            run.has_address(address)
                && (!run.kernel.addresses.contains(&address) || in_use.contains(&address))
        };
        let mut lost: BTreeMap<(RunKey, Protocol, u16), Symptom> = BTreeMap::new();
        let mut check = |key: RunKey, run: &Run, one: Mapping, had_rule: bool| {
            let port = one.first_port();
            let is_unpublished = || run.engine.listing.is_some() && run.listed_on(port).next().is_none();
            if !self.is_served(key, run, &one) && !is_unpublished() && has_address(run, one.target.ip()) {
                let symptom = lost.entry((key, port.protocol, port.number));
                symptom.or_insert_with(|| self.symptom_of(key, port)).had_rule |= had_rule;
            }
        };
        for (key, run) in self.runs.iter().filter(|(_, run)| may_have_rules(run)) {
            let seen = run.ports.lost_rules.iter().flat_map(|rule| rule.each());
            seen.for_each(|one| check(key, run, one, true));
            listed_rules(run).for_each(|one| check(key, run, one, false));
        }
        for claim in self.claims() {
            if let Resource::Forward(Forward { mapping, reach: Reach::HostOnly, .. }) = claim.resource
                && let Ownership::Live(key) = claim.attribution.ownership
                && let Some(run) = self.runs.get(key).filter(|run| may_have_rules(run))
            {
                mapping.each().for_each(|one| check(key, run, one, true));
            }
        }
        for (key, run) in self.runs.iter() {
            for port in self.without_forwarder(run) {
                let symptom = Symptom { lacks_forwarder: true, ..Symptom::default() };
                lost.entry((key, port.protocol, port.number)).or_insert(symptom);
            }
        }
        in_ranges(lost.into_iter().collect())
    }

    /// Whether a rule that is no engine's sends each of the ports to the container.
    pub(super) fn has_stand_in(&self, fault: &Fault) -> bool {
        let Some(run) = self.runs.get(fault.run).filter(|_| fault.kind == Breakage::LostForward) else {
            return false;
        };
        let leads_there =
            |rule: &&ForeignRule| rule.reach != Reach::HostOnly && run.has_address(rule.mapping.target.ip());
        let served: PortSet =
            self.look.foreign_rules.iter().filter(leads_there).map(|rule| rule.mapping.ports()).collect();
        fault.ports.each().all(|port| served.covers(port))
    }

    /// The ports that its engine lists, and that nothing at all takes on their address.
    fn without_forwarder(&self, run: &Run) -> impl Iterator<Item = Port> {
        let is_expected = run.is_alive()
            && !run.kernel.nested
            && !run.kernel.in_other_network
            && self.starts.get(&run.owner.id).is_none()
            && run.owner.runtime.is_some_and(|engine| profiles::of(engine).client.is_some());
        let is_lost = move |listed: &&Published| {
            let takes_it = |claim: &Claim| match &claim.resource {
                Resource::Socket(socket) => {
                    socket_covers(socket.address.ip(), listed.host.ip()) || run.user.is_some()
                }
                Resource::Forward(rule) => addresses_overlap(rule.mapping.host.ip(), listed.host.ip()),
                _ => false,
            };
            is_expected
                && !self.unlisted_ports().covers(listed.port())
                && !self.claims_on(listed.port()).any(takes_it)
        };
        run.listed_ports().filter(is_lost).map(|listed| listed.port())
    }

    pub(super) fn forget_rules_that_are_back(&mut self) {
        let mut back = Vec::new();
        for (key, run) in self.runs.iter() {
            let is_back = |rule: &&Mapping| {
                let has_rule =
                    |one: Mapping| self.claims_on(one.first_port()).any(|it| is_rule_for(it, key, run, &one));
                !run.is_alive() || rule.each().all(has_rule)
            };
            back.extend(run.ports.lost_rules.iter().filter(is_back).map(|rule| (key, *rule)));
        }
        for (key, rule) in back {
            self.runs.get_mut(key).map(|run| run.ports.lost_rules.remove(&rule));
        }
    }

    fn is_served(&self, key: RunKey, run: &Run, one: &Mapping) -> bool {
        let is_its_proxy = |claim: &Claim| {
            let forwards = |holder: &Process| !holder.stopped && matches!(holder.role, Role::Proxy(_));
            claim.attribution.ownership == Ownership::Live(key)
                && !is_placeholder(claim)
                && socket_covers(claim.resource.address(), one.host.ip())
                && claim.resource.holders().iter().any(|holder| forwards(holder))
        };
        self.claims_on(one.first_port()).any(|claim| is_rule_for(claim, key, run, one) || is_its_proxy(claim))
    }

    fn symptom_of(&self, key: RunKey, port: Port) -> Symptom {
        let own = || self.claims_on(port).filter(|claim| claim.attribution.ownership == Ownership::Live(key));
        let is_host_only = |claim: &Claim| matches!(&claim.resource, Resource::Forward(rule) if rule.reach == Reach::HostOnly && !rule.mapping.host.ip().is_loopback());
        Symptom {
            lacks_jump: own().any(is_host_only),
            idle_holder: own().find_map(|claim| claim.resource.holders().first().cloned()),
            ..Symptom::default()
        }
    }
}

fn may_have_rules(run: &Run) -> bool {
    run.is_alive() && run.is_on_this_network()
}

/// The rules that its engine's port map calls for. Whether an engine writes any for IPv6 depends on its settings.
fn listed_rules(run: &Run) -> impl Iterator<Item = Mapping> {
    let address = run.engine.addresses.iter().find(|address| address.is_ipv4());
    let address = address.filter(|_| run.engine.forwarded_by.is_some());
    address.into_iter().flat_map(|address| {
        let listed = run.listed_ports().filter(|published| published.host.is_ipv4());
        listed.map(|it| Mapping::new(it.protocol, it.host, SocketAddr::new(*address, it.container_port)))
    })
}

/// A container on several networks may be reached through any of them.
fn is_rule_for(claim: &Claim, key: RunKey, run: &Run, one: &Mapping) -> bool {
    let Resource::Forward(Forward { mapping, reach, .. }) = &claim.resource else { return false };
    let is_its = claim.attribution.ownership == Ownership::Live(key) || run.has_address(mapping.target.ip());
    let takes_its_senders =
        one.host.ip().is_loopback() || (*reach != Reach::HostOnly && !mapping.host.ip().is_loopback());
    is_its && takes_its_senders && addresses_overlap(mapping.host.ip(), one.host.ip())
}

type LostPort = ((RunKey, Protocol, u16), Symptom);

fn in_ranges(lost: Vec<LostPort>) -> Vec<Fault> {
    let goes_on = |((run, protocol, number), _): &LostPort, (next, _): &LostPort| {
        number.checked_add(1).map(|number| (*run, *protocol, number)) == Some(*next)
    };
    let ranges = lost.chunk_by(goes_on);
    let ranges =
        ranges.flat_map(|all| all.chunks(if all.len() < FEWEST_RULES_IN_A_RANGE { 1 } else { all.len() }));
    let fault = |range: &[LostPort]| {
        let (((run, protocol, first), symptom), ((.., last), _)) = (range.first()?, range.last()?);
        Some(suspect(PortRange::new(*protocol, *first, *last), Breakage::LostForward, *run, symptom.clone()))
    };
    ranges.filter_map(fault).collect()
}
