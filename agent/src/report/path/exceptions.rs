//! A rule that stops a connection, and the narrowest exception to it, in the commands of whoever wrote the rule.

use std::net::IpAddr;

use super::obstacles::Account;
use super::rules::{Quoted, in_ufws_words, plain_match};
use super::{OUTSIDE, Teller};
use crate::model::ruleset::{ChainKind, Family, Scope, Span, Stage};
use crate::model::stack::HOST;
use crate::model::text::shell_word;
use crate::model::{PathCause, Port};
use crate::path::connection::{Leg, Stopped};
use crate::path::syntax;
use crate::profiles::firewalls::{self, DOCKER_USER, Opening, Writer};

const UNTIL_RELOAD: &str = "It lasts until the rules are loaded again, so add it where they are kept too";

impl<'a> Teller<'a> {
    pub(super) fn filtered(self, stopped: &Stopped<'a>) -> Account {
        let quoted = self.quote(&stopped.at);
        let (verb, done) = if stopped.rejects { ("rejects", "rejected") } else { ("drops", "dropped") };
        let (them, what) = match stopped.leg {
            Leg::Request => ("them", String::new()),
            Leg::Ack => ("their last ACK", "the last ACK is ".to_owned()),
            _ => ("the replies", "the reply is ".to_owned()),
        };
        let whose = self.in_writers_words(stopped, &quoted);
        let reason = match &quoted.writer {
            Some(Writer::KubeProxy { service: Some(service) }) => {
                format!("kube-proxy {verb} {them} for the Service {service}")
            }
            _ => format!("{} {verb} {them}", whose.as_deref().unwrap_or("a firewall rule")),
        };
        let step = format!(
            "{what}{done} by {}{}",
            whose.map(|whose| whose + ", in ").unwrap_or_default(),
            quoted.place
        );
        let (fix, commands) = self.exception(stopped, &quoted);
        Account {
            rule: Some(quoted.rule),
            note: self.surprise(stopped),
            commands,
            position: stopped.at.index,
            ..Account::new(PathCause::Filtered, reason, step, fix)
        }
    }

    pub(super) fn in_writers_words(self, stopped: &Stopped<'a>, quoted: &Quoted) -> Option<String> {
        Some(match quoted.writer.as_ref()? {
            Writer::Ufw { is_users: true } => format!("`{}`", in_ufws_words(&stopped.at)?),
            Writer::Ufw { .. } => {
                let traffic = match stopped.stage {
                    Stage::Forward => "routed",
                    Stage::Output => "outgoing",
                    _ => "incoming",
                };
                format!("ufw's default for {traffic} traffic")
            }
            Writer::Firewalld { zone: Some(zone), .. } => format!("firewalld's zone {zone}"),
            Writer::Fail2ban { jail } => format!("fail2ban's jail {jail}"),
            Writer::KubeProxy { service: Some(service) } => format!("kube-proxy for the Service {service}"),
            writer => format!("a rule of {}'s", writer.name()),
        })
    }

    /// What people most often have not reckoned with.
    fn surprise(self, stopped: &Stopped<'a>) -> Option<String> {
        let entry = stopped.at.entry()?;
        let port = stopped.flow.destination.port();
        if !stopped.leg.is_clients() {
            Some("This chain sees replies too, and the rule does not spare them.".to_owned())
        } else if stopped.is_translated && entry.span != Span::ALL && port != self.question.destination.port()
        {
            let all = if stopped.at.chain == DOCKER_USER {
                format!(", so the rule hits every container's port {port}")
            } else {
                String::new()
            };
            Some(format!("This chain sees the port after DNAT{all}."))
        } else {
            None
        }
    }

    /// The client as the stopped packet, or its connection, has it. `None` stands for everyone outside.
    fn excepted_client(self, stopped: &Stopped) -> Option<IpAddr> {
        let address = match stopped.original.filter(|_| stopped.is_excepted_by_connection()) {
            Some(original) => original.source,
            None if stopped.leg.is_clients() => stopped.flow.source,
            None => stopped.flow.destination,
        };
        (self.from != OUTSIDE).then_some(address.ip())
    }

    fn exception(self, stopped: &Stopped<'a>, quoted: &Quoted) -> (String, Vec<String>) {
        let who = if self.from == OUTSIDE { "everyone" } else { "this client alone" };
        let opening = Opening {
            client: (self.from != OUTSIDE).then_some(stopped.flow.source.ip()),
            port: Port { number: stopped.flow.destination.port(), protocol: self.question.protocol },
            target: (stopped.stage == Stage::Forward).then_some(stopped.flow.destination.ip()),
            is_ipv6: stopped.flow.destination.is_ipv6(),
        };
        let is_hosts_request = stopped.at.stack == HOST && stopped.leg == Leg::Request;
        let (fix, commands) = match &quoted.writer {
            Some(Writer::Ufw { .. }) if is_hosts_request && stopped.stage != Stage::Output => {
                let exact = (
                    opening.client.map(|it| it.to_string()),
                    Some((Span::one(opening.port.number), Some(opening.port.protocol))),
                );
                let replaces =
                    opening.target.is_none() && stopped.at.entry().and_then(plain_match) == Some(exact);
                (format!("Have ufw open the port to {who}"), vec![opening.with_ufw(replaces)])
            }
            Some(Writer::Firewalld { zone: Some(zone), is_default })
                if is_hosts_request && stopped.stage == Stage::Input =>
            {
                (
                    format!("Have firewalld open the port to {who}, now and for good"),
                    opening.with_firewalld(zone, *is_default).into(),
                )
            }
            Some(Writer::Fail2ban { jail }) if is_hosts_request => (
                "Have fail2ban lift the ban".to_owned(),
                vec![firewalls::unban(jail, stopped.flow.source.ip())],
            ),
            Some(Writer::KubeProxy { service: Some(service) }) => (
                format!(
                    "Give the Service {service} a ready pod that this node may use, or else another port"
                ),
                Vec::new(),
            ),
            Some(Writer::Engine(engine)) => (
                format!(
                    "{engine} wrote this rule, and keeps it. Publish the port on an address that the client may dial"
                ),
                Vec::new(),
            ),
            Some(writer) => {
                (format!("Allow it in {}, which would undo a change to its rules", writer.name()), Vec::new())
            }
            None => match self.raw_exception(stopped) {
                Some(command) => (format!("Let this port through, for {who}. {UNTIL_RELOAD}"), vec![command]),
                None => ("Change that rule, or put an exception in front of it".to_owned(), Vec::new()),
            },
        };
        (fix, commands)
    }

