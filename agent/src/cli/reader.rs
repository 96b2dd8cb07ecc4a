//! For a member of `read_group`, who is not root: the agent runs the command, and this prints what it has said.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory};
use portleak_contract::sealed::Printed;

use super::args::Cli;
use super::{Exit, screen};
use crate::serve::readers;
use crate::serve::reading::only_reads;
use crate::settings::Settings;

const PATIENCE: Duration = Duration::from_secs(120);
const BETWEEN_TRIES: Duration = Duration::from_millis(500);
/// The agent has its own.
const LEFT_OUT: [&str; 6] = ["state_dir", "config", "grace", "forward_grace", "log_level", "timeout"];

/// In the one spelling that the agent takes.
fn arguments(name: &str, flags: &ArgMatches) -> Option<Vec<String>> {
    let mut words = vec![name.to_owned()];
    words.extend((name == "wait").then(|| "--timeout=0".to_owned()));
    let mut subject = vec!["--".to_owned()];
    let cli = Cli::command();
    for argument in cli.find_subcommand(name)?.get_arguments() {
        let id = argument.get_id().as_str();
        if flags.value_source(id) != Some(ValueSource::CommandLine) || LEFT_OUT.contains(&id) {
            continue;
        }
        let values = flags.get_raw(id).into_iter().flatten().map(|it| it.to_string_lossy().into_owned());
        match argument.get_long() {
            None => subject.extend(values),
            Some(long) if argument.get_action().takes_values() => {
                words.extend(values.map(|it| format!("--{long}={it}")))
            }
            Some(long) => words.push(format!("--{long}")),
        }
    }
    Some([words, subject].concat()).filter(|words| only_reads(words))
}

fn ask(settings: &Settings, arguments: &[String]) -> Option<Printed> {
    let mut stream = UnixStream::connect(readers::socket_path(&settings.state_dir)).ok()?;
    rustix::net::sockopt::socket_peercred(&stream).ok().filter(|peer| peer.uid.is_root())?;
    stream.set_read_timeout(Some(PATIENCE)).ok()?;
    stream.write_all((serde_json::to_string(arguments).ok()? + "\n").as_bytes()).ok()?;
    serde_json::from_reader(std::io::BufReader::new(stream)).ok()?
}

/// `None` if no agent does that for this user.
pub fn run(settings: &Settings, name: &str, flags: &ArgMatches) -> Option<Result<Exit>> {
    let arguments = arguments(name, flags)?;
    let timeout = flags.try_get_one::<Duration>("timeout").ok().flatten().copied().unwrap_or_default();
    let began = Instant::now();
    let mut printed = ask(settings, &arguments)?;
    while printed.status == Exit::Trouble as i32 && began.elapsed() < timeout {
        std::thread::sleep(BETWEEN_TRIES);
        printed = ask(settings, &arguments)?;
    }
    printed.err.lines().for_each(screen::remark);
    let exit = [Exit::Fine, Exit::Trouble, Exit::Blind].into_iter().find(|it| *it as i32 == printed.status);
    Some(screen::print(&printed.out).map(|()| exit.unwrap_or(Exit::Error)))
}
