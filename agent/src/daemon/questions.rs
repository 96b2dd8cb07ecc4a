//! Questions from the control socket, which wait for a look that began after them.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::oneshot;

use crate::model::{Answer, Depth, Query, Time};

/// How long an answer waits for engines that have something to add.
const PATIENCE_WITH_ENGINES: Duration = Duration::from_secs(2);

/// An answer takes up to a kilobyte for each claim. Beyond so many in all, the next one waits its turn.
const CLAIMS_IN_ANSWERS: usize = 32_768;
const BETWEEN_TURNS: Duration = Duration::from_millis(20);

pub struct Question {
    pub query: Query,
    pub reply: oneshot::Sender<Arc<Answer>>,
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
pub struct Questions {
    waiting: Vec<Question>,
    /// The answers that are still being sent.
    unsent: Vec<Weak<Answer>>,
    next_turn: Time,
}

impl Questions {
    pub fn add(&mut self, query: Query, reply: oneshot::Sender<Arc<Answer>>, now: Time) {
        self.waiting.push(Question { query, reply, asked: now, answer_by: None });
    }

    /// `None` if no question waits for a look.
    pub fn depth_needed(&self) -> Option<Depth> {
        self.waiting.iter().filter(|question| question.answer_by.is_none()).map(Question::depth).max()
    }

    /// Only an engine knows whether it would refuse a port that looks free.
    pub fn need_all_engines(&self) -> bool {
        self.waiting.iter().any(|question| !matches!(question.query, Query::Ports { .. }))
    }

    pub fn has(&self, query: &Query) -> bool {
        self.waiting.iter().any(|question| question.query == *query)
    }

    pub fn need_unserved(&self) -> bool {
        self.waiting.iter().any(|question| matches!(question.query, Query::Why { .. } | Query::History))
    }

    pub fn looked(&mut self, started: Time, depth: Depth, now: Time, engines_were_asked: bool) {
        let waiting = self.waiting.iter_mut().filter(|question| question.answer_by.is_none());
        for question in waiting.filter(|question| question.asked <= started && question.depth() <= depth) {
            let patience = match question.query {
                Query::Health => crate::sources::engines::TIMEOUT + PATIENCE_WITH_ENGINES,
                // The ports may have to be followed first.
                Query::History => 2 * PATIENCE_WITH_ENGINES,
                _ if engines_were_asked => PATIENCE_WITH_ENGINES,
                _ => Duration::ZERO,
            };
            question.answer_by = Some(now + patience);
        }
    }

    pub fn next_due(&self) -> Option<Time> {
        self.waiting.iter().filter_map(|question| question.answer_by).min().map(|by| by.max(self.next_turn))
    }

    /// With the census stuck, the last look is all there will be, and the answer says so.
    pub fn take_ready(
        &mut self,
        now: Time,
        expects_more: bool,
        is_stuck: bool,
        claims: usize,
    ) -> Option<Question> {
        let is_ready =
            |question: &Question| is_stuck || question.answer_by.is_some_and(|by| by <= now || !expects_more);
        self.waiting.retain(|question| !question.reply.is_closed());
        self.unsent.retain(|answer| answer.strong_count() > 0);
        let ready = self.waiting.iter().position(is_ready)?;
        if !self.unsent.is_empty() && (self.unsent.len() + 1) * claims > CLAIMS_IN_ANSWERS {
            self.waiting[ready].answer_by = Some(now);
            self.next_turn = now + BETWEEN_TURNS;
            return None;
        }
        Some(self.waiting.remove(ready))
    }

    pub fn reply(&mut self, question: Question, mut answer: Answer) {
        answer.keep_ranges_whole();
        let answer = Arc::new(answer);
        self.unsent.push(Arc::downgrade(&answer));
        // Whoever has had their look and wants the same list gets this one.
        let is_same = |other: &mut Question| {
            matches!(other.query, Query::Ports { .. })
                && other.query == question.query
                && other.answer_by.is_some()
        };
        for other in self.waiting.extract_if(.., is_same) {
            let _ = other.reply.send(answer.clone());
        }
        let _ = question.reply.send(answer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_a_large_node_an_answer_waits_until_the_one_before_has_been_sent() {
        for (claims, at_once) in [(100, true), (60_000, false)] {
            let mut questions = Questions::default();
            let mut replies = Vec::new();
            for _ in 0..2 {
                let (reply, answer) = oneshot::channel();
                questions.add(Query::Scan, reply, Time(0));
                replies.push(answer);
            }
            questions.looked(Time(1), Depth::Full, Time(2), false);
            let first = questions.take_ready(Time(2), false, false, claims).unwrap();
            questions.reply(first, Answer::History(None));
            assert_eq!(questions.take_ready(Time(2), false, false, claims).is_some(), at_once);
            drop(replies.remove(0));
            assert_eq!(questions.take_ready(Time(3), false, false, claims).is_some(), !at_once);
        }
    }
}
