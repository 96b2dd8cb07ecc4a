//! What `reclaim` decides, and what it does.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::{
    ContainerId, Forward, Intent, Mapping, Object, Outcome, Owner, PlannedStep, Port, PortRange, PortReport,
    ProcessKey, Reclaimed, Refusal, SCHEMA, Span, UnmetPort,
};

/// How to free one port or range, or why not to, in words.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub port: Port,
    pub ports: PortRange,
    /// Whether the port has a leak at all.
    pub leaked: bool,
    /// It has none, and traffic does not reach its live owner.
    pub broken: bool,
    pub owner: Option<Owner>,
    /// Empty if there is a refusal.
    pub steps: Vec<Step>,
    pub refusal: Option<Refusal>,
    pub notes: Vec<String>,
    pub kept_down: Vec<UnmetPort>,
    /// The engine does not answer, so nothing shows whether it would give the port out again.
    pub is_engine_unheard: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub operation: Operation,
    /// The container that the ledger takes to have left it behind.
    pub owner: Option<ContainerId>,
    pub action: String,
    /// The same by hand.
    pub commands: Vec<String>,
}

impl Plan {
    /// For ports that were not looked at.
    pub fn refused(ports: PortRange, refusal: Refusal) -> Self {
        Self {
            port: ports.first_port(),
            ports,
            leaked: false,
            broken: false,
            owner: None,
            steps: Vec::new(),
            refusal: Some(refusal),
            notes: Vec::new(),
            kept_down: Vec::new(),
            is_engine_unheard: false,
        }
    }

    pub fn report(&self) -> PortReport {
        let step = |step: &Step| PlannedStep { action: step.action.clone(), commands: step.commands.clone() };
        PortReport {
            protocol: self.port.protocol,
            port: self.port.number,
            range: Span::of(self.ports),
            owner: self.owner.clone(),
            steps: self.steps.iter().map(step).collect(),
            done: Vec::new(),
            refusal: self.refusal.clone(),
            sign: None,
            failure: None,
            remaining: Vec::new(),
            kept_down: self.kept_down.clone(),
            notes: self.notes.clone(),
            is_engine_unheard: self.is_engine_unheard,
            is_broken: self.broken,
            has_started: false,
        }
    }

    /// Deleting a live container's untranslated flows harms nothing, so the veto is not asked about that.
    pub fn intents(&self) -> Vec<Intent> {
        let intent = |step: &Step| {
            let object = match &step.operation {
                Operation::EndProcess { key, .. } => Object::Process(key.pid),
                Operation::DeleteRule(Forward { mapping, .. }) | Operation::DeleteFlows(mapping) => {
                    Object::Traffic(*mapping)
                }
                Operation::DeleteUntranslatedFlows(_) => return None,
            };
            Some(Intent { object, owner: step.owner.clone() })
        };
        self.steps.iter().filter_map(intent).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    DeleteRule(Forward),
    EndProcess {
        key: ProcessKey,
        comm: String,
        is_stopped: bool,
    },
    DeleteFlows(Mapping),
    /// Those that are sent to this address of the host, and end there.
    DeleteUntranslatedFlows(SocketAddr),
}

/// A rule keeps its identity when others' coming and going change its rank and its commands.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum OperationKey {
    Rule(Mapping, String, String),
    Process(ProcessKey),
    Flows(Mapping),
    UntranslatedFlows(SocketAddr),
}

impl Operation {
    pub fn key(&self) -> OperationKey {
        match self {
            Self::DeleteRule(it) => {
                OperationKey::Rule(it.mapping, it.rule.place.clone(), it.rule.text.clone())
            }
            Self::EndProcess { key, .. } => OperationKey::Process(*key),
            Self::DeleteFlows(mapping) => OperationKey::Flows(*mapping),
            Self::DeleteUntranslatedFlows(host) => OperationKey::UntranslatedFlows(*host),
        }
    }
}

/// What an operation has done.
pub enum Effect {
    DeletedRules(Vec<Removed>, Backup),
    DeletedFlows(usize),
    /// With the signal that ended it, unless it was gone already.
    Ended(Option<&'static str>),
}

/// Deleted rules as the kernel had them, in the order in which they can be put back.
pub type Backup = Vec<KernelRule>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KernelRule {
    /// The request that makes it again.
    Rule(Vec<u8>),
    Element(Vec<u8>),
    /// A jump in a legacy table is an offset, so where it leads is kept by name.
    Legacy {
        chain: String,
        leads_to: Option<String>,
        bytes: Vec<u8>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Removed {
    pub what: String,
    /// A shell command that puts it back, safe to paste.
    pub restore_command: String,
}

/// The report on plans that have not been carried out.
pub fn planned(node: String, plans: &[Plan]) -> Reclaimed {
    let is_refused = plans.is_empty() || plans.iter().any(|plan| plan.refusal.is_some());
    let outcome = if is_refused { Outcome::Refused } else { Outcome::Planned };
    Reclaimed {
        schema: SCHEMA,
        node,
        outcome,
        refusal: None,
        ports: plans.iter().map(Plan::report).collect(),
    }
}
