//! Delivers webhook calls in order. Each receiver has its own queue and thread, so that a slow one
//! holds up neither the agent nor another receiver.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::mpsc::{Receiver, Sender, channel};
use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig};

use crate::model::Health;
use crate::settings::WebhookUrl;
use crate::sources::clock;
use crate::sources::files::HOST;

const MAX_QUEUED_CALLS: usize = 1000;
const MAX_QUEUED_BYTES: usize = 4 << 20;
const TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// A receiver that calls the request itself bad would otherwise block every call behind it.
const TRIES_WHEN_REJECTED: u32 = 5;

/// The bodies not yet delivered, by a digest of the URL.
pub type Outbox = BTreeMap<String, VecDeque<Arc<str>>>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub delivered: u64,
    pub failed: u64,
    pub dropped: u64,
}

enum Outcome {
    Delivered,
    WillRetry(String),
    GivenUp(String),
}

struct Hook {
    url: WebhookUrl,
    /// The first is with the thread while `is_sending`.
    queue: VecDeque<Arc<str>>,
    is_sending: bool,
    to_thread: mpsc::Sender<Arc<str>>,
    last: Result<String, String>,
}

pub struct Webhooks {
    hooks: Vec<Hook>,
    outcomes: Receiver<(usize, Outcome)>,
    pub tally: Tally,
}

fn digest(url: &WebhookUrl) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, url.with_secret().to_string().as_bytes());
    digest.as_ref()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Webhooks {
    pub fn start(urls: &[WebhookUrl], mut outbox: Outbox) -> Result<Self> {
        let (reports, outcomes) = channel(16);
        let mut hooks: Vec<Hook> = Vec::new();
        for url in urls {
            if hooks.iter().any(|hook| hook.url == *url) {
                continue;
            }
            let (to_thread, bodies) = mpsc::channel();
            let (index, own_url, reports) = (hooks.len(), url.clone(), reports.clone());
            let work = move || deliver(index, &own_url, &bodies, &reports);
            std::thread::Builder::new()
                .name("portleak-hook".into())
                .spawn(work)
                .context("cannot start a thread")?;
            let queue = outbox.remove(&digest(url)).unwrap_or_default();
            hooks.push(Hook {
                url: url.clone(),
                queue,
                is_sending: false,
                to_thread,
                last: Ok("no call has been needed yet".into()),
            });
        }
        Ok(Self { hooks, outcomes, tally: Tally::default() })
    }

    /// Nothing leaves before [`Self::send`], so that the caller can first save the outbox.
    pub fn enqueue(&mut self, body: &Arc<str>) {
        for hook in &mut self.hooks {
            hook.queue.push_back(body.clone());
            let mut bytes: usize = hook.queue.iter().map(|body| body.len()).sum();
            while hook.queue.len() > MAX_QUEUED_CALLS || (bytes > MAX_QUEUED_BYTES && hook.queue.len() > 2) {
                bytes -= hook.queue.remove(usize::from(hook.is_sending)).map_or(0, |oldest| oldest.len());
                self.tally.dropped += 1;
            }
        }
    }

    pub fn send(&mut self) {
        for hook in self.hooks.iter_mut().filter(|hook| !hook.is_sending) {
            hook.is_sending =
                hook.queue.front().is_some_and(|body| hook.to_thread.send(body.clone()).is_ok());
        }
    }

    /// Whether a call is out to a receiver that has been answering.
    pub fn expects_answer(&self) -> bool {
        self.hooks.iter().any(|hook| hook.is_sending && hook.last.is_ok())
    }

    /// Waits for an attempt to end, and says whether the outbox has changed. Cancelling it loses nothing.
    pub async fn attempt(&mut self) -> bool {
        let Some((index, outcome)) = self.outcomes.recv().await else { return std::future::pending().await };
        let Some(hook) = self.hooks.get_mut(index) else { return false };
        let is_over = !matches!(outcome, Outcome::WillRetry(_));
        match outcome {
            Outcome::Delivered => {
                self.tally.delivered += 1;
                if hook.last.is_err() {
                    log::info!("the webhook {} works again", hook.url);
                }
                hook.last = Ok(format!("the last call was delivered at {}", clock::moment().rfc3339()));
            }
            Outcome::WillRetry(failure) | Outcome::GivenUp(failure) => {
                self.tally.failed += 1;
                self.tally.dropped += u64::from(is_over);
                if hook.last.is_ok() || is_over {
                    log::warn!(
                        "the webhook {} fails: {failure}; the call is {}",
                        hook.url,
                        if is_over { "dropped" } else { "kept for retries" }
                    );
                }
                hook.last = Err(failure);
            }
        }
        if is_over {
            hook.queue.pop_front();
            hook.is_sending = false;
        }
        is_over
    }

    pub fn outbox(&self) -> Outbox {
        self.hooks
            .iter()
            .filter(|hook| !hook.queue.is_empty())
            .map(|hook| (digest(&hook.url), hook.queue.clone()))
            .collect()
    }

    pub fn health(&self) -> impl Iterator<Item = Health> {
        self.hooks.iter().map(|Hook { url, last, queue, .. }| {
            let failing = |failure| {
                format!("{url}: {failure}, with {} waiting; check the URL and the receiver", queue.len())
            };
            Health::new("webhook", last.as_ref().map(|detail| format!("{url}: {detail}")).map_err(failing))
        })
    }
}

