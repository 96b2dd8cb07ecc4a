//! Logs each announcement, and delivers it to every sink in order. Each sink has its own queue and
//! thread, so that a slow one holds up neither the agent nor another.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::mpsc::{Receiver, Sender, channel};

use super::sink::{Bulletin, Failure, Sink};
use crate::model::{Health, Outbox, Problem, Status, Tally};

const MAX_QUEUED_CALLS: usize = 1000;
const MAX_QUEUED_BYTES: usize = 4 << 20;
const FIRST_PAUSE: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 500 });
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60 * 60);
/// A receiver that calls the request itself bad would otherwise block every call behind it.
const TRIES_WHEN_REJECTED: u32 = 5;

/// Which queue an attempt was for, how it went, and whether it was the last for its call.
type Attempt = (usize, Result<(), String>, bool);

struct Queue {
    sink: Arc<dyn Sink>,
    digest: String,
    /// The first is with the thread while `is_sending`.
    bodies: VecDeque<Arc<str>>,
    is_sending: bool,
    to_thread: mpsc::Sender<Arc<str>>,
    last: Result<String, String>,
}

pub struct Queues {
    queues: Vec<Queue>,
    attempts: Receiver<Attempt>,
    pub tally: Tally,
}

impl Queues {
    pub fn start(sinks: Vec<Arc<dyn Sink>>, mut outbox: Outbox) -> Result<Self> {
        let (reports, attempts) = channel(16);
        let mut queues: Vec<Queue> = Vec::new();
        for sink in sinks {
            let digest = crate::model::digest(&sink.identity());
            if queues.iter().any(|queue| queue.digest == digest) {
                continue;
            }
            let (to_thread, bodies) = mpsc::channel();
            let (index, own_sink, reports) = (queues.len(), sink.clone(), reports.clone());
            let work = move || deliver(index, &*own_sink, &bodies, &reports);
            std::thread::Builder::new()
                .name("portleak-alert".into())
                .spawn(work)
                .context("cannot start a thread")?;
            let (bodies, last) =
                (outbox.remove(&digest).unwrap_or_default(), Ok("no call has been needed yet".into()));
            queues.push(Queue { sink, digest, bodies, is_sending: false, to_thread, last });
        }
        Ok(Self { queues, attempts, tally: Tally::default() })
    }

    /// Nothing leaves before [`Self::send`], so that the caller can first save the outbox.
    pub fn enqueue(&mut self, bulletin: &Bulletin) {
        for announcement in &bulletin.announcements {
            let level =
                if announcement.status == Status::Firing { log::Level::Warn } else { log::Level::Info };
            log::log!(level, "{}", announcement.text);
        }
        for Queue { sink, bodies, is_sending, .. } in &mut self.queues {
            bodies.extend(sink.bodies(bulletin).into_iter().map(Arc::from));
            let mut bytes: usize = bodies.iter().map(|body| body.len()).sum();
            while bodies.len() > MAX_QUEUED_CALLS || (bytes > MAX_QUEUED_BYTES && bodies.len() > 2) {
                bytes -= bodies.remove(usize::from(*is_sending)).map_or(0, |oldest| oldest.len());
                self.tally.dropped += 1;
            }
        }
    }

    pub fn send(&mut self) {
        for queue in self.queues.iter_mut().filter(|queue| !queue.is_sending) {
            queue.is_sending =
                queue.bodies.front().is_some_and(|body| queue.to_thread.send(body.clone()).is_ok());
        }
    }

    /// Whether a call is out to a receiver that has been answering.
    pub fn expects_answer(&self) -> bool {
        self.queues.iter().any(|queue| queue.is_sending && queue.last.is_ok())
    }

