//! Which program attaches where, and what stands in for it when it cannot.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use aya::programs::{BtfTracePoint, CgroupAttachMode, CgroupSock, FEntry, FExit};
use rustix::fs::OFlags;

use super::btf::{FUNCTION, TYPEDEF};
use super::counters::{Changes, Counters};
use super::object::{Object, explain, program};
use crate::model::{Health, Problem};
use crate::sources::host;
use crate::sources::host::HOST;

/// What `--disable-hooks` can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Hook {
    Bind,
    Listen,
    Release,
    Exit,
    Cgroup,
    Drops,
    Iterator,
    Fentry,
    All,
}

pub fn disabled_by_flag() -> Problem {
    Problem::new("it is switched off", "take it out of disable_hooks")
}

pub fn is_disabled(disabled: &BTreeSet<Hook>, hook: Hook) -> bool {
    disabled.contains(&hook) || disabled.contains(&Hook::All)
}

pub const SOURCES: [&str; 7] = [
    "probe_bind",
    "probe_failed_binds",
    "probe_listen",
    "probe_release",
    "probe_exit",
    "probe_cgroup",
    "probe_drops",
];

pub fn targets() -> Vec<(u8, String)> {
    let functions = [
        "inet_bind",
        "inet6_bind",
        "mptcp_bind",
        "inet_listen",
        "mptcp_listen",
        "inet_release",
        "security_file_receive",
        "nf_setsockopt",
        "tcp_conn_request",
    ];
    let tracepoints = ["inet_sock_set_state", "sched_process_exit", "cgroup_notify_populated", "kfree_skb"];
    let functions = functions.into_iter().map(|name| (FUNCTION, name.to_owned()));
    functions.chain(tracepoints.map(|name| (TYPEDEF, format!("btf_trace_{name}")))).collect()
}

/// The socket events that need the state tracepoint, with the reason.
#[derive(Clone, Default)]
pub struct Fallbacks {
    pub bind: Option<Problem>,
    pub listen: Option<Problem>,
    pub release: Option<Problem>,
}

impl Fallbacks {
    pub fn state_hook_events(&self) -> u32 {
        u32::from(self.listen.is_some()) << super::abi::LISTEN
            | u32::from(self.release.is_some()) << super::abi::RELEASE
    }
}

impl Object {
    /// Attaches the preferred hook of each socket event that has no fallback yet, and notes those that fail.
    pub fn attach_preferred(&mut self, disabled: &BTreeSet<Hook>, fallbacks: &mut Fallbacks) {
        type Attach = fn(&mut Object) -> Result<()>;
        let events: [(Hook, &mut Option<Problem>, Attach); 3] = [
            (Hook::Bind, &mut fallbacks.bind, |object| {
                object.on_returns(&["inet_bind", "inet6_bind", "mptcp_bind"])
            }),
            (Hook::Listen, &mut fallbacks.listen, |object| {
                object.on_returns(&["inet_listen", "mptcp_listen"])
            }),
            (Hook::Release, &mut fallbacks.release, |object| object.on_entry("inet_release")),
        ];
        for (hook, fallback, attach) in events {
            if fallback.is_none() && !is_disabled(disabled, hook) {
                let result = if disabled.contains(&Hook::Fentry) {
                    Err(disabled_by_flag())
                } else {
                    attach(self).map_err(explain)
                };
                *fallback = result.err();
            }
        }
    }

    /// Attaches the rest, and reports on every hook.
    pub fn attach_others(&mut self, disabled: &BTreeSet<Hook>, fallbacks: &Fallbacks) -> Vec<Health> {
        let outcome = |result: Result<()>, how: &str| result.map(|()| how.to_owned()).map_err(explain);
        let mut by_tracepoint = |program: &str, name: &str, remark: &str| {
            outcome(self.on_tracepoint(program, name), &format!("tracepoint {name}{remark}"))
        };
        let allowed = |hook: Hook| if is_disabled(disabled, hook) { Err(disabled_by_flag()) } else { Ok(()) };
        let by_state = (fallbacks.state_hook_events() != 0)
            .then(|| by_tracepoint("on_socket_state", "inet_sock_set_state", ", for TCP listeners only"));
        let preferred_or_state = |fallback: &Option<Problem>, how: &str| {
            fallback.as_ref().and(by_state.clone()).unwrap_or(Ok(how.to_owned()))
        };
        let listen = allowed(Hook::Listen).and(preferred_or_state(&fallbacks.listen, "fexit on inet_listen"));
        let release =
            allowed(Hook::Release).and(preferred_or_state(&fallbacks.release, "fentry on inet_release"));
        let exit =
            allowed(Hook::Exit).and_then(|()| by_tracepoint("on_process_exit", "sched_process_exit", ""));
        let cgroup = allowed(Hook::Cgroup)
            .and_then(|()| by_tracepoint("on_cgroup_populated", "cgroup_notify_populated", ""));
        let bind = allowed(Hook::Bind).and_then(|()| match fallbacks.bind {
            None => Ok("fexit on inet_bind and inet6_bind".to_owned()),
            Some(_) => outcome(self.on_cgroup_binds(), "cgroup hooks post_bind4 and post_bind6"),
        });
        let failed_binds = allowed(Hook::Bind).and(match &fallbacks.bind {
            None => Ok("fexit gives each bind's result".to_owned()),
            Some(why) => Err(Problem { is_kernels_limit: bind.is_ok() && !disabled.contains(&Hook::Fentry), ..Problem::new(
                format!("failed binds are not seen, because fentry and fexit cannot be used: {}", why.cause),
                format!(
                    "{} (they need the kernel's BPF JIT, and Linux 6.3 on s390x, 6.4 on arm64 and 6.13 on ppc64le)",
                    why.fix.as_deref().unwrap_or("use a kernel that has them")
                ),
            ) }),
        });
        let drops = allowed(Hook::Drops).and_then(|()| self.on_drops(disabled).map_err(explain));
        let outcomes = [bind, failed_binds, listen, release, exit, cgroup, drops];
        SOURCES.into_iter().zip(outcomes).map(|(source, outcome)| Health::new(source, outcome)).collect()
    }

