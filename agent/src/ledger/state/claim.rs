//! A claim: something that takes a port, its history, whose it is, and its state.

use std::net::SocketAddr;

use super::{Doubt, Evidence, Resource};
use crate::model::{
    Kind, Mapping, Owner, PortRange, ProcessKey, Reservation, RuleOwner, RunKey, Runtime, State, Time, Tunnel,
};

/// Whose a claim is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Ownership {
    /// It never had a container.
    #[default]
    Unowned,
    Live(RunKey),
    /// `None` for an owner that was never seen.
    Dead(Option<RunKey>),
    /// A dead run of this container. It becomes `Dead` once the run has been looked up or made.
    Gone(Owner),
    Unknown(Doubt),
}

impl Ownership {
    pub fn run(&self) -> Option<RunKey> {
        match self {
            Self::Live(key) | Self::Dead(Some(key)) => Some(*key),
            _ => None,
        }
    }

    pub fn is_dead(&self) -> bool {
        matches!(self, Self::Dead(_) | Self::Gone(_))
    }
}

/// Why a claim counts as its owner's, which decides what that proves after the owner's death.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Basis {
    /// The container's processes made or hold the socket.
    #[default]
    Workload,
    /// An engine made it for the container.
    Engine,
    /// The container has the address that it leads to, and nothing says more.
    Address,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attribution {
    pub ownership: Ownership,
    pub basis: Basis,
    /// The kind of leak that it is or would be.
    pub kind: Option<Kind>,
    pub evidence: Evidence,
    pub target: Option<SocketAddr>,
    pub misroutes_to: Option<RunKey>,
    /// Keeps a dead owner's claim from being called a leak: after the grace it is unknown.
    pub doubt: Option<Doubt>,
    /// The engine whose job it is to release it.
    pub engine: Option<Runtime>,
    /// When an engine launched it, if its container may be yet to start.
    pub launched: Option<Time>,
    /// The holders that are the owner's processes or its proxies.
    pub own_holders: Vec<ProcessKey>,
    /// It leads to something alive, and its owner's death has no witness: enough to alert, and not to act.
    pub lacks_witness: bool,
    /// It is a socket that is closed when its rule is deleted, so it gets a rule's grace.
    pub goes_with_rule: bool,
}

impl Attribution {
    pub fn new(ownership: Ownership, evidence: Evidence) -> Self {
        Self { ownership, evidence, ..Self::default() }
    }

    pub fn unknown(doubt: Doubt) -> Self {
        Self::new(Ownership::Unknown(doubt.clone()), Evidence::Lacking(doubt))
    }
}

/// What was true of a claim while its owner lived.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct History {
    pub owner: Option<RunKey>,
    pub basis: Basis,
    pub own_holders: Vec<ProcessKey>,
    pub made_in: Option<RunKey>,
    /// A process has been seen to hold the socket, so it is not the kernel's own.
    pub was_held: bool,
    pub network: NetworkHistory,
    /// A person has added the rule, so no container's death bears on it.
    pub is_handmade: bool,
}

/// What has been seen of the network namespace that a rule leads into.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum NetworkHistory {
    #[default]
    Unseen,
    /// With its inode, if that is known.
    Seen(Option<u64>),
    /// It has gone, so whatever has the address now is something else.
    Ended,
}

impl History {
    /// The owner, if it was an engine that held the claim for it.
    pub fn owner_through_engine(&self) -> Option<RunKey> {
        self.owner.filter(|_| self.basis != Basis::Workload)
    }
}

/// A conntrack entry's timer, from one look to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowTimer {
    pub sampled: Time,
    pub expires: Time,
    /// A packet came some time after this.
    pub refreshed_after: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub resource: Resource,
    pub first_seen: Time,
    pub history: History,
    pub attribution: Attribution,
    /// Only the ledger's `verdict` sets it.
    pub state: State,
    /// While it is leaked, the ports of the leak that it is part of.
    pub leak: Option<PortRange>,
    /// When its grace began.
    pub suspect_since: Option<Time>,
    /// A bind has failed on it since its owner died.
    pub blocked_a_bind: bool,
    pub flow_timer: Option<FlowTimer>,
    pub in_last_look: bool,
    /// No look that had it was complete.
    pub is_from_partial_look: bool,
    /// The last look that had it was the first.
    pub is_new: bool,
    /// Its state is about another dead owner than it has now.
    pub has_new_owner: bool,
    pub ignored_by: Option<&'static str>,
    pub released_at: Option<Time>,
    /// Binds refused during its grace, to be counted once it is known whether a leak refused them.
    pub uncounted_binds: u64,
    /// It was not there at an earlier look of ours.
    pub was_seen_to_appear: bool,
    /// Since when its traffic has gone to another container.
    pub misrouting_since: Option<Time>,
    /// When its engine last released a port of a container that died at about the same time.
    pub engine_progressed: Option<Time>,
    pub engine_needs: EngineNeeds,
}

