//! `portleak watch`

use anyhow::Result;

use super::Exit;
use super::args::{Format, Watch};
use super::client;
use super::screen::{self, Screen, Tone};
use crate::model::{Activity, WatchLine};
use crate::outputs::control::Request;
use crate::outputs::watch::Filter;
use crate::settings::Settings;
use crate::text;

pub fn run(settings: &Settings, watch: Watch) -> Result<Exit> {
    let explain = |failure: client::Failure| failure.explain(&settings.state_dir);
    let filter = Filter { ports: watch.port, containers: watch.container };
    let mut reply = client::send(&settings.state_dir, &Request::Watch(filter), None).map_err(explain)?;
    screen::remark("portleak is watching; press Ctrl-C to stop");
    let mut screen = Screen::new();
    loop {
        let line: WatchLine = reply.next().map_err(explain)?;
        let tone = match line.event {
            Activity::Leak => Tone::Bad,
            Activity::Resolved => Tone::Good,
            Activity::Death | Activity::Lost => Tone::Warning,
            _ if line.error.is_some() => Tone::Warning,
            _ => Tone::Plain,
        };
        let is_read = match watch.output {
            Format::Json => {
                screen::try_print(&(text::json_for_terminal(serde_json::to_string(&line)?) + "\n"))?
            }
            Format::Text => {
                screen.line(&[
                    (Tone::Plain, &line.time),
                    (tone, &format!("  {:<10}", line.event.name())),
                    (Tone::Plain, &line.text),
                ]);
                screen.flush()?
            }
        };
        if !is_read {
            return Ok(Exit::Fine);
        }
    }
}
