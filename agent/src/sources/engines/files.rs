//! Work on an engine's files, which may be on a file system that hangs, as a user's home can.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};

use crate::sources::endpoint::Endpoint;

/// A thread that hangs cannot be ended, so this is also the most that are ever lost.
const MAX_THREADS: usize = 128;

/// The engines that have a thread. It outlasts their slots, since a user's engine comes and goes.
static AT_WORK: Mutex<BTreeSet<Arc<str>>> = Mutex::new(BTreeSet::new());

fn at_work() -> MutexGuard<'static, BTreeSet<Arc<str>>> {
    AT_WORK.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Turn(Arc<str>);

impl Drop for Turn {
    fn drop(&mut self) {
        at_work().remove(&self.0);
    }
}

/// Runs `work` on another thread. No engine gets a second while its first has not ended, but for the
/// veto, which asks from a thread of its own while the agent's loop may be asking too.
pub async fn on_thread<T: Send + 'static>(
    endpoint: &Endpoint,
    work: impl FnOnce(&Endpoint) -> T + Send + 'static,
) -> Result<T> {
    let asker = std::thread::current();
    let name: Arc<str> = format!("{} {}", asker.name().unwrap_or_default(), endpoint.name()).into();
    let endpoint = endpoint.clone();
    ensure!(at_work().len() < MAX_THREADS, "the files of {MAX_THREADS} engines hang");
    ensure!(at_work().insert(name.clone()), "an earlier read of its files still hangs");
    let turn = Turn(name);
    let work = move || {
        let _turn = turn;
        work(&endpoint)
    };
    Ok(tokio::task::spawn_blocking(work).await?)
}
