//! Whose is a rule or a proxy that leads to an address?
//!
//! By the first of these that fits, the rule or docker-proxy:
//!
//! 1. Is published, exactly so, by a live container, as its engine or another of its claims shows.
//!    *Owner:* that container.
//! 2. Is set up for a start. *Owner:* that container, once it runs.
//! 3. Was seen to appear in Docker's chain, towards a live container, and no container has published it.
//!    *Owner:* nobody, for as long as it is there: a person has added it.
//! 4. Names a live container in a comment or hash, and that container has not changed its address.
//!    *Owner:* that container.
//! 5. Names something that is not known to be dead, such as a Nomad allocation or a sandbox that has yet
//!    to start. *Owner:* the container in the network namespace that it leads into, or nobody.
//! 6. Had an owner at an earlier look. *Owner:* that owner, while it lives. Then a container or service
//!    that shared its network namespace, or else as in 8.
//! 7. Leads to something alive. *Owner:* the container at the address, unless the rule names another or
//!    the engine shows that it never published the mapping. Nobody, if the address is alive in another
//!    way.
//! 8. Is left behind. *Owner:* a dead owner: the one from an earlier look, the one that it names, the last
//!    to publish it, the one that has just died at that address, or `null`.
//!
//! A rule goes from 5 to 8 if its namespace has gone, if that is an empty one that Docker or Podman made,
//! or if a known engine's container has the address and nothing ties the rule to it. CRI-O's rules skip 5
//! while CRI-O is on the node.
//!
//! # What has an address
//!
//! Where no witness says otherwise, the address decides:
//!
//! | The address is | A mapping to it is |
//! |---|---|
//! | The host's, a host process's, a virtual machine's on a tap, or behind a router on this host | Healthy |
//! | Another machine's, which has answered on the link | Healthy, if the rule names no owner |
//! | Routed off this host, with no answer | Unknown in Docker's chain, unless the rule's bridge has gone |
//! | That of a sandbox with its own network stack (gVisor), by its MAC or its engine's list | That container's |
//! | That of a virtual machine in a container, by its engine's list or its answer there | That container's |
//! | In an empty namespace that routes between links, or has rules or sockets | Healthy |
//! | In another empty namespace | Healthy if CNI wrote the rule. Left behind if Docker or Podman made either |
//! | Nowhere | Left behind |

use std::net::IpAddr;

use super::forwarder::{Forwarder, JUST_DIED};
use super::index::{AttributionIndex, Crio, Occupant};
use crate::ledger::state::{
    Attribution, Basis, Destination, Doubt, Evidence, NetworkHistory, Ownership, Run,
};
use crate::model::{ClaimType, Kind, Mapping, Owner, Purpose, RuleOwner, RunKey};

/// The first rule that fits decides.
pub fn attribute(forwarder: &Forwarder) -> Attribution {
    let attribution = (forwarder.published_by_live_container())
        .or_else(|| forwarder.for_a_start())
        .or_else(|| forwarder.added_by_hand())
        .or_else(|| forwarder.named_after_live_container())
        .or_else(|| forwarder.for_a_namespace())
        .or_else(|| forwarder.remembered())
        .or_else(|| forwarder.leads_to_something_alive())
        .unwrap_or_else(|| forwarder.left_behind());
    let to = match (&attribution.ownership, forwarder.occupant) {
        (Ownership::Live(_), _) => Destination::Owner,
        (Ownership::Unowned, Occupant::Empty(network)) if network.purpose == Purpose::Forwarding => {
            Destination::ForwardingNamespace
        }
        (Ownership::Unowned, Occupant::Empty(_)) => Destination::WaitingNamespace,
        (Ownership::Unowned, Occupant::Host) => Destination::Host,
        (Ownership::Unowned, Occupant::OtherMachine) => Destination::OtherMachine,
        (Ownership::Unowned, _) => Destination::HostProcess,
        (_, Occupant::Container(key, _)) => Destination::OtherContainer(key),
        _ => Destination::NoContainer,
    };
    let evidence = match attribution.evidence {
        Evidence::Starting { .. } | Evidence::AddedByHand => attribution.evidence.clone(),
        _ => Evidence::Leads { proxy: forwarder.proxy.cloned(), to },
    };
    Attribution {
        kind: Some(if forwarder.proxy.is_some() { Kind::OrphanedProxy } else { Kind::StaleForward }),
        evidence,
        target: Some(forwarder.mapping.target),
        engine: forwarder.maker,
        misroutes_to: forwarder.index.stranger_at(forwarder.address, &attribution.ownership),
        ..attribution
    }
}

