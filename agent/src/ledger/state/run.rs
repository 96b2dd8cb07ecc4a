//! One run of a container. A restart under the same id is another run.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use crate::model::{
    Compose, Mapping, Owner, Port, PortRange, ProcessKey, Protocol, Published, Runtime, Time,
};

/// Mappings remembered for one run after their rules have gone.
const MAX_PAST_MAPPINGS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Death {
    pub at: Time,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    Kernel,
    /// Its engine says so, and may take it back.
    Engine,
    /// It was over before we heard of it, so `at` is only when we did.
    Unwitnessed,
}

/// The ports that the engine listed for a run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub asked: Time,
    pub ports: BTreeSet<Published>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Run {
    pub owner: Owner,
    /// The user whose rootless engine runs it.
    pub user: Option<u32>,
    pub born: Time,
    pub death: Option<Death>,
    /// Its supervisor has shown, or its engine has twice said, that it has run and ended.
    pub exit_confirmed: bool,
    /// Its init's, as a shell gives it.
    pub exit_status: Option<u8>,
    /// Only its engine can tell whether it lives.
    pub processless: bool,
    pub kernel: KernelShowed,
    pub engine: EngineSaid,
    pub ports: PortMemory,
}

/// What looks and probes have shown of a run. No engine's answer changes it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KernelShowed {
    pub init: Option<ProcessKey>,
    pub supervisor: Option<ProcessKey>,
    /// The oldest process in its cgroup, in the last snapshot that had it.
    pub oldest: Option<ProcessKey>,
    /// The start of the last snapshot that had it.
    pub last_seen: Option<Time>,
    /// Its cgroup had a process in the last snapshot, and has not been emptied since.
    pub populated: bool,
    pub nested: bool,
    pub in_other_network: bool,
    pub engine_home: Option<Arc<str>>,
    pub is_orphan: bool,
    /// Its supervisor's pid, while that is stopped by a signal.
    pub stopped_supervisor: Option<u32>,
    pub netns: Option<u64>,
    pub addresses: Vec<IpAddr>,
}

/// What engines have said of a run. Only an engine that speaks for the run changes whether it is listed as running.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EngineSaid {
    /// The engines that have listed it as running.
    pub listed_by: Vec<Arc<str>>,
    pub image: Option<Arc<str>>,
    pub compose: Option<Compose>,
    pub addresses: Vec<IpAddr>,
    pub listing: Option<Listing>,
    pub ever_listed_running: bool,
    pub listed_running: bool,
    pub listed_exited: bool,
    /// When its engine first said that it is not running.
    pub listed_down_since: Option<Time>,
    /// The engine whose last answer said that each listed port has a rule.
    pub forwarded_by: Option<Arc<str>>,
}

/// What the ledger has found to be a run's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortMemory {
    pub held: BTreeSet<PortRange>,
    pub past_mappings: BTreeSet<Mapping>,
    /// The rules that went while it lived, and have not come back.
    pub lost_rules: BTreeSet<Mapping>,
    /// Conntrack has been searched for its UDP ports since its death.
    pub flows_checked: bool,
}

impl Run {
    pub fn is_alive(&self) -> bool {
        self.death.is_none()
    }

    /// When it died, if we were there.
    pub fn witnessed_death(&self) -> Option<Time> {
        self.death.filter(|death| death.cause != Cause::Unwitnessed).map(|death| death.at)
    }

    /// Whether its death has a witness. One that was only never seen may be yet to start.
    pub fn is_proven_dead(&self) -> bool {
        let was_seen_alive = self.kernel.last_seen.is_some() || self.processless;
        !self.is_alive() && (self.exit_confirmed || (was_seen_alive && self.witnessed_death().is_some()))
    }

    /// Its engine has taken it off its list, and so has nothing more to release.
    pub fn is_written_off(&self) -> bool {
        self.engine.ever_listed_running && !self.engine.listed_running
    }

    /// The kernel shows none of a sandbox with its own network stack, or of a virtual machine in a container.
    pub fn known_addresses(&self) -> impl Iterator<Item = &IpAddr> {
        let only_listed =
            self.engine.addresses.iter().filter(|address| !self.kernel.addresses.contains(address));
        self.kernel.addresses.iter().chain(only_listed)
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        self.kernel.addresses.contains(&address) || self.engine.addresses.contains(&address)
    }

    pub fn shared_network_with(&self, dead: &Self) -> bool {
        dead.had_in_its_network(self.kernel.netns, Some(self.born))
    }

    /// Namespace numbers are reused, so what is in one must have been there with it.
    pub fn had_in_its_network(&self, netns: Option<u64>, since: Option<Time>) -> bool {
        netns.is_some() && netns == self.kernel.netns && since.is_some() && since < self.kernel.last_seen
    }

    /// A rootless, nested or remote container's addresses and rules mean nothing on this host.
    pub fn is_on_this_network(&self) -> bool {
        self.user.is_none() && !self.kernel.nested && !self.kernel.in_other_network
    }

    pub fn listed_ports(&self) -> impl Iterator<Item = &Published> {
        self.engine.listing.iter().flat_map(|listing| &listing.ports)
    }

    /// What its engine lists on one host port.
    pub fn listed_on(&self, port: Port) -> impl Iterator<Item = &Published> {
        // A container may publish thousands of ports, so look each of its few host addresses up.
        let ports = self.engine.listing.as_ref().map(|listing| &listing.ports);
        let start = move |address: IpAddr, number: u16, container_port: u16| Published {
            protocol: port.protocol,
            host: (address, number).into(),
            container_port,
        };
        let first = ports.and_then(|ports| ports.range(start(IpAddr::from([0; 4]), 0, 0)..).next());
        let hosts = std::iter::successors(first, move |last| {
            let after = std::ops::Bound::Excluded(start(last.host.ip(), u16::MAX, u16::MAX));
            ports?.range((after, std::ops::Bound::Unbounded)).next()
        });
        hosts.take_while(move |host| host.protocol == port.protocol).filter_map(move |host| {
            let next = ports?.range(start(host.host.ip(), port.number, 0)..).next()?;
            (next.port() == port && next.host.ip() == host.host.ip()).then_some(next)
        })
    }

    pub fn publishes(&self, mapping: &Mapping) -> bool {
        let is_listed = |one: Mapping| self.listed_on(one.first_port()).any(|published| published.is(&one));
        self.has_address(mapping.target.ip()) && mapping.each().all(is_listed)
    }

    /// Whether the engine that makes such mappings has listed this run's ports since `since`.
    pub fn is_listed_by(&self, maker: Option<Runtime>, since: Time) -> bool {
        maker.is_some()
            && self.owner.runtime == maker
            && self.engine.listing.as_ref().is_some_and(|listing| listing.asked >= since)
    }

    pub fn remember(&mut self, mapping: Mapping) {
        if self.ports.past_mappings.len() < MAX_PAST_MAPPINGS {
            self.ports.past_mappings.insert(mapping);
        }
        self.ports.flows_checked = false;
    }

    pub fn note_lost_rule(&mut self, mapping: Mapping) {
        if self.is_alive() && self.ports.lost_rules.len() < MAX_PAST_MAPPINGS {
            self.ports.lost_rules.insert(mapping);
        }
    }

    pub fn ever_published_ports(&self) -> impl Iterator<Item = PortRange> {
        let listed = self.listed_ports().map(|published| published.port().into());
        listed.chain(self.ports.past_mappings.iter().map(Mapping::ports))
    }

    pub fn udp_ports(&self) -> impl Iterator<Item = PortRange> {
        self.ever_published_ports().filter(|ports| ports.protocol == Protocol::Udp)
    }
}
