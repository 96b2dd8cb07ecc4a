//! What `ports` prints.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr};

use crate::model::{ClaimReport, PathOutcome, PortSet, Ports};
use crate::report::claim_types::held_by;
use crate::report::screen::{Row, Screen, Tone};
use crate::report::words::ports_are;

pub fn show(screen: &mut Screen, ports: &Ports) {
    let rows = ports.ports.iter().map(row);
    screen.table(["PORT", "ADDRESS", "TYPE", "STATE", "OWNER", "HELD BY"], rows);
    show_rest(screen, ports);
}

pub fn show_wide(screen: &mut Screen, ports: &Ports) {
    let wide = |claim: &ClaimReport| {
        let ((tone, [port, address, r#type, state, owner, held_by]), it) =
            (row(claim), claim.details.clone().unwrap_or_default());
        let cell = |value: Option<String>| value.map_or("-".into(), Cow::from);
        let queue = cell(it.accept_queue.map(|queue| format!("{}/{}", queue.waiting, queue.limit)));
        let (unit, age) = (
            cell(claim.holders.first().and_then(|holder| holder.unit.clone())),
            cell(it.since.map(|since| screen.age(since))),
        );
        let outside = match it.outside {
            Some(PathOutcome::Served | PathOutcome::Forwarded) => "yes".into(),
            Some(PathOutcome::Refused | PathOutcome::Dropped) | None => "no".into(),
            Some(unsettled) => unsettled.name().into(),
        };
        (
            tone,
            [
                port,
                address,
                r#type,
                state,
                owner,
                held_by,
                outside,
                age,
                queue,
                cell(it.user),
                unit,
                cell(it.image),
                cell(it.command),
            ],
        )
    };
    let rows: Vec<Row<13>> = ports.ports.iter().map(wide).collect();
    let header = [
        "PORT", "ADDRESS", "TYPE", "STATE", "OWNER", "HELD BY", "OUTSIDE", "AGE", "QUEUE", "USER", "UNIT",
        "IMAGE", "COMMAND",
    ];
    screen.table_within(usize::MAX, header, rows.into_iter());
    show_rest(screen, ports);
}

/// The table has only claims, and a port may be broken because it has none.
fn show_rest(screen: &mut Screen, ports: &Ports) {
    let marked: PortSet =
        ports.ports.iter().filter(|it| it.broken.is_some()).map(ClaimReport::ports).collect();
    for broken in ports.broken.iter().filter(|it| !marked.overlaps(it.ports())) {
        screen.blank();
        screen.paragraph(Tone::Bad, &format!("{} broken: {}.", ports_are(broken.ports()), broken.evidence));
    }
    if !ports.blind_spots.is_empty() {
        screen.blank();
        screen.blind_spots(&ports.blind_spots);
    }
}

fn row(claim: &ClaimReport) -> Row<6> {
    let is_broken = claim.broken.is_some();
    let cells = [
        match claim.range {
            None => [&claim.port.to_string(), "/", claim.protocol.name()].concat().into(),
            Some(_) => claim.ports().to_string().into(),
        },
        address(claim.address),
        if claim.listening == Some(false) { "bound" } else { claim.r#type.name() }.into(),
        if is_broken { "broken" } else { claim.state.name() }.into(),
        claim.owner.as_ref().map_or("-".into(), |owner| owner.label().into()),
        held_by(claim).into(),
    ];
    (if is_broken { Tone::Bad } else { claim.state.into() }, cells)
}

/// Nearly every row has one of these, and formatting an address is slow.
fn address(address: IpAddr) -> Cow<'static, str> {
    match address {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => "0.0.0.0".into(),
        IpAddr::V4(Ipv4Addr::LOCALHOST) => "127.0.0.1".into(),
        other => other.to_string().into(),
    }
}