/// What to remember of the namespace that a rule leads into, after this look.
pub fn network_history(forwarder: &Forwarder, attribution: &Attribution) -> NetworkHistory {
    match forwarder.occupant {
        Occupant::Container(..) | Occupant::Process(_) | Occupant::Empty(_)
            if !attribution.ownership.is_dead() =>
        {
            NetworkHistory::Seen(forwarder.occupant.network())
        }
        _ if forwarder.has_network_ended() => NetworkHistory::Ended,
        _ => forwarder.claim.history.network,
    }
}

/// The live container that a rule names. One from before a restart under the same id leads to the
/// address that the container had then.
pub fn named_live(index: &AttributionIndex, mark: &RuleOwner, mapping: &Mapping) -> Option<RunKey> {
    let target = mapping.target.ip();
    let (key, run) = index.named_by(mark, mapping).into_iter().find(|(_, run)| run.is_alive())?;
    // One that has handed its address to a virtual machine may keep another for itself.
    let is_another = |own: &IpAddr| match own {
        IpAddr::V4(own) => target.is_ipv4() && !own.is_link_local(),
        IpAddr::V6(_) => target.is_ipv6(),
    };
    let still_has_it = run.has_address(target)
        || index.containers_at(target).any(|(other, _)| other == key)
        || index.leases(target).iter().any(|holder| holder.ends_with(&*run.owner.id));
    (still_has_it || !run.kernel.addresses.iter().any(is_another)).then_some(key)
}

fn found(ownership: Ownership, basis: Basis) -> Attribution {
    Attribution { ownership, basis, ..Attribution::default() }
}

