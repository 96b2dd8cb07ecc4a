//! Who bound a port, and who had it last. It only explains, and no verdict rests on it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::Ledger;
use crate::ledger::state::{Claim, Run};
use crate::model::{Call, Event, Fate, Happening, Holder, LastHolder, Owner, Port, Protocol, Snapshot, Time};
use crate::profiles;

const MAX_RELEASES: usize = 256;
const MAX_BINDERS: usize = 4096;
/// An engine's proxy lets go of the port a while after its container has died.
const TEARDOWN: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Departures {
    /// The newest first, and one for each port.
    releases: VecDeque<Release>,
    binders: BTreeMap<Port, Binder>,
}

struct Release {
    port: Port,
    time: Time,
    process: Holder,
    container: Option<Owner>,
    exit_status: Option<u8>,
}

struct Binder {
    process: Holder,
    time: Time,
    has_gone: bool,
}

impl Departures {
    pub fn take_snapshot(&mut self, snapshot: &Snapshot) {
        for binder in self.binders.values_mut().filter(|it| it.time < snapshot.started.time) {
            let at = snapshot.alive.partition_point(|key| key.pid < binder.process.pid);
            let is_it = snapshot
                .alive
                .get(at)
                .is_some_and(|key| key.pid == binder.process.pid && key.started <= binder.time);
            binder.has_gone = !is_it;
        }
    }
}

impl Ledger {
    pub(super) fn note_comings_and_goings(&mut self, event: &Event) {
        let (Some(port), Happening::Socket { call, errno: None, .. }) = (event.port(), event.happening)
        else {
            return;
        };
        let known = self
            .claims_on(port)
            .flat_map(|claim| claim.resource.holders())
            .find(|it| it.key.pid == event.pid);
        let process = known.map_or(Holder { pid: event.pid, comm: event.comm.clone(), unit: None }, |it| {
            Holder::from(&**it)
        });
        let Departures { releases, binders } = &mut self.departures;
        match (call, port.protocol) {
            (Call::Release, _) => {
                binders.remove(&port);
                releases.retain(|it| it.port != port);
                releases.truncate(MAX_RELEASES - 1);
                let container = event.container.clone();
                releases.push_front(Release {
                    port,
                    time: event.time,
                    process,
                    container,
                    exit_status: event.exit_status,
                });
            }
            (Call::Listen, _) | (Call::Bind, Protocol::Udp)
                if binders.len() < MAX_BINDERS && event.pid != 0 =>
            {
                binders.insert(port, Binder { process, time: event.time, has_gone: false });
            }
            _ => {}
        }
    }

    /// The process that made this socket listen, if it has exited.
    pub fn departed_binder(&self, claim: &Claim) -> Option<&Holder> {
        let binder = self.departures.binders.get(&claim.resource.ports().first_port())?;
        (binder.has_gone && claim.is_socket()).then_some(&binder.process)
    }

    pub fn last_holder(&self, is_asked: impl Fn(Port) -> bool + Copy) -> Option<LastHolder> {
        let at = |time: Time| self.look.started.at(time).timestamp();
        let had_it = |run: &&Run| run.ever_published_ports().any(|ports| ports.each().any(is_asked));
        let runs = self.runs.iter().map(|(_, run)| run).filter(had_it);
        let died = runs.filter_map(|run| Some((run.witnessed_death()?, run))).max_by_key(|(time, _)| *time);
        let mut exited =
            self.unserved().filter(|it| is_asked(it.wanted.port())).filter_map(|it| match it.fate {
                Fate::Exited(status) => Some((self.time_of(it)?, &it.container, status)),
                _ => None,
            });
        let of_container = match died {
            Some((time, run)) => {
                let told = exited.find(|(_, owner, _)| owner.id == run.owner.id).map(|(.., status)| status);
                Some((time, &run.owner, run.exit_status.or(told)))
            }
            None => exited.next().map(|(time, owner, status)| (time, owner, Some(status))),
        };
        let release = self.departures.releases.iter().find(|it| is_asked(it.port));
        let is_teardown = |release: &Release, died: Time| {
            release.time < died + TEARDOWN && profiles::may_hold_for_a_container(&release.process.comm)
        };
        match (release, of_container) {
            (Some(it), died) if died.is_none_or(|(time, ..)| time < it.time && !is_teardown(it, time)) => {
                Some(LastHolder {
                    owner: it.container.as_ref().map(|container| self.identify(container)),
                    process: Some(it.process.clone()),
                    until: at(it.time),
                    exit_status: it.exit_status,
                })
            }
            (_, died) => died.map(|(time, owner, exit_status)| LastHolder {
                owner: Some(owner.clone()),
                process: None,
                until: at(time),
                exit_status,
            }),
        }
    }
}
