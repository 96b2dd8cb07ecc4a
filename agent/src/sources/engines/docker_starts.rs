//! The containers that Docker is starting. It lists them as created or exited until the start has ended,
//! but it holds each one's lock all that time, so a question about that container gets no answer.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use tokio::task::JoinSet;

use super::docker_unserved::HostConfig;
use super::{Endpoint, Listing, files, transport};
use crate::model::{ContainerId, EngineState, ListedContainer, Published, Reservation};

/// An answer that is merely slow makes a leak wait, which is the safe mistake.
const TIME_TO_INSPECT: Duration = Duration::from_millis(700);
const MAX_ASKED: usize = 256;
const MAX_FILE_BYTES: u64 = 8 << 20;

fn bindings(listing: &Listing) -> impl Iterator<Item = &Reservation> {
    listing.store.iter().flat_map(|store| store.reservations.iter())
}

/// The containers that have a port in Docker's store, and are not listed as running.
pub fn not_running(listing: &Listing) -> Vec<ContainerId> {
    let mut ids = BTreeSet::from_iter(bindings(listing).filter_map(|it| it.record.container.as_ref()));
    for listed in listing.containers.iter().filter(|listed| listed.state == EngineState::Running) {
        ids.remove(&listed.owner.id);
    }
    ids.into_iter().take(MAX_ASKED).cloned().collect()
}

/// Marks those of `ids` that are starting, and gives them their ports. With `more`, those are asked about
/// too, and a container that has no network yet gets the ports in its settings.
pub async fn mark(
    endpoint: &Endpoint,
    listing: &mut Listing,
    mut ids: Vec<ContainerId>,
    more: Option<&[ContainerId]>,
) -> Result<()> {
    ids.extend(more.into_iter().flatten().cloned());
    let may_be_starting =
        |listed: &&ListedContainer| listed.state != EngineState::Running && ids.contains(&listed.owner.id);
    let asked = listing.containers.iter().filter(may_be_starting).map(|listed| listed.owner.id.clone());
    let locked = locked(endpoint, asked.take(MAX_ASKED).collect()).await?;
    let mut containers = std::mem::take(&mut listing.containers);
    for listed in &mut containers {
        if locked.contains(&listed.owner.id) {
            listed.state = EngineState::Starting;
        }
        if listed.state == EngineState::Starting {
            take_bindings(listed, listing);
            if more.is_some() && listed.published.is_none() {
                listed.published = asked_for(endpoint, listed.owner.id.clone()).await;
            }
        }
    }
    listing.containers = containers;
    Ok(())
}

async fn locked(endpoint: &Endpoint, mut ids: BTreeSet<ContainerId>) -> Result<BTreeSet<ContainerId>> {
    let mut calls = JoinSet::new();
    for id in ids.clone() {
        let call = transport::get_later(endpoint, format!("/containers/{id}/json")).await?;
        calls.spawn(async move {
            let _ = call.await;
            id
        });
    }
    let answers = async {
        while let Some(Ok(id)) = calls.join_next().await {
            ids.remove(&id);
        }
    };
    let _ = tokio::time::timeout(TIME_TO_INSPECT, answers).await;
    Ok(ids)
}

fn take_bindings(listed: &mut ListedContainer, listing: &Listing) {
    let its = bindings(listing).filter(|binding| binding.record.container.as_ref() == Some(&listed.owner.id));
    let mappings = Vec::from_iter(its.map(|binding| binding.mapping));
    let published = mappings.iter().map(|it| Published {
        protocol: it.protocol,
        host: it.host,
        container_port: it.target.port(),
    });
    listed.published = (!mappings.is_empty()).then(|| published.collect());
    listed.addresses = BTreeSet::from_iter(mappings.iter().map(|it| it.target.ip())).into_iter().collect();
}

/// The ports in its settings, for a container that has no network yet.
async fn asked_for(endpoint: &Endpoint, id: ContainerId) -> Option<Vec<Published>> {
    let path = format!("{}/containers/{id}/hostconfig.json", endpoint.data_directory.as_ref()?);
    let file = files::on_thread(endpoint, move |endpoint| endpoint.root.read(&path, MAX_FILE_BYTES)).await;
    let settings: HostConfig = serde_json::from_slice(&file.ok()?.ok()?).ok()?;
    Some(settings.published().collect())
}
