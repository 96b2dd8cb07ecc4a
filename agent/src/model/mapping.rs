//! A published port, or a range of them.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::{ForwardedSpan, Port, PortRange, Protocol, addresses_overlap};

/// Traffic for `host` goes to `target`, and that for each further port to the next port there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Mapping {
    pub protocol: Protocol,
    /// The unspecified address of the family stands for every address of the host.
    pub host: SocketAddr,
    pub target: SocketAddr,
    pub more_ports: u16,
    /// The further ports go to `target` itself.
    pub has_one_target: bool,
}

impl Mapping {
    pub fn new(protocol: Protocol, host: SocketAddr, target: SocketAddr) -> Self {
        Self { protocol, host, target, more_ports: 0, has_one_target: false }
    }

    pub fn first_port(&self) -> Port {
        Port { number: self.host.port(), protocol: self.protocol }
    }

    pub fn ports(&self) -> PortRange {
        PortRange { first: self.host.port(), protocol: self.protocol, more_ports: self.more_ports }
    }

    /// `None` unless it is for a range.
    pub fn span(&self) -> Option<ForwardedSpan> {
        let ports = self.ports();
        let span = ForwardedSpan { first: ports.first, last: ports.last(), one_target: self.has_one_target };
        ports.has_several().then_some(span)
    }

    /// What it does with those of its ports that are among `ports`.
    pub fn part(&self, ports: impl Into<PortRange>) -> Option<Self> {
        let part = self.ports().shared_with(ports.into())?;
        let shift = if self.has_one_target { 0 } else { part.first - self.host.port() };
        Some(Self {
            protocol: self.protocol,
            host: SocketAddr::new(self.host.ip(), part.first),
            target: SocketAddr::new(self.target.ip(), self.target.port().saturating_add(shift)),
            more_ports: part.more_ports,
            has_one_target: self.has_one_target && part.has_several(),
        })
    }

    /// One mapping for each of its ports.
    pub fn each(self) -> impl Iterator<Item = Self> {
        self.ports().each().filter_map(move |port| self.part(port))
    }

    pub fn target_of(&self, port: Port) -> Option<SocketAddr> {
        Some(self.part(port)?.target)
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.part(other.ports()).as_ref() == Some(other)
    }

    /// Whether the first port that the two share leads to the same place.
    pub fn shares_target_with(&self, other: &Self) -> bool {
        let shared = self.ports().shared_with(other.ports()).map(PortRange::first_port);
        shared.is_some_and(|port| self.target_of(port) == other.target_of(port))
    }

    /// Whether a flow is one of its. A rule for every address of the host has flows on each of them.
    pub fn carries(&self, flow: &Self) -> bool {
        self.shares_target_with(flow) && addresses_overlap(self.host.ip(), flow.host.ip())
    }

    /// Takes in the mapping of the one port that follows its last, if that goes on in the same way.
    pub fn extend_with(&mut self, next: &Self) -> bool {
        let Some(more_ports) = self.more_ports.checked_add(1) else { return false };
        let has_one_target =
            if self.more_ports == 0 { self.target == next.target } else { self.has_one_target };
        let longer = Self { more_ports, has_one_target, ..*self };
        let fits = self.ports().last().checked_add(1) == Some(next.host.port()) && longer.covers(next);
        if fits {
            *self = longer;
        }
        fits
    }

    /// Adds the mapping of one port to a list that is in order of port.
    pub fn append_to(self, list: &mut Vec<Self>) {
        if !list.last_mut().is_some_and(|last| last.extend_with(&self)) {
            list.push(self);
        }
    }

    /// `0.0.0.0:80`, or `0.0.0.0:80-89`.
    pub fn host_in_words(&self) -> String {
        spell(self.host, self.more_ports)
    }

    pub fn target_in_words(&self) -> String {
        spell(self.target, if self.has_one_target { 0 } else { self.more_ports })
    }
}

fn spell(first: SocketAddr, more_ports: u16) -> String {
    match more_ports {
        0 => first.to_string(),
        more => format!("{first}-{}", first.port().saturating_add(more)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::tests::fuzz::config())]
        #[test]
        fn ranges_keep_the_target_of_every_port(steps in prop::collection::vec((1..3_u16, 0..3_u16), 1..30)) {
            let (mut host, mut target, mut singles, mut ranges) = (65_500_u16, 65_510_u16, Vec::new(), Vec::new());
            for (host_step, target_step) in steps {
                let Some(next) = host.checked_add(host_step) else { break };
                host = next;
                target = target.wrapping_add(target_step);
                singles.push(Mapping::new(Protocol::Tcp, ([0; 4], host).into(), ([10, 0, 0, 2], target).into()));
            }
            singles.iter().for_each(|single| single.append_to(&mut ranges));
            prop_assert_eq!(Vec::from_iter(ranges.into_iter().flat_map(Mapping::each)), singles);
        }
    }
}
