//! What an attribution rests on. `report::evidence` has the words.

use std::sync::Arc;

use crate::model::{Owner, Process, RunKey, Time};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Evidence {
    KernelsOwn,
    OwnMetrics,
    SocketActivation,
    /// A container made it, and left it with the service manager.
    KeptForUnit,
    HeldOnHost,
    #[default]
    HeldByNobody,
    HeldByMember(Arc<Process>),
    HeldForOwner(Arc<Process>),
    LivesOn(Arc<Process>),
    OutlivedOwner(Arc<Process>),
    /// With no holder, these two are in flight.
    MadeInOwner(Option<Arc<Process>>),
    OpenedForOwner(Option<Arc<Process>>),
    /// With no proxy, it is the claim's own rule or flows that lead there.
    Leads {
        proxy: Option<Arc<Process>>,
        to: Destination,
    },
    /// An engine has set it up for a container that it is starting, and has been since then or longer.
    Starting {
        container: Option<Owner>,
        since: Time,
    },
    /// It was seen to be added for a live container that never published it.
    AddedByHand,
    /// The claim's own record says it all.
    Recorded,
    Lacking(Doubt),
    /// As the state file has it, until the next look.
    InWords(String),
}

impl Evidence {
    /// The holder that it is about.
    pub fn holder(&self) -> Option<&Process> {
        match self {
            Self::HeldByMember(holder)
            | Self::HeldForOwner(holder)
            | Self::LivesOn(holder)
            | Self::OutlivedOwner(holder) => Some(holder),
            Self::MadeInOwner(holder) | Self::OpenedForOwner(holder) | Self::Leads { proxy: holder, .. } => {
                holder.as_deref()
            }
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Owner,
    OtherContainer(RunKey),
    NoContainer,
    ForwardingNamespace,
    WaitingNamespace,
    Host,
    OtherMachine,
    HostProcess,
}

/// Why a claim has no verdict.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Doubt {
    ProcessesUnseen,
    CgroupRemoved,
    MayBeTunnel,
    HeldOutOfSight,
    ProxyUnreadable(Arc<Process>),
    MayBePublishedBy(RunKey),
    AddressMayBeHidden,
    AddressIsOffHost,
    NamespacesUnreadable,
    NamespaceClosed,
    ExitToldOnce,
    SandboxEngineSilent,
    TooManyLeaks,
    /// As the state file has it, until the next look.
    InWords(String),
}
