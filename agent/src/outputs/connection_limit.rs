//! A bound on connections that idle ones cannot use up.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::task::AbortHandle;

/// When it is full the oldest connection goes. A real client is done in a moment, so that is never it.
pub struct ConnectionLimit {
    limit: usize,
    tasks: VecDeque<AbortHandle>,
}

impl ConnectionLimit {
    pub fn new(limit: usize) -> Self {
        Self { limit, tasks: VecDeque::new() }
    }

    pub async fn admit(&mut self, patience: Duration, serve: impl Future<Output = ()> + Send + 'static) {
        self.tasks.retain(|task| !task.is_finished());
        if self.tasks.len() >= self.limit {
            self.tasks.pop_front().iter().for_each(AbortHandle::abort);
        }
        self.tasks.push_back(tokio::spawn(tokio::time::timeout(patience, serve)).abort_handle());
        tokio::task::yield_now().await;
    }

    /// Accepting fails when descriptors run out, and trying again at once would spin.
    pub async fn pause_after(error: &std::io::Error) {
        log::debug!("cannot accept a connection: {error}");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
