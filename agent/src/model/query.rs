//! Questions to the ledger. They cross the control socket, or stay in the process if no agent runs.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{
    Compose, Connection, Explanation, Health, Kind, Owner, Plan, Port, PortPattern, PortRange, Ports,
    Published, Scan, Tool,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Query {
    Scan,
    /// With no pattern, every port.
    Ports {
        patterns: Vec<PortPattern>,
        detail: Detail,
    },
    Why {
        subject: Subject,
        facts: PortFacts,
    },
    /// `begun` are the ranges of the first plan. They are seen through even when the subject's port is free.
    Plan {
        subject: Subject,
        begun: Vec<PortRange>,
        /// For the automatic mode, the kinds that it may free. It also needs a witness of each death.
        automatic: Option<Vec<Kind>>,
    },
    Health,
    /// A process of a live container or pod.
    Locate(String),
    /// What a connection to these ports could come to. With no pattern, to any port.
    Surroundings(Vec<PortPattern>),
    /// It is answered once the history has all that the look has shown.
    History,
}

/// How much a list of ports says of each claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Detail {
    /// Without its evidence, which no table shows.
    Brief,
    Usual,
    /// With its `details`.
    Full,
}

/// What `why` reads of its ports that no look does.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PortFacts {
    pub connections: Vec<Connection>,
    /// The ports that have a socket on `::`, and whether that takes IPv4 too.
    pub dual_stack: Vec<(Port, bool)>,
    pub first_unprivileged_port: u16,
    pub ephemeral: EphemeralPorts,
    /// Those of the question that cannot be bound here.
    pub missing_addresses: Vec<IpAddr>,
}

/// The ports that the kernel picks from for outgoing connections.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EphemeralPorts {
    pub first: u16,
    pub last: u16,
    /// Those that it leaves out, as the sysctl lists them.
    pub reserved: Vec<PortPattern>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Answer {
    Scan(Scan),
    Ports(#[serde(with = "super::port_list")] Ports),
    /// With a note for each of its claims.
    Why(Explanation, Vec<ClaimNote>),
    NoSuchContainer {
        nearest: Option<String>,
    },
    Plans {
        node: String,
        plans: Vec<Plan>,
    },
    Health {
        node: String,
        sources: Vec<Health>,
    },
    SeveralContainers(Vec<Owner>),
    Located {
        owner: Owner,
        pid: u32,
    },
    Surroundings(Surroundings),
    /// With the history's directory, unless the agent keeps none.
    History(Option<String>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Surroundings {
    #[serde(with = "super::port_list")]
    pub ports: Ports,
    pub residents: Vec<Resident>,
}

/// A live container.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resident {
    pub owner: Owner,
    pub pid: u32,
    pub compose: Option<Compose>,
    pub tool: Tool,
    /// Empty unless its engine is rootless, since only then does nothing else show where a port leads.
    pub published: Vec<Published>,
}

impl Answer {
    /// For the control socket: a range crosses it as one entry, and the command spells its ports out.
    pub fn keep_ranges_whole(&mut self) {
        let (claims, leaks, broken) = match self {
            Self::Scan(it) => {
                (vec![&mut it.unknown, &mut it.releasing, &mut it.ignored], &mut it.leaks, &mut it.broken)
            }
            Self::Why(it, _) => (vec![&mut it.claims], &mut it.leaks, &mut it.broken),

            _ => return,
        };
        claims.into_iter().flatten().for_each(|claim| claim.is_one_entry = true);
        leaks.iter_mut().for_each(|leak| leak.is_one_entry = true);
        broken.iter_mut().for_each(|broken| broken.is_one_entry = true);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Port(PortPattern),
    /// A list, or a range.
    Ports(Vec<PortPattern>),
    Container(String),
    AllLeaks,
}

impl Subject {
    pub fn of_ports(patterns: Vec<PortPattern>) -> Self {
        match patterns[..] {
            [one] if one.number == one.last => Self::Port(one),
            _ => Self::Ports(patterns),
        }
    }

    pub fn patterns(&self) -> &[PortPattern] {
        match self {
            Self::Port(pattern) => std::slice::from_ref(pattern),
            Self::Ports(patterns) => patterns,
            Self::Container(_) | Self::AllLeaks => &[],
        }
    }

    pub fn is_about(&self, ports: PortRange, owner: Option<&Owner>) -> bool {
        match self {
            Self::Container(name) => owner.is_some_and(|owner| owner.answers_to(name)),
            Self::AllLeaks => true,
            _ => self.patterns().iter().any(|pattern| pattern.overlaps(ports)),
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(pattern) => write!(f, "port {pattern}"),
            Self::Ports(patterns) => {
                write!(f, "ports {}", Vec::from_iter(patterns.iter().map(PortPattern::to_string)).join(", "))
            }
            Self::Container(name) => write!(f, "container {name}"),
            Self::AllLeaks => f.write_str("any port"),
        }
    }
}

/// What the text of `why` says of a claim, beyond its JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClaimNote {
    pub gets_traffic_first: bool,
    pub is_of_previous_run: bool,
    pub evidence_names_all_holders: bool,
}
