//! The pace and the health of one kind of call. A kind that is refused holds up no other.

use std::time::Duration;

use super::api::Failure;
use crate::model::{Health, Problem, Time};

const LONGEST_PAUSE: Duration = Duration::from_secs(5 * 60);

#[derive(Default)]
pub struct Lane {
    pub not_before: Time,
    failures: u32,
    last: Option<Result<Duration, Problem>>,
}

impl Lane {
    /// `rested` is when the next call could follow one that has worked.
    pub fn note(&mut self, failure: Option<Failure>, took: Duration, rested: Time) {
        let Some(failure) = failure else {
            if self.failures > 0 {
                log::info!("the API server answers again");
            }
            *self = Self { not_before: rested, failures: 0, last: Some(Ok(took)) };
            return;
        };
        if self.failures == 0 {
            log::warn!("{}", failure.problem);
        }
        self.failures = self.failures.saturating_add(1);
        let pause = Duration::from_secs(1 << self.failures.min(9)).max(failure.retry_after);
        self.not_before = rested + pause.min(LONGEST_PAUSE);
        self.last = Some(Err(failure.problem));
    }

    pub fn health(&self, purpose: &str) -> Health {
        let outcome = match self.last.clone() {
            Some(Ok(took)) => Ok(format!("it can {purpose}; the last call took {} ms", took.as_millis())),
            Some(Err(problem)) => {
                Err(Problem { cause: format!("it cannot {purpose}: {}", problem.cause), ..problem })
            }
            None => Err(Problem::new(
                format!("no call to {purpose} has been answered yet"),
                "check the way to the API server",
            )),
        };
        Health::new("kubernetes", outcome)
    }
}
