//! `portleak why`

use anyhow::{Result, bail};

use super::ledger_client::LedgerClient;
use super::screen;
use super::{Exit, args, paths};
use crate::daemon::answers::mismatch;
use crate::model::{Answer, ClaimNote, Explanation, PortFacts, Query, Subject, Verdict};
use crate::report::path::headline::is_unreachable;
use crate::report::show::why::show;
use crate::settings::Settings;
use crate::sources::census;

pub fn run(settings: &Settings, args: args::Why) -> Result<Exit> {
    let subject = args::subject(&args.subject)?;
    let mut client = LedgerClient::inside(settings, args.inside.inside.as_deref())?;
    let (mut explanation, notes) = ask(&mut client, &subject)?;
    paths::add_to_story(&mut client, &mut explanation, &subject, args.from.as_deref())?;
    screen::print_as(args.common.output, &explanation, |screen, explanation| {
        show(screen, explanation, &notes);
        match &client.place {
            Some(place) => screen.field("Looked in", &format!("the network namespace of {place}")),
            None if explanation.verdict == Verdict::Free && !subject.patterns().is_empty() => screen
                .field("Looked in", "the host's network namespace. For a container's own, add --in NAME"),
            None => {}
        }
    })?;
    let all = &explanation.paths;
    let fails = !explanation.broken.is_empty() || all.iter().any(|path| is_unreachable(path, all));
    Ok(Exit::of_search(explanation.verdict == Verdict::Leaked || (args.strict && fails), explanation.blind))
}

pub fn ask(client: &mut LedgerClient, subject: &Subject) -> Result<(Explanation, Vec<ClaimNote>)> {
    let facts = match subject.patterns() {
        [] => PortFacts::default(),
        patterns => census::port_facts(patterns).unwrap_or_else(|error| {
            screen::remark(&format!("cannot list the port's connections: {error}"));
            PortFacts::default()
        }),
    };
    match client.ask(&Query::Why { subject: subject.clone(), facts })? {
        Answer::Why(mut explanation, notes) => {
            if let Subject::Port(pattern) = subject {
                explanation.narrow_to(pattern.number);
            }
            Ok((explanation, notes))
        }
        Answer::NoSuchContainer { nearest: Some(nearest) } => {
            bail!("portleak knows of no {subject}; the nearest is {nearest}")
        }
        Answer::NoSuchContainer { nearest: None } => {
            bail!("portleak knows of no {subject}; give a port, or see the owners in `portleak ports`")
        }
        _ => Err(mismatch()),
    }
}
