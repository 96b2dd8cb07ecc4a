//! CRI-O. Under iptables each port has a chain whose name ends in a hash, and the port is matched
//! on the jump. Under nftables each port is a map element whose comment is a hash.

use super::{Home, Leaf, Role, Writer};
use crate::model::{Dialect, PodName, RuleOwner};
use crate::text;

const CHAIN_PREFIX: &str = "KUBE-HP-";

pub const WRITER: Writer = Writer {
    dialect: Dialect::Crio,
    home: Home { table: "crio-hostports", base_chains: ["prerouting", "output"] },
    iptables_role: |chain| match chain {
        "KUBE-HOSTPORTS" => Some(Role::Dispatches),
        _ => chain.starts_with(CHAIN_PREFIX).then_some(Role::Publishes),
    },
    nftables_role: |chain| (chain == "hostports").then_some(Role::Publishes),
    owner,
    is_plumbing: |_| false,
};

fn owner(leaf: &Leaf<'_>) -> Option<RuleOwner> {
    let (hash, pod) = match leaf.element {
        Some(element) => (element.comment.as_deref()?, None),
        None => (leaf.chain.strip_prefix(CHAIN_PREFIX)?, leaf.entry.comment().and_then(pod)),
    };
    Some(RuleOwner::Crio { hash: text::name(hash.as_bytes()), pod })
}

/// Kubernetes allows no underscore in a name. kubelet's own dockershim wrote the short form.
fn pod(comment: &str) -> Option<PodName> {
    let (sandbox, _port) = comment.split_once(" hostport ")?;
    match sandbox.split('_').collect::<Vec<_>>()[..] {
        ["k8s", name, namespace, _, _] | [name, namespace] => {
            Some(PodName { name: name.to_owned(), namespace: namespace.to_owned() })
        }
        _ => None,
    }
}
