//! The containers that an engine is starting. What it has set up for one is no leak, however long that takes.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use crate::model::{
    ContainerId, EngineReport, EngineState, Init, Owner, ProcessKey, Published, Snapshot, Time,
};

const MAX_STARTS: usize = 1024;

#[derive(Default)]
pub struct Start {
    pub owner: Owner,
    /// It may have begun before anything showed it.
    pub since: Time,
    pub user: Option<u32>,
    pub published: Vec<Published>,
    pub addresses: Vec<IpAddr>,
    /// The last look showed a process at work on it.
    is_seen: bool,
    /// The engine whose last answer had it, and that engine's daemon.
    listed_by: Option<(Arc<str>, Option<ProcessKey>)>,
    /// When that engine was asked, if it has said that the container runs.
    listed_running: Option<Time>,
    /// A look has shown its init.
    has_run: bool,
}

#[derive(Default)]
pub struct Starts(BTreeMap<ContainerId, Start>);

impl Starts {
    pub fn get(&self, id: &str) -> Option<&Start> {
        self.0.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Start> {
        self.0.values()
    }

    fn entry(&mut self, owner: &Owner, since: Time, user: Option<u32>) -> Option<&mut Start> {
        if self.0.len() < MAX_STARTS && !self.0.contains_key(&owner.id) {
            self.0.insert(owner.id.clone(), Start { owner: owner.clone(), since, user, ..Start::default() });
        }
        let start = self.0.get_mut(&owner.id).filter(|start| start.user == user)?;
        start.owner.fill_from(owner);
        start.since = start.since.min(since);
        Some(start)
    }

    pub fn take_snapshot(&mut self, snapshot: &Snapshot) {
        self.0.retain(|id, start| {
            start.is_seen = snapshot.starts.contains_key(id);
            let runs = snapshot.containers.get(id).is_some_and(|it| matches!(it.init, Init::Running(_)));
            start.has_run |= runs;
            // An engine that hangs from then on must not keep it from ending.
            let is_over =
                (start.has_run && !runs) || start.listed_running.is_some_and(|at| at < snapshot.started.time);
            start.listed_by.take_if(|(_, daemon)| is_over || daemon.is_some_and(|it| !snapshot.is_alive(it)));
            start.is_seen || start.listed_by.is_some()
        });
        for seen in snapshot.starts.values() {
            if let Some(start) = self.entry(&seen.owner, seen.since, seen.user) {
                start.is_seen = true;
            }
        }
    }

    /// `is_stale` tells a container whose records have leaked. Its engine's being slow to answer is no start.
    pub fn take_report(&mut self, report: &EngineReport, is_stale: impl Fn(&str) -> bool) {
        let listed_by = Some((report.engine.clone(), report.store.as_ref().map(|store| store.daemon)));
        let mut kept = Vec::new();
        for listed in &report.containers {
            let id = &listed.owner.id;
            let is_running = listed.state == EngineState::Running;
            let is_under_way = match self.0.get(id) {
                Some(start) if start.is_seen => true,
                // It is kept until the next look, which shows the container.
                Some(_) if is_running => true,
                _ => listed.state == EngineState::Starting && !listed.addresses.is_empty() && !is_stale(id),
            };
            let Some(start) =
                is_under_way.then(|| self.entry(&listed.owner, report.asked, report.user)).flatten()
            else {
                continue;
            };
            if let Some(published) = &listed.published {
                start.published.clone_from(published);
                start.addresses.clone_from(&listed.addresses);
                start.listed_by.clone_from(&listed_by);
            }
            start.listed_running = is_running.then_some(report.asked);
            kept.push(id);
        }
        self.0.retain(|id, start| {
            start.listed_by.take_if(|(engine, _)| *engine == report.engine && !kept.contains(&id));
            start.is_seen || start.listed_by.is_some()
        });
    }
}
