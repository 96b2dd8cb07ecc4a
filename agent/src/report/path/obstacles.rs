//! The words and the fix for each thing that stops a connection.

use std::net::IpAddr;

use super::Teller;
use crate::model::ruleset::{Bytes, Family, Network};
use crate::model::stack::{HOST, Link, NoRoute, Pause, Server, StackId};
use crate::model::text::{self, shell_word};
use crate::model::{PathCause, PathRule};
use crate::path::connection::{Ending, Obstacle};
use crate::profiles;

const UNTIL_REBOOT: &str = "It lasts until a reboot, so set it in /etc/sysctl.d too";

pub struct Account {
    pub cause: PathCause,
    /// It follows "clients time out: ".
    pub reason: String,
    /// It ends the list of steps.
    pub step: String,
    pub rule: Option<PathRule>,
    pub note: Option<String>,
    pub fix: String,
    pub commands: Vec<String>,
    /// Where in its chain the command inserts a rule.
    pub position: usize,
}

impl Account {
    pub fn new(cause: PathCause, reason: String, step: String, fix: String) -> Self {
        Self { cause, reason, step, rule: None, note: None, fix, commands: Vec::new(), position: 0 }
    }

    pub fn plain(cause: PathCause, reason: String, fix: &str) -> Self {
        Self::new(cause, reason.clone(), reason, fix.to_owned())
    }

    fn with(self, command: Option<String>) -> Self {
        Self { commands: command.into_iter().collect(), ..self }
    }
}

impl<'a> Teller<'a> {
    pub(super) fn account(self, ending: &Ending<'a>, obstacle: &Obstacle<'a>) -> Account {
        let no_route = |reason: String, fix: &str| Account::plain(PathCause::NoRoute, reason, fix);
        let server = ending.reached.as_ref().and_then(|reached| reached.server.as_ref());
        let name = || server.map(|server| self.server(server)).unwrap_or_default();
        match *obstacle {
            Obstacle::Filtered(ref stopped) => self.filtered(stopped),
            Obstacle::NoListener { stack, address } => self.no_listener(ending, stack, address),
            Obstacle::NoForwarding { stack, link, family } => self.no_forwarding(stack, link, family),
            Obstacle::NobodyThere { stack, link, address, found_on } => {
                self.nobody_there(ending, (stack, link), address, found_on)
            }
            Obstacle::NoRoute { stack, to, why } => {
                let place = self.place(stack);
                let reason = match why {
                    NoRoute::Missing | NoRoute::Unread => format!("{place} has no route to {to}"),
                    NoRoute::Unreachable | NoRoute::Prohibited => {
                        format!("a route of {place} refuses packets to {to}")
                    }
                    NoRoute::Discarded => {
                        format!("a route or routing rule of {place} discards packets to {to}")
                    }
                };
                no_route(reason, &format!("Mend the route that `ip rule` and `ip route get {to}` show there"))
            }
            Obstacle::ReversePath { link, sender, back, .. } => {
                let way = back.map_or("there is no route back".to_owned(), |back| {
                    format!("the route back leads to {}", back.name)
                });
                let reason = format!(
                    "the reverse-path filter drops what {sender} sends to {}, since {way}",
                    link.name
                );
                no_route(
                    reason,
                    &format!(
                        "Have the route to {sender} lead to {}. If a container network has its subnet, give that network another",
                        link.name
                    ),
                )
            }
            Obstacle::Martian { link, .. } => {
                let name = link.map_or("another link", |link| &link.name);
                let reason = format!("the kernel lets no loopback address onto {name}");
                no_route(reason, "Use an address that is not loopback, on both sides of the rule")
            }
            Obstacle::NoHairpin { port } => {
                let reason =
                    "the bridge does not send a container's packet back to that container".to_owned();
                no_route(
                    reason,
                    "Turn on hairpin mode for its port of the bridge. It lasts as long as the container",
                )
                .with(Some(format!("bridge link set dev {} hairpin on", shell_word(&port.name))))
            }
            Obstacle::Untranslated { flow, bridge } => {
                let reason = format!(
                    "a packet from {} arrives without its NAT, and is not recognised",
                    flow.source.ip()
                );
                match bridge {
                    Some(bridge) => no_route(
                        reason,
                        &format!(
                            "Have {} pass its frames through netfilter: load br_netfilter, and turn on net.bridge.bridge-nf-call-iptables",
                            bridge.name
                        ),
                    ),
                    None => no_route(reason, "Have conntrack see the connection in both directions"),
                }
            }
            Obstacle::ConntrackFull(table) => {
                let reason =
                    format!("the conntrack table is full, with {} entries of {}", table.count, table.limit);
                let limit = table.roomier_limit();
                Account::plain(
                    PathCause::ConntrackFull,
                    reason,
                    &format!("Make the table larger. {UNTIL_REBOOT}"),
                )
                .with(Some(format!("sysctl -w net.netfilter.nf_conntrack_max={limit}")))
            }
            Obstacle::NoBackend { service } => {
                let reason = format!("the IPVS service on {service} has no backend");
                Account::plain(
                    PathCause::NoListener,
                    reason,
                    "Give the Service a ready pod, or else another port",
                )
            }
            Obstacle::QueueFull(listener) => {
                let reason = format!(
                    "the accept queue of {} is full, with {} waiting",
                    name(),
                    text::count(listener.waiting as usize, "connection")
                );
                match server.and_then(|server| self.resume(server)) {
                    Some(paused) => {
                        Account { cause: PathCause::QueueFull, step: reason.clone(), reason, ..paused }
                    }
                    None => Account::plain(
                        PathCause::QueueFull,
                        reason,
                        "Find out why it accepts too slowly or not at all, and restart it if it hangs",
                    ),
                }
            }
            Obstacle::Paused if let Some(paused) = server.and_then(|server| self.resume(server)) => paused,
            Obstacle::Paused | Obstacle::Reserved => {
                let holder = server.map(super::holder).unwrap_or_default();
                let reason = format!(
                    "they come to the socket with which {holder} only reserves the port, and which serves nobody"
                );
                Account::plain(
                    PathCause::NoListener,
                    reason,
                    "Dial an address that the engine's rule covers, or have the engine write its rule again",
                )
            }
        }
    }

