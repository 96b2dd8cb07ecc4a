//! When each engine was last seen to free a dead container's port.

use std::collections::BTreeMap;

use crate::model::{Port, Runtime, Time};

/// For each engine, the latest release on each of two ports, so that one is always on another port.
#[derive(Default)]
pub struct Releases(BTreeMap<Runtime, Vec<(Time, Port)>>);

impl Releases {
    pub fn note(&mut self, engine: Runtime, port: Port, time: Time) {
        let latest = self.0.entry(engine).or_default();
        latest.push((time, port));
        latest.sort_by_key(|release| std::cmp::Reverse(*release));
        latest.dedup_by_key(|(_, port)| *port);
        latest.truncate(2);
    }

    /// A successor that fails to start adds and removes a rule on the very port, and that shows no progress.
    pub fn last_beside(&self, engine: Runtime, port: Port) -> Option<Time> {
        self.0.get(&engine)?.iter().find(|(_, other)| *other != port).map(|(time, _)| *time)
    }
}
