//! The settings as flags of the command line.

use std::path::PathBuf;

use clap::{Arg, ArgAction, value_parser};

use super::file::DEFAULT_FILE;
use super::table::{Flag, SETTINGS, Setting};

/// For the agent.
pub fn for_run() -> Vec<Arg> {
    let mut flags = flags(&[Flag::Run, Flag::Webhook, Flag::Judging, Flag::Everywhere]);
    // The help has it among the others, after the graces.
    let place = flags.iter().position(|flag| flag.get_id() == "state_dir").unwrap_or(0);
    flags.insert(place, config());
    flags
}

/// For a command that looks for itself when there is no agent. A running agent judges by its own.
pub fn for_judging() -> Vec<Arg> {
    let judging = flags(&[Flag::Judging]).into_iter().map(|flag| flag.hide_short_help(true));
    judging.chain(for_finding_the_agent()).collect()
}

pub fn for_test_webhook() -> Vec<Arg> {
    [flags(&[Flag::Webhook]), for_finding_the_agent()].concat()
}

pub fn for_finding_the_agent() -> Vec<Arg> {
    let mut flags = flags(&[Flag::Everywhere]);
    flags.push(config().hide_short_help(true));
    flags
}

fn flags(groups: &[Flag]) -> Vec<Arg> {
    SETTINGS.iter().filter(|setting| groups.contains(&setting.flag)).map(flag).collect()
}

/// Clap is not given the default, which would then beat the variable and the file.
fn flag(setting: &Setting) -> Arg {
    let help = match setting.shown_default() {
        "" => setting.help.to_owned(),
        default => format!("{} [default: {default}]", setting.help),
    };
    let action = if setting.is_list() { ArgAction::Append } else { ArgAction::Set };
    // Clap wants a static name, and the command line is built once.
    let long: &'static str = setting.long_flag().leak();
    Arg::new(setting.key)
        .long(long)
        .value_name(setting.value_name)
        .help(help)
        .hide_short_help(!setting.is_common)
        .action(action)
}

fn config() -> Arg {
    Arg::new("config")
        .long("config")
        .value_name("FILE")
        .value_parser(value_parser!(PathBuf))
        .help(format!("A file of settings [default: {DEFAULT_FILE}]"))
}
