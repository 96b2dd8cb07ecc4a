//! What `watch` prints.

use crate::model::{Activity, WatchLine};
use crate::report::screen::{Screen, Tone};

pub fn show(screen: &mut Screen, line: &WatchLine) {
    let tone = match line.event {
        Activity::Leak | Activity::Broken => Tone::Bad,
        Activity::Resolved | Activity::Recovered => Tone::Good,
        Activity::Death | Activity::Lost => Tone::Warning,
        _ if line.error.is_some() => Tone::Warning,
        _ => Tone::Plain,
    };
    let event = format!("  {:<10}", line.event.name());
    screen.line(&[(Tone::Plain, &line.time.to_string()), (tone, &event), (Tone::Plain, &line.text)]);
}
