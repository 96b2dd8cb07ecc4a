//! Indexes that make one round of judging linear in the number of claims.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use super::claim::{Claim, Standing};
use super::run::{Run, RunKey};
use super::runs::Runs;
use crate::model::{ClaimType, Health, Mapping, Network, Port, RuleOwner, Runtime, same_host_address};

/// What has been found, earlier in the same round, about a claim that an engine made.
pub struct Sibling {
    pub claim: ClaimType,
    pub address: IpAddr,
    pub target: Option<SocketAddr>,
    pub standing: Standing,
    pub engine: Option<Runtime>,
}

/// CRI-O's sandboxes have no process, so without its word a pod may be alive unseen.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Crio {
    Absent,
    Silent,
    Answers,
}

pub struct Scene<'a> {
    pub runs: &'a Runs,
    pub crio: Crio,
    /// Live runs, the oldest first, which in a pod is the sandbox.
    by_address: HashMap<IpAddr, Vec<RunKey>>,
    by_netns: HashMap<u64, RunKey>,
    dead_by_address: HashMap<IpAddr, Vec<RunKey>>,
    /// Live and dead runs.
    by_published_port: HashMap<Port, Vec<RunKey>>,
    inhabited_addresses: HashSet<IpAddr>,
    inhabited_networks: HashSet<u64>,
    siblings: HashMap<Port, Vec<Sibling>>,
}

impl<'a> Scene<'a> {
    pub fn new(runs: &'a Runs, networks: &[Network], cri: Option<&Health>) -> Self {
        let crios = || {
            runs.iter()
                .map(|(_, run)| run)
                .filter(|run| run.is_alive() && run.owner.runtime == Some(Runtime::CriO))
        };
        let crio = match cri.map(|health| health.failure.is_none()) {
            Some(true) if crios().any(|run| run.ever_listed_running) => Crio::Answers,
            None if crios().next().is_some() => Crio::Silent,
            Some(false) => Crio::Silent,
            _ => Crio::Absent,
        };
        let mut scene = Self {
            runs,
            crio,
            by_address: HashMap::new(),
            by_netns: HashMap::new(),
            dead_by_address: HashMap::new(),
            by_published_port: HashMap::new(),
            inhabited_addresses: networks.iter().flat_map(|network| &network.addresses).copied().collect(),
            inhabited_networks: networks.iter().map(|network| network.inode).collect(),
            siblings: HashMap::new(),
        };
        let mut by_age: Vec<(RunKey, &Run)> = runs.iter().collect();
        by_age.sort_by_key(|(_, run)| run.born);
        for (key, run) in by_age {
            let table = if run.is_alive() { &mut scene.by_address } else { &mut scene.dead_by_address };
            // A rootless or nested container's addresses mean nothing on this host.
            for address in run.known_addresses().iter().filter(|_| run.user.is_none() && !run.nested) {
                table.entry(*address).or_default().push(key);
            }
            if let Some(netns) = run.netns.filter(|_| run.is_alive()) {
                scene.by_netns.entry(netns).or_insert(key);
            }
            for port in run.ever_published_ports() {
                let keys = scene.by_published_port.entry(port).or_default();
                if keys.last() != Some(&key) {
                    keys.push(key);
                }
            }
        }
        scene
    }

    fn resolve<'s>(
        &self,
        keys: Option<&'s Vec<RunKey>>,
    ) -> impl Iterator<Item = (RunKey, &'a Run)> + use<'a, 's> {
        let runs = self.runs;
        keys.into_iter().flatten().filter_map(move |key| Some((*key, runs.get(*key)?)))
    }

    /// The live containers that have this address.
    pub fn tenants(&self, address: IpAddr) -> impl Iterator<Item = (RunKey, &'a Run)> {
        self.resolve(self.by_address.get(&address))
    }

    pub fn former_tenants(&self, address: IpAddr) -> impl Iterator<Item = (RunKey, &'a Run)> {
        self.resolve(self.dead_by_address.get(&address))
    }

    pub fn publishers(&self, port: Port) -> impl Iterator<Item = (RunKey, &'a Run)> {
        self.resolve(self.by_published_port.get(&port))
    }

    pub fn tenant_of_network(&self, inode: u64) -> Option<RunKey> {
        self.by_netns.get(&inode).copied()
    }

    /// Whether any live process, of a container or not, is in a namespace with this address.
    pub fn is_inhabited(&self, address: IpAddr) -> bool {
        self.inhabited_addresses.contains(&address) || address.is_loopback()
    }

    pub fn is_network_inhabited(&self, inode: u64) -> bool {
        self.inhabited_networks.contains(&inode)
    }

    pub fn standing_of(&self, key: RunKey) -> Standing {
        if self.runs.is_alive(key) { Standing::Live(key) } else { Standing::Dead(Some(key)) }
    }

    /// The runs that a rule's mark names, the newest first.
    pub fn named_by(&self, mark: &RuleOwner, mapping: &Mapping) -> Vec<(RunKey, &'a Run)> {
        match mark {
            RuleOwner::ContainerId(id) | RuleOwner::Text(id) => self.runs.of(id).collect(),
            RuleOwner::Crio { .. } => {
                self.runs.iter().rev().filter(|(_, run)| mark.names(&run.owner.id, mapping)).collect()
            }
        }
    }

    /// The dead run that last published a mapping, if there is no doubt which that was.
    pub fn last_publisher(&self, port: Port, did_publish: impl Fn(&Run) -> bool) -> Option<RunKey> {
        let mut dead: Vec<_> =
            self.publishers(port).filter(|(_, run)| !run.is_alive() && did_publish(run)).collect();
        dead.sort_by_key(|(_, run)| run.witnessed_death());
        let (key, run) = dead.pop()?;
        (run.witnessed_death().is_some() || dead.is_empty()).then_some(key)
    }

    pub fn add_sibling(&mut self, claim: &Claim, finding: &super::claim::Finding) {
        self.siblings.entry(claim.thing.port()).or_default().push(Sibling {
            claim: claim.thing.claim_type(),
            address: claim.thing.address(),
            target: finding.target,
            standing: finding.standing.clone(),
            engine: finding.engine,
        });
    }

    pub fn siblings(&self, port: Port) -> &[Sibling] {
        self.siblings.get(&port).map_or(&[], Vec::as_slice)
    }

    /// Whether a proxy or a rule of this live run shows that it publishes `mapping`.
    pub fn shows_published(&self, key: RunKey, run: &Run, mapping: &Mapping) -> bool {
        self.siblings(mapping.port()).iter().any(|sibling| {
            sibling.standing == Standing::Live(key)
                && same_host_address(sibling.address, mapping.host.ip())
                && sibling.target.map_or(run.listing.is_none(), |target| target == mapping.target)
        })
    }

    pub fn label(&self, standing: &Standing) -> String {
        match (standing, standing.run().and_then(|key| self.runs.get(key))) {
            (_, Some(run)) => run.owner.to_string(),
            (Standing::Gone(owner), _) => {
                self.runs.of(&owner.id).next().map_or(owner, |(_, run)| &run.owner).to_string()
            }
            _ => "a container".to_owned(),
        }
    }
}
