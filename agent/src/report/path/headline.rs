//! The first line of `why`, once it is known what clients get.

use super::{ON_HOST, OUTSIDE};
use crate::model::{
    ClaimType, Explanation, Path, PathCause, PathOutcome, Port, Subject, UnmetCause, Verdict,
};

fn port_of(path: &Path) -> Port {
    Port { number: path.port, protocol: path.protocol }
}

/// Whether the host itself has turned it away, as it does for any port that nothing takes.
pub fn meets_nothing(path: &Path) -> bool {
    let is_absent = matches!(
        path.cause,
        Some(PathCause::NoListener | PathCause::WrongAddress | PathCause::WrongProtocol)
    );
    is_absent
        && path.reaches.as_ref().is_some_and(|it| {
            it.address == (path.to, path.port).into() && it.holders.is_empty() && it.owner.is_none()
        })
}

/// Whether it fails on an address that the port was never meant to be on, while the same client gets further on
/// another, or has already failed so in IPv4.
pub fn is_beside_the_point(path: &Path, all: &[Path]) -> bool {
    let says_more = |other: &Path| !meets_nothing(other) || (other.to.is_ipv4() && path.to.is_ipv6());
    meets_nothing(path)
        && all.iter().any(|other| other.from == path.from && other.port == path.port && says_more(other))
}

/// The first client that fails, or may.
pub fn trouble(paths: &[Path]) -> Option<&Path> {
    let each = || paths.iter().filter(|path| !is_beside_the_point(path, paths));
    each()
        .find(|path| path.outcome.is_failure())
        .or_else(|| each().find(|path| path.outcome == PathOutcome::Depends))
}

/// What `--strict` fails on. A port that is open only on loopback is not meant for clients outside.
pub fn is_unreachable(path: &Path, all: &[Path]) -> bool {
    let is_meant_for_host = path.from == OUTSIDE
        && path.cause == Some(PathCause::WrongAddress)
        && meets_nothing(path)
        && all.iter().any(|other| other.from == ON_HOST && other.port == path.port && !meets_nothing(other));
    path.outcome.is_failure() && !is_beside_the_point(path, all) && !is_meant_for_host
}

fn whereabouts(from: &str) -> String {
    match from {
        OUTSIDE => OUTSIDE.to_owned(),
        ON_HOST => "on this host".to_owned(),
        other => format!("at {other}"),
    }
}

/// `clients outside time out: a firewall rule drops them`
pub fn fate(path: &Path) -> String {
    let fate = match path.outcome {
        PathOutcome::Served => "are served",
        PathOutcome::Forwarded => "are forwarded to another machine",
        PathOutcome::Refused => "are refused",
        PathOutcome::Dropped => "time out",
        PathOutcome::Depends => "do not always get through",
        PathOutcome::Unknown => "may or may not get through",
    };
    let family = if path.to.is_ipv6() { "IPv6 " } else { "" };
    format!(
        "{family}clients {} {fate}{}",
        whereabouts(&path.from),
        path.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default()
    )
}

/// For a path that has begun to fail, or has stopped failing.
pub fn new_fate(path: &Path) -> String {
    match path.outcome.is_failure() {
        true => fate(path),
        false => format!("clients {} get through", whereabouts(&path.from)),
    }
}

/// Who has the port, to follow "Port 80/tcp is".
fn taken(story: &Explanation, path: &Path) -> Option<String> {
    let mut claims = story.claims.iter().filter(|claim| claim.ports().overlaps(port_of(path).into()));
    let claim =
        claims.clone().find(|claim| claim.owner.is_some() || !claim.holders.is_empty()).or(claims.next());
    let Some(claim) = claim else {
        let service = path.service.as_ref().map(|service| format!("taken by the Service {service}"));
        return service.or_else(|| is_sent_on(path).then(|| "taken by a rule".to_owned()));
    };
    Some(match (&claim.owner, claim.holders.first()) {
        (Some(owner), _)
            if claim.r#type == ClaimType::Forward || claim.target.is_some() || is_sent_on(path) =>
        {
            format!("published by {owner}")
        }
        (Some(owner), _) => format!("in use by {owner}"),
        (None, Some(holder)) => {
            format!(
                "in use by {} {}{}",
                holder.comm,
                holder.pid,
                holder.unit.as_ref().map(|unit| format!(" of {unit}")).unwrap_or_default()
            )
        }
        (None, None) if let Some(service) = &path.service => format!("taken by the Service {service}"),
        (None, None) => {
            claim.rule.as_ref().map_or("in use".to_owned(), |rule| format!("taken by a rule in {rule}"))
        }
    })
}

