//! Installing the agent, both ways.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::control_plane::is_ready;
use super::{Cluster, Release, eventually, node};
use crate::deploy::chart;
use crate::shell::Run;

/// The bit of CAP_KILL in a capability set.
const KILL: u64 = 1 << 5;

pub fn with_helm(cluster: &mut Cluster) -> Result<()> {
    let install = "install portleak --namespace portleak --create-namespace --set dashboards.enabled=true";
    cluster.api.helm(&format!("{install} {}", chart::DIRECTORY))?;
    let pod = ready_agent(cluster)?;

    let node = cluster.api.get(&format!("node {}", node::NAME))?;
    let conditions = node["status"]["conditions"].to_string();
    ensure!(
        !is_ready(&node) && conditions.contains("cni plugin not initialized"),
        "the node is {conditions}"
    );
    let volumes = &cluster.api.get(&format!("-n portleak pod {pod}"))?["spec"]["volumes"];
    ensure!(!volumes.to_string().contains("serviceAccountToken"), "the agent has an API token: {volumes}");
    ensure!(!may_kill(cluster)?, "the agent has CAP_KILL although reclaim is off");
    sees_everything(cluster)
}

pub fn on_dockershim(cluster: &mut Cluster) -> Result<()> {
    cluster.api.kubectl("create namespace portleak").read()?;
    cluster.api.helm(&format!(
        "install portleak --namespace portleak --set podSecurityPolicy.enabled=true {}",
        chart::DIRECTORY
    ))?;
    let pod = cluster.api.get(&format!("-n portleak pod {}", ready_agent(cluster)?))?;
    ensure!(
        pod["metadata"]["annotations"]["kubernetes.io/psp"] == "portleak",
        "it was admitted as {:#}",
        pod["metadata"]
    );
    cluster.api.kubectl("auth can-i use podsecuritypolicy/portleak -n portleak --as system:serviceaccount:portleak:portleak").read()?;
    ensure!(!pod["spec"]["volumes"].to_string().contains("-token-"), "the agent has an API token");
    let any = json!({"rule": "RunAsAny"});
    cluster.api.create(&json!({
        "apiVersion": "policy/v1beta1",
        "kind": "PodSecurityPolicy",
        "metadata": {"name": "workloads"},
        "spec": {
            "hostNetwork": true, "hostPorts": [{"min": 1, "max": 65535}],
            "runAsUser": any, "seLinux": any, "supplementalGroups": any, "fsGroup": any,
        },
    }))?;
    sees_everything(cluster)
}

/// Changes some of the chart's values, and waits for the new agent.
pub fn upgrade(cluster: &Cluster, values: &str) -> Result<String> {
    let old = ready_agent(cluster)?;
    cluster.api.upgrade(values)?;
    eventually("a new agent pod", || {
        Some(ready_agent(cluster)?).filter(|pod| *pod != old).context("the old one is still there")
    })
}

pub fn uninstall(cluster: &Cluster) -> Result<()> {
    cluster.api.helm("uninstall portleak --namespace portleak")?;
    eventually("the chart's pod to go", || {
        ensure!(agent_pods(cluster)?.is_empty(), "it is still there");
        Ok(())
    })
}

pub fn with_kubectl(cluster: &mut Cluster) -> Result<()> {
    uninstall(cluster)?;
    cluster.api.kubectl(&format!("apply --validate=strict -f {}", chart::MANIFEST)).read()?;
    sees_everything(cluster)
}

/// Waits until the node has one agent pod, Ready and scraped, and returns its name.
pub fn ready_agent(cluster: &Cluster) -> Result<String> {
    eventually("the agent's pod", || {
        let pods = agent_pods(cluster)?;
        let [pod] = pods.as_slice() else { anyhow::bail!("there are {} of them", pods.len()) };
        ensure!(is_ready(pod) && pod["metadata"]["deletionTimestamp"].is_null(), "it is {:#}", pod["status"]);
        ensure!(pod["status"]["containerStatuses"][0]["restartCount"] == 0, "it has been restarted");
        let name = pod["metadata"]["name"].as_str().context("it has no name")?;
        cluster.monitoring.holds(&format!("up{{pod={name:?}, instance={:?}}} == 1", node::NAME))?;
        Ok(name.to_owned())
    })
}

/// Runs `portleak ARGUMENTS` in the agent's pod.
pub fn exec(cluster: &Cluster, arguments: &str) -> Result<String> {
    command(cluster, arguments).read()
}

pub fn command(cluster: &Cluster, arguments: &str) -> std::process::Command {
    cluster.api.kubectl(&format!("-n portleak exec daemonset/portleak -- portleak {arguments}"))
}

/// Whether the agent's process has CAP_KILL.
pub fn may_kill(cluster: &mut Cluster) -> Result<bool> {
    let set = cluster.node.run(r#"sed -n 's/^CapEff:\s*//p' "/proc/$(pgrep -xo portleak)/status""#)?;
    Ok(u64::from_str_radix(set.trim(), 16)? & KILL != 0)
}

/// With the chart's capabilities no source is down, and `doctor` finds nothing wrong.
pub fn sees_everything(cluster: &Cluster) -> Result<()> {
    let pod = ready_agent(cluster)?;
    eventually("every source", || {
        let sources = cluster.monitoring.holds(&format!("portleak_source_up{{pod={pod:?}}}"))?;
        let down: Vec<_> = sources.iter().filter(|source| source["value"][1] != "1").collect();
        ensure!(down.is_empty(), "some are down: {down:?}");
        let engine = if cluster.release == Release::Newest { "cri" } else { "docker" };
        cluster.monitoring.holds(&format!("portleak_source_up{{pod={pod:?}, source={engine:?}}}"))?;
        exec(cluster, "doctor").map(drop)
    })
}

fn agent_pods(cluster: &Cluster) -> Result<Vec<Value>> {
    Ok(cluster.api.get("-n portleak pods")?["items"].as_array().cloned().unwrap_or_default())
}
