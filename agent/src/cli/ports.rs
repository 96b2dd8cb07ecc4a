//! `portleak ports`

use anyhow::Result;

use super::Exit;
use super::args::{self, Format, PortsFormat};
use super::ledger_client::LedgerClient;
use super::screen;
use crate::daemon::answers::mismatch;
use crate::daemon::tracer::Tracer;
use crate::model::{Answer, Detail, Owner, Protocol, Query, State, text};
use crate::report::show::ports::{show, show_wide};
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
    if with_details && !client.sees_only_sockets {
        let surroundings = client.surroundings(Vec::new())?;
        let tracer = Tracer::new(&surroundings);
        for claim in &mut ports.ports {
            let outside = tracer.outside(claim);
            let details = claim.details.get_or_insert_default();
            details.reachable_from_outside = outside.is_some_and(|outcome| !outcome.is_failure());
            details.outside = outside;
        }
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
