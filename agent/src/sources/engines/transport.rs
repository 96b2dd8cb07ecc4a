//! Just enough HTTP and gRPC for a few calls.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, anyhow, ensure};
use http_body_util::{BodyExt, Collected, Empty, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::{http1, http2};
use hyper::http::request::Builder;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::fs::OFlags;
use tokio::net::UnixStream;
use tokio::task::JoinSet;

use super::files;
use crate::model::text;
use crate::profiles;
use crate::sources::endpoint::Endpoint;
use crate::sources::{census, host};

const MAX_REPLY_BYTES: usize = 16 << 20;
pub const NOT_FOUND: u32 = 5;
pub const UNIMPLEMENTED: u32 = 12;

async fn connect(endpoint: &Endpoint) -> Result<UnixStream> {
    let stream = connect_to_anyone(endpoint).await?;
    let peer = stream.peer_cred()?;
    ensure!(peer.uid() == endpoint.user.unwrap_or(0), "its socket is served by user {}", peer.uid());
    // Under socket activation the peer is the service manager.
    let other =
        peer.pid().map(i32::cast_unsigned).filter(|pid| endpoint.listener.is_some_and(|it| it.pid != *pid));
    let is_daemon = |pid: u32| {
        let comm = host::read_text(&format!("/proc/{pid}/comm"));
        comm.is_ok_and(|comm| profiles::daemon(comm.trim_end()).is_some())
    };
    ensure!(!other.is_some_and(is_daemon), "another daemon has taken over its socket");
    Ok(stream)
}

/// Who is behind a socket that the operator has named. `None` for root.
pub async fn user_behind(endpoint: &Endpoint) -> Result<Option<u32>> {
    Ok(Some(connect_to_anyone(endpoint).await?.peer_cred()?.uid()).filter(|uid| *uid != 0))
}

async fn connect_to_anyone(endpoint: &Endpoint) -> Result<UnixStream> {
    // Root's own daemon has its socket in /run, and is asked too often to start a thread for that.
    let is_quick = endpoint.listener.is_some() && endpoint.user.is_none();
    let socket =
        if is_quick { open_socket(endpoint) } else { files::on_thread(endpoint, open_socket).await? }?;
    UnixStream::connect(host::path_of(&socket)).await.context("cannot connect")
}

fn open_socket(endpoint: &Endpoint) -> Result<OwnedFd> {
    // With socket activation, a connection would bring back a daemon that someone has stopped.
    let is_running = match endpoint.listener {
        Some(listener) => listener.is_open(),
        None => !census::is_only_held_by_systemd(&endpoint.path),
    };
    ensure!(is_running, "its daemon is not running");
    let socket = endpoint.root.open(&endpoint.path, OFlags::PATH).context("cannot open its socket")?;
    // A user's daemon could replace its socket with a link to any other.
    let is_users =
        endpoint.user.is_none_or(|uid| rustix::fs::fstat(&socket).is_ok_and(|stat| stat.st_uid == uid));
    ensure!(is_users, "its socket belongs to another user");
    Ok(socket)
}

async fn collect(response: Response<Incoming>) -> Result<Collected<Bytes>> {
    ensure!(response.status().is_success(), "it answers with status {}", response.status());
    let body = Limited::new(response.into_body(), MAX_REPLY_BYTES).collect().await;
    body.map_err(|error| anyhow!("its answer is cut short or over {} MiB: {error}", MAX_REPLY_BYTES >> 20))
}

pub async fn get(endpoint: &Endpoint, path: &str) -> Result<Bytes> {
    get_over(connect(endpoint).await?, path).await
}

/// The connection is made at once, so that several calls can then be waited for together.
pub async fn get_later(
    endpoint: &Endpoint,
    path: String,
) -> Result<impl Future<Output = Result<Bytes>> + use<>> {
    let stream = connect(endpoint).await?;
    Ok(async move { get_over(stream, &path).await })
}

async fn get_over(stream: UnixStream, path: &str) -> Result<Bytes> {
    let (response, _driver) = send(stream, Request::get(path)).await?;
    Ok(collect(response).await?.to_bytes())
}

/// Dropping the set closes the connection, also when the caller's time runs out.
async fn send(
    stream: UnixStream,
    request: Builder,
) -> Result<(Response<Incoming>, JoinSet<hyper::Result<()>>)> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let mut driver = JoinSet::new();
    driver.spawn(connection);
    let request = request.header("host", "localhost").body(Empty::<Bytes>::new())?;
    Ok((sender.send_request(request).await.context("its answer is not HTTP")?, driver))
}

