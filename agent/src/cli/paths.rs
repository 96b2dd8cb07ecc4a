//! Adds to the story of `why` what its ports' clients get.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Result, bail};

use super::ledger_client::LedgerClient;
use crate::daemon::tracer::{Origin, Tracer};
use crate::model::stack::{HOST, Node};
use crate::model::{ClaimReport, Explanation, Port, PortIndex, PortPattern, Protocol, Subject};
use crate::report::path::{headline, unpublished};

/// Of a range or a container, `why` follows so many ports.
const MAX_PORTS: usize = 16;

pub fn add_to_story(
    client: &mut LedgerClient,
    story: &mut Explanation,
    subject: &Subject,
    from: Option<&str>,
) -> Result<()> {
    let ports = ports_to_follow(story, subject);
    let numbers = ports.iter().map(|(port, _)| PortPattern { protocol: None, ..(*port).into() });
    // Port 0 is never taken, and keeps the list of ports from being all of them.
    let surroundings = client.surroundings(
        numbers.chain([PortPattern::from(Port { number: 0, protocol: Protocol::Tcp })]).collect(),
    )?;
    let tracer = Tracer::new(&surroundings);
    let clients = match from {
        Some(name) => vec![tracer.client_called(name)?],
        None => vec![Origin::Outside, Origin::Host],
    };
    for (port, address) in ports {
        story.paths.extend(clients.iter().flat_map(|from| tracer.paths(*from, port, address)));
    }
    if let Some(name) = from.filter(|_| story.paths.is_empty() && !subject.patterns().is_empty()) {
        bail!(
            "no link of this host leads to {name} in the address family that is asked for; see `ip route get`"
        );
    } else if let Subject::Container(name) = subject
        && let Some(stack) = tracer.stack_of(name).filter(|stack| *stack != HOST)
    {
        story.unpublished = unpublished(tracer.stacks.stack(stack), &story.claims);
    }
    headline::rewrite(story, subject, from.is_some());
    Ok(())
}

/// A port without a protocol stands for those that are taken, or else for TCP. Of a range, only those that are taken count.
fn ports_to_follow(story: &Explanation, subject: &Subject) -> Vec<(Port, Option<IpAddr>)> {
    let taken =
        story.claims.iter().map(ClaimReport::ports).chain(story.broken.iter().map(|broken| broken.ports()));
    let taken: PortIndex<()> = taken.map(|ports| (ports, ())).collect();
    let mut ports = BTreeSet::new();
    if let Subject::Container(name) = subject {
        let own = story
            .claims
            .iter()
            .filter(|claim| claim.owner.as_ref().is_some_and(|owner| owner.answers_to(name)));
        ports.extend(own.flat_map(|claim| claim.ports().each().take(MAX_PORTS)).map(|port| (port, None)));
    }
    for pattern in subject.patterns() {
        let mut own =
            Vec::from_iter(pattern.ports().filter(|port| taken.on(*port).next().is_some()).take(MAX_PORTS));
        if own.is_empty() && pattern.number == pattern.last {
            own.push(Port { number: pattern.number, protocol: pattern.protocol.unwrap_or(Protocol::Tcp) });
        }
        ports.extend(
            own.into_iter().map(|port| (port, pattern.address.map(|address| address.to_canonical()))),
        );
    }
    ports.into_iter().take(MAX_PORTS).collect()
}
