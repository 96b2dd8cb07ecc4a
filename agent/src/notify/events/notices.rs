//! What the Events and the node's condition say.

use serde_json::json;

use super::{Notice, Object};
use crate::model::{
    ApiWrite, AutoOutcome, BrokenPort, Change, Leak, Moment, Pod, Port, PortSet, Remedy, text,
};

/// The API server's limit is 1,024 bytes.
const MAX_MESSAGE_BYTES: usize = 1000;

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

fn fix(node: &str, port: Port, remedy: &Remedy) -> String {
    let (node, summary) = (text::shell_word(node), &remedy.summary);
    let yes = if remedy.reclaimable { " --yes" } else { "" };
    format!("Fix: {summary}. Run: kubectl portleak reclaim {port} --node {node}{yes}")
}

pub fn trial(node: &str) -> Notice {
    notice(of_node(node), "Trial", false, "", "portleak doctor checks that Events can be written")
}

/// For the node and for each pod that suffers, for as long as a port is leaked or broken.
pub fn standing(node: &str, leaks: &[Leak], broken: &[BrokenPort], pods: &[Pod]) -> Vec<Notice> {
    let mut notices = Vec::new();
    for leak in leaks {
        let (ports, kind, owner) = (leak.ports(), leak.kind.name(), leak.owner_in_words());
        let message = format!(
            "Host port {ports} on {node} is still taken for {owner}, which is dead ({kind}). {}",
            fix(node, leak.key(), &leak.remedy)
        );
        notices.push(notice(of_node(node), "HostPortLeaked", true, &leak.id, &message));
        notices.extend(
            blocked_pods(leak, pods).map(|pod| notice(pod, "HostPortBlocked", true, &leak.id, &message)),
        );
    }
    for it @ BrokenPort { owner, evidence, remedy, .. } in broken {
        let message = format!(
            "Traffic to host port {} does not reach this pod: {evidence}. Fix: {}",
            it.ports(),
            remedy.summary
        );
        let pod = of_pod(pods, owner.namespace.as_deref(), owner.pod.as_deref());
        notices.extend(
            pod.map(|pod| notice(pod, "HostPortUnreachable", true, &it.ports().to_string(), &message)),
        );
    }
    notices
}

pub fn of_change(node: &str, change: &Change, pods: &[Pod]) -> Vec<Notice> {
    let (leak, reason, is_warning, what) = match change {
        Change::LeakEnded(leak) => (&**leak, "HostPortReleased", false, "It is no longer leaked".to_owned()),
        Change::AutoReclaim(reclaim) => {
            let (reason, is_warning) = match reclaim.act.outcome {
                AutoOutcome::Done => ("HostPortReclaimed", false),
                AutoOutcome::DryRun => ("HostPortReclaimDryRun", false),
                AutoOutcome::PutBack => ("HostPortRulePutBack", true),
                AutoOutcome::Failed => ("HostPortReclaimFailed", true),
                AutoOutcome::Refused | AutoOutcome::Stopped => ("HostPortNotReclaimed", true),
            };
            (&reclaim.leak, reason, is_warning, format!("Automatic reclaim {}", reclaim.act.in_words()))
        }
        _ => return Vec::new(),
    };
    let message = format!("Host port {} was left behind by {}. {what}.", leak.ports(), leak.owner_in_words());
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
        (false, _) => ("True", "PortsLeaked", format!("Still taken after their container's death: {leaked}")),
        (true, true) => {
            ("Unknown", "Blind", "portleak cannot see everything; run portleak doctor".to_owned())
        }
        (true, false) => ("False", "NoLeaks", "No host port is leaked".to_owned()),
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
