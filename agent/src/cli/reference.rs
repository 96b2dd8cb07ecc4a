//! `portleak completions`, `man` and `schema`, all made from the definitions that the code uses.

#[cfg(test)]
mod tests;

use anyhow::Result;
use clap::CommandFactory;
use clap_mangen::Man;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;

use super::args::Cli;

use super::{Exit, screen};
use crate::model::{
    Announcement, CommandError, Diagnosis, Explanation, Exposure, Ports, Reclaimed, Scan, Timeline, WatchLine,
};

fn print(bytes: &[u8]) -> Result<Exit> {
    screen::print(&String::from_utf8_lossy(bytes)).map(|()| Exit::Fine)
}

pub fn completions(shell: clap_complete::Shell) -> Result<Exit> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "portleak", &mut script);
    print(&script)
}

/// One page, with a section for each command.
pub fn manual() -> Result<Exit> {
    let mut program = Cli::command().disable_help_subcommand(true);
    program.build();
    let mut page = Vec::new();
    let top = Man::new(program.clone());
    top.render_title(&mut page)?;
    top.render_name_section(&mut page)?;
    top.render_synopsis_section(&mut page)?;
    let verbatim = |command: &clap::Command| {
        let text = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        format!(".PP\n.nf\n{}\n.fi\n", text.replace('\\', "\\e").replace('-', "\\-"))
    };
    page.extend(verbatim(&program).bytes());
    for command in program.get_subcommands() {
        let (man, mut section) = (Man::new(command.clone()), Vec::new());
        man.render_synopsis_section(&mut section)?;
        man.render_options_section(&mut section)?;
        let about = command.get_about().map(ToString::to_string).unwrap_or_default();
        let section = String::from_utf8_lossy(&section).replace(".SH", ".SS");
        page.extend(
            format!(".SH \"portleak {}\"\n{about}.\n{section}{}", command.get_name(), verbatim(command))
                .bytes(),
        );
    }
    print(&page)
}

/// Any one document that portleak prints or posts. Later versions may add fields.
#[derive(JsonSchema)]
#[schemars(untagged, title = "portleak's JSON")]
#[expect(dead_code, reason = "only its schema is used")]
enum Document<'a> {
    Scan(Scan),
    Ports(Ports),
    Why(Box<Explanation>),
    Exposed(Exposure),
    History(Timeline),
    Watch(WatchLine),
    Reclaim(Reclaimed),
    Doctor(Diagnosis),
    Error(CommandError),
    Webhook(Announcement<'a>),
}

pub fn schema() -> Result<Exit> {
    let schema =
        SchemaSettings::draft2020_12().for_serialize().into_generator().into_root_schema_for::<Document>();
    screen::print_json(&schema).map(|()| Exit::Fine)
}
