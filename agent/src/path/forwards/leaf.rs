//! What one DNAT rule or map element in a publishing chain publishes.

use std::net::{IpAddr, SocketAddr};

use crate::model::ruleset::{Action, Clause, Element, Entry, Family, IPTABLES_TABLE, Other, Span, Table};
use crate::model::{Mapping, Protocol};
use crate::profiles::dialect::{ChainRole, Dialect, Signature};

/// A DNAT rule in a publishing chain, and how a packet came to it.
#[derive(Clone, Copy)]
pub struct Leaf<'a> {
    pub table: &'a Table,
    pub chain: &'a str,
    pub index: usize,
    pub entry: &'a Entry,
    pub element: Option<&'a Element>,
    pub jump: Option<&'a Entry>,
}

impl<'a> Leaf<'a> {
    pub fn signature(&self, dialect: &Dialect) -> Signature<'a> {
        let comment = self.entry.comment();
        if let Some(element) = self.element {
            return Signature::NftablesElement { comment: element.comment.as_deref() };
        } else if self.table.id.name != IPTABLES_TABLE {
            return Signature::NftablesRule { comment };
        }
        let jump_comment = if dialect.shares_chains {
            self.paired_comment(dialect)
        } else {
            self.jump.and_then(Entry::comment)
        };
        Signature::Iptables { chain: self.chain, comment, jump_comment }
    }

    /// In a shared chain, any jump for the port leads to every rule for it. But jumps and rules are
    /// appended together, so the nth container named for these ports has the nth target. netavark
    /// skips a rule that is already there; if the counts differ, nobody is named.
    fn paired_comment(&self, dialect: &Dialect) -> Option<&'a str> {
        let for_these_ports = |chain: &str| {
            let entries = self.table.entries(chain).iter();
            entries.filter(|other| other.span == self.entry.span && other.protocol() == self.entry.protocol())
        };
        let target =
            |entry: &Entry| if let Action::Dnat(dnat) = entry.action { Some(dnat.address) } else { None };
        let (dispatch, _) =
            dialect.iptables_chains.iter().find(|(_, role)| *role == ChainRole::Dispatches)?;
        let jumps = for_these_ports(dispatch).filter(|jump| jump.leads_to() == Some(self.chain));
        let mut comments: Vec<_> = jumps.map(Entry::comment).collect();
        let mut targets: Vec<_> = for_these_ports(self.chain).filter_map(target).collect();
        comments.dedup();
        targets.dedup();
        let mut paired = comments.iter().zip(&targets).filter(|(_, to)| Some(**to) == target(self.entry));
        match (paired.next(), paired.next()) {
            (Some((comment, _)), None) if comments.len() == targets.len() => *comment,
            _ => None,
        }
    }
}

/// As few as can be, in order of port. Empty for a protocol that portleak does not follow, such as SCTP. The error
/// names what was not understood.
pub fn mappings(leaf: &Leaf<'_>) -> Result<Vec<Mapping>, String> {
    let number = leaf.element.map(|element| element.protocol).or(leaf.entry.protocol());
    let Some(protocol) = Protocol::from_number(number.ok_or("a DNAT for every protocol")?) else {
        return Ok(Vec::new());
    };
    let address = host_address(leaf.entry)?;
    let mapping = |address: Option<IpAddr>, port: u16, target: SocketAddr| {
        let address = address.unwrap_or(Family::of(target.ip()).every_address());
        Mapping::new(protocol, SocketAddr::new(address, port), target)
    };
    match (&leaf.entry.action, leaf.element) {
        (_, Some(element)) => Ok(vec![mapping(element.address.or(address), element.port, element.target)]),
        (Action::Dnat(dnat), None) => {
            let (ports, mut ranges) = (host_ports(leaf)?, Vec::new());
            for port in ports.first..=ports.last {
                let target_port = dnat.target_port(port).ok_or("a choice of target ports")?;
                mapping(address, port, SocketAddr::new(dnat.address, target_port)).append_to(&mut ranges);
            }
            Ok(ranges)
        }
        _ => Ok(Vec::new()),
    }
}

/// Names a clause or an action for a message. `extension` is what iptables calls its sort.
pub fn this_use<T>(other: &Other<T>, extension: &str) -> String {
    format!("this use of the {} {}", other.name, if other.is_extension { extension } else { "expression" })
}

/// Engines keep a few senders out, but never limit a rule to some.
fn host_address(entry: &Entry) -> Result<Option<IpAddr>, String> {
    let mut address = None;
    for clause in &entry.clauses {
        match clause {
            Clause::Other(other) => return Err(this_use(other, "match")),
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
