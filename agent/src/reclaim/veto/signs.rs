//! What counts as a sign of life. Real leaks leave things that only look like one, and each of those is
//! let through where it would otherwise count.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::forwarded_by;
use crate::model::{
    ContainerId, EngineReport, EngineState, Intent, ListedContainer, Mapping, Object, Owner, PortIndex,
    Process, Published, Purpose, Reply, Role, Serves, Sighting, Sign, Target, addresses_overlap,
    same_host_address,
};
use crate::profiles::nomad;
use crate::sources::census::{Inspected, Survey};

/// One reading of the node.
pub struct Node {
    pub survey: Survey,
    pub processes: BTreeMap<u32, Inspected>,
    pub targets: BTreeMap<IpAddr, Vec<Target>>,
    pub leases: BTreeMap<IpAddr, Vec<String>>,
    pub replies: BTreeMap<IpAddr, Reply>,
    pub listings: Listings,
    pub is_automatic: bool,
}

/// What the engines that answered have said. Docker's own containerd lists none of Docker's containers.
pub struct Listings {
    reports: Vec<EngineReport>,
    /// The containers that no engine calls ended.
    by_id: BTreeMap<ContainerId, Vec<ListedContainer>>,
    by_port: PortIndex<(ContainerId, Published)>,
}

impl Listings {
    pub fn of(mut reports: Vec<EngineReport>) -> Self {
        let mut by_id: BTreeMap<ContainerId, Vec<ListedContainer>> = BTreeMap::new();
        let mut by_port = PortIndex::default();
        for report in &mut reports {
            for listed in report.containers.drain(..).filter(|listed| !listed.state.is_down()) {
                // A rootless engine has its rules and addresses in a network of its own.
                for one in listed.published.iter().flatten().filter(|_| report.user.is_none()) {
                    by_port.insert(one.port().into(), (listed.owner.id.clone(), *one));
                }
                by_id.entry(listed.owner.id.clone()).or_default().push(listed);
            }
        }
        Self { reports, by_id, by_port }
    }

    fn any(&self, id: &str, is_so: impl Fn(&ListedContainer) -> bool) -> bool {
        self.by_id.get(id).into_iter().flatten().any(is_so)
    }
}

impl Node {
    pub fn sign(&self, Intent { object, owner }: &Intent) -> Option<Sign> {
        let owner = owner.as_ref();
        if let Some(id) = owner.filter(|id| self.is_automatic && self.is_forgotten(id)) {
            return Some(Sign::InitRuns(self.name(id)));
        }
        match object {
            Object::Process(pid) => self.of_process(self.processes.get(pid)?, owner),
            Object::Traffic(mapping) => self.of_traffic(mapping, owner, None),
        }
    }

    fn of_process(&self, found: &Inspected, owner: Option<&ContainerId>) -> Option<Sign> {
        let Role::Proxy(proxy) = &found.process.role else { return self.of_other_process(found, owner) };
        // A process has this role only if an engine can have launched it, in whichever cgroup.
        match &proxy.serves {
            Serves::Target(_) => {
                let sign = |mapping: &Mapping| self.of_traffic(mapping, owner, Some(&found.process));
                forwarded_by(found).iter().find_map(sign)
            }
            Serves::Container { id, supervisor } => {
                let is_of_this_run = |it: &Sighting| supervisor.is_none() || it.supervisor == *supervisor;
                self.needed_by(id, owner).filter(|_| self.survey.running(id).is_none_or(is_of_this_run))
            }
            Serves::Instance { name, is_running } => {
                is_running.then(|| Sign::Runs(Owner::new(name.clone(), None)))
            }
            Serves::Network(network) => match self.survey.running_in(*network).next() {
                Some(sighting) => Some(Sign::Runs(self.name(&sighting.owner.id))),
                None => (self.survey.has_host_process_in(*network))
                    .then(|| Sign::Needed { process: found.process.to_string() }),
            },
            // With an owner, the command is at the end of that container's run and not at the start.
            Serves::Starting => owner.is_none_or(|id| self.is_starting(id)).then_some(Sign::Starting(None)),
            Serves::Nobody | Serves::Unreadable => None,
        }
    }

