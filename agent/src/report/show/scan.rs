//! What `scan` prints.

use super::why::{show_fix, show_remedy};
use crate::model::text::count;
use crate::model::{BrokenPort, ClaimReport, Leak, Owner, Scan};
use crate::report::claim_types::held_by;
use crate::report::screen::{Row, Screen, Tone};

/// With more leaks than this, the table stands alone.
const MAX_EXPLAINED: usize = 3;
const MAX_LISTED: usize = 10;

pub fn show(screen: &mut Screen, scan: &Scan) {
    let node = &scan.node;
    match (Leak::count_ports(&scan.leaks), scan.blind) {
        (0, false) if !scan.broken.is_empty() => {}
        (0, false) => screen.paragraph(
            Tone::Good,
            &format!("No leaks on {node}, among {} taken.", count(scan.ports_checked, "port")),
        ),
        (0, true) => screen.paragraph(
            Tone::Warning,
            &format!("Cannot tell whether a port is leaked on {node}: not everything could be seen."),
        ),
        (leaks, _) => {
            screen.paragraph(Tone::Bad, &format!("{} on {node}", count(leaks, "leaked port")));
            screen.blank();
            let rows: Vec<_> = scan.leaks.iter().map(|leak| row(leak, screen.age(leak.since))).collect();
            screen.table(["PORT", "KIND", "DEAD OWNER", "HELD BY", "FOR", "HARM"], rows.into_iter());
        }
    }
    if scan.leaks.len() > MAX_EXPLAINED {
        screen.blank();
        screen.field("Next", "portleak why PORT tells a port's story, and portleak reclaim PORT frees it");
        if let Some(time) = scan.leaks.iter().filter_map(|leak| leak.reclaims_at).min() {
            screen.field(
                "Or wait",
                &format!("Automatic reclaim begins in {}, at {time}.", screen.time_until(time)),
            );
        }
    }
    for leak in scan.leaks.iter().filter(|_| scan.leaks.len() <= MAX_EXPLAINED) {
        screen.blank();
        let mut evidence: Vec<&str> = leak.claims.iter().map(|claim| claim.evidence.as_str()).collect();
        evidence.dedup();
        for (index, line) in evidence.into_iter().take(MAX_LISTED).enumerate() {
            screen.field(&if index == 0 { leak.ports().to_string() } else { String::new() }, line);
        }
        show_fix(screen, leak, false);
    }
    show_broken(screen, scan);
    super::paths::show_unreachable(screen, &scan.unreachable);
    let lists = [("Unknown", &scan.unknown), ("Releasing", &scan.releasing), ("Ignored", &scan.ignored)];
    if !scan.blind_spots.is_empty() || lists.iter().any(|(_, claims)| !claims.is_empty()) {
        screen.blank();
    }
    for (label, claims) in lists {
        show_claims(screen, label, claims);
    }
    screen.blind_spots(&scan.blind_spots);
}

fn show_broken(screen: &mut Screen, scan: &Scan) {
    let (ports, node) = (count(BrokenPort::count_ports(&scan.broken), "published port"), &scan.node);
    match (scan.broken.is_empty(), scan.leaks.is_empty() && !scan.blind) {
        (true, _) => return,
        (_, true) => screen
            .paragraph(Tone::Bad, &format!("Traffic does not reach {ports} on {node}. No port is leaked.")),
        (_, false) => {
            screen.blank();
            screen.paragraph(Tone::Bad, &format!("Traffic does not reach {ports}"));
        }
    }
    screen.blank();
    let row = |it: &BrokenPort| {
        let cells =
            [it.ports().to_string(), it.kind.name().to_owned(), it.owner.label(), screen.age(it.since)];
        (Tone::Plain, cells.map(Into::into))
    };
    let rows: Vec<Row<4>> = scan.broken.iter().map(row).collect();
    screen.table(["PORT", "KIND", "LIVE OWNER", "FOR"], rows.into_iter());
    if scan.broken.len() > MAX_EXPLAINED {
        screen.blank();
        return screen.field("Next", "portleak why PORT gives the cause and the fix");
    }
    for broken in &scan.broken {
        screen.blank();
        screen.field(&broken.ports().to_string(), &broken.evidence);
        show_remedy(screen, &broken.remedy, ":", false);
    }
}

fn row(leak: &Leak, age: String) -> Row<6> {
    let misroutes = leak.misroutes_to.as_ref().map(|container| format!("misroutes to {}", container.label()));
    let turns_away = (leak.turned_away > 0).then(|| "turns clients away".to_owned());
    let harm = Vec::from_iter(
        [leak.blocking.then(|| "blocking".to_owned()), misroutes, turns_away].into_iter().flatten(),
    );
    let cells = [
        leak.ports().to_string(),
        leak.kind.name().to_owned(),
        leak.owner.as_ref().map_or("(never seen)".to_owned(), Owner::label)
            + if leak.owner_restarted { " (previous run)" } else { "" },
        leak.claims.first().map(held_by).unwrap_or_default(),
        age,
        if harm.is_empty() { "-".to_owned() } else { harm.join(", ") },
    ];
    (Tone::Plain, cells.map(Into::into))
}

fn show_claims(screen: &mut Screen, label: &str, claims: &[ClaimReport]) {
    let mut lines: Vec<String> = (claims.iter())
        .map(|claim| format!("{}: {}", claim.ports(), claim.reason.as_ref().unwrap_or(&claim.evidence)))
        .collect();
    lines.dedup();
    for line in lines.iter().take(MAX_LISTED) {
        screen.field(label, line);
    }
    if lines.len() > MAX_LISTED {
        screen.field(label, &format!("and {} more; portleak ports lists them all", lines.len() - MAX_LISTED));
    }
}
