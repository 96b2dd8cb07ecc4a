//! Whose is a rule or a proxy that leads to an address?

use std::net::IpAddr;
use std::time::Duration;

use super::claim::{Claim, Finding, NetworkMemory, Standing, Tie};
use super::run::{Run, RunKey};
use super::scene::{Crio, Occupant, Scene};
use crate::model::{Dialect, Forward, Kind, Mapping, Owner, Purpose, RuleOwner, Runtime, Time};

/// No engine takes this long from launching a proxy to starting its container.
const LONGEST_START: Duration = Duration::from_secs(120);
/// A mapping first seen this soon after a death was there before it.
const JUST_DIED: Duration = Duration::from_secs(5);

pub struct Lead<'a> {
    pub mapping: Mapping,
    /// The engine that makes such things, where only one does.
    pub maker: Option<Runtime>,
    pub mark: Option<&'a RuleOwner>,
    pub proxy: Option<ProxyStart>,
}

#[derive(Clone, Copy)]
pub struct ProxyStart {
    pub at: Time,
    pub is_child_of_engine: bool,
}

impl<'a> Lead<'a> {
    fn of(forward: &'a Forward) -> Self {
        let maker = match forward.rule.dialect {
            Dialect::Docker => Some(Runtime::Docker),
            Dialect::Netavark => Some(Runtime::Podman),
            Dialect::Crio => Some(Runtime::CriO),
            Dialect::Portmap => None,
        };
        Self { mapping: forward.mapping, maker, mark: forward.rule.owner.as_ref(), proxy: None }
    }
}

pub fn judge_forward(scene: &Scene, claim: &Claim, forward: &Forward) -> Finding {
    let pod = match &forward.rule.owner {
        Some(RuleOwner::Crio { pod: Some(pod), .. }) => format!(" for pod {}/{}", pod.namespace, pod.name),
        _ => String::new(),
    };
    let finding = follow(scene, claim, &Lead::of(forward), &format!("a rule{pod} in {}", forward.rule.place));
    Finding { kind: Some(Kind::StaleForward), ..finding }
}

/// Whether the rule itself says that it is a live container's.
pub fn names_live_container(scene: &Scene, forward: &Forward) -> bool {
    forward.rule.owner.as_ref().is_some_and(|mark| named_live(scene, mark, &forward.mapping).is_some())
}

/// What to remember of the namespace that a rule leads into, after this look.
pub fn network_memory(scene: &Scene, claim: &Claim, forward: &Forward, finding: &Finding) -> NetworkMemory {
    let lead = Lead::of(forward);
    let case = Case::new(scene, claim, &lead);
    match case.occupant {
        Occupant::Container(..) | Occupant::Process(_) | Occupant::Empty(_)
            if !finding.standing.is_dead() =>
        {
            NetworkMemory::Seen(case.occupant.network())
        }
        _ if case.has_network_ended() => NetworkMemory::Ended,
        _ => claim.memory.network,
    }
}

/// `subject` is what forwards, for the evidence.
pub fn follow(scene: &Scene, claim: &Claim, lead: &Lead, subject: &str) -> Finding {
    let (case, target) = (Case::new(scene, claim, lead), lead.mapping.target);
    let finding = (case.published_by_live_container())
        .or_else(|| case.named_after_live_container())
        .or_else(|| case.for_a_namespace())
        .or_else(|| case.remembered())
        .or_else(|| case.leads_to_something_alive())
        .unwrap_or_else(|| case.left_behind());
    let which = match (&finding.standing, case.occupant) {
        (Standing::Live(_), _) => format!("which is {}", scene.label(&finding.standing)),
        (Standing::Unowned, Occupant::Empty(network)) if network.purpose == Purpose::Forwarding => {
            "which is a network namespace that passes traffic on".to_owned()
        }
        (Standing::Unowned, Occupant::Empty(_)) => {
            "which is a network namespace that may be waiting for its task".to_owned()
        }
        (Standing::Unowned, Occupant::Host) => {
            "which is this host, or a machine or a router on it".to_owned()
        }
        (Standing::Unowned, Occupant::OtherMachine) => "which is another machine".to_owned(),
        (Standing::Unowned, _) => "which a process outside any container has".to_owned(),
        (_, Occupant::Container(_, run)) => format!("which now belongs to {}", run.owner),
        _ => "which no container has".to_owned(),
    };
    Finding {
        evidence: format!("{subject} forwards to {target}, {which}").into(),
        target: Some(target),
        engine: lead.maker,
        misroutes_to: scene.receiver(target.ip()).filter(|_| finding.standing.is_dead()),
        ..finding
    }
}

