//! What the Kubernetes Events and the node's condition say.

use super::Reporter;
use super::automatic::act_in_words;
use super::words::dead_owner;
use crate::model::{Act, BrokenPort, Leak, Moment, PortSet, text};

pub const TRIAL: &str = "portleak doctor checks that Events can be written";
pub const BLIND: &str = "portleak cannot see everything; run portleak doctor";
pub const NO_LEAKS: &str = "No host port is leaked";

impl Reporter<'_> {
    /// Whether any port is leaked or broken.
    pub fn has_trouble(self) -> bool {
        !self.ledger.leaks().is_empty() || self.ledger.broken().next().is_some()
    }

    pub fn is_blind(self) -> bool {
        self.ledger.is_blind()
    }

    pub fn leaked_ports(self) -> PortSet {
        self.ledger.leaks().keys().copied().collect()
    }

    /// The start of the oldest leak, or with none of the last look.
    pub fn unchanged_since(self) -> Moment {
        let starts = self.ledger.leaks().values().map(|leak| leak.since);
        starts.min_by_key(|since| since.time).unwrap_or(self.ledger.now())
    }
}

pub fn all_leaked(ports: &PortSet) -> String {
    format!("Still taken after their container's death: {ports}")
}

pub fn leaked(node: &str, leak: &Leak) -> String {
    let yes = if leak.remedy.reclaimable { " --yes" } else { "" };
    let command = format!("kubectl portleak reclaim {} --node {}{yes}", leak.key(), text::shell_word(node));
    format!(
        "Host port {} on {node} is still taken for {}, which is dead ({}). Fix: {}. Run: {command}",
        leak.ports(),
        dead_owner(leak),
        leak.kind.name(),
        leak.remedy.summary
    )
}

pub fn unreachable(broken: &BrokenPort) -> String {
    let BrokenPort { evidence, remedy, .. } = broken;
    format!(
        "Traffic to host port {} does not reach this pod: {evidence}. Fix: {}",
        broken.ports(),
        remedy.summary
    )
}

/// With no act, the leak has ended.
pub fn outcome(leak: &Leak, act: Option<&Act>) -> String {
    let what = act.map_or("It is no longer leaked".to_owned(), |act| {
        format!("Automatic reclaim {}", act_in_words(act))
    });
    format!("Host port {} was left behind by {}. {what}.", leak.ports(), dead_owner(leak))
}
