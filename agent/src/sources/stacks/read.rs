//! Reads one network namespace.

use std::cell::RefCell;
use std::io;
use std::net::{IpAddr, SocketAddr};

use super::links;
use crate::model::ruleset::{Family, Network};
use crate::model::stack::{
    ConntrackUse, Link, LinkKind, Listener, Peer, RealServer, ServiceKey, Stack, VirtualService, stranger,
};
use crate::model::{Problem, Protocol};
use crate::sources::census::sock_diag::{self, CLOSED, Entry, LISTEN};
use crate::sources::netlink::Netlink;
use crate::sources::routing::Routing;
use crate::sources::{host, netfilter};

const MAX_LISTENERS: usize = 500_000;

/// A socket answers for the namespace that it was opened in, whichever thread asks.
#[derive(Default)]
pub struct Loaded {
    pub stack: Stack,
    pub routing: Option<RefCell<Routing>>,
    /// Only if there are ipsets to ask about.
    pub netfilter: Option<RefCell<Netlink>>,
}

/// The calling thread's namespace.
pub fn here() -> Loaded {
    let mut loaded = Loaded::default();
    let rest = fill(&mut loaded)
        .map_err(|error| Problem::without_fix(format!("cannot read the links and sockets: {error}")));
    loaded.stack.failure = rest.and_then(|()| add_rules(&mut loaded)).err();
    loaded
}

fn setting(name: &str) -> Option<u64> {
    host::read_text(&format!("/proc/sys/net/{name}")).ok()?.trim().parse().ok()
}

fn fill(loaded: &mut Loaded) -> io::Result<()> {
    let stack = &mut loaded.stack;
    let mut routing = Routing::open()?;
    let filtering = ["ip", "ip6"]
        .map(|family| setting(&format!("bridge/bridge-nf-call-{family}tables")).map(|on| on != 0));
    stack.links = links::list(&mut routing, filtering)?;
    loaded.routing = Some(routing.into());
    stack.forwards_ipv4 = forwards_ipv4();
    stack.forwards_ipv6 = setting("ipv6/conf/all/forwarding").is_some_and(|on| on != 0);
    stack.services_are_tracked = setting("ipv4/vs/conntrack").is_some_and(|on| on != 0);
    stack.conntrack = conntrack_use();
    stack.services = match host::read_text("/proc/thread-self/net/ip_vs") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        text => services(&text?),
    };
    let mut listeners = Vec::new();
    sock_diag::listening(|entry| add_listener(&mut listeners, entry))?;
    stack.listeners = bounded(listeners)?;
    Ok(())
}

fn add_rules(loaded: &mut Loaded) -> Result<(), Problem> {
    let rules = netfilter::read_all()?;
    let is_tracked = |family: &Family| {
        let tables = rules.tables.iter().filter(|table| table.id.scope.sees(*family));
        tables.flat_map(|table| table.chains.values().flatten()).any(|entry| entry.uses_conntrack)
    };
    loaded.stack.tracked = Family::ALL.into_iter().filter(is_tracked).collect();
    if !rules.ipsets.is_empty() {
        loaded.netfilter = Netlink::open(Some(rustix::net::netlink::NETFILTER)).ok().map(RefCell::new);
    }
    loaded.stack.rules = rules;
    Ok(())
}

fn add_listener(listeners: &mut Vec<Listener>, entry: Entry) {
    let [waiting, backlog] = entry.queues;
    if listeners.len() <= MAX_LISTENERS && entry.peer.port() == 0 {
        listeners.push(Listener {
            protocol: entry.protocol,
            address: entry.local,
            inode: entry.inode,
            link: Some(entry.link).filter(|link| *link != 0),
            is_ipv6_only: entry.is_ipv6_only,
            waiting,
            backlog: Some(backlog).filter(|_| entry.state == LISTEN),
        });
    }
}

/// What was cut off would read as absent.
fn bounded(listeners: Vec<Listener>) -> io::Result<Vec<Listener>> {
    match listeners.len() > MAX_LISTENERS {
        true => {
            Err(io::Error::other(format!("there are over {MAX_LISTENERS} listeners, which is the limit")))
        }
        false => Ok(listeners),
    }
}

