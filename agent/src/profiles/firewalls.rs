//! The programs that write filter rules: how to tell their rules, and how their users open a port.

use std::net::IpAddr;

use crate::model::ruleset::Table;
use crate::model::text::shell_word;
use crate::model::{Port, Runtime};

/// Cilium and Calico's eBPF mode make these links, and handle packets before any rule does.
pub const LINKS_OF_BPF_DATA_PLANES: [&str; 2] = ["cilium_host", "bpfin.cali"];
/// Docker leaves this chain to the administrator. It sees packets after DNAT.
pub const DOCKER_USER: &str = "DOCKER-USER";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Writer {
    /// `is_users` for a rule that someone has added with `ufw`, and not for its default policy.
    Ufw {
        is_users: bool,
    },
    /// `is_default` where no rule of the zone's has matched.
    Firewalld {
        zone: Option<String>,
        is_default: bool,
    },
    Fail2ban {
        jail: String,
    },
    KubeProxy {
        service: Option<String>,
    },
    Engine(Runtime),
    Other(&'static str),
}

/// What shows whose a rule is.
pub struct Traces<'a> {
    pub table: &'a Table,
    /// From the base chain to the rule's own.
    pub chains: Vec<&'a str>,
    /// Of the jumps and of the rule, in that order.
    pub comments: Vec<&'a str>,
    /// The sets that the rule searches.
    pub sets: Vec<&'a str>,
    /// The chains that the rules before it jump to, the nearest first.
    pub earlier_jumps: Vec<&'a str>,
    pub is_policy: bool,
}

/// The exception that the advice writes into this chain lets Docker's own rules have their say after it.
pub fn exception_returns(chain: &str) -> bool {
    chain == DOCKER_USER
}

pub fn writer(traces: &Traces) -> Option<Writer> {
    let table = traces.table.id.name.as_str();
    let chain = *traces.chains.last()?;
    let has_prefix = |prefixes: &[&str]| prefixes.iter().any(|prefix| chain.starts_with(prefix));
    let is_ufws = |name: &&str| name.starts_with("ufw-") || name.starts_with("ufw6-");
    let mut jails = traces.sets.iter().chain([&chain]).filter_map(|name| jail(table, name));
    Some(match () {
        _ if let Some(jail) = jails.next() => Writer::Fail2ban { jail: jail.to_owned() },
        _ if is_ufws(&chain) && !chain.contains("-before-") && !chain.contains("-not-local") => {
            Writer::Ufw { is_users: chain.contains("-user-") }
        }
        _ if traces.is_policy && traces.earlier_jumps.iter().any(is_ufws) => Writer::Ufw { is_users: false },
        _ if let Some(known) = super::chain(table, chain) => {
            known.maker.map_or(Writer::Other("CNI"), Writer::Engine)
        }
        _ if table == "firewalld"
            || traces.chains.iter().any(|name| name.ends_with("_ZONES") || name.ends_with("_POLICIES")) =>
        {
            let zone = traces.chains.iter().chain(&traces.earlier_jumps).find_map(|name| zone(name));
            let is_default = !["_pre", "_deny", "_post"].iter().any(|suffix| chain.ends_with(suffix));
            Writer::Firewalld { zone: zone.map(str::to_owned), is_default }
        }
        _ if table == "kube-proxy" || chain.starts_with("KUBE-") => {
            Writer::KubeProxy { service: service(traces) }
        }
        _ if chain == DOCKER_USER => return None,
        _ if chain == "DOCKER-INGRESS" => Writer::Other("Swarm"),
        _ if table == "docker-bridges" || has_prefix(&["DOCKER"]) => Writer::Engine(Runtime::Docker),
        _ if table == "netavark" || has_prefix(&["NETAVARK"]) => Writer::Engine(Runtime::Podman),
        _ if table == "incus" || table == "lxd" => Writer::Engine(Runtime::Incus),
        _ if table == "libvirt_network" || has_prefix(&["LIBVIRT_"]) => Writer::Other("libvirt"),
        _ if has_prefix(&["cali-"]) => Writer::Other("Calico"),
        _ if has_prefix(&["ts-"]) => Writer::Other("Tailscale"),
        _ => return None,
    })
}