fn deliver(
    index: usize,
    url: &WebhookUrl,
    bodies: &mpsc::Receiver<Arc<str>>,
    reports: &Sender<(usize, Outcome)>,
) {
    for body in bodies {
        let client = client(url);
        for tries in 1u32.. {
            let outcome =
                match client.post(url.with_secret()).content_type("application/json").send(body.as_bytes()) {
                    Ok(response) if response.status().is_success() => Outcome::Delivered,
                    Ok(response) => {
                        let failure = format!("it answers {}", response.status());
                        let is_rejected = matches!(response.status().as_u16(), 400 | 413 | 415 | 422);
                        if is_rejected && tries >= TRIES_WHEN_REJECTED {
                            Outcome::GivenUp(failure)
                        } else {
                            Outcome::WillRetry(failure)
                        }
                    }
                    Err(error) => Outcome::WillRetry(error.to_string()),
                };
            let will_retry = matches!(outcome, Outcome::WillRetry(_));
            if reports.blocking_send((index, outcome)).is_err() || !will_retry {
                break;
            }
            std::thread::sleep(LONGEST_PAUSE.min(FIRST_PAUSE * (1 << (tries - 1).min(8))));
        }
    }
}

/// Made for each call: calls are rare, and the certificates are not worth keeping in memory.
fn client(url: &WebhookUrl) -> ureq::Agent {
    let roots =
        if url.with_secret().scheme_str() == Some("https") { trusted_roots() } else { RootCerts::WebPki };
    #[expect(deprecated, reason = "it lacks post-quantum key exchange, but aws-lc takes minutes to build")]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().root_certs(roots).unversioned_rustls_crypto_provider(crypto);
    ureq::Agent::config_builder()
        .timeout_global(Some(TIMEOUT))
        .http_status_as_error(false)
        // A redirect would turn the POST into a GET, which then looks like a delivery.
        .max_redirects(0)
        .user_agent(concat!("portleak/", env!("CARGO_PKG_VERSION")))
        .tls_config(tls.build())
        .build()
        .into()
}

/// The system's, or from an image that has none the host's, or else Mozilla's list that is built in.
fn trusted_roots() -> RootCerts {
    let own = rustls_native_certs::load_native_certs().certs;
    let mut certificates: Vec<Certificate> =
        own.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    if certificates.is_empty() {
        let bundles = [
            "/etc/ssl/certs/ca-certificates.crt",
            "/etc/pki/tls/certs/ca-bundle.crt",
            "/etc/ssl/ca-bundle.pem",
        ];
        let bundle = bundles.into_iter().find_map(|path| HOST.read(path, 8 << 20).ok()).unwrap_or_default();
        for item in ureq::tls::parse_pem(&bundle).map_while(Result::ok) {
            if let PemItem::Certificate(certificate) = item {
                certificates.push(certificate);
            }
        }
    }
    if certificates.is_empty() { RootCerts::WebPki } else { RootCerts::new_with_certs(&certificates) }
}
