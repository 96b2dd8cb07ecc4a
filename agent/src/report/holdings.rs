//! Each claim as the history needs it.

use std::net::{IpAddr, SocketAddr};

use super::Reporter;
use crate::ledger::state::Resource;
use crate::model::{ClaimType, ContainerId, Owner, PortRange, Socket, Time, short_id};

pub struct Held<'a> {
    pub ports: PortRange,
    pub address: IpAddr,
    pub claim_type: ClaimType,
    /// `None` for a socket.
    pub target: Option<SocketAddr>,
    pub socket: Option<&'a Socket>,
    pub owner: Option<&'a Owner>,
    /// A starting container's proxy or rule looks like its dead predecessor's, until it runs.
    pub is_owner_certain: bool,
    /// Docker stores a binding before it lists the container as running.
    pub may_be_starting: bool,
    pub first_seen: Time,
}

impl<'a> Reporter<'a> {
    pub fn holdings(self) -> impl Iterator<Item = Held<'a>> {
        self.ledger.claims().map(move |claim| {
            let socket = if let Resource::Socket(socket) = &claim.resource { Some(socket) } else { None };
            let owner = self.ledger.owner_of(claim);
            Held {
                ports: claim.resource.ports(),
                address: claim.resource.address(),
                claim_type: claim.resource.claim_type(),
                target: claim.attribution.target.filter(|_| socket.is_none()),
                socket,
                owner,
                is_owner_certain: owner.is_some() && (claim.is_live() || claim.is_leaked()),
                may_be_starting: claim.reservation().is_some() && !claim.is_leaked(),
                first_seen: claim.first_seen,
            }
        })
    }
}

/// Whom a holding counts against, when there are too many to record.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    Host,
    User(u32),
    Container(ContainerId),
}

impl Held<'_> {
    pub fn party(&self) -> Party {
        match (self.owner, self.socket.and_then(|socket| socket.uid)) {
            (Some(owner), _) => Party::Container(owner.id.clone()),
            (None, Some(uid @ 1..)) => Party::User(uid),
            _ => Party::Host,
        }
    }
}

impl Party {
    pub fn in_words(&self) -> String {
        match self {
            Self::Host => "the host".to_owned(),
            Self::User(uid) => format!("user {uid}"),
            Self::Container(id) => format!("container {}", short_id(id)),
        }
    }
}
