//! One network namespace as a packet meets it, and the questions that only its kernel can answer.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;

use super::ruleset::{Family, Ipset, Network, Ruleset, Span};
use super::{Holder, Owner, Problem, Protocol, Published, Tool};

pub type StackId = usize;
/// The namespace that portleak runs in.
pub const HOST: StackId = 0;

#[derive(Debug, Default)]
pub struct Stack {
    /// The container or pod that has it.
    pub owner: Option<Owner>,
    /// What the engine publishes for that.
    pub published: Vec<Published>,
    /// One of its processes.
    pub pid: Option<u32>,
    /// It could not be entered, so only its addresses and listeners are known.
    pub is_closed: bool,
    /// Set if something else of it could not be read.
    pub failure: Option<Problem>,
    pub rules: Ruleset,
    /// The families whose connections it tracks.
    pub tracked: Vec<Family>,
    pub conntrack: Option<ConntrackUse>,
    pub links: Vec<Link>,
    pub listeners: Vec<Listener>,
    pub services: Vec<VirtualService>,
    /// Whether IPVS tells conntrack of its choices.
    pub services_are_tracked: bool,
    pub forwards_ipv4: bool,
    pub forwards_ipv6: bool,
}

impl Stack {
    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub fn loopback(&self) -> Option<&Link> {
        self.links.iter().find(|link| link.kind == LinkKind::Loopback)
    }

    pub fn link_with(&self, address: IpAddr) -> Option<&Link> {
        self.links.iter().find(|link| link.addresses.iter().any(|own| own.address == address))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConntrackUse {
    pub count: u64,
    pub limit: u64,
    /// How often a full table has made room for a connection, and how often it has not.
    pub evictions: u64,
    pub drops: u64,
}

impl ConntrackUse {
    pub fn roomier_limit(self) -> u64 {
        (2 * self.count.max(self.limit)).max(65_536)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub kind: LinkKind,
    /// Its ARPHRD_ number.
    pub hardware: u16,
    /// It is up, and has a carrier.
    pub is_running: bool,
    /// Primary addresses come first.
    pub addresses: Vec<Network>,
    pub bridge: Option<u32>,
    pub peer: Option<Peer>,
    pub forwards_ipv4: bool,
    /// A bridge's port that sends a frame back to where it came from.
    pub is_hairpin: bool,
    pub is_promiscuous: bool,
    /// The families whose frames this bridge passes through the IP hooks.
    pub filtered: Vec<Family>,
    pub has_xdp: bool,
}

impl Link {
    /// Those that other machines can use.
    pub fn routable(&self, family: Family) -> impl Iterator<Item = Network> {
        self.addresses
            .iter()
            .copied()
            .filter(move |own| Family::of(own.address) == family && is_routable(own.address))
    }
}

/// Stands for anyone on the internet. Firewalls often drop the addresses that are set aside for examples.
pub fn stranger(family: Family) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::new(11, 22, 33, 44).into(),
        Family::V6 => Ipv6Addr::new(0x2a00, 0x11, 0x22, 0, 0, 0, 0, 0x44).into(),
    }
}

pub fn is_routable(address: IpAddr) -> bool {
    !address.is_loopback() && !matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkKind {
    Loopback,
    Bridge,
    Veth,
    Dummy,
    /// Open vSwitch's, whose flows portleak does not read.
    Switch,
    #[default]
    Other,
}

/// The other end of a veth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// This namespace's number for the other, unless both ends are in this one.
    pub namespace: Option<i32>,
    pub index: u32,
}

/// A listening TCP socket, or a UDP socket that is not connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    pub protocol: Protocol,
    pub address: SocketAddr,
    pub inode: u64,
    /// The one link that it takes packets from.
    pub link: Option<u32>,
    /// `None` where that cannot be read.
    pub is_ipv6_only: Option<bool>,
    pub waiting: u32,
    pub backlog: Option<u32>,
}

