//! An open port in words, and the narrowest way to close it.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use super::{OUTSIDE, Teller};
use crate::model::ruleset::{Backend, Family, Network, Scope, Span, TableId};
use crate::model::stack::{HOST, Node};
use crate::model::text::shell_word;
use crate::model::{
    BlindSpot, OpenPort, Path, PathCause, PathObstacle, Port, PortSet, Protocol, Remedy, Runtime,
};
use crate::path::connection::{Question, Unsettled};
use crate::path::exposure::{Bypass, Opening};
use crate::path::syntax;
use crate::profiles::firewalls::Writer;

/// A command names at most so many networks.
const MAX_NAMED: usize = 8;

/// Whom a rule is to keep out.
enum Barred<'a> {
    Everyone,
    Only(&'a [Network]),
    AllBut(&'a [Network]),
}

fn teller<'a>(node: &'a dyn Node, question: Question) -> Teller<'a> {
    Teller { node, question, from: OUTSIDE, claims: &[] }
}

pub fn blind_spot<'a>(node: &'a dyn Node, (question, why): &(Question, Unsettled<'a>)) -> BlindSpot {
    let Question { destination, protocol, .. } = *question;
    let (reason, _) = teller(node, *question).unsettled(why);
    BlindSpot { source: "paths".to_owned(), reason: format!("{reason}, first for {destination}/{protocol}") }
}

/// The ports that bypass the firewall.
pub fn bypassed<'a>(openings: impl IntoIterator<Item = &'a Opening<'a>>) -> BTreeSet<Port> {
    let ports = |opening: &Opening| {
        let protocol = opening.question.protocol;
        (opening.question.destination.port()..=opening.last_port).map(move |number| Port { number, protocol })
    };
    openings.into_iter().filter(|opening| opening.bypass.is_some()).flat_map(ports).collect()
}

/// With `allowed`, every other port is a surprise.
pub fn open_port<'a>(node: &'a dyn Node, opening: &Opening<'a>, allowed: Option<&PortSet>) -> OpenPort {
    let Question { protocol, destination, .. } = opening.question;
    let path = teller(node, opening.question).path(&opening.prediction);
    let is_unwanted = allowed.is_some_and(|allowed| {
        (destination.port()..=opening.last_port).any(|number| !allowed.covers(Port { number, protocol }))
    });
    let firewall = opening.bypass.as_ref().map(|bypass| firewall(node, bypass));
    let bypass = opening.bypass.as_ref().filter(|_| !is_unwanted);
    OpenPort {
        protocol,
        port: destination.port(),
        last_port: opening.last_port,
        link: crate::model::text::name(opening.link.name.as_bytes()),
        to: destination.ip(),
        open_to: opening.open_to.iter().map(Network::to_string).collect(),
        widened: opening.is_widened,
        bypasses_firewall: firewall.is_some(),
        surprise: is_unwanted || (allowed.is_none() && firewall.is_some()),
        firewall,
        remedy: remedy(node, opening, &path, bypass),
        outcome: path.outcome,
        reason: path.reason,
        reaches: path.reaches,
        service: path.service,
    }
}

fn firewall<'a>(node: &'a dyn Node, bypass: &Bypass<'a>) -> PathObstacle {
    let teller = teller(node, bypass.question);
    let quoted = teller.quote(&bypass.stopped.at);
    let reason = teller.in_writers_words(&bypass.stopped, &quoted).unwrap_or(quoted.place);
    PathObstacle { cause: PathCause::Filtered, reason, rule: Some(quoted.rule) }
}

fn remedy<'a>(node: &'a dyn Node, opening: &Opening<'a>, path: &Path, bypass: Option<&Bypass<'a>>) -> Remedy {
    let barred = match bypass {
        Some(Bypass { welcome, .. }) if welcome.is_empty() => Barred::Everyone,
        Some(Bypass { barred, .. }) if barred.len() <= MAX_NAMED => Barred::Only(barred),
        Some(Bypass { welcome, .. }) if welcome.len() <= MAX_NAMED => Barred::AllBut(welcome),
        _ => Barred::Everyone,
    };
    let lasting = match bypass.and_then(|it| teller(node, it.question).quote(&it.stopped.at).writer) {
        Some(Writer::Fail2ban { jail }) => format!(
            "Have the jail {jail} ban before NAT, with `banaction = nftables[table=f2b-early, chain_hook=prerouting, chain_priority=-150, blocktype=drop]`"
        ),
        _ => lasting_fix(node, path),
    };
    let whom = match barred {
        Barred::Everyone => "everyone",
        _ => "those that the firewall would stop",
    };
    let by_hand = closing_commands(node, opening, &barred);
    let now = match by_hand.is_empty() {
        true => String::new(),
        false => {
            format!(". Until the rules are loaded again, this closes it to {whom} on {}", opening.link.name)
        }
    };
    Remedy { summary: lasting + &now, commands: Vec::new(), by_hand, reclaimable: false }
}

