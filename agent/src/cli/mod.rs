//! The commands, one to a file.

mod advice;
mod agent_socket;
mod args;
mod check;
mod doctor;
mod exposed;
mod foreign_rules;
#[cfg(test)]
mod goldens;
mod history;
mod ledger_client;
mod local_ledger;
mod paths;
mod ports;
mod reclaim;
mod reference;
mod scan;
mod screen;
mod served;
mod test_webhook;
mod times;
mod wait;
mod watch;
mod why;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches};

use self::args::{Cli, Command};
use crate::logging;
use crate::settings::Settings;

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
    let exit = dispatch(&Cli::command().get_matches()).unwrap_or_else(|error| {
        screen::remark(&format!("error: {error:#}"));
        Exit::Error
    });
    ExitCode::from(exit as u8)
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