/// The time that its engine has earned by being hard at work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EngineNeeds {
    pub until: Time,
    pub is_measured: bool,
}

impl Claim {
    pub fn new(resource: Resource, now: Time) -> Self {
        Self {
            resource,
            first_seen: now,
            history: History::default(),
            attribution: Attribution::default(),
            state: State::Healthy,
            leak: None,
            suspect_since: None,
            blocked_a_bind: false,
            flow_timer: None,
            in_last_look: true,
            is_from_partial_look: false,
            is_new: true,
            has_new_owner: false,
            ignored_by: None,
            released_at: None,
            uncounted_binds: 0,
            was_seen_to_appear: false,
            misrouting_since: None,
            engine_progressed: None,
            engine_needs: EngineNeeds::default(),
        }
    }

    pub fn is_leaked(&self) -> bool {
        self.state == State::Leaked && !self.has_new_owner
    }

    /// Healthy on its own merits, and not by an ignore rule.
    pub fn is_live(&self) -> bool {
        matches!(self.attribution.ownership, Ownership::Live(_) | Ownership::Unowned)
    }

    /// Of the claims on a port, the greatest is the one to tell of.
    pub fn gravity(&self) -> (State, bool, bool) {
        (self.state, self.is_of_a_start(), self.is_of_a_container())
    }

    pub fn is_socket(&self) -> bool {
        matches!(self.resource, Resource::Socket(_))
    }

    pub fn reservation(&self) -> Option<&Reservation> {
        if let Resource::Reservation(reservation) = &self.resource { Some(reservation) } else { None }
    }

    pub fn tunnel(&self) -> Option<&Tunnel> {
        if let Resource::Socket(socket) = &self.resource { socket.tunnel.as_deref() } else { None }
    }

    pub fn is_of_a_container(&self) -> bool {
        self.attribution.ownership != Ownership::Unowned
    }

    /// The container that a rule names, while the rule is healthy for want of a witness.
    pub fn awaited_id(&self) -> Option<&str> {
        match &self.resource {
            Resource::Forward(forward) if let Some(RuleOwner::ContainerId(id)) = &forward.rule.owner => {
                (!self.is_of_a_container()).then_some(id)
            }
            _ => None,
        }
    }

    /// The container that is being started on it, if that is known.
    pub fn starting_container(&self) -> Option<&Owner> {
        match &self.attribution.evidence {
            Evidence::Starting { container, .. } => container.as_ref(),
            _ => None,
        }
    }

    pub fn is_of_a_start(&self) -> bool {
        matches!(self.attribution.evidence, Evidence::Starting { .. })
    }

    pub fn mapping(&self) -> Option<Mapping> {
        Some(self.resource.mapping_to(self.attribution.target?))
    }

    pub fn shares_target_with(&self, mapping: &Mapping) -> bool {
        self.mapping().is_some_and(|own| own.shares_target_with(mapping))
    }

    /// Two owners that were never seen are one if they had one address.
    pub fn same_dead_owner(&self, other: &Self) -> bool {
        let address = |claim: &Self| claim.attribution.target.map(|target| target.ip());
        match (&self.attribution.ownership, &other.attribution.ownership) {
            (Ownership::Dead(Some(mine)), Ownership::Dead(Some(theirs))) => mine == theirs,
            (Ownership::Dead(_), Ownership::Dead(_)) => {
                address(self).is_some() && address(self) == address(other)
            }
            _ => false,
        }
    }

    /// The runs that must be kept for its sake.
    pub fn runs(&self) -> impl Iterator<Item = RunKey> + use<> {
        let (history, attribution) = (&self.history, &self.attribution);
        [history.owner, history.made_in, attribution.ownership.run(), attribution.misroutes_to]
            .into_iter()
            .flatten()
    }
}