    fn of_other_process(&self, found: &Inspected, owner: Option<&ContainerId>) -> Option<Sign> {
        let process = found.process.to_string();
        let Process { role, container, own_cgroup, isolation, key, .. } = &*found.process;
        // `ctr` names a cgroup after its container.
        let is_owners = |cgroup: &str| owner.is_some_and(|id| id.rsplit('/').next() == Some(cgroup));
        if *role != Role::Plain {
            return Some(Sign::Needed { process });
        } else if let Some(own) = own_cgroup.as_ref().filter(|own| !is_owners(&own.name)) {
            return Some(Sign::OwnCgroup { process, cgroup: own.name.clone() });
        } else if let Some(id) = container {
            return self.needed_by(id, owner);
        }
        // It has left its cgroup. What is older than the init has outlived an earlier run.
        let is_of_this_run = |id: &&ContainerId| {
            let oldest = self.survey.running(id).and_then(|sighting| sighting.oldest);
            oldest.is_some_and(|oldest| oldest.started <= key.started)
        };
        let has_escaped = isolation.as_ref().is_some_and(|own| !own.is_supervised);
        match owner.filter(|id| found.process.mounts_of() == Some(id)).filter(is_of_this_run) {
            Some(id) => self.needed_by(id, owner),
            None => (found.made_all_on_host
                && own_cgroup.is_none()
                && !found.is_in_engines_cgroup
                && !has_escaped)
                .then_some(Sign::HostProcess { process }),
        }
    }

    /// For a process that is this container's, or works for it. A person may end one that its engine has forgotten.
    fn needed_by(&self, id: &ContainerId, owner: Option<&ContainerId>) -> Option<Sign> {
        if self.is_starting(id) {
            return Some(Sign::Starting(Some(self.name(id))));
        }
        (self.runs(id) && !(owner == Some(id) && self.is_forgotten(id))).then(|| Sign::Runs(self.name(id)))
    }

    fn of_traffic(
        &self,
        mapping: &Mapping,
        owner: Option<&ContainerId>,
        proxy: Option<&Process>,
    ) -> Option<Sign> {
        // Docker reuses a rule that is already there, and its next run may get the same address.
        if let Some(id) = owner.filter(|id| self.is_starting(id)) {
            return Some(Sign::Starting(Some(self.name(id))));
        }
        let answers = |reply: Reply| Sign::Answers { target: mapping.target, reply };
        (mapping.each().find_map(|one| self.publisher_of(&one)))
            .or_else(|| self.reply_from(mapping, owner, proxy).map(answers))
            .or_else(|| {
                let is_unreadable =
                    self.targets.get(&mapping.target.ip()).is_none_or(|it| it.contains(&Target::Unreadable));
                is_unreadable
                    .then(|| Sign::Unchecked(format!("cannot read what has {}", mapping.target.ip())))
            })
    }

    fn publisher_of(&self, one: &Mapping) -> Option<Sign> {
        let address = one.target.ip();
        self.listings.by_port.on(one.first_port()).find_map(|(id, published)| {
            let (own, asked) = (published.host.ip(), one.host.ip());
            if published.container_port != one.target.port()
                || !(same_host_address(own, asked) || addresses_overlap(own, asked))
            {
                return None;
            }
            let may_get_it =
                |it: &ListedContainer| it.addresses.is_empty() || it.addresses.contains(&address);
            if self.is_starting(id) && self.listings.any(id, may_get_it) {
                return Some(Sign::Starting(Some(self.name(id))));
            }
            (self.runs(id) && self.has_address(id, address)).then(|| Sign::Publishes(self.name(id)))
        })
    }

    /// How the target shows that it is there, unless it is shown to be another container than the owner.
    fn reply_from(
        &self,
        mapping: &Mapping,
        owner: Option<&ContainerId>,
        proxy: Option<&Process>,
    ) -> Option<Reply> {
        let address = mapping.target.ip();
        if let Some(id) = owner.filter(|id| self.runs(id) && self.has_address(id, address)) {
            return Some(Reply::Container(self.name(id)));
        }
        let reply = self.replies.get(&address).cloned();
        // The kernel of a dead container's network still sends resets and neighbour replies.
        let served = reply.clone().filter(|reply| matches!(reply, Reply::Connection | Reply::Flows));
        self.targets.get(&address)?.iter().find_map(|target| match target {
            Target::Sandbox(network) => match self.survey.running_in(*network).next() {
                Some(tenant) => {
                    let is_another = match owner {
                        Some(id) => !self.may_be_owners(*network, tenant, id, address),
                        None => self.is_younger_stranger(tenant, proxy),
                    };
                    (!is_another).then(|| Reply::Container(self.name(&tenant.owner.id)))
                }
                None => served.clone().or(self.survey.has_host_process_in(*network).then_some(Reply::OnHost)),
            },
            Target::Empty(network) => served.clone().or(match (network.purpose, owner) {
                (Purpose::OneContainer, _) => None,
                (Purpose::Forwarding, None) => Some(Reply::OnHost),
                (_, Some(id)) if nomad::is_allocation(id) && !self.survey.is_unattended(id) => {
                    (self.has_lease(id, address) || self.is_unleased(address)).then_some(Reply::Allocation)
                }
                _ => None,
            }),
            Target::OnHost => reply.clone().or(Some(Reply::OnHost)),
            _ => reply.clone(),
        })
    }

