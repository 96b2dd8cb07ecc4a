//! What is at the addresses that rules and proxies lead to, where no process shows it. On most
//! nodes there is no such address, and nothing here runs.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;

use foldhash::{HashMap, HashSet};
use rustix::fs::OFlags;

use super::containers::Containers;
use super::empty_networks::EmptyNetworks;
use super::tasks::{Tasks, has_exited};
use crate::model::{Forward, Network, Purpose, Role, RuleOwner, Serves, Snapshot, Target};
use crate::profiles;
use crate::sources::host::proc::{Proc, is_gone};
use crate::sources::host::{self, HOST};
use crate::sources::routing::{Link, LinkKind, NamespaceId, Route, Routing};

const MAX_TARGETS: usize = 4096;
const MAX_CNI_NETWORKS: usize = 64;

pub fn find(
    proc: &mut Proc,
    tasks: &Tasks,
    snapshot: &Snapshot,
    is_partial: bool,
) -> BTreeMap<IpAddr, Target> {
    let holders = snapshot.sockets.iter().flat_map(|socket| &socket.holders);
    let of_proxies = holders.filter_map(|holder| match &holder.role {
        Role::Proxy(proxy) if let Serves::Target(target) = proxy.serves => Some(target.ip()),
        _ => None,
    });
    let of_proxies = BTreeSet::from_iter(of_proxies);
    let of_rules = snapshot.forwards.iter().map(|forward| forward.mapping.target.ip());
    let wanted = of_rules.chain(of_proxies.iter().copied()).collect();
    let mut targets = locate_all(proc, tasks, &snapshot.networks, &snapshot.forwards, wanted);
    if is_partial {
        // A rule may be that of an engine out of sight, whose containers' networks only look empty.
        for (_, target) in targets.iter_mut().filter(|(address, _)| !of_proxies.contains(address)) {
            if let Target::Empty(network) = target
                && network.purpose != Purpose::Forwarding
            {
                network.purpose = Purpose::Unknown;
            }
        }
    }
    targets
}

/// Leaves out the addresses that one of `networks` shows.
pub fn locate_all(
    proc: &mut Proc,
    tasks: &Tasks,
    networks: &[Network],
    forwards: &[Forward],
    mut missing: BTreeSet<IpAddr>,
) -> BTreeMap<IpAddr, Target> {
    let shown: HashSet<IpAddr> = networks.iter().flat_map(|network| &network.addresses).copied().collect();
    missing.retain(|address| !shown.contains(address));
    if missing.is_empty() {
        return BTreeMap::new();
    }
    let mut search = Search::begin(proc, tasks, networks, forwards, &missing, shown).ok();
    let mut locate =
        |index: usize, address: IpAddr| search.as_mut().filter(|_| index < MAX_TARGETS)?.locate(address).ok();
    (missing.iter().enumerate())
        .map(|(index, address)| (*address, locate(index, *address).unwrap_or(Target::Unreadable)))
        .collect()
}

struct Search<'a> {
    proc: &'a mut Proc,
    tasks: &'a Tasks,
    networks: &'a [Network],
    routing: Routing,
    /// The addresses of the networks that have a process.
    shown: HashSet<IpAddr>,
    owners: HashMap<IpAddr, NamespaceId>,
    /// Those of a container network that has been removed, which the default route then takes.
    without_bridge: BTreeSet<IpAddr>,
    /// The inodes of the networks that have a process and show no address.
    sandboxes: HashMap<NamespaceId, u64>,
    /// The inodes of all that have a process. Read when first needed.
    inhabited: Option<HashMap<NamespaceId, u64>>,
    empty: EmptyNetworks,
    /// By link: the link itself, or a bridge's ports.
    exits: HashMap<u32, Vec<Link>>,
}

