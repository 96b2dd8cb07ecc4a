//! `portleak why`

use std::fmt;

use anyhow::Result;

use super::ledger_client::LedgerClient;
use super::screen;
use super::{Exit, args, holders, paths, subject};
use crate::daemon::answers::mismatch;
use crate::model::{Answer, ClaimNote, Explanation, PortFacts, Query, Subject, Verdict};
use crate::report::holders::add_refusal;
use crate::report::path::ON_HOST;
use crate::report::path::headline::{is_unreachable, trouble};
use crate::report::show::why::show;
use crate::settings::Settings;
use crate::sources::census;

pub fn run(settings: &Settings, args: args::Why) -> Result<Exit> {
    let (mut subject, is_localhost) = subject::parse(&args.subject)?;
    let from = args.from.as_deref().or(is_localhost.then_some(ON_HOST));
    let mut client = LedgerClient::inside(settings, args.inside.inside.as_deref())?;
    let (mut explanation, notes) = match (ask(&mut client, &subject), &subject) {
        (Err(error), Subject::Container(name)) if error.is::<NoSuchName>() => {
            subject = subject::resolve(name, &client.surroundings(Vec::new())?).ok_or(error)?;
            ask(&mut client, &subject)?
        }
        (answer, _) => answer?,
    };
    if !client.sees_only_sockets {
        paths::add_to_story(&mut client, &mut explanation, &subject, from)?;
        look_closer(&mut client, &mut explanation, &subject);
    }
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

fn look_closer(client: &mut LedgerClient, story: &mut Explanation, subject: &Subject) {
    let is_one_port = story.claims.iter().all(|claim| claim.port == story.claims[0].port);
    let is_plain =
        story.verdict == Verdict::InUse && story.broken.is_empty() && is_one_port && client.place.is_none();
    if let Some(refusal) =
        is_plain.then(|| holders::for_claims(&mut |query| client.ask(query), &story.claims)).flatten()
    {
        let is_answer = matches!(subject, Subject::Port(_)) && trouble(&story.paths).is_none();
        add_refusal(story, refusal, is_answer);
    }
}

#[derive(Debug)]
struct NoSuchName {
    name: String,
    nearest: Option<String>,
}

impl fmt::Display for NoSuchName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "portleak knows of no container {}, and of no unit or Compose service of that name with a port; ",
            self.name
        )?;
        match &self.nearest {
            Some(nearest) => write!(f, "the nearest is {nearest}"),
            None => f.write_str("give a port, or see the owners in `portleak ports`"),
        }
    }
}

impl std::error::Error for NoSuchName {}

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
        Answer::NoSuchContainer { nearest } if let Subject::Container(name) = subject => {
            Err(NoSuchName { name: name.clone(), nearest }.into())
        }
        _ => Err(mismatch()),
    }
}
