//! `portleak history`

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use chrono::Local;

use super::screen;
use super::{Exit, agent_socket, args, subject, times};
use crate::model::{Answer, Query, Timeline};
use crate::report::show::history::show;
use crate::serve::control::Request;
use crate::settings::Settings;
use crate::store::history::reader::{self, Selection};

/// The files are read as they are if the agent takes longer to bring them up to date.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_ROWS: usize = 40;

pub fn run(settings: &Settings, args: args::History) -> Result<Exit> {
    let now = Local::now();
    let time = |text: &Option<String>| {
        text.as_deref().map(|text| times::parse(text, &now)).transpose().map_err(|problem| anyhow!(problem))
    };
    let (since, at) = (time(&args.since)?, time(&args.at)?);
    let (most, since) = since.map_or((MAX_ROWS, 0), |since| (usize::MAX, *since.start()));
    let subject = (!args.subject.is_empty()).then(|| subject::parse(&args.subject)).transpose()?;
    let subject = subject.map(|(subject, _)| subject);
    let selection = Selection { subject, times: at.unwrap_or(since..=u64::MAX) };

    let answer = agent_socket::send(&settings.state_dir, &Request::Ask(Query::History), Some(PATIENCE))
        .and_then(|mut reply| reply.next());
    let agents =
        if let Ok(Answer::History(directory)) = answer { directory.map(PathBuf::from) } else { None };
    let own = settings.history.as_ref().map(|history| history.directory.clone());
    let is_kept = agents.is_some();
    let directory = agents
        .filter(|_| settings.is_default("history_dir"))
        .or(own)
        .context("the history is switched off; set history_dir")?;
    let mut timeline = reader::read(&directory, &settings.node_name, &selection).map_err(|error| {
        let next = if error.kind() == ErrorKind::PermissionDenied {
            "use sudo"
        } else {
            "only an agent keeps one, and `portleak doctor` says whether it can"
        };
        anyhow!("cannot read a history in {}: {error}; {next}", directory.display())
    })?;
    if !is_kept {
        end_at_last_record(&mut timeline);
    }
    let title = selection.subject.map_or("every port".to_owned(), |subject| subject.to_string());
    screen::print_as(args.output, &timeline, |screen, timeline| {
        show(screen, timeline, &title, most, &Local)
    })?;
    Ok(Exit::Fine)
}

/// With no agent, nothing is known to last.
fn end_at_last_record(timeline: &mut Timeline) {
    for entry in timeline.entries.iter_mut().filter(|entry| entry.until.is_none()) {
        entry.until = timeline.ends;
        entry.ended_unseen = true;
    }
}
