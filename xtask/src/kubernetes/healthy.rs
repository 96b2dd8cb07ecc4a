//! What a healthy node does, none of which may raise an alert.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::control_plane::is_ready;
use super::pods::{self, Pod};
use super::{Cluster, eventually, install, node};
use crate::deploy::chart;
use crate::shell::Run;

/// The chart's forward grace and interval: by then a false alarm would have gone off.
const LONGEST_GRACE: Duration = Duration::from_secs(60 + 15);
const NODE_PORT: u16 = 30080;

pub fn come_and_go(cluster: &mut Cluster) -> Result<()> {
    let silence = Silence::begin(cluster)?;
    cluster.api.kubectl(&format!("create namespace {}", pods::NAMESPACE)).read()?;
    cluster.node.run(&format!("start_pod_network; start_node_services {}", node::NAME))?;
    eventually("the node", || {
        ensure!(is_ready(&cluster.api.get(&format!("node {}", node::NAME))?), "it is not Ready");
        Ok(())
    })?;

    let web = Pod::host_port("web", 8080);
    let crashing =
        [Pod::host_port("flaky", 8081).crashing(), Pod::host_network("flaky-host", 8082).crashing()];
    [web, crashing[0], crashing[1]].into_iter().try_for_each(|pod| pod.create(cluster))?;
    cluster.api.create(&json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": web.name, "namespace": pods::NAMESPACE},
        "spec": {"type": "NodePort", "selector": {"name": web.name}, "ports": [{"port": 80, "nodePort": NODE_PORT}]},
    }))?;
    web.answers(cluster)?;
    let since = Instant::now();
    eventually("kube-proxy's rules", || cluster.node.run(&format!("answers {NODE_PORT} web")))?;
    for pod in crashing {
        eventually("a crash loop", || {
            ensure!(pod.restarts(cluster)? >= 2, "{} has not been restarted twice", pod.name);
            Ok(())
        })?;
    }
    thread::sleep(LONGEST_GRACE.saturating_sub(since.elapsed()));

    // Silence means something only if the agent has these ports in sight.
    let listing: Value = serde_json::from_str(&install::exec(cluster, "ports -o json")?)?;
    for (port, pod) in [(8080, json!("web")), (8081, json!("flaky")), (8000, Value::Null), (514, Value::Null)]
    {
        let mut claims = listing["ports"].as_array().into_iter().flatten();
        ensure!(
            claims.any(|claim| claim["port"] == port
                && claim["state"] == "healthy"
                && claim["owner"]["pod"] == pod),
            "port {port} is not listed as healthy, with pod {pod}: {listing:#}"
        );
    }

    pods::delete_all(cluster)?;
    eventually("the ports", || cluster.node.run("is_free 8080 && is_free 8081 && is_free 8082"))?;
    silence.end(cluster)
}

