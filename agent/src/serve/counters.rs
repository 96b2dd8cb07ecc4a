//! The metrics that only add up.

use std::collections::BTreeMap;

use prometheus_client::metrics::histogram::Histogram;

use crate::model::{AutoOutcome, Change, ClaimType, Event, Happening, Kind, Protocol, SignKind};

/// Failed binds are counted by port for this many.
const MAX_PORTS: usize = 100;
const RELEASE_BUCKETS: [f64; 11] = [0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 30.0, 60.0, 120.0];

pub struct Counters {
    pub(super) detected: BTreeMap<Kind, u64>,
    pub(super) refused_binds: BTreeMap<(Protocol, bool), u64>,
    pub(super) releases: BTreeMap<ClaimType, Histogram>,
    /// `None` has the ports past the cap.
    pub(super) failed_binds: BTreeMap<(Protocol, Option<u16>), u64>,
    pub(super) auto_reclaims: BTreeMap<(Kind, AutoOutcome), u64>,
    pub(super) vetoes: BTreeMap<SignKind, u64>,
}

impl Counters {
    /// `automatic` are the kinds that the agent may free by itself.
    pub fn new(automatic: &[Kind]) -> Self {
        let outcomes =
            |kind: &Kind| Vec::from_iter(AutoOutcome::ALL.iter().map(|outcome| ((*kind, *outcome), 0)));
        Self {
            failed_binds: Protocol::ALL.map(|protocol| ((protocol, None), 0)).into(),
            auto_reclaims: automatic.iter().flat_map(outcomes).collect(),
            vetoes: SignKind::ALL.iter().map(|sign| (*sign, 0)).collect(),
            detected: Kind::ALL.iter().map(|kind| (*kind, 0)).collect(),
            refused_binds: Protocol::ALL
                .into_iter()
                .flat_map(|protocol| [true, false].map(|by_leak| ((protocol, by_leak), 0)))
                .collect(),
            releases: (ClaimType::ALL.iter().filter(|claim| **claim != ClaimType::Reservation))
                .map(|claim| (*claim, Histogram::new(RELEASE_BUCKETS)))
                .collect(),
        }
    }

    pub fn count_event(&mut self, event: &Event) {
        let (Happening::Socket { errno: Some(libc::EADDRINUSE), .. }, Some(port)) =
            (event.happening, event.port())
        else {
            return;
        };
        let own = (port.protocol, Some(port.number));
        let has_room =
            self.failed_binds.len() < MAX_PORTS + Protocol::ALL.len() || self.failed_binds.contains_key(&own);
        *self.failed_binds.entry(if has_room { own } else { (port.protocol, None) }).or_default() += 1;
    }

    pub fn count_veto(&mut self, sign: SignKind) {
        *self.vetoes.entry(sign).or_default() += 1;
    }

    pub fn count(&mut self, change: &Change) {
        match change {
            Change::LeakStarted(leak) => {
                *self.detected.entry(leak.kind).or_default() += leak.leaked_ports().count() as u64
            }
            Change::BindsRefused { protocol, by_leak, count } => {
                *self.refused_binds.entry((*protocol, *by_leak)).or_default() += count
            }
            Change::Released { claim, after } => self
                .releases
                .get(claim)
                .into_iter()
                .for_each(|histogram| histogram.observe(after.as_secs_f64())),
            Change::AutoReclaim(it) => {
                *self.auto_reclaims.entry((it.leak.kind, it.act.outcome)).or_default() += 1
            }
            Change::LeakWorsened(..)
            | Change::Died { .. }
            | Change::LeakEnded(_)
            | Change::Reach(_)
            | Change::StartRefused(_)
            | Change::PortBroke(_)
            | Change::PortRecovered(_) => {}
        }
    }
}