fn found(standing: Standing, tie: Tie) -> Finding {
    Finding { standing, tie, ..Finding::default() }
}

/// A rule from before a restart under the same id leads to the address that the container had then.
fn named_live(scene: &Scene, mark: &RuleOwner, mapping: &Mapping) -> Option<RunKey> {
    let target = mapping.target.ip();
    let (key, run) = scene.named_by(mark, mapping).into_iter().find(|(_, run)| run.is_alive())?;
    let has_moved =
        !run.addresses.contains(&target) && run.addresses.iter().any(|own| own.is_ipv4() == target.is_ipv4());
    (!has_moved).then_some(key)
}

/// One mapping, with all that its rules look at.
struct Case<'a> {
    scene: &'a Scene<'a>,
    claim: &'a Claim,
    lead: &'a Lead<'a>,
    address: IpAddr,
    occupant: Occupant<'a>,
}

impl<'a> Case<'a> {
    fn new(scene: &'a Scene, claim: &'a Claim, lead: &'a Lead) -> Self {
        let address = lead.mapping.target.ip();
        Self { scene, claim, lead, address, occupant: scene.occupant(address) }
    }

    fn published_by_live_container(&self) -> Option<Finding> {
        let (scene, mapping) = (self.scene, &self.lead.mapping);
        let mut publishers = scene.publishers(mapping.port());
        if let Some((key, _)) = publishers.find(|(_, run)| run.is_alive() && run.publishes(mapping)) {
            return Some(found(Standing::Live(key), Tie::Engine));
        }
        let (key, run) =
            scene.tenants(self.address).find(|(key, run)| scene.shows_published(*key, run, mapping))?;
        // A sibling that was itself placed by its address alone confirms nothing.
        let is_disowned =
            self.lead.mark.is_none() && run.is_listed_by(self.lead.maker, self.claim.first_seen);
        (!is_disowned).then(|| found(Standing::Live(key), Tie::Address))
    }

    fn named_after_live_container(&self) -> Option<Finding> {
        let key = named_live(self.scene, self.lead.mark?, &self.lead.mapping)?;
        Some(found(Standing::Live(key), Tie::Engine))
    }

    /// A rule that names nothing known to be dead, such as a Nomad allocation or a sandbox that is yet
    /// to start, lasts as long as its network namespace does. Tasks come and go in that.
    fn for_a_namespace(&self) -> Option<Finding> {
        let is_crios_to_say =
            matches!(self.lead.mark?, RuleOwner::Crio { .. }) && self.scene.crio != Crio::Absent;
        if is_crios_to_say || self.names_the_dead() {
            return None;
        }
        let is_same_namespace = self.has_lease() || !(self.has_network_ended() || self.has_lost_lease());
        let standing = match self.occupant {
            _ if !is_same_namespace => None,
            Occupant::Container(key, run) => self.may_share_namespace(run).then_some(Standing::Live(key)),
            Occupant::Empty(network) => {
                (network.purpose != Purpose::OneContainer).then_some(Standing::Unowned)
            }
            Occupant::Process(_) | Occupant::Host => Some(Standing::Unowned),
            _ => None,
        };
        Some(standing.map_or_else(|| self.left_behind(), |standing| found(standing, Tie::Address)))
    }

    /// The owner at an earlier look keeps it, unless something that shared its namespace lives on.
    fn remembered(&self) -> Option<Finding> {
        let (key, run) = self.remembered_run()?;
        if run.is_alive() {
            return Some(found(Standing::Live(key), self.claim.memory.tie));
        }
        // Namespace numbers are reused, so an heir must have been there with the dead one.
        let was_there = |netns: Option<u64>, since: Option<Time>| {
            netns.is_some() && netns == run.netns && since.is_some() && since < run.last_seen
        };
        if let Some((heir, _)) =
            self.scene.tenants(self.address).find(|(_, other)| was_there(other.netns, Some(other.born)))
        {
            return Some(found(Standing::Live(heir), Tie::Address));
        }
        Some(match self.occupant {
            Occupant::Process(network) if was_there(Some(network.inode), network.oldest_service) => {
                found(Standing::Unowned, Tie::Address)
            }
            _ => self.left_behind(),
        })
    }

