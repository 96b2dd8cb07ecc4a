//! Whether a port is served: a connection reaches the server itself, or a UDP socket is bound behind it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use super::ledger_client::LedgerClient;
use crate::model::{
    Answer, ClaimReport, ClaimType, ContainerId, Explanation, Holder, Owner, Port, PortIndex, PortPattern,
    Protocol, Query, State, Subject, addresses_overlap, socket_covers,
};
use crate::sources::host;
use crate::sources::servers::{self, Ends};

/// For a connection, and for a proxy to pass it on.
const PATIENCE: Duration = Duration::from_secs(1);
/// A proxy whose own connection is refused has closed ours by then.
const SETTLING: Duration = Duration::from_millis(200);

/// The error says in a few words why not.
type Outcome = Result<(), String>;

/// The first port that is not served, and why. A port without a protocol is served if either protocol is.
pub fn unserved(client: &mut LedgerClient, subject: &Subject, story: &Explanation) -> Option<String> {
    let claims: PortIndex<&ClaimReport> = story.claims.iter().map(|claim| (claim.ports(), claim)).collect();
    let mut prober = Prober { client, pids: BTreeMap::new(), is_blind: story.blind };
    each_port(subject).find_map(|one| {
        let mut failure = None;
        for (port, claim) in ways_in(&claims, one) {
            match prober.check(claim, port, one.address) {
                Ok(()) => return None,
                Err(why) => drop(failure.get_or_insert(format!("{port}: {why}"))),
            }
        }
        failure.or(Some(format!("something to listen on {one}")))
    })
}

/// The first port that nothing could serve. It costs no connection.
pub fn unclaimed(subject: &Subject, claims: &[ClaimReport]) -> Option<String> {
    let claims: PortIndex<&ClaimReport> = claims.iter().map(|claim| (claim.ports(), claim)).collect();
    let lacking = each_port(subject).find(|one| ways_in(&claims, *one).is_empty());
    lacking.map(|one| format!("something to listen on {one}"))
}

fn each_port(subject: &Subject) -> impl Iterator<Item = PortPattern> {
    let each = |it: &PortPattern| {
        let it = *it;
        (it.number..=it.last).map(move |number| PortPattern { number, last: number, ..it })
    };
    subject.patterns().iter().flat_map(each)
}

