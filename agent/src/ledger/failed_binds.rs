//! Binds that failed with EADDRINUSE, and starts that an engine refused: who wanted the port, and who had it.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use super::Ledger;
use crate::ledger::state::{Claim, ClaimKey, LedgerChange, Resource};
use crate::model::{
    Blocker, Change, Conflict, EngineReport, Event, FailedBind, Fate, Happening, Holder, Owner, Port,
    Runtime, State, Time, Timestamp, Unserved, socket_covers,
};

/// One record counts all the tries of one program on one address and port.
const MAX_RECORDS: usize = 256;

struct Record {
    port: Port,
    address: IpAddr,
    time: Time,
    pid: u32,
    comm: String,
    container: Option<Owner>,
    refused_by: Option<Runtime>,
    count: u64,
    /// Tries that wait for a look to show what refused them.
    unblamed: u64,
    blocker: Option<(ClaimKey, Blocker)>,
}

/// The newest first.
#[derive(Default)]
pub struct FailedBinds {
    refused: VecDeque<Record>,
    /// Those that no claim has refused, with the last one's pid and time.
    others: VecDeque<(FailedBind, u32, Time)>,
}

impl FailedBinds {
    pub fn note_other(&mut self, failure: FailedBind, event: &Event) {
        self.others.retain(|(known, ..)| *known != failure);
        self.others.truncate(MAX_RECORDS - 1);
        self.others.push_front((failure, event.pid, event.time));
    }

    /// The containers that have failed on a claim since its owner died, and when each last did.
    pub fn refused_by<'a>(&'a self, claim: &'a Claim) -> impl Iterator<Item = (&'a Owner, Time)> {
        let records = self.refused.iter().filter(|record| {
            claim.blocked_a_bind
                && claim.resource.ports().contains(record.port)
                && Some(record.time) >= claim.suspect_since
        });
        records.filter_map(|record| Some((record.container.as_ref()?, record.time)))
    }
}

/// Turns the binds that a claim has refused into a change, once it is known what the claim is.
pub fn count_binds(claim: &mut Claim, by_leak: bool) -> Option<LedgerChange> {
    let count = std::mem::take(&mut claim.uncounted_binds);
    (count > 0).then_some(Change::BindsRefused { protocol: claim.resource.ports().protocol, by_leak, count })
}

impl Ledger {
    pub(super) fn take_refused_bind(&mut self, event: &Event, now: Time, changes: &mut Vec<LedgerChange>) {
        let (Some(port), Happening::Socket { address, .. }) = (event.port(), event.happening) else { return };
        let records = &mut self.failed_binds.refused;
        let known = records.iter().position(|record| {
            (record.port, record.address, &record.comm, &record.container)
                == (port, address.ip(), &event.comm, &event.container)
        });
        let mut record = known.and_then(|index| records.remove(index)).unwrap_or_else(|| Record {
            port,
            address: address.ip(),
            time: event.time,
            pid: event.pid,
            comm: event.comm.clone(),
            container: event.container.clone(),
            refused_by: None,
            count: 0,
            unblamed: 0,
            blocker: None,
        });
        record.time = event.time;
        record.pid = event.pid;
        record.count += 1;
        record.unblamed += 1;
        // The release of a dead container's socket wakes us, so what we know of one is current.
        if self.blocking_claim(&record).is_some_and(|claim| claim.attribution.ownership.is_dead()) {
            self.blame(&mut record, changes);
        } else {
            record.blocker = self.blocking_claim(&record).map(|claim| self.describe_blocker(claim));
            self.schedule.look_for_conflict(now);
        }
        self.failed_binds.refused.push_front(record);
        if self.failed_binds.refused.len() > MAX_RECORDS
            && let Some(mut oldest) = self.failed_binds.refused.pop_back()
        {
            self.blame(&mut oldest, changes);
        }
    }

