//! What `exposed` prints.

use std::collections::BTreeSet;

use crate::model::text::count;
use crate::model::{Exposure, OpenPort, PathOutcome, PortRange, PortSet};
use crate::report::screen::{Row, Screen, Tone};

/// The JSON has everything.
const MAX_FIXES: usize = 5;
const MAX_NEIGHBOURS: usize = 10;
const MAX_NETWORKS: usize = 2;

fn ports(open: &OpenPort) -> PortRange {
    PortRange::new(open.protocol, open.port, open.last_port)
}

fn how_many<'a>(open: impl Iterator<Item = &'a OpenPort>) -> usize {
    PortSet::from_iter(open.map(ports)).count()
}

fn headline(exposure: &Exposure, has_allow_list: bool) -> (Tone, String) {
    let all = how_many(exposure.exposed.iter());
    let open =
        format!("{} open to clients outside", count(all, "port") + if all == 1 { " is" } else { " are" });
    let surprises = PortSet::from_iter(exposure.exposed.iter().filter(|it| it.surprise).map(ports));
    match (surprises.is_empty(), has_allow_list) {
        (false, true) => (Tone::Bad, format!("Open, and not allowed: {surprises}. In all, {open}.")),
        (false, false) => (Tone::Bad, format!("Open past the firewall: {surprises}. In all, {open}.")),
        _ if exposure.blind => (Tone::Warning, format!("At least {open}, and not everything could be seen.")),
        _ if all == 0 => (Tone::Good, "No port is open to clients outside.".to_owned()),
        (true, true) => (Tone::Good, format!("{open}, and no other than is allowed.")),
        (true, false) => (Tone::Good, format!("{open}, and none gets past a firewall.")),
    }
}

pub fn show(screen: &mut Screen, exposure: &Exposure, has_allow_list: bool) {
    let (tone, headline) = headline(exposure, has_allow_list);
    screen.paragraph(tone, &headline);
    table(screen, &exposure.exposed, usize::MAX);
    let surprises = Vec::from_iter(exposure.exposed.iter().filter(|it| it.surprise));
    let each_port = || surprises.chunk_by(|a, b| ports(a) == ports(b));
    each_port().take(MAX_FIXES).for_each(|same| show_fix(screen, same));
    if let Some(more) = each_port().count().checked_sub(MAX_FIXES).filter(|more| *more > 0) {
        screen.field("", &format!("-o json has the fixes for {} more", count(more, "port")));
    }
    if let Some(first) = exposure.neighbours.first() {
        screen.blank();
        screen.paragraph(
            Tone::Warning,
            "A neighbour on the link, which routes these addresses here, also reaches:",
        );
        table(screen, &exposure.neighbours, MAX_NEIGHBOURS);
        show_fix(screen, &[first]);
    }
    if let Some(doubt) = exposure.exposed.iter().find(|it| it.outcome == PathOutcome::Unknown) {
        screen
            .field("Unknown", &format!("{}: {}.", ports(doubt), doubt.reason.as_deref().unwrap_or_default()));
    }
    screen.blind_spots(&exposure.blind_spots);
}

/// A run of ports that differ in nothing else is one row.
fn table(screen: &mut Screen, open: &[OpenPort], most: usize) {
    let mut sorted = Vec::from_iter(open);
    sorted.sort_by_cached_key(|it| (!it.surprise, it.protocol, it.to, it.link.clone(), it.port));
    let goes_on = |a: &&OpenPort, b: &&OpenPort| {
        a.last_port.checked_add(1) == Some(b.port)
            && (a.protocol, a.surprise) == (b.protocol, b.surprise)
            && rest(a) == rest(b)
    };
    let mut runs = Vec::from_iter(sorted.chunk_by(goes_on));
    runs.sort_by_key(|run| (!run[0].surprise, run[0].port, run[0].protocol));
    let row = |run: &&[&OpenPort]| -> Row<5> {
        let first = run[0];
        let ports = PortRange::new(first.protocol, first.port, run[run.len() - 1].last_port);
        let [to, clients, answers, note] = rest(first);
        let tone = if first.surprise { Tone::Bad } else { Tone::Plain };
        (tone, [ports.to_string(), to, clients, answers, note].map(Into::into))
    };
    if !runs.is_empty() {
        screen.blank();
        screen.table(["PORT", "ADDRESS", "OPEN TO", "ANSWERS", "NOTE"], runs.iter().take(most).map(row));
    }
    if runs.len() > most {
        screen.paragraph(Tone::Plain, &format!("and {} more; -o json has them all", runs.len() - most));
    }
}

fn rest(open: &OpenPort) -> [String; 4] {
    let clients = match &open.open_to[..] {
        [all] if all.ends_with("/0") => "everyone".to_owned(),
        few if few.len() <= MAX_NETWORKS => few.join(", "),
        many => count(many.len(), "network"),
    };
    let answers = open.reaches.as_ref().map_or("-".to_owned(), |it| match (&it.owner, it.holders.first()) {
        _ if let Some(service) = &open.service => format!("Service {service}"),
        (Some(owner), _) => format!("{}:{}", owner.label(), it.address.port()),
        (None, Some(holder)) => format!("{} {}", holder.comm, holder.pid),
        (None, None) => it.address.to_string(),
    });
    let note = match open.outcome {
        _ if open.bypasses_firewall => "past the firewall",
        PathOutcome::Served => "-",
        other => other.name(),
    };
    [open.to.to_string(), clients, answers, note.to_owned()]
}

/// `same` are of one port.
fn show_fix(screen: &mut Screen, same: &[&OpenPort]) {
    screen.blank();
    let port = ports(same[0]).to_string();
    let why = same.iter().find_map(|it| it.firewall.as_ref()).map(|firewall| {
        format!(
            "It is forwarded, and so never meets {}, which would stop clients of a daemon. ",
            firewall.reason
        )
    });
    let remedy = &same[0].remedy;
    let end = if remedy.by_hand.is_empty() { "." } else { ":" };
    let columns = [(Tone::Strong, &*port, 11.max(port.len() + 1))];
    screen.hanging(&columns, &format!("{}{}{end}", why.unwrap_or_default(), remedy.summary));
    let mut shown = BTreeSet::new();
    let commands = same.iter().flat_map(|it| &it.remedy.by_hand);
    commands.filter(|command| shown.insert(*command)).for_each(|command| screen.command(command));
}
