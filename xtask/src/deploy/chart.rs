//! Renders the Helm chart, and checks that its switches and its schema do what the values file says.

use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::programs;
use crate::shell::{self, Run};

pub const DIRECTORY: &str = "deploy/helm/portleak";
pub const MANIFEST: &str = "deploy/kubernetes/portleak.yaml";

const MANIFEST_HEAD: &str = "\
# Made by `cargo xtask deploy` from the Helm chart's defaults. For Kubernetes 1.30 and later.
apiVersion: v1
kind: Namespace
metadata:
  name: portleak
  labels:
    # No stricter level admits hostNetwork and hostPID.
    pod-security.kubernetes.io/enforce: privileged
";

/// A `--set` argument, a text, and whether the manifests then hold that text.
const SWITCHES: &[(&str, &str, bool)] = &[
    ("", "name: PORTLEAK_RECLAIM\n              value: \"disabled\"", true),
    ("", "KILL", false),
    ("", "privileged: false", true),
    ("", "automountServiceAccountToken: false", true),
    ("", "monitoring.coreos.com", false),
    ("", "kind: ConfigMap", false),
    ("", "kind: Secret", false),
    ("", "resources: [pods/proxy]", false),
    ("", "ResourceQuota", false),
    ("priorityClassName=system-node-critical", "kind: ResourceQuota", true),
    ("architectures=null", "- fargate", true),
    ("enabled=true", "kind: DaemonSet", true),
    ("plugin.enabled=false", "READ_KEY", false),
    ("", "kind: ClusterRole", false),
    ("", "SYS_ADMIN", false),
    ("oldRuntime=true", "add: [SYS_ADMIN, SYS_PTRACE,", true),
    ("events.enabled=true", "kind: ValidatingAdmissionPolicyBinding", true),
    ("events.enabled=true", "resources: [nodes/status]", false),
    ("autoReclaim.mode=dry-run", "KILL", false),
    ("autoReclaim.mode=dry-run,autoReclaim.kinds.stale_forward=true", "\"dry-run,stale_forward=on\"", true),
    ("autoReclaim.kinds.stale_forward=on", ", KILL]", true),
    ("history.enabled=false", "/var/lib/portleak", false),
    ("securityContextConstraints.enabled=true", "allowHostPID: true", true),
    ("serviceAccount.create=false", "serviceAccountName: default", true),
    ("webhook.urls={pagerduty=key},webhook.headersSecret=mine", "/etc/portleak-headers/headers", true),
    ("reclaim.enabled=true", "PORTLEAK_RECLAIM", false),
    ("reclaim.enabled=true", ", KILL]", true),
    ("podMonitor.enabled=true,podMonitor.additionalLabels.release=stack", "release: stack", true),
    ("prometheusRule.enabled=true,prometheusRule.additionalLabels.release=stack", "release: stack", true),
    ("prometheusRule.enabled=true,job=ports", "job=\"portleak\"", false),
    ("prometheusRule.enabled=true,prometheusRule.alertLabels.team=nodes", "team: nodes", true),
    ("prometheusRule.enabled=true,prometheusRule.disabled={PortLeaked}", "alert: PortLeaked", false),
    ("prometheusRule.enabled=true,prometheusRule.runbookUrl=https://a.test/b", "a.test/b#portleaked", true),
    ("dashboards.enabled=true", "portleak-fleet.json: |", true),
    ("dashboards.enabled=true", "portleak-node.json: |", true),
    ("webhook.urls={https://a.test/token}", "secretKeyRef", true),
    ("webhook.urls={https://a.test/token}", "a.test/token", false),
    ("webhook.urls={https://a.test/token}", "PORTLEAK_BROKEN_WEBHOOK", false),
    ("webhook.urls={https://a.test/token},webhook.broken=true", "PORTLEAK_BROKEN_WEBHOOK", true),
    ("webhook.existingSecret.name=mine", "name: \"mine\"", true),
    ("agent.ignore.ports={8080,53/udp}", "value: \"8080,53/udp\"", true),
];

/// A `--set` argument that must be refused, and a word of the refusal.
const MISTAKES: &[(&str, &str)] = &[
    ("agent.grace=soon", "grace"),
    ("agent.port=70000", "port"),
    ("reclaim.enable=true", "enable"),
    ("reclaim.enabled=no", "enabled"),
    ("webhook.urls={a.test}", "urls"),
    ("autoReclaim.kinds.stale=on", "stale"),
    ("events.nodeCondition=true", "events.enabled"),
    ("podSecurityPolicy.enabled=true", "1.25"),
    ("prometheusRule.disabled={PortLeak}", "disabled"),
    ("webhook.urls={https://a.test},webhook.existingSecret.name=mine", "keep one of them"),
];

