//! What is known of each engine, as data and pure functions. To add one, write its file and list it here.

pub mod cilium;
mod cni;
pub mod containerd;
pub mod crio;
pub mod dialect;
pub mod docker;
mod firewalld;
pub mod firewalls;
mod incus;
pub mod kubernetes;
mod machines;
pub mod nomad;
pub mod podman;
pub mod profile;

use self::dialect::{ChainRole, Dialect, Home, IPTABLES};
use self::profile::{Daemon, Part, Profile};
use crate::model::text::matches_pattern;
use crate::model::{Owner, Runtime};

/// The first that recognises something has it, so CRI-O comes before Podman, whose conmon it shares.
pub const ALL: [&Profile; 10] = [
    &crio::PROFILE,
    &podman::PROFILE,
    &firewalld::PROFILE,
    &containerd::PROFILE,
    &docker::PROFILE,
    &cni::PROFILE,
    &kubernetes::PROFILE,
    &nomad::PROFILE,
    &incus::PROFILE,
    &machines::PROFILE,
];

pub fn of(runtime: Runtime) -> &'static Profile {
    ALL.into_iter().find(|profile| profile.runtime == Some(runtime)).unwrap_or(&Profile::NONE)
}

/// Whether `name` fits a pattern in this list of any profile.
pub fn lists(list: fn(&Profile) -> &[&str], name: &str) -> bool {
    ALL.into_iter().flat_map(list).any(|pattern| matches_pattern(pattern, name))
}

pub fn daemon(comm: &str) -> Option<(Runtime, &'static Daemon)> {
    ALL.into_iter().find_map(|profile| {
        Some((profile.runtime?, profile.daemons.iter().find(|daemon| matches_pattern(daemon.name, comm))?))
    })
}

pub fn runs_containers(comm: &str) -> bool {
    daemon(comm).is_some_and(|(_, daemon)| daemon.part == Part::RunsContainers)
}

/// The container that a conmon with these arguments supervises.
pub fn conmon_owner(arguments: &[String]) -> Option<Owner> {
    ALL.into_iter().find_map(|profile| (profile.conmon_owner)(arguments))
}

fn dialects() -> impl Iterator<Item = (Option<Runtime>, &'static Dialect)> {
    ALL.into_iter().filter_map(|profile| Some((profile.runtime, profile.dialect.as_ref()?)))
}

pub fn nat_table(name: &[u8]) -> Option<Home> {
    dialects().map(|(_, dialect)| dialect.home).chain([IPTABLES]).find(|home| home.table.as_bytes() == name)
}

#[derive(Clone, Copy)]
pub struct KnownChain {
    pub maker: Option<Runtime>,
    pub dialect: &'static Dialect,
    pub role: ChainRole,
}

/// Rules in any other chain are kube-proxy's or the administrator's, and are never forwards.
pub fn chain(table: &str, chain: &str) -> Option<KnownChain> {
    // A recognised name goes into suggested commands, and nft has no way to quote one.
    if !chain.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_') {
        return None;
    }
    dialects()
        .find_map(|(maker, dialect)| Some(KnownChain { maker, dialect, role: dialect.role(table, chain)? }))
}

/// An administrator's chain may pass packets on to an engine's. kube-proxy's never do, and are huge.
pub fn may_lead_to_a_port(table: &str, name: &str) -> bool {
    chain(table, name).map_or(!name.starts_with("KUBE-"), |known| known.role != ChainRole::Marks)
}

/// For the search for rules that are no engine's. A Service's own chains only choose one of its pods.
pub fn may_take_a_port(table: &str, name: &str) -> bool {
    may_lead_to_a_port(table, name) || ["KUBE-SERVICES", "KUBE-NODEPORTS"].contains(&name)
}

#[cfg(test)]
mod tests;

/// Whether a process of this name may have held a port for a container. A name only suggests it.
pub fn may_hold_for_a_container(comm: &str) -> bool {
    let mut helpers = ALL.iter().flat_map(|profile| profile.helper_programs);
    daemon(comm).is_some() || helpers.any(|pattern| crate::model::text::matches_pattern(pattern, comm))
}
