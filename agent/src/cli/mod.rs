//! The commands, one to a file.

mod agent_socket;
mod args;
mod doctor;
#[cfg(test)]
mod goldens;
mod ledger_client;
mod local_ledger;
mod ports;
mod reclaim;
mod reference;
mod scan;
mod screen;
mod watch;
mod why;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use self::args::{Cli, Command, Flags, Judging, Places};
use crate::outputs::logging;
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
    let exit = dispatch(Cli::parse().command).unwrap_or_else(|error| {
        screen::remark(&format!("error: {error:#}"));
        Exit::Error
    });
    ExitCode::from(exit as u8)
}

fn settings(places: &Places, flags: Flags) -> Result<Settings> {
    let settings = Settings::load(places.config.as_deref(), flags)?;
    logging::start(settings.log_level);
    Ok(settings)
}

fn dispatch(command: Command) -> Result<Exit> {
    let judging = |judging: &Judging| settings(&judging.places, judging.flags());
    match command {
        Command::Run(run) => {
            let settings = settings(&run.judging.places, run.flags())?;
            if run.check { screen::print(&settings.describe()) } else { crate::daemon::run(settings) }
                .map(|()| Exit::Fine)
        }
        Command::Scan(common) => scan::run(&judging(&common.judging)?, common.output),
        Command::Ports(common) => ports::run(&judging(&common.judging)?, common.output),
        Command::Why { subject, common } => why::run(&judging(&common.judging)?, subject, common.output),
        Command::Watch(watch) => watch::run(&settings(&watch.places, watch.places.flags())?, watch),
        Command::Reclaim(reclaim) => reclaim::run(&judging(&reclaim.common.judging)?, reclaim),
        Command::Doctor(common) => doctor::run(&judging(&common.judging)?, common.output),
        Command::Completions { shell } => reference::completions(shell),
        Command::Man => reference::manual(),
        Command::Schema => reference::schema(),
    }
}
