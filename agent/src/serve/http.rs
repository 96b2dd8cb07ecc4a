//! `/metrics`, `/healthz` and `/readyz`, and with a read key the questions of `kubectl portleak`.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, anyhow};
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use portleak_contract::sealed::ROUTE;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{mpsc, oneshot};

use super::connection_limit::ConnectionLimit;
use super::metrics;
use super::remote::Remote;

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 * 1024;
/// For a whole connection, which serves one request.
const PATIENCE: Duration = Duration::from_secs(5);
const PATIENCE_WITH_A_COMMAND: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Page {
    Metrics,
    Health,
    Readiness,
}

/// The agent's loop answers each request, so an answer shows that it is alive. `Err` is a 503.
pub struct PageRequest {
    pub page: Page,
    pub reply: oneshot::Sender<Result<String, &'static str>>,
}

pub fn bind(address: SocketAddr) -> Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(1024)
    };
    listen().map_err(|error: std::io::Error| match error.kind() {
        std::io::ErrorKind::AddrInUse => anyhow!(
            "cannot serve metrics on {address}: the address is already in use; choose another with --listen, or see who has it with `portleak why {}`",
            address.port()
        ),
        _ => anyhow!("cannot serve metrics on {address}: {error}; give --listen an address of this host"),
    })
}

pub async fn serve(listener: TcpListener, agent: mpsc::Sender<PageRequest>, remote: Option<Arc<Remote>>) {
    let mut limit = ConnectionLimit::new(MAX_CONNECTIONS);
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let (agent, remote, has_key) = (agent.clone(), remote.clone(), Arc::<AtomicBool>::default());
                let timeout = time_out_unless(has_key.clone());
                let shown = has_key.clone();
                let service =
                    service_fn(move |request| respond(request, agent.clone(), remote.clone(), shown.clone()));
                let mut server = http1::Builder::new();
                let connection = server
                    .keep_alive(false)
                    .half_close(true)
                    .max_buf_size(MAX_REQUEST_BYTES)
                    .serve_connection(TokioIo::new(stream), service);
                let served = async {
                    tokio::select! {
                        _ = connection => {}
                        () = timeout => {}
                    }
                };
                limit.admit_sparing(has_key, PATIENCE_WITH_A_COMMAND, served).await;
            }
            Err(error) => ConnectionLimit::pause_after(&error).await,
        }
    }
}

async fn time_out_unless(has_key: Arc<AtomicBool>) {
    tokio::time::sleep(PATIENCE).await;
    if has_key.load(Ordering::Relaxed) {
        std::future::pending().await
    }
}

const TEXT: &str = "text/plain; charset=utf-8";

fn response(status: StatusCode, content_type: &'static str, body: Vec<u8>) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(hyper::header::CONTENT_TYPE, hyper::header::HeaderValue::from_static(content_type));
    response
}

async fn respond(
    request: Request<Incoming>,
    agent: mpsc::Sender<PageRequest>,
    remote: Option<Arc<Remote>>,
    has_key: Arc<AtomicBool>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    if let Some((remote, question)) = remote.zip(request.uri().path().strip_prefix(ROUTE)) {
        let answer = async {
            let accepted = remote.accept(question).await?;
            has_key.store(true, Ordering::Relaxed);
            remote.answer(accepted).await
        };
        return Ok(match answer.await {
            Ok(sealed) => response(StatusCode::OK, "application/octet-stream", sealed),
            Err((status, why)) => response(status, TEXT, format!("{why}\n").into()),
        });
    }
    let page = match request.uri().path() {
        "/metrics" => Some(Page::Metrics),
        "/healthz" => Some(Page::Health),
        "/readyz" => Some(Page::Readiness),
        _ => None,
    };
    let (status, body) = match page {
        None => (StatusCode::NOT_FOUND, "portleak serves /metrics, /healthz and /readyz\n".to_owned()),
        Some(_) if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".to_owned())
        }
        Some(page) => {
            let (reply, answer) = oneshot::channel();
            let _ = agent.send(PageRequest { page, reply }).await;
            match answer.await.unwrap_or(Err("the agent is stopping")) {
                Ok(body) => (StatusCode::OK, body),
                Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
            }
        }
    };
    let is_metrics = page == Some(Page::Metrics) && status.is_success();
    Ok(response(status, if is_metrics { metrics::CONTENT_TYPE } else { TEXT }, body.into()))
}