    /// With no history and no witness, whatever has the address is taken to be what it is for.
    fn leads_to_something_alive(&self) -> Option<Finding> {
        let has_witness = self.names_the_dead() || self.blamed_run().is_some_and(Run::is_proven_dead);
        let standing = match self.occupant {
            Occupant::Container(..) => Standing::Live(self.possible_publisher()?),
            Occupant::Empty(network)
                if network.purpose == Purpose::Forwarding && self.lead.mark.is_none() =>
            {
                Standing::Unowned
            }
            _ if has_witness => return None,
            // Docker and Podman start their container within seconds. CNI's callers need not.
            Occupant::Empty(network)
                if self.lead.maker.is_none() && network.purpose != Purpose::OneContainer =>
            {
                Standing::Unowned
            }
            Occupant::OtherMachine if self.lead.mark.is_none() => Standing::Unowned,
            Occupant::Process(_) | Occupant::Host => Standing::Unowned,
            _ => return None,
        };
        Some(found(standing, Tie::Address))
    }

    fn left_behind(&self) -> Finding {
        let standing = self.dead_owner();
        let run = match &standing {
            Standing::Gone(owner) => {
                self.scene.runs.of(&owner.id).map(|(_, run)| run).find(|run| !run.is_alive())
            }
            standing => standing.run().and_then(|key| self.scene.runs.get(key)),
        };
        let has_witness = run.is_some_and(Run::is_proven_dead)
            || self.names_the_dead()
            || self.has_network_ended()
            || self.has_lost_lease();
        let leads_to_the_living = match self.occupant {
            // Only an engine starts a proxy before its container, and this one's has disowned it.
            Occupant::Container(_, tenant) => !(self.lead.proxy.is_some() && self.never_published(tenant)),
            Occupant::Process(_) | Occupant::Host | Occupant::OtherMachine => true,
            Occupant::Empty(network) => network.purpose == Purpose::Forwarding,
            Occupant::Remains | Occupant::Unknown(_) | Occupant::Nothing => false,
        };
        Finding {
            doubt: self.doubt(has_witness),
            lacks_witness: leads_to_the_living && !has_witness,
            ..found(standing, Tie::Engine)
        }
    }

    fn dead_owner(&self) -> Standing {
        let (scene, lead, claim) = (self.scene, self.lead, self.claim);
        let named = self.named_runs();
        // A container that only had the same mapping for a while does not replace the one that it names.
        let fits_mark = |key: &RunKey| named.is_empty() || named.iter().any(|(named, _)| named == key);
        if let Some((key, _)) = self.remembered_run().filter(|(key, run)| !run.is_alive() && fits_mark(key)) {
            return Standing::Dead(Some(key));
        }
        match (named.first(), lead.mark) {
            (Some((_, run)), _) => return Standing::Gone(run.owner.clone()),
            (None, Some(RuleOwner::ContainerId(id))) => {
                return Standing::Gone(Owner::new(id.as_str().into(), lead.maker));
            }
            (None, Some(RuleOwner::Crio { .. })) if scene.crio != Crio::Absent => {
                return Standing::Dead(None);
            }
            _ => {}
        }
        let just_left = || {
            let just_died =
                |run: &Run| run.witnessed_death().is_some_and(|at| claim.first_seen <= at + JUST_DIED);
            let fits = |run: &Run| {
                self.could_be_makers(run) && run.listing.is_none() && run.born <= claim.first_seen
            };
            let recent = scene
                .former_tenants(self.address)
                .filter(|(_, run)| fits(run) && (run.populated || just_died(run)));
            recent.last().map(|(key, _)| key).filter(|_| !claim.finding.standing.is_dead())
        };
        Standing::Dead(self.last_publisher().or_else(just_left))
    }

    fn doubt(&self, has_witness: bool) -> Option<String> {
        // An unmarked rule looks just like the one that a successor at the same address would get.
        let may_be_successors = self.lead.proxy.is_none() && self.lead.mark.is_none();
        let mut successors = self.scene.tenants(self.address).map(|(_, run)| run);
        if let Some(run) = successors
            .find(|run| may_be_successors && self.could_be_makers(run) && !self.never_published(run))
        {
            return Some(format!("its engine has not said whether {} publishes this port", run.owner));
        }
        let reason = match self.occupant {
            Occupant::Unknown(reason) if may_be_successors || !has_witness => reason,
            Occupant::Empty(_)
                if self.named_runs().iter().any(|(_, run)| run.listed_exited && !run.is_proven_dead()) =>
            {
                "its engine has said only once that the container has exited"
            }
            _ if has_witness => return None,
            _ if self.waits_for_crio() => {
                "CRI-O does not answer, and only it knows whether the pod is still there"
            }
            Occupant::Empty(network) if network.purpose == Purpose::Unknown => {
                "a network namespace with no process has the address, and cannot be entered to see whether it passes traffic on"
            }
            _ => return None,
        };
        Some(reason.to_owned())
    }