    /// Waits for an attempt to end, and says whether the outbox has changed. Cancelling it loses nothing.
    pub async fn attempt(&mut self) -> bool {
        let Some((index, result, is_over)) = self.attempts.recv().await else {
            return std::future::pending().await;
        };
        let Some(queue) = self.queues.get_mut(index) else { return false };
        let (kind, label, fate) =
            (queue.sink.kind(), queue.sink.label(), if is_over { "dropped" } else { "kept for retries" });
        match (&result, queue.last.is_ok()) {
            (Ok(()), false) => log::info!("the {kind} {label} works again"),
            (Err(why), worked) if worked || is_over => {
                log::warn!("the {kind} {label} fails: {why}; the call is {fate}")
            }
            _ => {}
        }
        *(if result.is_ok() { &mut self.tally.delivered } else { &mut self.tally.failed }) += 1;
        self.tally.dropped += u64::from(is_over && result.is_err());
        queue.last = result.map(|()| format!("the last call was delivered at {}", crate::logging::now()));
        if is_over {
            queue.bodies.pop_front();
            queue.is_sending = false;
        }
        is_over
    }

    pub fn has_sinks(&self) -> bool {
        !self.queues.is_empty()
    }

    pub fn outbox(&self) -> Outbox {
        let waiting = self.queues.iter().filter(|queue| !queue.bodies.is_empty());
        waiting.map(|queue| (queue.digest.clone(), queue.bodies.clone())).collect()
    }

    pub fn health(&self) -> impl Iterator<Item = Health> {
        self.queues.iter().map(|Queue { sink, last, bodies, .. }| {
            let (label, waiting) = (sink.label(), bodies.len());
            let failing = |why| {
                Problem::new(
                    format!("{label}: {why}, with {waiting} waiting"),
                    "check the URL and the receiver",
                )
            };
            Health::new(
                sink.kind(),
                last.as_ref().map(|detail| format!("{label}: {detail}")).map_err(failing),
            )
        })
    }
}

fn deliver(index: usize, sink: &dyn Sink, bodies: &mpsc::Receiver<Arc<str>>, reports: &Sender<Attempt>) {
    for body in bodies {
        let mut rejections = 0;
        for tries in 1u32.. {
            let result = sink.deliver(&body);
            rejections += u32::from(result.as_ref().is_err_and(|failure| failure.is_rejection));
            let is_over = result.is_ok() || rejections >= TRIES_WHEN_REJECTED;
            let asked_for = result.as_ref().err().map(|failure| failure.retry_after.min(LONGEST_RETRY_AFTER));
            if reports.blocking_send((index, result.map_err(|Failure { why, .. }| why), is_over)).is_err()
                || is_over
            {
                break;
            }
            let pause = LONGEST_PAUSE.min(FIRST_PAUSE * (1 << (tries - 1).min(8)));
            std::thread::sleep(pause.max(asked_for.unwrap_or_default()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Mutex;

    /// Answers each try with the next of these: a rejection, or another failure.
    struct Scripted(Mutex<std::vec::IntoIter<bool>>);

    impl Sink for Scripted {
        fn kind(&self) -> &'static str {
            "test"
        }

        fn label(&self) -> String {
            String::new()
        }

        fn identity(&self) -> String {
            String::new()
        }

        fn bodies(&self, _: &Bulletin) -> Vec<String> {
            Vec::new()
        }

        fn deliver(&self, _: &str) -> Result<(), Failure> {
            let next = self.0.lock().unwrap().next();
            next.map_or(Ok(()), |is_rejection| Err(Failure { is_rejection, ..Failure::default() }))
        }
    }

    #[test]
    fn only_rejections_count_towards_dropping_a_call() {
        for (rejections, is_delivered) in [(4, true), (5, false)] {
            let script = [vec![false; 4], vec![true; rejections]].concat();
            let (to_thread, bodies) = mpsc::channel();
            let (reports, mut attempts) = channel(16);
            to_thread.send("{}".into()).unwrap();
            drop(to_thread);
            deliver(0, &Scripted(script.into_iter().into()), &bodies, &reports);
            let attempts = Vec::from_iter(std::iter::from_fn(|| attempts.try_recv().ok()));
            assert_eq!((attempts.len(), attempts[8].1.is_ok()), (9, is_delivered));
        }
    }
}
