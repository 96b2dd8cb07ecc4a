//! `cargo xtask lint`: every check that reads the sources and runs none of them.

use anyhow::{Result, ensure};

use crate::shell::{self, Run};
use crate::{paths, tools};

type Check = fn() -> Result<()>;

const CHECKS: [(&str, Check); 7] = [
    ("rust", rust),
    ("ebpf", crate::ebpf::lint),
    ("licences", licences),
    ("shell", shell_scripts),
    ("python", python),
    ("workflows", workflows),
    ("deploy", crate::deploy::check),
];

#[derive(clap::Args)]
pub struct Args {
    /// Run only these checks
    #[arg(value_parser = CHECKS.map(|(name, _)| name))]
    checks: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    let mut failed = Vec::new();
    for (name, check) in CHECKS {
        if args.checks.is_empty() || args.checks.iter().any(|wanted| wanted == name) {
            eprintln!("==> Checking: {name}");
            if let Err(error) = check() {
                eprintln!("{error:#}");
                failed.push(name);
            }
        }
    }
    ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
    Ok(())
}

fn rust() -> Result<()> {
    shell::cargo().args(["fmt", "--all", "--check"]).run()?;
    for features in [None, Some("--all-features")] {
        shell::cargo()
            .args(["clippy", "--quiet", "--locked", "--all-targets"])
            .args(features)
            .args(["--", "-D", "warnings"])
            .run()?;
    }
    Ok(())
}

fn licences() -> Result<()> {
    let cargo_deny = match shell::find("cargo-deny") {
        Some(program) => program,
        None => tools::conda("deny", &["cargo-deny"])?.join("cargo-deny"),
    };
    shell::command(cargo_deny).args(["--locked", "check", "licenses", "sources"]).run()
}

fn shell_scripts() -> Result<()> {
    let scripts = shell::command("git").args(["ls-files", "*.sh", ".ci/run"]).read()?;
    shell::command(tools::program("shellcheck", "shellcheck")?).args(scripts.lines()).run()
}

fn workflows() -> Result<()> {
    // actionlint hands each step's script to shellcheck.
    let shellcheck = tools::program("shellcheck", "shellcheck")?;
    let actionlint = tools::conda("actionlint", &["actionlint=1.7"])?.join("actionlint");
    shell::command(actionlint).arg("-shellcheck").arg(shellcheck).run()
}

fn python() -> Result<()> {
    let programs = tools::pip("lint", &["ruff==0.14.0", "mypy==1.18.2"])?;
    let run = |program: &str, args: &[&str]| {
        shell::command(programs.join(program))
            .current_dir(paths::repo("tests"))
            // Out of tests/, all of which is copied into every guest.
            .env("MYPY_CACHE_DIR", paths::target("mypy"))
            .env("RUFF_NO_CACHE", "true")
            .args(args)
            .run()
    };
    run("ruff", &["format", "--check", "--quiet"])?;
    run("ruff", &["check", "--quiet"])?;
    run("mypy", &["."])
}
