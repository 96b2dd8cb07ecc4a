//! The commands, one to a file.

mod advice;
mod agent_socket;
mod args;
mod check;
mod compose;
mod doctor;
mod exposed;
mod foreign_rules;
#[cfg(test)]
mod goldens;
mod history;
mod holders;
mod ledger_client;
mod local_ledger;
mod paths;
mod ports;
mod reader;
mod reclaim;
mod reference;
mod scan;
mod screen;
mod served;
mod subject;
mod test_webhook;
mod times;
mod wait;
mod watch;
mod why;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches};

use self::args::{Cli, Command};
use crate::logging;
use crate::model::{CommandError, SCHEMA};
use crate::settings::Settings;
use crate::sources::host;

/// The exit statuses of the contract.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Exit {
    Fine = 0,
    /// Leaks, a refusal, or a degraded host.
    Trouble = 1,
    Error = 2,
    Blind = 3,
}

impl Exit {
    fn of_search(found_leak: bool, is_blind: bool) -> Self {
        match (found_leak, is_blind) {
            (true, _) => Self::Trouble,
            (false, true) => Self::Blind,
            (false, false) => Self::Fine,
        }
    }
}

pub fn main() -> ExitCode {
    let words = spelled_out(std::env::args_os().collect());
    let is_json = asks_for_json(&words);
    let fail = |error: String| {
        if is_json {
            let _ = screen::print_json(&CommandError { schema: SCHEMA, error });
        }
    };
    let matches = Cli::command().try_get_matches_from(words).unwrap_or_else(|error| {
        if error.use_stderr() {
            let message = error.to_string();
            let cause = message.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            fail(Vec::from_iter(cause.split_whitespace()).join(" "));
        }
        error.exit()
    });
    let exit = dispatch(&matches).unwrap_or_else(|error| {
        screen::remark(&format!("error: {error:#}"));
        fail(format!("{error:#}"));
        Exit::Error
    });
    ExitCode::from(exit as u8)
}

/// `portleak 80` is `portleak why 80`, and `--json`, wherever it stands, is the command's `--output=json`.
fn spelled_out(mut words: Vec<OsString>) -> Vec<OsString> {
    let flags = words.iter().position(|word| word == "--").unwrap_or(words.len());
    let has_json = words.extract_if(..flags, |word| word == "--json").count() > 0;
    if words.get(1).and_then(|word| word.to_str()).is_some_and(subject::is_for_why) {
        words.insert(1, "why".into());
    }
    if has_json {
        words.insert(words.len().min(2), "--output=json".into());
    }
    words
}

/// It must show also where the rest of the line cannot be parsed.
fn asks_for_json(words: &[OsString]) -> bool {
    let is_pair = |pair: &[OsString]| (pair[0] == "-o" || pair[0] == "--output") && pair[1] == "json";
    words.windows(2).any(is_pair) || words.iter().any(|word| word == "--output=json" || word == "-ojson")
}

/// A flag is the setting of the same name.
fn settings(flags: &ArgMatches) -> Result<Settings> {
    let values = |key: &str| flags.try_get_many(key).ok().flatten().into_iter().flatten().cloned().collect();
    let settings = Settings::load(flags.get_one("config").map(PathBuf::as_path), values)?;
    logging::start(settings.log_level);
    Ok(settings)
}

fn dispatch(matches: &ArgMatches) -> Result<Exit> {
    let settings = || settings(matches.subcommand().map_or(matches, |(_, flags)| flags));
    if let Some((name, flags)) = matches.subcommand().filter(|_| !host::is_privileged())
        && let Some(exit) = settings().ok().and_then(|settings| reader::run(&settings, name, flags))
    {
        return exit;
    }
    match Cli::from_arg_matches(matches)?.command {
        Command::Run(run) if run.check => check::run(&settings()?),
        Command::Run(_) => crate::daemon::run(settings()?).map(|()| Exit::Fine),
        Command::Scan(scan) => scan::run(&settings()?, scan),
        Command::Ports(ports) => ports::run(&settings()?, ports),
        Command::Why(why) => why::run(&settings()?, why),
        Command::Exposed(exposed) => exposed::run(&settings()?, exposed),
        Command::Wait(wait) => wait::run(&settings()?, wait),
        Command::History(history) => history::run(&settings()?, history),
        Command::TestWebhook(_) => test_webhook::run(&settings()?),
        Command::Watch(watch) => watch::run(&settings()?, watch),
        Command::Reclaim(reclaim) => reclaim::run(&settings()?, reclaim),
        Command::Doctor(common) => doctor::run(&settings()?, common.output),
        Command::Completions { shell } => reference::completions(shell),
        Command::Man => reference::manual(),
        Command::Schema => reference::schema(),
    }
}
