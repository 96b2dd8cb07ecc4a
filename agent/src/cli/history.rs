//! `portleak history`

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use chrono::{Local, TimeZone};

use super::screen::{self, Screen, Tone};
use super::{Exit, agent_socket, args, times};
use crate::model::text::count;
use crate::model::{
    Answer, ClaimType, HistoryEvent, Holder, Port, Query, Span, Timeline, TimelineEntry, Timestamp,
};
use crate::serve::control::Request;
use crate::settings::Settings;
use crate::store::history::reader::{self, Selection};

/// The files are read as they are if the agent takes longer to bring them up to date.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_ROWS: usize = 40;

pub fn run(settings: &Settings, args: args::History) -> Result<Exit> {
    let now = Local::now();
    let time = |text: &Option<String>| {
        text.as_deref().map(|text| times::parse(text, &now)).transpose().map_err(|problem| anyhow!(problem))
    };
    let (since, at) = (time(&args.since)?, time(&args.at)?);
    let (most, since) = since.map_or((MAX_ROWS, 0), |since| (usize::MAX, *since.start()));
    let subject = (!args.subject.is_empty()).then(|| args::subject(&args.subject)).transpose()?;
    let selection = Selection { subject, times: at.unwrap_or(since..=u64::MAX) };

    let answer = agent_socket::send(&settings.state_dir, &Request::Ask(Query::History), Some(PATIENCE))
        .and_then(|mut reply| reply.next());
    let agents =
        if let Ok(Answer::History(directory)) = answer { directory.map(PathBuf::from) } else { None };
    let own = settings.history.as_ref().map(|history| history.directory.clone());
    let is_kept = agents.is_some();
    let directory = agents
        .filter(|_| settings.is_default("history_dir"))
        .or(own)
        .context("the history is switched off; set history_dir")?;
    let mut timeline = reader::read(&directory, &settings.node_name, &selection).map_err(|error| {
        let next = if error.kind() == ErrorKind::PermissionDenied {
            "use sudo"
        } else {
            "only an agent keeps one, and `portleak doctor` says whether it can"
        };
        anyhow!("cannot read a history in {}: {error}; {next}", directory.display())
    })?;
    if !is_kept {
        end_at_last_record(&mut timeline);
    }
    let title = selection.subject.map_or("every port".to_owned(), |subject| subject.to_string());
    screen::print_as(args.output, &timeline, |screen, timeline| {
        show(screen, timeline, &title, most, &Local)
    })?;
    Ok(Exit::Fine)
}

/// With no agent, nothing is known to last.
fn end_at_last_record(timeline: &mut Timeline) {
    for entry in timeline.entries.iter_mut().filter(|entry| entry.until.is_none()) {
        (entry.until, entry.ended_unseen) = (timeline.ends, true);
    }
}

