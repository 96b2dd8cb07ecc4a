//! CNI's portmap plugin. Under iptables each container has a chain, and the jump to it names the
//! container. Under nftables the chain is shared, and a rule's comment is the bare id.

use super::{Home, IPTABLES_TABLE, Leaf, Role, Writer, owner_from_id};
use crate::model::{Dialect, RuleOwner};

pub const WRITER: Writer = Writer {
    dialect: Dialect::Portmap,
    home: Home { table: "cni_hostport", base_chains: ["prerouting", "output"] },
    iptables_role: |chain| match chain {
        "CNI-HOSTPORT-DNAT" => Some(Role::Dispatches),
        "CNI-HOSTPORT-SETMARK" => Some(Role::Marks),
        _ => chain.starts_with("CNI-DN-").then_some(Role::Publishes),
    },
    nftables_role: |chain| match chain {
        "hostports_all" => Some(Role::Dispatches),
        "hostports" | "hostip_hostports" => Some(Role::Publishes),
        _ => None,
    },
    owner,
    is_plumbing: |_| false,
};

fn owner(leaf: &Leaf<'_>) -> Option<RuleOwner> {
    if leaf.table.id.name != IPTABLES_TABLE {
        return owner_from_id(leaf.entry.comment()?);
    }
    // portmap cuts a comment at 255 bytes. One that has lost its last quote has lost part of the id.
    let names = leaf.jump?.comment()?.strip_prefix("dnat name: \"")?.strip_suffix('"')?;
    owner_from_id(names.split_once("\" id: \"")?.1)
}
