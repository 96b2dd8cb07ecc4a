//! Who may still have holdings recorded when there are too many, and the gap that the rest leave.

use std::collections::BTreeMap;

use super::v1::Record;
use crate::model::{HistoryEvent, Moment};
use crate::report::{Party, Reporter};

/// Up to here, anyone's are recorded.
pub const MAX_HOLDINGS: usize = 16_384;
/// Then there is this much room for those who have few, and as much again for the host itself.
const RESERVE: usize = 4096;
const FEW: usize = 1024;

/// How many claims each has.
pub struct Shares(BTreeMap<Party, usize>);

impl Shares {
    pub fn of(reporter: Reporter) -> Self {
        let mut counts = BTreeMap::new();
        for held in reporter.holdings() {
            *counts.entry(held.party()).or_default() += 1;
        }
        Self(counts)
    }

    /// The number of all holdings at which this party gets no more.
    pub fn limit(&self, party: &Party) -> usize {
        match party {
            _ if self.0.get(party).is_some_and(|count| *count > FEW) => MAX_HOLDINGS,
            Party::Host => MAX_HOLDINGS + 2 * RESERVE,
            _ => MAX_HOLDINGS + RESERVE,
        }
    }
}

/// A gap that lasts for as long as looks leave holdings out.
#[derive(Default)]
pub struct Omissions {
    gap: Option<Record>,
    is_recorded: bool,
}

impl Omissions {
    pub fn take_look(&mut self, left_out: BTreeMap<Party, u64>, look: Moment) {
        let count = Some(left_out.values().sum());
        let Some((most, _)) = left_out.iter().max_by_key(|(_, count)| **count) else {
            if let Some(gap) = self.gap.as_mut().filter(|gap| gap.to.is_none()) {
                gap.to = Some(look.unix_millis);
                self.is_recorded = false;
            }
            return;
        };
        let gap = self.gap.get_or_insert(Record::new(1, HistoryEvent::Gap, look.unix_millis, None));
        gap.to = None;
        if count > gap.count {
            gap.count = count;
            gap.detail = Some(most.in_words());
            self.is_recorded = false;
        }
    }

    pub fn records(&mut self, all: bool, add: &mut dyn FnMut(Record)) {
        if !std::mem::replace(&mut self.is_recorded, true) || all {
            self.gap.iter().cloned().for_each(add);
        }
        self.gap.take_if(|gap| gap.to.is_some());
    }
}
