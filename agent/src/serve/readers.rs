//! The socket on which the members of `read_group` have the agent run a command that only reads.

use std::fs::{self, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use super::connection_limit::ConnectionLimit;
use super::reading::{Runner, only_reads};

const MAX_CONNECTIONS: usize = 16;
const MAX_REQUEST_BYTES: u64 = 16 * 1024;
const MAX_GROUPS: usize = 1024;
const PATIENCE: Duration = Duration::from_secs(120);

pub fn socket_path(state_dir: &Path) -> PathBuf {
    state_dir.join("read.sock")
}

/// To give the socket to a group would take CAP_CHOWN. So anyone may connect, and the kernel says who it is. The
/// directory's other files stay root's alone.
pub fn bind(state_dir: &Path) -> Result<UnixListener> {
    let path = socket_path(state_dir);
    let _ = fs::remove_file(&path);
    let open = || {
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        fs::set_permissions(state_dir, Permissions::from_mode(0o711))?;
        std::io::Result::Ok(listener)
    };
    open().with_context(|| format!("cannot make the socket {} for read_group", path.display()))
}

pub async fn serve(listener: UnixListener, group: u32, runner: Runner) {
    let mut asking = ConnectionLimit::new(MAX_CONNECTIONS);
    let runner = Arc::new(runner);
    loop {
        match listener.accept().await {
            Ok((stream, _)) if is_member(&stream, group) => {
                let runner = runner.clone();
                asking.admit(PATIENCE, async move { reply(stream, &runner).await.unwrap_or_default() }).await;
            }
            // A stranger who connects in a loop gets no more of the agent than a turn.
            Ok(_) => tokio::task::yield_now().await,
            Err(error) => ConnectionLimit::pause_after(&error).await,
        }
    }
}

fn is_member(stream: &UnixStream, group: u32) -> bool {
    const PEER_GROUPS: libc::c_int = 59;
    let mut groups = [0_u32; MAX_GROUPS];
    let mut bytes = size_of_val(&groups) as libc::socklen_t;
    // SAFETY: the pointer and the length are those of `groups`, which outlives the call.
    let result = unsafe {
        libc::getsockopt(
            stream.as_raw_fd(),
            libc::SOL_SOCKET,
            PEER_GROUPS,
            groups.as_mut_ptr().cast(),
            &mut bytes,
        )
    };
    let count = if result == 0 { bytes as usize / size_of::<u32>() } else { 0 };
    groups[..count].contains(&group) || stream.peer_cred().is_ok_and(|peer| peer.gid() == group)
}

/// The question is a line of JSON with the arguments. The answer is `null` for a command that is not for readers.
async fn reply(mut stream: UnixStream, runner: &Runner) -> Option<()> {
    let mut line = Vec::new();
    BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).read_until(b'\n', &mut line).await.ok()?;
    let arguments: Vec<String> = serde_json::from_slice(&line).ok()?;
    let printed = if only_reads(&arguments) { Some(runner.answer(&arguments).await) } else { None };
    stream.write_all(&serde_json::to_vec(&printed).ok()?).await.ok()
}
