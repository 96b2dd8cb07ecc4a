//! The lines of `portleak watch`.

use crate::model::{
    Activity, Call, Change, Event, Happening, Moment, Owner, Port, PortRange, SCHEMA, Span, Timestamp,
    WatchLine,
};

fn line(time: Timestamp, event: Activity, port: Option<Port>, text: String) -> WatchLine {
    WatchLine {
        schema: SCHEMA,
        time,
        event,
        protocol: port.map(|port| port.protocol),
        port: port.map(|port| port.number),
        range: None,
        address: None,
        pid: None,
        comm: None,
        container: None,
        error: None,
        text,
    }
}

fn errno_name(errno: i32) -> String {
    match errno {
        libc::EADDRINUSE => "EADDRINUSE".to_owned(),
        libc::EADDRNOTAVAIL => "EADDRNOTAVAIL".to_owned(),
        libc::EACCES => "EACCES".to_owned(),
        libc::EINVAL => "EINVAL".to_owned(),
        libc::EPERM => "EPERM".to_owned(),
        other => format!("errno {other}"),
    }
}

pub fn dropped(events: u64, now: Timestamp) -> WatchLine {
    line(
        now,
        Activity::Lost,
        None,
        format!("{events} events came faster than they were read, and were dropped"),
    )
}

pub fn lost(events: u64, now: Timestamp) -> WatchLine {
    line(now, Activity::Lost, None, format!("the kernel had no room for {events} events"))
}

/// `None` for an event that is not shown.
pub fn of_event(event: &Event, container: Option<Owner>, now: Moment) -> Option<WatchLine> {
    let time = now.at(event.time).timestamp();
    let process = format!("{} {}", event.comm, event.pid);
    let mut told = match event.happening {
        Happening::CgroupFilled
        | Happening::CgroupEmptied
        | Happening::LegacyRulesReplaced
        | Happening::RefusedElsewhere { .. } => {
            return None;
        }
        Happening::Exit => line(time, Activity::Exit, None, process),
        Happening::Socket { call, protocol, address, errno } => {
            let activity = match call {
                Call::Bind => Activity::Bind,
                Call::Listen => Activity::Listen,
                Call::Release => Activity::Release,
            };
            let error = errno.map(errno_name);
            let failure = error.as_ref().map(|error| format!(" fails with {error}")).unwrap_or_default();
            let text = format!("{address}/{protocol} by {process}{failure}");
            WatchLine { address: Some(address.ip()), error, ..line(time, activity, event.port(), text) }
        }
    };
    if let Some(container) = &container {
        told.text += &format!(" ({container})");
    }
    let pid = Some(event.pid).filter(|pid| *pid != 0);
    Some(WatchLine { pid, comm: Some(event.comm.clone()), container, ..told })
}

/// With the ports that the line is about.
pub fn of_change(change: &Change, now: Timestamp) -> Option<(WatchLine, Vec<PortRange>)> {
    let (activity, ports, kind, owner) = match change {
        Change::Died { owner, ports } => return Some((death(owner, ports, now), ports.clone())),
        Change::LeakStarted(it) => (Activity::Leak, it.ports(), it.kind.name(), it.owner.as_ref()),
        Change::LeakEnded(it) => (Activity::Resolved, it.ports(), it.kind.name(), it.owner.as_ref()),
        Change::PortBroke(it) => (Activity::Broken, it.ports(), it.kind.name(), Some(&it.owner)),
        Change::PortRecovered(it) => (Activity::Recovered, it.ports(), it.kind.name(), Some(&it.owner)),
        Change::LeakWorsened(..)
        | Change::AutoReclaim(_)
        | Change::Reach(_)
        | Change::StartRefused(_)
        | Change::Released { .. }
        | Change::BindsRefused { .. } => return None,
    };
    let whose = owner.map(|owner| format!(" ({owner})")).unwrap_or_default();
    let told = line(now, activity, Some(ports.first_port()), format!("{ports} {kind}{whose}"));
    Some((WatchLine { container: owner.cloned(), range: Span::of(ports), ..told }, vec![ports]))
}

fn death(owner: &Owner, ports: &[PortRange], now: Timestamp) -> WatchLine {
    let shown: Vec<String> = ports.iter().take(4).map(PortRange::to_string).collect();
    let text = match (shown.join(", "), ports.len() - shown.len()) {
        _ if ports.is_empty() => owner.to_string(),
        (shown, 0) => format!("{owner}, which had {shown}"),
        (shown, more) => format!("{owner}, which had {shown} and {more} more"),
    };
    WatchLine { container: Some(owner.clone()), ..line(now, Activity::Death, None, text) }
}
