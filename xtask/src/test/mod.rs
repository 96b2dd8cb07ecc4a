//! `cargo xtask test`: the unit tests, then the cases of tests/cases in guests.

mod artefacts;
mod catalog;
mod install;
mod pool;
mod room;
mod schedule;
mod unit;

use std::fmt::Display;
use std::num::NonZero;
use std::ops::AddAssign;
use std::time::Instant;

use anyhow::{Result, ensure};

use self::catalog::Case;
use self::schedule::Work::{self, Building, InGuest};
use crate::agent::{Alarmist, Binary};
use crate::arch::Arch;
use crate::guest::Kernel;
use crate::{deploy, plugin};

type Suite = fn(&Binary) -> Tally;

/// Tests that are neither unit tests nor cases. All but the first take too long for CI.
/// A name also picks those that begin with it.
const SUITES: [(&str, Work, Suite); 8] = [
    ("schema", Building, |_| Tally::attempt("schema", unit::goldens_fit_the_released_schema)),
    ("install", Building, |_| install::run()),
    ("plugin-builds", Building, |_| {
        Tally::attempt("plugin-builds", || plugin::build_for(&plugin::SYSTEMS).map(drop))
    }),
    ("dist-files", Building, |_| Tally::attempt("dist-files", artefacts::are_well_formed)),
    ("dist-reproducible", Building, |_| Tally::attempt("dist-reproducible", artefacts::are_reproducible)),
    ("dashboards", InGuest, |binary| Tally::attempt("dashboards", || deploy::grafana::test(binary))),
    ("compose-usual", InGuest, |binary| Tally::attempt("compose-usual", || deploy::compose::test(binary))),
    ("compose-old-docker", InGuest, |binary| {
        Tally::attempt("compose-old-docker", || deploy::compose::test_old_docker(binary))
    }),
];

#[derive(clap::Args)]
pub struct Args {
    /// Run only these: a case (docker-proxy-orphaned), a topic (docker-leaks), `guests`, `unit`, `schema`,
    /// `alarmist`, `alarmist/CASE`, `install`, `plugin-builds`, `dist`, `dashboards` or `compose`.
    /// Any other name picks unit tests.
    names: Vec<String>,
    /// Run what CI leaves out: other kernels, engines and architectures, the slow cases, the alarmist, the
    /// released files, the dashboards, Kubernetes and Compose. It tests the static binary
    #[arg(long)]
    wide: bool,
    /// Run the cases for this architecture. Any other case can be tried there by its name
    #[arg(long, value_enum)]
    arch: Option<Arch>,
    /// Run only the cases on this kernel
    #[arg(long, value_enum)]
    kernel: Option<Kernel>,
    /// How many guests run side by side
    #[arg(short, long, default_value = "2")]
    jobs: NonZero<usize>,
    /// Show each case's log even if it passes
    #[arg(short, long)]
    verbose: bool,
    /// Print the cases and run none
    #[arg(long)]
    list: bool,
    #[command(flatten)]
    binary: Binary,
    #[command(flatten)]
    alarmist: Alarmist,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    passed: u32,
    failed: u32,
}

impl Tally {
    fn of(passed: bool) -> Self {
        Self { passed: passed.into(), failed: (!passed).into() }
    }

    /// Runs one test, and prints its verdict.
    fn attempt(name: &str, test: impl FnOnce() -> Result<()>) -> Self {
        let started = Instant::now();
        let result = test().inspect_err(|error| println!("{error:#}"));
        println!("{}", verdict(result.is_ok(), name, started));
        Self::of(result.is_ok())
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.passed += other.passed;
        self.failed += other.failed;
    }
}

fn verdict(passed: bool, name: impl Display, started: Instant) -> String {
    format!("{}  {name} ({} s)", if passed { "ok  " } else { "FAIL" }, started.elapsed().as_secs())
}

pub fn run(args: Args) -> Result<()> {
    let names = match (&args.names[..], args.arch, args.wide) {
        ([], Some(_), _) => vec!["guests"],
        ([], None, false) => vec!["unit", "schema", "guests"],
        ([], None, true) => vec!["guests", "alarmist", "dist", "install", "dashboards", "compose"],
        (names, ..) => names.iter().map(String::as_str).collect(),
    };
    let (mut catalog, mut wide) = (catalog::read()?, args.wide);
    match args.arch {
        None => {}
        Some(Arch::Amd64) => catalog.retain(|case| case.host.arch == Arch::Amd64),
        // CI runs on no other architecture.
        Some(arch) => (catalog, wide) = (catalog::on_architecture(&catalog, arch), true),
    }
    let mut cases: Vec<Case> = Vec::new();
    let (mut unit_filters, mut suites) = (Vec::new(), Vec::new());
    for name in names {
        let named =
            SUITES.iter().filter(|(known, ..)| *known == name || known.starts_with(&format!("{name}-")));
        if named.clone().next().is_some() {
            suites.extend(named.map(|(_, work, suite)| (*work, *suite)));
            continue;
        }
        match catalog::select(&catalog, name, wide) {
            selected if !selected.is_empty() => cases.extend(selected),
            _ if name == "unit" => unit_filters.push(""),
            _ => unit_filters.push(name),
        }
    }
    cases.retain(|case| args.kernel.is_none_or(|kernel| case.host.kernel == kernel));
    if args.list {
        cases.iter().for_each(|case| println!("{case}"));
        return Ok(());
    }

    if args.wide && args.names.is_empty() {
        room::check_for_the_wide_run()?;
    }
    let mut tally = Tally::default();
    for filter in unit_filters {
        tally += unit::run(filter)?;
    }
    tally += schedule::run_cases(cases, &args)?;
    tally += schedule::run_suites(suites, &args.binary);
    println!("{} passed, {} failed", tally.passed, tally.failed);
    ensure!(tally.passed + tally.failed > 0, "no case fits; `cargo xtask test --list` prints them");
    ensure!(tally.failed == 0, "a test failed; `cargo xtask test NAME` runs it alone");
    Ok(())
}
