//! `kubectl portleak`. It reaches the cluster through kubectl, so every kubeconfig and login works,
//! and it reads only the JSON contract, so it works with agents of other versions.

mod agents;
mod args;
mod commands;
mod kubectl;
mod output;
mod pod;
#[path = "../../agent/src/serve/remote/sealed.rs"]
mod sealed;
#[path = "../../agent/src/model/text.rs"]
#[expect(dead_code, reason = "the agent uses the rest")]
mod text;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    commands::run(args::Cli::parse()).unwrap_or_else(|error| {
        output::remark(&format!("error: {error:#}"));
        ExitCode::from(2)
    })
}
