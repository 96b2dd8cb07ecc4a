//! Runs the BPF iterators that list sockets.

use std::collections::BTreeSet;
use std::io::Read;

use anyhow::Result;
use aya::programs::Iter;

use super::btf::FUNCTION;
use super::decode::{self, Listed};
use super::hooks::{Hook, disabled_by_flag, is_disabled};
use super::object::{Object, Sizes, explain, program};
use crate::model::{Problem, Protocol};

const ITERATORS: [&str; 3] = ["task_file", "tcp", "udp"];

pub fn targets() -> Vec<(u8, String)> {
    ITERATORS.map(|name| (FUNCTION, format!("bpf_iter_{name}"))).into()
}

/// Owns the loaded object, and so keeps any hooks of it attached.
pub struct Iterators {
    programs: aya::Ebpf,
    /// Kept only until all three are loaded, because it is large.
    targets: Option<aya::Btf>,
    failure: Option<Problem>,
}

impl Iterators {
    /// For a look without an agent: no hook is attached, and an iterator loads when it is first needed.
    pub fn alone(disabled: &BTreeSet<Hook>) -> Result<Self, Problem> {
        if is_disabled(disabled, Hook::Iterator) {
            return Err(disabled_by_flag());
        }
        let object = Object::load(&Sizes { event_bytes: 0, pids: 1, origins: 1 }, 0, &targets())?;
        Ok(Self { programs: object.programs, targets: Some(object.targets), failure: None })
    }

    pub(super) fn beside_hooks(object: Object, disabled: &BTreeSet<Hook>) -> Self {
        let mut iterators = Self { programs: object.programs, targets: Some(object.targets), failure: None };
        if is_disabled(disabled, Hook::Iterator) {
            iterators.failure = Some(disabled_by_flag());
        } else {
            // Without the other two, only sockets that nobody holds lose their origin.
            let [descriptors, ..] = ITERATORS.map(|name| iterators.loaded(name).map(drop));
            iterators.failure = descriptors.err().map(explain);
        }
        iterators.targets = None;
        iterators
    }

    fn loaded(&mut self, name: &str) -> Result<&mut Iter> {
        let iterator: &mut Iter = program(&mut self.programs, &format!("list_{name}"))?;
        if let (Err(_), Some(targets)) = (iterator.fd(), &self.targets) {
            iterator.load(name, targets)?;
        }
        Ok(iterator)
    }

    /// Each socket once for every descriptor that leads to it.
    pub fn held_sockets(&mut self, visit: impl FnMut(Listed)) -> Result<(), Problem> {
        self.run("task_file", visit)
    }

    /// The sockets in a protocol's own table, held or not.
    pub fn hashed_sockets(&mut self, protocol: Protocol, visit: impl FnMut(Listed)) -> Result<(), Problem> {
        self.run(protocol.name(), visit)
    }

    fn run(&mut self, name: &str, visit: impl FnMut(Listed)) -> Result<(), Problem> {
        self.failure.clone().map_or_else(|| self.read(name, visit).map_err(explain), Err)
    }

    fn read(&mut self, name: &str, mut visit: impl FnMut(Listed)) -> Result<()> {
        let iterator = self.loaded(name)?;
        let link = iterator.attach()?;
        let mut output = iterator.take_link(link)?.into_file()?;
        let (mut buffer, mut filled) = (vec![0; 64 * 1024], 0);
        loop {
            match output.read(&mut buffer[filled..]) {
                Ok(0) => return Ok(()),
                Ok(length) => filled += length,
                // The kernel pauses after a million objects that gave no output.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINTR)) => {}
                Err(error) => return Err(error.into()),
            }
            let used = decode::records(&buffer[..filled], &mut visit);
            buffer.copy_within(used..filled, 0);
            filled -= used;
        }
    }
}
