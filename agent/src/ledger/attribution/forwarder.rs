//! A rule or a proxy, and the facts about it that the rules in `mappings` go by.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::index::{AttributionIndex, Crio, Occupant};
use crate::ledger::state::{Basis, Claim, NetworkHistory, Run};
use crate::model::{Mapping, Process, RuleOwner, RunKey, Runtime};

/// A proxy that has outlived its engine, and is this much older than a container, was not launched for it.
pub const LONGEST_START: Duration = Duration::from_secs(120);
/// A mapping first seen this soon after a death was there before it.
pub const JUST_DIED: Duration = Duration::from_secs(5);

pub struct Forwarder<'a> {
    pub index: &'a AttributionIndex<'a>,
    pub claim: &'a Claim,
    pub mapping: Mapping,
    /// The address that it leads to, and what has that.
    pub address: IpAddr,
    pub occupant: Occupant<'a>,
    /// The engine that makes such things, where only one does.
    pub maker: Option<Runtime>,
    /// What a rule itself says of its owner.
    pub mark: Option<&'a RuleOwner>,
    pub proxy: Option<&'a Arc<Process>>,
}

impl<'a> Forwarder<'a> {
    pub fn new(
        index: &'a AttributionIndex,
        claim: &'a Claim,
        mapping: Mapping,
        maker: Option<Runtime>,
    ) -> Self {
        let address = mapping.target.ip();
        Self {
            index,
            claim,
            mapping,
            address,
            occupant: index.occupant(address),
            maker,
            mark: None,
            proxy: None,
        }
    }

    pub fn named_runs(&self) -> Vec<(RunKey, &'a Run)> {
        self.mark.map(|mark| self.index.named_by(mark, &self.mapping)).unwrap_or_default()
    }

    /// Its mark names a container that has moved, or one whose death has a witness, or an allocation
    /// that nobody will restart. A rule that came after the death, into a namespace that is ready, is
    /// for that container's next run.
    pub fn names_the_dead(&self) -> bool {
        let is_for_next_run = |run: &Run| {
            matches!(self.occupant, Occupant::Empty(_))
                && run.death.is_some_and(|death| self.claim.first_seen > death.at + JUST_DIED)
        };
        let has_ended =
            |run: &Run| (run.is_proven_dead() || run.engine.listed_exited) && !is_for_next_run(run);
        let is_unattended = matches!(self.occupant, Occupant::Empty(_))
            && matches!(self.mark, Some(RuleOwner::Text(id)) if self.index.is_unattended(id));
        is_unattended || self.named_runs().iter().any(|(_, run)| run.is_alive() || has_ended(run))
    }

    pub fn has_network_ended(&self) -> bool {
        match (self.claim.history.network, self.occupant) {
            (NetworkHistory::Unseen, _) => false,
            (NetworkHistory::Ended, _) | (_, Occupant::Nothing | Occupant::OffHost) => true,
            (NetworkHistory::Seen(then), now) => {
                then.zip(now.network()).is_some_and(|(then, now)| then != now)
            }
        }
    }

    /// nerdctl puts its namespace before the id.
    pub fn has_lease(&self) -> bool {
        let Some(RuleOwner::ContainerId(id) | RuleOwner::Text(id)) = self.mark else { return false };
        self.index.leases(self.address).iter().any(|holder| holder.ends_with(id))
    }

    /// Lease files outlive their networks, so one counts only if its holder is here, or to keep a verdict.
    pub fn has_lost_lease(&self) -> bool {
        let is_here = |holder: &String| {
            self.index.containers_at(self.address).any(|(_, run)| holder.ends_with(&*run.owner.id))
        };
        let was_dead = self.claim.attribution.ownership.is_dead();
        !self.has_lease() && self.index.leases(self.address).iter().any(|holder| was_dead || is_here(holder))
    }

    /// People add rules to Docker's chain, and nothing tells those from Docker's.
    pub fn may_be_handmade(&self) -> bool {
        self.proxy.is_none() && self.mark.is_none() && self.maker == Some(Runtime::Docker)
    }

    pub fn waits_for_crio(&self) -> bool {
        let tenants_runtime =
            if let Occupant::Container(_, run) = self.occupant { run.owner.runtime } else { None };
        self.index.crio == Crio::Silent && self.maker.or(tenants_runtime) == Some(Runtime::CriO)
    }

    pub fn remembered_run(&self) -> Option<(RunKey, &'a Run)> {
        let key = self.claim.history.owner?;
        let run = self.index.runs.get(key)?;
        // A sidecar never published the port, and gets its traffic by right.
        let is_heir = || {
            let mut before = self.index.dead_containers_at(self.address);
            before.any(|(_, dead)| self.did_publish(dead) && run.shared_network_with(dead))
                && self.index.containers_at(self.address).any(|(other, _)| other == key)
        };
        (self.claim.history.basis != Basis::Address || !self.never_published(run) || is_heir())
            .then_some((key, run))
    }

    pub fn blamed_run(&self) -> Option<&'a Run> {
        self.index.runs.get(self.claim.attribution.ownership.run()?)
    }

    pub fn did_publish(&self, run: &Run) -> bool {
        let mapping = &self.mapping;
        self.could_be_makers(run)
            && (run.publishes(mapping) || run.ports.past_mappings.iter().any(|past| past.covers(mapping)))
    }

    pub fn last_publisher(&self) -> Option<RunKey> {
        self.index.last_publisher(self.mapping.first_port(), |run| self.did_publish(run))
    }

    pub fn could_be_makers(&self, run: &Run) -> bool {
        self.maker.is_none() || run.owner.runtime.is_none_or(|own| Some(own) == self.maker)
    }

    pub fn never_published(&self, run: &Run) -> bool {
        // A live container gains its ports when it is connected to a network, so an older list may lack them.
        let since = if run.is_alive() { self.claim.first_seen } else { run.born };
        let is_unlisted = run.is_listed_by(self.maker, since) && !run.publishes(&self.mapping);
        let is_too_old = |proxy: &Arc<Process>| {
            !proxy.is_child_of_engine() && proxy.key.started + LONGEST_START < run.born
        };
        is_unlisted || self.proxy.is_some_and(is_too_old)
    }
}
