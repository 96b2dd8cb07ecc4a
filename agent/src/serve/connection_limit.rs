//! A bound on connections that idle ones cannot use up.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::task::AbortHandle;

/// When it is full the oldest connection goes. A real client is done in a moment, or has shown a key.
pub struct ConnectionLimit {
    limit: usize,
    tasks: VecDeque<(AbortHandle, Arc<AtomicBool>)>,
}

impl ConnectionLimit {
    pub fn new(limit: usize) -> Self {
        Self { limit, tasks: VecDeque::new() }
    }

    pub async fn admit(&mut self, patience: Duration, serve: impl Future<Output = ()> + Send + 'static) {
        self.admit_sparing(Arc::default(), patience, serve).await;
    }

    /// Once `has_key` is set, the connection goes only if all the others have a key too.
    pub async fn admit_sparing(
        &mut self,
        has_key: Arc<AtomicBool>,
        patience: Duration,
        serve: impl Future<Output = ()> + Send + 'static,
    ) {
        self.tasks.retain(|(task, _)| !task.is_finished());
        if self.tasks.len() >= self.limit {
            let oldest = self.tasks.iter().position(|(_, has_key)| !has_key.load(Ordering::Relaxed));
            self.tasks.remove(oldest.unwrap_or(0)).iter().for_each(|(task, _)| task.abort());
        }
        self.tasks.push_back((tokio::spawn(tokio::time::timeout(patience, serve)).abort_handle(), has_key));
        tokio::task::yield_now().await;
    }

    /// Accepting fails when descriptors run out, and trying again at once would spin.
    pub async fn pause_after(error: &std::io::Error) {
        log::debug!("cannot accept a connection: {error}");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
