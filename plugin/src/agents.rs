//! Finds each node's agent, and asks them side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IsTerminal};
use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use portleak_contract::sealed::{Key, Printed, QUESTION, Question, ROUTE, seconds_now};

use crate::args::Options;
use crate::kubectl::Kubectl;
use crate::output::remark;
use crate::pod::{List, Metadata, Pod};
use crate::read_key;

/// Fargate and virtual-kubelet run no DaemonSet, and have no host ports. The chart leaves out the same nodes.
const REAL_NODES: &str =
    "kubernetes.io/os=linux,eks.amazonaws.com/compute-type!=fargate,type!=virtual-kubelet";
/// kubelet looks at a mounted Secret every 60 to 90 seconds.
const TIME_FOR_A_KEY: Duration = Duration::from_secs(120);

pub struct Agents<'a> {
    kubectl: &'a Kubectl,
    /// Every node that is asked about, with its agent if it has one.
    pods: BTreeMap<String, Option<Pod>>,
    keys: BTreeMap<String, Key>,
    parallel: usize,
    /// Asked once an agent could not be reached that way.
    may_name_pods: OnceLock<bool>,
}

impl<'a> Agents<'a> {
    /// Only one namespace is searched, or anyone could pass a pod of theirs off as an agent.
    pub fn find(kubectl: &'a Kubectl, options: &Options, named: Vec<String>) -> Result<Self> {
        let namespace = format!("--namespace={}", options.agent_namespace);
        let on_one = if let [node] = &named[..] {
            format!("--field-selector=spec.nodeName={node}")
        } else {
            "--field-selector=".to_owned()
        };
        let List::<Pod> { items: mut found } =
            kubectl.get(&["pods", &namespace, "--selector=app.kubernetes.io/name=portleak", &on_one])?;
        ensure!(
            !found.is_empty() || named.len() == 1,
            "there is no agent in the namespace {}; give --agent-namespace",
            options.agent_namespace
        );
        let nodes = if named.is_empty() { nodes(kubectl, options, &found)? } else { named };
        let mut pods: BTreeMap<String, Option<Pod>> = nodes.into_iter().map(|node| (node, None)).collect();
        // During an upgrade a node may have two.
        found.sort_by_key(|pod| (pod.status.phase == "Running", pod.metadata.deletion_timestamp.is_none()));
        for pod in found {
            if let Some(place) = pod.spec.node_name.as_ref().and_then(|node| pods.get_mut(node)) {
                *place = Some(pod);
            }
        }
        let mut keys = BTreeMap::new();
        let mut is_new = false;
        for secret in BTreeSet::from_iter(pods.values().flatten().filter_map(Pod::read_key_secret)) {
            let found = read_key::read(kubectl, &options.agent_namespace, secret)?;
            is_new |= found.is_none();
            let key = found.map_or_else(|| read_key::make(kubectl, &options.agent_namespace, secret), Ok)?;
            keys.insert(secret.to_owned(), key);
        }
        let parallel = options.parallel.get().into();
        let agents = Self { kubectl, pods, keys, parallel, may_name_pods: OnceLock::new() };
        if is_new {
            agents.wait_for_new_key();
        }
        Ok(agents)
    }

