//! What the ledger keeps. `report` and `reclaim` read it, and `store` saves it.

mod claim;
mod decision;
mod evidence;
mod fault;
mod leak;
mod resource;
mod run;

pub use self::claim::{
    Attribution, Basis, Claim, EngineNeeds, FlowTimer, History, NetworkHistory, Ownership,
};
pub use self::decision::{Decision, Obstacle, Protection};
pub use self::evidence::{Destination, Doubt, Evidence};
pub use self::fault::{Fault, FaultKey, Symptom};
pub use self::leak::{KnownHarm, LeakRecord, LedgerChange, OpenLeak, Saved};
pub use self::resource::{ClaimKey, Resource};
pub use self::run::{Cause, Death, EngineSaid, KernelShowed, Listing, PortMemory, Run};
