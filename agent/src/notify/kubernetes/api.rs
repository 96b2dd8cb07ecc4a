//! The Kubernetes API server, with the pod's service account. Each call blocks, and keeps nothing.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use ureq::http::{Method, Request, StatusCode};
use ureq::tls::{PemItem, RootCerts, TlsConfig};

use crate::model::{Pod, Port, Problem, Protocol, text};

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: u64 = 64 << 20;
const MAX_PODS: usize = 4096;

/// One write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiWrite {
    /// Otherwise it creates.
    pub is_patch: bool,
    pub path: String,
    pub body: String,
}

#[derive(Debug)]
pub struct Failure {
    /// `None` if no answer came.
    pub status: Option<u16>,
    pub retry_after: Duration,
    pub problem: Problem,
}

fn unanswered(cause: impl std::fmt::Display, fix: &str) -> Failure {
    Failure { status: None, retry_after: Duration::ZERO, problem: Problem::new(cause.to_string(), fix) }
}

fn call(method: Method, path: &str, content_type: &str, body: &str) -> Result<ureq::Body, Failure> {
    const IN_A_POD: &str = "run the agent from the chart, with events.enabled";
    let variable =
        |name: &str| std::env::var(name).map_err(|_| unanswered(format_args!("{name} is not set"), IN_A_POD));
    let (address, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
    let address = if address.contains(':') { format!("[{address}]") } else { address };
    // kubelet replaces the token every hour.
    let file = |name: &str| {
        std::fs::read_to_string(format!("{ACCOUNT}/{name}"))
            .map_err(|error| unanswered(format_args!("cannot read {ACCOUNT}/{name}: {error}"), IN_A_POD))
    };
    let (token, authority) = (file("token")?, file("ca.crt")?);
    let roots = ureq::tls::parse_pem(authority.as_bytes()).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    });
    #[expect(deprecated, reason = "it lacks post-quantum key exchange, but aws-lc takes minutes to build")]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().root_certs(RootCerts::new_with_certs(&Vec::from_iter(roots)));
    let client: ureq::Agent = (ureq::Agent::config_builder().proxy(None).max_redirects(0))
        .timeout_global(Some(TIMEOUT))
        .http_status_as_error(false)
        .user_agent(concat!("portleak/", env!("CARGO_PKG_VERSION")))
        .tls_config(tls.unversioned_rustls_crypto_provider(crypto).build())
        .build()
        .into();
    let request = (Request::builder().method(method).uri(format!("https://{address}:{port}{path}")))
        .header("Authorization", format!("Bearer {}", token.trim()))
        .header("Content-Type", content_type)
        .body(body);
    let unreachable = |error: ureq::Error| {
        unanswered(
            format_args!("the API server at {address}:{port} does not answer: {error}"),
            "check the way to it from this node",
        )
    };
    let answer = client.run(request.map_err(|error| unreachable(error.into()))?).map_err(unreachable)?;
    if answer.status().is_success() { Ok(answer.into_body()) } else { Err(refusal(answer)) }
}

fn refusal(mut answer: ureq::http::Response<ureq::Body>) -> Failure {
    #[derive(Deserialize)]
    struct Status {
        message: String,
    }
    let status = answer.status();
    let seconds = answer.headers().get("Retry-After").and_then(|value| value.to_str().ok()?.parse().ok());
    let body = answer.body_mut().with_config().limit(64 << 10).read_to_vec().unwrap_or_default();
    let said =
        serde_json::from_slice(&body).map(|it: Status| format!(": {}", text::name(it.message.as_bytes())));
    let fix = match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            "check the agent's service account and its ClusterRole"
        }
        _ => "check the API server's health",
    };
    Failure {
        status: Some(status.as_u16()),
        retry_after: Duration::from_secs(seconds.unwrap_or(0)),
        problem: Problem::new(format!("the API server answers {status}{}", said.unwrap_or_default()), fix),
    }
}

