//! `/metrics`, `/healthz` and `/readyz`, and nothing else.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, anyhow};
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{mpsc, oneshot};

use super::connection_limit::ConnectionLimit;
use super::metrics;

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 * 1024;
/// For a whole connection, which serves one request.
const PATIENCE: Duration = Duration::from_secs(5);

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

pub async fn serve(listener: TcpListener, agent: mpsc::Sender<PageRequest>) {
    let mut limit = ConnectionLimit::new(MAX_CONNECTIONS);
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let agent = agent.clone();
                let service = service_fn(move |request| respond(request, agent.clone()));
                let mut server = http1::Builder::new();
                let connection = server
                    .keep_alive(false)
                    .half_close(true)
                    .max_buf_size(MAX_REQUEST_BYTES)
                    .serve_connection(TokioIo::new(stream), service);
                limit.admit(PATIENCE, async { drop(connection.await) }).await;
            }
            Err(error) => ConnectionLimit::pause_after(&error).await,
        }
    }
}

async fn respond(
    request: Request<Incoming>,
    agent: mpsc::Sender<PageRequest>,
) -> Result<Response<Full<Bytes>>, Infallible> {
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
    let content_type = if page == Some(Page::Metrics) && status.is_success() {
        metrics::CONTENT_TYPE
    } else {
        "text/plain; charset=utf-8"
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(hyper::header::CONTENT_TYPE, hyper::header::HeaderValue::from_static(content_type));
    Ok(response)
}
