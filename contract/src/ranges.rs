//! Ranges of ports. One rule can take 65,535, so nothing is kept for each of them.

use std::fmt;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::port::{Port, Protocol};

/// One port or more. They sort as their first ports do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PortRange {
    pub first: u16,
    pub protocol: Protocol,
    pub more_ports: u16,
}

impl PortRange {
    pub fn new(protocol: Protocol, first: u16, last: u16) -> Self {
        Self { first, protocol, more_ports: last.saturating_sub(first) }
    }

    pub fn last(self) -> u16 {
        self.first.saturating_add(self.more_ports)
    }

    pub fn count(self) -> usize {
        usize::from(self.last() - self.first) + 1
    }

    pub fn has_several(self) -> bool {
        self.more_ports > 0
    }

    pub fn first_port(self) -> Port {
        Port { number: self.first, protocol: self.protocol }
    }

    pub fn each(self) -> impl Iterator<Item = Port> {
        (self.first..=self.last()).map(move |number| Port { number, protocol: self.protocol })
    }

    pub fn contains(self, port: Port) -> bool {
        port.protocol == self.protocol && (self.first..=self.last()).contains(&port.number)
    }

    pub fn shared_with(self, other: Self) -> Option<Self> {
        let (first, last) = (self.first.max(other.first), self.last().min(other.last()));
        (self.protocol == other.protocol && first <= last).then(|| Self::new(self.protocol, first, last))
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.shared_with(other).is_some()
    }

    pub fn covers(self, other: Self) -> bool {
        self.shared_with(other) == Some(other)
    }

    /// Both, and all that lies between them.
    pub fn widened_to(self, other: Self) -> Self {
        Self::new(self.protocol, self.first.min(other.first), self.last().max(other.last()))
    }
}

impl From<Port> for PortRange {
    fn from(port: Port) -> Self {
        Self { first: port.number, protocol: port.protocol, more_ports: 0 }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.has_several() {
            true => write!(f, "{}-{}/{}", self.first, self.last(), self.protocol),
            false => self.first_port().fmt(f),
        }
    }
}

/// Ports, each counted once however many ranges have it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortSet(Vec<PortRange>);

impl FromIterator<PortRange> for PortSet {
    fn from_iter<I: IntoIterator<Item = PortRange>>(ranges: I) -> Self {
        let mut ranges = Vec::from_iter(ranges);
        ranges.sort_by_key(|range| (range.protocol, range.first));
        ranges.dedup_by(|next, kept| {
            let touches = next.protocol == kept.protocol && next.first <= kept.last().saturating_add(1);
            if touches {
                *kept = kept.widened_to(*next);
            }
            touches
        });
        Self(ranges)
    }
}

impl From<PortRange> for PortSet {
    fn from(ports: PortRange) -> Self {
        Self(vec![ports])
    }
}

impl PortSet {
    /// By protocol and then by number, with a gap between any two.
    pub fn ranges(&self) -> &[PortRange] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(|range| range.count()).sum()
    }

    pub fn covers(&self, ports: impl Into<PortRange>) -> bool {
        let ports = ports.into();
        let after = self.0.partition_point(|own| (own.protocol, own.first) <= (ports.protocol, ports.first));
        self.0[..after].last().is_some_and(|own| own.covers(ports))
    }

    pub fn overlaps(&self, ports: PortRange) -> bool {
        let after = self.0.partition_point(|own| (own.protocol, own.first) <= (ports.protocol, ports.last()));
        self.0[..after].last().is_some_and(|own| own.overlaps(ports))
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.0.iter().all(|range| other.covers(*range))
    }
}

/// The first few ranges, in a list.
impl fmt::Display for PortSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let shown: Vec<String> = self.0.iter().take(SHOWN).map(PortRange::to_string).collect();
        match self.0.iter().skip(SHOWN).map(|range| range.count()).sum::<usize>() {
            0 => f.write_str(&shown.join(", ")),
            more => write!(f, "{} and {more} more", shown.join(", ")),
        }
    }
}

/// Finds things by a port that they take. Nearly all of them take one.
pub struct PortIndex<T> {
    singles: HashMap<Port, Vec<T>>,
    ranges: Vec<(PortRange, T)>,
}

impl<T> Default for PortIndex<T> {
    fn default() -> Self {
        Self { singles: HashMap::default(), ranges: Vec::new() }
    }
}

impl<T> FromIterator<(PortRange, T)> for PortIndex<T> {
    fn from_iter<I: IntoIterator<Item = (PortRange, T)>>(items: I) -> Self {
        let mut index = Self::default();
        items.into_iter().for_each(|(ports, item)| index.insert(ports, item));
        index
    }
}

impl<T> PortIndex<T> {
    pub fn insert(&mut self, ports: PortRange, item: T) {
        match ports.has_several() {
            true => self.ranges.push((ports, item)),
            false => {
                self.singles.entry(ports.first_port()).or_insert_with(|| Vec::with_capacity(1)).push(item)
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.singles.is_empty() && self.ranges.is_empty()
    }

    /// Those for this port alone come first, in the order of their insertion.
    pub fn on(&self, port: Port) -> impl Iterator<Item = &T> {
        let ranges = self.ranges.iter().filter(move |(ports, _)| ports.contains(port));
        self.singles.get(&port).into_iter().flatten().chain(ranges.map(|(_, item)| item))
    }

    pub fn has_within(&self, ports: PortRange, is_wanted: impl Fn(&T) -> bool) -> bool {
        if !ports.has_several() {
            return self.on(ports.first_port()).any(is_wanted);
        }
        let singles = self.singles.iter().filter(|(port, _)| ports.contains(**port));
        let ranges = self.ranges.iter().filter(|(own, _)| own.overlaps(ports));
        singles.flat_map(|(_, items)| items).chain(ranges.map(|(_, item)| item)).any(is_wanted)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn ranges() -> impl Strategy<Value = Vec<PortRange>> {
        let range = (any::<bool>(), 65_500..=u16::MAX, 0..8_u16).prop_map(|(is_udp, first, more)| {
            PortRange::new(Protocol::ALL[usize::from(is_udp)], first, first.saturating_add(more))
        });
        prop::collection::vec(range, 1..12)
    }

    proptest! {
        #![proptest_config(ProptestConfig { failure_persistence: None, rng_seed: RngSeed::Fixed(19642), ..ProptestConfig::default() })]
        #[test]
        fn sets_and_indexes_agree_with_a_list_of_every_port(ranges in ranges(), asked in ranges()) {
            let every: BTreeSet<Port> = ranges.iter().flat_map(|range| range.each()).collect();
            let set = PortSet::from_iter(ranges.iter().copied());
            let index = PortIndex::from_iter(ranges.iter().map(|range| (*range, ())));
            prop_assert_eq!(set.count(), every.len());
            for range in asked {
                prop_assert_eq!(set.covers(range), range.each().all(|port| every.contains(&port)));
                prop_assert_eq!(set.overlaps(range), range.each().any(|port| every.contains(&port)));
                prop_assert_eq!(index.has_within(range, |()| true), range.each().any(|port| every.contains(&port)));
            }
        }
    }
}
