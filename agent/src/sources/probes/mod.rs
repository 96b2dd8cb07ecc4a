//! The agent's side of the kernel programs: events out, and what to be woken for in.

#[allow(dead_code, reason = "the kernel programs use the rest")]
mod abi;
mod btf;
mod counters;
mod decode;
mod hooks;
mod iterators;
mod losses;
mod object;
mod offsets;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsRawFd, RawFd};

use anyhow::{Context, Result};
use aya::maps::{Array, HashMap, Map, MapData, MapError, RingBuf};
use aya_log::EbpfLogger;
pub use decode::{Fingerprint, Listed, trail};
pub use hooks::Hook;
pub use iterators::Iterators;
pub use losses::{Losses, OWN_TIME_TO_LIVE};
pub use object::no_btf;

pub use self::counters::Changes;
use self::counters::Counters;
use self::hooks::Fallbacks;
use self::object::{Object, Sizes};
use crate::model::{Event, Health, Port, Problem};

/// The ring holds about 1,300 events. It is mapped twice, and both count as resident memory.
const SIZES: Sizes = Sizes { event_bytes: 1 << 19, pids: 16_384, origins: 8192, dialled: 8192 };

pub struct Probes {
    events: RingBuf<MapData>,
    pub counters: Counters,
    wake: Array<MapData, u64>,
    quota: Array<MapData, abi::Quota>,
    /// An event has come since the quota was last renewed.
    may_have_used_quota: bool,
    watched_pids: HashMap<MapData, u32, u8>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
    /// What the two maps above were last told.
    wake_words: BTreeMap<u32, u64>,
    pids: Vec<u32>,
}

// SAFETY: it has only integers, and no padding.
unsafe impl aya::Pod for abi::Quota {}

pub struct Attached {
    pub probes: Option<Probes>,
    pub losses: Option<Losses>,
    /// The hooks stay attached for as long as this lives.
    pub iterators: Result<Iterators, Problem>,
    pub health: Vec<Health>,
}

/// Attaches whatever can be attached. What cannot shows in the health.
pub fn attach(disabled: &BTreeSet<Hook>) -> Attached {
    try_attach(disabled).map_err(Problem::from).unwrap_or_else(|error| Attached {
        probes: None,
        losses: None,
        health: hooks::SOURCES.map(|source| Health::new(source, Err(error.clone()))).into(),
        iterators: Err(error),
    })
}

fn try_attach(disabled: &BTreeSet<Hook>) -> Result<Attached> {
    if disabled.contains(&Hook::All) {
        return Err(hooks::disabled_by_flag().into());
    }
    let targets = [hooks::targets(), iterators::targets()].concat();
    let mut fallbacks = Fallbacks::default();
    let failures = |fallbacks: &Fallbacks| (fallbacks.bind.is_some(), fallbacks.state_hook_events());
    // The programs must know before loading which fallbacks are in use, so each failure means loading again.
    let mut object = loop {
        let before = failures(&fallbacks);
        let mut object = Object::load(&SIZES, before.1, &targets)?;
        object.attach_preferred(disabled, &mut fallbacks);
        if failures(&fallbacks) == before {
            break object;
        }
    };
    let health = object.attach_others(disabled, &fallbacks);
    let counters = Counters::new(take_map(&mut object.programs, "COUNTERS")?);
    let changes = object.count_changes(disabled, &fallbacks, counters.clone());
    let programs = &mut object.programs;
    let reasons = std::mem::take(&mut object.drop_reasons);
    let losses = Losses::new(take_map(programs, "DIALLED")?, take_map(programs, "LOSSES")?, reasons);
    let probes = Probes {
        events: take_map(programs, "EVENTS")?,
        counters,
        wake: take_map(programs, "WAKE")?,
        quota: take_map(programs, "QUOTA")?,
        may_have_used_quota: false,
        watched_pids: take_map(programs, "WATCHED_PIDS")?,
        logger: EbpfLogger::init(programs).ok(),
        wake_words: BTreeMap::new(),
        pids: Vec::new(),
    };
    Ok(Attached {
        probes: Some(probes),
        losses: Some(losses),
        iterators: Ok(Iterators::beside_hooks(object, disabled, changes)),
        health,
    })
}

fn take_map<M: TryFrom<Map, Error = MapError>>(programs: &mut aya::Ebpf, name: &str) -> Result<M> {
    Ok(programs.take_map(name).with_context(|| format!("there is no map {name}"))?.try_into()?)
}

impl AsRawFd for Probes {
    fn as_raw_fd(&self) -> RawFd {
        self.events.as_raw_fd()
    }
}

impl Probes {
    /// Takes up to `limit` events, and says whether that emptied the ring.
    pub fn drain(&mut self, limit: usize) -> (Vec<Event>, bool) {
        self.logger.iter_mut().for_each(EbpfLogger::flush);
        let mut events = Vec::new();
        for _ in 0..limit {
            let Some(bytes) = self.events.next() else { return (events, true) };
            self.may_have_used_quota = true;
            events.extend(decode::event(&bytes));
        }
        (events, false)
    }

    /// Lets the next few events through that nobody has asked for. Returns how many have ever been held back.
    pub fn renew_quota(&mut self) -> Option<u64> {
        std::mem::take(&mut self.may_have_used_quota).then(|| {
            let _ = self.quota.set(0, abi::Quota { in_all: 0, by_group: [0; abi::QUOTA_GROUPS] }, 0);
            self.counters.sum(abi::OVER_QUOTA.into())
        })
    }

    pub fn wake_for_ports(&mut self, ports: impl Iterator<Item = Port>, everything: bool) {
        let mut words = BTreeMap::from([(abi::WAKE_EVERYTHING, u64::from(everything))]);
        for port in ports {
            let (index, bit) = abi::wake_bit(port.protocol.number(), port.number);
            *words.entry(index).or_default() |= bit;
        }
        for index in words.keys().chain(self.wake_words.keys()) {
            let word = words.get(index);
            if word != self.wake_words.get(index) {
                let _ = self.wake.set(*index, word.copied().unwrap_or(0), 0);
            }
        }
        self.wake_words = words;
    }

    /// `pids` are sorted. One that does not fit is no loss: its cgroup's event or the next look shows the death.
    pub fn wake_for_exits(&mut self, pids: Vec<u32>) {
        if pids == self.pids {
            return;
        }
        for pid in self.pids.iter().filter(|pid| pids.binary_search(pid).is_err()) {
            let _ = self.watched_pids.remove(pid);
        }
        for pid in pids.iter().filter(|pid| self.pids.binary_search(pid).is_err()) {
            let _ = self.watched_pids.insert(pid, 0, 0);
        }
        self.pids = pids;
    }
}
