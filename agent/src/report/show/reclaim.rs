//! What `reclaim` prints.

use crate::model::{ClaimType, Done, Outcome, PortReport, Reclaimed, Refusal, State, Subject};
use crate::report::screen::{Screen, Tone};
use crate::report::words::ports_are;

pub fn show_plans(screen: &mut Screen, report: &Reclaimed, subject: &Subject, will_act: bool) {
    if report.ports.is_empty() && report.outcome != Outcome::Refused {
        screen.paragraph(Tone::Good, &format!("Nothing to reclaim: portleak finds no leak of {subject}."));
    } else if report.ports.is_empty() {
        screen.paragraph(
            Tone::Warning,
            &format!("Nothing to reclaim: no port is taken for {subject}. portleak scan lists the leaks."),
        );
    }
    for port in &report.ports {
        if let Some(refusal) = &port.refusal {
            show_refusal(screen, &name_of(port), refusal);
            continue;
        }
        let by = if port.is_broken { "published by" } else { "leaked by" };
        let owner = port.owner.as_ref().map(|owner| format!(", {by} {owner}")).unwrap_or_default();
        screen.paragraph(Tone::Strong, &format!("Plan for {}{owner}", name_of(port)));
        for (step, number) in port.steps.iter().zip(1..) {
            screen.field(&format!("Step {number}"), &step.action);
        }
        super::why::show_kept_down(screen, if will_act { &[] } else { &port.kept_down }, false);
        port.notes.iter().filter(|_| !will_act).for_each(|note| screen.field("Note", note));
    }
    if report.ports.iter().any(|port| port.refusal.is_none()) {
        screen.blank();
        if !will_act {
            screen.paragraph(Tone::Plain, "Nothing has been changed. To carry the plan out, add --yes.");
        }
    }
}

pub fn show_result(screen: &mut Screen, report: &Reclaimed) {
    screen.blank();
    let mut notes: Vec<&String> = Vec::new();
    for port in report.ports.iter().filter(|port| port.sign.is_some()) {
        port.refusal.iter().for_each(|refusal| show_refusal(screen, &name_of(port), refusal));
    }
    for port in report.ports.iter().filter(|port| port.refusal.is_none()) {
        port.failure.iter().for_each(|failure| screen.field("Failed", failure));
        let (name, it_is) = (name_of(port), ports_are(port.ports()));
        match port.remaining.iter().max_by_key(|claim| claim.state) {
            _ if port.is_broken && port.failure.is_some() => {}
            _ if port.is_broken => {
                screen.paragraph(Tone::Good, &format!("No flow passes by the rule for {name} now."))
            }
            None if port.is_engine_unheard => {
                screen.paragraph(Tone::Warning, &format!("No socket or rule takes {name} now."))
            }
            None if port.has_started => screen.paragraph(Tone::Good, &format!("The leak on {name} is gone.")),
            None => screen.paragraph(Tone::Good, &format!("{it_is} free.")),
            Some(claim) if claim.state == State::Leaked || claim.r#type == ClaimType::Reservation => {
                screen.paragraph(Tone::Bad, &format!("{it_is} still leaked: {}.", claim.evidence))
            }
            Some(claim) => screen.paragraph(
                Tone::Good,
                &format!(
                    "The leak on {name} is gone. What takes {} now is {}: {}.",
                    if port.range.is_some() { claim.ports().to_string() } else { "the port".to_owned() },
                    claim.state.name(),
                    claim.evidence
                ),
            ),
        }
        super::why::show_kept_down(screen, &port.kept_down, port.remaining.is_empty());
        notes.extend(port.notes.last());
    }
    notes.dedup();
    notes.into_iter().for_each(|note| screen.field("Note", note));
}

fn name_of(port: &PortReport) -> String {
    format!("{} {}", if port.range.is_some() { "ports" } else { "port" }, port.ports())
}

pub fn show_refusal(screen: &mut Screen, what: &str, refusal: &Refusal) {
    screen.paragraph(Tone::Warning, &format!("Refusing to reclaim {what}: {}.", refusal.reason));
    screen.field(
        "Instead",
        &format!("{}{}", refusal.instead, if refusal.commands.is_empty() { "." } else { ":" }),
    );
    refusal.commands.iter().for_each(|command| screen.command(command));
    refusal.would_stop.iter().for_each(|what| screen.field("It stops", what));
}

pub fn show_done(screen: &mut Screen, done: &Done) {
    screen.field(
        "Done",
        &format!("{}{}", done.what, if done.restore_command.is_some() { ". To put it back:" } else { "" }),
    );
    done.restore_command.iter().for_each(|command| screen.command(command));
}