pub async fn post(endpoint: &Endpoint, path: &str) -> Result<()> {
    #[derive(serde::Deserialize)]
    struct Complaint {
        message: String,
    }
    let (response, _driver) = send(connect(endpoint).await?, Request::post(path)).await?;
    let status = response.status();
    if status.is_success() {
        return Ok(());
    }
    let body = Limited::new(response.into_body(), MAX_REPLY_BYTES).collect().await.map(Collected::to_bytes);
    let complaint = serde_json::from_slice::<Complaint>(&body.unwrap_or_default());
    Err(complaint.map_or(anyhow!("it answers with status {status}"), |it| {
        anyhow!(text::plain(&it.message).into_owned())
    }))
}

/// A gRPC call that the server refused.
#[derive(Debug)]
pub struct Status {
    pub code: u32,
    message: String,
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "it answers with gRPC status {}: {}", self.code, self.message)
    }
}

impl std::error::Error for Status {}

/// `None` in place of the refusal with this code.
pub fn unless<T>(code: u32, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.downcast_ref::<Status>().is_some_and(|status| status.code == code) => Ok(None),
        result => result.map(Some),
    }
}

pub struct Grpc {
    sender: http2::SendRequest<Full<Bytes>>,
    _driver: JoinSet<hyper::Result<()>>,
}

impl Grpc {
    pub async fn connect(endpoint: &Endpoint) -> Result<Self> {
        let (sender, connection) =
            http2::handshake(TokioExecutor::new(), TokioIo::new(connect(endpoint).await?)).await?;
        let mut driver = JoinSet::new();
        driver.spawn(connection);
        Ok(Self { sender, _driver: driver })
    }

    /// `namespace` is containerd's.
    pub async fn call<Reply: prost::Message + Default>(
        &mut self,
        method: &str,
        namespace: Option<&str>,
        message: impl prost::Message,
    ) -> Result<Reply> {
        let frame =
            [&[0][..], &(message.encoded_len() as u32).to_be_bytes(), &message.encode_to_vec()].concat();
        let mut request = Request::post(format!("http://localhost/{method}"))
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        if let Some(namespace) = namespace {
            request = request.header("containerd-namespace", namespace);
        }
        self.sender.ready().await.context("its answer is not gRPC")?;
        let response = self
            .sender
            .send_request(request.body(Full::from(frame))?)
            .await
            .context("its answer is not gRPC")?;
        let headers = response.headers().clone();
        let body = collect(response).await?;
        // A refusal comes with no body, and then the status is among the headers.
        let field = |name: &str| Some(text::name(body.trailers().unwrap_or(&headers).get(name)?.as_bytes()));
        let code = field("grpc-status")
            .and_then(|code| code.parse().ok())
            .context("its answer has no gRPC status")?;
        ensure!(code == 0, Status { code, message: field("grpc-message").unwrap_or_default() });
        decode(&body.to_bytes())
    }
}

pub fn decode<Reply: prost::Message + Default>(frame: &[u8]) -> Result<Reply> {
    let (header, message) = frame.split_first_chunk::<5>().context("its answer is empty")?;
    let [compressed, length @ ..] = *header;
    ensure!(
        compressed == 0 && u32::from_be_bytes(length) as usize == message.len(),
        "its answer is not one whole message"
    );
    Reply::decode(message).context("its answer cannot be read")
}