fn lasting_fix(node: &dyn Node, path: &Path) -> String {
    let dialled = SocketAddr::new(path.to, path.port);
    let target = path.reaches.as_ref().filter(|it| it.address != dialled);
    let suffix = if path.protocol == Protocol::Udp { "/udp" } else { "" };
    match (&path.service, target, target.and_then(|it| it.owner.as_ref())) {
        _ if path.to.is_loopback() || node.stack(HOST).link_with(path.to).is_none() => {
            "Drop what comes from outside for loopback and for containers' own addresses, as Docker 28 does"
                .to_owned()
        }
        (Some(service), ..) => format!("Make the Service {service} a ClusterIP"),
        (_, _, Some(owner)) if owner.pod.is_some() => {
            format!("Give the hostPort of {owner} the hostIP 127.0.0.1")
        }
        (_, Some(target), Some(owner))
            if matches!(owner.runtime, Some(Runtime::Docker | Runtime::Podman)) =>
        {
            format!("Publish it with -p 127.0.0.1:{}:{}{suffix}", path.port, target.address.port())
        }
        (_, Some(_), _) => "Narrow or delete the rule that forwards it".to_owned(),
        (_, None, _) => "Have the server listen on a loopback address".to_owned(),
    }
}

/// The raw table comes before all NAT, so one rule fits a daemon, a proxy and a forward. The host's own packets and
/// its containers' do not come over the link.
fn closing_commands(node: &dyn Node, opening: &Opening, barred: &Barred) -> Vec<String> {
    let Question { protocol, destination, .. } = opening.question;
    let to = destination.ip();
    let scope = Scope::One(Family::of(to));
    let link = &opening.link.name;
    // Neither tool can quote every name, and to iptables a last + stands for any text.
    if !link.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
        return Vec::new();
    }
    let ports = Span { first: destination.port(), last: opening.last_port };
    let list = |networks: &[Network]| Vec::from_iter(networks.iter().map(Network::to_string)).join(",");
    let tables = node.stack(HOST).rules.tables.iter().filter(|table| table.id.scope == scope);
    let mut in_use =
        tables.filter(|it| it.is_of_iptables() && it.chains.values().any(|rules| !rules.is_empty()));
    let Some(backend): Option<Backend> = in_use.next().map(|table| table.id.backend) else {
        let ip = scope.name();
        let from = match barred {
            Barred::Everyone => String::new(),
            Barred::Only(networks) => format!("{ip} saddr {{ {} }} ", list(networks)),
            Barred::AllBut(networks) => format!("{ip} saddr != {{ {} }} ", list(networks)),
        };
        let rule =
            format!("iifname \"{link}\" {from}{ip} daddr {to} {protocol} dport {} drop", ports.spell('-'));
        let chain = format!("chain ports {{ type filter hook prerouting priority raw; {rule}; }}");
        return vec![format!("nft {}", shell_word(&format!("table inet closed {{ {chain}; }}")))];
    };
    let program = syntax::iptables_program(&TableId { backend, scope, name: "raw".to_owned() });
    let rule = format!(
        "{program} -t raw -I PREROUTING -i {link} -d {to} -p {protocol} --dport {}",
        ports.spell(':')
    );
    match barred {
        Barred::Everyone => vec![format!("{rule} -j DROP")],
        Barred::Only(networks) => vec![format!("{rule} -s {} -j DROP", list(networks))],
        Barred::AllBut(networks) => {
            vec![format!("{rule} -j DROP"), format!("{rule} -s {} -j RETURN", list(networks))]
        }
    }
}
