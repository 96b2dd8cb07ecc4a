//! `portleak exposed`

use anyhow::{Context, Result, ensure};

use super::ledger_client::LedgerClient;
use super::{Exit, args, screen};
use crate::model::stack::{HOST, Node};
use crate::model::{BlindSpot, Exposure, OpenPort, PortSet, SCHEMA};
use crate::path::exposure::{Door, Search, search_host, search_neighbours};
use crate::report::path::exposure::{blind_spot, open_port};
use crate::report::show::exposed::show;
use crate::settings::Settings;
use crate::sources::stacks::Stacks;

pub fn run(settings: &Settings, args: args::Exposed) -> Result<Exit> {
    let surroundings = LedgerClient::new(settings).without_grace().surroundings(Vec::new())?;
    let node = Stacks::new(&surroundings);
    let claims = &surroundings.ports.ports;
    let doors = match args.from.map(|client| client.to_canonical()) {
        Some(client) => {
            let doors = Door::for_client(&node, client);
            ensure!(
                !doors.is_empty(),
                "{client} is no client outside: no link that leads outside has an address for it; see `ip route get {client}`"
            );
            doors
        }
        None => Door::all(&node)
            .context("cannot read the routes, of which there may be at most 65,536; give --from ADDRESS")?,
    };
    let allowed = args.allow.map(|ports| PortSet::from_iter(ports.into_iter().flat_map(|it| it.ranges())));
    let list = |search: &Search| {
        let mut open =
            Vec::from_iter(search.openings.iter().map(|it| open_port(&node, it, allowed.as_ref())));
        open.sort_by_key(|it| (!it.surprise, it.port, it.protocol, it.to));
        open
    };
    let search = search_host(&node, &doors, claims);
    let mut blind_spots = Vec::from_iter(search.gaps.iter().map(|gap| blind_spot(&node, gap)));
    if let Some(problem) = &node.stack(HOST).failure {
        blind_spots = vec![BlindSpot { source: "paths".to_owned(), reason: problem.to_string() }];
    }
    let neighbours = list(&search_neighbours(&node, &doors, claims));
    let exposure = Exposure {
        schema: SCHEMA,
        node: surroundings.ports.node.clone(),
        exposed: list(&search),
        neighbours: neighbours.into_iter().map(|it| OpenPort { surprise: false, ..it }).collect(),
        blind: !blind_spots.is_empty(),
        blind_spots,
    };
    screen::print_as(args.common.output, &exposure, |screen, it| show(screen, it, allowed.is_some()))?;
    Ok(Exit::of_search(exposure.exposed.iter().any(|it| it.surprise), exposure.blind))
}
