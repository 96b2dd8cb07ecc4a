//! The answers for someone who is not root, and so sees only the sockets.

use crate::model::{
    BlindSpot, ClaimReport, ClaimType, Explanation, OpenSocket, PortFacts, Ports, Protocol, SCHEMA, State,
    Subject, Verdict,
};

const HIDDEN: &str = "without root, rules, containers and other users' processes are hidden; use sudo, or have your group named in read_group";

fn blind_spots() -> Vec<BlindSpot> {
    vec![BlindSpot { source: "user".to_owned(), reason: HIDDEN.to_owned() }]
}

fn claim(socket: OpenSocket) -> ClaimReport {
    let is_hidden = socket.holders.is_empty();
    ClaimReport {
        protocol: socket.protocol,
        port: socket.address.port(),
        range: None,
        is_one_entry: false,
        state: State::Unknown,
        broken: None,
        reason: Some("only root can tell whether it is a container's".to_owned()),
        r#type: ClaimType::Socket,
        address: socket.address.ip(),
        target: None,
        owner: None,
        owner_died: None,
        evidence: format!(
            "{} of user {} holds it",
            if is_hidden { "a hidden process" } else { "a process" },
            socket.user
        ),
        holders: socket.holders,
        listening: (socket.protocol == Protocol::Tcp).then_some(socket.is_listening),
        rule: None,
        foreign: false,
        details: None,
    }
}

pub fn ports(node: String, sockets: Vec<OpenSocket>) -> Ports {
    Ports {
        schema: SCHEMA,
        node,
        ports: sockets.into_iter().map(claim).collect(),
        broken: Vec::new(),
        blind_spots: blind_spots(),
    }
}

pub fn why(node: String, subject: &Subject, sockets: Vec<OpenSocket>, facts: &PortFacts) -> Explanation {
    let summary = match (sockets.first(), facts.connections.first()) {
        (Some(socket), _) => {
            let holder = socket.holders.first().map(|it| format!("{} {}", it.comm, it.pid));
            let holder = holder.unwrap_or(format!("a process of user {}", socket.user));
            format!("Port {}/{} is in use by {holder}.", socket.address.port(), socket.protocol)
        }
        (_, Some(it)) => {
            format!("Port {}/{} is in use by a connection with {}.", it.local.port(), it.protocol, it.peer)
        }
        _ if let Some(address) = facts.missing_addresses.first() => {
            super::why::lacks_address(subject, *address)
        }
        _ => format!("No socket has {subject}, but a rule or an engine may."),
    };
    let is_taken = !sockets.is_empty() || !facts.connections.is_empty();
    let lowest = subject.patterns().iter().map(|it| it.number).min();
    Explanation {
        schema: SCHEMA,
        node,
        verdict: if is_taken { Verdict::InUse } else { Verdict::Unknown },
        summary,
        connections: if sockets.is_empty() { facts.connections.clone() } else { Vec::new() },
        claims: sockets.into_iter().map(claim).collect(),
        missing_addresses: facts.missing_addresses.clone(),
        notes: lowest.and_then(|port| super::notes::privileged(port, facts)).into_iter().collect(),
        blind_spots: blind_spots(),
        blind: true,
        leaks: Vec::new(),
        broken: Vec::new(),
        paths: Vec::new(),
        turned_away: Vec::new(),
        unpublished: Vec::new(),
        conflicts: Vec::new(),
        unmet: Vec::new(),
        last_holder: None,
        remedy: None,
        recent_leaks: Vec::new(),
        engine_unheard: false,
    }
}
