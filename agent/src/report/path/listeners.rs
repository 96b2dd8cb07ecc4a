//! A connection that finds no listener: what does listen there, and the `-p` that would fit.

use std::net::{IpAddr, SocketAddr};

use super::Teller;
use super::obstacles::Account;
use crate::model::ruleset::Family;
use crate::model::stack::{HOST, Listener, Stack, StackId};
use crate::model::{ClaimReport, ClaimType, PathCause, Protocol, Unpublished, addresses_overlap};
use crate::path::connection::{Ending, Step};

const MAX_NAMED: usize = 3;
const MAX_UNPUBLISHED: usize = 64;
const FIRST_EPHEMERAL_PORT: u16 = 32_768;
/// Docker's own resolver, which it puts into a container's namespace.
const ENGINES_RESOLVER: [u8; 4] = [127, 0, 0, 11];

/// Those that are meant for clients. An unconnected UDP socket on a high port is a client's own.
fn servers(stack: &Stack) -> impl Iterator<Item = &Listener> {
    stack.listeners.iter().filter(|it| {
        it.address.ip() != IpAddr::from(ENGINES_RESOLVER)
            && (it.protocol == Protocol::Tcp || it.address.port() < FIRST_EPHEMERAL_PORT)
    })
}

/// What a container listens on, less the ports that `claims` or its engine's list lead to.
pub fn unpublished(stack: &Stack, claims: &[ClaimReport]) -> Vec<Unpublished> {
    let is_published = |it: &Listener| {
        let port = it.address.port();
        let leads_there = |claim: &ClaimReport| {
            let more =
                claim.range.filter(|range| !range.one_target).map_or(0, |range| range.last - range.first);
            claim.protocol == it.protocol
                && claim.target.is_some_and(|target| {
                    (target.port()..=target.port().saturating_add(more)).contains(&port)
                })
        };
        claims.iter().any(leads_there)
            || stack.published.iter().any(|own| own.protocol == it.protocol && own.container_port == port)
    };
    let each = servers(stack).filter(|it| !is_published(it));
    let mut found = Vec::from_iter(each.map(|it| Unpublished {
        protocol: it.protocol,
        port: it.address.port(),
        address: it.address.ip(),
    }));
    found.sort();
    found.dedup();
    found.truncate(MAX_UNPUBLISHED);
    found
}

fn list(addresses: impl Iterator<Item = SocketAddr>) -> Option<String> {
    let mut all = Vec::from_iter(addresses);
    all.sort();
    all.dedup();
    let more =
        if all.len() > MAX_NAMED { format!(" and {} more", all.len() - MAX_NAMED) } else { String::new() };
    (!all.is_empty())
        .then(|| Vec::from_iter(all.iter().take(MAX_NAMED).map(SocketAddr::to_string)).join(" and ") + &more)
}

impl<'a> Teller<'a> {
    pub(super) fn no_listener(self, ending: &Ending<'a>, id: StackId, address: SocketAddr) -> Account {
        let stack = self.node.stack(id);
        let protocol = self.question.protocol;
        let port = address.port();
        let place = self.place(id);
        // On the host a port may be published with a rule and no socket.
        let rules = self.claims.iter().filter(|claim| {
            id == HOST
                && address == self.question.destination
                && claim.r#type == ClaimType::Forward
                && claim.ports().first <= port
                && port <= claim.ports().last()
        });
        let rules = rules.map(|claim| (claim.protocol, SocketAddr::new(claim.address, port)));
        let sockets =
            stack.listeners.iter().filter(|it| it.address.port() == port).map(|it| (it.protocol, it.address));
        let on_port = Vec::from_iter(
            rules
                .filter(|(own, at)| *own != protocol || !addresses_overlap(at.ip(), address.ip()))
                .chain(sockets),
        );
        let same_protocol = || on_port.iter().filter(|(own, _)| *own == protocol).map(|(_, at)| *at);
        let step = format!(
            "nothing listens on {address}{}",
            if id == HOST { String::new() } else { format!(" in {place}") }
        );
        let account = |cause: PathCause, reason: String, fix: String| {
            Account::new(cause, reason.clone(), format!("{step}; {reason}"), fix)
        };
        let publish = |to: u16, protocol: Protocol| {
            let suffix = if protocol == Protocol::Udp { "/udp" } else { "" };
            format!("-p {}:{to}{suffix}", self.question.destination.port())
        };
        if let Some(others) = list(same_protocol()) {
            let every = SocketAddr::new(Family::of(address.ip()).every_address(), port);
            return match id {
                HOST => account(
                    PathCause::WrongAddress,
                    format!("the port is open only on {others}"),
                    format!("Dial that address, or have the port bound or published on {every}"),
                ),
                _ if same_protocol()
                    .any(|it| it.is_ipv4() != address.is_ipv4() && it.ip().is_unspecified()) =>
                {
                    account(
                        PathCause::WrongAddress,
                        format!("the server listens only on {others}"),
                        format!("Dial an address of that family, or have the server listen on {every} too"),
                    )
                }
                _ => account(
                    PathCause::WrongAddress,
                    format!("the server listens only on {others}"),
                    format!("Have the server in {place} listen on {every}"),
                ),
            };
        } else if let Some(&(other, _)) = on_port.first() {
            let fix = if id == HOST {
                format!("Connect with {other}, or have the port bound or published for {protocol}")
            } else {
                format!("Publish it as {}", publish(port, other))
            };
            return account(
                PathCause::WrongProtocol,
                format!("port {port} is open there only for {other}"),
                fix,
            );
        }
        let elsewhere = || servers(stack).filter(|it| id != HOST && it.protocol == protocol);
        if let Some(best) = elsewhere().min_by_key(|it| (it.address.ip().is_loopback(), it.address.port())) {
            let others = list(elsewhere().map(|it| it.address)).unwrap_or_default();
            let unbind =
                if best.address.ip().is_loopback() { ", and have it listen on every address" } else { "" };
            let fix = match stack.owner.as_ref().is_some_and(|owner| owner.pod.is_some()) {
                true => format!(
                    "Make {} the pod's containerPort or the Service's targetPort{unbind}",
                    best.address.port()
                ),
                false => format!(
                    "Publish the port that it listens on, with {}{unbind}",
                    publish(best.address.port(), protocol)
                ),
            };
            return account(
                PathCause::WrongPort,
                format!("{place} listens on {others}, and not on port {port}"),
                fix,
            );
        }
        let fix = match self.translating_rule(ending).filter(|quoted| quoted.writer.is_none()) {
            Some(quoted) => format!("Start the server for {address}, or delete {}", quoted.place),
            None if id == HOST && !ending.steps.iter().any(|step| matches!(step, Step::Balanced { .. })) => {
                "Start the server, or publish the port".to_owned()
            }
            None => format!("Start the server in {place}. Its log may say why it does not listen"),
        };
        Account::plain(PathCause::NoListener, step, &fix)
    }
}
