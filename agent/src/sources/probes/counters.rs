//! What the hooks have counted.

use std::sync::Arc;

use aya::maps::{MapData, PerCpuArray};

use super::abi;
use crate::model::EventCounts;

const KINDS: [u8; 4] = [abi::BIND, abi::LISTEN, abi::RELEASE, abi::EXIT];

#[derive(Clone)]
pub struct Counters(Arc<PerCpuArray<MapData, u64>>);

impl Counters {
    pub(super) fn new(map: PerCpuArray<MapData, u64>) -> Self {
        Self(Arc::new(map))
    }

    pub(super) fn sum(&self, index: u32) -> u64 {
        self.0.get(&index, 0).map_or(0, |cpus| cpus.iter().sum())
    }

    pub fn events(&self) -> EventCounts {
        EventCounts { seen: KINDS.map(|kind| self.sum(kind.into())), lost: self.lost() }
    }

    /// Grows when a server's socket comes or goes in another network namespace.
    pub fn servers_elsewhere(&self) -> u64 {
        self.sum(abi::SERVER_ELSEWHERE.into())
    }

    pub fn lost(&self) -> [u64; 4] {
        let lost = |kind: u8| self.sum(abi::EVENT_KINDS + u32::from(kind));
        // A cgroup's event stands for the exit of its last process.
        KINDS.map(|kind| lost(kind) + if kind == abi::EXIT { lost(abi::CGROUP) } else { 0 })
    }
}

/// Numbers that grow when something has changed. Each is `None` where its hooks are missing.
pub struct Changes {
    pub(super) counters: Counters,
    pub(super) of_sockets: bool,
    pub(super) of_legacy_rules: bool,
}

impl Changes {
    /// A socket was bound, released or passed on.
    pub fn sockets(&self) -> Option<u64> {
        let kinds = [abi::BIND, abi::RELEASE, abi::RECEIVE];
        self.of_sockets.then(|| kinds.into_iter().map(|kind| self.counters.sum(kind.into())).sum())
    }

    pub fn legacy_rules(&self) -> Option<u64> {
        self.of_legacy_rules.then(|| self.counters.sum(abi::LEGACY_RULES.into()))
    }
}
