//! The agent's log on its way to standard error. A reader that has stopped costs lines, and nothing else.

use std::io::Write;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

const MAX_WAITING_BYTES: usize = 64 * 1024;

#[derive(Default)]
pub struct LogQueue {
    backlog: Mutex<Backlog>,
    changed: Condvar,
}

#[derive(Default)]
struct Backlog {
    text: String,
    is_writing: bool,
    dropped: u64,
}

impl LogQueue {
    fn lock(&self) -> MutexGuard<'_, Backlog> {
        self.backlog.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, line: &str) {
        let mut backlog = self.lock();
        if backlog.text.len() + line.len() > MAX_WAITING_BYTES {
            backlog.dropped += 1;
        } else {
            backlog.text.push_str(line);
            self.changed.notify_all();
        }
    }

    pub fn dropped(&self) -> u64 {
        self.lock().dropped
    }

    /// Waits for lines, and writes them.
    pub fn write_next(&self, mut out: impl Write) {
        let waited = self.changed.wait_while(self.lock(), |backlog| backlog.text.is_empty());
        let mut backlog = waited.unwrap_or_else(PoisonError::into_inner);
        let text = std::mem::take(&mut backlog.text);
        backlog.is_writing = true;
        drop(backlog);
        let _ = out.write_all(text.as_bytes());
        self.lock().is_writing = false;
        self.changed.notify_all();
    }

    pub fn wait_until_written(&self, patience: Duration) {
        let is_behind = |backlog: &mut Backlog| backlog.is_writing || !backlog.text.is_empty();
        drop(self.changed.wait_timeout_while(self.lock(), patience, is_behind));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_that_nobody_takes_are_dropped_whole_and_counted() {
        let (queue, line, mut written) = (LogQueue::default(), "x".repeat(999) + "\n", Vec::new());
        (0..100).for_each(|_| queue.add(&line));
        queue.write_next(&mut written);
        assert_eq!((written, queue.dropped()), (line.repeat(65).into_bytes(), 35));
    }
}
