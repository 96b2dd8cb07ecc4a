//! The sorts of thing that take a port. All that the ledger must know of a sort, but for whose it is, stands here.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;

use crate::model::{
    ClaimType, Completeness, Flows, Forward, Keeper, Mapping, Port, PortRange, Process, Protocol, Reach,
    Reservation, Snapshot, Socket,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Resource {
    Socket(Socket),
    Forward(Forward),
    Flows(Flows),
    Reservation(Reservation),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClaimKey {
    /// The first, if it takes a range.
    pub port: Port,
    identity: Identity,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Identity {
    BeforeAll,
    Flows(Mapping),
    /// With a hash of the rule's place and text. A firewall reload changes every handle.
    Forward(Mapping, u64),
    Socket(IpAddr, u64),
    Reservation(Mapping),
    AfterAll,
}

impl ClaimKey {
    pub fn of_socket(socket: &Socket) -> Self {
        Self { port: socket.port(), identity: Identity::Socket(socket.address.ip(), socket.inode) }
    }

    /// The keys from the first of these ports to the last, whatever their protocol.
    pub fn all_from(ports: PortRange) -> Range<Self> {
        let start = Self { port: ports.first_port(), identity: Identity::BeforeAll };
        let end = Self { port: Port { number: ports.last(), ..start.port }, identity: Identity::AfterAll };
        start..end
    }
}

impl Resource {
    /// All that a look has found. `forwards` are its forwards, cut as the ignore rules need them.
    pub fn all_in(
        snapshot: &Snapshot,
        forwards: impl Iterator<Item = Forward>,
    ) -> impl Iterator<Item = Self> {
        let sockets = snapshot.sockets.iter().cloned().map(Self::Socket);
        let flows = snapshot.flows.iter().copied().map(Self::Flows);
        sockets.chain(forwards.map(Self::Forward)).chain(flows)
    }

    /// Whether a look has everything of this one's sort.
    pub fn is_covered_by(&self, complete: Completeness) -> bool {
        match self {
            Self::Socket(_) => complete.sockets,
            Self::Forward(forward) if forward.rule.keeper == Some(Keeper::Cilium) => !complete.lacks_cilium,
            Self::Forward(_) => complete.forwards,
            Self::Flows(_) => complete.flows,
            // Engines tell of these, and no look does.
            Self::Reservation(_) => true,
        }
    }

    pub fn key(&self) -> ClaimKey {
        let identity = match self {
            Self::Socket(socket) => return ClaimKey::of_socket(socket),
            Self::Forward(Forward { mapping, rule, .. }) => {
                let hasher = BuildHasherDefault::<DefaultHasher>::new();
                Identity::Forward(*mapping, hasher.hash_one((&rule.place, &rule.text)))
            }
            Self::Flows(flows) => Identity::Flows(flows.mapping),
            Self::Reservation(reservation) => Identity::Reservation(reservation.mapping),
        };
        ClaimKey { port: self.ports().first_port(), identity }
    }

    pub fn claim_type(&self) -> ClaimType {
        match self {
            Self::Socket(_) => ClaimType::Socket,
            Self::Forward(_) => ClaimType::Forward,
            Self::Flows(_) => ClaimType::Conntrack,
            Self::Reservation(_) => ClaimType::Reservation,
        }
    }

    /// A socket has none of its own. It leads where its holder sends the traffic.
    fn own_mapping(&self) -> Result<&Mapping, &Socket> {
        match self {
            Self::Socket(socket) => Err(socket),
            Self::Forward(Forward { mapping, .. })
            | Self::Flows(Flows { mapping, .. })
            | Self::Reservation(Reservation { mapping, .. }) => Ok(mapping),
        }
    }

    pub fn mapping(&self) -> Option<Mapping> {
        self.own_mapping().ok().copied()
    }

    /// `target` counts only for a socket.
    pub fn mapping_to(&self, target: SocketAddr) -> Mapping {
        self.own_mapping()
            .copied()
            .unwrap_or_else(|socket| Mapping::new(socket.protocol, socket.address, target))
    }

    pub fn ports(&self) -> PortRange {
        self.own_mapping().map_or_else(|socket| socket.port().into(), Mapping::ports)
    }

    pub fn address(&self) -> IpAddr {
        self.own_mapping().map_or_else(|socket| socket.address.ip(), |mapping| mapping.host.ip())
    }

    /// Whether a new connection from another host can come to it.
    pub fn takes_packets(&self) -> bool {
        match self {
            Self::Socket(socket) => socket.listening || socket.protocol == Protocol::Udp,
            Self::Forward(forward) => forward.reach != Reach::HostOnly,
            Self::Flows(_) | Self::Reservation(_) => false,
        }
    }

    /// The others are claims only while their owner is dead.
    pub fn is_a_claim_of_the_living(&self) -> bool {
        matches!(self, Self::Socket(_) | Self::Forward(_))
    }

    pub fn holders(&self) -> &[Arc<Process>] {
        match self {
            Self::Socket(socket) => &socket.holders,
            _ => &[],
        }
    }

    /// The lowest gets an arriving packet.
    pub fn precedence(&self) -> (ClaimType, u32) {
        (self.claim_type(), if let Self::Forward(forward) = self { forward.rank } else { 0 })
    }
}
