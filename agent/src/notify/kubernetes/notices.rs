//! Which Events a change calls for, and on whom, and the node's condition.

use serde_json::json;

use super::api::ApiWrite;
use crate::model::{AutoOutcome, BrokenPort, Change, Leak, Moment, Pod, PortSet, text};
use crate::report::cluster as words;

/// The API server's limit is 1,024 bytes.
const MAX_MESSAGE_BYTES: usize = 1000;

/// The node, or a pod.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Object {
    pub namespace: Option<String>,
    pub name: String,
    pub uid: String,
}

#[derive(Clone, Debug)]
pub struct Notice {
    pub object: Object,
    pub reason: &'static str,
    pub is_warning: bool,
    /// Notices with the same object, reason and topic are repeats of one Event.
    pub topic: String,
    pub message: String,
}

fn notice(object: Object, reason: &'static str, is_warning: bool, topic: &str, message: &str) -> Notice {
    let message = text::plain(message);
    let message = message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned();
    Notice { object, reason, is_warning, topic: topic.to_owned(), message }
}

/// As kubelet does it. `kubectl describe node` looks for the name in place of the uid.
fn of_node(node: &str) -> Object {
    Object { namespace: None, name: node.to_owned(), uid: node.to_owned() }
}

fn of_pod(pods: &[Pod], namespace: Option<&str>, name: Option<&str>) -> Option<Object> {
    let pod = pods.iter().find(|pod| Some(&*pod.namespace) == namespace && Some(&*pod.name) == name)?;
    Some(Object { namespace: Some(pod.namespace.clone()), name: pod.name.clone(), uid: pod.uid.clone() })
}

fn blocked_pods(leak: &Leak, pods: &[Pod]) -> impl Iterator<Item = Object> {
    leak.blocked
        .iter()
        .filter_map(|blocked| of_pod(pods, blocked.namespace.as_deref(), blocked.pod.as_deref()))
}

pub fn trial(node: &str) -> Notice {
    notice(of_node(node), "Trial", false, "", words::TRIAL)
}

/// For the node and for each pod that suffers, for as long as a port is leaked or broken.
pub fn standing(node: &str, leaks: &[Leak], broken: &[BrokenPort], pods: &[Pod]) -> Vec<Notice> {
    let mut notices = Vec::new();
    for leak in leaks {
        let message = words::leaked(node, leak);
        notices.push(notice(of_node(node), "HostPortLeaked", true, &leak.id, &message));
        notices.extend(
            blocked_pods(leak, pods).map(|pod| notice(pod, "HostPortBlocked", true, &leak.id, &message)),
        );
    }
    for it @ BrokenPort { owner, .. } in broken {
        let message = words::unreachable(it);
        let pod = of_pod(pods, owner.namespace.as_deref(), owner.pod.as_deref());
        notices.extend(
            pod.map(|pod| notice(pod, "HostPortUnreachable", true, &it.ports().to_string(), &message)),
        );
    }
    notices
}

pub fn of_change(node: &str, change: &Change, pods: &[Pod]) -> Vec<Notice> {
    let (leak, reason, is_warning, act) = match change {
        Change::LeakEnded(leak) => (&**leak, "HostPortReleased", false, None),
        Change::AutoReclaim(reclaim) => {
            let (reason, is_warning) = match reclaim.act.outcome {
                AutoOutcome::Done => ("HostPortReclaimed", false),
                AutoOutcome::DryRun => ("HostPortReclaimDryRun", false),
                AutoOutcome::PutBack => ("HostPortRulePutBack", true),
                AutoOutcome::Failed => ("HostPortReclaimFailed", true),
                AutoOutcome::Refused | AutoOutcome::Stopped => ("HostPortNotReclaimed", true),
            };
            (&reclaim.leak, reason, is_warning, Some(&reclaim.act))
        }
        _ => return Vec::new(),
    };
    let message = words::outcome(leak, act);
    let objects = [of_node(node)].into_iter().chain(blocked_pods(leak, pods));
    objects.map(|object| notice(object, reason, is_warning, &leak.id, &message)).collect()
}

/// The node's condition `HostPortLeaked`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub status: &'static str,
    reason: &'static str,
    message: String,
}

pub fn condition(leaked: &PortSet, is_blind: bool) -> Condition {
    let (status, reason, message) = match (leaked.is_empty(), is_blind) {
        (false, _) => ("True", "PortsLeaked", words::all_leaked(leaked)),
        (true, true) => ("Unknown", "Blind", words::BLIND.to_owned()),
        (true, false) => ("False", "NoLeaks", words::NO_LEAKS.to_owned()),
    };
    Condition { status, reason, message }
}

impl Condition {
    pub fn write(&self, node: &str, since: Moment, now: Moment) -> ApiWrite {
        let Self { status, reason, message } = self;
        let condition = json!({
            "type": "HostPortLeaked",
            "status": status,
            "reason": reason,
            "message": message,
            "lastTransitionTime": since.timestamp(),
            "lastHeartbeatTime": now.timestamp(),
        });
        let body = json!({"status": {"conditions": [condition]}}).to_string();
        ApiWrite { is_patch: true, path: format!("/api/v1/nodes/{node}/status"), body }
    }
}