/// Whether a rule, a proxy or IPVS takes it.
fn is_sent_on(path: &Path) -> bool {
    path.service.is_some()
        || path.reaches.as_ref().is_some_and(|it| it.address != (path.to, path.port).into())
}

/// A leak or a lost forward is the answer already, and keeps the first line.
pub fn rewrite(story: &mut Explanation, subject: &Subject, is_client_named: bool) {
    let is_for_service =
        |path: &Path| path.service.is_some() && story.claims.iter().all(|claim| claim.foreign);
    let taken_path = story
        .paths
        .iter()
        .find(|path| is_sent_on(path) && (story.verdict == Verdict::Free || is_for_service(path)));
    if let Some(path) = taken_path {
        story.summary = format!("Port {} is {}.", port_of(path), taken(story, path).unwrap_or_default());
        story.verdict = Verdict::InUse;
    }
    let is_open = story.broken.is_empty()
        && (story.verdict == Verdict::InUse || (story.verdict == Verdict::Free && is_client_named));
    let is_only_connected = story.claims.is_empty() && !story.connections.is_empty();
    let has_cause =
        story.verdict == Verdict::Free && story.unmet.iter().any(|it| it.cause != UnmetCause::InUse);
    if !is_open || is_only_connected || has_cause {
        return;
    }
    let paths = Vec::from_iter(story.paths.iter().filter(|path| !is_beside_the_point(path, &story.paths)));
    let is_refused_start = match subject {
        Subject::Container(name) => {
            !story.unmet.is_empty()
                || story.conflicts.iter().flat_map(|it| &it.container).any(|it| it.answers_to(name))
        }
        _ => false,
    };
    // The summary already says whose rule takes a container's traffic.
    let is_taken_away = story.claims.first().is_some_and(|claim| claim.foreign)
        && story.claims.iter().any(|claim| !claim.foreign && claim.owner.is_some());
    story.summary = match trouble(&story.paths) {
        Some(path) if is_taken_away && path.service.is_none() => {
            format!("{} {}.", story.summary, capitalised(&fate(path)))
        }
        Some(path) if !is_refused_start && !matches!(subject, Subject::Ports(_)) => {
            match taken(story, path) {
                Some(taken) => {
                    format!("Port {} is {taken}, but {}.", port_of(path), fate(path))
                }
                None => format!("Nothing takes port {} there, and {}.", port_of(path), fate(path)),
            }
        }
        _ if is_refused_start => return,
        Some(path) => format!("{} On {}, {}.", story.summary, port_of(path), fate(path)),
        None if let Some(path) = paths.iter().find(|path| path.outcome != PathOutcome::Served) => {
            format!("{} {}.", story.summary, capitalised(&fate(path)))
        }
        None if paths.is_empty() => return,
        None => {
            let mut names = Vec::from_iter(paths.iter().map(|path| path.from.as_str()));
            names.sort_by_key(|name| *name != OUTSIDE);
            names.dedup();
            let places = names.into_iter().map(whereabouts);
            format!("{} Clients {} are served.", story.summary, Vec::from_iter(places).join(" and "))
        }
    };
}

pub fn capitalised(text: &str) -> String {
    let mut characters = text.chars();
    characters.next().map(|first| first.to_uppercase().chain(characters).collect()).unwrap_or_default()
}
