//! The names of kinds, states and verdicts, which are the same in JSON, metrics and tables.

use std::cmp::Reverse;

use crate::named_enum;

named_enum! {
    /// A leak's kind is the first of these that one of its claims has.
    Kind {
        OrphanedProxy = "orphaned_proxy",
        SurvivingProcess = "surviving_process",
        InheritedSocket = "inherited_socket",
        StaleForward = "stale_forward",
        StaleConntrack = "stale_conntrack",
        EngineReservation = "engine_reservation",
    }
}

named_enum! {
    /// Why traffic does not reach a live container's published port.
    Breakage {
        LostForward = "lost_forward",
        BypassingFlow = "bypassing_flow",
        Unreachable = "unreachable",
    }
}

named_enum! {
    /// In the order in which an arriving packet meets them. None meets a reservation.
    ClaimType {
        Conntrack = "conntrack",
        Forward = "forward",
        Socket = "socket",
        Reservation = "reservation",
    }
}

impl ClaimType {
    /// A leak lists its claims in the order of the kinds that they give it.
    pub fn place_in_leak(self) -> impl Ord {
        (self == Self::Reservation, Reverse(self))
    }
}

named_enum! {
    /// The worst comes last.
    State {
        Healthy = "healthy",
        Releasing = "releasing",
        Unknown = "unknown",
        Leaked = "leaked",
    }
}

named_enum! {
    Verdict {
        Free = "free",
        InUse = "in_use",
        Releasing = "releasing",
        Unknown = "unknown",
        Leaked = "leaked",
    }
}

named_enum! {
    /// What a leak does to the living.
    Harm {
        Blocking = "blocking",
        Misrouting = "misrouting",
        TurningAway = "turning_away",
    }
}
