//! Everything that sets up, builds, tests and packages portleak: `cargo xtask --help`.

#![allow(dead_code, reason = "some tasks that use these helpers are still to come")]

mod agent;
mod deploy;
mod guest;
mod image;
mod kubernetes;
mod lint;
mod paths;
mod script;
mod shell;
mod test;
mod tools;

use std::process::ExitCode;

use clap::Parser;

/// Builds, tests and packages portleak. Each task installs what it lacks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the unit tests, and the end-to-end cases in guests
    Test(test::Args),
    /// Check formatting, lints, types, licences and generated files
    Lint(lint::Args),
    /// Run a script of your own in a throwaway guest
    Guest(script::Args),
    /// Write the container image as an OCI archive, with no engine and no registry
    Image(image::Args),
    /// Generate the plain manifest and the dashboards, and check the chart, the alerts and the dashboards
    Deploy(deploy::Args),
    /// Test the chart on a real Kubernetes node
    Kubernetes(agent::Binary),
    /// Test the Compose file on real Docker
    Compose(agent::Binary),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Test(args) => test::run(args),
        Task::Lint(args) => lint::run(args),
        Task::Guest(args) => script::run(args),
        Task::Image(args) => image::run(args),
        Task::Deploy(args) => deploy::run(args),
        Task::Kubernetes(binary) => kubernetes::run(&binary),
        Task::Compose(binary) => deploy::compose::test(&binary),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
