//! What a `reclaim` came to.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Planned,
    Done,
    Refused,
    Failed,
}

/// `portleak reclaim -o json`
#[derive(Serialize, JsonSchema)]
pub struct Reclaimed {
    pub schema: u32,
    pub node: String,
    pub outcome: Outcome,
    /// Set if nothing could be planned for any port.
    pub refusal: Option<Refusal>,
    pub ports: Vec<PortReport>,
    /// The rules that were deleted, each with its copy.
    #[serde(skip)]
    pub deleted: Vec<(Forward, Backup)>,
    /// Where each port and each range is in `ports`.
    #[serde(skip)]
    places: BTreeMap<PortRange, usize>,
}

#[derive(Serialize, JsonSchema)]
pub struct PortReport {
    pub protocol: Protocol,
    pub port: u16,
    /// Null unless the port is one of a range, which is freed as a whole.
    pub range: Option<Span>,
    pub owner: Option<Owner>,
    pub steps: Vec<PlannedStep>,
    pub done: Vec<Done>,
    pub refusal: Option<Refusal>,
    /// Set if a sign of life has stopped it.
    pub sign: Option<SignKind>,
    pub failure: Option<String>,
    /// What takes the port after the steps.
    #[serde(serialize_with = "claims_per_port")]
    pub remaining: Vec<ClaimReport>,
    pub notes: Vec<String>,
    #[serde(skip)]
    pub is_engine_unheard: bool,
    #[serde(skip)]
    pub is_broken: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct PlannedStep {
    pub action: String,
    /// The same by hand.
    pub commands: Vec<String>,
}

impl PortReport {
    pub fn new(plan: &Plan) -> Self {
        Self {
            protocol: plan.port.protocol,
            port: plan.port.number,
            range: Span::of(plan.ports),
            owner: plan.owner.clone(),
            steps: plan
                .steps
                .iter()
                .map(|step| PlannedStep { action: step.action.clone(), commands: step.commands.clone() })
                .collect(),
            done: Vec::new(),
            refusal: plan.refusal.clone(),
            sign: None,
            failure: None,
            remaining: Vec::new(),
            notes: plan.notes.clone(),
            is_engine_unheard: plan.is_engine_unheard,
            is_broken: plan.broken,
        }
    }

    pub fn ports(&self) -> PortRange {
        Span::ports(self.range, Port { number: self.port, protocol: self.protocol })
    }

    /// Whether it was acted on, and its engine still keeps it for the dead.
    pub fn is_reserved(&self) -> bool {
        self.refusal.is_none() && self.remaining.iter().any(|claim| claim.r#type == ClaimType::Reservation)
    }

    pub fn name(&self) -> String {
        format!("{} {}", if self.range.is_some() { "ports" } else { "port" }, self.ports())
    }
}

impl Reclaimed {
    pub fn new(node: String, plans: &[Plan]) -> Self {
        let is_refused = plans.is_empty() || plans.iter().any(|plan| plan.refusal.is_some());
        let outcome = if is_refused { Outcome::Refused } else { Outcome::Planned };
        let (ports, deleted, places) = Default::default();
        let mut report = Self { schema: SCHEMA, node, outcome, refusal: None, ports, deleted, places };
        for plan in plans {
            report.add(plan);
        }
        report
    }

    fn add(&mut self, plan: &Plan) -> usize {
        for ports in [plan.port.into(), plan.ports] {
            self.places.entry(ports).or_insert(self.ports.len());
        }
        self.ports.push(PortReport::new(plan));
        self.ports.len() - 1
    }

    pub fn port(&mut self, plan: &Plan) -> &mut PortReport {
        let known = [plan.port.into(), plan.ports].iter().filter_map(|it| self.places.get(it)).min().copied();
        let index = known.unwrap_or_else(|| self.add(plan));
        &mut self.ports[index]
    }
}