pub fn hung_engine(cluster: &mut Cluster) -> Result<()> {
    let silence = Silence::begin(cluster)?;
    cluster.node.run("systemctl kill --kill-whom=main --signal=STOP containerd")?;
    eventually("the blind spot", || {
        cluster.monitoring.holds(r#"ALERTS{alertname="PortleakSourceDown", source="cri"}"#)
    })?;
    // The new containerd has a new socket, which the agent must find without a restart of its own.
    cluster
        .node
        .run("systemctl kill --kill-whom=main --signal=KILL containerd; systemctl restart containerd")?;
    install::sees_everything(cluster)?;
    silence.end(cluster)
}

/// kubelet has to have no pods while it changes where it puts them.
pub fn switch_off_without_qos_cgroups(cluster: &mut Cluster) -> Result<()> {
    install::uninstall(cluster)?;
    eventually("the last container to go", || cluster.node.run("has_no_containers"))?;
    cluster.node.run("restart_kubelet --cgroups-per-qos=false --enforce-node-allocatable=")?;
    cluster.api.helm(&format!(
        "install portleak --namespace portleak --set podSecurityPolicy.enabled=true {}",
        chart::DIRECTORY
    ))?;
    install::sees_everything(cluster)?;
    cluster.node.run(r#"! grep kubepods "/proc/$(pgrep -xo portleak)/cgroup""#)?;
    switch_off(cluster)
}

/// First every pod goes, the agent's too, and the DaemonSet starts an agent amid the ruins. Then the rest
/// of Kubernetes goes. An agent outside Kubernetes watches all of it.
pub fn switch_off(cluster: &mut Cluster) -> Result<()> {
    let workloads =
        [Pod::host_port("cart", 8201), Pod::host_port("search", 8202), Pod::host_network("cache", 8203)];
    workloads.into_iter().try_for_each(|pod| pod.create(cluster))?;
    cluster.node.run("start_witness")?;
    workloads.into_iter().try_for_each(|pod| pod.answers(cluster))?;
    let silence = Silence::begin(cluster)?;

    cluster.api.kubectl("delete pods --all --all-namespaces --timeout=10m").read()?;
    eventually("the ports", || cluster.node.run("is_free 8201 && is_free 8202 && is_free 8203"))?;
    silence.end(cluster)?;

    cluster.api.kubectl("-n portleak delete daemonset portleak").read()?;
    eventually("the last container to go", || cluster.node.run("has_no_containers"))?;
    cluster.node.run("systemctl stop kubelet kube-proxy; stop_engine")?;
    thread::sleep(LONGEST_GRACE);
    let metrics = cluster.node.run("witness_metrics")?;
    let detected: Vec<_> =
        metrics.lines().filter(|line| line.starts_with("portleak_leaks_detected_total")).collect();
    ensure!(
        !detected.is_empty() && detected.iter().all(|line| line.ends_with(" 0")),
        "it counts {detected:?}"
    );
    cluster.node.run("portleak scan --state-dir /run/witness").map(drop)
}

/// A stretch of time in which no leak may be found.
struct Silence {
    since: Instant,
    notifications: usize,
    /// How many leaks each agent pod had counted before.
    counts: Vec<Value>,
}

impl Silence {
    fn begin(cluster: &Cluster) -> Result<Self> {
        eventually("earlier alerts to end", || {
            cluster.monitoring.holds(r#"sum(portleak_leaks) == 0 and absent(ALERTS{port!=""})"#)
        })?;
        let counts = cluster.monitoring.holds("sum by (pod) (portleak_leaks_detected_total)")?;
        Ok(Self { since: Instant::now(), notifications: leak_notifications(cluster).len(), counts })
    }

    fn end(self, cluster: &Cluster) -> Result<()> {
        let pod = install::ready_agent(cluster)?;
        eventually("the agent to have judged every port", || {
            cluster
                .monitoring
                .holds(&format!(r#"sum(portleak_ports{{pod={pod:?}, state!="healthy"}}) == 0"#))?;
            install::exec(cluster, "scan")
        })?;
        // The counter also shows a leak that came and went between two scrapes.
        let window = self.since.elapsed().as_secs() + 1;
        let counts = format!("sum by (pod) (max_over_time(portleak_leaks_detected_total[{window}s]))");
        for count in cluster.monitoring.holds(&counts)? {
            let before = self.counts.iter().find(|before| before["metric"] == count["metric"]);
            let before = before.map_or(json!("0"), |before| before["value"][1].clone());
            ensure!(count["value"][1] == before, "a leak was counted: {count}, up from {before}");
        }
        let new = leak_notifications(cluster).split_off(self.notifications);
        ensure!(new.is_empty(), "false alarms: {new:#?}");
        Ok(())
    }
}

fn leak_notifications(cluster: &Cluster) -> Vec<Value> {
    let mut notifications = cluster.monitoring.receiver.all();
    notifications.retain(|alert| !alert["labels"]["port"].is_null() && alert["status"] == "firing");
    notifications
}
