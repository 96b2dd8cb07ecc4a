//! How a person reaches the engine of one container from a root shell.

use serde::{Deserialize, Serialize};

use super::DockerDaemon;
use super::text::shell_word;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tool {
    /// The user whose rootless engine it is.
    pub user: Option<u32>,
    /// Set unless a plain `docker` is sure to reach it.
    pub daemon: Option<DockerDaemon>,
}

impl Tool {
    /// `plain` is a command for root's default engine, such as `docker stop`.
    pub fn command(&self, plain: &str) -> String {
        match (&self.daemon, self.user, plain.split_once(' ')) {
            (Some(daemon), _, Some((program, rest))) => {
                format!("{program} -H {} {rest}", shell_word(&format!("unix://{}", daemon.socket)))
            }
            (_, Some(uid), _) => as_user(uid, plain),
            _ => plain.to_owned(),
        }
    }

    pub fn restart_docker(&self) -> String {
        match (&self.daemon, self.user) {
            (_, Some(uid)) => as_user(uid, "systemctl --user restart docker"),
            (Some(DockerDaemon { unit: Some(unit), .. }), _) => {
                format!("systemctl restart -- {}", shell_word(unit))
            }
            (Some(DockerDaemon { pid, .. }), _) => format!("kill {pid}  # and start that dockerd again"),
            (None, None) => "systemctl restart docker".to_owned(),
        }
    }
}

fn as_user(uid: u32, command: &str) -> String {
    format!("runuser -u \"$(id -nu {uid})\" -- env -C / XDG_RUNTIME_DIR=/run/user/{uid} {command}")
}