pub fn write(ApiWrite { is_patch, path, body }: &ApiWrite) -> Result<(), Failure> {
    match is_patch {
        true => call(Method::PATCH, path, "application/strategic-merge-patch+json", body),
        false => call(Method::POST, path, "application/json", body),
    }
    .map(drop)
}

/// The answer comes from the API server's cache, which has an index by node.
pub fn pods_on(node: &str) -> Result<Vec<Pod>, Failure> {
    let path = format!("/api/v1/pods?resourceVersion=0&fieldSelector=spec.nodeName%3D{node}");
    let body = call(Method::GET, &path, "application/json", "")?
        .into_with_config()
        .limit(MAX_ANSWER_BYTES)
        .read_to_vec();
    let unread = |error: &dyn std::fmt::Display| {
        unanswered(format_args!("cannot read the list of pods: {error}"), "check the API server's health")
    };
    parse_pods(&body.map_err(|error| unread(&error))?).map_err(|_| unread(&"it has another form"))
}

#[derive(Deserialize)]
struct List {
    items: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    metadata: Metadata,
    spec: Spec,
    status: Phase,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: String,
    uid: String,
    deletion_timestamp: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    containers: Vec<Container>,
    #[serde(default)]
    init_containers: Vec<Container>,
}

#[derive(Deserialize)]
struct Phase {
    phase: Option<String>,
}

#[derive(Deserialize)]
struct Container {
    #[serde(default)]
    ports: Vec<ContainerPort>,
}

#[derive(Deserialize)]
struct ContainerPort {
    #[serde(rename = "hostPort")]
    number: Option<u16>,
    #[serde(rename = "hostIP")]
    address: Option<String>,
    protocol: Option<String>,
}

fn parse_pods(json: &[u8]) -> serde_json::Result<Vec<Pod>> {
    let host_port = |ContainerPort { number, address, protocol }| {
        let port =
            Port { number: number?, protocol: Protocol::from_name(protocol.as_deref().unwrap_or("TCP"))? };
        Some((port, address.and_then(|it| it.parse().ok()).unwrap_or(IpAddr::V4(Ipv4Addr::UNSPECIFIED))))
    };
    let describe = |Item { metadata, spec, status }| {
        let Metadata { name, namespace, uid, deletion_timestamp } = metadata;
        let is_over =
            deletion_timestamp.is_some() || matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        let ports =
            spec.containers.into_iter().chain(spec.init_containers).flat_map(|container| container.ports);
        (!is_over).then(|| Pod { namespace, name, uid, host_ports: ports.filter_map(host_port).collect() })
    };
    Ok(serde_json::from_slice::<List>(json)?.items.into_iter().filter_map(describe).take(MAX_PODS).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_pods_that_still_want_their_ports_are_listed() {
        let pod = |name: &str, phase: &str, deleted: Option<&str>| {
            let ports = json!([{"hostPort": 53, "protocol": "UDP", "hostIP": "10.0.0.1"}, {"containerPort": 80}, {"hostPort": 9, "protocol": "SCTP"}]);
            let metadata =
                json!({"name": name, "namespace": "shop", "uid": "u", "deletionTimestamp": deleted});
            json!({"metadata": metadata, "spec": {"containers": [{"ports": ports}, {}]}, "status": {"phase": phase}})
        };
        let items = [
            pod("stuck", "Pending", None),
            pod("done", "Succeeded", None),
            pod("going", "Running", Some("now")),
        ];
        let pods = parse_pods(json!({"items": items}).to_string().as_bytes()).unwrap();
        let [Pod { name, host_ports, .. }] = &pods[..] else { panic!("{pods:?}") };
        assert_eq!(format!("{name} {} {}", host_ports[0].0, host_ports[0].1), "stuck 53/udp 10.0.0.1");
        assert_eq!(host_ports.len(), 1);
    }
}