/// A text, and the minor version of Kubernetes that it is in the manifests from.
const FIELDS: [(&str, u32); 6] = [
    ("startupProbe", 18),
    ("seccompProfile:", 19),
    ("maxSurge", 21),
    ("PERFMON", 25),
    ("appArmorProfile", 30),
    ("ValidatingAdmissionPolicy", 30),
];

pub fn plain_manifest() -> Result<String> {
    let rendered = template("1.30.0", "")?.read()?;
    // Helm does not manage what `kubectl apply` installs.
    let helms_own = ["# Source:", "helm.sh/chart:", "app.kubernetes.io/managed-by:"];
    let kept = rendered.trim_end().lines().filter(|line| !helms_own.iter().any(|mark| line.contains(mark)));
    Ok(kept.fold(MANIFEST_HEAD.to_owned(), |text, line| text + line + "\n"))
}

/// The rule file that the Prometheus Operator would make of the chart's PrometheusRule.
pub fn rule_file() -> Result<String> {
    let mut helm = template("1.30.0", "prometheusRule.enabled=true")?;
    let rendered = helm.args(["--show-only", "templates/prometheusrule.yaml"]).read()?;
    Ok(rendered.split_once("\nspec:\n").context("the PrometheusRule has no spec")?.1.to_owned())
}

pub fn check() -> Result<()> {
    let everything = "podMonitor.enabled=true,prometheusRule.enabled=true,dashboards.enabled=true,\
                      events.enabled=true,events.nodeCondition=true,autoReclaim.mode=on,\
                      plugin.readers[0].kind=Group,plugin.readers[0].name=on-call,\
                      reclaim.enabled=true,webhook.urls={https://a.test}";
    for values in ["", everything] {
        let lint = ["lint", "--strict", "--kube-version=1.30.0", DIRECTORY, "--set", values];
        shell::command(programs::helm()?).args(lint).read()?;
    }
    let render = || template("1.30.0", everything)?.read();
    ensure!(render()? == render()?, "two renderings differ, so Argo CD would never find the release in sync");
    for &(values, text, wanted) in SWITCHES {
        let found = template("1.30.0", values)?.read()?.contains(text);
        ensure!(
            found == wanted,
            "with --set '{values}' the chart {} {text:?}",
            if found { "has" } else { "lacks" }
        );
    }
    for (values, word) in MISTAKES {
        let Err(refusal) = template("1.30.0", values)?.read() else {
            bail!("the chart accepts --set '{values}'");
        };
        // The first line only repeats the command.
        let named = refusal.to_string().lines().skip(1).any(|line| line.contains(word));
        ensure!(named, "the chart's refusal does not say {word:?}: {refusal}");
    }
    for (field, since) in FIELDS {
        for minor in [since - 1, since] {
            let found = template(&format!("1.{minor}.0"), "events.enabled=true")?.read()?.contains(field);
            ensure!(found == (minor == since), "{field} must be in the chart from Kubernetes 1.{since} on");
        }
    }
    let oldest = template("1.17.0", "")?.read()?;
    for annotation in [
        "apparmor.security.beta.kubernetes.io/portleak: unconfined",
        "seccomp.security.alpha.kubernetes.io/portleak: runtime/default",
    ] {
        ensure!(oldest.contains(annotation), "on Kubernetes 1.17 the chart lacks {annotation}");
    }
    let version = format!("appVersion: \"{}\"", crate::VERSION);
    for (file, line) in [
        (&*format!("{DIRECTORY}/Chart.yaml"), version),
        (&format!("{DIRECTORY}/Chart.yaml"), format!("version: {}", crate::VERSION)),
        ("deploy/compose/compose.yaml", format!("image: {}", crate::image::NAME)),
        ("CHANGELOG.md", format!("## {}", crate::VERSION)),
    ] {
        ensure!(super::read(file)?.contains(&line), "{file} lacks {line}");
    }
    Ok(())
}

fn template(kubernetes: &str, values: &str) -> Result<Command> {
    let mut helm = shell::command(programs::helm()?);
    helm.args(["template", "portleak", DIRECTORY, "--namespace=portleak", "--kube-version", kubernetes]);
    helm.args(["--set", values]);
    Ok(helm)
}
