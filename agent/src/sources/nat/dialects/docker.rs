//! Docker: one shared chain, and nothing in a rule that names its container.

use super::{Home, Role, Writer};
use crate::model::Dialect;

pub const WRITER: Writer = Writer {
    dialect: Dialect::Docker,
    home: Home { table: "docker-bridges", base_chains: ["nat-PREROUTING", "nat-OUTPUT"] },
    iptables_role: |chain| (chain == "DOCKER").then_some(Role::Publishes),
    nftables_role: |chain| (chain == "nat-prerouting-and-output").then_some(Role::Publishes),
    owner: |_| None,
    is_plumbing: |_| false,
};
