//! The compiled kernel programs, loaded and fitted to the running kernel.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use aya::programs::Program;
use aya::{Btf, Ebpf, EbpfLoader, VerifierLogLevel};
use rustix::process::{Resource, Rlimit, setrlimit};

use super::abi::Settings;
use super::btf::{FUNCTION, Types};
use super::offsets;
use crate::model::Problem;
use crate::sources::cgroup;
use crate::sources::host::{self, HOST};

const KERNEL_TYPES: &str = "/sys/kernel/btf/vmlinux";
#[cfg(target_endian = "little")]
static PROGRAMS: &[u8] = aya::include_bytes_aligned!("probes.o");
#[cfg(target_endian = "big")]
static PROGRAMS: &[u8] = aya::include_bytes_aligned!("probes-big-endian.o");

// SAFETY: the struct is `repr(C)` and all `u32`, so it has no padding and no invalid value.
unsafe impl aya::Pod for Settings {}

/// How many entries the maps have. A look without an agent needs next to none.
pub struct Sizes {
    pub event_bytes: u32,
    pub pids: u32,
    pub origins: u32,
    /// 1 where no failed attempts are counted.
    pub dialled: u32,
}

pub struct Object {
    pub programs: Ebpf,
    pub targets: Btf,
    /// Since Linux 6.5 multipath TCP binds and listens without passing through the usual functions.
    pub mptcp_has_own_path: bool,
    pub can_fingerprint: bool,
    pub can_read_packets: bool,
    /// The kernel's names for why it drops a packet. Empty before Linux 5.17.
    pub drop_reasons: BTreeMap<u32, String>,
}

impl Object {
    /// `targets` are the functions and tracepoints that will be attached to.
    pub fn load(sizes: &Sizes, state_hook_events: u32, targets: &[(u8, String)]) -> Result<Self> {
        if is_locked_down() {
            let cause = "the kernel's lockdown=confidentiality forbids probes to read its memory";
            return Err(Problem::kernels_limit(cause, "boot with lockdown=integrity").into());
        }
        // Before Linux 5.11 maps count against this limit. Later it does not matter if this fails.
        let _ = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None });
        // A new loader parses the kernel's BTF into 15 MiB, which is dropped here. glibc returns that to the
        // kernel only if no large block was freed before, so this comes first.
        let mut loader = EbpfLoader::new();
        loader.btf(None);
        let legacy = cgroup::legacy_controller();
        let mut drop_reasons = BTreeMap::new();
        let (settings, skeleton, mptcp_has_own_path) = {
            let bytes = host::read(KERNEL_TYPES).map_err(|error| match error.kind() {
                ErrorKind::NotFound => no_btf(),
                _ => Problem::new(
                    format!("cannot read the kernel's BTF at {KERNEL_TYPES}: {error}"),
                    "run as root",
                ),
            })?;
            let unusable = |error| {
                Problem::kernels_limit(
                    format!("the kernel's BTF cannot be used: {error}"),
                    "portleak needs Linux 5.10 or later",
                )
            };
            let types = Types::parse(&bytes).map_err(unusable)?;
            // Its two members are pointers. The programs would misread every pointer of 32 bits.
            if types.offset("list_head", "prev").map_err(unusable)? != 8 {
                return Err(Problem::kernels_limit(
                    "the probes cannot read a 32-bit kernel",
                    "use a 64-bit kernel",
                )
                .into());
            }
            let counts_drops = sizes.dialled > 1;
            if counts_drops {
                let name = |name: &str| name.trim_start_matches("SKB_DROP_REASON_").to_lowercase();
                drop_reasons
                    .extend(types.enumerators("skb_drop_reason").map(|(own, value)| (value, name(own))));
            }
            let settings = Settings {
                packet: counts_drops.then(|| offsets::for_packets(&types).ok()).flatten().unwrap_or_default(),
                netfilter_drop: drop_reasons
                    .iter()
                    .find(|(_, name)| *name == "netfilter_drop")
                    .map_or(0, |it| *it.0),
                offsets: offsets::find(&types, legacy).map_err(unusable)?,
                fingerprint: offsets::for_fingerprints(&types).unwrap_or_default(),
                netns: namespace("net")?,
                pidns: namespace("pid")?,
                state_hook_events,
            };
            let wants_mptcp = targets.iter().any(|(_, name)| name.starts_with("mptcp"));
            let has_own_path =
                wants_mptcp && types.has(FUNCTION, "inet_bind_sk") && types.has(FUNCTION, "mptcp_bind");
            (settings, types.skeleton(targets), has_own_path)
        };
        let page = rustix::param::page_size() as u32;
        let programs = loader
            .verifier_log_level(if log::log_enabled!(log::Level::Debug) {
                VerifierLogLevel::default()
            } else {
                // aya tries a refused program again with a log, and with no level for it that is EINVAL.
                VerifierLogLevel::STATS
            })
            .override_global("SETTINGS", &settings, true)
            .map_max_entries("EVENTS", sizes.event_bytes.max(page))
            .map_max_entries("AYA_LOGS", page)
            .map_max_entries("WATCHED_PIDS", sizes.pids)
            .map_max_entries("BINDERS", sizes.pids)
            .map_max_entries("DIALLED", sizes.dialled)
            .map_max_entries("ATTEMPTS", sizes.dialled)
            .map_max_entries("LOSSES", sizes.dialled.div_ceil(8))
            .map_max_entries("ORIGINS", if legacy.is_some() { sizes.origins } else { 1 })
            .load(PROGRAMS)
            .map_err(|error| explain(error.into()))?;
        let targets =
            Btf::parse(&skeleton, Default::default()).context("cannot index the kernel's functions")?;
        Ok(Self {
            programs,
            targets,
            mptcp_has_own_path,
            can_read_packets: settings.packet.skb_head != 0,
            drop_reasons,
            can_fingerprint: settings.fingerprint.task_flags != 0,
        })
    }
}

