//! One line of plain text on standard error for each record.

mod queue;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use log::{Level, LevelFilter, Log, Metadata, Record};

use self::queue::LogQueue;
use crate::model::{Health, Problem, Timestamp, text};

const LAST_LINES: Duration = Duration::from_secs(1);

/// Only the agent has one. A command waits for its reader.
static QUEUE: OnceLock<LogQueue> = OnceLock::new();

/// systemd names its stream in this variable, which a child with another standard error inherits too.
static IS_JOURNAL: LazyLock<bool> = LazyLock::new(|| {
    let own = rustix::fs::fstat(std::io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    own.is_ok_and(|own| std::env::var("JOURNAL_STREAM") == Ok(own))
});

/// syslog's, which the journal takes from the start of a line.
fn priority(level: Level) -> u8 {
    match level {
        Level::Error => 3,
        Level::Warn => 4,
        Level::Info => 6,
        Level::Debug | Level::Trace => 7,
    }
}

struct Stderr;

impl Log for Stderr {
    /// Libraries warn of what portleak explains better, and ureq's debug lines would show a webhook's URL.
    fn enabled(&self, metadata: &Metadata) -> bool {
        let is_from = |crates: &[&str]| crates.iter().any(|name| metadata.target().starts_with(name));
        is_from(&["portleak", "probes"]) || (is_from(&["aya"]) && log::max_level() >= LevelFilter::Debug)
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            let (level, message) = (record.level(), record.args().to_string());
            let line = match *IS_JOURNAL {
                true => format!("<{}>{level:<5} {}\n", priority(level), text::plain(&message)),
                false => format!("{} {level:<5} {}\n", now(), text::plain(&message)),
            };
            match QUEUE.get() {
                Some(queue) => queue.add(&line),
                None => drop(std::io::stderr().write_all(line.as_bytes())),
            }
        }
    }

    fn flush(&self) {
        QUEUE.get().inspect(|queue| queue.wait_until_written(LAST_LINES));
    }
}

pub fn start(level: LevelFilter) {
    if log::set_logger(&Stderr).is_ok() {
        log::set_max_level(level);
    }
}

/// From now on, logging never waits.
pub fn write_in_background() -> Result<()> {
    let queue = QUEUE.get_or_init(LogQueue::default);
    let work = move || {
        let mut told = 0;
        loop {
            queue.write_next(std::io::stderr());
            let dropped = queue.dropped();
            if dropped > told {
                log::warn!("{} lines of this log were dropped, because it was not read", dropped - told);
                told = dropped;
            }
        }
    };
    std::thread::Builder::new().name("portleak-log".into()).spawn(work).context("cannot start a thread")?;
    // The default hook would wait for standard error.
    std::panic::set_hook(Box::new(|panic| {
        log::error!("this is a bug, so please report it: {panic}");
        log::logger().flush();
    }));
    Ok(())
}

pub fn lines_dropped() -> u64 {
    QUEUE.get().map_or(0, LogQueue::dropped)
}

/// Logs a source when it goes down and when it is back, and not in between.
#[derive(Default)]
pub struct HealthLog {
    down: BTreeSet<String>,
}

impl HealthLog {
    pub fn update<'a>(&mut self, sources: impl Iterator<Item = &'a Health>) {
        let mut was_down = std::mem::take(&mut self.down);
        // One cause, such as a kernel without BTF, takes many sources down and gets one line.
        let mut by_cause: BTreeMap<&str, (Vec<&str>, &Problem)> = BTreeMap::new();
        for health in sources {
            match (&health.failure, was_down.remove(&health.source)) {
                (Some(failure), false) => {
                    by_cause.entry(&failure.cause).or_insert((Vec::new(), failure)).0.push(&health.source)
                }
                (None, true) => log::info!("{} works again", health.source),
                _ => {}
            }
            self.down.extend(health.failure.as_ref().map(|_| health.source.clone()));
        }
        for (names, failure) in by_cause.into_values() {
            log::warn!("blind spot in {}: {failure}", names.join(", "));
        }
    }
}

/// The wall clock, for stamping a line.
pub fn now() -> Timestamp {
    SystemTime::now().into()
}
