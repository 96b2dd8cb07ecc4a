//! `kubectl portleak`, run by the cluster's own kubectl.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Cluster, eventually, install};
use crate::shell::Run;

pub const OTHER_NODE: &str = "mainframe";

pub fn says(cluster: &Cluster, arguments: &str, status: i32, words: &[&str]) -> Result<()> {
    let output = cluster.api.plugin(arguments)?;
    let said = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes)).concat();
    println!("$ kubectl portleak {arguments}\n{said:.1500}");
    let unwrapped = Vec::from_iter(said.split_whitespace()).join(" ");
    ensure!(output.status.code() == Some(status), "it should end with {status}, and gives {}", output.status);
    ensure!(words.iter().all(|word| unwrapped.contains(word)), "it should say {words:?}");
    Ok(())
}

/// The image lacks its architecture.
pub fn add_node_without_agent(cluster: &Cluster) -> Result<()> {
    let labels = json!({"kubernetes.io/os": "linux", "kubernetes.io/arch": "riscv64"});
    cluster.api.create(
        &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": OTHER_NODE, "labels": labels}}),
    )
}

pub fn reads(cluster: &mut Cluster) -> Result<()> {
    cluster.api.kubectl("-n shop create role team --verb=get --resource=pods").read()?;
    cluster.api.kubectl("-n shop create rolebinding team --role=team --user=reader").read()?;
    add_node_without_agent(cluster)?;
    let blind = "Blind: mainframe: it has no agent";
    eventually("the scan", || {
        says(cluster, "scan --as reader", 1, &["worker-1 80/tcp", "shop/web-0", "blocks shop/web-1", blind])
    })?;
    // If kubelet has tried to start web-0 again, that counts as blocked until the agent next lists the pods.
    eventually("the deleted pod to be left out", || {
        let words = ["pod shop/web-0, which is dead", "Blocks pod shop/web-1"];
        says(cluster, "why pod/web-1 -n shop --as reader", 1, &words)
    })?;
    says(cluster, "why 81 --as reader", 3, &["It is free on 1 node", blind])?;
    says(
        cluster,
        "ports 8000 --node worker-1 -o json --as reader",
        0,
        &[r#""port": 8000"#, r#""blind": []"#],
    )?;
    says(cluster, "reclaim 80 --node worker-1 --as reader", 0, &["Step 1", "Nothing has been changed"])?;
    says(cluster, "reclaim 80 --node worker-1 --yes --as reader", 1, &["cannot reclaim", "pods/exec"])?;
    says(cluster, "scan --as stranger", 2, &["forbidden"])?;

    let answer = cluster.node.run("curl -sS -m 30 -w %{http_code} $address:19642/ask/c2Nhbg")?;
    ensure!(answer.trim().ends_with("403"), "without the key, the metrics port answers {answer}");
    install::ready_agent(cluster)?;
    cluster.api.kubectl(&format!("delete node {OTHER_NODE}")).read().map(drop)
}
