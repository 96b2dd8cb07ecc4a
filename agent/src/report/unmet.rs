//! A port that a container has not got, and who had a free port last.

use std::net::SocketAddr;

use super::Reporter;
use crate::ledger::state::Claim;
use crate::model::text::shell_word;
use crate::model::{Fate, LastHolder, PortRange, Subject, Timestamp, UnmetCause, UnmetPort, Unserved};

const MAX_UNMET: usize = 8;

impl<'a> Reporter<'a> {
    pub(super) fn unserved_about(self, subject: &Subject) -> Vec<&'a Unserved> {
        let is_asked = |it: &&Unserved| {
            let is_its_service = matches!(subject, Subject::Container(name) if it.compose.as_ref().is_some_and(|own| *own.service == **name));
            let is_current = matches!(it.fate, Fate::Ignored { .. }) || self.ledger.time_of(it).is_some();
            is_current && (is_its_service || subject.is_about(it.wanted.port().into(), Some(&it.container)))
        };
        self.ledger.unserved().filter(is_asked).take(MAX_UNMET).collect()
    }

    pub(super) fn kept_down(self, ports: PortRange, leaked: &[&Claim]) -> Vec<UnmetPort> {
        self.ledger.kept_down(ports, leaked).filter_map(|it| self.unmet(it)).take(MAX_UNMET).collect()
    }

    pub(super) fn unmet(self, unserved: &Unserved) -> Option<UnmetPort> {
        let Unserved { container, wanted, fate, .. } = unserved;
        let cause = match fate {
            Fate::InUse => UnmetCause::InUse,
            Fate::NoSuchAddress => UnmetCause::NoSuchAddress,
            Fate::AskedTwice => UnmetCause::AskedTwice,
            Fate::Ignored { .. } => UnmetCause::Ignored,
            Fate::Exited(_) => return None,
        };
        // By name, which a person knows. Whatever has the name by then is what they would want.
        let name = container.name.as_deref().unwrap_or(container.short_id());
        let start =
            || format!("{} {}", self.ledger.tool_for(unserved).command("docker start"), shell_word(name));
        Some(UnmetPort {
            container: container.clone(),
            protocol: wanted.protocol,
            port: wanted.host.port(),
            address: wanted.host.ip(),
            cause,
            since: Timestamp::from_unix_millis(unserved.unix_millis),
            start_command: (cause == UnmetCause::InUse && container.pod.is_none()).then(start),
        })
    }

    /// `web 812 had it until 2 s ago, and exited with status 1.`
    pub(super) fn last_holder_in_words(self, last: &LastHolder) -> String {
        let process = last.process.as_ref().map(|it| {
            let home = last.owner.as_ref().map(ToString::to_string).or(it.unit.clone());
            format!("{} {}{}", it.comm, it.pid, home.map(|home| format!(" of {home}")).unwrap_or_default())
        });
        let who = process.or(last.owner.as_ref().map(|owner| format!("The {owner}"))).unwrap_or_default();
        let seconds = self.ledger.now().timestamp().unix_seconds().saturating_sub(last.until.unix_seconds());
        let when = if seconds < 600 { format!("{seconds} s ago") } else { last.until.to_string() };
        let end = match last.exit_status {
            Some(status @ 129..=192) => {
                format!(", and exited with status {status}, as after signal {}", status - 128)
            }
            Some(status) => format!(", and exited with status {status}"),
            None => String::new(),
        };
        format!("{who} had it until {when}{end}.")
    }
}

/// `None` where the cause is not in the container's own settings.
pub(super) fn own_cause(Unserved { container, wanted, fate, .. }: &Unserved) -> Option<String> {
    let port = wanted.port();
    Some(match fate {
        Fate::NoSuchAddress => format!(
            "The {container} could not have {}/{}: this host did not have that address. Publish the port on one that `ip address` lists, or on none.",
            SocketAddr::new(wanted.host.ip(), port.number),
            port.protocol
        ),
        Fate::AskedTwice => format!(
            "The {container} asks for port {port} twice, and collides with itself. Remove one of the two; merged Compose files add their ports up."
        ),
        Fate::Ignored { network, is_internal } => {
            let cause = match network.as_str() {
                "host" => format!(
                    "it uses the host's network, where its server has port {} itself",
                    wanted.container_port
                ),
                "none" => "it has no network".to_owned(),
                _ if *is_internal => {
                    format!("its network {network} is internal. Connect it to a network that is not")
                }
                _ => format!("its network {network} publishes no ports"),
            };
            format!("The {container} asks for port {port}, but Docker ignores that: {cause}.")
        }
        Fate::InUse | Fate::Exited(_) => return None,
    })
}
