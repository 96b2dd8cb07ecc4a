//! `portleak ports`

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;

use super::Exit;
use super::args::{self, Format, PortsFormat};
use super::ledger_client::LedgerClient;
use super::screen::{self, Row, Screen, Tone};
use crate::daemon::answers::mismatch;
use crate::model::{
    Answer, ClaimReport, ClaimType, Detail, Owner, PortSet, Ports, Protocol, Query, State, text,
};
use crate::settings::Settings;
use crate::sources::census;

pub fn run(settings: &Settings, args: args::Ports) -> Result<Exit> {
    let mut client = LedgerClient::inside(settings, args.inside.inside.as_deref())?;
    if args.output == PortsFormat::Json {
        client = client.without_grace();
    }
    let with_details = args.output == PortsFormat::Wide || args.details;
    let detail = match args.output {
        _ if with_details => Detail::Full,
        PortsFormat::Json => Detail::Usual,
        _ => Detail::Brief,
    };
    let query = Query::Ports { patterns: [&args.ports[..], &args.port].concat(), detail };
    let Answer::Ports(mut ports) = client.ask(&query)? else { return Err(mismatch()) };
    ports.ports.retain(|claim| is_wanted(&args, claim.protocol, claim.state, claim.owner.as_ref()));
    ports.broken.retain(|broken| is_wanted(&args, broken.protocol, State::Healthy, Some(&broken.owner)));
    if with_details && let Err(error) = census::add_details(&mut ports.ports) {
        screen::remark(&format!("cannot list the sockets' queues: {error}"));
    }
    let format = if args.output == PortsFormat::Json { Format::Json } else { Format::Text };
    screen::print_as(format, &ports, if with_details { show_wide } else { show })?;
    Ok(Exit::Fine)
}

/// A claim must match one value of each filter that is given.
fn is_wanted(
    args::Ports { protocol, state, container, namespace, .. }: &args::Ports,
    own_protocol: Protocol,
    own_state: State,
    owner: Option<&Owner>,
) -> bool {
    let passes = |values: &[String], is_it: &dyn Fn(&str) -> bool| {
        values.is_empty() || values.iter().any(|value| is_it(value))
    };
    let fits =
        |pattern: &str, name: Option<&str>| name.is_some_and(|name| text::matches_pattern(pattern, name));
    passes(protocol, &|name| name.eq_ignore_ascii_case(own_protocol.name()))
        && passes(state, &|name| name.eq_ignore_ascii_case(own_state.name()))
        && passes(container, &|name| {
            owner.is_some_and(|it| {
                it.answers_to(name) || fits(name, it.name.as_deref()) || fits(name, it.pod.as_deref())
            })
        })
        && passes(namespace, &|name| fits(name, owner.and_then(|it| it.namespace.as_deref())))
}

pub fn show(screen: &mut Screen, ports: &Ports) {
    let rows = ports.ports.iter().map(row);
    screen.table(["PORT", "ADDRESS", "TYPE", "STATE", "OWNER", "HELD BY"], rows);
    show_rest(screen, ports);
}

fn show_wide(screen: &mut Screen, ports: &Ports) {
    let wide = |claim: &ClaimReport| {
        let ((tone, [port, address, r#type, state, owner, held_by]), it) =
            (row(claim), claim.details.clone().unwrap_or_default());
        let cell = |value: Option<String>| value.map_or("-".into(), Cow::from);
        let queue = cell(it.accept_queue.map(|queue| format!("{}/{}", queue.waiting, queue.limit)));
        let (unit, age) = (
            cell(claim.holders.first().and_then(|holder| holder.unit.clone())),
            cell(it.since.map(|since| screen.age(since))),
        );
        let outside = if it.reachable_from_outside { "yes" } else { "no" }.into();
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
        screen.paragraph(Tone::Bad, &format!("{} broken: {}.", broken.ports().is_or_are(), broken.evidence));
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

pub fn held_by(claim: &ClaimReport) -> String {
    match (&claim.holders[..], claim.r#type, claim.target) {
        ([holder], ..) => [&holder.comm, " ", &holder.pid.to_string()].concat(),
        ([holder, others @ ..], ..) => format!("{} {} +{}", holder.comm, holder.pid, others.len()),
        (_, ClaimType::Forward, Some(target)) => format!("rule to {target}"),
        (_, ClaimType::Forward, None) => format!("rule in {}", claim.rule.as_deref().unwrap_or_default()),
        (_, ClaimType::Conntrack, Some(target)) => format!("flows to {target}"),
        (_, ClaimType::Reservation, _) => "the engine's records".to_owned(),
        _ => "no process".to_owned(),
    }
}
