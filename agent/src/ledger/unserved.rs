//! What Docker's daemons have said of the ports that containers ask for and do not have, and how to reach each daemon.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::Ledger;
use crate::ledger::state::{Claim, Run};
use crate::model::{DockerDaemon, EngineReport, Fate, PortRange, Snapshot, Time, Tool, Unserved};
use crate::profiles::docker::DEFAULT_SOCKET;

/// Two clocks are compared.
const SLACK: Duration = Duration::from_secs(2);

/// By engine, for as long as its daemon runs.
#[derive(Default)]
pub(super) struct Dockers(BTreeMap<Arc<str>, Docker>);

struct Docker {
    daemon: DockerDaemon,
    user: Option<u32>,
    unserved: Vec<Unserved>,
}

impl Dockers {
    pub fn take_report(&mut self, report: &EngineReport) {
        let Some(daemon) = report.docker.clone() else { return };
        let known = self.0.remove(&report.engine).map(|it| it.unserved);
        let unserved = report.unserved.clone().or(known).unwrap_or_default();
        self.0.insert(report.engine.clone(), Docker { daemon, user: report.user, unserved });
    }

    pub fn take_snapshot(&mut self, snapshot: &Snapshot) {
        self.0.retain(|_, it| snapshot.alive.binary_search_by_key(&it.daemon.pid, |key| key.pid).is_ok());
    }

    /// With a second daemon, the client's own settings may lead to either.
    fn tool(&self, docker: &Docker) -> Tool {
        let is_plain = self.0.len() == 1 && docker.daemon.socket == DEFAULT_SOCKET;
        Tool { user: docker.user, daemon: (!is_plain).then(|| docker.daemon.clone()) }
    }
}

impl Ledger {
    /// For each daemon, the newest first.
    pub fn unserved(&self) -> impl Iterator<Item = &Unserved> {
        let is_current = |it: &&Unserved| {
            self.runs.live(&it.container.id).is_some() == matches!(it.fate, Fate::Ignored { .. })
        };
        self.dockers.0.values().flat_map(|it| &it.unserved).filter(is_current)
    }

    /// `None` for what was before this boot, which says nothing of the port as it is now.
    pub fn time_of(&self, unserved: &Unserved) -> Option<Time> {
        let now = self.look.started;
        unserved.unix_millis.saturating_add(now.time.0).checked_sub(now.unix_millis).map(Time)
    }

    /// Those whose last start has failed on these leaked claims, and not while their owner lived.
    pub fn kept_down(&self, ports: PortRange, claims: &[&Claim]) -> impl Iterator<Item = &Unserved> {
        let died = claims
            .iter()
            .filter_map(|claim| self.run_of(claim)?.witnessed_death())
            .min()
            .unwrap_or(Time::ANY);
        self.unserved().filter(move |it| {
            it.fate == Fate::InUse
                && ports.contains(it.wanted.port())
                && self.time_of(it).is_some_and(|time| time + SLACK >= died)
        })
    }

    pub fn tool_of(&self, run: Option<&Run>) -> Tool {
        let docker =
            run.and_then(|run| run.engine.listed_by.iter().find_map(|engine| self.dockers.0.get(engine)));
        docker.map_or(Tool { user: run.and_then(|run| run.user), daemon: None }, |it| self.dockers.tool(it))
    }

    pub fn tool_for(&self, unserved: &Unserved) -> Tool {
        let docker = self.dockers.0.values().find(|it| it.unserved.contains(unserved));
        docker.map(|it| self.dockers.tool(it)).unwrap_or_default()
    }

    pub fn count_dockers(&self) -> usize {
        self.dockers.0.len()
    }

    /// The pid of the shim of this claim's container, while the shim is stopped and its engine waits for it.
    pub fn stopped_supervisor(&self, claim: &Claim) -> Option<u32> {
        let run = self.run_of(claim).filter(|run| run.kernel.last_seen == Some(self.look.started.time))?;
        run.kernel.stopped_supervisor
    }
}