    /// The container at the address, unless something shows that the mapping is not its own.
    fn possible_publisher(&self) -> Option<RunKey> {
        let is_anothers = self.claim.is_leaked() || self.lead.mark.is_some();
        let was_started_for = |run: &Run| {
            self.lead.proxy.is_some_and(|proxy| !proxy.is_child_of_engine && proxy.at > run.born)
                && self.last_publisher().is_none()
        };
        let mut tenants = self.scene.tenants(self.address);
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
        !matches!(self.lead.mark, Some(RuleOwner::ContainerId(_)))
            || tenant.owner.runtime.is_none()
            || self.has_lease()
            || self.waits_for_crio()
            || matches!(self.claim.memory.network, NetworkMemory::Seen(_))
            || self.named_runs().iter().any(|(_, run)| run.listed_running && run.last_seen.is_none())
    }

    fn named_runs(&self) -> Vec<(RunKey, &'a Run)> {
        self.lead.mark.map(|mark| self.scene.named_by(mark, &self.lead.mapping)).unwrap_or_default()
    }

    /// Its mark names a container that has moved, or one whose death has a witness, or an allocation
    /// that nobody will restart. A rule that came after the death, into a namespace that is ready, is
    /// for that container's next run.
    fn names_the_dead(&self) -> bool {
        let is_for_next_run = |run: &Run| {
            matches!(self.occupant, Occupant::Empty(_))
                && run.death.is_some_and(|death| self.claim.first_seen > death.at + JUST_DIED)
        };
        let has_ended = |run: &Run| (run.is_proven_dead() || run.listed_exited) && !is_for_next_run(run);
        let is_unattended = matches!((self.lead.mark, self.occupant), (Some(RuleOwner::Text(id)), Occupant::Empty(_)) if self.scene.is_unattended(id));
        is_unattended || self.named_runs().iter().any(|(_, run)| run.is_alive() || has_ended(run))
    }

    fn has_network_ended(&self) -> bool {
        match (self.claim.memory.network, self.occupant) {
            (NetworkMemory::Unseen, _) => false,
            (NetworkMemory::Ended, _) | (_, Occupant::Nothing) => true,
            (NetworkMemory::Seen(then), now) => {
                then.zip(now.network()).is_some_and(|(then, now)| then != now)
            }
        }
    }

    /// nerdctl puts its namespace before the id.
    fn has_lease(&self) -> bool {
        let Some(RuleOwner::ContainerId(id) | RuleOwner::Text(id)) = self.lead.mark else { return false };
        self.scene.leases(self.address).iter().any(|holder| holder.ends_with(id))
    }

    /// Lease files outlive their networks, so one counts only if its holder is here, or to keep a verdict.
    fn has_lost_lease(&self) -> bool {
        let is_here = |holder: &String| {
            self.scene.tenants(self.address).any(|(_, run)| holder.ends_with(&*run.owner.id))
        };
        let was_dead = self.claim.finding.standing.is_dead();
        !self.has_lease() && self.scene.leases(self.address).iter().any(|holder| was_dead || is_here(holder))
    }

    fn waits_for_crio(&self) -> bool {
        let tenants_runtime =
            if let Occupant::Container(_, run) = self.occupant { run.owner.runtime } else { None };
        self.scene.crio == Crio::Silent && self.lead.maker.or(tenants_runtime) == Some(Runtime::CriO)
    }

    fn remembered_run(&self) -> Option<(RunKey, &'a Run)> {
        let key = self.claim.memory.owner?;
        let run = self.scene.runs.get(key)?;
        (self.claim.memory.tie != Tie::Address || !self.never_published(run)).then_some((key, run))
    }

    fn blamed_run(&self) -> Option<&'a Run> {
        self.scene.runs.get(self.claim.finding.standing.run()?)
    }

    fn last_publisher(&self) -> Option<RunKey> {
        let mapping = &self.lead.mapping;
        self.scene.last_publisher(mapping.port(), |run| {
            self.could_be_makers(run) && (run.publishes(mapping) || run.past_mappings.contains(mapping))
        })
    }

    fn could_be_makers(&self, run: &Run) -> bool {
        self.lead.maker.is_none() || run.owner.runtime.is_none_or(|own| Some(own) == self.lead.maker)
    }

    fn never_published(&self, run: &Run) -> bool {
        let is_unlisted =
            run.is_listed_by(self.lead.maker, self.claim.first_seen) && !run.publishes(&self.lead.mapping);
        is_unlisted || self.lead.proxy.is_some_and(|proxy| proxy.at + LONGEST_START < run.born)
    }
}