/// What the host shows of a namespace that cannot be entered: its addresses, and a process's list of its sockets.
pub fn from_outside(host: &Loaded, path: &str, pid: Option<u32>) -> Loaded {
    let mut listeners = Vec::new();
    let mut list = |pid: u32| {
        for (protocol, state) in [(Protocol::Tcp, LISTEN), (Protocol::Udp, CLOSED)] {
            for is_ipv6 in [false, true] {
                sock_diag::from_proc(&pid.to_string(), protocol, is_ipv6, 1 << state, &mut |entry| {
                    add_listener(&mut listeners, entry)
                })?;
            }
        }
        io::Result::Ok(())
    };
    let listed =
        pid.map_or(Err(io::ErrorKind::PermissionDenied.into()), &mut list).and_then(|()| bounded(listeners));
    let failure = listed.as_ref().err().map(|error| {
        Problem::new(
            format!("cannot look into a network namespace: {error}"),
            "run portleak with sudo on the node",
        )
    });
    let listeners = listed.unwrap_or_default();
    let mut routing = host.routing.as_ref().map(RefCell::borrow_mut);
    let number = routing.as_mut().and_then(|routing| links::number_of(routing, path));
    let addresses =
        routing.as_mut().zip(number).and_then(|(routing, number)| links::addresses_in(routing, number).ok());
    let addresses = addresses.unwrap_or_else(|| {
        listeners.iter().map(|it| it.address.ip()).filter(|it| !it.is_unspecified()).collect()
    });
    let single = |address: &IpAddr| Network {
        address: *address,
        prefix: 8 * Family::of(*address).address_bytes() as u8,
    };
    let own = Vec::from_iter(addresses.iter().filter(|address| !address.is_loopback()).map(single));
    let link = |index: u32, kind: LinkKind| Link { index, kind, is_running: true, ..Link::default() };
    let mut links = vec![link(1, LinkKind::Loopback)];
    for outer in &host.stack.links {
        if let Some(inner) = outer.peer.filter(|peer| peer.namespace.is_some() && peer.namespace == number) {
            let peer = Some(Peer { namespace: None, index: outer.index });
            links.push(Link { peer, addresses: own.clone(), ..link(inner.index, LinkKind::Veth) });
        }
    }
    links.push(Link { addresses: own, ..link(0, LinkKind::Other) });
    Loaded {
        stack: Stack { is_closed: true, failure, links, listeners, ..Stack::default() },
        ..Loaded::default()
    }
}

pub fn forwards_ipv4() -> bool {
    setting("ipv4/ip_forward").is_some_and(|on| on != 0)
}

pub fn has_default_route() -> bool {
    Routing::open()
        .and_then(|mut routing| routing.route(stranger(Family::V4)))
        .is_ok_and(|route| route.is_some())
}

/// `None` if conntrack is not loaded.
pub fn conntrack_use() -> Option<ConntrackUse> {
    let counters = host::read_text("/proc/thread-self/net/stat/nf_conntrack").unwrap_or_default();
    let total = |name: &str| {
        let column = counters.lines().next()?.split_whitespace().position(|word| word == name)?;
        Some(
            counters
                .lines()
                .skip(1)
                .filter_map(|line| u64::from_str_radix(line.split_whitespace().nth(column)?, 16).ok())
                .sum(),
        )
    };
    Some(ConntrackUse {
        count: setting("netfilter/nf_conntrack_count")?,
        limit: setting("netfilter/nf_conntrack_max")?,
        evictions: total("early_drop").unwrap_or(0),
        drops: total("drop").unwrap_or(0),
    })
}

/// `/proc/net/ip_vs` has a line for each service, and then one for each of its servers. Reading it loads no module.
fn services(text: &str) -> Vec<VirtualService> {
    let endpoint = |word: &str| {
        let (address, port) = word.rsplit_once(':')?;
        let address = match address.strip_prefix('[') {
            Some(long) => long.strip_suffix(']')?.parse().ok()?,
            None => IpAddr::from(u32::from_str_radix(address, 16).ok()?.to_be_bytes()),
        };
        Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?))
    };
    let mut all: Vec<(Option<ServiceKey>, Vec<RealServer>)> = Vec::new();
    for line in text.lines() {
        match Vec::from_iter(line.split_whitespace())[..] {
            ["->", address, method, weight, ..] => {
                let server =
                    endpoint(address).map(|address| RealServer { address, is_translated: method == "Masq" });
                all.last_mut()
                    .into_iter()
                    .for_each(|(_, backends)| backends.extend(server.filter(|_| weight != "0")));
            }
            ["FWM", mark, ..] => {
                all.push((u32::from_str_radix(mark, 16).ok().map(ServiceKey::Mark), Vec::new()))
            }
            [protocol, address, ..] => {
                let key = Protocol::from_name(protocol)
                    .zip(endpoint(address))
                    .map(|(protocol, address)| ServiceKey::Address(protocol, address));
                all.push((key, Vec::new()));
            }
            _ => {}
        }
    }
    all.into_iter().filter_map(|(key, backends)| Some(VirtualService { key: key?, backends })).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ipvs_services_are_read_with_the_servers_that_take_connections() {
        let text = "IP Virtual Server version 1.2.1 (size=4096)
            Prot LocalAddress:Port Scheduler Flags
              -> RemoteAddress:Port Forward Weight ActiveConn InActConn
            TCP  0A600001:01BB rr
              -> 0A580002:0050      Masq    1      0          0
              -> 0A580003:0050      Masq    0      0          0
            SCTP 0A600001:01BB rr
              -> 0A580004:0050      Masq    1      0          0
            FWM  00000100 rr
              -> [fd00:0000:0000:0000:0000:0000:0000:0002]:0000      Route   1      0          0";
        let server =
            |address: &str, is_translated| RealServer { address: address.parse().unwrap(), is_translated };
        let by_address = ServiceKey::Address(Protocol::Tcp, "10.96.0.1:443".parse().unwrap());
        assert_eq!(
            services(text),
            [
                VirtualService { key: by_address, backends: vec![server("10.88.0.2:80", true)] },
                VirtualService { key: ServiceKey::Mark(256), backends: vec![server("[fd00::2]:0", false)] },
            ]
        );
    }
}
