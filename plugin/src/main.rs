//! `kubectl portleak`. It reaches the cluster through kubectl, so every kubeconfig and login works,
//! and it reads only the JSON contract, so it works with agents of other versions. It reads their answers field by
//! field, since the contract's enums would refuse a kind or a state that a newer agent has added.

mod agents;
mod args;
mod commands;
mod kubectl;
mod output;
mod pod;
mod read_key;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    commands::run(args::Cli::parse()).unwrap_or_else(|error| {
        output::remark(&format!("error: {error:#}"));
        ExitCode::from(2)
    })
}
