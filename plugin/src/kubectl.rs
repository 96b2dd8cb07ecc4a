//! Runs kubectl with the user's own settings.

use std::io::{Read, Write};
use std::process::{Command, Output, Stdio};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::args::Options;

const CANNOT_RUN: &str = "cannot run kubectl; put it on the PATH";
const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub struct Kubectl {
    flags: Vec<String>,
    /// Kept here, since with a flag for it kubectl no longer turns to a pod's service account.
    time_limit: Duration,
    /// The API server's URL, split before its path, if it has one.
    gateway: OnceLock<Option<(String, String)>>,
    _kubeconfig: Option<NamedTempFile>,
}

impl Kubectl {
    pub fn new(options: &Options) -> Result<Self> {
        let flags =
            [("context", &options.context), ("kubeconfig", &options.kubeconfig), ("as", &options.user)];
        let flags =
            flags.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value.as_ref()?)));
        let mut kubectl = Self {
            flags: flags.collect(),
            time_limit: Some(options.request_timeout).filter(|it| !it.is_zero()).unwrap_or(Duration::MAX),
            gateway: OnceLock::new(),
            _kubeconfig: None,
        };
        // `--as` also keeps kubectl from the service account.
        if options.user.is_some()
            && let Some(server) = server_of_this_pod()
            && kubectl.server().is_none()
        {
            let file =
                kubeconfig_for(&server).context("cannot write the kubeconfig that --as needs in a pod")?;
            kubectl.flags.push(format!("--kubeconfig={}", file.path().display()));
            kubectl._kubeconfig = Some(file);
        }
        Ok(kubectl)
    }

    fn command(&self, words: &[&str]) -> Command {
        let mut kubectl = Command::new(std::env::var_os("KUBECTL_PATH").unwrap_or("kubectl".into()));
        kubectl.args(&self.flags).args(words);
        kubectl
    }

    /// With no time limit.
    pub fn output(&self, words: &[&str]) -> Result<Output> {
        self.command(words).stdin(Stdio::null()).output().context(CANNOT_RUN)
    }

    pub fn read(&self, words: &[&str]) -> Result<Vec<u8>> {
        self.send(words, "")
    }

    /// `input` has to fit a pipe.
    pub fn send(&self, words: &[&str], input: &str) -> Result<Vec<u8>> {
        let mut command = self.command(words);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().context(CANNOT_RUN)?;
        // If it has ended already, its status says why.
        let _ = child.stdin.take().map(|mut pipe| pipe.write_all(input.as_bytes()));
        let (out, err) = (read_aside(child.stdout.take()), read_aside(child.stderr.take()));
        let Ok(out) = out.recv_timeout(self.time_limit) else {
            child.kill()?;
            child.wait()?;
            bail!("no answer came within {}", humantime::format_duration(self.time_limit));
        };
        if !child.wait()?.success() {
            let said = err.recv_timeout(self.time_limit).unwrap_or_default();
            let said = String::from_utf8_lossy(&said);
            bail!("{}", said.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("kubectl has failed"));
        }
        Ok(out)
    }

    pub fn get<T: DeserializeOwned>(&self, words: &[&str]) -> Result<T> {
        self.find(words)?.context("kubectl has printed nothing")
    }

    /// `None` if it prints nothing, as with `--ignore-not-found`.
    pub fn find<T: DeserializeOwned>(&self, words: &[&str]) -> Result<Option<T>> {
        let json = self.read(&[&["get", "--output=json"], words].concat())?;
        let parsed = (!json.is_empty()).then(|| serde_json::from_slice(&json)).transpose();
        parsed.context("kubectl's answer has another form than expected")
    }

    /// Behind Rancher or Lens the server's URL has a path. kubectl keeps that here only from 1.34 on, so it
    /// is moved to where every version does.
    pub fn raw(&self, path: &str) -> Result<Vec<u8>> {
        match self.gateway.get_or_init(|| split_before_path(&self.server()?)) {
            Some((origin, prefix)) => {
                self.read(&["get", "--raw", &format!("{prefix}{path}"), &format!("--server={origin}")])
            }
            None => self.read(&["get", "--raw", path]),
        }
    }

    /// By the kubeconfig.
    fn server(&self) -> Option<String> {
        let url =
            self.read(&["config", "view", "--minify", "--output=jsonpath={.clusters[0].cluster.server}"]);
        String::from_utf8(url.ok()?).ok().filter(|url| !url.is_empty())
    }
}

/// The thread is left behind if a program that kubectl has started keeps the pipe open.
fn read_aside(pipe: Option<impl Read + Send + 'static>) -> mpsc::Receiver<Vec<u8>> {
    let (sender, all) = mpsc::channel();
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        let _ = pipe.map(|mut pipe| pipe.read_to_end(&mut bytes));
        sender.send(bytes)
    });
    all
}

fn split_before_path(url: &str) -> Option<(String, String)> {
    let (scheme, rest) = url.split_once("://")?;
    let (host, path) = rest.trim_end_matches('/').split_once('/')?;
    Some((format!("{scheme}://{host}"), format!("/{path}")))
}

fn server_of_this_pod() -> Option<String> {
    let [host, port] = ["HOST", "PORT"].map(|part| std::env::var(format!("KUBERNETES_SERVICE_{part}")).ok());
    Some(format!("https://{}", std::net::SocketAddr::new(host?.parse().ok()?, port?.parse().ok()?)))
}

fn kubeconfig_for(server: &str) -> Result<NamedTempFile> {
    ensure!(std::fs::exists(format!("{ACCOUNT}/token"))?, "this pod has no token of a service account");
    let namespace = std::fs::read_to_string(format!("{ACCOUNT}/namespace")).unwrap_or_default();
    let cluster = json!({"server": server, "certificate-authority": format!("{ACCOUNT}/ca.crt")});
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "pod", "cluster": cluster}],
        "users": [{"name": "pod", "user": {"tokenFile": format!("{ACCOUNT}/token")}}],
        "contexts": [{"name": "pod", "context": {"cluster": "pod", "user": "pod", "namespace": namespace.trim()}}],
        "current-context": "pod",
    });
    let file = NamedTempFile::new()?;
    serde_json::to_writer(&file, &config)?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_server_with_a_path_is_split() {
        let split = split_before_path("https://[::1]:8443/k8s/clusters/c-1/");
        assert_eq!(split, Some(("https://[::1]:8443".into(), "/k8s/clusters/c-1".into())));
        assert_eq!(split_before_path("https://a.test:6443/"), None);
        assert_eq!(split_before_path("https://a.test"), None);
    }
}
