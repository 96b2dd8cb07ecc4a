//! Appends to the history on a thread of its own, and keeps it within its size and its age.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::sync::Notify;

use super::recorder::{Batch, HEARTBEAT};
use super::{Retention, v1};
use crate::model::Problem;
use crate::store::private_files::{create, private};

const MAX_QUEUED_BYTES: usize = 4 << 20;
const RETRY: Duration = Duration::from_secs(5);

/// It is called once the batch before it has been written, or has failed to be.
pub type Then = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Shared {
    queued_bytes: AtomicUsize,
    failure: Mutex<Option<Problem>>,
    has_begun: AtomicBool,
    /// The file with this chapter's start has gone.
    needs_chapter: AtomicBool,
    alarm: Arc<Notify>,
}

impl Shared {
    fn note(&self, outcome: io::Result<()>, files: &Files) {
        self.has_begun.fetch_or(files.lock.is_some(), Ordering::Relaxed);
        let directory = files.retention.directory.display();
        let failure = outcome.err().map(|error| match files.lock {
            Some(_) => Problem::new(
                format!("cannot add to the history in {directory}: {error}"),
                "make room there, or choose another --history-dir",
            ),
            None => Problem::new(
                format!("no history is kept, because {directory} cannot be used: {error}"),
                "let the agent write there, or set history_dir to another directory or to off",
            ),
        });
        let before = std::mem::replace(
            &mut *self.failure.lock().unwrap_or_else(PoisonError::into_inner),
            failure.clone(),
        );
        match (before, failure) {
            (None, Some(problem)) => log::warn!("{problem}"),
            (Some(_), None) => log::info!("the history is written again"),
            _ => {}
        }
    }
}

pub struct Writer {
    to_thread: mpsc::Sender<(Batch, Option<Then>)>,
    shared: Arc<Shared>,
}

impl Writer {
    /// A directory that cannot be used is a failure like any other, and is tried again.
    pub fn start(retention: Retention) -> io::Result<Self> {
        let (to_thread, batches) = mpsc::channel();
        let shared = Arc::<Shared>::default();
        let mut files =
            Files { retention, newest: None, length: 0, lock: None, has_gap: false, lacks_chapter: false };
        shared.note(files.lock(), &files);
        let own = shared.clone();
        std::thread::Builder::new()
            .name("portleak-history".into())
            .spawn(move || work(files, &batches, &own))?;
        Ok(Self { to_thread, shared })
    }

    /// Whether the directory has ever been this agent's.
    pub fn has_begun(&self) -> bool {
        self.shared.has_begun.load(Ordering::Relaxed)
    }

    /// It rings when a chapter is needed.
    pub fn alarm(&self) -> Arc<Notify> {
        self.shared.alarm.clone()
    }

    pub fn needs_chapter(&self) -> bool {
        self.shared.needs_chapter.load(Ordering::Relaxed)
    }

    pub fn take_need_for_chapter(&self) -> bool {
        self.shared.needs_chapter.swap(false, Ordering::Relaxed)
    }

    /// False if so much is waiting that the batch is dropped.
    pub fn write(&self, batch: Batch, then: Option<Then>) -> bool {
        if self.shared.queued_bytes.load(Ordering::Relaxed) > MAX_QUEUED_BYTES {
            then.into_iter().for_each(|then| then());
            return false;
        }
        self.shared.queued_bytes.fetch_add(batch.lines.len(), Ordering::Relaxed);
        self.to_thread.send((batch, then)).is_ok()
    }

