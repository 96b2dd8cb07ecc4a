//! Joins the ledger, `report` and `reclaim`, for the agent and for a command's own ledger alike.

use crate::ledger::Ledger;
use crate::model::{Answer, Query, Time};
use crate::reclaim::plan;
use crate::report::Reporter;

pub fn reporter(ledger: &Ledger) -> Reporter<'_> {
    Reporter::new(ledger, plan::operations)
}

/// Only a look that began at `fresh_since` or later can give a plan.
pub fn answer(ledger: &Ledger, query: &Query, fresh_since: Time) -> Answer {
    let (reporter, node) = (reporter(ledger), ledger.node().to_owned());
    match query {
        Query::Scan => Answer::Scan(reporter.scan()),
        Query::Ports { patterns, detail } => Answer::Ports(reporter.ports(patterns, *detail)),
        Query::Why { subject, facts } => reporter.why(subject, facts),
        Query::Locate(name) => reporter.locate(name),
        Query::Surroundings(patterns) => Answer::Surroundings(reporter.surroundings(patterns)),
        Query::History => Answer::History(None),
        Query::Plan { subject, begun, automatic } => {
            let request = plan::Request { subject, begun, automatic: automatic.as_deref() };
            let decisions = plan::decide(ledger, &request, fresh_since).into_iter();
            Answer::Plans { node, plans: decisions.map(|decision| reporter.plan(decision)).collect() }
        }
        Query::Health => Answer::Health { node, sources: ledger.sources().values().cloned().collect() },
    }
}

pub fn mismatch() -> anyhow::Error {
    anyhow::anyhow!("the agent answered another question; restart it")
}
