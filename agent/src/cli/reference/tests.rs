//! Writes `docs/reference.md` from the commands, the settings and a scrape.

use std::path::Path;

use clap::{Arg, Command, CommandFactory};

use crate::cli::args::Cli;
use crate::settings::flags;
use crate::settings::table::{Flag, SETTINGS, Setting};

/// Another test keeps this as the agent serves it, with a series of every metric.
const SCRAPE: &str = "tests/golden/metrics.txt";

/// `UPDATE_GOLDEN=1 cargo test` rewrites the page. Run it twice after changing a metric.
#[test]
fn the_reference_is_fresh() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let scrape = std::fs::read_to_string(root.join(SCRAPE)).unwrap();
    let head = "# Reference\n\n<!-- Generated: UPDATE_GOLDEN=1 cargo test -->\n".to_owned();
    let page = [head, commands(), settings(), metrics(&scrape)].join("\n");
    let file = root.join("../docs/reference.md");
    if std::env::var_os("UPDATE_GOLDEN").is_some() {
        std::fs::write(&file, &page).unwrap();
    }
    assert!(page == std::fs::read_to_string(file).unwrap(), "run UPDATE_GOLDEN=1 cargo test");
}

/// Help is plain text, in which Markdown would take a star for emphasis.
fn markdown(text: &str) -> String {
    text.replace('*', "`*`")
}

fn commands() -> String {
    let mut program = Cli::command().disable_help_subcommand(true);
    program.build();
    let mut page = "## Commands\n\n\
        `portleak help COMMAND` has examples. An error exits 2. All but `run` and `test-webhook` and the last \
        three take `-o json` (`--output`).\n"
        .to_owned();
    program.get_subcommands().for_each(|own| page += &command(own));
    page
}

fn command(command: &Command) -> String {
    let mut usage = command.get_name().to_owned();
    for operand in command.get_positionals() {
        let name = value_name(operand);
        usage += &if operand.is_required_set() { format!(" {name}") } else { format!(" [{name}]") };
    }
    let mut text = format!("\n**`{usage}`**: {}.", command.get_about().unwrap());
    let after = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    for line in after.lines().filter(|line| line.starts_with("Exit status") || line.starts_with("A TIME")) {
        text += &format!(" {}", line.replace(", 2 error", ""));
    }
    text += "\n";
    let own = Vec::from_iter(command.get_arguments().filter(|flag| is_listed(flag)).map(flag));
    if !own.is_empty() {
        text += &format!("\n{}", own.concat());
    }
    text
}

/// The settings have their own table, and the usual `--output` is told of once.
fn is_listed(flag: &Arg) -> bool {
    let is_setting = flags::for_run().iter().any(|own| own.get_id() == flag.get_id());
    let is_usual_output = flag.get_id() == "output" && flag.get_possible_values().len() == 2;
    !(flag.is_positional() || flag.is_hide_set() || flag.get_id() == "help" || is_setting || is_usual_output)
}

fn value_name(argument: &Arg) -> String {
    argument.get_value_names().map_or(argument.get_id().as_str().to_uppercase(), |names| names[0].to_string())
}

fn flag(flag: &Arg) -> String {
    let mut usage = format!("--{}", flag.get_long().unwrap());
    let mut help = markdown(&flag.get_help().unwrap().to_string());
    if flag.get_action().takes_values() {
        usage += &format!(" {}", value_name(flag));
        if let Some(default) = flag.get_default_values().first() {
            help += &format!(" (default: {})", default.display());
        }
    }
    format!("- `{usage}`: {help}\n")
}

fn settings() -> String {
    let keys = |group: Flag| {
        let settings = SETTINGS.iter().filter(|setting| setting.flag == group);
        Vec::from_iter(settings.map(|setting| format!("`--{}`", setting.long_flag()))).join(", ")
    };
    let rows = Vec::from_iter(SETTINGS.iter().map(setting)).concat();
    format!(
        "## Settings\n\n\
        Each is a key of [the config file](configuration.md), a variable and, unless marked †, a flag of `run`: \
        `forward_grace`, `PORTLEAK_FORWARD_GRACE`, `--forward-grace`. The other commands take `--config` and {}. \
        Those that look at the host take {}; `history` takes `--history-dir`, and `test-webhook` the webhooks' flags.\n\n\
        | Key | Default | Meaning |\n|---|---|---|\n{rows}",
        keys(Flag::Everywhere),
        keys(Flag::Judging),
    )
}

fn setting(setting: &Setting) -> String {
    let mark = if setting.flag == Flag::None { "†" } else { "" };
    let sentences = Vec::from_iter([setting.help, setting.more].into_iter().filter(|text| !text.is_empty()));
    format!(
        "| `{}`{mark} | {} | {} |\n",
        setting.key,
        setting.shown_default(),
        markdown(&sentences.join(". "))
    )
}

fn metrics(scrape: &str) -> String {
    let mut page = "## Metrics\n\n[Monitoring](monitoring.md#metrics) explains the labels.\n\n".to_owned();
    for family in scrape.split("# HELP ").skip(1) {
        let (name, help) = family.lines().next().unwrap().split_once(' ').unwrap();
        // Every series of a family has the same labels, but for a histogram's `le`.
        let series = family.lines().nth(2).unwrap();
        let pairs = series.split_once('{').map_or("", |(_, pairs)| pairs).split("\",");
        let names = pairs.filter_map(|pair| Some(pair.split_once("=\"")?.0));
        let labels = Vec::from_iter(names.filter(|name| *name != "le")).join(",");
        let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
        page += &format!("- `{name}{labels}`: {help}\n");
    }
    page
}