    fn on_drops(&mut self, disabled: &BTreeSet<Hook>) -> Result<String> {
        let layout = "the kernel's BTF does not show how it lays out a packet";
        ensure!(self.can_read_packets, Problem::kernels_limit(layout, "use a newer kernel"));
        self.on_tracepoint("on_drop", "kfree_skb")?;
        let sees_queues =
            !disabled.contains(&Hook::Fentry) && self.on_entry("tcp_conn_request").map_err(explain).is_ok();
        Ok(format!(
            "tracepoint kfree_skb{}{}",
            if self.drop_reasons.is_empty() { ", which gives no reasons on this kernel" } else { "" },
            if sees_queues { "" } else { "; without fentry, full accept queues are not counted" }
        ))
    }

    fn on_returns(&mut self, functions: &[&str]) -> Result<()> {
        for function in functions {
            let is_absent = match *function {
                "inet6_bind" => !host::exists("/proc/net/if_inet6"),
                _ => function.starts_with("mptcp") && !self.mptcp_has_own_path,
            };
            if !is_absent {
                let hook: &mut FExit = program(&mut self.programs, &format!("on_{function}"))?;
                hook.load(function, &self.targets)?;
                hook.attach()?;
            }
        }
        Ok(())
    }

    /// Attaches the hooks that only save work. Without them a look reads more, and misses nothing.
    pub fn count_changes(
        &mut self,
        disabled: &BTreeSet<Hook>,
        fallbacks: &Fallbacks,
        counters: Counters,
    ) -> Changes {
        let is_exact =
            |hook: Hook, fallback: &Option<Problem>| fallback.is_none() && !is_disabled(disabled, hook);
        let has_hooks = is_exact(Hook::Bind, &fallbacks.bind) && is_exact(Hook::Release, &fallbacks.release);
        Changes {
            counters,
            of_sockets: has_hooks && self.on_entry("security_file_receive").map_err(explain).is_ok(),
            // It takes a struct by value, which a hook can pass on since Linux 6.1.
            of_legacy_rules: has_hooks && self.on_returns(&["nf_setsockopt"]).map_err(explain).is_ok(),
        }
    }

    fn on_entry(&mut self, function: &str) -> Result<()> {
        let hook: &mut FEntry = program(&mut self.programs, &format!("on_{function}"))?;
        hook.load(function, &self.targets)?;
        hook.attach()?;
        Ok(())
    }

    fn on_tracepoint(&mut self, name: &str, tracepoint: &str) -> Result<()> {
        let hook: &mut BtfTracePoint = program(&mut self.programs, name)?;
        hook.load(tracepoint, &self.targets)?;
        hook.attach()?;
        Ok(())
    }

    /// These attach as links, which go with the agent however it ends, and never displace another program.
    fn on_cgroup_binds(&mut self) -> Result<()> {
        let root = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"]
            .into_iter()
            .filter(|path| HOST.has(&format!("{path}/cgroup.controllers")))
            .find_map(|path| HOST.open(path, OFlags::DIRECTORY).ok())
            .ok_or_else(|| {
                Problem::kernels_limit(
                    "there is neither fexit nor cgroup v2 to see binds with",
                    "use a newer kernel",
                )
            })?;
        for name in ["on_post_bind4", "on_post_bind6"] {
            let hook: &mut CgroupSock = program(&mut self.programs, name)?;
            hook.load()?;
            hook.attach(&root, CgroupAttachMode::Single)?;
        }
        Ok(())
    }
}
