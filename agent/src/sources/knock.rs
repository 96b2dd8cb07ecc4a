//! Asks the targets of rules and proxies whether anything is there. These are the only packets that
//! `reclaim` sends: a TCP connection that is closed at once, and the neighbour probe that comes before it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::net::sockopt;
use tokio::net::TcpSocket;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::conntrack;
use super::probes::OWN_TIME_TO_LIVE;
use super::routing::{Route, Routing};
use crate::model::{Mapping, Protocol, Reply};

/// The kernel repeats a neighbour probe after a second.
const PATIENCE: Duration = Duration::from_millis(1500);
/// Each takes a socket, and an entry in the kernel's table of neighbours.
pub const MAX_TARGETS: usize = 256;

/// For each address that has answered, the reply that shows the most.
pub async fn knock(mappings: &[Mapping]) -> Result<BTreeMap<IpAddr, Reply>> {
    let mut ports: BTreeMap<IpAddr, BTreeSet<u16>> = BTreeMap::new();
    for mapping in mappings {
        ports.entry(mapping.target.ip()).or_default().insert(mapping.target.port());
    }
    ensure!(ports.len() <= MAX_TARGETS, "the port leads to over {MAX_TARGETS} addresses");
    let mut routing = Routing::open()?;
    let mut on_link = BTreeMap::new();
    for address in ports.keys().copied() {
        let link = ask_link_anew(&mut routing, address).context("cannot send a neighbour probe")?;
        on_link.extend(link.map(|link| (address, link)));
    }
    let udp = Vec::from_iter(mappings.iter().copied().filter(|mapping| mapping.protocol == Protocol::Udp));
    let replies_before = conntrack::replies(&udp)?;

    let deadline = Instant::now() + PATIENCE;
    let mut calls = JoinSet::new();
    // A range may have more targets than can be tested. Each address gets its turn first.
    let mut targets =
        Vec::from_iter(ports.iter().flat_map(|(address, ports)| {
            ports.iter().enumerate().map(|(turn, port)| (turn, *address, *port))
        }));
    targets.sort_unstable();
    for (_, address, port) in targets.into_iter().take(MAX_TARGETS) {
        let socket = own_socket(address).context("cannot test a target")?;
        let call = timeout_at(deadline, socket.connect(SocketAddr::new(address, port)));
        calls.spawn(async move { (address, call.await.map(|stream| stream.map(drop))) });
    }
    let mut replies = Vec::new();
    for (address, outcome) in calls.join_all().await {
        match outcome.map(|connected| connected.map_err(|error| error.kind())) {
            Ok(Ok(())) => replies.push((address, Reply::Connection)),
            // On a link the neighbour's reply decides, since this host's own firewall may have refused.
            Ok(Err(ErrorKind::ConnectionRefused)) if !on_link.contains_key(&address) => {
                replies.push((address, Reply::Reset));
            }
            _ => {}
        }
    }
    if !udp.is_empty() {
        sleep_until(deadline).await;
    }
    for (flow, packets) in conntrack::replies(&udp)? {
        if replies_before.get(&flow).is_none_or(|before| *before < packets) {
            replies.push((flow.0, Reply::Flows));
        }
    }
    for (address, link) in on_link {
        if routing.neighbour(link, address)?.is_some_and(|neighbour| neighbour.has_just_answered) {
            replies.push((address, Reply::Neighbour));
        }
    }
    replies.sort_by_key(|(_, reply)| matches!(reply, Reply::Connection | Reply::Flows));
    Ok(replies.into_iter().collect())
}

/// One that the probes do not take for a client's.
fn own_socket(target: IpAddr) -> std::io::Result<TcpSocket> {
    let socket = if target.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    match target {
        IpAddr::V4(_) => sockopt::set_ip_ttl(&socket, OWN_TIME_TO_LIVE.into())?,
        IpAddr::V6(_) => sockopt::set_ipv6_unicast_hops(&socket, Some(OWN_TIME_TO_LIVE))?,
    }
    Ok(socket)
}

/// Returns the link, if the address is on one where the kernel asks for its neighbours. The entry that it
/// has may be from the dead container, so that is dropped.
fn ask_link_anew(routing: &mut Routing, address: IpAddr) -> std::io::Result<Option<u32>> {
    let Some(Route { is_local: false, gateway: None, link }) = routing.route(address)? else {
        return Ok(None);
    };
    if routing.neighbour(link, address)?.is_some_and(|neighbour| neighbour.is_fixed) {
        return Ok(None);
    }
    routing.forget_neighbour(link, address)?;
    Ok(Some(link))
}
