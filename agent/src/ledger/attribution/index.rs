//! Indexes that make one round of judging linear in the number of claims.

use std::net::{IpAddr, SocketAddr};

use foldhash::HashMap;

use crate::ledger::LastLook;
use crate::ledger::containers::Runs;
use crate::ledger::starts::{Start, Starts};
use crate::ledger::state::{Attribution, Basis, Claim, Doubt, Evidence, Ownership, Resource, Run};
use crate::model::{
    ClaimType, EmptyNetwork, Health, Mapping, Network, Owner, PodName, Port, PortIndex, PortSet, Published,
    RuleOwner, RunKey, Runtime, Socket, Target, same_host_address,
};
use crate::profiles::crio;

/// What has been found, earlier in the same round, about a claim that an engine made.
pub struct Sibling {
    pub claim: ClaimType,
    pub address: IpAddr,
    pub mapping: Option<Mapping>,
    pub ownership: Ownership,
    pub engine: Option<Runtime>,
    /// It is a rule of the sort that kubelet or CRI-O holds a socket for.
    pub is_host_port_rule: bool,
}

impl Sibling {
    pub fn target_of(&self, port: Port) -> Option<SocketAddr> {
        self.mapping?.target_of(port)
    }
}

/// CRI-O's sandboxes have no process, so without its word a pod may be alive unseen.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Crio {
    Absent,
    Silent,
    Answers,
}

/// What has an address right now.
#[derive(Clone, Copy)]
pub enum Occupant<'a> {
    /// The oldest live container, which in a pod is the sandbox.
    Container(RunKey, &'a Run),
    /// What is left in a dead container's cgroup.
    Remains,
    /// A process outside any container.
    Process(&'a Network),
    Host,
    OtherMachine,
    /// Perhaps another machine.
    OffHost,
    Empty(EmptyNetwork),
    Unknown(&'static Doubt),
    Nothing,
}

impl Occupant<'_> {
    pub fn network(self) -> Option<u64> {
        match self {
            Self::Container(_, run) => run.kernel.netns,
            Self::Process(network) => Some(network.inode),
            Self::Empty(network) => network.inode,
            _ => None,
        }
    }
}

pub struct AttributionIndex<'a> {
    look: &'a LastLook,
    pub runs: &'a Runs,
    pub starts: &'a Starts,
    starts_by_port: PortIndex<(&'a Start, &'a Published)>,
    pub crio: Crio,
    /// Live runs, the oldest first, which in a pod is the sandbox.
    by_address: HashMap<IpAddr, Vec<RunKey>>,
    by_netns: HashMap<u64, RunKey>,
    dead_by_address: HashMap<IpAddr, Vec<RunKey>>,
    /// Live and dead runs.
    by_published_port: PortIndex<RunKey>,
    networks_by_address: HashMap<IpAddr, &'a Network>,
    networks_by_inode: HashMap<u64, &'a Network>,
    siblings: PortIndex<Sibling>,
}

impl<'a> AttributionIndex<'a> {
    pub fn new(runs: &'a Runs, starts: &'a Starts, look: &'a LastLook, cri: Option<&Health>) -> Self {
        let crios = || {
            runs.iter()
                .map(|(_, run)| run)
                .filter(|run| run.is_alive() && run.owner.runtime == Some(Runtime::CriO))
        };
        let crio = match cri.map(|health| health.failure.is_none()) {
            Some(true) if crios().any(|run| run.engine.ever_listed_running) => Crio::Answers,
            None if crios().next().is_some() => Crio::Silent,
            Some(false) => Crio::Silent,
            _ => Crio::Absent,
        };
        let addresses =
            |network: &'a Network| network.addresses.iter().map(move |address| (*address, network));
        let ports_of =
            |start: &'a Start| start.published.iter().map(move |one| (one.port().into(), (start, one)));
        let mut index = Self {
            look,
            runs,
            starts,
            starts_by_port: starts.iter().filter(|start| start.user.is_none()).flat_map(ports_of).collect(),
            crio,
            by_address: HashMap::default(),
            by_netns: HashMap::default(),
            dead_by_address: HashMap::default(),
            by_published_port: PortIndex::default(),
            networks_by_address: look.networks.iter().flat_map(addresses).collect(),
            networks_by_inode: look.networks.iter().map(|network| (network.inode, network)).collect(),
            siblings: PortIndex::default(),
        };
        let mut by_age: Vec<(RunKey, &Run)> = runs.iter().collect();
        // The dead come first, since what a live container has lost depends on them.
        by_age.sort_by_key(|(_, run)| (run.is_alive(), run.born));
        for (key, run) in by_age {
            for address in run.known_addresses().filter(|_| run.is_on_this_network()) {
                if !run.is_alive() {
                    index.dead_by_address.entry(*address).or_default().push(key);
                } else if !index.has_lost(run, *address) {
                    index.by_address.entry(*address).or_default().push(key);
                }
            }
            if let Some(netns) = run.kernel.netns.filter(|_| run.is_alive()) {
                index.by_netns.entry(netns).or_insert(key);
            }
            for ports in PortSet::from_iter(run.ever_published_ports()).ranges() {
                index.by_published_port.insert(*ports, key);
            }
        }
        for (address, target) in &look.targets {
            let Target::Sandbox(inode) = target else { continue };
            index
                .networks_by_address
                .extend(index.networks_by_inode.get(inode).map(|network| (*address, *network)));
            if let Some(key) = index.container_in_network(*inode) {
                index.by_address.entry(*address).or_insert_with(|| vec![key]);
            }
        }
        index
    }