    /// A rule that goes just before the one that stops it, so that whatever comes earlier still holds.
    fn raw_exception(self, stopped: &Stopped<'a>) -> Option<String> {
        let at = &stopped.at;
        let base = at.trail.first().map_or(at.chain, |(chain, _)| chain);
        // To accept in a NAT chain would skip the DNAT as well.
        at.table.hooks.iter().find(|hook| hook.chain == base && hook.kind != ChainKind::Nat)?;
        let enter = match at.stack {
            HOST => String::new(),
            other => format!("nsenter --target {} --net ", self.node.stack(other).pid?),
        };
        Some(
            enter
                + &if at.table.is_of_iptables() {
                    self.with_iptables(stopped)
                } else {
                    self.with_nft(stopped)?
                },
        )
    }

    fn with_iptables(self, stopped: &Stopped<'a>) -> String {
        let at = &stopped.at;
        let client = self.excepted_client(stopped);
        let from = |option: &str| client.map(|client| format!(" {option} {client}")).unwrap_or_default();
        let matches = match stopped.original.filter(|_| stopped.is_excepted_by_connection()) {
            Some(original) => {
                let to = if stopped.is_translated {
                    "--ctstate DNAT".to_owned()
                } else {
                    format!("--ctorigdst {}", original.destination.ip())
                };
                format!(
                    "-m conntrack {to} --ctorigdstport {}{}",
                    original.destination.port(),
                    from("--ctorigsrc")
                )
            }
            None if stopped.leg.is_clients() => format!(
                "-d {} --dport {}{}",
                stopped.flow.destination.ip(),
                stopped.flow.destination.port(),
                from("-s")
            ),
            None => format!(
                "-s {} --sport {}{}",
                stopped.flow.source.ip(),
                stopped.flow.source.port(),
                from("-d")
            ),
        };
        let table =
            if at.table.id.name == "filter" { String::new() } else { format!(" -t {}", at.table.id.name) };
        let chain = shell_word(at.chain);
        let place = match at.index {
            _ if at.entry().is_none() => format!("-A {chain}"),
            0 => format!("-I {chain}"),
            index => format!("-I {chain} {}", index + 1),
        };
        let verdict = if firewalls::exception_returns(at.chain) { "RETURN" } else { "ACCEPT" };
        format!(
            "{}{table} {place} -p {} {matches} -j {verdict}",
            syntax::iptables_program(&at.table.id),
            self.question.protocol
        )
    }

    /// `None` for a name that nft would not read as one, since it has no way to quote it.
    fn with_nft(self, stopped: &Stopped<'a>) -> Option<String> {
        let at = &stopped.at;
        let is_name = |name: &str| {
            name.starts_with(|it: char| it.is_ascii_alphabetic())
                && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_./".contains(&it))
        };
        (is_name(&at.table.id.name) && is_name(at.chain)).then_some(())?;
        let protocol = self.question.protocol;
        let ip = Scope::One(Family::of(stopped.flow.destination.ip())).name();
        let client = self.excepted_client(stopped);
        let from = |field: &str| client.map(|client| format!(" {field} {client}")).unwrap_or_default();
        let flow = stopped.flow;
        let matches = match stopped.original.filter(|_| stopped.is_excepted_by_connection()) {
            Some(original) => {
                let to = if stopped.is_translated {
                    "ct status dnat".to_owned()
                } else {
                    format!("ct original {ip} daddr {}", original.destination.ip())
                };
                let from = from(&format!("ct original {ip} saddr"));
                format!(
                    "meta l4proto {protocol} {to} ct original proto-dst {}{from}",
                    original.destination.port()
                )
            }
            None if stopped.leg.is_clients() => {
                format!(
                    "{ip} daddr {} {protocol} dport {}{}",
                    flow.destination.ip(),
                    flow.destination.port(),
                    from(&format!("{ip} saddr"))
                )
            }
            None => format!(
                "{ip} saddr {} {protocol} sport {}{}",
                flow.source.ip(),
                flow.source.port(),
                from(&format!("{ip} daddr"))
            ),
        };
        let chain = format!("{} {} {}", at.table.id.scope.name(), at.table.id.name, at.chain);
        Some(match at.entry() {
            Some(entry) => format!("nft insert rule {chain} position {} {matches} accept", entry.handle),
            None => format!("nft add rule {chain} {matches} accept"),
        })
    }
}
