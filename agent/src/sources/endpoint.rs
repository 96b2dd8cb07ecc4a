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
    /// Its user runs no second daemon of its kind.
    pub is_alone: bool,
    /// What its containers show of it.
    pub home: Option<Arc<str>>,
}

impl Endpoint {
    /// A socket from the settings, which may be mounted into the agent's container or be the host's.
    pub fn named(api: Api, path: &str) -> Self {
        let root = if host::exists(path) { Root(std::process::id()) } else { host::HOST };
        Self { api, path: path.to_owned(), root, user: None, listener: None, is_alone: false, home: None }
    }

    pub fn name(&self) -> Arc<str> {
        let path = host::without_var(&self.path);
        format!("{}:{}:{path}", self.api.source(), self.user.unwrap_or(0)).into()
    }
}