/// A container's proxies and rules on one port are one row, and so is a storm that goes on.
fn rows(entries: &[TimelineEntry]) -> Vec<Vec<&TimelineEntry>> {
    let mut rows: Vec<Vec<&TimelineEntry>> = Vec::new();
    for entry in entries {
        let is_near = |a: Option<Timestamp>, b: Option<Timestamp>| match (a, b) {
            (Some(a), Some(b)) => a.unix_seconds().abs_diff(b.unix_seconds()) <= 30,
            _ => a == b,
        };
        let who = |it: &TimelineEntry| {
            it.owner
                .as_ref()
                .map(|owner| owner.id.clone())
                .ok_or(it.process.as_ref().map(|process| process.pid))
        };
        let joins = |row: &&mut Vec<&TimelineEntry>| {
            let (first, last) = (row[0], row[row.len() - 1]);
            let is_another_part =
                row.iter().all(|it| (it.address, it.r#type) != (entry.address, entry.r#type));
            match (first.event, entry.event) {
                (HistoryEvent::Storm, HistoryEvent::Storm) => is_near(last.until, Some(entry.since)),
                (HistoryEvent::Held, HistoryEvent::Held) => {
                    (first.port, first.protocol, who(first)) == (entry.port, entry.protocol, who(entry))
                        && is_another_part
                        && is_near(Some(first.since), Some(entry.since))
                        && is_near(first.until, entry.until)
                }
                _ => false,
            }
        };
        match rows.iter_mut().rev().take(16).find(joins) {
            Some(row) => row.push(entry),
            None => rows.push(vec![entry]),
        }
    }
    rows
}

pub fn show<Zone: TimeZone<Offset: std::fmt::Display>>(
    screen: &mut Screen,
    timeline: &Timeline,
    title: &str,
    most: usize,
    zone: &Zone,
) {
    let local = |time: Timestamp, format: &str| {
        zone.timestamp_opt(time.unix_seconds().cast_signed(), 0)
            .single()
            .map(|time| time.format(format).to_string())
            .unwrap_or_default()
    };
    let (node, rows) = (&timeline.node, rows(&timeline.entries));
    let reach = timeline
        .begins
        .map(|begins| format!(" The history goes back to {}.", local(begins, "%F %T %:z")))
        .unwrap_or_default();
    match rows.iter().any(|row| row[0].port.is_some()) {
        true => screen.paragraph(Tone::Strong, &format!("History of {title} on {node}.{reach}")),
        false => screen.paragraph(
            Tone::Strong,
            &format!("Nothing is recorded of {title} on {node} for that time.{reach}"),
        ),
    }
    let (left_out, mut day) = (rows.len().saturating_sub(most), String::new());
    if left_out > 0 {
        screen.paragraph(
            Tone::Plain,
            &format!("{} left out; --since shows them.", count(left_out, "earlier row")),
        );
    }
    for row in &rows[left_out..] {
        let first = row[0];
        if day != local(first.since, "%F") {
            day = local(first.since, "%F");
            screen.blank();
            screen.paragraph(Tone::Strong, &day);
        }
        let end = row.iter().map(|entry| entry.until).reduce(|a, b| Some(a?.max(b?))).flatten();
        let until = match end {
            None => "to now".to_owned(),
            Some(end) if end == first.since && first.event != HistoryEvent::Held => String::new(),
            Some(end) => format!(
                "to {}{}",
                local(end, if local(end, "%F") == day { "%T" } else { "%m-%d %R" }),
                if first.ended_unseen { "+" } else { "" }
            ),
        };
        let ports = first
            .port
            .zip(first.protocol)
            .map(|(number, protocol)| Span::ports(first.range, Port { number, protocol }));
        let (tone, event, what) = describe(row);
        let (since, ports) =
            (local(first.since, "%T"), ports.map(|ports| ports.to_string()).unwrap_or_default());
        let columns = [
            (Tone::Plain, &*since, 9),
            (Tone::Plain, &*until, 16),
            (Tone::Plain, &*ports, 11.max(ports.len() + 1)),
            (tone, event, 9),
        ];
        screen.hanging(&columns, &what);
    }
    if rows[left_out..].iter().any(|row| row[0].ended_unseen) {
        screen.blank();
        screen.field("+", "It lasted at least that long. Then the agent stopped, and did not see its end.");
    }
    timeline.unreadable.iter().for_each(|what| screen.field("Unreadable", what));
}

fn describe(row: &[&TimelineEntry]) -> (Tone, &'static str, String) {
    let TimelineEntry { event, owner, process, detail, count: times, .. } = row[0];
    let name = |process: &Holder| {
        format!(
            "{} {}{}",
            process.comm,
            process.pid,
            process.unit.as_ref().map(|unit| format!(" ({unit})")).unwrap_or_default()
        )
    };
    let (detail, by) = (
        detail.as_deref().unwrap_or_default(),
        owner.as_ref().map(|owner| format!(" by {owner}")).unwrap_or_default(),
    );
    let place = |entry: &TimelineEntry| {
        entry
            .address
            .filter(|address| !address.is_unspecified())
            .map(|address| format!(" on {address}"))
            .unwrap_or_default()
    };
    match event {
        HistoryEvent::Held => {
            let through = row.iter().find_map(|entry| entry.process.as_ref().map(name)).unwrap_or(
                match row[0].r#type {
                    Some(ClaimType::Forward) => format!("a rule to {detail}"),
                    Some(ClaimType::Conntrack) => format!("flows to {detail}"),
                    Some(ClaimType::Reservation) => "the engine's records".to_owned(),
                    _ => "a socket without a process".to_owned(),
                },
            );
            let who = owner.as_ref().map_or(through.clone(), |owner| format!("{owner}, through {through}"));
            (Tone::Plain, "held", format!("by {who}{}", place(row[0])))
        }
        HistoryEvent::FailedBind => {
            let of = owner.as_ref().map(|owner| format!(" of {owner}")).unwrap_or_default();
            let wanted = SocketAddr::new(row[0].address.unwrap_or([0; 4].into()), row[0].port.unwrap_or(0));
            let (who, times) =
                (process.as_ref().map(name).unwrap_or_default(), count(times.unwrap_or(1) as usize, "time"));
            (Tone::Warning, "refused", format!("{who}{of} failed to bind {wanted} {times}: {detail}"))
        }
        HistoryEvent::Leak => (Tone::Bad, "leaked", format!("as {detail}{}", by.replacen(" by", ", by", 1))),
        HistoryEvent::Broken => {
            (Tone::Bad, "broken", format!("as {detail}{}", by.replacen(" by", ", for", 1)))
        }
        HistoryEvent::Reclaim => (Tone::Good, "reclaim", detail.to_owned()),
        HistoryEvent::Storm => {
            let events = row.iter().filter_map(|entry| entry.count).fold(0, u64::saturating_add);
            (
                Tone::Plain,
                "storm",
                format!("{} came too fast to be recorded", count(events as usize, "socket event")),
            )
        }
        HistoryEvent::Gap if let Some(left_out) = times => {
            let holdings = count(*left_out as usize, "holding");
            (Tone::Warning, "gap", format!("no room to record up to {holdings}, mostly of {detail}"))
        }
        HistoryEvent::Gap if detail.is_empty() => (Tone::Warning, "gap", "nothing was recorded".to_owned()),
        HistoryEvent::Gap => {
            (Tone::Warning, "gap", "nothing was recorded, and the machine was rebooted".to_owned())
        }
    }
}