    /// A Nomad allocation's id is none of its containers', so only the address's lease ties them together.
    fn may_be_owners(&self, network: u64, tenant: &Sighting, owner: &ContainerId, address: IpAddr) -> bool {
        let is_another_holder =
            |it: &Sighting| it.owner.id != *owner && self.has_lease(&it.owner.id, address);
        // The owner's lease may be a stale one, of a network that has been renamed.
        if self.survey.running_in(network).any(is_another_holder) {
            return false;
        }
        if self.is_unleased(address) && nomad::is_allocation(owner) {
            return self.survey.has_program(nomad::PROGRAM)
                || self.name(&tenant.owner.id).label().contains(&**owner);
        }
        self.has_lease(owner, address)
    }

    fn has_lease(&self, id: &str, address: IpAddr) -> bool {
        self.leases.get(&address).into_iter().flatten().any(|holder| holder.ends_with(id))
    }

    fn is_unleased(&self, address: IpAddr) -> bool {
        self.leases.get(&address).is_none_or(Vec::is_empty)
    }

    /// Nobody saw the proxy's container, but this one came later, and its engine lists it without the port.
    fn is_younger_stranger(&self, tenant: &Sighting, proxy: Option<&Process>) -> bool {
        let came_later =
            tenant.oldest.zip(proxy).is_some_and(|(oldest, proxy)| proxy.key.started < oldest.started);
        came_later
            && self
                .listings
                .any(&tenant.owner.id, |it| it.state == EngineState::Running && it.published.is_some())
    }

    /// A listing or a shim whose recorded init has exited does not count. CRI-O's sandboxes have no process.
    fn runs(&self, id: &str) -> bool {
        self.survey.running(id).is_some()
            || self.listings.any(id, |it| it.lives_without_process && it.state == EngineState::Running)
    }

    fn is_starting(&self, id: &str) -> bool {
        self.survey.starts.contains_key(id) || self.listings.any(id, |it| it.state == EngineState::Starting)
    }

    fn has_address(&self, id: &str, address: IpAddr) -> bool {
        let network = self.survey.running(id).and_then(|sighting| sighting.netns);
        network
            .zip(self.targets.get(&address))
            .is_some_and(|(network, all)| all.contains(&Target::Sandbox(network)))
            || self.listings.any(id, |it| it.addresses.contains(&address))
    }

    /// It runs, and the engine that started it has just answered without it. A hung engine has said nothing.
    fn is_forgotten(&self, id: &str) -> bool {
        let Some(sighting) = self.survey.running(id).filter(|_| !self.is_starting(id)) else { return false };
        let is_its_engine = |report: &EngineReport| {
            let is_the_only_one =
                report.sole_engine_of.is_some() && report.sole_engine_of == sighting.owner.runtime;
            let has_its_home = report.home.is_some() && report.home == sighting.engine_home;
            let has_lost_its_shim = sighting.is_orphan && sighting.supervisor.is_none() && !sighting.nested;
            report.user == sighting.user && (has_its_home || (is_the_only_one && has_lost_its_shim))
        };
        !self.listings.any(id, |it| it.state == EngineState::Running)
            && self.listings.reports.iter().any(is_its_engine)
    }

    fn name(&self, id: &ContainerId) -> Owner {
        let mut owner = Owner::new(id.clone(), None);
        let listed = self.listings.by_id.get(id).into_iter().flatten().map(|listed| &listed.owner);
        listed
            .chain(self.survey.running(id).map(|sighting| &sighting.owner))
            .for_each(|known| owner.fill_from(known));
        owner
    }
}