    fn wait_for_new_key(&self) {
        remark(
            "There was no read key, so one has been made. It takes up to two minutes to reach the agents.",
        );
        let deadline = Instant::now() + TIME_FOR_A_KEY;
        let mut waiting = self.nodes();
        waiting.retain(|node| self.pod_on(node).is_ok());
        while !waiting.is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_secs(5));
            let answers = self.ask_all(&waiting, &["ports".to_owned(), "1".to_owned()]);
            waiting.retain(|node| answers.get(*node).is_some_and(Result::is_err));
        }
    }

    pub fn nodes(&self) -> Vec<&str> {
        self.pods.keys().map(String::as_str).collect()
    }

    fn pod_on(&self, node: &str) -> Result<&Pod> {
        let pod = self.pods.get(node).and_then(Option::as_ref).context("it has no agent")?;
        ensure!(pod.status.phase == "Running", "its agent is {}", pod.status.phase);
        Ok(pod)
    }

    /// Through the API server's proxy, which takes no right to run anything.
    pub fn ask(&self, node: &str, arguments: &[String]) -> Result<Printed> {
        let pod = self.pod_on(node)?;
        let (key, port) =
            (pod.read_key_secret().and_then(|secret| self.keys.get(secret)).zip(pod.metrics_port()))
                .context("its agent takes no questions; upgrade the chart, with plugin.enabled")?;
        let Metadata { name, namespace, generate_name, .. } = &pod.metadata;
        let ask_through = |object: String, address: Option<IpAddr>| {
            let question = Question {
                node: node.to_owned(),
                arguments: arguments.to_vec(),
                asked: seconds_now(),
                address,
            };
            let sealed = key.seal(QUESTION, &question).context("the question cannot be sealed")?;
            let encoded = BASE64_URL_SAFE_NO_PAD.encode(&sealed);
            let answer =
                self.kubectl.raw(&format!("/api/v1/namespaces/{namespace}/{object}/proxy{ROUTE}{encoded}"));
            // kubectl's message may have the whole path, which would make each node's reason another.
            let answer = answer.map_err(|error| anyhow!(error.to_string().replace(&encoded, "")))?;
            key.open(&sealed, answer).context("what has answered is no agent with the read key")
        };
        if self.may_name_pods.get() != Some(&false) {
            let answer = ask_through(format!("pods/{name}:{port}"), None);
            if answer.is_ok() || self.may_name_pods(namespace) {
                return answer;
            }
        }
        // A reader has only the Service. It leads to any agent, which passes the question on.
        ask_through(format!("services/{generate_name}reader:metrics"), pod.status.host_ip)
    }

    fn may_name_pods(&self, namespace: &str) -> bool {
        let question = ["auth", "can-i", "get", "pods", "--subresource=proxy", "--namespace", namespace];
        *self.may_name_pods.get_or_init(|| self.kubectl.read(&question).is_ok())
    }

    /// For what changes something.
    pub fn exec(&self, node: &str, arguments: &[String]) -> Result<Printed> {
        let Metadata { name, namespace, .. } = &self.pod_on(node)?.metadata;
        let start = ["exec", "--namespace", namespace, name, "--container=portleak", "--", "portleak"];
        let output = self
            .kubectl
            .output(&Vec::from_iter(start.into_iter().chain(arguments.iter().map(String::as_str))))?;
        let [out, err] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        ensure!(!out.is_empty(), "{}", err.trim());
        // What kubectl adds only repeats the exit status.
        Ok(Printed { status: output.status.code().unwrap_or(2), out, err: String::new() })
    }

    /// Each node's answer, in the order of their names.
    pub fn ask_all(&self, nodes: &[&str], arguments: &[String]) -> BTreeMap<String, Result<Printed>> {
        in_parallel(nodes, self.parallel, |node| self.ask(node, arguments))
    }
}

fn in_parallel<T: Send>(nodes: &[&str], most: usize, work: impl Fn(&str) -> T + Sync) -> BTreeMap<String, T> {
    let (next, (sender, results)) = (AtomicUsize::new(0), mpsc::channel());
    let progress = |line: &str| {
        if io::stderr().is_terminal() {
            eprint!("\r{line:<40}\r");
        }
    };
    std::thread::scope(|scope| {
        for sender in vec![sender; most.min(nodes.len())] {
            let (next, work) = (&next, &work);
            scope.spawn(move || {
                while let Some(node) = nodes.get(next.fetch_add(1, Ordering::Relaxed)) {
                    let _ = sender.send(((*node).to_owned(), work(node)));
                }
            });
        }
        let count = |done: usize| progress(&format!("Asking the nodes: {done} of {}", nodes.len()));
        count(0);
        let all = results
            .into_iter()
            .zip(1..)
            .inspect(|(_, done)| count(*done))
            .map(|(result, _)| result)
            .collect();
        progress("");
        all
    })
}

fn nodes(kubectl: &Kubectl, options: &Options, agents: &[Pod]) -> Result<Vec<String>> {
    let labels =
        options.selector.iter().fold(format!("--selector={REAL_NODES}"), |all, more| format!("{all},{more}"));
    match kubectl.read(&["get", "nodes", &labels, "--output=jsonpath={.items[*].metadata.name}"]) {
        Ok(names) => {
            let names: Vec<String> =
                String::from_utf8_lossy(&names).split_whitespace().map(str::to_owned).collect();
            ensure!(!names.is_empty(), "no Linux node has those labels");
            Ok(names)
        }
        Err(error) if options.selector.is_none() => {
            remark(&format!(
                "A node without an agent is left out, because the nodes cannot be listed: {error}"
            ));
            Ok(agents.iter().filter_map(|pod| pod.spec.node_name.clone()).collect())
        }
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_node_is_asked_once_and_only_so_many_at_a_time() {
        let names: Vec<String> = (0..40).map(|number| format!("node-{number:02}")).collect();
        let (at_once, together) = (AtomicUsize::new(0), std::sync::Barrier::new(4));
        let results = in_parallel(&Vec::from_iter(names.iter().map(String::as_str)), 4, |_| {
            let now = 1 + at_once.fetch_add(1, Ordering::SeqCst);
            together.wait();
            at_once.fetch_sub(1, Ordering::SeqCst);
            now
        });
        assert!(results.keys().eq(&names));
        assert_eq!(results.values().max(), Some(&4));
        assert!(in_parallel(&[], 4, |_| ()).is_empty());
    }
}
