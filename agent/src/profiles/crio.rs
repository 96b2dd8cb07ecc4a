//! CRI-O, and kubenet, whose rules it took over. Under iptables each port has a chain whose name ends in a hash, and the port is matched
//! on the jump. Under nftables each port is a map element whose comment is a hash.

use super::dialect::ChainRole::{Dispatches, Publishes};
use super::dialect::{Dialect, Home, Signature};
use super::podman;
use super::profile::{Daemon, Part, PortHolder, Profile};
use crate::model::{Api, Mapping, Owner, PodName, RuleOwner, Runtime, text};

pub const PROFILE: Profile = Profile {
    runtime: Some(Runtime::CriO),
    cgroup_prefixes: &["crio-"],
    own_cgroups: &["crio", "crio-conmon-*"],
    daemons: &[Daemon { name: "crio", part: Part::RunsContainers, apis: &[Api::Cri] }],
    host_port_holders: &["crio"],
    cri_name: Some("cri-o"),
    conmon_owner,
    port_holder: |program| {
        Some(PortHolder::Supervisor(conmon_owner(program.arguments).filter(|_| program.comm == "conmon")?.id))
    },
    helper_programs: &["conmon*"],
    dialect: Some(Dialect {
        home: Home { table: "crio-hostports", base_chains: ["prerouting", "output"] },
        iptables_chains: &[("KUBE-HOSTPORTS", Dispatches), ("KUBE-HP-*", Publishes)],
        nftables_chains: &[("hostports", Publishes)],
        owner: rule_owner,
        ..Dialect::PLAIN
    }),
    ..Profile::NONE
};

/// Its containers' names are `k8s_CONTAINER_POD_NAMESPACE_UID_ATTEMPT`.
fn conmon_owner(arguments: &[String]) -> Option<Owner> {
    let Owner { id, name, .. } =
        podman::conmon_owner(arguments).filter(|_| arguments.iter().any(|word| word.contains("/crio/")))?;
    let mut parts = name.iter().flat_map(|name| name.split('_').skip(1)).map(Into::into);
    Some(Owner {
        id,
        runtime: PROFILE.runtime,
        name: parts.next(),
        pod: parts.next(),
        namespace: parts.next(),
    })
}

fn rule_owner(signature: &Signature) -> Option<RuleOwner> {
    let (hash, pod) = match *signature {
        Signature::NftablesRule { .. } => return None,
        Signature::NftablesElement { comment } => (comment?, None),
        Signature::Iptables { chain, comment, .. } => {
            (chain.strip_prefix("KUBE-HP-")?, comment.and_then(pod))
        }
    };
    Some(RuleOwner::Crio { hash: text::name(hash.as_bytes()), pod })
}

/// Kubernetes allows no underscore in a name. kubelet's own dockershim wrote the short form.
fn pod(comment: &str) -> Option<PodName> {
    let (sandbox, _port) = comment.split_once(" hostport ")?;
    match sandbox.split('_').collect::<Vec<_>>()[..] {
        ["k8s", name, namespace, _, _, ..] | [name, namespace] => {
            Some(PodName { name: name.to_owned(), namespace: namespace.to_owned() })
        }
        _ => None,
    }
}

/// Whether a rule for `mapping` that carries the hash `mark` was written for the sandbox `id`. Under nftables
/// the hash is of the id alone. Under iptables it adds the port, and newer versions the address, where "every address" has three spellings.
pub fn names(mark: &str, id: &str, mapping: &Mapping) -> bool {
    let port = format!("{id}{}{}", mapping.host.port(), mapping.protocol.name().to_uppercase());
    let address = mapping.host.ip().to_string();
    let spellings =
        if mapping.host.ip().is_unspecified() { &["", "0.0.0.0", "::"][..] } else { &["", &*address] };
    hash(id) == mark || spellings.iter().any(|address| hash(&format!("{port}{address}")) == mark)
}

/// The first 16 characters of SHA-256 in base32.
fn hash(text: &str) -> String {
    const ALPHABET: &[u8; 32] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZ234567";
    let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    let bits = digest.as_ref().iter().take(10).fold(0_u128, |bits, byte| bits << 8 | u128::from(*byte));
    (0..16).rev().map(|digit| char::from(ALPHABET[(bits >> (5 * digit)) as usize % 32])).collect()
}
