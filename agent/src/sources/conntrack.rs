//! UDP flows that a DNAT rule has pinned to a target.

use std::collections::BTreeSet;

use crate::model::{Flows, Mapping};

pub fn udp_flows(_ports: &BTreeSet<u16>) -> anyhow::Result<Vec<Flows>> {
    anyhow::bail!("this build cannot read conntrack")
}

pub fn delete(_mapping: &Mapping) -> anyhow::Result<usize> {
    anyhow::bail!("this build cannot delete conntrack entries")
}
