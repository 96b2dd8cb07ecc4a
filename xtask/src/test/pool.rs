//! Runs cases in a few guests side by side. A guest serves one case after another until one fails.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Error, Result, bail};

use super::catalog::{Case, Host};
use super::{Tally, verdict};
use crate::arch::Arch;
use crate::guest::{Cluster, Extra, Guest, Job, Running};
use crate::paths;

const TIME_TO_BOOT: Duration = Duration::from_secs(300);
/// The guest enforces a case's own limit, and has this long to say why it failed.
const TIME_TO_REPORT: Duration = Duration::from_secs(60);

pub struct Binaries {
    /// portleak, for each architecture that the cases run on.
    pub agents: BTreeMap<Arch, PathBuf>,
    /// For amd64, if a case needs it.
    pub alarmist: Option<PathBuf>,
}

pub fn run(mut cases: Vec<Case>, binaries: &Binaries, jobs: NonZero<usize>, verbose: bool) -> Result<Tally> {
    // The cases with real engines take longest, so they start first and the quick ones fill the gaps.
    cases.sort_by_key(|case| case.host.bare);
    println!("running {} cases in guests", cases.len());
    let queue = Mutex::new(cases);
    thread::scope(|scope| {
        let workers: Vec<_> = (0..jobs.get())
            .map(|index| {
                let worker = Worker { queue: &queue, binaries, verbose, starts_bare: index % 2 == 1 };
                scope.spawn(move || worker.run())
            })
            .collect();
        let mut tally = Tally::default();
        for worker in workers {
            tally += worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?;
        }
        Ok(tally)
    })
}

struct Booted {
    guest: Running,
    /// Runs as long as its node.
    _cluster: Option<Cluster>,
}

struct Worker<'a> {
    queue: &'a Mutex<Vec<Case>>,
    binaries: &'a Binaries,
    verbose: bool,
    /// Workers begin on different hosts, so that fewer of them boot each one and start its engines.
    starts_bare: bool,
}

impl Worker<'_> {
    fn run(&self) -> Result<Tally> {
        let mut tally = Tally::default();
        let mut host = Host { bare: self.starts_bare, ..Host::default() };
        let mut idle_guest = None;
        while let Some(case) = self.take_case(host) {
            let taken = Instant::now();
            // The error itself is returned only when the other workers have finished, perhaps in hours.
            let report = |error: &Error| println!("{}\n      {error:#}", verdict(false, &case, taken));
            let mut booted = match idle_guest.take().filter(|_| case.host == host) {
                Some(booted) => booted,
                None => self.boot(case.host).inspect_err(report)?,
            };
            host = case.host;
            let started = Instant::now();
            let (passed, mut log) = self.run_case(&mut booted.guest, &case)?;
            if passed.is_none() {
                log += &booted
                    .guest
                    .wait()
                    .map_or_else(|error| error.to_string(), |_| "the runner ended".into());
                log.push('\n');
            } else if passed == Some(true) {
                idle_guest = Some(booted);
            }
            print!("{}\n{log}", verdict(passed == Some(true), &case, started));
            tally += Tally::of(passed == Some(true));
        }
        Ok(tally)
    }

    fn take_case(&self, preferred: Host) -> Option<Case> {
        let mut queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        let same_host = queue.iter().position(|case| case.host == preferred);
        let same_init = || queue.iter().position(|case| case.host.bare == preferred.bare);
        let index = same_host.or_else(same_init).unwrap_or(0);
        (index < queue.len()).then(|| queue.remove(index))
    }

    fn boot(&self, host: Host) -> Result<Booted> {
        let agent = &self.binaries.agents[&host.arch];
        let job = Job::python("rig serve", agent)?;
        if let Some(alarmist) = &self.binaries.alarmist {
            // Not under /usr, where the package cases look for what a removal has left.
            job.add("overlay/opt/portleak-alarmist", alarmist)?;
        }
        job.add("deploy", paths::repo("deploy"))?;
        if let Some(programs) = host.docker.programs()? {
            job.add("overlay", programs)?;
        }
        host.extra.add_to(&job, host.arch)?;
        let Host { arch, kernel, cgroups, bare, .. } = host;
        let kernel_args = match host.extra {
            Extra::Lockdown => "lockdown=confidentiality",
            _ => host.docker.kernel_args(),
        };
        let cluster =
            host.extra.kubernetes().map(|release| Cluster::start(release, &job, agent)).transpose()?;
        let qemu_args = cluster.as_ref().map(Cluster::qemu_args).transpose()?.unwrap_or_default();
        let guest = Guest {
            arch,
            kernel,
            cgroups,
            bare,
            kernel_args,
            qemu_args,
            time_limit: TIME_TO_BOOT,
            ..Guest::default()
        };
        let mut running = guest.start(&job)?;
        while let Some(line) = running.next_line() {
            if line == "ready" {
                return Ok(Booted { guest: running, _cluster: cluster });
            }
            println!("{line}");
        }
        bail!("the guest's test runner ended with status {}", running.wait()?)
    }

    /// Whether the case passed, if the guest lived to say so, and its log.
    fn run_case(&self, guest: &mut Running, case: &Case) -> Result<(Option<bool>, String)> {
        guest.allow(case.time_limit + TIME_TO_REPORT);
        let verbose = if self.verbose { "verbose" } else { "" };
        let alarmist = if case.has_alarmist() { "alarmist" } else { "" };
        guest.send(&format!("{} {verbose} {alarmist}", case.name))?;
        let mut log = String::new();
        while let Some(line) = guest.next_line() {
            match line.as_str() {
                "passed" | "failed" => return Ok((Some(line == "passed"), log)),
                _ => log += &format!("      {line}\n"),
            }
        }
        Ok((None, log))
    }
}
