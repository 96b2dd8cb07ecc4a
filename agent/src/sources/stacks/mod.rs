//! The network namespaces that a connection passes. Each is read when a walk first comes to it.

mod links;
mod namespaces;
mod read;
mod servers;

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::rc::Rc;

use self::namespaces::Namespace;
use self::read::Loaded;
pub use self::read::{conntrack_use, forwards_ipv4, has_default_route};
use super::netfilter::ipset;
use crate::model::ruleset::{Family, Ipset, bits};
use crate::model::stack::{
    HOST, IpsetKey, IpsetListing, Link, LinkKind, Listener, NoRoute, Node, Route, RouteQuery, Routes, Server,
    Stack, StackId,
};
use crate::model::{ClaimReport, PortIndex, Resident, Surroundings};
use crate::sources::routing::{self, LastAnswer};

/// The kernel is asked each question once.
type Answers<Question, Answer> = RefCell<BTreeMap<Question, Answer>>;

pub struct Stacks<'a> {
    /// The host's sockets, so that their holders need not be searched for.
    claims: PortIndex<&'a ClaimReport>,
    residents: &'a [Resident],
    host: OnceCell<Loaded>,
    /// Their ids start at 1.
    others: OnceCell<Vec<Namespace>>,
    routes: Answers<(StackId, IpAddr, RouteQuery), Result<Route, NoRoute>>,
    /// By a namespace and its number for another.
    addresses: Answers<(StackId, i32), Option<Vec<IpAddr>>>,
    /// By a namespace and a veth's index.
    far_ends: Answers<(StackId, u32), Option<routing::Link>>,
    /// By a namespace, a link's index and an address on that link.
    last_answers: Answers<(StackId, u32, IpAddr), io::Result<Option<LastAnswer>>>,
    /// The other namespaces, by the numbers that one has for them.
    neighbours: Answers<StackId, BTreeMap<i32, StackId>>,
    all_routes: Answers<(StackId, Family), Option<Rc<Routes>>>,
    ipsets: Answers<(StackId, String), Option<Rc<IpsetListing>>>,
    servers: Answers<(StackId, u64), Server>,
}

impl<'a> Stacks<'a> {
    pub fn new(surroundings: &'a Surroundings) -> Self {
        Self {
            claims: surroundings.ports.ports.iter().map(|claim| (claim.ports(), claim)).collect(),
            residents: &surroundings.residents,
            host: OnceCell::new(),
            others: OnceCell::new(),
            routes: RefCell::default(),
            addresses: RefCell::default(),
            far_ends: RefCell::default(),
            last_answers: RefCell::default(),
            neighbours: RefCell::default(),
            all_routes: RefCell::default(),
            ipsets: RefCell::default(),
            servers: RefCell::default(),
        }
    }

    fn others(&self) -> &[Namespace] {
        self.others.get_or_init(|| namespaces::others(self.residents))
    }

    fn loaded(&self, id: StackId) -> &Loaded {
        match id.checked_sub(1).and_then(|index| self.others().get(index)) {
            Some(namespace) => namespace.loaded.get_or_init(|| namespace.read(self.loaded(HOST))),
            None => self.host.get_or_init(read::here),
        }
    }

    /// The namespace that a process is in.
    pub fn of_process(&self, pid: u32) -> Option<StackId> {
        let inode = super::servers::network_of(pid)?;
        let other = self.others().iter().position(|namespace| namespace.inode == inode);
        other.map(|index| index + 1).or((namespaces::own_inode() == Some(inode)).then_some(HOST))
    }

    /// A namespace that cannot be entered is taken to have one way out.
    fn assumed_route(stack: &Stack, destination: IpAddr) -> Result<Route, NoRoute> {
        let is_own = destination.is_loopback() || stack.link_with(destination).is_some();
        let kind = if is_own { bits::ROUTE_LOCAL } else { bits::ROUTE_UNICAST };
        let link = stack
            .links
            .iter()
            .find(|link| (link.kind == LinkKind::Loopback) == is_own)
            .ok_or(NoRoute::Unread)?;
        let own =
            link.addresses.iter().map(|own| own.address).find(|own| own.is_ipv4() == destination.is_ipv4());
        Ok(Route {
            kind,
            link: link.index,
            gateway: None,
            source: if is_own { Some(destination) } else { own },
        })
    }
}

