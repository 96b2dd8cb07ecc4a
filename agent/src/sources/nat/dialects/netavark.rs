//! netavark, Podman's network tool. All the containers of a network share one chain. Under iptables
//! the jumps to it name them; under nftables nothing does.

use super::{Home, IPTABLES_TABLE, Leaf, Role, Writer, owner_from_id};
use crate::model::{Dialect, RuleOwner};
use crate::sources::nat::entry::{Action, Entry, Span};

const DISPATCH_CHAIN: &str = "NETAVARK-HOSTPORT-DNAT";
const MARK_CHAIN: &str = "NETAVARK-HOSTPORT-SETMARK";

pub const WRITER: Writer = Writer {
    dialect: Dialect::Netavark,
    home: Home { table: "netavark", base_chains: ["PREROUTING", "OUTPUT"] },
    iptables_role: |chain| role(chain, chain.starts_with("NETAVARK-DN-")),
    nftables_role: |chain| role(chain, chain.starts_with("nv_") && chain.ends_with("_dnat")),
    owner,
    // The redirect to aardvark-dns, where that listens on another port.
    is_plumbing: |entry| entry.span == Span::one(53),
};

fn role(chain: &str, publishes: bool) -> Option<Role> {
    match chain {
        DISPATCH_CHAIN => Some(Role::Dispatches),
        MARK_CHAIN => Some(Role::Marks),
        _ => publishes.then_some(Role::Publishes),
    }
}

/// The jump that a packet took says nothing, since any jump for the port leads to every rule for
/// it. But jumps and rules are appended together, so the nth container named for these ports has
/// the nth target. netavark skips a rule that is already there; if the counts differ, nobody is named.
fn owner(leaf: &Leaf<'_>) -> Option<RuleOwner> {
    if leaf.table.id.name != IPTABLES_TABLE {
        return None;
    }
    let for_these_ports = |chain: &str| {
        let entries = leaf.table.entries(chain).iter();
        entries.filter(|other| other.span == leaf.entry.span && other.protocol() == leaf.entry.protocol())
    };
    let target = |entry: &Entry| match entry.action {
        Action::Dnat(dnat) => Some(dnat.address),
        _ => None,
    };
    let jumps = for_these_ports(DISPATCH_CHAIN).filter(|jump| jump.leads_to() == Some(leaf.chain));
    let mut comments: Vec<_> = jumps.map(Entry::comment).collect();
    let mut targets: Vec<_> = for_these_ports(leaf.chain).filter_map(target).collect();
    comments.dedup();
    targets.dedup();
    let mut paired = comments.iter().zip(&targets).filter(|(_, to)| Some(**to) == target(leaf.entry));
    match (paired.next(), paired.next()) {
        (Some((comment, _)), None) if comments.len() == targets.len() => named_by((*comment)?),
        _ => None,
    }
}

fn named_by(comment: &str) -> Option<RuleOwner> {
    owner_from_id(comment.strip_prefix("dnat name: ")?.rsplit_once(" id: ")?.1)
}
