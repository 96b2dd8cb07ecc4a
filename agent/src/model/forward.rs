//! NAT rules that publish a port, and the conntrack flows they leave behind.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Mapping;

/// Which program's way of writing a published port a rule follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    Docker,
    Portmap,
    Netavark,
    Crio,
}

/// What a rule itself says about whose it is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RuleOwner {
    /// 64 hex digits, with nerdctl's namespace prefix taken off.
    ContainerId(String),
    /// Whatever else the caller of a CNI plugin passed as an id, such as a Nomad allocation.
    Text(String),
    /// CRI-O keeps only a hash of the sandbox's id, and under iptables the pod's name.
    Crio { hash: String, pod: Option<PodName> },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PodName {
    pub name: String,
    pub namespace: String,
}

impl RuleOwner {
    /// Whether a rule for `mapping` that carries this mark was written for the container `id`.
    pub fn names(&self, id: &str, mapping: &Mapping) -> bool {
        match self {
            Self::ContainerId(named) | Self::Text(named) => named == id,
            Self::Crio { hash, .. } => {
                // Under nftables it hashes the id alone. Under iptables it adds the port as the pod
                // gave it, where "every address" has three spellings.
                let port = format!("{id}{}{}", mapping.host.port(), mapping.protocol.name().to_uppercase());
                let address = mapping.host.ip().to_string();
                let every_address = ["", "0.0.0.0", "::"];
                let spellings =
                    if mapping.host.ip().is_unspecified() { &every_address[..] } else { &[&*address] };
                crio_hash(id) == *hash
                    || spellings.iter().any(|address| crio_hash(&format!("{port}{address}")) == *hash)
            }
        }
    }
}

/// The first 16 characters of SHA-256 in base32.
fn crio_hash(text: &str) -> String {
    const ALPHABET: &[u8; 32] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZ234567";
    let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    let bits = digest.as_ref().iter().take(10).fold(0_u128, |bits, byte| bits << 8 | u128::from(*byte));
    (0..16).rev().map(|digit| char::from(ALPHABET[(bits >> (5 * digit)) as usize % 32])).collect()
}

/// One DNAT rule or map element. A rule for a range of ports is shared by its forwards.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub dialect: Dialect,
    pub owner: Option<RuleOwner>,
    /// Every host port that goes when the rule is deleted.
    pub ports: RangeInclusive<u16>,
    /// Where it is, for people: `iptables nat DOCKER`, `nft inet netavark nv_2f259bab_dnat`.
    pub place: String,
    /// The whole rule, as its tool spells it. With `place`, this tells one rule from another.
    pub text: String,
    /// Shell commands that delete it by hand, safe to paste.
    pub delete_commands: Vec<String>,
}

/// One host port that a reachable rule sends to a container's address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forward {
    pub mapping: Mapping,
    /// The order in which an arriving packet meets the rules: the lowest rank that matches wins.
    pub rank: u32,
    pub rule: Arc<Rule>,
}

/// The UDP conntrack entries that one mapping's DNAT has pinned to one target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flows {
    /// `host` is the address and port that the clients send to.
    pub mapping: Mapping,
    pub entries: u32,
    /// The longest time that any of the entries has left. A packet resets it.
    pub seconds_left: u32,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Protocol;

    /// The hashes were made with Python's hashlib and base64.
    #[test]
    fn a_crio_hash_names_its_sandbox_and_no_other() {
        for (hash, id, protocol, host) in [
            ("ZC4Y5OQAFNCY55P3", "c", Protocol::Tcp, "0.0.0.0:8501"),
            ("XH64CCUOQWLSHJSC", "c", Protocol::Tcp, "0.0.0.0:8501"),
            ("V5X7MCKTVA52ZTBG", "c", Protocol::Udp, "127.0.0.1:53"),
            ("3EJSHJJJR45Z7AKN", "d", Protocol::Tcp, "[::]:1"),
        ] {
            let owner = RuleOwner::Crio { hash: hash.into(), pod: None };
            let mapping =
                Mapping { protocol, host: host.parse().unwrap(), target: "10.0.0.2:80".parse().unwrap() };
            assert!(owner.names(&id.repeat(64), &mapping), "{hash}");
            assert!(!owner.names(&"e".repeat(64), &mapping), "{hash}");
        }
    }
}