impl Forwarder<'_> {
    fn published_by_live_container(&self) -> Option<Attribution> {
        let (index, mapping) = (self.index, &self.mapping);
        let mut publishers = index.publishers(mapping.first_port());
        if let Some((key, _)) = publishers.find(|(_, run)| run.is_alive() && run.publishes(mapping)) {
            return Some(found(Ownership::Live(key), Basis::Engine));
        }
        let (key, run) =
            index.containers_at(self.address).find(|(key, run)| index.shows_published(*key, run, mapping))?;
        // A sibling that was itself placed by its address alone confirms nothing.
        let is_disowned = self.mark.is_none() && run.is_listed_by(self.maker, self.claim.first_seen);
        (!is_disowned).then(|| found(Ownership::Live(key), Basis::Address))
    }

    fn for_a_start(&self) -> Option<Attribution> {
        let named = || {
            let (RuleOwner::ContainerId(id) | RuleOwner::Text(id)) = self.mark? else { return None };
            let is_ready = match self.occupant {
                Occupant::Container(_, run) => *run.owner.id == **id,
                occupant => matches!(occupant, Occupant::Empty(_) | Occupant::Process(_)),
            };
            self.index.starts.get(id).filter(|start| is_ready && start.user.is_none())
        };
        // A proxy that has lost its engine is in the way of the start, and not part of it.
        let is_stray =
            self.proxy.is_some_and(|proxy| !proxy.is_child_of_engine()) && self.remembered_run().is_some();
        let start = self.index.start_with(&self.mapping).filter(|_| !is_stray).or_else(named)?;
        Some(self.index.starting(start))
    }

    /// A rule that was seen to appear, towards a live container, and that no container has published.
    fn added_by_hand(&self) -> Option<Attribution> {
        let (claim, port) = (self.claim, self.mapping.first_port());
        let was_there = |run: &Run| {
            run.born <= claim.first_seen
                && run.death.is_none_or(|death| claim.first_seen <= death.at + JUST_DIED)
        };
        let is_found_out = || {
            let mut tenants =
                self.index.containers_at(self.address).chain(self.index.dead_containers_at(self.address));
            claim.was_seen_to_appear
                && !claim.is_leaked()
                && (claim.history.owner.is_none() || claim.history.basis == Basis::Address)
                && tenants.any(|(_, run)| {
                    was_there(run) && (self.never_published(run) || !self.could_be_makers(run))
                })
                && !self.index.publishers(port).any(|(_, run)| self.did_publish(run))
                && !self.index.siblings(port).any(|it| {
                    it.claim == ClaimType::Socket && it.target_of(port) == Some(self.mapping.target)
                })
        };
        (self.may_be_handmade() && (claim.history.is_handmade || is_found_out()))
            .then(|| Attribution::new(Ownership::Unowned, Evidence::AddedByHand))
    }

    fn named_after_live_container(&self) -> Option<Attribution> {
        let key = named_live(self.index, self.mark?, &self.mapping)?;
        Some(found(Ownership::Live(key), Basis::Engine))
    }

    /// A rule that names nothing known to be dead, such as a Nomad allocation or a sandbox that is yet
    /// to start, lasts as long as its network namespace does. Tasks come and go in that.
    fn for_a_namespace(&self) -> Option<Attribution> {
        let is_crios_to_say = matches!(self.mark?, RuleOwner::Crio { .. }) && self.index.crio != Crio::Absent;
        if is_crios_to_say || self.names_the_dead() {
            return None;
        }
        let is_same_namespace = self.has_lease() || !(self.has_network_ended() || self.has_lost_lease());
        let ownership = match self.occupant {
            _ if !is_same_namespace => None,
            Occupant::Container(key, run) => self.may_share_namespace(run).then_some(Ownership::Live(key)),
            Occupant::Empty(network) => {
                (network.purpose != Purpose::OneContainer).then_some(Ownership::Unowned)
            }
            Occupant::Process(_) | Occupant::Host => Some(Ownership::Unowned),
            _ => None,
        };
        Some(ownership.map_or_else(|| self.left_behind(), |ownership| found(ownership, Basis::Address)))
    }

    /// The owner at an earlier look keeps it, unless something that shared its namespace lives on.
    fn remembered(&self) -> Option<Attribution> {
        let (key, run) = self.remembered_run()?;
        if run.is_alive() {
            return Some(found(Ownership::Live(key), self.claim.history.basis));
        }
        if let Some((heir, _)) =
            self.index.containers_at(self.address).find(|(_, other)| other.shared_network_with(run))
        {
            return Some(found(Ownership::Live(heir), Basis::Address));
        }
        Some(match self.occupant {
            Occupant::Process(network)
                if run.had_in_its_network(Some(network.inode), network.oldest_service) =>
            {
                found(Ownership::Unowned, Basis::Address)
            }
            _ => self.left_behind(),
        })
    }

    /// With no history and no witness, whatever has the address is taken to be what it is for.
    fn leads_to_something_alive(&self) -> Option<Attribution> {
        let has_witness = self.names_the_dead() || self.blamed_run().is_some_and(Run::is_proven_dead);
        let ownership = match self.occupant {
            Occupant::Container(..) => Ownership::Live(self.possible_publisher()?),
            Occupant::Empty(network) if network.purpose == Purpose::Forwarding && self.mark.is_none() => {
                Ownership::Unowned
            }
            _ if has_witness => return None,
            // Docker and Podman start their container within seconds. CNI's callers need not.
            Occupant::Empty(network) if self.maker.is_none() && network.purpose != Purpose::OneContainer => {
                Ownership::Unowned
            }
            Occupant::OtherMachine if self.mark.is_none() => Ownership::Unowned,
            Occupant::Process(_) | Occupant::Host => Ownership::Unowned,
            _ => return None,
        };
        Some(found(ownership, Basis::Address))
    }

    /// These witness the end of a rule's owner:
    ///
    /// - Its container was seen to die, or its shim or its engine confirms the exit.
    /// - The container that it names now has another address.
    /// - The namespace that it led into has gone or been replaced, unless a person may have written the
    ///   rule.
    /// - CNI's lease file gives the address to another container.
    /// - Nomad's executor for its allocation is still there with no child, so no client has collected the
    ///   task.
    fn left_behind(&self) -> Attribution {
        let ownership = self.dead_owner();
        let run = match &ownership {
            Ownership::Gone(owner) => {
                self.index.runs.of(&owner.id).map(|(_, run)| run).find(|run| !run.is_alive())
            }
            ownership => ownership.run().and_then(|key| self.index.runs.get(key)),
        };
        let has_witness = run.is_some_and(Run::is_proven_dead)
            || self.names_the_dead()
            // A person's rule outlasts a restart of the container that it leads to.
            || (self.has_network_ended() && !self.may_be_handmade())
            || self.has_lost_lease();
        let leads_to_the_living = match self.occupant {
            // Only an engine starts a proxy before its container, and this one's has disowned it.
            Occupant::Container(_, tenant) => !(self.proxy.is_some() && self.never_published(tenant)),
            Occupant::Process(_) | Occupant::Host | Occupant::OtherMachine => true,
            Occupant::Empty(network) => network.purpose == Purpose::Forwarding,
            Occupant::Remains | Occupant::OffHost | Occupant::Unknown(_) | Occupant::Nothing => false,
        };
        Attribution {
            doubt: self.doubt(has_witness),
            lacks_witness: leads_to_the_living && !has_witness,
            ..found(ownership, Basis::Engine)
        }
    }

    fn dead_owner(&self) -> Ownership {
        let (index, claim) = (self.index, self.claim);
        let named = self.named_runs();
        // A container that only had the same mapping for a while does not replace the one that it names.
        let fits_mark = |key: &RunKey| named.is_empty() || named.iter().any(|(named, _)| named == key);
        if let Some((key, _)) = self.remembered_run().filter(|(key, run)| !run.is_alive() && fits_mark(key)) {
            return Ownership::Dead(Some(key));
        }
        match (named.first(), self.mark) {
            (Some((_, run)), _) => return Ownership::Gone(run.owner.clone()),
            (None, Some(RuleOwner::ContainerId(id))) => {
                return Ownership::Gone(Owner::new(id.as_str().into(), self.maker));
            }
            (None, Some(RuleOwner::Crio { .. })) if index.crio != Crio::Absent => {
                return Ownership::Dead(None);
            }
            _ => {}
        }
        let just_left = || {
            let just_died =
                |run: &Run| run.witnessed_death().is_some_and(|at| claim.first_seen <= at + JUST_DIED);
            let fits = |run: &Run| {
                self.could_be_makers(run) && run.engine.listing.is_none() && run.born <= claim.first_seen
            };
            let recent = index
                .dead_containers_at(self.address)
                .filter(|(_, run)| fits(run) && (run.kernel.populated || just_died(run)));
            recent.last().map(|(key, _)| key).filter(|_| !claim.attribution.ownership.is_dead())
        };
        match (self.last_publisher().or_else(just_left), self.mark) {
            // Such as a Nomad allocation's UUID, which is better than no name.
            (None, Some(RuleOwner::Text(id)))
                if self.blamed_run().is_none_or(|run| *run.owner.id == **id) =>
            {
                Ownership::Gone(Owner::new(id.as_str().into(), None))
            }
            (key, _) => Ownership::Dead(key),
        }
    }

    /// While one remains, a mapping that is left behind ends up unknown, and not leaked.
    fn doubt(&self, has_witness: bool) -> Option<Doubt> {
        // An unmarked rule looks just like the one that a successor at the same address would get.
        let may_be_successors = self.proxy.is_none() && self.mark.is_none();
        let may_publish =
            |run: &Run| may_be_successors && self.could_be_makers(run) && !self.never_published(run);
        if let Some((key, _)) = self.index.containers_at(self.address).find(|(_, run)| may_publish(run)) {
            return Some(Doubt::MayBePublishedBy(key));
        }
        let is_told_once = |(_, run): &(RunKey, &Run)| run.engine.listed_exited && !run.is_proven_dead();
        match self.occupant {
            Occupant::Unknown(doubt) if may_be_successors || !has_witness => Some(doubt.clone()),
            Occupant::Empty(_) if self.named_runs().iter().any(is_told_once) => Some(Doubt::ExitToldOnce),
            _ if has_witness => None,
            Occupant::OffHost if self.may_be_handmade() => Some(Doubt::AddressIsOffHost),
            _ if self.waits_for_crio() => Some(Doubt::SandboxEngineSilent),
            Occupant::Empty(network) if network.purpose == Purpose::Unknown => Some(Doubt::NamespaceClosed),
            _ => None,
        }
    }

    /// The container at the address, unless something shows that the mapping is not its own.
    fn possible_publisher(&self) -> Option<RunKey> {
        let is_anothers = self.claim.is_leaked() || self.mark.is_some();
        let was_started_for = |run: &Run| {
            self.proxy.is_some_and(|proxy| !proxy.is_child_of_engine() && proxy.key.started > run.born)
                && self.last_publisher().is_none()
        };
        let mut tenants = self.index.containers_at(self.address);
        let tenant = tenants.find(|(_, run)| {
            self.has_lease()
                || (self.waits_for_crio() && !self.names_the_dead())
                || (!is_anothers && (!self.never_published(run) || was_started_for(run)))
        });
        tenant.map(|(key, _)| key)
    }

    /// The engines that are known here name a rule after a container that has a cgroup, so under
    /// one of them, a rule with another id needs more than the address to be this container's.
    fn may_share_namespace(&self, tenant: &Run) -> bool {
        !matches!(self.mark, Some(RuleOwner::ContainerId(_)))
            || tenant.owner.runtime.is_none()
            || self.has_lease()
            || self.waits_for_crio()
            || matches!(self.claim.history.network, NetworkHistory::Seen(_))
            || self
                .named_runs()
                .iter()
                .any(|(_, run)| run.engine.listed_running && run.kernel.last_seen.is_none())
    }
}
