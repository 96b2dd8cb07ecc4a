//! A set of addresses or ports, kept as ranges of their numbers.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use crate::model::ruleset::{Bytes, Family, Network};

pub type Range = RangeInclusive<u128>;

/// From the first number of each range to its last. No two ranges touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Numbers(BTreeMap<u128, u128>);

pub fn address(family: Family, number: u128) -> IpAddr {
    match family {
        Family::V4 => std::net::Ipv4Addr::from_bits(number as u32).into(),
        Family::V6 => std::net::Ipv6Addr::from_bits(number).into(),
    }
}

pub fn of_network(network: Network) -> Range {
    let bytes = Bytes::address(network.address);
    let free = Bytes::largest(bytes.length).checked_shr(network.prefix.into()).unwrap_or(0);
    bytes.number & !free..=bytes.number | free
}

impl FromIterator<Range> for Numbers {
    fn from_iter<I: IntoIterator<Item = Range>>(ranges: I) -> Self {
        let mut all = Self::default();
        all.extend(ranges);
        all
    }
}

impl From<Range> for Numbers {
    fn from(range: Range) -> Self {
        Self::from_iter([range])
    }
}

impl Extend<Range> for Numbers {
    fn extend<I: IntoIterator<Item = Range>>(&mut self, ranges: I) {
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            let (mut first, mut last) = range.into_inner();
            while let Some(other) = self.last_in(&(first.saturating_sub(1)..=last.saturating_add(1))) {
                self.0.remove(other.start());
                first = first.min(*other.start());
                last = last.max(*other.end());
            }
            self.0.insert(first, last);
        }
    }
}

impl Numbers {
    pub fn first(&self) -> Option<u128> {
        self.0.keys().next().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_several(&self) -> bool {
        self.0.len() > 1 || self.0.iter().any(|(first, last)| first < last)
    }

    pub fn ranges(&self) -> impl ExactSizeIterator<Item = Range> + Clone {
        self.0.iter().map(|(first, last)| *first..=*last)
    }

    /// The last of its ranges that has a number of `range`.
    fn last_in(&self, range: &Range) -> Option<Range> {
        let (first, last) = self.0.range(..=range.end()).next_back()?;
        (last >= range.start() && !range.is_empty()).then_some(*first..=*last)
    }

    pub fn overlaps(&self, range: &Range) -> bool {
        self.last_in(range).is_some()
    }

    pub fn remove(&mut self, ranges: impl IntoIterator<Item = Range>) {
        for range in ranges {
            while let Some(own) = self.last_in(&range) {
                self.0.remove(own.start());
                if own.start() < range.start() {
                    self.0.insert(*own.start(), range.start() - 1);
                }
                if own.end() > range.end() {
                    self.0.insert(range.end() + 1, *own.end());
                }
            }
        }
    }

    pub fn within(&self, ranges: impl IntoIterator<Item = Range>) -> Self {
        let parts = ranges.into_iter().flat_map(|range| {
            let (first, last) = range.into_inner();
            let own = self.0.range(..=last).rev().take_while(move |(_, end)| **end >= first);
            own.map(move |(start, end)| first.max(*start)..=last.min(*end))
        });
        parts.collect()
    }

    /// The fewest networks that have all of these addresses and none of `others`. `None` if they are over `most`.
    /// One whose prefix has reached `longest` is taken whole.
    pub fn networks(&self, family: Family, others: &Self, longest: u8, most: usize) -> Option<Vec<Network>> {
        let mut found = Vec::new();
        let mut pending = vec![Network { address: family.every_address(), prefix: 0 }];
        while let Some(network) = pending.pop().filter(|_| found.len() <= most) {
            let range = of_network(network);
            let middle = range.start() + (range.end() - range.start()) / 2;
            let half = |first: u128| Network { address: address(family, first), prefix: network.prefix + 1 };
            if !self.overlaps(&range) {
                continue;
            } else if network.single_address().is_some() || network.prefix >= longest {
                found.push(network);
                continue;
            }
            let halves = [half(middle + 1), half(*range.start())];
            match !others.overlaps(&range) && halves.iter().all(|half| self.overlaps(&of_network(*half))) {
                true => found.push(network),
                false => pending.extend(halves),
            }
        }
        (found.len() <= most).then_some(found)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    fn ranges() -> impl Strategy<Value = Vec<Range>> {
        prop::collection::vec((0..64_u128, 0..9_u128).prop_map(|(first, more)| first..=first + more), 0..8)
    }

    fn each(ranges: impl IntoIterator<Item = Range>) -> BTreeSet<u128> {
        ranges.into_iter().flatten().collect()
    }

    proptest! {
        #![proptest_config(crate::tests::fuzz::config())]
        #[test]
        fn it_acts_as_a_plain_set(own in ranges(), other in ranges()) {
            let mut set = Numbers::from_iter(own.clone());
            prop_assert_eq!(each(set.within(other.clone()).ranges()), &each(own.clone()) & &each(other.clone()));
            set.remove(other.clone());
            prop_assert_eq!(each(set.ranges()), &each(own) - &each(other));

            let mut rest = Numbers::from(0..=u32::MAX.into());
            rest.remove(set.ranges());
            let networks = set.networks(Family::V4, &rest, 32, 100).unwrap();
            prop_assert_eq!(each(networks.into_iter().map(of_network)), each(set.ranges()));
        }
    }
}
