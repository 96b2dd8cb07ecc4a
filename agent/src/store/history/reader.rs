//! Reads the history's files into a timeline. It needs no agent.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, BufReader, Read};
use std::ops::RangeInclusive;
use std::path::Path;

use super::clock_steps::{Corrections, step};
use super::v1::{FORMAT, Line, Record};
use super::writer;
use crate::model::{
    HistoryEvent, PortRange, SCHEMA, Span, Subject, Timeline, TimelineEntry, Timestamp, text,
};
use crate::store::private_files::private;

const MAX_LINE_BYTES: u64 = 1 << 20;

/// Which part of the history is wanted. Times are milliseconds since 1970.
pub struct Selection {
    pub subject: Option<Subject>,
    pub times: RangeInclusive<u64>,
}

type Key = (u64, HistoryEvent, u64);

#[derive(Default)]
struct Reader {
    /// With whether it ended in a gap.
    records: BTreeMap<Key, (Record, bool)>,
    open: BTreeSet<Key>,
    /// What was open before this chapter, by first port. It has ended unless the chapter has it again.
    before: BTreeMap<Option<PortRange>, Vec<Key>>,
    /// A holding gets a new id and start from each agent. This leads from those to the first.
    continued: BTreeMap<Key, Key>,
    /// The leaks and broken ports that are open. Their starts move with the clock.
    lasting: BTreeMap<(PortRange, Option<String>), Key>,
    corrections: Corrections,
    /// What is added to this chapter's times.
    correction: i64,
    booted: Option<i64>,
    /// The clock has been set in this boot.
    has_stepped: bool,
    boot: String,
    begins: Option<u64>,
    last_seen: Option<u64>,
}

pub fn read(directory: &Path, node: &str, selection: &Selection) -> io::Result<Timeline> {
    let (mut reader, mut unreadable) = (Reader::default(), Vec::new());
    let files = writer::list(directory)?;
    for (.., path) in files.iter().filter(|(_, format, _)| *format == FORMAT) {
        // What goes wrong here does so again below.
        let _ = private().read(true).open(path).and_then(|file| reader.survey(file));
    }
    for (_, format, path) in files {
        let damaged = match format {
            FORMAT => private().read(true).open(&path).and_then(|file| reader.read_file(file, selection)),
            _ => Err(io::Error::other(format!("it is from a newer portleak (format {format})"))),
        };
        match damaged {
            Ok(0) => {}
            Ok(lines) => unreadable.push(format!(
                "{}: {} cut short or damaged",
                path.display(),
                text::count(lines, "line")
            )),
            // The agent has just deleted it.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => unreadable.push(format!("{}: {error}", path.display())),
        }
    }
    let time = Timestamp::from_unix_millis;
    let entry = |(record, ended_unseen): (Record, bool)| TimelineEntry {
        event: record.event,
        since: time(record.from),
        until: record.to.map(time),
        ended_unseen,
        protocol: record.ports().map(|ports| ports.protocol),
        port: record.ports().map(|ports| ports.first),
        range: record.ports().and_then(Span::of),
        address: record.address,
        r#type: record.r#type,
        owner: record.owner,
        process: record.process,
        count: record.count,
        detail: record.detail,
        cause: record.reach.as_ref().and_then(|it| it.cause),
        rule: record.reach.as_ref().and_then(|it| it.rule.clone()),
        program: record.reach.and_then(|it| it.program),
    };
    let gaps: Vec<Record> = reader
        .records
        .values()
        .filter(|(it, _)| it.event == HistoryEvent::Gap && it.count.is_none())
        .map(|(it, _)| it.clone())
        .collect();
    // What ended in a gap may have lasted to the gap's end.
    let latest_end = |(record, ended_unseen): &(Record, bool)| {
        gaps.iter().find(|gap| *ended_unseen && Some(gap.from) == record.to).map_or(record.to, |gap| gap.to)
    };
    let records = reader.records.into_values().filter(|it| selection.has_times(it.0.from, latest_end(it)));
    Ok(Timeline {
        schema: SCHEMA,
        node: node.to_owned(),
        begins: reader.begins.map(time),
        ends: reader.last_seen.map(time),
        entries: records.map(entry).collect(),
        unreadable,
    })
}

impl Selection {
    fn has_times(&self, from: u64, to: Option<u64>) -> bool {
        from <= *self.times.end() && to.is_none_or(|to| to >= *self.times.start())
    }

    fn has_subject(&self, record: &Record) -> bool {
        let (Some(subject), Some(ports)) = (&self.subject, record.ports()) else { return true };
        match (subject.patterns(), record.address) {
            (patterns @ [_, ..], Some(address)) => {
                patterns.iter().any(|pattern| pattern.is_taken_by(ports, address))
            }
            _ => subject.is_about(ports, record.owner.as_ref()),
        }
    }
}

