//! Posts JSON to a URL, in portleak's own format or in a service's.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hyper::header::{DATE, RETRY_AFTER};
use hyper::{HeaderMap, StatusCode};
use ipnet::IpNet;
use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig};

use super::formats::Format;
use super::headers;
use super::sink::{Bulletin, Failure, Sink};
use crate::model::About;

const TIMEOUT: Duration = Duration::from_secs(10);

pub type ReadHostFile = fn(&str) -> Option<Vec<u8>>;

pub struct Webhook {
    pub url: WebhookUrl,
    pub wants_leaks: bool,
    pub wants_broken: bool,
    /// It is read for each call, so a new token needs no restart.
    pub headers_file: Option<PathBuf>,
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
        let WebhookUrl { uri, format } = &self.url;
        if *format == Format::Json { uri.to_string() } else { format!("{format:?} {uri}") }
    }

    fn bodies(&self, bulletin: &Bulletin) -> Vec<String> {
        let wants = |is_broken: bool| if is_broken { self.wants_broken } else { self.wants_leaks };
        let messages = match self.url.format {
            Format::Json => {
                let wanted =
                    bulletin.announcements.iter().filter(|it| wants(matches!(it.about, About::Broken(_))));
                return wanted.filter_map(|announcement| serde_json::to_string(announcement).ok()).collect();
            }
            // An incident that is left out could never be resolved.
            Format::PagerDuty => &bulletin.messages,
            _ => &bulletin.chat,
        };
        let wanted = messages.iter().filter(|message| wants(message.is_about_broken));
        wanted.filter_map(|message| Some(self.url.format.body(message)?.to_string())).collect()
    }

    fn deliver(&self, body: &str) -> Result<(), Failure> {
        let failure = |why: String| Failure { why, ..Failure::default() };
        let (uri, body) = match self.url.routing_key() {
            Some(key) => {
                let mut event: serde_json::Value = serde_json::from_str(body).unwrap_or_default();
                event.as_object_mut().map(|fields| fields.insert("routing_key".to_owned(), key.into()));
                (self.url.uri.to_string().replacen(&format!("{key}@"), "", 1), event.to_string())
            }
            None => (self.url.uri.to_string(), body.to_owned()),
        };
        let mut request = client(&self.url, self.read_host_file).post(uri).content_type("application/json");
        let headers = self.headers_file.as_deref().map(headers::read).transpose().map_err(failure)?;
        for (section, name, value) in headers.into_iter().flatten() {
            // A token for one's own receiver is not for a chat service to see.
            if section.map_or(self.url.format == Format::Json, |section| section.is_for(&self.url.uri)) {
                request = request.header(name, value);
            }
        }
        let answer = request.send(body).map_err(|error| failure(error.to_string()))?;
        if answer.status().is_success() { Ok(()) } else { Err(refusal(answer.status(), answer.headers())) }
    }
}

fn refusal(status: StatusCode, headers: &HeaderMap) -> Failure {
    let may_pass = [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_EARLY, StatusCode::TOO_MANY_REQUESTS];
    let retry_after = retry_after(headers).unwrap_or_default();
    let wish =
        (!retry_after.is_zero()).then(|| format!(", and asks for a pause of {} s", retry_after.as_secs()));
    Failure {
        why: format!("it answers {status}{}", wish.unwrap_or_default()),
        is_rejection: status.is_client_error() && !may_pass.contains(&status),
        retry_after,
    }
}

/// Seconds, or a date by the receiver's clock.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let seconds = text(RETRY_AFTER)?.parse().ok().map(Duration::from_secs);
    seconds.or_else(|| date(RETRY_AFTER)?.duration_since(date(DATE).unwrap_or_else(SystemTime::now)).ok())
}

/// ureq matches only names in `NO_PROXY`, and in a cluster it lists networks.
fn is_in_no_proxy_network(url: &WebhookUrl, no_proxy: &str) -> bool {
    let Ok(address) = url.uri.host().unwrap_or_default().trim_matches(['[', ']']).parse::<IpAddr>() else {
        return false;
    };
    no_proxy.split(',').map(str::trim).any(|entry| {
        entry.parse() == Ok(address) || entry.parse::<IpNet>().is_ok_and(|network| network.contains(&address))
    })
}

/// Its path and its user part are often a secret, so it is shown without them.
#[derive(Clone, PartialEq, Eq)]
pub struct WebhookUrl {
    pub uri: hyper::Uri,
    pub format: Format,
}

impl WebhookUrl {
    /// PagerDuty's is written as the URL's user.
    pub fn routing_key(&self) -> Option<&str> {
        let (user, _) = self.uri.authority()?.as_str().rsplit_once('@')?;
        (self.format == Format::PagerDuty && !user.is_empty()).then_some(user)
    }
}

impl fmt::Display for WebhookUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.uri.authority().and_then(|authority| authority.as_str().rsplit('@').next());
        let rest =
            if self.uri.path_and_query().is_some_and(|rest| rest.as_str().len() > 1) { "..." } else { "" };
        for (name, _) in Format::NAMED.iter().filter(|(_, own)| *own == self.format && *own != Format::Json) {
            write!(f, "{name}=")?;
        }
        write!(f, "{}://{}/{rest}", self.uri.scheme_str().unwrap_or_default(), host.unwrap_or_default())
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
        if url.uri.scheme_str() == Some("https") { trusted_roots(read_host_file) } else { RootCerts::WebPki };
    #[expect(deprecated, reason = "it lacks post-quantum key exchange, but aws-lc takes minutes to build")]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().root_certs(roots).unversioned_rustls_crypto_provider(crypto);
    let mut no_proxy = ["NO_PROXY", "no_proxy"].into_iter().filter_map(|name| std::env::var(name).ok());
    let is_direct = no_proxy.any(|list| is_in_no_proxy_network(url, &list));
    ureq::Agent::config_builder()
        .proxy(ureq::Proxy::try_from_env().filter(|_| !is_direct))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_says_whether_and_when_to_try_again() {
        const NOON: &str = "Sun, 01 Mar 2026 12:00:00 GMT";
        for (status, wish, is_rejection, seconds) in [
            (429, "120", false, 120),
            (503, "Sun, 01 Mar 2026 12:01:30 GMT", false, 90),
            (429, "Sun, 01 Mar 2026 11:00:00 GMT", false, 0),
            (408, "-1", false, 0),
            (404, "soon", true, 0),
            (401, "", true, 0),
        ] {
            let headers =
                [(RETRY_AFTER, wish), (DATE, NOON)].map(|(name, value)| (name, value.parse().unwrap()));
            let failure = refusal(status.try_into().unwrap(), &headers.into_iter().collect());
            assert_eq!(
                (failure.is_rejection, failure.retry_after.as_secs()),
                (is_rejection, seconds),
                "{status}"
            );
        }
    }

    #[test]
    fn no_proxy_may_list_networks() {
        let is_direct = |url: &str| {
            is_in_no_proxy_network(
                &WebhookUrl { uri: url.parse().unwrap(), format: Format::Json },
                "x/y,.svc, 10.0.0.0/8, 192.0.2.1,fd00::/8",
            )
        };
        assert!(
            ["http://10.1.2.3:9093/", "http://192.0.2.1", "https://[fd00::1]/"].into_iter().all(is_direct)
        );
        assert!(!["http://11.0.0.1/", "http://[fe80::1]/", "http://10.example/"].into_iter().any(is_direct));
    }
}