impl<'a> Search<'a> {
    fn begin(
        proc: &'a mut Proc,
        tasks: &'a Tasks,
        networks: &'a [Network],
        forwards: &[Forward],
        missing: &BTreeSet<IpAddr>,
        shown: HashSet<IpAddr>,
    ) -> io::Result<Self> {
        let mut routing = Routing::open()?;
        let families: BTreeSet<i32> = missing
            .iter()
            .map(|address| if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 })
            .collect();
        let mut owners = HashMap::default();
        // The host may have an id for itself.
        let own = routing.id_of(&proc.open_at(format_args!("self/ns/net"), OFlags::RDONLY)?)?;
        for namespace in routing.namespaces()?.into_iter().filter(|id| Some(*id) != own) {
            for family in &families {
                owners.extend(
                    routing.addresses(namespace, *family)?.into_iter().map(|address| (address, namespace)),
                );
            }
        }
        let empty = match missing.iter().any(|address| owners.contains_key(address)) {
            true => EmptyNetworks::find(proc, tasks, networks, &mut routing)?,
            false => EmptyNetworks::default(),
        };
        let unexplained = forwards.iter().filter(|forward| missing.contains(&forward.mapping.target.ip()));
        let bridges: BTreeSet<_> = unexplained
            .filter_map(|forward| Some((forward.mapping.target.ip(), forward.rule.bridge.as_ref()?)))
            .collect();
        let is_gone = |bridge: &str| {
            host::metadata(&format!("/proc/sys/net/ipv4/conf/{bridge}")).is_err_and(|error| is_gone(&error))
        };
        let without_bridge =
            bridges.into_iter().filter_map(|(address, bridge)| is_gone(bridge).then_some(address)).collect();
        let mut search = Self {
            proc,
            tasks,
            networks,
            routing,
            shown,
            owners,
            without_bridge,
            sandboxes: HashMap::default(),
            inhabited: None,
            empty,
            exits: HashMap::default(),
        };
        search.sandboxes = search.inodes_by_id(|network| network.addresses.is_empty())?;
        Ok(search)
    }

    fn inodes_by_id(&mut self, is_wanted: fn(&Network) -> bool) -> io::Result<HashMap<NamespaceId, u64>> {
        let mut wanted: HashSet<u64> =
            self.networks.iter().filter(|it| is_wanted(it)).map(|it| it.inode).collect();
        let mut found = HashMap::default();
        for task in self.tasks.live() {
            let Some(inode) = task.netns.filter(|inode| wanted.contains(inode)) else { continue };
            match self.proc.open_at(format_args!("{}/ns/net", task.directory), OFlags::RDONLY) {
                Ok(file) => {
                    wanted.remove(&inode);
                    found.extend(self.routing.id_of(&file)?.map(|id| (id, inode)));
                }
                Err(_) if has_exited(self.proc, &task.directory)? => {}
                Err(error) => return Err(error),
            }
        }
        Ok(found)
    }

    fn inhabited(&mut self, namespace: NamespaceId) -> io::Result<Option<u64>> {
        if self.inhabited.is_none() {
            self.inhabited = Some(self.inodes_by_id(|_| true)?);
        }
        Ok(self.inhabited.as_ref().and_then(|inodes| inodes.get(&namespace).copied()))
    }

    fn locate(&mut self, address: IpAddr) -> io::Result<Target> {
        if let Some(namespace) = self.owners.get(&address).copied().filter(|_| !address.is_loopback()) {
            // It has a process after all if it has more addresses than were read, or has just got this one.
            let inode = if self.empty.has(namespace) { None } else { self.inhabited(namespace)? };
            return Ok(match inode {
                Some(inode) => Target::Sandbox(inode),
                None => Target::Empty(self.empty.describe(namespace, &mut self.routing)?),
            });
        }
        let is_router = |gateway: &IpAddr| self.shown.contains(gateway) || self.owners.contains_key(gateway);
        match self.routing.route(address)? {
            Some(Route { is_local: true, .. }) => Ok(Target::OnHost),
            Some(Route { gateway: Some(gateway), .. }) if is_router(&gateway) => Ok(Target::OnHost),
            Some(Route { gateway: None, link, .. }) => self.on_link(link, address),
            Some(_) if !self.without_bridge.contains(&address) => Ok(Target::OffHost),
            _ => Ok(Target::Nothing),
        }
    }

    /// No kernel on this host has the address, but a stack in user space or a machine may.
    fn on_link(&mut self, link: u32, address: IpAddr) -> io::Result<Target> {
        let (answered, heard_on) =
            self.routing.last_answer(link, address)?.map(|last| (last.mac, last.exit)).unzip();
        if !self.exits.contains_key(&link) {
            let exits = match self.routing.link(None, link)? {
                Some(Link { kind: LinkKind::Bridge, .. }) => self.routing.ports_of(link)?,
                itself => itself.into_iter().collect(),
            };
            self.exits.insert(link, exits);
        }
        // A container may hand its address to a virtual machine, and keep another for itself.
        let heard = self.exits.get(&link).into_iter().flatten().find(|exit| heard_on == Some(exit.index));
        if let Some(peer) = heard.and_then(|exit| exit.peer)
            && let Some(inode) = self.inhabited(peer)?
        {
            return Ok(Target::Sandbox(inode));
        }
        let (mut sandboxes, mut has_virtual_machine) = (Vec::new(), false);
        for exit in self.exits.get(&link).into_iter().flatten() {
            let has_answered = heard_on == Some(exit.index);
            match (exit.kind, exit.peer) {
                (LinkKind::Tap, _) if has_answered => return Ok(Target::OnHost),
                (LinkKind::Tap, _) => has_virtual_machine = true,
                (_, None) if has_answered => return Ok(Target::OtherMachine),
                (LinkKind::Other, None) if exit.index == link => return Ok(Target::OffHost),
                (_, Some(peer)) if let Some(inode) = self.sandboxes.get(&peer) => {
                    let is_its = |inner: &Link| {
                        inner.mac.is_some()
                            && (inner.mac == answered
                                || profiles::ALL
                                    .iter()
                                    .any(|profile| (profile.mac_for)(address) == inner.mac))
                    };
                    if self.routing.links_in(peer)?.iter().any(is_its) {
                        return Ok(Target::Sandbox(*inode));
                    }
                    sandboxes.push(*inode);
                }
                _ => {}
            }
        }
        Ok(match sandboxes.is_empty() && !has_virtual_machine {
            true => Target::Nothing,
            false => Target::Unclear { sandboxes, has_virtual_machine },
        })
    }
}

