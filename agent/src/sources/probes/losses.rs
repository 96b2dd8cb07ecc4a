//! The kernel's counts of the connection attempts that have failed.

use std::collections::BTreeMap;
use std::net::IpAddr;

use aya::maps::{HashMap, MapData, PerCpuHashMap};

pub use super::abi::OWN_TIME_TO_LIVE;
use super::abi::{Endpoint, Loss, PROXIED, QUEUE_FULL};
use crate::model::{Dialled, LossKind, Port, Protocol, TurnedAway};

// SAFETY: it has only integers, and no padding.
unsafe impl aya::Pod for Endpoint {}
// SAFETY: it has only integers, and no padding.
unsafe impl aya::Pod for Loss {}

/// An address, a port and a protocol, as the kernel programs search for them.
type Key = ([u8; 16], u16, u8);

pub struct Losses {
    dialled: HashMap<MapData, Endpoint, u32>,
    counts: PerCpuHashMap<MapData, Loss, u64>,
    reasons: BTreeMap<u32, String>,
    /// What `dialled` has.
    told: BTreeMap<Key, u32>,
    /// What `counts` had at the last reading.
    seen: BTreeMap<(Port, u32), u64>,
}

fn bytes(address: IpAddr) -> [u8; 16] {
    match address.to_canonical() {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    }
}

fn key_of(port: Port) -> Key {
    ([0; 16], port.number, port.protocol.number())
}

impl Losses {
    pub(super) fn new(
        dialled: HashMap<MapData, Endpoint, u32>,
        counts: PerCpuHashMap<MapData, Loss, u64>,
        reasons: BTreeMap<u32, String>,
    ) -> Self {
        Self { dialled, counts, reasons, told: BTreeMap::new(), seen: BTreeMap::new() }
    }

    /// What does not fit the map is not counted.
    pub fn count_for(&mut self, wanted: &Dialled, own_addresses: &[IpAddr]) {
        let mut keys: BTreeMap<Key, u32> = wanted.ports.iter().map(|port| (key_of(*port), 0)).collect();
        keys.extend(own_addresses.iter().map(|address| ((bytes(*address), 0, 0), 0)));
        for (&(protocol, target), &(port, is_proxied)) in &wanted.targets {
            let value = u32::from(port) | if is_proxied { PROXIED } else { 0 };
            keys.insert((bytes(target.ip()), target.port(), protocol.number()), value);
        }
        let endpoint = |(address, port, protocol): Key| Endpoint { address, port, protocol, is_ipv6: 0 };
        for key in self.told.keys().filter(|key| !keys.contains_key(key)) {
            let _ = self.dialled.remove(&endpoint(*key));
        }
        keys.retain(|key, value| {
            self.told.get(key) == Some(value) || self.dialled.insert(endpoint(*key), *value, 0).is_ok()
        });
        self.told = keys;
    }

    /// Those since the last time.
    pub fn take(&mut self) -> Vec<(TurnedAway, LossKind)> {
        let mut new = Vec::new();
        for (loss, cpus) in Vec::from_iter(self.counts.iter().flatten()) {
            let Some(protocol) = Protocol::from_number(loss.protocol as u8) else { continue };
            let port = Port { number: loss.port, protocol };
            if !self.told.contains_key(&key_of(port)) {
                self.seen.remove(&(port, loss.reason));
                let _ = self.counts.remove(&loss);
                continue;
            }
            let total: u64 = cpus.iter().sum();
            let count = total.saturating_sub(self.seen.insert((port, loss.reason), total).unwrap_or(0));
            let (reason, kind) = self.name(loss.reason);
            if count > 0 {
                new.push((TurnedAway { protocol, port: loss.port, reason: reason.to_owned(), count }, kind));
            }
        }
        new
    }

    fn name(&self, reason: u32) -> (&str, LossKind) {
        match self.reasons.get(&reason).map(String::as_str) {
            _ if reason == QUEUE_FULL => ("queue_full", LossKind::QueueFull),
            _ if self.reasons.is_empty() => ("unknown", LossKind::Untold),
            Some(name @ "not_specified") => (name, LossKind::Untold),
            Some(name @ "netfilter_drop") => (name, LossKind::Netfilter),
            Some(name @ "no_socket") => (name, LossKind::NoSocket),
            name => (name.unwrap_or("other"), LossKind::Other),
        }
    }
}
