//! Writes the state file on a thread of its own, so that a slow or hung disk holds up no verdict.

use std::sync::mpsc;

use anyhow::{Context, Result};
use tokio::sync::mpsc::{Receiver, channel};

use super::{AlertsFile, State, StateDirectory};
use crate::model::{Health, Problem, Unfinished};

const EFFECT: &str = "a restart would lose names and repeat alerts";

pub struct StateWriter {
    to_thread: mpsc::Sender<(State, Unfinished)>,
    outcomes: Receiver<Result<(), Problem>>,
    is_writing: bool,
    last: Result<(), Problem>,
    place: String,
}

impl StateWriter {
    pub fn start(mut directory: StateDirectory, mut alerts: AlertsFile) -> Result<Self> {
        let place = directory.path.display().to_string();
        let ((to_thread, states), (report, outcomes)) = (mpsc::channel(), channel(1));
        // In this order, a kill between the two can repeat an end, but never make one up.
        let mut save = move |(state, unfinished)| directory.save(state).and(alerts.save(unfinished));
        let work = move || states.into_iter().try_for_each(|state| report.blocking_send(save(state)));
        std::thread::Builder::new()
            .name("portleak-state".into())
            .spawn(work)
            .context("cannot start a thread")?;
        Ok(Self { to_thread, outcomes, is_writing: false, last: Ok(()), place })
    }

    pub fn is_writing(&self) -> bool {
        self.is_writing
    }

    pub fn is_saved(&self) -> bool {
        self.last.is_ok()
    }

    /// Only while nothing is being written, which bounds the queue at one.
    pub fn write(&mut self, state: State, unfinished: Unfinished) {
        self.is_writing = self.to_thread.send((state, unfinished)).is_ok();
    }

    /// Waits for a write to end, and says whether it worked. Cancelling it loses nothing.
    pub async fn written(&mut self) -> bool {
        let Some(outcome) = self.outcomes.recv().await else { return std::future::pending().await };
        self.is_writing = false;
        self.note(outcome);
        self.is_saved()
    }

    pub fn note_hang(&mut self) {
        let cause = format!("a write in {}, or in the history's directory, does not end", self.place);
        self.note(Err(Problem::new(cause, "see whether its file system hangs")));
    }

    fn note(&mut self, outcome: Result<(), Problem>) {
        let outcome = outcome.map_err(|mut problem| {
            problem.effect.get_or_insert(EFFECT.to_owned());
            problem
        });
        match (&outcome, &self.last) {
            (Err(problem), Ok(())) => log::warn!("{problem}"),
            (Ok(()), Err(_)) => log::info!("the state is saved again"),
            _ => {}
        }
        self.last = outcome;
    }

    pub fn health(&self) -> Health {
        Health::new("state", self.last.clone().map(|()| format!("saved in {}", self.place)))
    }
}
