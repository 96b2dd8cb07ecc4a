//! Hands a question on to the agent that it is for. A reader may use only the agents' Service, which leads
//! to any one of them: the right to name a pod would open every port of its node.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, anyhow};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use portleak_contract::sealed::ROUTE;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::Refusal;

const TIME_TO_CONNECT: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: usize = 16 << 20;
const TIME_TO_READ: Duration = Duration::from_secs(10);
/// Many may wait for an agent, but only so many answers are read into memory at once.
static READERS: Semaphore = Semaphore::const_new(2);

/// The other side may be no agent, so none of its words go into a refusal.
pub async fn ask(agent: SocketAddr, question: &str) -> Result<Vec<u8>, Refusal> {
    match get(agent, question).await {
        Ok((StatusCode::OK, answer)) => Ok(answer),
        Ok((StatusCode::FORBIDDEN, _)) => Err((
            StatusCode::FORBIDDEN,
            "its agent refuses the question; it may have another read key, or its clock may be wrong",
        )),
        _ => Err((
            StatusCode::BAD_GATEWAY,
            "its agent gives no answer to the agent that passes the question on",
        )),
    }
}

async fn get(agent: SocketAddr, question: &str) -> Result<(StatusCode, Vec<u8>)> {
    let stream = timeout(TIME_TO_CONNECT, TcpStream::connect(agent)).await??;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    // Dropping the set closes the connection, also when the asker's time runs out.
    let mut driver = JoinSet::new();
    driver.spawn(connection);
    let request = Request::get(format!("{ROUTE}{question}")).header("host", agent.to_string());
    let (head, body) = sender.send_request(request.body(Empty::<Bytes>::new())?).await?.into_parts();
    let _turn = READERS.acquire().await?;
    let body = timeout(TIME_TO_READ, Limited::new(body, MAX_ANSWER_BYTES).collect()).await?;
    let body = body.map_err(|error| anyhow!(error))?;
    Ok((head.status, body.to_bytes().into()))
}
