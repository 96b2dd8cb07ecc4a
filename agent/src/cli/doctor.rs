//! `portleak doctor`. With an agent running it reports on that agent; without one it tries everything itself.

use anyhow::Result;
use rustix::thread::CapabilitySet;
use schemars::JsonSchema;
use serde::Serialize;

use super::Exit;
use super::args::Format;
use super::judge::{Judge, mismatch};
use super::screen::{self, Screen, Tone};
use crate::model::{Answer, Health, Query, SCHEMA, source};
use crate::settings::Settings;
use crate::sources::census::cgroup;
use crate::sources::files::HOST;
use crate::text;

const OLDEST_KERNEL: (u32, u32) = (5, 10);

/// `portleak doctor -o json`
#[derive(Serialize, JsonSchema)]
pub struct Diagnosis {
    schema: u32,
    node: String,
    checks: Vec<Check>,
}

#[derive(Serialize, JsonSchema)]
struct Check {
    name: String,
    ok: bool,
    detail: String,
    fix: Option<String>,
}

impl Diagnosis {
    pub fn new(node: String, sources: impl Iterator<Item = Health>) -> Self {
        Self { schema: SCHEMA, node, checks: sources.map(Check::from).collect() }
    }
}

impl From<Health> for Check {
    fn from(health: Health) -> Self {
        let name = if health.source == source::PROCESSES { "host_view".to_owned() } else { health.source };
        let unreadable = health.unreadable.first().map(|first| {
            format!("{} in all cannot be read, among them this: {first}; report it, with the output of portleak scan", health.unreadable.len())
        });
        match health.failure.or(unreadable).as_deref().map(text::cause_and_fix) {
            None => Self { name, ok: true, detail: health.detail, fix: None },
            Some((cause, fix)) => {
                Self { name, ok: false, detail: cause.to_owned(), fix: Some(fix.to_owned()) }
            }
        }
    }
}

pub fn run(settings: &Settings, format: Format) -> Result<Exit> {
    let mut judge = Judge::new(settings);
    let Answer::Health { node, sources } = judge.ask(&Query::Health)? else { return Err(mismatch()) };
    let agent = match judge.agent_failure.take() {
        Some(failure) => Err(failure),
        None if judge.is_agent() => Ok("it runs, and the checks below are its own".to_owned()),
        None => Ok("none runs, so nothing is watched between commands".to_owned()),
    };
    let has_webhook = sources.iter().any(|health| health.source == "webhook");
    let no_webhook = if judge.is_agent() || settings.webhooks.is_empty() {
        "none is set"
    } else {
        "only a running agent calls it"
    };
    let host = [
        ("kernel", kernel()),
        ("btf", btf()),
        ("cgroups", cgroups()),
        ("capabilities", capabilities()),
        ("agent", agent),
    ];
    let checks = (host.into_iter().map(|(name, outcome)| Health::new(name, outcome)))
        .chain(sources)
        .chain((!has_webhook).then(|| Health::new("webhook", Ok(no_webhook.to_owned()))));
    let diagnosis = Diagnosis::new(node, checks);
    screen::print_as(format, &diagnosis, show)?;
    Ok(if diagnosis.checks.iter().all(|check| check.ok) { Exit::Fine } else { Exit::Trouble })
}

pub fn show(screen: &mut Screen, Diagnosis { node, checks, .. }: &Diagnosis) {
    match checks.iter().filter(|check| !check.ok).count() {
        0 => screen.paragraph(Tone::Good, &format!("All is well on {node}.")),
        failing => screen.paragraph(
            Tone::Warning,
            &format!("portleak is degraded on {node}: {} failed.", text::count(failing, "check")),
        ),
    }
    screen.blank();
    for check in checks {
        let (tone, mark) = if check.ok { (Tone::Good, "ok") } else { (Tone::Bad, "FAIL") };
        screen.hanging(&[(tone, mark, 6), (Tone::Strong, &check.name, 20)], &check.detail);
        if let Some(fix) = &check.fix {
            screen.hanging(&[(Tone::Plain, "", 26)], &format!("Fix: {fix}"));
        }
    }
}

fn kernel() -> Result<String, String> {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    let description = format!("Linux {release} on {}", system.machine().to_string_lossy());
    match (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= OLDEST_KERNEL {
        true => Ok(description),
        false => Err(format!("{description} is older than portleak is made for; use Linux 5.10 or later")),
    }
}

fn btf() -> Result<String, String> {
    const PATH: &str = "/sys/kernel/btf/vmlinux";
    match std::fs::metadata(PATH) {
        Ok(file) if file.len() > 0 => Ok(PATH.to_owned()),
        _ => Err(format!(
            "there is no {PATH}, so the agent can only poll; use a kernel built with CONFIG_DEBUG_INFO_BTF"
        )),
    }
}

fn cgroups() -> Result<String, String> {
    match cgroup::layout() {
        _ if !std::path::Path::new("/proc/self/cgroup").exists() => {
            Err("the kernel has no cgroups; use one that has".to_owned())
        }
        "v2" => Ok("v2".to_owned()),
        "v1" if !HOST.has("/") => Ok("v1 or hybrid".to_owned()),
        layout => {
            Ok(format!("{layout}, so a socket's container is known only if the agent saw it bound or held"))
        }
    }
}

fn capabilities() -> Result<String, String> {
    let own = rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let needed = [
        ("CAP_BPF", CapabilitySet::BPF | CapabilitySet::SYS_ADMIN),
        ("CAP_PERFMON", CapabilitySet::PERFMON | CapabilitySet::SYS_ADMIN),
        ("CAP_SYS_PTRACE", CapabilitySet::SYS_PTRACE),
        ("CAP_NET_ADMIN", CapabilitySet::NET_ADMIN),
        ("CAP_DAC_READ_SEARCH", CapabilitySet::DAC_READ_SEARCH | CapabilitySet::DAC_OVERRIDE),
    ];
    let missing: Vec<&str> =
        needed.iter().filter(|(_, any_of)| !own.intersects(*any_of)).map(|(name, _)| *name).collect();
    match missing.is_empty() {
        true => Ok("all that watching needs".to_owned()),
        false => Err(format!(
            "this process lacks {}; run it as root, or add them to its container",
            missing.join(", ")
        )),
    }
}