    /// `None` if the server is not paused.
    fn resume(self, server: &Server) -> Option<Account> {
        let name = self.server(server);
        let unpause = server.owner.as_ref().filter(|owner| owner.pod.is_none()).and_then(|owner| {
            let client = profiles::of(owner.runtime?).client?;
            Some(server.tool.command(&format!("{client} unpause {}", shell_word(owner.short_id()))))
        });
        let (state, command) = match server.pause? {
            Pause::Frozen => ("paused", unpause),
            Pause::Stopped => (
                "stopped by a signal",
                server.holders.first().map(|holder| format!("kill -CONT {}", holder.pid)),
            ),
        };
        Some(
            Account::plain(
                PathCause::Paused,
                format!("{name} is {state}"),
                &format!("It is {state}; let it go on"),
            )
            .with(command),
        )
    }

    fn no_forwarding(self, id: StackId, link: &Link, family: Family) -> Account {
        let (reason, setting) = match family {
            Family::V6 => ("IPv6 forwarding is off".to_owned(), "net.ipv6.conf.all.forwarding=1".to_owned()),
            Family::V4 if !self.node.stack(id).forwards_ipv4 => {
                ("IPv4 forwarding is off".to_owned(), "net.ipv4.ip_forward=1".to_owned())
            }
            Family::V4 => (
                format!("IPv4 forwarding is off for {}", link.name),
                format!("net/ipv4/conf/{}/forwarding=1", link.name),
            ),
        };
        let reason = if id == HOST { reason } else { format!("{reason} in {}", self.place(id)) };
        Account::plain(PathCause::NoForwarding, reason, &format!("Turn forwarding on. {UNTIL_REBOOT}"))
            .with((id == HOST).then(|| format!("sysctl -w {}", shell_word(&setting))))
    }

    fn nobody_there(
        self,
        ending: &Ending,
        (id, link): (StackId, &Link),
        address: IpAddr,
        found_on: Option<&Link>,
    ) -> Account {
        let name = &link.name;
        let subnet = link.addresses.iter().find(|own| own.contains(address)).and_then(|own| subnet_of(*own));
        match found_on {
            _ if ending.source == Some(address) => Account::plain(
                PathCause::NoRoute,
                format!("the replies go to {name}, whose route has the client's address {address}"),
                &format!("Give the network on {name} another subnet, or remove it"),
            ),
            Some(other) => Account::plain(
                PathCause::NoRoute,
                format!("the route to {address} leads to {name}, but the address is on {}", other.name),
                &format!("Delete the route that wins. It comes back whenever {name} comes up, so remove that network too"),
            )
            .with(subnet.filter(|_| id == HOST && !link.is_running).map(|subnet| format!("ip route del {subnet} dev {}", shell_word(name)))),
            None => Account::plain(
                PathCause::NoRoute,
                format!("the route to {address} leads to {name}, where nothing shows that address or has answered for it"),
                "Start what should have the address, or remove the rule or route that leads there",
            ),
        }
    }
}

fn subnet_of(own: Network) -> Option<Network> {
    let bytes = Bytes::address(own.address);
    let host_bits = 8 * bytes.length as u32 - u32::from(own.prefix);
    let number = bytes.number.checked_shr(host_bits)? << host_bits;
    Some(Network { address: Family::of(own.address).address(&Bytes { number, ..bytes }.to_vec())?, ..own })
}
