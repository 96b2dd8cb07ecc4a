//! `portleak ports`

use anyhow::Result;

use super::Exit;
use super::args::Format;
use super::judge::{Judge, mismatch};
use super::screen::{self, Screen, Tone};
use crate::model::{Answer, ClaimReport, ClaimType, Owner, Query};
use crate::settings::Settings;

pub fn run(settings: &Settings, format: Format) -> Result<Exit> {
    let Answer::Ports(ports) = Judge::new(settings).ask(&Query::Ports)? else { return Err(mismatch()) };
    if format == Format::Json {
        return screen::print_json(&ports).map(|()| Exit::Fine);
    }
    let mut screen = Screen::new();
    screen.table(
        ["PORT", "ADDRESS", "TYPE", "STATE", "OWNER", "HELD BY"],
        ports.ports.iter().map(row).collect(),
    );
    if !ports.blind_spots.is_empty() {
        screen.blank();
        screen.blind_spots(&ports.blind_spots);
    }
    screen.flush().map(|_| Exit::Fine)
}

fn row(claim: &ClaimReport) -> (Tone, [String; 6]) {
    let cells = [
        format!("{}/{}", claim.port, claim.protocol),
        claim.address.to_string(),
        if claim.listening == Some(false) { "bound" } else { claim.r#type.name() }.to_owned(),
        claim.state.name().to_owned(),
        owner_label(claim.owner.as_ref()),
        held_by(claim),
    ];
    (claim.state.into(), cells)
}

pub fn owner_label(owner: Option<&Owner>) -> String {
    owner.map_or("-".to_owned(), Owner::label)
}

pub fn held_by(claim: &ClaimReport) -> String {
    match (&claim.holders[..], claim.r#type, claim.target) {
        ([holder], ..) => format!("{} {}", holder.comm, holder.pid),
        ([holder, others @ ..], ..) => format!("{} {} +{}", holder.comm, holder.pid, others.len()),
        (_, ClaimType::Forward, Some(target)) => format!("rule to {target}"),
        (_, ClaimType::Conntrack, Some(target)) => format!("flows to {target}"),
        _ => "no process".to_owned(),
    }
}
