//! `portleak doctor`. With an agent running it reports on that agent; without one it tries everything itself.

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::thread::CapabilitySet;

use super::Exit;
use super::args::Format;
use super::ledger_client::LedgerClient;
use super::screen;
use crate::daemon::answers::mismatch;
use crate::model::{Answer, Check, Diagnosis, Health, Problem, Query, SCHEMA, source};
use crate::report::show::doctor::show;
use crate::serve::control;
use crate::settings::Settings;
use crate::sources::host::{self, HOST};
use crate::sources::systemd::{UNIT, Unit};
use crate::sources::{cgroup, nat, probes, stacks};

const OLDEST_KERNEL: (u32, u32) = (5, 10);
const NEARLY_FULL_PERCENT: u64 = 90;
const TIME_TO_START: Duration = Duration::from_secs(5);

pub fn diagnose(node: String, sources: impl Iterator<Item = Health>) -> Diagnosis {
    Diagnosis { schema: SCHEMA, node, checks: sources.map(check).collect(), has_no_agent: false }
}

fn check(health: Health) -> Check {
    let name = if health.source == source::PROCESSES { "host_view".to_owned() } else { health.source };
    let unreadable = health.unreadable.first().map(|first| {
        let cause = format!("{} in all cannot be read, among them this: {first}", health.unreadable.len());
        Problem::new(cause, "report it, with the output of portleak scan")
    });
    let Some(mut problem) = health.failure.or(unreadable) else {
        return Check { name, ok: true, unsupported: false, detail: health.detail, fix: None };
    };
    let fix = problem.fix.take().unwrap_or("run with --log-level debug, and see docs/limits.md".to_owned());
    Check {
        name,
        ok: false,
        unsupported: problem.is_kernels_limit,
        detail: problem.to_string(),
        fix: Some(fix),
    }
}

pub fn run(settings: &Settings, format: Format) -> Result<Exit> {
    if !host::is_privileged() {
        let user = Problem::new("this user is not root, and so cannot check the rest", "run it with sudo");
        let checks = [("kernel", kernel()), ("btf", btf()), ("user", Err(user))];
        let checks = checks.into_iter().map(|(name, outcome)| Health::new(name, outcome));
        screen::print_as(format, &diagnose(settings.node_name.clone(), checks), show)?;
        return Ok(Exit::Trouble);
    }
    let has_unit = wait_for_unit(settings);
    let mut client = LedgerClient::new(settings);
    let Answer::Health { node, sources } = client.ask(&Query::Health)? else { return Err(mismatch()) };
    let agent = match client.agent_failure.take() {
        Some(failure) => Err(failure),
        None if client.is_agent() => Ok("it runs, and the checks below are its own".to_owned()),
        None if has_unit => Err(Problem::new(
            format!("{UNIT} is active, but no agent answers in {}", settings.state_dir.display()),
            "give doctor the unit's --state-dir, or read `journalctl -u portleak -n 20`",
        )),
        None => Unit::read().filter(Unit::is_down).map_or(Ok("none runs, so nothing is watched between commands".to_owned()), |unit| {
            let [state, detail, result, restarts] = ["ActiveState", "SubState", "Result", "NRestarts"].map(|it| unit.get(it));
            Err(Problem::new(
                format!("none runs, and {UNIT} is {state} ({detail}), with the result {result} after {restarts} restarts"),
                if state == "inactive" { "systemctl start portleak" } else { "read why in `journalctl -u portleak -n 20`" },
            ))
        }),
    };
    let has_webhook = sources.iter().any(|health| health.source == "webhook");
    let no_webhook = if client.is_agent() || settings.webhooks.len() + settings.broken_webhooks.len() == 0 {
        "none is set"
    } else {
        "only a running agent calls it"
    };
    let host = [
        ("kernel", kernel()),
        ("btf", btf()),
        ("cgroups", cgroups()),
        ("capabilities", capabilities()),
        ("forwarding", forwarding()),
        ("conntrack_room", conntrack_room()),
        ("agent", agent),
    ];
    let checks = (host.into_iter().map(|(name, outcome)| Health::new(name, outcome)))
        .chain(sources)
        .chain((!has_webhook).then(|| Health::new("webhook", Ok(no_webhook.to_owned()))));
    let diagnosis = Diagnosis { has_no_agent: !client.is_agent(), ..diagnose(node, checks) };
    screen::print_as(format, &diagnosis, show)?;
    Ok(if diagnosis.checks.iter().all(|check| check.ok) { Exit::Fine } else { Exit::Trouble })
}