/// One of IPVS's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VirtualService {
    pub key: ServiceKey,
    /// Those that take new connections.
    pub backends: Vec<RealServer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServiceKey {
    Mark(u32),
    /// Port 0 is every port.
    Address(Protocol, SocketAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RealServer {
    pub address: SocketAddr,
    /// Otherwise the packet is handed on as it is.
    pub is_translated: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RouteQuery {
    pub source: Option<IpAddr>,
    /// For a packet that has arrived. Otherwise it is one that the namespace sends.
    pub arrives_on: Option<u32>,
    pub leaves_by: Option<u32>,
    pub mark: u32,
    /// The protocol's number, and the source and destination ports.
    pub flow: Option<(u8, u16, u16)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// Its RTN_ number.
    pub kind: u32,
    pub link: u32,
    pub gateway: Option<IpAddr>,
    /// The address that the namespace would send from.
    pub source: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoRoute {
    /// There is none.
    Missing,
    Unreachable,
    Prohibited,
    /// A blackhole, an address that may not arrive there, or the reverse-path filter.
    Discarded,
    /// The kernel has failed to answer.
    Unread,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IpsetKey {
    pub addresses: Vec<IpAddr>,
    pub protocol: Option<u8>,
    pub port: Option<u16>,
    pub link: Option<String>,
}

/// What an ipset's members name.
#[derive(Debug, Default)]
pub struct IpsetListing {
    pub networks: Vec<Network>,
    pub ports: Vec<u16>,
    /// An address is in it if it is in one of `networks`, and only then.
    pub is_plain: bool,
}

/// What a namespace's routes and routing rules name, in all its tables.
#[derive(Debug, Default)]
pub struct Routes {
    /// Each with the link that a route to it leaves by.
    pub networks: Vec<(Network, Option<u32>)>,
    pub ports: Vec<Span>,
    /// It has more routing rules than the kernel's own.
    pub has_policy: bool,
}

/// Who has a listener.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    pub holders: Vec<Holder>,
    pub owner: Option<Owner>,
    pub tool: Tool,
    pub duty: Duty,
    pub pause: Option<Pause>,
}

/// The kernel still completes connections for a process that cannot run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    Frozen,
    /// By a signal.
    Stopped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    Serves,
    /// It never accepts.
    Reserves,
    /// It makes a second connection, to this address.
    Proxies(SocketAddr),
    /// It carries connections into a rootless container's namespace.
    Carries {
        stack: StackId,
        port: u16,
        keeps_family: bool,
    },
    /// It passes connections on, and does not show where to.
    Hidden,
}

/// The namespaces of one machine. No question sends a packet or changes anything.
pub trait Node {
    fn stack(&self, id: StackId) -> &Stack;

    fn route(&self, id: StackId, destination: IpAddr, query: RouteQuery) -> Result<Route, NoRoute>;

    /// `None` if the kernel does not tell.
    fn has_member(&self, id: StackId, set: &Ipset, key: &IpsetKey) -> Option<bool>;

    /// `None` if they cannot be read, or are too many.
    fn routes(&self, id: StackId, family: Family) -> Option<Rc<Routes>>;

    /// `None` if they cannot be read, or are too many.
    fn members(&self, id: StackId, set: &Ipset) -> Option<Rc<IpsetListing>>;

    /// Those of the namespace at a veth's other end. This does not read the rest of it.
    fn addresses_behind(&self, id: StackId, link: &Link) -> Option<Vec<IpAddr>>;

    /// Whether something behind a veth, which is `link` or a port of it, may answer for an address that the
    /// namespace there does not have: a machine on a bridge of its own, proxy ARP or a local route.
    fn may_answer_behind(&self, id: StackId, link: &Link, veth: &Link, address: IpAddr) -> bool;

    /// `None` if that namespace has neither a process nor a name.
    fn stack_behind(&self, id: StackId, link: &Link) -> Option<StackId>;

    fn server(&self, id: StackId, listener: &Listener) -> Server;
}
