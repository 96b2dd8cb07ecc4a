//! Gathers what happens, and makes it into batches of lines. It has no clock, and writes no file.

use std::time::Duration;

use super::Retention;
use super::clock_steps::{booted, step};
use super::failures::Failures;
use super::holdings::Holdings;
use super::v1::{Line, Reach, Record};
use crate::model::{
    BrokenPort, Change, Conflict, Event, HistoryEvent, Holder, Leak, Moment, Owner, Port, PortRange,
    ReachChange, Time, Timestamp,
};
use crate::report::Reporter;
use crate::report::automatic::act_as_record;
use crate::report::path::headline::new_fate;
use crate::report::words::REFUSED_BY_ENGINE;

/// Events that come together share a write.
const DELAY: Duration = Duration::from_secs(1);
/// While things keep happening, writes are this far apart.
const REST: Duration = Duration::from_secs(5);
/// After a crash, the gap seems to begin at most this much too early.
pub const HEARTBEAT: Duration = Duration::from_secs(10 * 60);
const MAX_WAITING: usize = 4096;

pub struct Batch {
    pub begins_chapter: bool,
    pub lines: Vec<u8>,
    /// The line to put first if what came before has been lost.
    pub gap: Vec<u8>,
}

#[derive(Default)]
pub struct Recorder {
    boot: String,
    chapter_bytes: u64,
    chapter_age: Duration,
    holdings: Holdings,
    failures: Failures,
    waiting: Vec<Record>,
    /// Binds that were too many to record: how many, and since when.
    storm: Option<(u64, u64)>,
    last_id: u64,
    /// Its start and its size. There is none at first, and after a loss.
    chapter: Option<(Time, u64)>,
    must_end_chapter: bool,
    /// All times are kept by the wall clock as it first was, so that setting it disorders nothing.
    first_clock: Option<Moment>,
    /// How far the clock has been set since. It is added as lines are made.
    step: i64,
    last_batch: Time,
    due: Option<Time>,
}

/// A leak has the same id and start after a restart of the agent.
fn lasting(
    event: HistoryEvent,
    ports: PortRange,
    since: Timestamp,
    owner: Option<&Owner>,
    kind: &str,
) -> Record {
    let id = u64::from(ports.first) << 8 | u64::from(ports.protocol.number());
    Record {
        owner: owner.cloned(),
        detail: Some(kind.to_owned()),
        ..Record::new(id, event, since.unix_millis(), Some(ports))
    }
}

fn of_leak(leak: &Leak) -> Record {
    let process = leak.claims.iter().find_map(|claim| claim.holders.first()).cloned();
    Record {
        process,
        ..lasting(HistoryEvent::Leak, leak.ports(), leak.since, leak.owner.as_ref(), leak.kind.name())
    }
}

fn of_broken(broken: &BrokenPort) -> Record {
    lasting(HistoryEvent::Broken, broken.ports(), broken.since, Some(&broken.owner), broken.kind.name())
}

/// An agent that starts anew finds it again, and gives it the same id.
fn of_refused_start(conflict: &Conflict) -> Record {
    let ports = PortRange::new(conflict.protocol, conflict.port, conflict.port);
    let record = lasting(
        HistoryEvent::FailedBind,
        ports,
        conflict.time,
        conflict.container.as_ref(),
        REFUSED_BY_ENGINE,
    );
    Record {
        to: Some(record.from),
        address: Some(conflict.address),
        process: Some(Holder { pid: conflict.pid, comm: conflict.comm.clone(), unit: None }),
        count: Some(1),
        ..record
    }
}

fn write(lines: &mut Vec<u8>, line: &Line) {
    if serde_json::to_writer(&mut *lines, line).is_ok() {
        lines.push(b'\n');
    }
}

impl Recorder {
    pub fn new(boot: String, retention: &Retention) -> Self {
        Self {
            boot,
            chapter_bytes: retention.file_bytes(),
            chapter_age: retention.file_age(),
            ..Self::default()
        }
    }

    fn steady(&mut self, moment: Moment) -> Moment {
        self.first_clock.get_or_insert(moment).at(moment.time)
    }

    /// What to add to a time that the ledger gives as of this look.
    fn step_back_from(&mut self, look: Moment) -> i64 {
        step(booted(look), booted(self.steady(look)))
    }

    fn write_soon(&mut self, now: Time) {
        self.due.get_or_insert((now + DELAY).max(self.last_batch + REST));
    }

    pub fn next_due(&self) -> Time {
        self.due.unwrap_or(self.last_batch + HEARTBEAT)
    }

    /// Says whether a port has changed hands.
    pub fn take_event(&mut self, event: &Event, now: Moment) -> bool {
        let now = self.steady(now);
        let Some(has_changed) = self.holdings.take_event(event, now) else {
            self.note_storm(1, now);
            return false;
        };
        match event.failure().map(|failure| self.failures.add(failure, event.pid, now.at(event.time))) {
            Some(false) => self.note_storm(1, now),
            None if !has_changed => {}
            _ => self.write_soon(now.time),
        }
        has_changed
    }

    pub fn note_storm(&mut self, binds: u64, now: Moment) {
        let now = self.steady(now);
        self.storm.get_or_insert((0, now.unix_millis)).0 += binds;
        self.write_soon(now.time);
    }

