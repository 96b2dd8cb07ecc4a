//! kubelet's cgroups, and a container's names from the labels or annotations that kubelet and nerdctl give it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::profile::{Fix, Profile};
use crate::model::text::shell_word;
use crate::model::{Owner, Runtime, is_hex_id, text};

pub const PROFILE: Profile = Profile { own_cgroups: &["kubepods", "kubepods-*"], ..Profile::NONE };

pub fn name(value: &str) -> Option<Arc<str>> {
    (!value.is_empty()).then(|| text::name(value.as_bytes()).into())
}

pub fn owner(id: &str, runtime: Runtime, labels: &BTreeMap<String, String>) -> Owner {
    let first = |keys: &[&str]| keys.iter().find_map(|key| name(labels.get(*key)?));
    let pod = first(&["io.kubernetes.pod.name", "io.kubernetes.cri.sandbox-name"]);
    let own_name =
        first(&["io.kubernetes.container.name", "io.kubernetes.cri.container-name", "nerdctl/name"]);
    Owner {
        id: text::name(id.as_bytes()).into(),
        // A sandbox goes by its pod's name, and with `ctr` the id is the name.
        name: own_name
            .filter(|name| &**name != "POD")
            .or(pod.clone())
            .or(name(id).filter(|id| !is_hex_id(id))),
        runtime: Some(runtime),
        pod,
        namespace: first(&["io.kubernetes.pod.namespace", "io.kubernetes.cri.sandbox-namespace"]),
    }
}

/// `None` for a container that is in no pod.
pub fn delete_command(owner: &Owner) -> Option<String> {
    let (namespace, pod) = (shell_word(owner.namespace.as_ref()?), shell_word(owner.pod.as_ref()?));
    Some(format!("kubectl delete pod --namespace={namespace} -- {pod}"))
}

/// A host port's rules are written once, when the pod's sandbox is made.
pub fn republish(owner: &Owner) -> Option<Fix> {
    let summary = "Delete the pod, so that its controller makes it again with new rules";
    Some(Fix::new(summary, &[&delete_command(owner)?], Some(owner.to_string())))
}

/// Whether kube-proxy sends the packets that enter this chain to a Service's pods.
pub fn is_service_chain(chain: &str) -> bool {
    ["KUBE-EXT-", "KUBE-SVC-", "KUBE-XLB-", "KUBE-FW-"].iter().any(|prefix| chain.starts_with(prefix))
}
