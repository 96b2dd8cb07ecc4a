//! The agent's end of the control socket. The protocol is private, and both ends must be of one
//! version. Each message is a line of JSON.

use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::connection_limit::ConnectionLimit;
use super::watch::{self, Filter, Subscriber};
use crate::model::{Answer, Owner, PortRange, Query, SignKind};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The number goes up whenever an answer changes its shape, since `reclaim` acts on what it decodes.
pub const PROTOCOL: &str = concat!(env!("CARGO_PKG_VERSION"), ", protocol 7");
const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: u64 = 64 * 1024;
const TIME_TO_ASK: Duration = Duration::from_secs(5);
const TIME_TO_READ: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub struct Envelope<T> {
    pub version: String,
    pub request: T,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Ask(Query),
    Watch(Filter),
    /// For the agent's log and its history.
    Reclaimed(Deed),
    Vetoed(Deed, SignKind),
}

/// One step that `reclaim` has taken, or a veto.
#[derive(Serialize, Deserialize)]
pub struct Deed {
    pub ports: PortRange,
    pub owner: Option<Owner>,
    pub what: String,
}

/// The first line of every reply. It comes at once, so that a client can tell a busy agent from a hung one.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Greeting {
    Accepted,
    Refused(String),
}

pub enum Command {
    /// The agent goes by the answer's references to tell when it has been sent.
    Ask(Query, oneshot::Sender<Arc<Answer>>),
    Watch(Subscriber, oneshot::Sender<()>),
    Reclaimed(Deed),
    Vetoed(SignKind),
    /// A watcher has gone.
    Unwatch,
}

pub fn socket_path(state_dir: &Path) -> PathBuf {
    state_dir.join("control.sock")
}

pub fn bind(path: &Path) -> Result<UnixListener> {
    // The directory's lock is ours, so a socket that is there is a dead agent's.
    let _ = std::fs::remove_file(path);
    let listener = UnixListener::bind(path).and_then(|listener| {
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o600))?;
        Ok(listener)
    });
    listener.with_context(|| {
        format!("cannot make the control socket {}; choose another --state-dir", path.display())
    })
}

pub async fn serve(listener: UnixListener, agent: mpsc::Sender<Command>) {
    let mut asking = ConnectionLimit::new(MAX_CONNECTIONS);
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let own_uid = rustix::process::geteuid().as_raw();
    loop {
        match listener.accept().await {
            Ok((stream, _)) if stream.peer_cred().is_ok_and(|peer| [0, own_uid].contains(&peer.uid())) => {
                asking.admit(TIME_TO_ASK, take_request(stream, places.clone(), agent.clone())).await;
            }
            Ok(_) => {}
            Err(error) => ConnectionLimit::pause_after(&error).await,
        }
    }
}

async fn take_request(mut stream: UnixStream, places: Arc<Semaphore>, agent: mpsc::Sender<Command>) {
    let mut line = Vec::new();
    let _ = BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).read_until(b'\n', &mut line).await;
    let version =
        serde_json::from_slice::<Envelope<serde::de::IgnoredAny>>(&line).map(|envelope| envelope.version);
    let refusal =
        match (version, serde_json::from_slice::<Envelope<Request>>(&line), places.try_acquire_owned()) {
            (Ok(version), ..) if version != PROTOCOL => format!("it is version {PROTOCOL}"),
            (_, Ok(envelope), Ok(place)) => {
                tokio::spawn(async move {
                    let _place = place;
                    reply(envelope.request, stream, agent).await
                });
                return;
            }
            (_, Ok(_), Err(_)) => format!("it already has {MAX_CONNECTIONS} clients"),
            _ => "it cannot read the request".to_owned(),
        };
    let _ = write_line(&mut stream, &Greeting::Refused(refusal)).await;
}

async fn reply(request: Request, mut stream: UnixStream, agent: mpsc::Sender<Command>) -> Option<()> {
    match request {
        Request::Reclaimed(deed) => {
            log::info!("reclaim: {}: {}", deed.ports, deed.what);
            agent.send(Command::Reclaimed(deed)).await.ok()?;
            write_line(&mut stream, &Greeting::Accepted).await
        }
        Request::Vetoed(deed, sign) => {
            log::warn!("reclaim: {}: {}", deed.ports, deed.what);
            agent.send(Command::Vetoed(sign)).await.ok()?;
            agent.send(Command::Reclaimed(deed)).await.ok()?;
            write_line(&mut stream, &Greeting::Accepted).await
        }
        Request::Ask(query) => {
            let (reply, answer) = oneshot::channel();
            agent.send(Command::Ask(query, reply)).await.ok()?;
            write_line(&mut stream, &Greeting::Accepted).await?;
            let answer = answer.await.ok()?;
            let stream = stream.into_std().ok()?;
            tokio::task::spawn_blocking(move || write_answer(&stream, &answer)).await.ok()?.ok()
        }
        Request::Watch(filter) => {
            let ((subscriber, mut feed), (subscribed, is_subscribed)) =
                (watch::subscription(filter), oneshot::channel());
            agent.send(Command::Watch(subscriber, subscribed)).await.ok()?;
            is_subscribed.await.ok()?;
            let mut is_open = write_line(&mut stream, &Greeting::Accepted).await;
            while is_open.is_some() {
                is_open = tokio::select! {
                    Some(line) = feed.next() => write_line(&mut stream, &line).await,
                    _ = stream.read_u8() => None,
                };
            }
            drop(feed);
            agent.send(Command::Unwatch).await.ok()
        }
    }
}

async fn write_line(stream: &mut UnixStream, value: &impl Serialize) -> Option<()> {
    let mut line = serde_json::to_vec(value).ok()?;
    line.push(b'\n');
    stream.write_all(&line).await.ok()
}

/// A large answer takes a while, so it is written off the event loop, and as it is made.
fn write_answer(stream: &std::os::unix::net::UnixStream, answer: &Answer) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    stream.set_write_timeout(Some(TIME_TO_READ))?;
    let mut out = BufWriter::with_capacity(64 << 10, stream);
    serde_json::to_writer(&mut out, answer)?;
    out.write_all(b"\n")?;
    out.flush()
}