    /// Whether the kernel shows the address in its network now.
    fn shows(&self, run: &Run, address: IpAddr) -> bool {
        let own = run.kernel.netns.and_then(|inode| self.networks_by_inode.get(&inode));
        own.is_some_and(|network| network.addresses.contains(&address))
            || run
                .kernel
                .netns
                .is_some_and(|inode| self.look.targets.get(&address) == Some(&Target::Sandbox(inode)))
    }

    /// A live container is known by its last address, unless another network has that now, or it was only
    /// borrowed from a container that has died, as a sidecar's is.
    fn has_lost(&self, run: &Run, address: IpAddr) -> bool {
        let was_borrowed =
            || self.dead_containers_at(address).any(|(_, dead)| dead.kernel.netns == run.kernel.netns);
        !run.engine.addresses.contains(&address)
            && !self.shows(run, address)
            && (self.networks_by_address.contains_key(&address) || was_borrowed())
    }

    /// The start that is to publish this mapping.
    pub fn start_with(&self, mapping: &Mapping) -> Option<&'a Start> {
        let first = mapping.part(mapping.first_port())?;
        let mut starts = self.starts_by_port.on(first.first_port());
        let found =
            starts.find(|(start, one)| one.is(&first) && start.addresses.contains(&first.target.ip()));
        found.map(|(start, _)| *start)
    }

    /// The start that `engine` would hold this socket for.
    pub fn start_on(&self, socket: &Socket, engine: Runtime) -> Option<&'a Start> {
        let is_it = |(start, one): &&(&Start, &Published)| {
            start.owner.runtime == Some(engine) && same_host_address(one.host.ip(), socket.address.ip())
        };
        self.starts_by_port.on(socket.port()).find(is_it).map(|(start, _)| *start)
    }

    /// What is set up for a start belongs to its run, once there is one.
    pub fn starting(&self, start: &Start) -> Attribution {
        let run = self.runs.live(&start.owner.id);
        let mut container = start.owner.clone();
        self.runs.of(&start.owner.id).for_each(|(_, earlier)| container.fill_from(&earlier.owner));
        let evidence = Evidence::Starting { container: Some(container), since: start.since };
        let ownership = run.map_or(Ownership::Unowned, |(key, _)| Ownership::Live(key));
        Attribution {
            basis: Basis::Engine,
            engine: start.owner.runtime,
            ..Attribution::new(ownership, evidence)
        }
    }

    fn resolve<'s>(
        &self,
        keys: Option<&'s Vec<RunKey>>,
    ) -> impl Iterator<Item = (RunKey, &'a Run)> + use<'a, 's> {
        let runs = self.runs;
        keys.into_iter().flatten().filter_map(move |key| Some((*key, runs.get(*key)?)))
    }

    /// The live containers that have this address.
    pub fn containers_at(&self, address: IpAddr) -> impl Iterator<Item = (RunKey, &'a Run)> {
        self.resolve(self.by_address.get(&address))
    }

    pub fn dead_containers_at(&self, address: IpAddr) -> impl Iterator<Item = (RunKey, &'a Run)> {
        self.resolve(self.dead_by_address.get(&address))
    }

    pub fn publishers(&self, port: Port) -> impl Iterator<Item = (RunKey, &'a Run)> {
        self.by_published_port.on(port).filter_map(|key| Some((*key, self.runs.get(*key)?)))
    }

    pub fn container_in_network(&self, inode: u64) -> Option<RunKey> {
        self.by_netns.get(&inode).copied()
    }

    pub fn occupant(&self, address: IpAddr) -> Occupant<'a> {
        if let Some((key, run)) = self.containers_at(address).next() {
            return Occupant::Container(key, run);
        } else if self.dead_containers_at(address).any(|(_, run)| run.kernel.populated) {
            return Occupant::Remains;
        } else if let Some(network) = self.networks_by_address.get(&address) {
            return Occupant::Process(network);
        }
        // A sandbox whose engine has told its addresses does not have this one.
        let may_have_it = |inode: &u64| {
            let tenant = self.container_in_network(*inode).and_then(|key| self.runs.get(key));
            tenant.is_none_or(|run| run.engine.addresses.is_empty())
        };
        match self.look.targets.get(&address).unwrap_or(&Target::Nothing) {
            _ if address.is_loopback() => Occupant::Host,
            Target::OnHost => Occupant::Host,
            Target::OtherMachine => Occupant::OtherMachine,
            Target::OffHost => Occupant::OffHost,
            Target::Empty(network) => Occupant::Empty(*network),
            Target::Unclear { sandboxes, has_virtual_machine }
                if *has_virtual_machine || sandboxes.iter().any(may_have_it) =>
            {
                Occupant::Unknown(&Doubt::AddressMayBeHidden)
            }
            Target::Unreadable => Occupant::Unknown(&Doubt::NamespacesUnreadable),
            Target::Unclear { .. } | Target::Sandbox(_) | Target::Nothing => Occupant::Nothing,
        }
    }

    /// The live container that gets a dead owner's traffic for an address. One that has been disconnected
    /// gets none, and a new run of the owner is no stranger.
    pub fn stranger_at(&self, address: IpAddr, ownership: &Ownership) -> Option<RunKey> {
        let owner = match ownership {
            Ownership::Gone(owner) => Some(&owner.id),
            Ownership::Dead(key) => key.and_then(|key| Some(&self.runs.get(key)?.owner.id)),
            _ => return None,
        };
        let has_it_now = |run: &Run| !run.kernel.addresses.contains(&address) || self.shows(run, address);
        let is_owners = self.containers_at(address).any(|(_, run)| Some(&run.owner.id) == owner);
        self.containers_at(address).find(|(_, run)| !is_owners && has_it_now(run)).map(|(key, _)| key)
    }

    /// The ids that CNI has given an address to.
    pub fn leases(&self, address: IpAddr) -> &'a [String] {
        self.look.leases.get(&address).map_or(&[], Vec::as_slice)
    }

    pub fn is_unattended(&self, allocation: &str) -> bool {
        self.look.unattended_allocations.contains(allocation)
    }

    pub fn is_network_inhabited(&self, inode: u64) -> bool {
        self.networks_by_inode.contains_key(&inode)
    }

    pub fn ownership_of(&self, key: RunKey) -> Ownership {
        if self.runs.is_alive(key) { Ownership::Live(key) } else { Ownership::Dead(Some(key)) }
    }

    /// The runs that a rule's mark names, the newest first. Any user can give a cgroup that name,
    /// and no rootless container has a rule on the host.
    pub fn named_by(&self, mark: &RuleOwner, mapping: &Mapping) -> Vec<(RunKey, &'a Run)> {
        let mut named: Vec<_> = match mark {
            RuleOwner::ContainerId(id) | RuleOwner::Text(id) => self.runs.of(id).collect(),
            RuleOwner::Crio { hash, pod } => {
                let runs = || self.runs.iter().rev();
                let by_id: Vec<_> =
                    runs().filter(|(_, run)| crio::names(hash, &run.owner.id, mapping)).collect();
                // kubenet hashes the pod's name, which the next pod may have too, so the address has to fit.
                let is_sandbox_of = |run: &Run, PodName { name, namespace }: &PodName| {
                    let Owner { name: own, pod, namespace: own_namespace, .. } = &run.owner;
                    (own == pod
                        && pod.as_deref() == Some(name)
                        && own_namespace.as_deref() == Some(namespace))
                        && run.has_address(mapping.target.ip())
                };
                match pod.as_ref().filter(|_| by_id.is_empty()) {
                    Some(pod) => runs().filter(|(_, run)| is_sandbox_of(run, pod)).collect(),
                    None => by_id,
                }
            }
        };
        named.retain(|(_, run)| run.user.is_none());
        named
    }

    /// The dead run that last published a mapping, if there is no doubt which that was.
    pub fn last_publisher(&self, port: Port, did_publish: impl Fn(&Run) -> bool) -> Option<RunKey> {
        let mut dead: Vec<_> =
            self.publishers(port).filter(|(_, run)| !run.is_alive() && did_publish(run)).collect();
        dead.sort_by_key(|(_, run)| run.witnessed_death());
        let (key, run) = dead.pop()?;
        (run.witnessed_death().is_some() || dead.is_empty()).then_some(key)
    }

    pub fn add_sibling(&mut self, claim: &Claim, attribution: &Attribution) {
        self.siblings.insert(
            claim.resource.ports(),
            Sibling {
                claim: claim.resource.claim_type(),
                address: claim.resource.address(),
                mapping: attribution.target.map(|target| claim.resource.mapping_to(target)),
                ownership: attribution.ownership.clone(),
                engine: attribution.engine,
                is_host_port_rule: matches!(&claim.resource, Resource::Forward(it) if it.rule.maker == Some(Runtime::CriO)),
            },
        );
    }

    pub fn siblings(&self, port: Port) -> impl Iterator<Item = &Sibling> {
        self.siblings.on(port)
    }

    /// Whether proxies or rules of this live run show that it publishes `mapping`.
    pub fn shows_published(&self, key: RunKey, run: &Run, mapping: &Mapping) -> bool {
        mapping.each().all(|one| {
            let port = one.first_port();
            self.siblings(port).any(|sibling| {
                sibling.ownership == Ownership::Live(key)
                    && same_host_address(sibling.address, one.host.ip())
                    && sibling
                        .target_of(port)
                        .map_or(run.engine.listing.is_none(), |target| target == one.target)
            })
        })
    }
}
