//! Every destination for alerts.

use std::sync::Arc;

use crate::notify::alerts::sink::Sink;
use crate::notify::alerts::webhook::{Webhook, WebhookUrl};
use crate::settings::Settings;
use crate::sources::host::HOST;

pub fn sinks(settings: &Settings) -> Vec<Arc<dyn Sink>> {
    let read_host_file = |path: &str| HOST.read(path, 8 << 20).ok();
    let webhook = |url: &WebhookUrl| Webhook {
        url: url.clone(),
        wants_leaks: settings.webhooks.contains(url),
        wants_broken: settings.broken_webhooks.contains(url),
        headers_file: settings.headers_file.clone(),
        read_host_file,
    };
    settings.webhooks.iter().chain(&settings.broken_webhooks).map(|url| Arc::new(webhook(url)) as _).collect()
}
