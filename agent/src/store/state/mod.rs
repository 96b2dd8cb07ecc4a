//! The state directory, and the file in it that carries owners, leaks and undelivered calls over a restart.

mod alerts_file;
mod convert;
mod old_ranges;
mod v1;
mod writer;

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use serde::Deserialize;

pub use self::alerts_file::AlertsFile;
use self::convert::Stored;
pub use self::writer::StateWriter;
use super::private_files::{create, private};
use crate::ledger::state::Saved;
use crate::model::{AutoMemory, Outbox, Problem, Time};

const VERSION: u32 = 1;
const FILE: &str = "state.json";
const SET_ASIDE: &str = "state.json.set-aside-";
const MAX_SET_ASIDE: usize = 16;
const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_JOURNAL_BYTES: u64 = 1 << 20;

#[derive(Debug, Default, PartialEq)]
pub struct State {
    pub ledger: Saved,
    pub outbox: Outbox,
    pub automatic: AutoMemory,
}

impl State {
    pub fn write(self, boot_id: &str, out: impl Write) -> io::Result<()> {
        let (boot_id, ledger) = (boot_id.to_owned(), Stored::store(self.ledger));
        let (outbox, automatic) = (self.outbox, Some(Stored::store(self.automatic)));
        Ok(serde_json::to_writer(out, &v1::File { version: VERSION, boot_id, ledger, outbox, automatic })?)
    }

    /// An error says why the bytes cannot be used.
    pub fn parse(bytes: &[u8], boot_id: &str, now: Time) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
            boot_id: String,
        }
        let damaged = |error: serde_json::Error| {
            anyhow!(if error.is_eof() { "it is cut short" } else { "it is corrupt" })
        };
        let header: Header = serde_json::from_slice(bytes).map_err(damaged)?;
        ensure!(header.version <= VERSION, "it is from a newer portleak (format {})", header.version);
        ensure!(header.boot_id == boot_id, "it is from another boot");
        let file: v1::File = serde_json::from_slice(bytes).map_err(damaged)?;
        let automatic = file.automatic.map(Stored::load).unwrap_or_default();
        let mut ledger = file.ledger.load();
        old_ranges::migrate(&mut ledger);
        let state = Self { ledger, outbox: file.outbox, automatic };
        ensure!(file.version == VERSION && state.ledger.last_look.time <= now, "it is corrupt");
        Ok(state)
    }
}

pub struct StateDirectory {
    path: PathBuf,
    boot_id: String,
    /// Held for as long as the agent runs. The kernel lets go of it however the agent ends.
    lock: Option<File>,
    /// A file that could not be moved aside must not be overwritten.
    is_blocked: bool,
}

impl StateDirectory {
    /// Touches nothing.
    pub fn at(path: &Path, boot_id: String) -> Self {
        Self { path: path.to_owned(), boot_id, lock: None, is_blocked: false }
    }

    pub fn lock(&mut self) -> Result<()> {
        let shown = self.path.display();
        // The directory itself is locked, which takes no room on a full disk.
        let directory = create(&self.path).and_then(|()| File::open(&self.path));
        let directory = directory.map_err(|error| {
            anyhow!("cannot use the state directory {shown}: {error}; choose another with --state-dir, or under systemd add it to ReadWritePaths")
        })?;
        match directory.try_lock() {
            Ok(()) => self.lock = Some(directory),
            Err(TryLockError::WouldBlock) => {
                bail!(
                    "another agent is already running with the state directory {shown}; stop it, or give this one its own --state-dir"
                )
            }
            Err(TryLockError::Error(error)) => {
                bail!("cannot lock {shown}: {error}; choose another with --state-dir")
            }
        }
        Ok(())
    }

    /// `None` if there is no file.
    pub fn read(&self, now: Time) -> Result<Option<State>> {
        let file = match private().read(true).open(self.path.join(FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let owner = file.metadata()?.uid();
        ensure!(owner == 0 || owner == rustix::process::geteuid().as_raw(), "it belongs to user {owner}");
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
        State::parse(&bytes, &self.boot_id, now).map(Some)
    }

    pub fn read_or_set_aside(&mut self, now: Time) -> Option<State> {
        self.read(now).unwrap_or_else(|problem| {
            let file = self.path.join(FILE);
            match self.set_aside() {
                Ok(kept) => log::warn!("{} cannot be used, because {problem}; it is kept as {}, and the agent starts afresh", file.display(), kept.display()),
                Err(error) => {
                    self.is_blocked = true;
                    log::warn!("{} cannot be used, because {problem}, nor moved: {error}; nothing is saved until it is removed", file.display());
                }
            }
            None
        })
    }

    fn set_aside(&self) -> io::Result<PathBuf> {
        let numbered = |entry: io::Result<fs::DirEntry>| {
            entry.ok()?.file_name().to_str()?.strip_prefix(SET_ASIDE)?.parse::<u32>().ok()
        };
        let mut numbers: Vec<u32> = fs::read_dir(&self.path)?.filter_map(numbered).collect();
        numbers.sort_unstable();
        let name = |number: u32| self.path.join(format!("{SET_ASIDE}{number}"));
        let kept = name(numbers.last().map_or(1, |last| last.saturating_add(1)));
        fs::rename(self.path.join(FILE), &kept)?;
        for oldest in numbers.iter().rev().skip(MAX_SET_ASIDE - 1) {
            let _ = fs::remove_file(name(*oldest));
        }
        Ok(kept)
    }

    fn save(&mut self, state: State) -> Result<(), Problem> {
        let cause =
            |why: &dyn std::fmt::Display| format!("cannot save the state in {}: {why}", self.path.display());
        self.is_blocked = self.is_blocked && self.path.join(FILE).exists();
        if self.is_blocked {
            return Err(Problem::new(
                cause(&format!("its {FILE} can be neither used nor moved")),
                "remove that file",
            ));
        }
        self.write(state)
            .map_err(|error| Problem::new(cause(&error), "make room there, or choose another --state-dir"))
    }

    /// There is no fsync: only a crash of the machine would need one, and after that the file is void.
    fn write(&self, state: State) -> io::Result<()> {
        let draft = self.path.join("state.json.new");
        let _ = fs::remove_file(&draft);
        let mut file =
            BufWriter::with_capacity(64 * 1024, private().write(true).create_new(true).open(&draft)?);
        let written = state.write(&self.boot_id, &mut file).and_then(|()| file.flush());
        written
            .and_then(|()| fs::rename(&draft, self.path.join(FILE)))
            .inspect_err(|_| drop(fs::remove_file(&draft)))
    }
}

/// Adds a line to `reclaim.log`. One earlier megabyte is kept beside it.
pub fn journal(directory: &Path, line: &str) -> io::Result<()> {
    let path = directory.join("reclaim.log");
    create(directory)?;
    if fs::metadata(&path).is_ok_and(|file| file.len() > MAX_JOURNAL_BYTES) {
        fs::rename(&path, directory.join("reclaim.log.1"))?;
    }
    private()
        .append(true)
        .create(true)
        .open(path)?
        .write_all(format!("{} {line}\n", crate::logging::now()).as_bytes())
}