/// systemd calls the unit active before its agent has a socket. Says whether an agent is to be expected.
fn wait_for_unit(settings: &Settings) -> bool {
    let socket = control::socket_path(&settings.state_dir);
    let is_missing = || {
        UnixStream::connect(&socket)
            .is_err_and(|error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused))
    };
    let is_units = settings.is_default("state_dir") || settings.is_from_default_file("state_dir");
    let is_active = || Unit::read().is_some_and(|unit| unit.get("ActiveState") == "active");
    if !(is_units && is_missing() && is_active()) {
        return false;
    }
    let began = Instant::now();
    while is_missing() && began.elapsed() < TIME_TO_START {
        std::thread::sleep(Duration::from_millis(50));
    }
    is_active()
}

fn kernel() -> Result<String, Problem> {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    let description = format!("Linux {release} on {}", system.machine().to_string_lossy());
    match (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= OLDEST_KERNEL {
        true => Ok(description),
        false => Err(Problem::new(
            format!("{description} is older than portleak is made for"),
            "use Linux 5.10 or later",
        )),
    }
}

fn btf() -> Result<String, Problem> {
    const PATH: &str = "/sys/kernel/btf/vmlinux";
    match host::metadata(PATH) {
        Ok(file) if file.len() > 0 => Ok(PATH.to_owned()),
        _ => Err(Problem { effect: Some("the agent can only poll".to_owned()), ..probes::no_btf() }),
    }
}

fn cgroups() -> Result<String, Problem> {
    match cgroup::layout() {
        _ if !host::exists("/proc/self/cgroup") => {
            Err(Problem::new("the kernel has no cgroups", "use one that has"))
        }
        "v2" => Ok("v2".to_owned()),
        "v1" if !HOST.has("/") => Ok("v1 or hybrid".to_owned()),
        layout => {
            Ok(format!("{layout}, so a socket's container is known only if the agent saw it bound or held"))
        }
    }
}

/// Only a published port needs it, and only for clients on another link.
fn forwarding() -> Result<String, Problem> {
    let has_forwards = || nat::forwards().is_ok_and(|all| all.iter().any(|it| it.mapping.target.is_ipv4()));
    match stacks::forwards_ipv4() {
        true => Ok("on".to_owned()),
        false if has_forwards() && stacks::has_default_route() => Err(Problem::new(
            "IPv4 forwarding is off, so no client outside reaches a published port",
            "sysctl -w net.ipv4.ip_forward=1",
        )),
        false => Ok("off, and no published port needs it".to_owned()),
    }
}

fn conntrack_room() -> Result<String, Problem> {
    let Some(table) = stacks::conntrack_use() else { return Ok("conntrack is not loaded".to_owned()) };
    let used = format!("{} entries of {}", table.count, table.limit);
    match table.limit > 0 && table.count * 100 >= table.limit * NEARLY_FULL_PERCENT {
        true => Err(Problem::new(
            format!("the table has {used}, and once it is full new connections are dropped"),
            format!("sysctl -w net.netfilter.nf_conntrack_max={}", table.roomier_limit()),
        )),
        false => Ok(used),
    }
}

fn capabilities() -> Result<String, Problem> {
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
        false => Err(Problem::new(
            format!("this process lacks {}", missing.join(", ")),
            "run it as root, or add them to its container",
        )),
    }
}