/// CNI's host-local plugin keeps a file for each address, whose first line is the id that it is for.
pub fn leases(snapshot: &Snapshot, containers: &Containers) -> BTreeMap<IpAddr, Vec<String>> {
    let unexplained = snapshot.forwards.iter().filter(|forward| match &forward.rule.owner {
        Some(RuleOwner::ContainerId(id) | RuleOwner::Text(id)) => {
            containers.by_id.get(id.as_str()).is_none_or(|one| one.oldest.is_none())
                || snapshot.targets.contains_key(&forward.mapping.target.ip())
        }
        _ => false,
    });
    lease_holders(unexplained.map(|forward| forward.mapping.target.ip()).collect())
}

pub fn lease_holders(addresses: BTreeSet<IpAddr>) -> BTreeMap<IpAddr, Vec<String>> {
    let networks_in = |directory: &'static str| {
        HOST.list(directory).into_iter().map(move |name| format!("{directory}/{name}"))
    };
    let networks: Vec<String> = profiles::ALL
        .iter()
        .flat_map(|profile| profile.lease_directories)
        .copied()
        .filter(|_| !addresses.is_empty())
        .flat_map(networks_in)
        .collect();
    let holder = |network: &String, address: IpAddr| {
        let file = HOST.read(&format!("{network}/{address}"), 512).ok()?;
        Some(String::from_utf8_lossy(&file).lines().next()?.to_owned())
    };
    let holders = |address| {
        networks.iter().take(MAX_CNI_NETWORKS).filter_map(|network| holder(network, address)).collect()
    };
    addresses.into_iter().take(MAX_TARGETS).map(|address| (address, holders(address))).collect()
}
