//! The cases that tests/cases declares.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use clap::ValueEnum;

use crate::arch::Arch;
use crate::guest::{Cgroups, Docker, Extra, Kernel};
use crate::shell::{self, Run};
use crate::{paths, tools};

/// Cases with the same host can run in one guest.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Host {
    pub arch: Arch,
    pub kernel: Kernel,
    pub cgroups: Cgroups,
    pub docker: Docker,
    pub extra: Extra,
    pub bare: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Tier {
    Ci,
    Wide,
    Alarmist,
}

#[derive(Clone)]
pub struct Case {
    /// `topic/name`
    pub name: String,
    pub host: Host,
    pub time_limit: Duration,
    tier: Tier,
}

impl Case {
    /// Whether the alarmist runs beside the case.
    pub fn has_alarmist(&self) -> bool {
        self.tier == Tier::Alarmist
    }
}

pub fn read() -> Result<Vec<Case>> {
    let listing = shell::command(tools::program("python3", "python3")?)
        .args(["-B", "-m", "rig", "list"])
        .current_dir(paths::repo("tests"))
        .read()?;
    listing.lines().map(parse).collect()
}

fn parse(line: &str) -> Result<Case> {
    fn value<T: ValueEnum>(word: &str) -> Result<T> {
        T::from_str(word, false).map_err(|error| anyhow!(error))
    }
    let words: Vec<_> = line.split(' ').collect();
    let [name, tier, arch, kernel, cgroups, init, docker, extra, seconds] = words[..] else {
        bail!("a file in tests/cases printed something when it was imported: {line}");
    };
    let (kernel, cgroups, docker, extra) = (value(kernel)?, value(cgroups)?, value(docker)?, value(extra)?);
    Ok(Case {
        name: name.to_owned(),
        host: Host { arch: value(arch)?, kernel, cgroups, docker, extra, bare: init == "bare" },
        time_limit: Duration::from_secs(seconds.parse()?),
        tier: value(tier)?,
    })
}

/// The cases that `name` stands for. One that is only in the other tier can still be asked for by name.
/// The runs with the alarmist are picked only by `alarmist`, or by `alarmist/` before a name.
pub fn select(catalog: &[Case], name: &str, wide: bool) -> Vec<Case> {
    let name = name.replace('_', "-");
    let (name, has_alarmist) = match name.strip_prefix("alarmist/") {
        Some(rest) => (rest, true),
        None if name == "alarmist" => ("guests", true),
        None => (name.as_str(), false),
    };
    let (in_tier, others): (Vec<_>, Vec<_>) = catalog
        .iter()
        .filter(|case| case.has_alarmist() == has_alarmist)
        .filter(|case| name == "guests" || case.name == name || case.name.split('/').any(|part| part == name))
        .cloned()
        .partition(|case| (case.tier != Tier::Ci) == wide);
    if in_tier.is_empty() { others } else { in_tier }
}

/// The catalog as `--arch` has it. A case that is not declared for the architecture can still be asked for by
/// name: its guests on the main kernel are moved there, and are in CI's tier.
pub fn on_architecture(catalog: &[Case], arch: Arch) -> Vec<Case> {
    let is_declared =
        |case: &Case| catalog.iter().any(|other| other.name == case.name && other.host.arch == arch);
    let is_usual = |host: Host| host == Host { bare: host.bare, ..Host::default() };
    let on_it = |case: &Case| match is_declared(case) {
        true => (case.host.arch == arch).then(|| case.clone()),
        false => is_usual(case.host).then(|| Case {
            host: Host { arch, kernel: Kernel::usual_on(arch), ..case.host },
            tier: Tier::Ci,
            ..case.clone()
        }),
    };
    catalog.iter().filter(|case| !case.has_alarmist()).filter_map(on_it).collect()
}

impl fmt::Display for Case {
    /// The name, and whatever is unusual about the host.
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fn unusual<T: ValueEnum + Default + PartialEq>(label: &str, value: T) -> Option<String> {
            let name = value.to_possible_value().filter(|_| value != T::default())?;
            Some(format!("{label} {}", name.get_name()))
        }
        if self.has_alarmist() {
            write!(out, "alarmist/")?;
        }
        let Host { arch, kernel, cgroups, docker, .. } = self.host;
        let traits = [
            unusual("on", arch),
            unusual("Linux", kernel),
            unusual("cgroup", cgroups),
            unusual("Docker", docker),
        ];
        match traits.into_iter().flatten().collect::<Vec<_>>().join(", ").as_str() {
            "" => write!(out, "{}", self.name),
            traits => write!(out, "{} [{traits}]", self.name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_picks_a_case_or_a_topic() {
        let lines = [
            "docker/proxy ci amd64 6.12 v2 systemd 26 none 300",
            "docker/proxy wide amd64 5.10 hybrid systemd 20.10 none 300",
            "docker/proxy-slow wide amd64 6.12 v2 bare 26 nomad 900",
        ];
        let catalog: Vec<_> = lines.into_iter().map(|line| parse(line).unwrap()).collect();
        let picked =
            |name, wide| select(&catalog, name, wide).iter().map(Case::to_string).collect::<Vec<_>>();
        assert_eq!(picked("proxy", false), ["docker/proxy"]);
        assert_eq!(picked("proxy", true), ["docker/proxy [Linux 5.10, cgroup hybrid, Docker 20.10]"]);
        assert_eq!(picked("docker", false), ["docker/proxy"]);
        assert_eq!(picked("proxy_slow", false), ["docker/proxy-slow"]);
        assert!(picked("ledger", false).is_empty());
    }

    #[test]
    fn the_alarmist_runs_only_when_it_is_named() {
        let catalog = [
            "docker/ok-restart ci amd64 6.12 v2 systemd 26 none 300",
            "docker/ok-restart alarmist amd64 6.12 v2 systemd 26 none 300",
            "host/ok-nat alarmist amd64 6.12 v2 bare 26 none 300",
        ]
        .map(|line| parse(line).unwrap());
        for wide in [false, true] {
            let picked = |name| select(&catalog, name, wide).iter().map(Case::to_string).collect::<Vec<_>>();
            assert_eq!(picked("ok-restart"), ["docker/ok-restart"]);
            assert_eq!(picked("alarmist"), ["alarmist/docker/ok-restart", "alarmist/host/ok-nat"]);
            assert_eq!(picked("alarmist/ok-nat"), ["alarmist/host/ok-nat"]);
            assert_eq!(picked("alarmist/docker/ok-restart"), ["alarmist/docker/ok-restart"]);
        }
        assert!(select(&on_architecture(&catalog, Arch::Arm64), "alarmist", true).is_empty());
    }

    #[test]
    fn an_architecture_has_its_own_cases_and_borrows_others_by_name() {
        let lines = [
            "docker/proxy ci amd64 6.12 v2 systemd 26 none 300",
            "docker/proxy wide arm64 6.1 v2 systemd 26 none 300",
            "log/pipe ci amd64 6.12 v2 bare 26 none 300",
            "log/pipe wide amd64 5.10 v2 bare 26 none 300",
        ];
        let catalog = on_architecture(&lines.map(|line| parse(line).unwrap()), Arch::Arm64);
        let picked = |name| select(&catalog, name, true).iter().map(Case::to_string).collect::<Vec<_>>();
        assert_eq!(picked("guests"), ["docker/proxy [on arm64, Linux 6.1]"]);
        assert_eq!(picked("pipe"), ["log/pipe [on arm64]"]);
    }
}
