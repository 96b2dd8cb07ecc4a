//! What `why` prints.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::paths;
use crate::model::text::count;
use crate::model::{
    Blocker, Breakage, ClaimNote, ClaimReport, Conflict, Explanation, Holder, Leak, Owner, Path, Port,
    Remedy, Span, State, TurnedAway, UnmetPort, Verdict,
};
use crate::report::claim_types::heading;
use crate::report::path::headline::{is_unreachable, trouble};
use crate::report::screen::{Screen, Tone};
use crate::report::words::{blocked_party, were_turned_away};

/// It is meant to fit one screen. The JSON has everything.
const MAX_CLAIMS: usize = 8;
const MAX_OF_A_KIND: usize = 3;

pub fn show(screen: &mut Screen, explanation: &Explanation, notes: &[ClaimNote]) {
    let tone = match explanation.verdict {
        Verdict::Leaked => Tone::Bad,
        _ if !explanation.broken.is_empty() => Tone::Bad,
        Verdict::Releasing | Verdict::Unknown => Tone::Warning,
        Verdict::InUse if trouble(&explanation.paths).is_some() => Tone::Bad,
        Verdict::InUse => Tone::Strong,
        Verdict::Free => Tone::Good,
    };
    screen.paragraph(tone, &explanation.summary);
    screen.blank();
    paths::show(screen, explanation);
    show_turned_away(screen, &explanation.turned_away);
    show_owners(screen, &explanation.claims, notes);
    show_claims(screen, explanation, notes);
    for leak in explanation.leaks.iter().take(MAX_OF_A_KIND) {
        if let Some(container) = &leak.misroutes_to {
            screen.field(
                "Misroutes",
                &format!("traffic for {} reaches {container}, which never published it", leak.ports()),
            );
        }
    }
    let blocked: Vec<String> =
        explanation.leaks.iter().flat_map(|leak| &leak.blocked).take(MAX_CLAIMS).map(blocked_party).collect();
    if !blocked.is_empty() {
        screen.field("Blocks", &blocked.join(", "));
    }
    for connection in explanation.connections.iter().take(MAX_OF_A_KIND) {
        let rest = connection
            .seconds_left
            .map_or(format!("held by {}", holders(&connection.holders)), |left| format!("{left} s left"));
        screen.field(
            "Connection",
            &format!("{} to {}, {}, {rest}", connection.local, connection.peer, connection.state),
        );
    }
    for conflict in explanation.conflicts.iter().take(MAX_OF_A_KIND) {
        screen.field("Refused", &refused(conflict, &screen.age(conflict.time)));
    }
    for past in explanation.recent_leaks.iter().take(MAX_OF_A_KIND) {
        let owner = past.owner.as_ref().map(|owner| format!(" by {owner}")).unwrap_or_default();
        screen.field(
            "Earlier",
            &format!(
                "{} was leaked{owner} ({}), and cleared {} ago",
                Span::ports(past.range, Port { number: past.port, protocol: past.protocol }),
                past.kind.name(),
                screen.age(past.until)
            ),
        );
    }
    for leak in explanation.leaks.iter().take(MAX_OF_A_KIND) {
        show_fix(screen, leak, explanation.leaks.len() == 1);
    }
    for broken in explanation.broken.iter().take(MAX_OF_A_KIND) {
        screen.field(
            "Broken",
            &format!("{}, for {}: {}", broken.ports(), screen.age(broken.since), broken.evidence),
        );
        // The path has the fix.
        if broken.kind != Breakage::Unreachable {
            show_remedy(screen, &broken.remedy, ":", explanation.broken.len() == 1);
        }
    }
    if let Some(remedy) = explanation.remedy.as_ref().filter(|_| is_wanted(explanation)) {
        screen.field("To free it", &format!("{}:", remedy.summary));
        remedy.by_hand.iter().for_each(|command| screen.command(command));
    }
    show_kept_down(screen, &explanation.unmet, explanation.verdict == Verdict::Free);
    for note in explanation.notes.iter().take(MAX_OF_A_KIND) {
        screen.field("Note", note);
    }
    screen.blind_spots(&explanation.blind_spots);
}

/// Whoever cannot reach a port does not want its server stopped.
fn is_wanted(explanation: &Explanation) -> bool {
    let is_fine = |path: &Path| !is_unreachable(path, &explanation.paths);
    explanation.claims.is_empty()
        || !explanation.conflicts.is_empty()
        || (explanation.broken.is_empty() && explanation.paths.iter().all(is_fine))
}

pub fn show_kept_down(screen: &mut Screen, unmet: &[UnmetPort], is_free: bool) {
    for (it, command) in
        unmet.iter().filter_map(|it| Some((it, it.start_command.as_ref()?))).take(MAX_OF_A_KIND)
    {
        let when = if is_free {
            "Docker does not try again, so start it"
        } else {
            "Once the port is free, start it"
        };
        let failed = format!(
            "{}, whose start failed on {}/{} {} ago",
            it.container,
            it.port,
            it.protocol,
            screen.age(it.since)
        );
        screen.field("Down", &format!("{failed}. {when}:"));
        screen.command(command);
    }
}

fn show_turned_away(screen: &mut Screen, all: &[TurnedAway]) {
    let mut by_reason: BTreeMap<&str, u64> = BTreeMap::new();
    all.iter().for_each(|it| *by_reason.entry(&it.reason).or_default() += it.count);
    let each = by_reason.iter().map(|(reason, count)| match *reason {
        "unknown" => format!("{count} for which this kernel gives no reason"),
        reason => format!("{count} for {reason}"),
    });
    if !all.is_empty() {
        let total = were_turned_away(by_reason.values().sum());
        screen.field("Clients", &format!("{total}: {}", Vec::from_iter(each).join(", ")));
    }
}

