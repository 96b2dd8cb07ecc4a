//! Phrases that commands, alerts and the history share.

use std::net::SocketAddr;

use crate::model::{BindFailure, Blocked, FailedBind, Leak, Owner, PortRange, UnmetPort};

/// In the history, in place of the name of an error.
pub const REFUSED_BY_ENGINE: &str = "port is already allocated";

/// The start of a sentence: `Port 80/tcp is`, `Ports 80-89/tcp are`.
pub fn ports_are(ports: PortRange) -> String {
    if ports.has_several() { format!("Ports {ports} are") } else { format!("Port {ports} is") }
}

pub fn dead_owner(leak: &Leak) -> String {
    match &leak.owner {
        Some(owner) if leak.owner_restarted => format!("the previous run of {owner}"),
        Some(owner) => owner.to_string(),
        None => "a container that was never seen".to_owned(),
    }
}

pub fn blocked_party(blocked: &Blocked) -> String {
    match blocked {
        Blocked { namespace: Some(namespace), pod: Some(pod), .. } => format!("pod {namespace}/{pod}"),
        _ => format!("container {}", blocked.container.as_deref().unwrap_or_default()),
    }
}

pub fn bind_error(cause: BindFailure) -> &'static str {
    match cause {
        BindFailure::InUse => "EADDRINUSE",
        BindFailure::NotAllowed => "EACCES",
        BindFailure::NoSuchAddress => "EADDRNOTAVAIL",
        BindFailure::InUseElsewhere => "EADDRINUSE in another network namespace",
    }
}

pub fn failed_bind(failure: &FailedBind, pid: u32, owner: Option<&Owner>) -> String {
    let FailedBind { port, address, cause, comm, .. } = failure;
    let of = owner.map(|owner| format!(" of {owner}")).unwrap_or_default();
    let wanted = SocketAddr::new(*address, port.number);
    format!("{comm} {pid}{of} failed to bind {wanted}/{}: {}", port.protocol, bind_error(*cause))
}

/// `1,240 clients were turned away in the last 5 minutes`
pub fn were_turned_away(clients: u64) -> String {
    let digits = clients.to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    let were = if clients == 1 { "client was" } else { "clients were" };
    format!("{} {were} turned away in the last 5 minutes", Vec::from_iter(groups).join(","))
}

/// For after a port has been freed. It is empty, or begins with a space.
pub fn still_down(kept_down: &[UnmetPort]) -> String {
    let one = |it: &UnmetPort| {
        Some(format!(" The {} is still down; start it with: {}", it.container, it.start_command.as_ref()?))
    };
    Vec::from_iter(kept_down.iter().filter_map(one)).join(".")
}