    pub fn failure(&self) -> Option<Problem> {
        self.shared.failure.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

fn work(mut files: Files, batches: &mpsc::Receiver<(Batch, Option<Then>)>, shared: &Shared) {
    let mut waiting: VecDeque<Batch> = VecDeque::new();
    let mut thens: Vec<Then> = Vec::new();
    loop {
        let is_at_rest = waiting.is_empty() && thens.is_empty();
        let has_timed_out = match batches.recv_timeout(if is_at_rest { Duration::MAX } else { RETRY }) {
            Ok((batch, then)) => {
                waiting.push_back(batch);
                thens.extend(then);
                false
            }
            Err(RecvTimeoutError::Timeout) => true,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        let lacked_chapter = files.lacks_chapter;
        let mut written = Ok(());
        while written.is_ok()
            && let Some(batch) = waiting.front()
        {
            written = files.append(batch);
            if written.is_ok() {
                shared.queued_bytes.fetch_sub(batch.lines.len(), Ordering::Relaxed);
                waiting.pop_front();
            }
        }
        if files.lacks_chapter && !lacked_chapter {
            shared.needs_chapter.store(true, Ordering::Relaxed);
            shared.alarm.notify_one();
        }
        // Until that chapter is there, a reader would miss what is still open.
        let is_done = !files.lacks_chapter || written.is_err() || has_timed_out;
        shared.note(written, &files);
        if is_done {
            thens.drain(..).for_each(|then| then());
        }
    }
}

/// The files of every format, each with its format, oldest first.
pub fn list(directory: &Path) -> io::Result<Vec<(u64, u32, PathBuf)>> {
    let describe = |entry: io::Result<fs::DirEntry>| {
        let path = entry.ok()?.path();
        let (format, number) = v1::parse_file_name(path.file_name()?.to_str()?)?;
        Some((number, format, path))
    };
    let mut files: Vec<_> = fs::read_dir(directory)?.filter_map(describe).collect();
    files.sort();
    Ok(files)
}

/// An open file that is still the one at its path.
fn is_in_place((file, path): &(File, PathBuf)) -> bool {
    let identity = |file: fs::Metadata| (file.dev(), file.ino());
    fs::metadata(path).is_ok_and(|there| file.metadata().is_ok_and(|own| identity(own) == identity(there)))
}

struct Files {
    retention: Retention,
    newest: Option<(File, PathBuf)>,
    /// The newest file's, after the last write.
    length: u64,
    lock: Option<(File, PathBuf)>,
    /// The newest file was lost, and no line says so yet.
    has_gap: bool,
    /// The newest file was lost, and no chapter has said since what is open.
    lacks_chapter: bool,
}

impl Files {
    fn lock(&mut self) -> io::Result<()> {
        self.lock.take_if(|lock| !is_in_place(lock));
        if self.lock.is_none() {
            create(&self.retention.directory)?;
            let path = self.retention.directory.join("history.lock");
            let file = private().write(true).create(true).open(&path)?;
            file.try_lock().map_err(|_| io::Error::other("another agent keeps its history there"))?;
            self.lock = Some((file, path));
        }
        Ok(())
    }

    fn append(&mut self, batch: &Batch) -> io::Result<()> {
        self.lock()?;
        let is_lost = |newest: &mut (File, PathBuf)| {
            !is_in_place(newest) || newest.0.metadata().is_ok_and(|it| it.len() < self.length)
        };
        if let Some((_, path)) = self.newest.take_if(is_lost) {
            log::warn!("{} has been removed or cut, so the history has a gap", path.display());
            self.has_gap = true;
            self.lacks_chapter = true;
        }
        let (mut file, path) = match self.newest.take() {
            Some(newest) if !batch.begins_chapter => newest,
            _ => self.open(batch)?,
        };
        let (length, mut last) = (file.metadata()?.len(), [b'\n']);
        if length > 0 {
            file.read_exact_at(&mut last, length - 1)?;
        }
        // A crash may have cut the last line short.
        let start: &[u8] = if last == *b"\n" { b"" } else { b"\n" };
        let gap: &[u8] = if self.has_gap { &batch.gap } else { b"" };
        let parts = [start, gap, &batch.lines];
        let written = parts.iter().try_for_each(|part| file.write_all(part)).and_then(|()| file.sync_data());
        self.length = length;
        if written.is_ok() {
            self.length += parts.iter().map(|part| part.len() as u64).sum::<u64>();
            self.has_gap = false;
            self.lacks_chapter &= !batch.begins_chapter;
        } else {
            let _ = file.set_len(length);
        }
        self.newest = Some((file, path));
        written
    }

    /// An agent that keeps being restarted goes on with the newest file, while that is small and young.
    fn open(&self, batch: &Batch) -> io::Result<(File, PathBuf)> {
        let (retention, now) = (&self.retention, SystemTime::now());
        let seconds = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let files = list(&retention.directory)?;
        let size = |path: &Path| fs::metadata(path).map_or(0, |file| file.len());
        let goes_on = files.last().filter(|(number, format, path)| {
            let is_young = seconds.saturating_sub(*number) < retention.file_age().as_secs() / 2;
            *format == v1::FORMAT
                && (size(path) == 0 || (is_young && size(path) < retention.file_bytes() / 2))
        });
        let number = goes_on.map_or(
            files.last().map_or(0, |(last, ..)| last.saturating_add(1)).max(seconds),
            |(number, ..)| *number,
        );
        // There must be room for the chapter that begins, and for the batch that takes it past its size.
        let mut total = batch.lines.len() as u64 + 2 * retention.file_bytes();
        let mut age = Duration::ZERO;
        let mut later = now;
        for (own, _, path) in files.iter().rev() {
            total += size(path);
            let written = fs::metadata(path).and_then(|file| file.modified()).unwrap_or(later);
            age += self.counted(later.duration_since(written).unwrap_or_default());
            later = written;
            if *own != number && (total > retention.bytes || age > retention.age) {
                let setting = if age > retention.age { "history_age" } else { "history_mib" };
                log::info!("{} is deleted, to keep within {setting}", path.display());
                let _ = fs::remove_file(path);
            }
        }
        let path = retention.directory.join(v1::file_name(number));
        Ok((private().read(true).append(true).create(true).open(&path)?, path))
    }

    /// How much the time between two files adds to their age. A running agent leaves no long pause, so one
    /// may be a wrong clock, and must not make the whole history old.
    fn counted(&self, pause: Duration) -> Duration {
        let usual = self.retention.file_age();
        // A chapter ends only at a write, which on a quiet node is the heartbeat.
        if pause > 2 * (usual + HEARTBEAT) { usual } else { pause }
    }
}
