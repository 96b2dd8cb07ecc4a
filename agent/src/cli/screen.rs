//! Standard output and standard error.

use std::io::{self, IsTerminal, Write};
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::Serialize;

use super::args::Format;
use crate::model::text;
pub use crate::report::screen::{Screen, Tone};

/// Says whether the reader is still there. One that has gone, such as `head`, is no error.
pub fn try_print(text: &str) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    is_read(stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()))
}

fn is_read(written: io::Result<()>) -> Result<bool> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true).context("cannot write the output"),
    }
}

pub fn print(text: &str) -> Result<()> {
    try_print(text).map(drop)
}

/// Written as it is made, since a range of ports can come to hundreds of megabytes.
pub fn print_json(value: &impl Serialize) -> Result<()> {
    let mut out = JsonForTerminal(io::BufWriter::with_capacity(64 << 10, io::stdout().lock()));
    let written = serde_json::to_writer_pretty(&mut out, value).map_err(io::Error::from);
    is_read(written.and_then(|()| writeln!(out)).and_then(|()| out.flush())).map(drop)
}

/// serde_json writes whole characters only.
struct JsonForTerminal<W>(W);

impl<W: Write> Write for JsonForTerminal<W> {
    fn write(&mut self, json: &[u8]) -> io::Result<usize> {
        self.0.write_all(text::json_for_terminal(&String::from_utf8_lossy(json)).as_bytes())?;
        Ok(json.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Prints a report as JSON, or as `show` writes it.
pub fn print_as<T: Serialize>(format: Format, report: &T, show: impl FnOnce(&mut Screen, &T)) -> Result<()> {
    if format == Format::Json {
        return print_json(report);
    }
    let mut screen = Screen::for_stdout();
    show(&mut screen, report);
    screen.flush().map(drop)
}

/// A line on standard error.
pub fn remark(line: &str) {
    let _ = writeln!(io::stderr(), "{}", text::plain(line));
}

impl Screen {
    pub fn for_stdout() -> Self {
        let is_unwanted = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
        let mut screen = Self::plain(SystemTime::now());
        screen.has_colour = io::stdout().is_terminal() && !is_unwanted && !is_dumb;
        screen
    }

    /// Prints what has been added since the last time, and says whether the reader is still there.
    pub fn flush(&mut self) -> Result<bool> {
        try_print(&std::mem::take(&mut self.text))
    }
}
