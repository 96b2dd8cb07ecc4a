//! Posts each announcement as JSON.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig};

use super::announcer::Announcement;
use super::sink::{Failure, Sink};

const TIMEOUT: Duration = Duration::from_secs(10);

pub type ReadHostFile = fn(&str) -> Option<Vec<u8>>;

pub struct Webhook {
    pub url: WebhookUrl,
    pub read_host_file: ReadHostFile,
}

impl Sink for Webhook {
    fn kind(&self) -> &'static str {
        "webhook"
    }

    fn label(&self) -> String {
        self.url.to_string()
    }

    fn identity(&self) -> String {
        self.url.0.to_string()
    }

    fn body(&self, announcement: &Announcement) -> Option<String> {
        serde_json::to_string(announcement).ok()
    }

    fn deliver(&self, body: &str) -> Result<(), Failure> {
        let request =
            client(&self.url, self.read_host_file).post(&self.url.0).content_type("application/json");
        let answer =
            request.send(body).map_err(|error| Failure { why: error.to_string(), is_rejection: false })?;
        let is_rejection = matches!(answer.status().as_u16(), 400 | 413 | 415 | 422);
        answer
            .status()
            .is_success()
            .then_some(())
            .ok_or_else(|| Failure { why: format!("it answers {}", answer.status()), is_rejection })
    }
}

/// Its path and its user part are often a secret, so it is shown without them.
#[derive(Clone, PartialEq, Eq)]
pub struct WebhookUrl(pub hyper::Uri);

impl fmt::Display for WebhookUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.0.authority().and_then(|authority| authority.as_str().rsplit('@').next());
        let rest =
            if self.0.path_and_query().is_some_and(|rest| rest.as_str().len() > 1) { "..." } else { "" };
        write!(f, "{}://{}/{rest}", self.0.scheme_str().unwrap_or_default(), host.unwrap_or_default())
    }
}

impl fmt::Debug for WebhookUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Made for each call: calls are rare, and the certificates are not worth keeping in memory.
fn client(url: &WebhookUrl, read_host_file: ReadHostFile) -> ureq::Agent {
    let roots =
        if url.0.scheme_str() == Some("https") { trusted_roots(read_host_file) } else { RootCerts::WebPki };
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
fn trusted_roots(read_host_file: ReadHostFile) -> RootCerts {
    let own = rustls_native_certs::load_native_certs().certs;
    let mut certificates: Vec<Certificate> =
        own.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    if certificates.is_empty() {
        let bundles = [
            "/etc/ssl/certs/ca-certificates.crt",
            "/etc/pki/tls/certs/ca-bundle.crt",
            "/etc/ssl/ca-bundle.pem",
        ];
        let bundle = bundles.into_iter().find_map(read_host_file).unwrap_or_default();
        for item in ureq::tls::parse_pem(&bundle).map_while(Result::ok) {
            if let PemItem::Certificate(certificate) = item {
                certificates.push(certificate);
            }
        }
    }
    if certificates.is_empty() { RootCerts::WebPki } else { RootCerts::new_with_certs(&certificates) }
}
