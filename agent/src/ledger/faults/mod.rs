//! Live containers' published ports that traffic does not reach: their grace, their start and their end.
//!
//! - `lost_forward` is suspected when the engine's port map or an earlier look has a mapping, and neither
//!   a reachable rule nor a running proxy serves it. Or Docker or Podman lists a port that nothing takes.
//!   It is reported when the forward grace has passed. If only the port map shows it, the engine must have
//!   listed it again meanwhile. An administrator's own rule that leads to the container serves it too.
//! - `bypassing_flow` is suspected when conntrack has an untranslated UDP flow that a live container's
//!   rule would take from that sender, and no socket but the container's own proxy receives it. It is
//!   reported when the grace has passed, and a packet has renewed the entry.
//! - `unreachable` is suspected when a port's path fails for a cause that nobody intends, and real clients are
//!   lost in the way that fits the cause. It is reported when both have lasted the forward grace.
//!
//! As with a leak, only a full look starts one, and a look that is incomplete does not end it.

mod bypassing_flows;
mod lost_forwards;
mod unreachable;

use std::collections::BTreeMap;
use std::time::Duration;

pub(super) use self::bypassing_flows::UntranslatedFlows;
use super::Ledger;
use crate::ledger::state::{Basis, Claim, Evidence, Fault, LedgerChange, Ownership, Symptom};
use crate::model::{Breakage, Change, Depth, PortRange, RunKey, Time};

const MAX_FAULTS: usize = 16_384;
/// How long after its grace a fault is still watched closely, for the word or the packet that it lacks.
const PATIENCE: Duration = Duration::from_secs(30);

fn suspect(ports: PortRange, kind: Breakage, run: RunKey, symptom: Symptom) -> Fault {
    Fault { ports, kind, run, first_seen: Time(0), since: None, symptom }
}

impl Ledger {
    pub(super) fn update_faults(&mut self, now: Time, changes: &mut Vec<LedgerChange>) {
        let mut known = std::mem::take(&mut self.faults);
        let mut found = if self.sees_all_rules() {
            self.forget_rules_that_are_back();
            let is_broken = |fault: &Fault| known.get(&fault.key()).is_some_and(|it| it.since.is_some());
            [self.lost_forwards(), self.bypassing_flows(), self.unreachable_ports(is_broken, now)].concat()
        } else {
            Vec::new()
        };
        self.has_stand_ins = found.extract_if(.., |fault| self.has_stand_in(fault)).count() > 0;
        // Only a look that could have shown a fault ends it, or its container's death.
        let is_out_of_sight = |fault: &Fault| {
            let was_sought = match fault.kind {
                Breakage::LostForward => true,
                Breakage::BypassingFlow => self.untranslated.was_ever_searched(),
                Breakage::Unreachable => self.followed.is_some(),
            };
            !(self.sees_all_rules() && was_sought) && fault.since.is_some() && self.runs.is_alive(fault.run)
        };
        found.extend(known.values().filter(|fault| is_out_of_sight(fault)).cloned());
        found.retain(|fault| {
            let owner = self.runs.get(fault.run).map(|run| &run.owner);
            self.policy.ignore.rule_for(fault.ports, owner).is_none()
        });
        let mut faults = BTreeMap::new();
        for mut fault in found.into_iter().take(MAX_FAULTS) {
            (fault.first_seen, fault.since) =
                known.remove(&fault.key()).map_or((now, None), |known| (known.first_seen, known.since));
            if self.look.depth == Depth::Full && self.is_due(&fault, self.look.started.time) {
                fault.since = Some(self.look.started);
                changes.push(Change::PortBroke(Box::new(fault.clone())));
            }
            faults.insert(fault.key(), fault);
        }
        let ended = known.into_values().filter(|fault| fault.since.is_some());
        changes.extend(ended.map(|fault| Change::PortRecovered(Box::new(fault))));
        self.faults = faults;
        self.broken_by_port = self.broken().map(|fault| (fault.ports, (fault.run, fault.kind))).collect();
    }

    /// A rule that is not understood may be the one that seems to be missing.
    fn sees_all_rules(&self) -> bool {
        self.look.complete.shows_all_claims() && !self.has_unread_rules()
    }

    /// An engine puts its rules back within the forward grace. Nothing deletes a flow later than at once.
    pub(super) fn fault_deadline(&self, fault: &Fault) -> Time {
        fault.first_seen
            + match fault.kind {
                Breakage::LostForward | Breakage::Unreachable => self.policy.forward_grace,
                Breakage::BypassingFlow => self.policy.grace,
            }
    }

    /// Whether nothing but a full look that begins `now` stands between a fault and its verdict.
    pub(super) fn is_due(&self, fault: &Fault, now: Time) -> bool {
        let Fault { symptom, first_seen, .. } = fault;
        let is_borne_out = match fault.kind {
            Breakage::LostForward => {
                let listed =
                    self.runs.get(fault.run).and_then(|run| Some(run.engine.listing.as_ref()?.asked));
                let is_called_for =
                    symptom.had_rule || listed > Some(*first_seen + self.policy.forward_grace / 2);
                is_called_for && !self.look.complete.lacks_foreign_rules
            }
            Breakage::Unreachable => {
                symptom.refreshed_after > Some(*first_seen + self.policy.forward_grace / 2)
                    && self.followed.as_ref().is_some_and(|it| it.started >= self.fault_deadline(fault))
            }
            // A flow that nobody sends on expires by itself.
            Breakage::BypassingFlow => symptom.refreshed_after >= Some(*first_seen),
        };
        fault.since.is_none() && self.fault_deadline(fault) <= now && is_borne_out
    }

    /// The faults that have no verdict yet, and may soon get one.
    pub(super) fn suspected_faults(&self) -> impl Iterator<Item = &Fault> {
        let now = self.look.started.time;
        self.faults
            .values()
            .filter(move |fault| fault.since.is_none() && now < self.fault_deadline(fault) + PATIENCE)
    }

    /// The ports that are called broken.
    pub fn broken(&self) -> impl Iterator<Item = &Fault> {
        self.faults.values().filter(|fault| fault.since.is_some())
    }

    /// How traffic fails to reach the live owner of this claim.
    pub fn breakage_of(&self, claim: &Claim) -> Option<Breakage> {
        let (Ownership::Live(key), ports) = (&claim.attribution.ownership, claim.resource.ports()) else {
            return None;
        };
        let on_its_ports = ports
            .each()
            .take_while(|_| !self.broken_by_port.is_empty())
            .flat_map(|port| self.broken_by_port.on(port));
        on_its_ports.filter(|(run, _)| run == key).map(|(_, kind)| *kind).min()
    }

    /// Those too that are within their grace.
    pub fn faults(&self) -> impl Iterator<Item = &Fault> {
        self.faults.values()
    }
}

/// A socket that an engine keeps only so that nothing else binds the port.
fn is_placeholder(claim: &Claim) -> bool {
    claim.is_socket()
        && claim.attribution.basis != Basis::Workload
        && matches!(claim.attribution.evidence, Evidence::HeldForOwner(_))
}
