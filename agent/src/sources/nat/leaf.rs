//! What one DNAT rule or map element in a publishing chain publishes.

use std::net::{IpAddr, SocketAddr};

use super::dialects::Leaf;
use super::entry::{Action, Clause, Entry, Span};
use super::table::Family;
use crate::model::{Mapping, Protocol};

/// In order of port. Empty for a protocol that portleak does not follow, such as SCTP. The error
/// names what was not understood.
pub fn mappings(leaf: &Leaf<'_>) -> Result<Vec<Mapping>, String> {
    let number = leaf.element.map(|element| element.protocol).or(leaf.entry.protocol());
    let Some(protocol) = Protocol::from_number(number.ok_or("a DNAT for every protocol")?) else {
        return Ok(Vec::new());
    };
    let address = host_address(leaf.entry)?;
    let mapping = |address: Option<IpAddr>, port: u16, target: SocketAddr| {
        let address = address.unwrap_or(Family::of(target.ip()).every_address());
        Mapping { protocol, host: SocketAddr::new(address, port), target }
    };
    match (&leaf.entry.action, leaf.element) {
        (_, Some(element)) => Ok(vec![mapping(element.address.or(address), element.port, element.target)]),
        (Action::Dnat(dnat), None) => {
            let ports = host_ports(leaf)?;
            let to_mapping = |port: u16| {
                let target_port = dnat.target_port(port).ok_or("a choice of target ports")?;
                Ok(mapping(address, port, SocketAddr::new(dnat.address, target_port)))
            };
            (ports.first..=ports.last).map(to_mapping).collect()
        }
        _ => Ok(Vec::new()),
    }
}

/// Engines keep a few senders out, but never limit a rule to some.
fn host_address(entry: &Entry) -> Result<Option<IpAddr>, String> {
    let mut address = None;
    for clause in &entry.clauses {
        match clause {
            Clause::Unknown(name) => return Err(name.clone()),
            Clause::Source { negated: false, .. } | Clause::Interface { negated: false, .. } => {
                return Err("a DNAT for some senders only".into());
            }
            Clause::Destination { network, negated } => {
                let single = network.single_address().filter(|_| !negated && address.is_none());
                address = Some(single.ok_or("a DNAT for several addresses")?);
            }
            _ => {}
        }
    }
    Ok(address)
}

/// CRI-O matches the port on the jump alone.
fn host_ports(leaf: &Leaf<'_>) -> Result<Span, String> {
    let mut entries = [Some(leaf.entry), leaf.jump].into_iter().flatten();
    let entry = entries.find(|entry| entry.span != Span::ALL).ok_or("a DNAT for every port")?;
    let is_list = |clause: &Clause| matches!(clause, Clause::PortList(spans) if spans.len() > 1);
    if entry.clauses.iter().any(is_list) { Err("a DNAT for a list of ports".into()) } else { Ok(entry.span) }
}