impl Reader {
    fn survey(&mut self, file: impl Read) -> io::Result<()> {
        let mut file = BufReader::new(file);
        let mut line = Vec::new();
        while (&mut file).take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
            if line.starts_with(br#"{"chapter""#)
                && let Ok(Line::Chapter { boot, booted: Some(booted), .. }) = serde_json::from_slice(&line)
            {
                self.corrections.survey(boot, booted);
            }
            line.clear();
        }
        Ok(())
    }

    /// Returns how many lines it could not read.
    fn read_file(&mut self, file: impl Read, selection: &Selection) -> io::Result<usize> {
        let (mut file, mut line, mut damaged) = (BufReader::new(file), Vec::new(), 0);
        while (&mut file).take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
            match serde_json::from_slice(&line) {
                Ok(Line::Chapter { at, boot, gap, booted }) => {
                    self.follow_clock(&boot, gap, booted);
                    self.begin_chapter(at.saturating_add_signed(self.correction), boot, gap);
                }
                Ok(Line::Seen(at)) => {
                    self.last_seen = Some(at.saturating_add_signed(self.correction));
                    self.before.clear();
                }
                Ok(Line::Record(record)) if selection.has_subject(&record) => {
                    self.add(record.moved_by(self.correction), selection);
                }
                Ok(Line::Record(_)) => {}
                // The last line may be being written.
                Err(_) => damaged += usize::from(line.ends_with(b"\n")),
            }
            line.clear();
        }
        Ok(damaged)
    }

    fn follow_clock(&mut self, boot: &str, has_gap: bool, booted: Option<i64>) {
        let is_same_boot = self.boot == boot;
        let is_step = self.booted.zip(booted).is_some_and(|(before, after)| step(before, after) != 0);
        self.has_stepped = is_same_boot && (self.has_stepped || is_step);
        if !is_same_boot || (has_gap && !is_step) {
            self.lasting.clear();
        }
        self.booted = booted;
        self.correction = booted.map_or(0, |booted| self.corrections.next(boot, booted));
    }

    /// The key under which a leak or a broken port began.
    fn first_key(&mut self, record: &Record, own: Key) -> Key {
        let identity = match (record.event, record.ports()) {
            (HistoryEvent::Leak, Some(ports)) => (ports, None),
            (HistoryEvent::Broken, Some(ports)) => (ports, record.detail.clone()),
            _ => return own,
        };
        let first = self.lasting.remove(&identity).filter(|_| self.has_stepped).unwrap_or(own);
        self.continued.extend((first != own).then_some((own, first)));
        let first = self.continued.get(&own).copied().unwrap_or(own);
        if record.to.is_none() {
            self.lasting.insert(identity, first);
        }
        first
    }

    fn begin_chapter(&mut self, at: u64, boot: String, has_gap: bool) {
        let (end, is_same_boot) = (self.last_seen.filter(|_| has_gap).unwrap_or(at), self.boot == boot);
        self.before.clear();
        for key in std::mem::take(&mut self.open) {
            let Some((record, ended_unseen)) = self.records.get_mut(&key) else { continue };
            record.to = Some(end.max(record.from));
            *ended_unseen = has_gap;
            if is_same_boot {
                self.before.entry(record.ports()).or_default().push(key);
            }
        }
        if has_gap && self.begins.is_some() {
            let detail = (!is_same_boot).then(|| "reboot".to_owned());
            let gap =
                Record { to: Some(at.max(end)), detail, ..Record::new(0, HistoryEvent::Gap, end, None) };
            self.records.insert((end, gap.event, at), (gap, false));
        }
        self.begins = self.begins.or(Some(at));
        self.boot = boot;
    }

    fn add(&mut self, record: Record, selection: &Selection) {
        let own = (record.from, record.event, record.id);
        let is_same = |key: &&Key| {
            let who = |it: &Record| {
                (
                    it.owner.as_ref().map(|owner| owner.id.clone()),
                    it.process.as_ref().map(|process| process.pid),
                )
            };
            self.records.get(key).is_some_and(|(old, _)| {
                (old.event, old.address, old.r#type, &old.detail, who(old))
                    == (record.event, record.address, record.r#type, &record.detail, who(&record))
            })
        };
        let earlier = self.before.get(&record.ports()).and_then(|keys| keys.iter().find(is_same)).copied();
        self.continued.extend(
            earlier
                .filter(|earlier| *earlier != own && record.event == HistoryEvent::Held)
                .map(|earlier| (own, earlier)),
        );
        let key = self.continued.get(&own).copied().unwrap_or(own);
        let key = self.first_key(&record, key);
        // A chapter without `booted` may have had its clock set back.
        let record = Record { to: record.to.map(|to| to.max(key.0)), ..record };
        match record.to {
            None => self.open.insert(key),
            Some(_) => self.open.remove(&key),
        };
        match record.to.is_none() || selection.has_times(key.0, record.to) {
            true => self.records.insert(key, (Record { from: key.0, ..record }, false)),
            false => self.records.remove(&key),
        };
    }
}
