//! Runs the BPF iterators that list sockets and processes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use aya::programs::Iter;
use rustix::buffer::spare_capacity;
use rustix::io::Errno;

use super::btf::FUNCTION;
use super::counters::Changes;
use super::decode::{self, Fingerprint, Listed};
use super::hooks::{Hook, disabled_by_flag, is_disabled};
use super::object::{Object, Sizes, explain, program};
use crate::model::{Problem, Protocol};

const ITERATORS: [&str; 4] = ["task_file", "task", "tcp", "udp"];
/// Before a load is tried again. It doubles, since some kernels refuse a program for good.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(15 * 60);

struct FailedLoad {
    problem: Problem,
    at: Instant,
    pause: Duration,
}

pub fn targets() -> Vec<(u8, String)> {
    ITERATORS.map(|name| (FUNCTION, format!("bpf_iter_{name}"))).into()
}

fn iterator<'a>(programs: &'a mut aya::Ebpf, name: &str) -> Result<&'a mut Iter> {
    program(programs, &format!("list_{name}"))
}

/// Owns the loaded object, and so keeps any hooks of it attached.
pub struct Iterators {
    programs: aya::Ebpf,
    /// Kept only until all are loaded, because it is large.
    targets: Option<aya::Btf>,
    is_disabled: bool,
    failed: BTreeMap<String, FailedLoad>,
    can_fingerprint: bool,
    /// Only beside hooks.
    pub changes: Option<Changes>,
}

impl Iterators {
    /// For a look without an agent: no hook is attached, and an iterator loads when it is first needed.
    pub fn alone(disabled: &BTreeSet<Hook>) -> Result<Self, Problem> {
        if is_disabled(disabled, Hook::Iterator) {
            return Err(disabled_by_flag());
        }
        let object = Object::load(&Sizes { event_bytes: 0, pids: 1, origins: 1, dialled: 1 }, 0, &targets())?;
        Ok(Self::of(object))
    }

    fn of(Object { programs, targets, .. }: Object) -> Self {
        Self {
            programs,
            targets: Some(targets),
            is_disabled: false,
            failed: BTreeMap::new(),
            can_fingerprint: false,
            changes: None,
        }
    }

    pub(super) fn beside_hooks(object: Object, disabled: &BTreeSet<Hook>, changes: Changes) -> Self {
        let can_fingerprint = object.can_fingerprint;
        let is_disabled = is_disabled(disabled, Hook::Iterator);
        let mut iterators = Self { changes: Some(changes), can_fingerprint, is_disabled, ..Self::of(object) };
        if is_disabled {
            iterators.targets = None;
        }
        for name in ITERATORS {
            // A failure shows when that iterator is needed.
            let _ = iterators.load(name);
        }
        iterators
    }

    fn load(&mut self, name: &str) -> Result<(), Problem> {
        if self.is_disabled {
            return Err(disabled_by_flag());
        }
        let earlier = self.failed.get(name);
        if let Some(failed) = earlier.filter(|failed| failed.at.elapsed() < failed.pause) {
            return Err(failed.problem.clone());
        }
        let pause = earlier.map_or(FIRST_PAUSE, |failed| LONGEST_PAUSE.min(2 * failed.pause));
        self.failed.remove(name);
        self.try_load(name).map_err(explain).inspect_err(|problem| {
            self.failed
                .insert(name.to_owned(), FailedLoad { problem: problem.clone(), at: Instant::now(), pause });
        })
    }

    fn try_load(&mut self, name: &str) -> Result<()> {
        let Some(targets) = &self.targets else { return Ok(()) };
        let wanted = iterator(&mut self.programs, name)?;
        if wanted.fd().is_err() {
            wanted.load(name, targets)?;
        }
        if ITERATORS.iter().all(|name| iterator(&mut self.programs, name).is_ok_and(|it| it.fd().is_ok())) {
            self.targets = None;
        }
        Ok(())
    }

    /// Each socket once for every descriptor that leads to it.
    pub fn held_sockets(&mut self, visit: impl FnMut(Listed)) -> Result<(), Problem> {
        self.run("task_file", visit)
    }

    /// The sockets in a protocol's own table, held or not.
    pub fn hashed_sockets(&mut self, protocol: Protocol, visit: impl FnMut(Listed)) -> Result<(), Problem> {
        self.run(protocol.name(), visit)
    }

    /// Every process but the kernel's threads, in order of pid.
    pub fn fingerprints(&mut self) -> Option<Vec<(u32, Option<Fingerprint>)>> {
        let mut found = Vec::new();
        self.can_fingerprint.then_some(())?;
        self.load("task").ok()?;
        self.read("task", |bytes| decode::processes(bytes, &mut found)).map_err(explain).ok()?;
        found.sort_unstable();
        found.dedup_by_key(|(pid, _)| *pid);
        Some(found)
    }

    fn run(&mut self, name: &str, mut visit: impl FnMut(Listed)) -> Result<(), Problem> {
        self.load(name)?;
        self.read(name, |bytes| decode::records(bytes, &mut visit)).map_err(explain)
    }

    /// `take` says how many of the bytes it has used.
    fn read(&mut self, name: &str, mut take: impl FnMut(&[u8]) -> usize) -> Result<()> {
        let iterator = iterator(&mut self.programs, name)?;
        let link = iterator.attach()?;
        let output = iterator.take_link(link)?.into_file()?;
        let mut buffer = Vec::with_capacity(32 * 1024);
        loop {
            match rustix::io::read(&output, spare_capacity(&mut buffer)) {
                Ok(0) => return Ok(()),
                // The kernel pauses after a million objects that gave no output.
                Ok(_) | Err(Errno::AGAIN | Errno::INTR) => drop(buffer.drain(..take(&buffer))),
                Err(error) => return Err(std::io::Error::from(error).into()),
            }
        }
    }
}
