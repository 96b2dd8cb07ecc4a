//! The file that carries open incidents and undelivered calls over a reboot. It exists only while there
//! are any. The stored names never change, and a new field needs `#[serde(default)]`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::model::{About, Open, Outbox, PortRange, Problem, Protocol, Unfinished, digest};
use crate::store::private_files::{create, private};

const MAX_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct Format1 {
    boot_id: String,
    node: String,
    open: Vec<Entry>,
    outbox: Outbox,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    broken: bool,
    /// The protocol, the first port and the last.
    ports: (Protocol, u16, u16),
    incident: String,
    /// As in a webhook call, whose JSON is frozen already.
    call: Option<Arc<About>>,
}

pub struct AlertsFile {
    directory: PathBuf,
    path: PathBuf,
    /// A digest of what was last saved.
    saved: Option<String>,
}

impl AlertsFile {
    /// It is named after the state directory, which only one agent can have.
    pub fn at(directory: &Path, state_directory: &Path) -> Self {
        let own = std::path::absolute(state_directory).unwrap_or_default();
        let own = PathBuf::from_iter(own.components());
        let path = directory.join(format!("alerts-1-{}.json", digest(&own.to_string_lossy())));
        Self { directory: directory.to_owned(), path, saved: None }
    }

    pub fn read_or_set_aside(&self) -> Unfinished {
        self.read().unwrap_or_else(|problem| {
            let kept = self.path.with_extension("set-aside");
            let fate = match fs::rename(&self.path, &kept) {
                Ok(()) => format!("it is kept as {}", kept.display()),
                Err(error) => format!("nor can it be moved: {error}"),
            };
            log::warn!(
                "{} cannot be used: {problem}; {fate}; resolve by hand any alert from before the last reboot",
                self.path.display()
            );
            Unfinished::default()
        })
    }

    fn read(&self) -> Result<Unfinished> {
        let file = match private().read(true).open(&self.path) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                return Ok(Unfinished::default());
            }
            file => file?,
        };
        let owner = file.metadata()?.uid();
        ensure!(owner == 0 || owner == rustix::process::geteuid().as_raw(), "it belongs to user {owner}");
        let Format1 { boot_id, node, open, outbox } =
            serde_json::from_reader(io::BufReader::new(file.take(MAX_BYTES)))?;
        let load = |Entry { broken, ports: (protocol, first, last), incident, call }| Open {
            is_broken: broken,
            ports: PortRange::new(protocol, first, last),
            incident,
            call,
        };
        Ok(Unfinished { boot_id, node, open: open.into_iter().map(load).collect(), outbox })
    }

    pub fn save(&mut self, unfinished: Unfinished) -> Result<(), Problem> {
        self.write(unfinished).map_err(|error| Problem {
            effect: Some("a reboot would leave them firing".to_owned()),
            ..Problem::new(
                format!("cannot save the open alerts in {}: {error}", self.directory.display()),
                "make room or let the agent write there, or choose another --history-dir",
            )
        })
    }

    fn write(&mut self, unfinished: Unfinished) -> io::Result<()> {
        if unfinished.is_empty() {
            return self.replace("");
        }
        let Unfinished { boot_id, node, open, outbox } = unfinished;
        let store = |Open { is_broken, ports, incident, call }| Entry {
            broken: is_broken,
            ports: (ports.protocol, ports.first, ports.last()),
            incident,
            call,
        };
        let open = open.into_iter().map(store).collect();
        self.replace(&serde_json::to_string(&Format1 { boot_id, node, open, outbox })?)
    }

    /// An empty text removes the file. It has to outlast a power cut, so all is synced.
    fn replace(&mut self, text: &str) -> io::Result<()> {
        let new = Some(digest(text));
        if new == self.saved && (text.is_empty() || self.path.exists()) {
            return Ok(());
        }
        if !text.is_empty() {
            create(&self.directory)?;
            let draft = self.path.with_extension("new");
            let _ = fs::remove_file(&draft);
            let mut file = private().write(true).create_new(true).open(&draft)?;
            let written = file.write_all(text.as_bytes()).and_then(|()| file.sync_data());
            written
                .and_then(|()| fs::rename(&draft, &self.path))
                .inspect_err(|_| drop(fs::remove_file(&draft)))?;
            File::open(&self.directory)?.sync_all()?;
        } else if self.path.exists() {
            fs::remove_file(&self.path)?;
            File::open(&self.directory)?.sync_all()?;
        }
        self.saved = new;
        Ok(())
    }
}