    pub(super) fn take_refused_starts(&mut self, report: &EngineReport, changes: &mut Vec<LedgerChange>) {
        let Some(daemon) = &report.docker else { return };
        let refused =
            report.unserved.iter().flatten().filter(|it| matches!(it.fate, Fate::InUse | Fate::AskedTwice));
        for start @ Unserved { container, wanted, .. } in refused {
            let Some(time) = self.time_of(start) else { continue };
            let is_its = |record: &Record| {
                record.refused_by.is_some()
                    && record.port == wanted.port()
                    && record.container.as_ref().is_some_and(|it| it.id == container.id)
            };
            // The clocks' difference moves a little.
            if self
                .failed_binds
                .refused
                .iter()
                .any(|it| is_its(it) && time < it.time + Duration::from_secs(1))
            {
                continue;
            }
            self.failed_binds.refused.retain(|record| !is_its(record));
            let was_there = |claim: &&Claim| {
                (claim.is_socket() || claim.attribution.engine == container.runtime)
                    && self.run_of(claim).is_none_or(|run| run.born <= time + Duration::from_secs(1))
            };
            let blocker = self.claims_on(wanted.port()).filter(was_there).max_by_key(|claim| claim.gravity());
            let blocker = blocker.map(|claim| self.describe_blocker(claim));
            if let Some(claim) = blocker.as_ref().and_then(|(key, _)| self.claims.get_mut(key)) {
                claim.blocked_a_bind |= claim.attribution.ownership.is_dead();
            }
            let record = Record {
                port: wanted.port(),
                address: wanted.host.ip(),
                time,
                pid: daemon.pid,
                comm: "dockerd".to_owned(),
                container: Some(container.clone()),
                refused_by: container.runtime,
                count: 1,
                unblamed: 0,
                blocker,
            };
            let time_told = Timestamp::from_unix_millis(start.unix_millis);
            changes
                .push(Change::StartRefused(Box::new(Conflict { time: time_told, ..self.conflict(&record) })));
            let records = &mut self.failed_binds.refused;
            records.insert(records.partition_point(|newer| newer.time > time), record);
            records.truncate(MAX_RECORDS);
        }
    }

    pub(super) fn blame_failed_binds(&mut self, changes: &mut Vec<LedgerChange>) {
        let mut records = std::mem::take(&mut self.failed_binds.refused);
        for record in &mut records {
            if record.unblamed > 0 {
                self.blame(record, changes);
            } else if let Some((key, _)) = &record.blocker
                && let Some(claim) = self.claim(key).filter(|claim| claim.blocked_a_bind)
            {
                record.blocker = Some(self.describe_blocker(claim));
            }
        }
        self.failed_binds.refused = records;
    }

    fn blame(&mut self, record: &mut Record, changes: &mut Vec<LedgerChange>) {
        let count = std::mem::take(&mut record.unblamed);
        if count == 0 {
            return;
        }
        if let Some(claim) = self.blocking_claim(record) {
            record.blocker = Some(self.describe_blocker(claim));
        }
        let claim = record.blocker.as_ref().and_then(|(key, _)| self.claims.get_mut(key));
        let Some(claim) = claim.filter(|claim| {
            claim.suspect_since.is_some_and(|since| since <= record.time || claim.first_seen >= record.time)
        }) else {
            return changes.push(Change::BindsRefused {
                protocol: record.port.protocol,
                by_leak: false,
                count,
            });
        };
        claim.blocked_a_bind = true;
        claim.uncounted_binds += count;
        if claim.state != State::Releasing {
            changes.extend(count_binds(claim, claim.is_leaked()));
        }
    }

    /// Of the sockets in a bind's way, the one that most deserves the blame.
    fn blocking_claim(&self, record: &Record) -> Option<&Claim> {
        let in_the_way = |claim: &&Claim| match &claim.resource {
            Resource::Socket(socket) => {
                let bound = socket.address.ip();
                (socket_covers(bound, record.address) || socket_covers(record.address, bound))
                    && claim.released_at.is_none_or(|released| released > record.time)
            }
            _ => false,
        };
        let same_family = |claim: &Claim| claim.resource.address().is_ipv4() == record.address.is_ipv4();
        self.claims_on(record.port).filter(in_the_way).max_by_key(|claim| (same_family(claim), claim.state))
    }

    fn describe_blocker(&self, claim: &Claim) -> (ClaimKey, Blocker) {
        let holders = claim.resource.holders().iter().take(8).map(|holder| Holder::from(&**holder)).collect();
        (
            claim.resource.key(),
            Blocker { holders, owner: self.owner_of(claim).cloned(), leak: claim.is_leaked() },
        )
    }

    /// The binds that were not allowed, or were refused in another network namespace: who tried, and how long ago.
    pub fn other_failed_binds(&self) -> impl Iterator<Item = (&FailedBind, u32, Duration)> {
        self.failed_binds
            .others
            .iter()
            .map(|(failure, pid, time)| (failure, *pid, self.look.started.time.since(*time)))
    }

    pub fn failed_binds(&self, is_wanted: impl Fn(Port, Option<&Owner>) -> bool) -> Vec<Conflict> {
        let all = self.failed_binds.refused.iter().map(|record| self.conflict(record));
        all.filter(|it| is_wanted(Port { number: it.port, protocol: it.protocol }, it.container.as_ref()))
            .collect()
    }

    fn conflict(&self, record: &Record) -> Conflict {
        Conflict {
            protocol: record.port.protocol,
            port: record.port.number,
            address: record.address,
            time: self.look.started.at(record.time).timestamp(),
            count: record.count,
            pid: record.pid,
            comm: record.comm.clone(),
            container: record.container.as_ref().map(|container| self.identify(container)),
            refused_by: record.refused_by,
            blocker: record.blocker.as_ref().map(|(_, blocker)| blocker.clone()),
        }
    }
}
