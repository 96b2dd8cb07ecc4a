//! `cargo xtask demo`: real Docker leaks a port in a guest, and portleak catches it.

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};

use crate::agent::Binary;
use crate::guest::{Guest, Job};
use crate::shell;

pub fn run(binary: Binary) -> Result<()> {
    // In the guest, portleak always writes to a terminal: the serial line.
    let colour = io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let job = Job::python(if colour { "demo" } else { "demo --no-colour" }, &binary.path()?)?;
    let mut guest = Guest::default().start(&job)?;
    let mut line = shell::step("Booting the guest", || Ok(guest.next_line()))?;
    while let Some(text) = line {
        println!("{text}");
        line = guest.next_line();
    }
    ensure!(guest.wait()? == 0, "the demo did not go as planned");
    Ok(())
}