impl Node for Stacks<'_> {
    fn stack(&self, id: StackId) -> &Stack {
        &self.loaded(id).stack
    }

    fn route(&self, id: StackId, destination: IpAddr, query: RouteQuery) -> Result<Route, NoRoute> {
        let loaded = self.loaded(id);
        let ask = || match &loaded.routing {
            Some(routing) if query == RouteQuery::default() => {
                links::first_route(&mut routing.borrow_mut(), destination)
            }
            Some(routing) => links::route(&mut routing.borrow_mut(), destination, query),
            None => Self::assumed_route(&loaded.stack, destination),
        };
        *self.routes.borrow_mut().entry((id, destination, query)).or_insert_with(ask)
    }

    fn has_member(&self, id: StackId, set: &Ipset, key: &IpsetKey) -> Option<bool> {
        ipset::has(&mut self.loaded(id).netfilter.as_ref()?.borrow_mut(), set, key).ok()
    }

    fn routes(&self, id: StackId, family: Family) -> Option<Rc<Routes>> {
        let ask = || match &self.loaded(id).routing {
            Some(routing) => links::routes(&mut routing.borrow_mut(), family).ok().map(Rc::new),
            None => Some(Rc::default()),
        };
        self.all_routes.borrow_mut().entry((id, family)).or_insert_with(ask).clone()
    }

    fn members(&self, id: StackId, set: &Ipset) -> Option<Rc<IpsetListing>> {
        let ask =
            || ipset::list(&mut self.loaded(id).netfilter.as_ref()?.borrow_mut(), set).ok().map(Rc::new);
        self.ipsets.borrow_mut().entry((id, set.name.clone())).or_insert_with(ask).clone()
    }

    fn addresses_behind(&self, id: StackId, link: &Link) -> Option<Vec<IpAddr>> {
        let loaded = self.loaded(id);
        let Some(number) = link.peer?.namespace else {
            return Some(
                loaded.stack.links.iter().flat_map(|link| &link.addresses).map(|own| own.address).collect(),
            );
        };
        let ask = || links::addresses_in(&mut loaded.routing.as_ref()?.borrow_mut(), number).ok();
        self.addresses.borrow_mut().entry((id, number)).or_insert_with(ask).clone()
    }

    fn may_answer_behind(&self, id: StackId, link: &Link, veth: &Link, address: IpAddr) -> bool {
        let (Some(routing), Some(peer)) = (&self.loaded(id).routing, veth.peer) else { return false };
        let (mut far_ends, mut last_answers) = (self.far_ends.borrow_mut(), self.last_answers.borrow_mut());
        let ask = || routing.borrow_mut().link(peer.namespace, peer.index).ok()?;
        let end = far_ends.entry((id, veth.index)).or_insert_with(ask);
        let ask = || routing.borrow_mut().last_answer(link.index, address);
        let last = last_answers.entry((id, link.index, address)).or_insert_with(ask);
        // What could not be read rules nothing out.
        let (Some(end), Ok(last)) = (end, last) else { return true };
        // A bridge forgets the port after five minutes, and the MAC address stays for longer.
        end.has_master || last.is_some_and(|last| last.exit == veth.index || Some(last.mac) == end.mac)
    }

    fn stack_behind(&self, id: StackId, link: &Link) -> Option<StackId> {
        let loaded = self.loaded(id);
        let Some(routing) = &loaded.routing else { return Some(HOST) };
        let Some(number) = link.peer?.namespace else { return Some(id) };
        let number_of = |path: &str| links::number_of(&mut routing.borrow_mut(), path);
        if id != HOST && number_of(namespaces::OWN) == Some(number) {
            return Some(HOST);
        }
        let others = self.others().iter().zip(1..);
        let all = || others.filter_map(|(namespace, id)| Some((number_of(&namespace.path)?, id))).collect();
        self.neighbours.borrow_mut().entry(id).or_insert_with(all).get(&number).copied()
    }

    fn server(&self, id: StackId, listener: &Listener) -> Server {
        let mut known = self.servers.borrow_mut();
        known.entry((id, listener.inode)).or_insert_with(|| self.server_of(id, listener)).clone()
    }
}
