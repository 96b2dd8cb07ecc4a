//! Everything that sets up, builds, tests and packages portleak: `cargo xtask --help`.

mod agent;
mod arch;
mod audit;
mod bench;
mod components;
mod cross;
mod demo;
mod deploy;
mod dist;
mod ebpf;
mod files;
mod first_release;
mod guest;
mod image;
mod licences;
mod lint;
mod paths;
mod plugin;
mod script;
mod shell;
mod test;
mod tools;

use std::process::ExitCode;

use clap::Parser;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Builds, tests and packages portleak. Each task installs what it lacks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Leak a port with real Docker in a guest, and show portleak catching it
    Demo(agent::Binary),
    /// Run the unit tests, and the end-to-end cases in guests
    Test(test::Args),
    /// Measure what portleak costs, beside the tools that it replaces
    Bench(bench::Args),
    /// Check formatting, lints, types, licences and generated files
    Lint(lint::Args),
    /// Check the dependencies against security advisories
    Audit(audit::Args),
    /// Compile the kernel programs into the objects that the agent embeds
    Ebpf(ebpf::Args),
    /// Run a script of your own in a throwaway guest
    Guest(script::Args),
    /// Write the tarballs, packages, image, chart, plugin and SBOM of a release to target/dist
    Dist(dist::Args),
    /// Write the container image as an OCI archive, with no engine and no registry
    Image(image::Args),
    /// Generate the plain manifest and the dashboards, and check the chart, the alerts and the dashboards
    Deploy(deploy::Args),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Demo(binary) => demo::run(binary),
        Task::Test(args) => test::run(args),
        Task::Bench(args) => bench::run(args),
        Task::Lint(args) => lint::run(args),
        Task::Audit(args) => audit::run(args),
        Task::Ebpf(args) => ebpf::run(args),
        Task::Guest(args) => script::run(args),
        Task::Dist(args) => dist::run(args),
        Task::Image(args) => image::run(args),
        Task::Deploy(args) => deploy::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
