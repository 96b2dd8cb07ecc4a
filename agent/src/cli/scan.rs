//! `portleak scan`

use anyhow::Result;

use super::ledger_client::LedgerClient;
use super::screen;
use super::{Exit, args};
use crate::daemon::answers::mismatch;
use crate::daemon::tracer::Tracer;
use crate::model::{Answer, Query};
use crate::report::show::scan::show;
use crate::settings::Settings;

pub fn run(settings: &Settings, args: args::Scan) -> Result<Exit> {
    let mut client = LedgerClient::new(settings);
    let Answer::Scan(mut scan) = client.ask(&Query::Scan)? else { return Err(mismatch()) };
    if args.strict {
        let surroundings = client.surroundings(Vec::new())?;
        scan.unreachable = Tracer::new(&surroundings).unreachable(&surroundings.ports.ports);
    }
    screen::print_as(args.common.output, &scan, show)?;
    let fails = args.strict && !(scan.broken.is_empty() && scan.unreachable.is_empty());
    Ok(Exit::of_search(!scan.leaks.is_empty() || fails, scan.blind))
}
