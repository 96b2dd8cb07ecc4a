//! The words of alerts.

use super::automatic::act_in_words;
use super::words::{blocked_party, dead_owner, still_down, were_turned_away};
use crate::model::{About, Act, AutoOutcome, BrokenPort, Leak, Open, PortSet, Status, text};

pub const AFTER_REBOOT: &str = "The node has been rebooted.";
pub const AFTER_LOSS: &str = "The agent has lost its record of that, and alerts anew if it finds it again.";

pub fn leak_line(status: Status, node: &str, leak: &Leak) -> String {
    let (port, ports) = (leak.key(), leak.ports());
    let (these_are, it) = (these_are(ports, node), if ports.has_several() { "They" } else { "It" });
    let owner = dead_owner(leak);
    match status {
        Status::Resolved => {
            format!(
                "{these_are} no longer leaked. {it} had been taken for {owner}.{}",
                still_down(&leak.kept_down)
            )
        }
        Status::Firing => {
            let evidence = leak.claims.first().map_or("", |claim| &claim.evidence);
            let blocking = harm_line(leak);
            format!(
                "{these_are} leaked ({}): {owner} is dead; {evidence}.{blocking} Next: portleak why {port}",
                leak.kind.name()
            )
        }
    }
}

pub fn broken_line(status: Status, node: &str, broken: &BrokenPort) -> String {
    let (these_are, port) = (these_are(broken.ports(), node), broken.ports().first_port());
    let BrokenPort { kind, owner, evidence, .. } = broken;
    match status {
        Status::Resolved => format!("{these_are} no longer broken for {owner}."),
        Status::Firing => {
            format!("{these_are} broken ({}): {evidence}. Next: portleak why {port}", kind.name())
        }
    }
}

pub fn reclaim_line(node: &str, leak: &Leak, act: &Act) -> String {
    format!(
        "Port {} on {node} was left behind by {}. Automatic reclaim {}.{}",
        leak.ports(),
        dead_owner(leak),
        act_in_words(act),
        if act.outcome == AutoOutcome::Done { still_down(&leak.kept_down) } else { String::new() }
    )
}

pub fn finish(mut line: String, folded: usize) -> String {
    if folded > 0 {
        line += &format!(" The same goes for {}; see portleak scan.", text::count(folded, "other port"));
    }
    // Chat services obey <!channel> and <URL|text>, and a name could hold either.
    text::plain(&line).replace('<', "‹").replace('>', "›")
}

fn harm_line(leak: &Leak) -> String {
    let blocked: Vec<String> = leak.blocked.iter().map(blocked_party).collect();
    let blocks = match leak.blocking {
        _ if !blocked.is_empty() => format!(" It blocks {}.", blocked.join(", ")),
        true => " It blocks a workload.".to_owned(),
        false => String::new(),
    };
    if leak.turned_away == 0 { blocks } else { format!("{blocks} {}.", were_turned_away(leak.turned_away)) }
}

fn these_are(ports: impl Into<PortSet>, node: &str) -> String {
    let ports = ports.into();
    if ports.count() > 1 {
        format!("Ports {ports} on {node} are")
    } else {
        format!("Port {ports} on {node} is")
    }
}

/// For a leak that is sent again, because it has turned harmful.
pub fn update_line(node: &str, leak: &Leak) -> String {
    format!("Update: {}", leak_line(Status::Firing, node, leak))
}

/// One line for all the leaked ports of one container. `worst` is the one to tell of.
pub fn leak_incident(status: Status, node: &str, ports: PortSet, worst: &Leak) -> String {
    let these_are = these_are(ports, node);
    let owner = dead_owner(worst);
    if status == Status::Resolved {
        return format!("{these_are} no longer leaked by {owner}.{}", still_down(&worst.kept_down));
    }
    let astray = worst.misroutes_to.as_ref().map(|other| format!(" Its traffic goes to {other}."));
    format!(
        "{these_are} leaked ({}): {owner} is dead.{}{} Next: portleak why {}",
        worst.kind.name(),
        harm_line(worst),
        astray.unwrap_or_default(),
        worst.ports().first_port()
    )
}

pub fn broken_incident(status: Status, node: &str, ports: PortSet, first: &BrokenPort) -> String {
    let these_are = these_are(ports, node);
    let owner = &first.owner;
    match status {
        Status::Resolved => format!("{these_are} no longer broken for {owner}."),
        Status::Firing => format!(
            "{these_are} broken ({}): traffic does not reach {owner}. Next: portleak why {}",
            first.kind.name(),
            first.ports().first_port()
        ),
    }
}

/// The end of an incident that an earlier agent announced.
pub fn earlier_incident(node: &str, parts: &[&Open], remark: &str) -> String {
    let trouble = match parts.iter().find_map(|it| it.call.as_deref()) {
        Some(About::Leak(leak)) => format!("leaked by {}", dead_owner(leak)),
        Some(About::Broken(broken)) => format!("broken for {}", broken.owner),
        None if parts.iter().any(|it| it.is_broken) => "broken".to_owned(),
        None => "leaked".to_owned(),
    };
    let ports = PortSet::from_iter(parts.iter().map(|it| it.ports));
    format!("{} no longer {trouble}. {remark}", these_are(ports, node))
}

pub fn with_messages_left_out(text: &str, left_out: usize) -> String {
    format!("{text} {} left out; see portleak scan.", text::count(left_out, "further message"))
}
