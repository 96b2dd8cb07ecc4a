//! Starts a container that a leak has kept down.

use anyhow::{Context, Result};

use crate::model::{Port, UnmetPort};
use crate::sources::census::Survey;
use crate::sources::engines;

/// Docker is asked again first whether its last start has failed on this very port.
pub fn start(kept_down: &UnmetPort) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.context("cannot start an event loop")?;
    let port = Port { number: kept_down.port, protocol: kept_down.protocol };
    let started = runtime.block_on(engines::start(Survey::take()?.engines(), &kept_down.container.id, port));
    // A read of an engine's files may hang.
    runtime.shutdown_background();
    started
}
