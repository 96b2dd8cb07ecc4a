//! How the agent and its sources are doing.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub cause: String,
    /// What is lost by it, where that is not the whole source.
    pub effect: Option<String>,
    pub fix: Option<String>,
    /// Only another kernel, or another boot, would end it.
    #[serde(default)]
    pub is_kernels_limit: bool,
}

impl Problem {
    pub fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..Self::without_fix(cause) }
    }

    pub fn kernels_limit(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { is_kernels_limit: true, ..Self::new(cause, fix) }
    }

    pub fn without_fix(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), ..Self::default() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        self.effect.iter().try_for_each(|effect| write!(f, ", so {effect}"))?;
        self.fix.iter().try_for_each(|fix| write!(f, "; {fix}"))
    }
}

impl std::error::Error for Problem {}

impl From<anyhow::Error> for Problem {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::without_fix(format!("{error:#}")))
    }
}

/// Whether one source works.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    pub source: String,
    pub failure: Option<Problem>,
    /// What it met and could not understand, one line each.
    pub unreadable: Vec<String>,
    /// How it works, for `doctor`.
    pub detail: String,
    /// Of the engines that share this source, those that answer.
    #[serde(skip)]
    pub answering: Vec<Arc<str>>,
}

impl Health {
    pub fn new(source: &str, outcome: Result<String, Problem>) -> Self {
        let (detail, failure) = match outcome {
            Ok(detail) => (detail, None),
            Err(failure) => (String::new(), Some(failure)),
        };
        Self { source: source.to_owned(), failure, unreadable: Vec::new(), detail, answering: Vec::new() }
    }
}

/// The names of the sources that the ledger's verdicts depend on.
pub mod source {
    pub const PROCESSES: &str = "processes";
    pub const SOCKETS: &str = "sockets";
    pub const NAT: &str = "nat";
    pub const CILIUM: &str = "cilium";
    pub const CONNTRACK: &str = "conntrack";
    pub const ITERATOR: &str = "iterator";
}

/// The ways to ask an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Api {
    Docker,
    Podman,
    Containerd,
    Cri,
}

impl Api {
    pub const ALL: [Self; 4] = [Self::Docker, Self::Podman, Self::Containerd, Self::Cri];

    pub fn source(self) -> &'static str {
        match self {
            Self::Docker => "docker",
            Self::Podman => "podman",
            Self::Containerd => "containerd",
            Self::Cri => "cri",
        }
    }
}

/// The kinds of event that the probes count, in the kernel's order.
pub const EVENT_NAMES: [&str; 4] = ["bind", "listen", "release", "exit"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EventCounts {
    pub seen: [u64; 4],
    pub lost: [u64; 4],
}

/// What the agent itself costs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub cpu: Duration,
    pub resident_bytes: u64,
    pub started_unix: u64,
}
