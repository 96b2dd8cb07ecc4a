//! The Secret with the key that questions are sealed with.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use portleak_contract::sealed::{Key, random_secret};
use serde::Deserialize;
use serde_json::json;

use crate::kubectl::Kubectl;

#[derive(Deserialize)]
struct Secret {
    #[serde(default)]
    data: BTreeMap<String, String>,
}

/// `None` if there is no such Secret.
pub fn read(kubectl: &Kubectl, namespace: &str, name: &str) -> Result<Option<Key>> {
    let found =
        kubectl.find(&["secret", "--namespace", namespace, name, "--ignore-not-found"]).map_err(|error| {
            anyhow!("cannot get the read key: {error}; have yourself added to the chart's plugin.readers")
        })?;
    let Some(Secret { data }) = found else { return Ok(None) };
    let key = data.get("key").and_then(|encoded| Key::new(&BASE64_STANDARD.decode(encoded).ok()?));
    key.map(Some).with_context(|| {
        format!("the Secret {name} has no `key` of 32 characters or more; delete it, and run this again")
    })
}

/// A chart that is rendered without a cluster has no key, since each rendering would draw another.
pub fn make(kubectl: &Kubectl, namespace: &str, name: &str) -> Result<Key> {
    let secret = random_secret().context("this system gives no random numbers")?;
    let metadata = json!({"namespace": namespace, "name": name});
    let object =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"key": secret}});
    kubectl.send(&["create", "--validate=false", "--filename=-"], &object.to_string()).map_err(|error| {
        anyhow!(
            "there is no read key yet, and it cannot be made: {error}; have an administrator run `kubectl portleak scan` once"
        )
    })?;
    Key::new(secret.as_bytes()).context("the new key is too short")
}
