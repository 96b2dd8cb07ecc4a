//! The only place where portleak changes anything on the host.

use anyhow::Result;

use super::super::{client, screen};
use super::report::Done;
use crate::model::{Mapping, Operation, Port, Step, addresses_overlap};
use crate::outputs::control::Request;
use crate::outputs::state::StateDirectory;
use crate::settings::Settings;
use crate::sources::{conntrack, nat, signals};
use crate::text;

pub fn perform(settings: &Settings, port: Port, step: &Step) -> Result<Vec<Done>> {
    let result = act(step);
    let lines = match &result {
        Ok(done) => done
            .iter()
            .map(|done| {
                done.restore_command
                    .as_ref()
                    .map_or(done.what.clone(), |command| format!("{}; to put it back: {command}", done.what))
            })
            .collect(),
        Err(error) => vec![format!("cannot {}: {error:#}", step.action)],
    };
    for line in lines {
        record(settings, &format!("{port}: {line}"));
    }
    result
}

fn act(step: &Step) -> Result<Vec<Done>> {
    let just = |what: String| vec![Done { what, restore_command: None }];
    Ok(match &step.operation {
        Operation::DeleteRule(forward) => (nat::remove(forward)?.into_iter())
            .map(|removed| Done {
                what: format!("deleted {}", removed.what),
                restore_command: Some(removed.restore_command),
            })
            .collect(),
        Operation::DeleteFlows(mapping) => {
            just(format!("deleted {} to {}", text::count(delete_flows(mapping)?, "UDP flow"), mapping.target))
        }
        Operation::EndProcess(process) => {
            let who = step.action.trim_start_matches("end ").trim_end_matches(", which is stopped");
            just(
                signals::end_process(*process)?.map_or(format!("{who} had already ended"), |signal| {
                    format!("ended {who} with {signal}")
                }),
            )
        }
    })
}

/// A rule for every address of the host has flows on each of them.
fn delete_flows(mapping: &Mapping) -> Result<usize> {
    let is_its = |flow: &Mapping| {
        flow.target == mapping.target && addresses_overlap(flow.host.ip(), mapping.host.ip())
    };
    let flows = conntrack::udp_flows(&[mapping.host.port()].into())?;
    flows.iter().filter(|flows| is_its(&flows.mapping)).map(|flows| conntrack::delete(&flows.mapping)).sum()
}

/// In the state directory, and in the log of the agent if one runs.
fn record(settings: &Settings, line: &str) {
    if let Err(error) = StateDirectory::at(&settings.state_dir).journal(&text::plain(line)) {
        screen::remark(&format!("cannot add to reclaim.log in {}: {error}", settings.state_dir.display()));
    }
    let _ = client::send(&settings.state_dir, &Request::Log(line.to_owned()), None);
}
