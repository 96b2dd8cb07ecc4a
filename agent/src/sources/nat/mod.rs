//! The DNAT rules that publish containers' ports.

use crate::model::Forward;

/// One look at the ruleset.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NatRules {
    /// In order of rank.
    pub forwards: Vec<Forward>,
    /// Set when `forwards` is not complete: the cause and the next step.
    pub failure: Option<String>,
    /// Rules in a recognised chain that could not be understood, one line each.
    pub unreadable: Vec<String>,
    /// Those in use: `nf_tables`, `iptables-legacy`.
    pub backends: Vec<&'static str>,
}

#[derive(Default)]
pub struct NatReader {}

impl NatReader {
    pub fn read(&mut self) -> NatRules {
        NatRules { failure: Some("this build cannot read NAT rules".into()), ..NatRules::default() }
    }
}

/// A rule that [`remove`] deleted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Removed {
    pub what: String,
    /// A shell command that puts it back, safe to paste.
    pub restore_command: String,
}

/// Deletes the rule behind `forward`. Nothing is returned if it is already gone.
pub fn remove(_forward: &Forward) -> anyhow::Result<Vec<Removed>> {
    anyhow::bail!("this build cannot delete NAT rules")
}
