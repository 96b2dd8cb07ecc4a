//! Containers, by the names that people know them by.

use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Usually 64 hex digits, but containerd lets its client choose.
pub type ContainerId = Arc<str>;

pub fn is_hex_id(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub fn short_id(id: &str) -> &str {
    if is_hex_id(id) { &id[..12] } else { id }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Runtime {
    Docker,
    Podman,
    Containerd,
    CriO,
    Incus,
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Docker => "Docker",
            Self::Podman => "Podman",
            Self::Containerd => "containerd",
            Self::CriO => "CRI-O",
            Self::Incus => "Incus",
        })
    }
}

/// A container. What is not known about it is null.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Owner {
    pub id: ContainerId,
    pub name: Option<Arc<str>>,
    pub runtime: Option<Runtime>,
    pub pod: Option<Arc<str>>,
    /// The pod's Kubernetes namespace.
    pub namespace: Option<Arc<str>>,
}

impl Owner {
    pub fn new(id: ContainerId, runtime: Option<Runtime>) -> Self {
        Self { id, runtime, ..Self::default() }
    }

    /// Takes from `other` whatever is still unknown.
    pub fn fill_from(&mut self, other: &Self) {
        self.runtime = self.runtime.or(other.runtime);
        for (mine, theirs) in [
            (&mut self.name, &other.name),
            (&mut self.pod, &other.pod),
            (&mut self.namespace, &other.namespace),
        ] {
            if mine.is_none() {
                mine.clone_from(theirs);
            }
        }
    }

    pub fn short_id(&self) -> &str {
        short_id(&self.id)
    }

    /// The shortest thing that people know it by.
    pub fn label(&self) -> String {
        match (&self.namespace, &self.pod, &self.name) {
            (Some(namespace), Some(pod), _) => format!("{namespace}/{pod}"),
            (_, _, Some(name)) => name.to_string(),
            _ => self.short_id().to_owned(),
        }
    }

    /// Whether `word` is its name, its pod's, or the start of its id.
    pub fn answers_to(&self, word: &str) -> bool {
        const SHORTEST_PREFIX: usize = 4;
        [&self.name, &self.pod].into_iter().flatten().any(|name| **name == *word)
            || *self.id == *word
            || (word.len() >= SHORTEST_PREFIX && is_hex_id(&self.id) && self.id.starts_with(word))
            || (self.pod.is_some() && self.label() == word)
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", if self.pod.is_some() { "pod" } else { "container" }, self.label())
    }
}