fn jail<'a>(table: &str, name: &'a str) -> Option<&'a str> {
    match table.starts_with("f2b-") {
        true => name.strip_prefix("addr-set-").or(name.strip_prefix("addr6-set-")),
        false => name.strip_prefix("f2b-"),
    }
}

/// The first of a zone's chains has no suffix.
fn zone(chain: &str) -> Option<&str> {
    let name = chain.strip_prefix("filter_").unwrap_or(chain);
    name.strip_prefix("IN_").or(name.strip_prefix("FWD_")).filter(|zone| !zone.starts_with("policy_"))
}

/// Under iptables a comment starts with `NAMESPACE/NAME[:PORT]`. Under nftables a chain is called
/// `KIND-HASH-NAMESPACE/NAME/PROTOCOL/PORT`.
fn service(traces: &Traces) -> Option<String> {
    let in_chain = |name: &&str| {
        name.splitn(3, '-').nth(2).filter(|_| traces.table.id.name == "kube-proxy").map(str::to_owned)
    };
    let in_comment = |text: &&str| text.split([' ', ':']).next().map(str::to_owned);
    let names =
        traces.chains.iter().filter_map(in_chain).chain(traces.comments.iter().filter_map(in_comment));
    names
        .filter(|name| name.contains('/'))
        .map(|name| Vec::from_iter(name.split('/').take(2)).join("/"))
        .next()
}

impl Writer {
    pub fn name(&self) -> String {
        match self {
            Self::Ufw { .. } => "ufw".to_owned(),
            Self::Firewalld { .. } => "firewalld".to_owned(),
            Self::Fail2ban { .. } => "fail2ban".to_owned(),
            Self::KubeProxy { .. } => "kube-proxy".to_owned(),
            Self::Engine(runtime) => runtime.to_string(),
            Self::Other(name) => (*name).to_owned(),
        }
    }
}

/// The packets that are to be let through, as a filter sees them.
pub struct Opening {
    /// `None` is everyone.
    pub client: Option<IpAddr>,
    pub port: Port,
    /// The address that they are forwarded to. `None` if they end on this host.
    pub target: Option<IpAddr>,
    pub is_ipv6: bool,
}

impl Opening {
    /// `replaces` for when a rule for just this port stops it: ufw changes that one, and would not add its twin.
    pub fn with_ufw(&self, replaces: bool) -> String {
        let Port { number, protocol } = self.port;
        let from = self.client.map_or("any".to_owned(), |client| client.to_string());
        let place = if replaces { "" } else { "prepend " };
        match (self.target, self.client) {
            (Some(target), _) => {
                format!("ufw route {place}allow proto {protocol} from {from} to {target} port {number}")
            }
            (None, Some(_)) => format!("ufw {place}allow proto {protocol} from {from} to any port {number}"),
            (None, None) => format!("ufw {place}allow {}", self.port),
        }
    }

    /// For now, and for after a reload. A rich rule with this priority comes before those that deny.
    pub fn with_firewalld(&self, zone: &str, is_default: bool) -> [String; 2] {
        let Port { number, protocol } = self.port;
        let family = if self.is_ipv6 { "ipv6" } else { "ipv4" };
        let source = self.client.map(|client| format!(" source address={client}")).unwrap_or_default();
        let change = match self.client {
            None if is_default => format!("--add-port={}", self.port),
            _ => format!(
                "--add-rich-rule=rule priority=-32768 family={family}{source} port port={number} protocol={protocol} accept"
            ),
        };
        ["", " --permanent"]
            .map(|keep| format!("firewall-cmd{keep} --zone={} {}", shell_word(zone), shell_word(&change)))
    }
}

pub fn unban(jail: &str, client: IpAddr) -> String {
    format!("fail2ban-client set {} unbanip {client}", shell_word(jail))
}
