//! `portleak ports`

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;

use super::Exit;
use super::args::{self, Format, PortsFormat};
use super::ledger_client::LedgerClient;
use super::screen::{self, Row, Screen, Tone};
use crate::daemon::answers::mismatch;
use crate::model::*;
use crate::settings::Settings;
use crate::sources::census;

/// So many fit in a request to the agent.
const RANGES_PER_QUESTION: usize = 500;

/// The broken ports, each with its container.
type Broken = PortIndex<ContainerId>;

pub fn run(settings: &Settings, args: args::Ports) -> Result<Exit> {
    let (is_wide, mut client) =
        (args.output == PortsFormat::Wide, LedgerClient::inside(settings, args.inside.inside.as_deref())?);
    let with_details = is_wide || args.details;
    let Answer::Ports(mut ports) =
        client.ask(&Query::SomePorts { patterns: [&args.ports[..], &args.port].concat(), with_details })?
    else {
        return Err(mismatch());
    };
    ports.ports.retain(|claim| is_wanted(&args, claim));
    if with_details && let Err(error) = census::add_details(&mut ports.ports) {
        screen::remark(&format!("cannot list the sockets' queues: {error}"));
    }
    let format = if args.output == PortsFormat::Json { Format::Json } else { Format::Text };
    let is_marked = format == Format::Text && client.place.is_none();
    let broken = if is_marked { broken_among(&ports, &mut client, settings)? } else { PortIndex::default() };
    let show = if with_details { show_wide } else { show_narrow };
    screen::print_as(format, &ports, |screen, ports| show(screen, ports, &broken))?;
    // The process ends now, and freeing every row one by one would only delay that.
    std::mem::forget(ports);
    Ok(Exit::Fine)
}

/// Which of the listed ports that lead to a container are broken. Only their story tells.
fn broken_among(ports: &Ports, client: &mut LedgerClient, settings: &Settings) -> Result<Broken> {
    let is_published = |claim: &&ClaimReport| claim.state == State::Healthy && claim.owner.is_some();
    let published: PortSet = ports.ports.iter().filter(is_published).map(ClaimReport::ports).collect();
    let mut broken = Broken::default();
    for ranges in published.ranges().chunks(RANGES_PER_QUESTION) {
        let patterns = ranges.iter().map(|it| PortPattern { last: it.last(), ..it.first_port().into() });
        let query = Query::Why { subject: Subject::Ports(patterns.collect()), facts: PortFacts::default() };
        let Answer::Why(mut story, _) = client.ask(&query)? else { return Err(mismatch()) };
        // Without an agent, a port that seems broken is only a note until a new look waits out its grace.
        if !client.is_agent()
            && !story.notes.is_empty()
            && let Answer::Why(settled, _) = LedgerClient::new(settings).ask(&query)?
        {
            story = settled;
        }
        story.broken.into_iter().for_each(|it| broken.insert(it.ports(), it.owner.id));
    }
    Ok(broken)
}

/// A claim must match one value of each filter that is given.
fn is_wanted(
    args::Ports { protocol, state, container, namespace, .. }: &args::Ports,
    claim: &ClaimReport,
) -> bool {
    let passes = |values: &[String], is_it: &dyn Fn(&str) -> bool| {
        values.is_empty() || values.iter().any(|value| is_it(value))
    };
    let owner = claim.owner.as_ref();
    let fits =
        |pattern: &str, name: Option<&str>| name.is_some_and(|name| text::matches_pattern(pattern, name));
    passes(protocol, &|name| name.eq_ignore_ascii_case(claim.protocol.name()))
        && passes(state, &|name| name.eq_ignore_ascii_case(claim.state.name()))
        && passes(container, &|name| {
            owner.is_some_and(|it| {
                it.answers_to(name) || fits(name, it.name.as_deref()) || fits(name, it.pod.as_deref())
            })
        })
        && passes(namespace, &|name| fits(name, owner.and_then(|it| it.namespace.as_deref())))
}

#[cfg(test)]
pub fn show(screen: &mut Screen, ports: &Ports) {
    show_narrow(screen, ports, &Broken::default());
}

fn show_narrow(screen: &mut Screen, ports: &Ports, broken: &Broken) {
    let rows = ports.ports.iter().map(|claim| row(claim, broken));
    screen.table(["PORT", "ADDRESS", "TYPE", "STATE", "OWNER", "HELD BY"], rows);
    show_blind_spots(screen, ports);
}

fn show_wide(screen: &mut Screen, ports: &Ports, broken: &Broken) {
    let wide = |claim: &ClaimReport| {
        let ((tone, [port, address, r#type, state, owner, held_by]), it) =
            (row(claim, broken), claim.details.clone().unwrap_or_default());
        let cell = |value: Option<String>| value.map_or("-".into(), Cow::from);
        let queue = cell(it.accept_queue.map(|queue| format!("{}/{}", queue.waiting, queue.limit)));
        let (unit, age) = (
            cell(claim.holders.first().and_then(|holder| holder.unit.clone())),
            cell(it.since.map(|since| screen.age(&since))),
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
    show_blind_spots(screen, ports);
}

fn show_blind_spots(screen: &mut Screen, ports: &Ports) {
    if !ports.blind_spots.is_empty() {
        screen.blank();
        screen.blind_spots(&ports.blind_spots);
    }
}

fn row(claim: &ClaimReport, broken: &Broken) -> Row<6> {
    let is_broken = claim.state == State::Healthy
        && claim
            .owner
            .as_ref()
            .is_some_and(|owner| claim.ports().each().any(|port| broken.on(port).any(|id| *id == owner.id)));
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
        (_, ClaimType::Conntrack, Some(target)) => format!("flows to {target}"),
        (_, ClaimType::Reservation, _) => "the engine's records".to_owned(),
        _ => "no process".to_owned(),
    }
}
