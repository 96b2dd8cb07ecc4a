//! Where an engine can be asked.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustix::fs::OFlags;
use tokio::net::UnixStream;

use crate::model::source;
use crate::sources::census;
use crate::sources::files::{self, Root};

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
            Self::Docker => source::DOCKER,
            Self::Podman => source::PODMAN,
            Self::Containerd => source::CONTAINERD,
            Self::Cri => source::CRI,
        }
    }
}

/// The daemon's own descriptor of its socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    pub pid: u32,
    pub descriptor: u32,
    pub inode: u64,
}

impl Listener {
    pub fn is_open(self) -> bool {
        let link = std::fs::read_link(format!("/proc/{}/fd/{}", self.pid, self.descriptor));
        link.is_ok_and(|link| link.as_os_str() == format!("socket:[{}]", self.inode).as_str())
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
        let root = if std::path::Path::new(path).exists() { Root(std::process::id()) } else { files::HOST };
        Self { api, path: path.to_owned(), root, user: None, listener: None, is_alone: false, home: None }
    }

    pub fn name(&self) -> Arc<str> {
        let path = files::without_var(&self.path);
        format!("{}:{}:{path}", self.api.source(), self.user.unwrap_or(0)).into()
    }

    pub async fn connect(&self) -> Result<UnixStream> {
        // With socket activation, a connection would bring back a daemon that someone has stopped.
        let is_running = match self.listener {
            Some(listener) => listener.is_open(),
            None => {
                let path = self.path.clone();
                !tokio::task::spawn_blocking(move || census::is_only_held_by_systemd(&path)).await?
            }
        };
        ensure!(is_running, "its daemon is not running");
        let socket = self.root.open(&self.path, OFlags::PATH).context("cannot open its socket")?;
        // A user's daemon could replace its socket with a link to any other.
        let is_users =
            self.user.is_none_or(|uid| rustix::fs::fstat(&socket).is_ok_and(|stat| stat.st_uid == uid));
        ensure!(is_users, "its socket belongs to another user");
        UnixStream::connect(files::path_of(&socket)).await.context("cannot connect")
    }
}
