//! `portleak scan`

use anyhow::Result;

use super::Exit;
use super::args::Format;
use super::ledger_client::LedgerClient;
use super::screen;
use crate::daemon::answers::mismatch;
use crate::model::{Answer, Query};
use crate::report::show::scan::show;
use crate::settings::Settings;

pub fn run(settings: &Settings, format: Format) -> Result<Exit> {
    let Answer::Scan(scan) = LedgerClient::new(settings).ask(&Query::Scan)? else { return Err(mismatch()) };
    screen::print_as(format, &scan, show)?;
    Ok(Exit::of_search(!scan.leaks.is_empty(), scan.blind))
}
