//! Questions to the ledger. They cross the control socket, or stay in the process if no agent runs.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Connection, Forward, Health, Mapping, Owner, Port, PortPattern, Ports, ProcessKey, Scan, Story};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Query {
    Scan,
    Ports,
    Why { subject: Subject, connections: Vec<Connection> },
    Plan(Subject),
    Health,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Scan(Scan),
    Ports(Ports),
    Why(Story),
    NoSuchContainer { nearest: Option<String> },
    Plans { node: String, plans: Vec<Plan> },
    Health { node: String, sources: Vec<Health> },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Port(PortPattern),
    Container(String),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(pattern) => write!(f, "port {pattern}"),
            Self::Container(name) => write!(f, "container {name}"),
        }
    }
}

/// How to free one port, or why not to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub port: Port,
    /// Whether the port has a leak at all.
    pub leaked: bool,
    pub owner: Option<Owner>,
    /// Empty if there is a refusal.
    pub steps: Vec<Step>,
    pub refusal: Option<Refusal>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub operation: Operation,
    pub action: String,
    /// The same by hand.
    pub commands: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    DeleteRule(Forward),
    EndProcess(ProcessKey),
    DeleteFlows(Mapping),
}

impl Operation {
    /// A rule keeps its identity when others' coming and going change its rank and its commands.
    pub fn same_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::DeleteRule(a), Self::DeleteRule(b)) => {
                (a.mapping, &a.rule.place, &a.rule.text) == (b.mapping, &b.rule.place, &b.rule.text)
            }
            _ => self == other,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Refusal {
    pub reason: String,
    /// What to do in its place.
    pub instead: String,
    pub commands: Vec<String>,
    /// What those commands would stop.
    pub would_stop: Option<String>,
}
