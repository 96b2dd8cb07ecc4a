//! Runs the census on its own thread and the engines beside it. The agent and a cold scan share it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::mpsc::{Receiver, channel};

use super::census::{Census, Look};
use super::clock;
use super::engines::{Engines, Wanted};
use crate::model::{Api, Extras, Health, Observation, Problem, Snapshot, Time, source};

/// A look that takes longer is stuck, perhaps on a process that is stuck itself.
pub const STUCK: Duration = Duration::from_secs(30);

/// For an answer to a question from `asked`, the earliest start of a look that is still good to act on.
pub fn fresh_since(asked: Time) -> Time {
    asked.max(Time(clock::now().0.saturating_sub(STUCK.as_millis() as u64)))
}

pub struct Observer {
    requests: mpsc::Sender<Extras>,
    looks: Receiver<Look>,
    engines: Engines,
    /// When the look that is under way was asked for.
    looking_since: Option<Time>,
    has_said_stuck: bool,
    /// An engine has appeared, and has not been asked yet.
    pub has_new_engine: bool,
    pub last_look_took: Duration,
}

impl Observer {
    /// `census` is called on the new thread.
    pub fn start(
        census: impl FnOnce() -> Census + Send + 'static,
        engines: &[(Api, String)],
    ) -> Result<Self> {
        let (requests, asked) = mpsc::channel();
        let (finished, looks) = channel(1);
        let work = move || {
            let mut census = census();
            for extras in asked {
                let look = catch_unwind(AssertUnwindSafe(|| census.look(extras))).unwrap_or_else(|_| {
                    census.forget();
                    let health = vec![Health::new(
                        source::SOCKETS,
                        Err(Problem::new("the look ended in a bug", "please report the log")),
                    )];
                    Look {
                        snapshot: Snapshot { started: clock::moment(), health, ..Snapshot::default() },
                        engines: None,
                    }
                });
                if finished.blocking_send(look).is_err() {
                    return;
                }
            }
        };
        std::thread::Builder::new()
            .name("portleak-census".into())
            .spawn(work)
            .context("cannot start a thread")?;
        Ok(Self {
            requests,
            looks,
            engines: Engines::new(engines),
            looking_since: None,
            has_said_stuck: false,
            has_new_engine: false,
            last_look_took: Duration::ZERO,
        })
    }

    pub fn is_looking(&self) -> bool {
        self.looking_since.is_some()
    }

    pub fn is_stuck(&self) -> bool {
        self.has_said_stuck
    }

    pub fn look(&mut self, extras: Extras) {
        if !self.is_looking() && self.requests.send(extras).is_ok() {
            self.looking_since = Some(clock::now());
        }
    }

    pub fn ask_engines(&mut self, wanted: &Wanted) {
        self.has_new_engine = false;
        self.engines.ask(wanted);
    }

    pub fn expects_engines(&self) -> bool {
        self.engines.are_expected()
    }

    /// Waits for a look or an engine's answer. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Vec<Observation> {
        let stuck_in = self
            .looking_since
            .filter(|_| !self.has_said_stuck)
            .map(|since| (since + STUCK).since(clock::now()));
        tokio::select! {
            Some(look) = self.looks.recv() => self.take(look),
            observations = self.engines.answer() => observations,
            () = tokio::time::sleep(stuck_in.unwrap_or_default()), if stuck_in.is_some() => {
                self.has_said_stuck = true;
                let failure = Problem::new(format!("a look has taken over {} s", STUCK.as_secs()), "see whether a process hangs in state D");
                vec![Observation::Health(Health::new(source::SOCKETS, Err(failure)))]
            }
        }
    }

    fn take(&mut self, Look { snapshot, engines }: Look) -> Vec<Observation> {
        (self.looking_since, self.has_said_stuck) = (None, false);
        self.last_look_took = clock::now().since(snapshot.started.time);
        if let Some(engines) = engines {
            self.has_new_engine |= self.engines.update(engines, &snapshot);
        }
        self.engines.health().into_iter().chain([Observation::Snapshot(Box::new(snapshot))]).collect()
    }
}
