//! What `why` and `scan --strict` print of clients' connections.

use crate::model::{Breakage, Explanation, Path, PathCause, PathOutcome, Port, Remedy, Verdict};
use crate::report::path::headline::{capitalised, fate, is_beside_the_point, meets_nothing};
use crate::report::path::{ON_HOST, OUTSIDE};
use crate::report::screen::{Screen, Tone};

const LABEL_WIDTH: usize = 15;
/// It is meant to fit one screen. The JSON has everything.
const MAX_PATHS: usize = 6;
const MAX_BACKENDS: usize = 4;
const MAX_FIXES: usize = 2;

fn field(screen: &mut Screen, label: &str, value: &str) {
    screen.hanging(&[(Tone::Strong, label, LABEL_WIDTH)], value);
}

/// Never wrapped, so that it can be searched for or pasted.
fn verbatim(screen: &mut Screen, text: &str) {
    screen.line(&[(Tone::Plain, &" ".repeat(LABEL_WIDTH + 2)), (Tone::Plain, text)]);
}

pub fn show(screen: &mut Screen, story: &Explanation) {
    let is_named = |path: &Path| ![OUTSIDE, ON_HOST].contains(&&*path.from);
    let is_worth = |path: &&Path| match story.verdict {
        _ if is_named(path) => true,
        Verdict::InUse => {
            story.broken.iter().all(|it| it.kind == Breakage::Unreachable)
                && !(story.claims.is_empty() && meets_nothing(path))
        }
        // Whoever starts a server next will want to know.
        Verdict::Free => !meets_nothing(path) || path.cause != Some(PathCause::NoListener),
        _ => false,
    };
    let mut paths = Vec::from_iter(story.paths.iter().filter(is_worth));
    // A family that the port is not on gets a line only while there is room.
    paths.sort_by_key(|path| {
        (
            is_beside_the_point(path, &story.paths),
            path.outcome == PathOutcome::Served && story.paths.len() > MAX_PATHS,
        )
    });
    let has_several_ports =
        paths.iter().any(|path| (path.port, path.protocol) != (paths[0].port, paths[0].protocol));
    let mut remedies: Vec<&Remedy> = Vec::new();
    for path in paths.iter().take(MAX_PATHS) {
        show_path(screen, path, has_several_ports);
        let remedy = path.remedy.as_ref().filter(|_| {
            !is_beside_the_point(path, &story.paths)
                && (story.verdict != Verdict::Free || !meets_nothing(path))
        });
        remedies.extend(remedy.filter(|it| {
            remedies.iter().all(|known| known.summary != it.summary || known.by_hand != it.by_hand)
        }));
    }
    if paths.len() > MAX_PATHS {
        field(screen, "", &format!("and {} more; -o json has them all", paths.len() - MAX_PATHS));
    }
    remedies.into_iter().take(MAX_FIXES).for_each(|remedy| show_fix(screen, remedy));
    if !story.unpublished.is_empty() {
        let each = story
            .unpublished
            .iter()
            .map(|it| format!("{}/{}", std::net::SocketAddr::new(it.address, it.port), it.protocol));
        field(screen, "Not published", &Vec::from_iter(each.take(2 * MAX_PATHS)).join(", "));
    }
    if !paths.is_empty() || !story.unpublished.is_empty() {
        screen.blank();
    }
}

fn show_path(screen: &mut Screen, path: &Path, with_port: bool) {
    let (label, client) = match path.from.as_str() {
        OUTSIDE => ("From outside", String::new()),
        ON_HOST => ("From the host", String::new()),
        other => ("From", format!("{other} ")),
    };
    let to = match with_port {
        true => format!("{}/{}", std::net::SocketAddr::new(path.to, path.port), path.protocol),
        false => path.to.to_string(),
    };
    field(screen, label, &format!("{client}to {to}: {}", path.steps.join(" → ")));
    let is_unsettled = matches!(path.outcome, PathOutcome::Depends | PathOutcome::Unknown);
    if let Some(rule) = path
        .rule
        .as_ref()
        .filter(|rule| path.cause == Some(PathCause::Filtered) || is_unsettled || rule.writer.is_none())
    {
        verbatim(screen, &rule.text);
    }
    if let Some(reason) = path.reason.as_ref().filter(|_| is_unsettled) {
        field(
            screen,
            "",
            &format!(
                "{}: {reason}.",
                if path.outcome == PathOutcome::Depends { "Not always" } else { "Not certain" }
            ),
        );
    }
    path.notes.iter().for_each(|note| field(screen, "", note));
    for backend in path.backends.iter().take(MAX_BACKENDS) {
        let owner = backend.reaches.owner.as_ref().map(|owner| format!(" of {owner}")).unwrap_or_default();
        let cause = backend.cause.map(|cause| format!(" ({})", cause.name())).unwrap_or_default();
        field(
            screen,
            "",
            &format!("Backend {}{owner}: {}{cause}", backend.reaches.address, backend.outcome.name()),
        );
    }
    for obstacle in &path.behind {
        field(screen, "", &format!("Behind that: {}", obstacle.reason));
        obstacle.rule.iter().for_each(|rule| verbatim(screen, &rule.text));
    }
}

fn show_fix(screen: &mut Screen, remedy: &Remedy) {
    field(screen, "Fix", &format!("{}{}", remedy.summary, if remedy.by_hand.is_empty() { "." } else { ":" }));
    remedy.by_hand.iter().for_each(|command| verbatim(screen, command));
}

pub fn show_unreachable(screen: &mut Screen, paths: &[Path]) {
    let port = |path: &Path| Port { number: path.port, protocol: path.protocol };
    let mut each = paths.chunk_by(|a, b| port(a) == port(b)).map(|same| &same[0]).peekable();
    let Some(first) = each.peek().copied() else { return };
    screen.blank();
    for path in each {
        screen.hanging(
            &[(Tone::Bad, &port(path).to_string(), LABEL_WIDTH)],
            &format!("{}.", capitalised(&fate(path))),
        );
    }
    field(screen, "Next", &format!("portleak why {}", port(first)));
}