pub fn no_btf() -> Problem {
    let problem = Problem::new(
        format!("the kernel has no BTF at {KERNEL_TYPES}"),
        "use Linux 5.10 or later built with CONFIG_DEBUG_INFO_BTF, with /sys mounted",
    );
    // Otherwise a mount hides it, or is missing.
    Problem {
        is_kernels_limit: host::exists("/sys/kernel/mm") && !host::exists("/sys/kernel/btf"),
        ..problem
    }
}

/// The verifier would only say that a program is invalid. Not every host mounts securityfs.
fn is_locked_down() -> bool {
    match HOST.read("/sys/kernel/security/lockdown", 4096) {
        Ok(modes) => String::from_utf8_lossy(&modes).contains("[confidentiality]"),
        Err(_) => {
            host::read_text("/proc/cmdline").is_ok_and(|line| line.contains("lockdown=confidentiality"))
        }
    }
}

pub fn program<'a, P>(programs: &'a mut Ebpf, name: &str) -> Result<&'a mut P>
where
    &'a mut P: TryFrom<&'a mut Program, Error = aya::programs::ProgramError>,
{
    Ok(programs.program_mut(name).with_context(|| format!("there is no program {name}"))?.try_into()?)
}

fn namespace(kind: &str) -> Result<u32, Problem> {
    let link = host::metadata(&format!("/proc/self/ns/{kind}"));
    Ok(link.map_err(|_| Problem::new("cannot read /proc/self/ns", "mount /proc"))?.ino() as u32)
}

/// The kernel answers a command that it does not know with EINVAL, so EPERM to root is a filter's.
fn is_filtered_out() -> bool {
    let may =
        |own: rustix::thread::CapabilitySets| own.effective.contains(rustix::thread::CapabilitySet::BPF);
    // SAFETY: there is no such command, and with a size of 0 the kernel reads no memory.
    let is_refused = || unsafe { libc::syscall(libc::SYS_bpf, -1, 0, 0) } < 0;
    rustix::thread::capabilities(None).is_ok_and(may)
        && is_refused()
        && std::io::Error::last_os_error().raw_os_error() == Some(libc::EPERM)
}

/// The verifier's own account goes to the debug log.
pub fn explain(error: anyhow::Error) -> Problem {
    log::debug!("{error:#}");
    match error.chain().find_map(|cause| cause.downcast_ref::<std::io::Error>()) {
        Some(cause) if cause.raw_os_error() == Some(libc::EPERM) && is_filtered_out() => Problem::new(
            "a seccomp filter forbids eBPF here, as the default ones of Docker before 23, containerd before 1.6.9 and CRI-O up to 1.30 do",
            "add CAP_SYS_ADMIN, which the chart's oldRuntime and compose.old-docker.yaml do",
        ),
        Some(cause) if cause.raw_os_error() == Some(libc::EPERM) => Problem::new(
            "the kernel does not permit eBPF here",
            "it takes root with CAP_BPF and CAP_PERFMON, or with CAP_SYS_ADMIN under a runtime that lacks those names",
        ),
        Some(cause) => Problem::new(
            format!("the kernel refuses the program: {cause}"),
            "run with --log-level debug to see why",
        ),
        None => error.downcast().unwrap_or_else(|error| {
            Problem::without_fix(error.to_string().lines().next().unwrap_or_default())
        }),
    }
}

#[cfg(test)]
mod tests {
    use object::{File, Object, ObjectSection, SectionKind};

    /// Linux before 5.15.120 and 6.1.36, and all of 5.10, may lose the exception table of a program that
    /// calls a function of its own. A read through a null pointer then panics the node.
    #[test]
    fn no_program_calls_a_function_of_its_own() {
        const CALL: u8 = 0x85;
        for bytes in
            [aya::include_bytes_aligned!("probes.o"), aya::include_bytes_aligned!("probes-big-endian.o")]
        {
            let file = File::parse(bytes).unwrap();
            let mut calls = 0;
            for section in file.sections().filter(|it| it.kind() == SectionKind::Text) {
                for instruction in section.data().unwrap().chunks(8).filter(|it| it[0] == CALL) {
                    // A call of the kernel's helpers names no register.
                    assert_eq!(instruction[1], 0, "in {:?}; inline the function", section.name());
                    calls += 1;
                }
            }
            assert!(calls > 0);
        }
    }
}
