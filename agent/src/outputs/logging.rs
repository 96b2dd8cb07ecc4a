//! One line of plain text on standard error for each record.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use log::{LevelFilter, Log, Metadata, Record};

use crate::model::text;
use crate::model::{Health, Problem};

struct Stderr;

impl Log for Stderr {
    /// Libraries warn of what portleak explains better, and ureq's debug lines would show a webhook's URL.
    fn enabled(&self, metadata: &Metadata) -> bool {
        let is_from = |crates: &[&str]| crates.iter().any(|name| metadata.target().starts_with(name));
        is_from(&["portleak", "probes"]) || (is_from(&["aya"]) && log::max_level() >= LevelFilter::Debug)
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            let line = format!(
                "{} {:<5} {}\n",
                super::now_in_words(),
                record.level(),
                text::plain(&record.args().to_string())
            );
            // A log that is closed or full must not end the agent.
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }

    fn flush(&self) {}
}

pub fn start(level: LevelFilter) {
    if log::set_logger(&Stderr).is_ok() {
        log::set_max_level(level);
    }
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