/// The living rules and sockets that a client of this port could meet. A rule hides what is behind it.
fn ways_in<'a>(claims: &PortIndex<&'a ClaimReport>, one: PortPattern) -> Vec<(Port, &'a ClaimReport)> {
    let mut ways = Vec::new();
    for port in one.ports() {
        let mut rules: Vec<IpAddr> = Vec::new();
        let mut on_port = Vec::from_iter(claims.on(port).copied());
        on_port.sort_by_key(|claim| claim.r#type);
        for claim in on_port {
            let is_asked = match (claim.r#type, one.address) {
                (ClaimType::Forward | ClaimType::Socket, None) => true,
                (ClaimType::Forward, Some(asked)) => addresses_overlap(claim.address, asked),
                (ClaimType::Socket, Some(asked)) => socket_covers(claim.address, asked),
                _ => false,
            };
            let hides = |rule: &IpAddr| {
                addresses_overlap(*rule, claim.address) && (rule.is_unspecified() || *rule == claim.address)
            };
            if !is_asked || rules.iter().any(hides) {
                continue;
            }
            rules.extend((claim.r#type == ClaimType::Forward).then_some(claim.address));
            // Without root no socket is judged. One whose holder is in sight can still be tried.
            let is_unjudged = claim.state == State::Unknown
                && claim.owner.is_none()
                && !claim.holders.is_empty()
                && !host::is_privileged();
            if (claim.state == State::Healthy || is_unjudged)
                && claim.owner_died.is_none()
                && claim.listening != Some(false)
            {
                ways.push((port, claim));
            }
        }
    }
    ways
}

struct Prober<'a, 'b> {
    client: &'a mut LedgerClient<'b>,
    /// A process of each container that has been looked for.
    pids: BTreeMap<ContainerId, Option<u32>>,
    is_blind: bool,
}

impl Prober<'_, '_> {
    fn check(&mut self, claim: &ClaimReport, port: Port, asked: Option<IpAddr>) -> Outcome {
        let address = address_to_dial(claim, port, asked)?;
        let inside = claim.owner.as_ref().map(|owner| self.running_process(owner)).transpose()?;
        let target = target_of(claim, port);
        if claim.r#type == ClaimType::Socket && self.is_servers_own(claim, inside) {
            return check_own(claim, address);
        }
        match (port.protocol, claim.r#type, inside, target) {
            (Protocol::Tcp, ClaimType::Forward, _, Some(target)) => connect(target).map(drop),
            (Protocol::Tcp, ClaimType::Socket, Some(pid), _) => check_through_proxy(address, pid, target),
            (Protocol::Udp, _, Some(pid), Some(target)) if is_passed_on(claim) => check_bound(pid, target),
            _ => Err("it cannot be checked, because portleak does not see where it leads".to_owned()),
        }
    }

    fn running_process(&mut self, owner: &Owner) -> Result<u32, String> {
        let locate = || match self.client.ask(&Query::Locate(owner.id.to_string())) {
            Ok(Answer::Located { pid, .. }) => Some(pid),
            _ => None,
        };
        match *self.pids.entry(owner.id.clone()).or_insert_with(locate) {
            None => Err(format!("no process of {owner} is found")),
            Some(pid) if servers::is_paused(pid) => Err(format!("{owner} is paused")),
            Some(pid) => Ok(pid),
        }
    }

    fn is_servers_own(&self, claim: &ClaimReport, inside: Option<u32>) -> bool {
        let mut holders = claim.holders.iter();
        match inside.map(servers::network_of) {
            _ if claim.target.is_some() => false,
            // The kernel's own, unless its holder is out of sight.
            _ if claim.holders.is_empty() => !self.is_blind,
            Some(network) => network.is_some() && holders.any(|it| servers::network_of(it.pid) == network),
            None => !holders.any(|it| servers::is_proxy(it.pid, &it.comm)),
        }
    }
}

/// An engine's daemon only reserves the port, and a stopped proxy passes nothing on.
fn is_passed_on(claim: &ClaimReport) -> bool {
    let passes_on = |it: &Holder| servers::is_proxy(it.pid, &it.comm) && !servers::is_paused(it.pid);
    claim.r#type == ClaimType::Forward || claim.holders.iter().any(passes_on)
}

fn target_of(claim: &ClaimReport, port: Port) -> Option<SocketAddr> {
    let shift =
        if claim.range.is_some_and(|it| it.one_target) { 0 } else { port.number.saturating_sub(claim.port) };
    claim.target.map(|target| SocketAddr::new(target.ip(), target.port().saturating_add(shift)))
}

fn address_to_dial(claim: &ClaimReport, port: Port, asked: Option<IpAddr>) -> Result<SocketAddr, String> {
    let own = claim.address.to_canonical();
    let asked = asked.map_or(own, |asked| asked.to_canonical());
    if asked.is_ipv4() && own.is_ipv6() && servers::takes_ipv4(port) != Some(true) {
        return Err("the socket on [::] takes only IPv6".to_owned());
    }
    let address = match asked {
        _ if !own.is_unspecified() => own,
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        // A host may have IPv6 switched off, and a server on [::] all the same.
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) if !is_local(Ipv6Addr::LOCALHOST.into()) => {
            Ipv4Addr::LOCALHOST.into()
        }
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        one if is_local(one) => one,
        other => return Err(format!("{other} is not an address of this host")),
    };
    Ok(SocketAddr::new(address, port.number))
}

fn is_local(address: IpAddr) -> bool {
    UdpSocket::bind((address, 0)).is_ok()
}

fn connect(address: SocketAddr) -> Result<TcpStream, String> {
    TcpStream::connect_timeout(&address, PATIENCE).map_err(|error| match error.kind() {
        ErrorKind::ConnectionRefused => format!("nothing listens on {address} yet"),
        ErrorKind::TimedOut => {
            format!("{address} does not answer; it drops connections, or its queue is full")
        }
        _ => format!("{address} cannot be reached: {error}"),
    })
}

fn check_own(claim: &ClaimReport, address: SocketAddr) -> Outcome {
    let are_all = |is_it: fn(&Holder) -> bool| !claim.holders.is_empty() && claim.holders.iter().all(is_it);
    if are_all(|holder| servers::is_paused(holder.pid)) {
        Err("the process that has it is paused".to_owned())
    } else if are_all(|holder| holder.comm == "systemd") {
        Err("only systemd has it, and a connection would start its service".to_owned())
    } else if claim.protocol == Protocol::Tcp {
        connect(address).map(drop)
    } else {
        Ok(())
    }
}

/// A proxy accepts whether or not a server is there, so the connection must show up in the container.
fn check_through_proxy(address: SocketAddr, pid: u32, target: Option<SocketAddr>) -> Outcome {
    let before = BTreeSet::from_iter(sockets_of(pid, Protocol::Tcp)?);
    let listening = before.iter().filter(|it| it.peer.is_none()).map(|it| it.local.port());
    let ports = BTreeSet::from_iter(listening.filter(|port| target.is_none_or(|it| it.port() == *port)));
    if ports.is_empty() {
        return Err("nothing listens behind it yet".to_owned());
    }
    let mut stream = connect(address)?;
    let began = Instant::now();
    stream.set_read_timeout(Some(SETTLING)).map_err(|error| error.to_string())?;
    let is_new = |it: &Ends| ports.contains(&it.local.port()) && !before.contains(it);
    while began.elapsed() < PATIENCE {
        let is_open =
            stream.read(&mut [0]).map_or_else(|error| error.kind() == ErrorKind::WouldBlock, |n| n > 0);
        // Where the container's port is not known, the new connection may be another client's to another.
        if (is_open || target.is_some()) && sockets_of(pid, Protocol::Tcp)?.iter().any(is_new) {
            return Ok(());
        } else if !is_open {
            break;
        }
    }
    Err("a connection does not get through to the container".to_owned())
}

fn check_bound(pid: u32, target: SocketAddr) -> Outcome {
    let sockets = sockets_of(pid, Protocol::Udp)?;
    let on_port = sockets.iter().filter(|it| it.peer.is_none() && it.local.port() == target.port());
    let addresses = Vec::from_iter(on_port.map(|it| it.local.ip()));
    if addresses.iter().any(|bound| addresses_overlap(*bound, target.ip())) {
        return Ok(());
    }
    let port = Port { number: target.port(), protocol: Protocol::Udp };
    match addresses.contains(&Ipv6Addr::UNSPECIFIED.into()).then(|| servers::takes_ipv4_beside(pid, port)) {
        Some(Some(true)) => Ok(()),
        Some(None) => Err("it takes CAP_SYS_ADMIN to check that its socket on [::] takes IPv4".to_owned()),
        _ => Err(format!("no socket is bound to {target} yet")),
    }
}

fn sockets_of(pid: u32, protocol: Protocol) -> Result<Vec<Ends>, String> {
    servers::sockets_beside(pid, protocol)
        .map_err(|error| format!("its container's sockets cannot be read: {error}"))
}
