//! Where an engine can be asked.

use std::sync::Arc;

use super::host::{self, Root};
use crate::model::Api;

/// The daemon's own descriptor of its socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    pub pid: u32,
    pub descriptor: u32,
    pub inode: u64,
}

impl Listener {
    pub fn is_open(self) -> bool {
        host::read_link(&format!("/proc/{}/fd/{}", self.pid, self.descriptor))
            .is_ok_and(|link| link == format!("socket:[{}]", self.inode))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub api: Api,
    pub path: String,
    pub root: Root,
    /// `None` for root.
    pub user: Option<u32>,
    /// `None` for a socket that the operator has named.
    pub listener: Option<Listener>,
    /// Set if the path leads to this socket only among the daemon's own mounts.
    pub mount_namespace: Option<u64>,
    /// It is root's, and publishes its ports in another network namespace than the host's.
    pub in_other_network: bool,
    /// Its user runs no second daemon of its kind.
    pub is_alone: bool,
    /// What its containers show of it.
    pub home: Option<Arc<str>>,
    /// Docker's, under `root`.
    pub data_directory: Option<Arc<str>>,
}

impl Endpoint {
    pub fn is_sole_docker(&self) -> bool {
        self.api == Api::Docker && self.user.is_none() && self.is_alone && !self.in_other_network
    }

    pub fn new(api: Api, path: &str, root: Root) -> Self {
        Self {
            api,
            path: path.to_owned(),
            root,
            user: None,
            listener: None,
            mount_namespace: None,
            in_other_network: false,
            is_alone: false,
            home: None,
            data_directory: None,
        }
    }

    /// A socket from the settings, which may be mounted into the agent's container or be the host's.
    pub fn named(api: Api, path: &str) -> Self {
        Self::new(api, path, if host::exists(path) { Root(std::process::id()) } else { host::HOST })
    }

    pub fn name(&self) -> Arc<str> {
        let path = host::without_var(&self.path);
        let place = self.mount_namespace.map(|inode| format!(" in {inode}")).unwrap_or_default();
        format!("{}:{}:{path}{place}", self.api.source(), self.user.unwrap_or(0)).into()
    }

    /// Tells it from other engines, also from a Docker that has other data behind the same socket.
    pub fn identity(&self) -> Arc<str> {
        match self.home.as_ref().filter(|_| self.api == Api::Docker) {
            Some(home) => format!("{} {home}", self.name()).into(),
            None => self.name(),
        }
    }
}
