//! Everything that sets up, builds, tests and packages portleak: `cargo xtask --help`.

#![allow(dead_code, reason = "some tasks that use these helpers are still to come")]

mod agent;
mod guest;
mod paths;
mod script;
mod shell;
mod tools;

use std::process::ExitCode;

use clap::Parser;

/// Builds, tests and packages portleak. Each task installs what it lacks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run a script of your own in a throwaway guest
    Guest(script::Args),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Guest(args) => script::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
