//! What `history` prints.

use std::net::SocketAddr;

use chrono::TimeZone;

use crate::model::text::count;
use crate::model::{HistoryEvent, Holder, Port, Span, Timeline, TimelineEntry, Timestamp};
use crate::report::claim_types::held_through;
use crate::report::screen::{Screen, Tone};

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
            let process = row.iter().find_map(|entry| entry.process.as_ref().map(name));
            let through = process.unwrap_or_else(|| held_through(row[0].r#type, detail));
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
        HistoryEvent::Reach => {
            let TimelineEntry { cause, rule, program, .. } = row[0];
            let rule = rule.as_ref().map(|it| {
                let verb = if cause.is_some() { "By" } else { "No longer by" };
                format!(". {verb} `{}` in {} {}", it.text, it.table, it.chain)
            });
            let program = program.as_ref().map(|name| format!(". The rules were changed by {name}"));
            let what = format!("{detail}{}{}", rule.unwrap_or_default(), program.unwrap_or_default());
            if cause.is_some() { (Tone::Bad, "cut off", what) } else { (Tone::Good, "reached", what) }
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