fn show_owners(screen: &mut Screen, claims: &[ClaimReport], notes: &[ClaimNote]) {
    let mut lines: Vec<String> = Vec::new();
    for (claim, note) in claims.iter().zip(notes) {
        let Some(owner) = &claim.owner else { continue };
        let life = match claim.owner_died {
            Some(time) => format!("died {} ago, at {time}", screen.age(time)),
            None if claim.state == State::Healthy && claim.reason.is_none() => "alive".to_owned(),
            None => "died before portleak looked".to_owned(),
        };
        let run = if note.is_of_previous_run { ": its previous run" } else { "," };
        let line = format!("{}{run} {life}", identify(owner));
        if !lines.contains(&line) {
            lines.push(line);
        }
    }
    for line in lines.iter().take(MAX_OF_A_KIND) {
        screen.field("Owner", line);
    }
}

fn identify(owner: &Owner) -> String {
    let inner = owner
        .name
        .as_ref()
        .filter(|name| owner.pod.as_ref().is_some_and(|pod| pod != *name))
        .map(|name| format!("container {name}"));
    let id = (owner.label() != owner.short_id()).then(|| owner.short_id().to_owned());
    let details: Vec<String> =
        [inner, owner.runtime.map(|runtime| runtime.to_string()), id].into_iter().flatten().collect();
    if details.is_empty() { owner.to_string() } else { format!("{owner} ({})", details.join(", ")) }
}

fn show_claims(screen: &mut Screen, Explanation { claims, .. }: &Explanation, notes: &[ClaimNote]) {
    for (claim, note) in claims.iter().zip(notes).take(MAX_CLAIMS) {
        let held = match note.evidence_names_all_holders {
            true => String::new(),
            false => format!("; held by {}", holders(&claim.holders)),
        };
        let last = claim.range.map(|range| format!("-{}", range.last)).unwrap_or_default();
        let endpoint = format!("{}{last}", SocketAddr::new(claim.address, claim.ports().first));
        let has_rival_owner = claims.iter().any(|other| other.owner.is_some() && other.owner != claim.owner);
        let whose = match &claim.owner {
            Some(owner) if note.is_of_previous_run => format!(" of {}'s previous run", owner.label()),
            Some(owner) if has_rival_owner => format!(" of {}", owner.label()),
            _ => String::new(),
        };
        let place = if note.gets_traffic_first { ", and gets the traffic first" } else { "" };
        screen.field(
            heading(claim.r#type),
            &format!(
                "{endpoint}/{}{whose} is {}{place}: {}{held}",
                claim.protocol,
                if claim.state == State::Healthy { "no leak" } else { claim.state.name() },
                claim.evidence
            ),
        );
    }
    if claims.len() > MAX_CLAIMS {
        screen.field(
            "",
            &format!("and {}; -o json has them all", count(claims.len() - MAX_CLAIMS, "more claim")),
        );
    }
}

fn holders(holders: &[Holder]) -> String {
    let one = |holder: &Holder| {
        format!(
            "{} {}{}",
            holder.comm,
            holder.pid,
            holder.unit.as_ref().map(|unit| format!(" ({unit})")).unwrap_or_default()
        )
    };
    let shown: Vec<String> = holders.iter().take(MAX_OF_A_KIND).map(one).collect();
    match holders.len() - shown.len() {
        _ if shown.is_empty() => "no process".to_owned(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

fn refused(conflict: &Conflict, age: &str) -> String {
    let container =
        conflict.container.as_ref().map(|container| format!(" of {container}")).unwrap_or_default();
    let endpoint = SocketAddr::new(conflict.address, conflict.port);
    if let (Some(engine), Some(container)) = (conflict.refused_by, &conflict.container) {
        let blocker = match &conflict.blocker {
            Some(Blocker { leak: true, .. }) => ", by the leak".to_owned(),
            Some(Blocker { owner: Some(owner), .. }) => format!(", by {owner}"),
            _ => String::new(),
        };
        return format!("{engine} would not start {container} {age} ago: {endpoint} was taken{blocker}");
    }
    let times = if conflict.count == 1 { String::new() } else { format!("{} times, last ", conflict.count) };
    let blocker = match &conflict.blocker {
        Some(blocker) if blocker.leak => "the leak had it".to_owned(),
        Some(blocker) => format!("{} had it", holders(&blocker.holders)),
        None => "a connection had it, or a socket that has gone".to_owned(),
    };
    format!(
        "{} {}{container} failed to bind {endpoint} {times}{age} ago: {blocker}",
        conflict.comm, conflict.pid,
    )
}

pub fn show_fix(screen: &mut Screen, leak: &Leak, also_by_hand: bool) {
    let how = if leak.remedy.reclaimable {
        ":"
    } else {
        ". portleak will not do this itself; to see why, and the commands:"
    };
    show_remedy(screen, &leak.remedy, how, also_by_hand);
    if let Some(time) = leak.reclaims_at {
        screen.field(
            "Or wait",
            &format!("Automatic reclaim will try to free it in {}, at {time}.", screen.time_until(time)),
        );
    }
}

/// `how` leads from the summary to the commands.
pub fn show_remedy(screen: &mut Screen, remedy: &Remedy, how: &str, also_by_hand: bool) {
    screen.field("Fix", &format!("{}{}", remedy.summary, if remedy.commands.is_empty() { "." } else { how }));
    remedy.commands.iter().for_each(|command| screen.command(command));
    if also_by_hand && !remedy.by_hand.is_empty() {
        screen.field("By hand", "The same, without the checks that reclaim makes before each step:");
        remedy.by_hand.iter().for_each(|command| screen.command(command));
    }
}
