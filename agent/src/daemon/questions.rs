//! Questions from the control socket, which wait for a look that began after them.

use std::time::Duration;

use tokio::sync::oneshot;

use crate::model::{Answer, Depth, Query, Time};

/// How long an answer waits for engines that have something to add.
const PATIENCE_WITH_ENGINES: Duration = Duration::from_secs(2);

pub struct Question {
    pub query: Query,
    pub reply: oneshot::Sender<Answer>,
    pub asked: Time,
    /// Set once its look is done.
    answer_by: Option<Time>,
}

impl Question {
    fn depth(&self) -> Depth {
        match self.query {
            // Nothing is done, and nothing is called well, on what is only remembered.
            Query::Plan { .. } | Query::Health => Depth::Full,
            _ => Depth::Holders,
        }
    }
}

/// The control socket's bound on clients is its bound.
#[derive(Default)]
pub struct Questions(Vec<Question>);

impl Questions {
    pub fn add(&mut self, query: Query, reply: oneshot::Sender<Answer>, now: Time) {
        self.0.push(Question { query, reply, asked: now, answer_by: None });
    }

    /// `None` if no question waits for a look.
    pub fn depth_needed(&self) -> Option<Depth> {
        self.0.iter().filter(|question| question.answer_by.is_none()).map(Question::depth).max()
    }

    /// Only an engine knows whether it would refuse a port that looks free.
    pub fn need_all_engines(&self) -> bool {
        self.0.iter().any(|question| {
            !matches!(question.query, Query::Ports | Query::SomePorts { .. } | Query::History)
        })
    }

    pub fn has(&self, query: &Query) -> bool {
        self.0.iter().any(|question| question.query == *query)
    }

    pub fn need_refused_starts(&self) -> bool {
        self.0.iter().any(|question| matches!(question.query, Query::Why { .. }))
    }

    pub fn looked(&mut self, started: Time, depth: Depth, now: Time, engines_were_asked: bool) {
        let waiting = self.0.iter_mut().filter(|question| question.answer_by.is_none());
        for question in waiting.filter(|question| question.asked <= started && question.depth() <= depth) {
            let patience = match question.query {
                Query::Health => crate::sources::engines::TIMEOUT + PATIENCE_WITH_ENGINES,
                _ if engines_were_asked => PATIENCE_WITH_ENGINES,
                _ => Duration::ZERO,
            };
            question.answer_by = Some(now + patience);
        }
    }

    pub fn next_due(&self) -> Option<Time> {
        self.0.iter().filter_map(|question| question.answer_by).min()
    }

    /// With the census stuck, the last look is all there will be, and the answer says so.
    pub fn take_ready(&mut self, now: Time, expects_more: bool, is_stuck: bool) -> Vec<Question> {
        let is_ready = |question: &mut Question| {
            is_stuck || question.answer_by.is_some_and(|by| by <= now || !expects_more)
        };
        self.0.extract_if(.., is_ready).collect()
    }
}
