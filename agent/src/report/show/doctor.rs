//! What `doctor` prints.

use crate::model::{Diagnosis, text};
use crate::report::screen::{Screen, Tone};

pub fn show(screen: &mut Screen, Diagnosis { node, checks, has_no_agent, .. }: &Diagnosis) {
    match checks.iter().filter(|check| !check.ok && !check.unsupported).count() {
        0 if checks.iter().any(|check| check.unsupported) => screen.paragraph(
            Tone::Warning,
            &format!("Nothing is broken on {node}, but its kernel does not allow all that portleak does."),
        ),
        0 if *has_no_agent => screen
            .paragraph(Tone::Warning, &format!("No agent runs on {node}. The host has all that one needs.")),
        0 => screen.paragraph(Tone::Good, &format!("All is well on {node}.")),
        failing => screen.paragraph(
            Tone::Warning,
            &format!("portleak is degraded on {node}: {} failed.", text::count(failing, "check")),
        ),
    }
    screen.blank();
    for check in checks {
        let (tone, mark) = match (check.ok, check.unsupported) {
            (true, _) => (Tone::Good, "ok"),
            (false, true) => (Tone::Warning, "limit"),
            (false, false) => (Tone::Bad, "FAIL"),
        };
        screen.hanging(&[(tone, mark, 6), (Tone::Strong, &check.name, 20)], &check.detail);
        if let Some(fix) = &check.fix {
            screen.hanging(&[(Tone::Plain, "", 26)], &format!("Fix: {fix}"));
        }
    }
}
