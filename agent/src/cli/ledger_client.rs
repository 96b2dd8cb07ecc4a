//! Who answers a command's question: the running agent, or else a ledger of the command's own.

use std::time::Duration;

use anyhow::Result;

use super::agent_socket::{self, Failure};
use super::local_ledger::LocalLedger;
use super::screen;
use crate::model::{Answer, Problem, Query};
use crate::outputs::control::Request;
use crate::settings::Settings;
use crate::sources::observer;

const TIME_TO_ANSWER: Duration = Duration::from_secs(observer::STUCK.as_secs() * 2 + 10);

pub struct LedgerClient<'a> {
    settings: &'a Settings,
    own: Option<LocalLedger<'a>>,
    /// Why an agent that is there could not be asked.
    pub agent_failure: Option<Problem>,
}

impl<'a> LedgerClient<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        Self { settings, own: None, agent_failure: None }
    }

    pub fn is_agent(&self) -> bool {
        self.own.is_none()
    }

    /// Every answer comes from a look that began after the question.
    pub fn ask(&mut self, query: &Query) -> Result<Answer> {
        if let Some(own) = &mut self.own {
            return Ok(own.answer_again(query));
        }
        let state_dir = &self.settings.state_dir;
        match agent_socket::send(state_dir, &Request::Ask(query.clone()), Some(TIME_TO_ANSWER))
            .and_then(|mut reply| reply.next())
        {
            Ok(answer) => return Ok(answer),
            Err(Failure::NotRoot) if *query != Query::Health => {
                return Err(Failure::NotRoot.explain(state_dir).into());
            }
            Err(Failure::NoAgent) => {}
            Err(failure) => {
                let failure = failure.explain(state_dir);
                screen::remark(&format!("portleak looks for itself, because {failure}"));
                self.agent_failure = Some(failure);
            }
        }
        Ok(self.own.insert(LocalLedger::start(self.settings, query)?).answer(query))
    }
}

pub fn mismatch() -> anyhow::Error {
    anyhow::anyhow!("the agent answered another question; restart it")
}
