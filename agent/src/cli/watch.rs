//! `portleak watch`

use anyhow::Result;

use super::Exit;
use super::agent_socket;
use super::args::{Format, Watch};
use super::screen::{self, Screen};
use crate::model::{WatchLine, text};
use crate::report::show::watch::show;
use crate::serve::control::Request;
use crate::serve::watch::Filter;
use crate::settings::Settings;

pub fn run(settings: &Settings, watch: Watch) -> Result<Exit> {
    let explain = |failure: agent_socket::Failure| failure.explain(&settings.state_dir);
    let filter = Filter { ports: watch.port, containers: watch.container };
    let mut reply =
        agent_socket::send(&settings.state_dir, &Request::Watch(filter), None).map_err(explain)?;
    end_quietly_on_interrupt();
    screen::remark("portleak is watching; press Ctrl-C to stop");
    let mut screen = Screen::for_stdout();
    loop {
        let line: WatchLine = reply.next().map_err(explain)?;
        let is_read = match watch.output {
            Format::Json => screen::try_print(
                &(text::json_for_terminal(&serde_json::to_string(&line)?).into_owned() + "\n"),
            )?,
            Format::Text => {
                show(&mut screen, &line);
                screen.flush()?
            }
        };
        if !is_read {
            return Ok(Exit::Fine);
        }
    }
}

/// Being interrupted is how a watch is meant to end, so the status is 0.
fn end_quietly_on_interrupt() {
    extern "C" fn end(_: libc::c_int) {
        // SAFETY: `_exit` may be called from a signal handler, and each line has been flushed.
        unsafe { libc::_exit(0) }
    }
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler has the signature that `signal` expects, and only exits.
        unsafe { libc::signal(signal, end as extern "C" fn(libc::c_int) as libc::sighandler_t) };
    }
}
