//! Whether a port may be freed, in terms of the claims on it.

use std::collections::BTreeSet;

use super::{Claim, Doubt, Fault};
use crate::model::{Keeper, Kind, Operation, Port, PortRange, Process, Reservation};

/// How to free one port, or why not to.
pub struct Decision<'a> {
    pub port: Port,
    /// A range is freed as a whole, whichever of its ports was asked for.
    pub ports: PortRange,
    pub leaked: Vec<&'a Claim>,
    /// Set only where nothing is leaked.
    pub broken: Option<&'a Fault>,
    pub outcome: Result<Vec<Operation>, Obstacle<'a>>,
    /// The dead container's other ports, which go with this one.
    pub other_ports: BTreeSet<PortRange>,
}

pub enum Obstacle<'a> {
    /// With the gravest claim on the port, if it has one.
    NoLeak(Option<&'a Claim>),
    /// No look has ended since the question was put.
    StaleLook,
    IncompleteLook,
    Doubted(&'a Doubt),
    NoWitness(&'a Claim),
    /// The automatic mode acts only after a death that it has a witness of.
    DeathUnseen,
    KindIsManual(Kind),
    /// This proxy's container would get the very same rule.
    SuccessorStarting(&'a Claim),
    InFlight,
    /// The engine waits for this shim, and would finish the teardown itself.
    SupervisorStopped(u32),
    Protected(&'a Process, Protection),
    AlsoServes(&'a Claim),
    KeptBy(Keeper, &'a Claim),
    /// The engine would go on refusing the port.
    Reserved(&'a Reservation),
    /// A new dockerd has yet to show whether it would.
    DaemonUnheard,
    /// Its container is alive, and only its engine can write the rule again.
    LostForward(&'a Fault),
}

/// Why a holder is not signalled.
#[derive(Clone, Copy)]
pub enum Protection {
    ServiceManager,
    Daemon,
    OnlyReceived,
    NotProvenOwn,
    OtherUser,
}