    /// To be called when the ledger's claims have changed.
    pub fn take_look(&mut self, reporter: Reporter, look: Moment) {
        let look = self.steady(look);
        self.holdings.take_look(reporter, look);
        self.write_soon(look.time);
    }

    pub fn take_change(&mut self, change: &Change, look: Moment, now: Moment) {
        let to = Some(self.steady(now).unix_millis);
        let back = self.step_back_from(look);
        let record = match change {
            Change::LeakStarted(leak) | Change::LeakWorsened(leak, _) => of_leak(leak).moved_by(back),
            Change::LeakEnded(leak) => Record { to, ..of_leak(leak).moved_by(back) },
            Change::PortBroke(broken) => of_broken(broken).moved_by(back),
            Change::PortRecovered(broken) => Record { to, ..of_broken(broken).moved_by(back) },
            Change::Reach(change) => self.of_reach(change, now),
            Change::StartRefused(conflict) => of_refused_start(conflict).moved_by(back),
            Change::AutoReclaim(reclaim) => {
                let what = act_as_record(&reclaim.act);
                return self.note_reclaim(reclaim.leak.ports(), reclaim.leak.owner.clone(), what, now);
            }
            Change::Died { .. } | Change::Released { .. } | Change::BindsRefused { .. } => return,
        };
        self.add(record, now);
    }

    fn of_reach(&mut self, change: &ReachChange, now: Moment) -> Record {
        let ReachChange { time, owner, path, rule, program } = change.clone();
        let at = self.steady(now.at(time)).unix_millis;
        let port = Port { number: path.port, protocol: path.protocol };
        let cause = path.cause.filter(|_| path.outcome.is_failure());
        self.last_id += 1;
        Record {
            to: Some(at),
            owner,
            address: Some(path.to),
            detail: Some(new_fate(&path)),
            reach: Some(Box::new(Reach { cause, rule, program })),
            ..Record::new(self.last_id, HistoryEvent::Reach, at, Some(port.into()))
        }
    }

    pub fn note_reclaim(&mut self, ports: PortRange, owner: Option<Owner>, what: String, now: Moment) {
        let now = self.steady(now);
        self.last_id += 1;
        let record = Record::new(self.last_id, HistoryEvent::Reclaim, now.unix_millis, Some(ports));
        self.add(Record { to: Some(now.unix_millis), owner, detail: Some(what), ..record }, now);
    }

    fn add(&mut self, record: Record, now: Moment) {
        match self.waiting.len() < MAX_WAITING {
            true => self.waiting.push(record),
            false => self.note_loss(),
        }
        self.write_soon(now.time);
    }

    /// The next batch says that something is missing, and has all that is open.
    pub fn note_loss(&mut self) {
        self.chapter = None;
        self.write_soon(self.last_batch);
    }

    /// The next batch has all that is open.
    pub fn end_chapter(&mut self) {
        self.must_end_chapter = true;
    }

    /// `look` is the start of the last look.
    pub fn batch(&mut self, reporter: Reporter, look: Moment, now: Moment) -> Batch {
        let back = self.step_back_from(look);
        let first_booted = booted(self.steady(now));
        let new_step = step(first_booted + self.step, booted(now));
        if new_step != 0 {
            self.step += new_step;
            self.failures.begin_anew();
        }
        let step = self.step;
        let now = self.steady(now);
        let at = now.unix_millis.saturating_add_signed(step);
        let is_over =
            |(began, bytes): (Time, u64)| bytes >= self.chapter_bytes || began + self.chapter_age <= now.time;
        let begins_chapter =
            std::mem::take(&mut self.must_end_chapter) || new_step != 0 || self.chapter.is_none_or(is_over);
        let heading =
            |gap| Line::Chapter { at, boot: self.boot.clone(), gap, booted: Some(first_booted + step) };
        let mut gap = Vec::new();
        write(&mut gap, &heading(true));
        let mut lines = Vec::new();
        if begins_chapter {
            write(&mut lines, &heading(self.chapter.is_none()));
        }
        let add = &mut |record: Record| write(&mut lines, &Line::Record(record.moved_by(step)));
        self.holdings.records(begins_chapter, reporter, look.time, add);
        self.failures.records(reporter, now.time, add);
        std::mem::take(&mut self.waiting).into_iter().for_each(&mut *add);
        if begins_chapter {
            reporter.open_leaks().for_each(|leak| add(of_leak(&leak).moved_by(back)));
            reporter.broken_ports().for_each(|broken| add(of_broken(&broken).moved_by(back)));
        }
        if let Some((count, from)) = self.storm.take() {
            add(Record {
                to: Some(now.unix_millis),
                count: Some(count),
                ..Record::new(0, HistoryEvent::Storm, from, None)
            });
        }
        write(&mut lines, &Line::Seen(at));
        let grown = self
            .chapter
            .filter(|_| !begins_chapter)
            .map(|(began, bytes)| (began, bytes + lines.len() as u64));
        self.chapter = grown.or(Some((now.time, 0)));
        self.last_batch = now.time;
        self.due = None;
        Batch { begins_chapter, lines, gap }
    }
}
