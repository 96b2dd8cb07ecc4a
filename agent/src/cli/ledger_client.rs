//! Who answers a command's question: the running agent, or else a ledger of the command's own.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

use super::agent_socket::{self, Failure, is_locked};
use super::foreign_rules::ForeignRules;
use super::local_ledger::LocalLedger;
use super::{advice, screen};
use crate::daemon::answers::mismatch;
use crate::model::{Answer, ClaimNote, Leak, PortPattern, Problem, Query, Refusal, Surroundings};
use crate::report::open_view;
use crate::serve::control::Request;
use crate::settings::Settings;
use crate::sources::{census, host, observer};

const TIME_TO_ANSWER: Duration = Duration::from_secs(observer::STUCK.as_secs() * 2 + 10);

/// An agent has the state directory and cannot be asked. Only it knows which ports its settings protect.
#[derive(Debug)]
pub struct AgentUnheard(Problem);

impl AgentUnheard {
    pub fn refusal(&self) -> Refusal {
        Refusal {
            reason: format!("{}, and only it knows which ports its settings protect", self.0.cause),
            instead: "See its log, and restart it or stop it".to_owned(),
            commands: Vec::new(),
            would_stop: None,
        }
    }
}

impl fmt::Display for AgentUnheard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.refusal().reason)
    }
}

impl std::error::Error for AgentUnheard {}

pub struct LedgerClient<'a> {
    settings: &'a Settings,
    own: Option<LocalLedger<'a>>,
    /// Why an agent that is there could not be asked.
    pub agent_failure: Option<Problem>,
    /// Whose network namespace the command has entered.
    pub place: Option<String>,
    waits_out_grace: bool,
    pub foreign_rules: ForeignRules,
    /// The user is not root.
    pub sees_only_sockets: bool,
    may_act: bool,
    has_heard_agent: bool,
}

impl<'a> LedgerClient<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        Self {
            settings,
            own: None,
            agent_failure: None,
            place: None,
            waits_out_grace: true,
            foreign_rules: ForeignRules::default(),
            sees_only_sockets: !host::is_privileged(),
            may_act: false,
            has_heard_agent: false,
        }
    }

    /// With a container, a pod or a pid, the command moves into its network namespace and looks for itself.
    pub fn inside(settings: &'a Settings, name: Option<&str>) -> Result<Self> {
        let Some(name) = name else { return Ok(Self::new(settings)) };
        let (pid, place) = match name.parse::<u32>() {
            Ok(pid) => (pid, format!("pid {pid}")),
            Err(_) => match Self::new(settings).ask(&Query::Locate(name.to_owned()))? {
                Answer::Located { owner, pid } => (pid, owner.to_string()),
                Answer::SeveralContainers(owners) => {
                    let owners = Vec::from_iter(owners.iter().map(|it| format!("{it} ({})", it.short_id())));
                    bail!("{name} stands for several networks; give one of {}", owners.join(", "))
                }
                Answer::NoSuchContainer { nearest } => {
                    bail!(
                        "no container or pod {name} is running; {}",
                        nearest.map_or("give a name, an id or a pid".to_owned(), |it| format!(
                            "the nearest is {it}"
                        ))
                    )
                }
                _ => return Err(mismatch()),
            },
        };
        let is_elsewhere = census::enter_network_of(pid).map_err(|error| {
            let next = if error.kind() == std::io::ErrorKind::NotFound {
                "see whether it still runs"
            } else {
                "that takes root on the node, with CAP_SYS_ADMIN"
            };
            anyhow!("cannot enter the network namespace of {place}: {error}; {next}")
        })?;
        Ok(Self { place: is_elsewhere.then_some(place), ..Self::new(settings) })
    }

    /// For a command that asks again and again.
    pub fn without_grace(self) -> Self {
        Self { waits_out_grace: false, ..self }
    }

    /// For `reclaim`, which never judges in the place of an agent that is there.
    pub fn for_acting(self) -> Self {
        Self { may_act: true, ..self }
    }

    /// Takes back each remedy that `reclaim` would refuse.
    fn vetted(&self, mut answer: Answer) -> Answer {
        let leaks: &mut [Leak] = match &mut answer {
            Answer::Scan(scan) if !self.may_act => &mut scan.leaks,
            Answer::Why(explanation, _) if self.place.is_none() => &mut explanation.leaks,
            _ => &mut [],
        };
        match &self.agent_failure {
            Some(failure) => advice::withhold_all(leaks, &AgentUnheard(failure.clone()).refusal()),
            None => advice::vet(self.settings, leaks),
        }
        answer
    }

    fn look_for_itself(&mut self, query: &Query) -> Result<Answer> {
        let own = self.own.insert(LocalLedger::start(self.settings, query, self.place.is_some())?);
        Ok(if self.waits_out_grace { own.answer(query) } else { own.answer_again(query) })
    }

    pub fn is_agent(&self) -> bool {
        self.own.is_none()
    }

    /// Every answer comes from a look that began after the question.
    pub fn ask(&mut self, query: &Query) -> Result<Answer> {
        if let Some(answer) = self.sees_only_sockets.then(|| self.answer_from_sockets(query)).flatten() {
            return answer.context("cannot list the sockets");
        }
        let mut answer = self.answer(query)?;
        if !self.may_act {
            self.foreign_rules.add_to(&mut answer, query);
        }
        Ok(self.vetted(answer))
    }

    /// `None` for a question that the sockets alone do not answer.
    fn answer_from_sockets(&self, query: &Query) -> Option<std::io::Result<Answer>> {
        let node = self.settings.node_name.clone();
        let note = ClaimNote {
            gets_traffic_first: false,
            is_of_previous_run: false,
            evidence_names_all_holders: false,
        };
        Some(match query {
            Query::Ports { patterns, .. } if !self.may_act => {
                census::open_view(patterns).map(|sockets| Answer::Ports(open_view::ports(node, sockets)))
            }
            Query::Why { subject, facts } if !subject.patterns().is_empty() => {
                census::open_view(subject.patterns()).map(|sockets| {
                    let notes = sockets
                        .iter()
                        .map(|it| ClaimNote { evidence_names_all_holders: it.holders.is_empty(), ..note })
                        .collect();
                    Answer::Why(open_view::why(node, subject, sockets, facts), notes)
                })
            }
            _ => return None,
        })
    }

    /// It follows another question, so a ledger of the command's own need not look again.
    pub fn surroundings(&mut self, patterns: Vec<PortPattern>) -> Result<Surroundings> {
        let query = Query::Surroundings(patterns);
        let answer = match &self.own {
            Some(own) => own.recall(&query),
            None => self.answer(&query)?,
        };
        if let Answer::Surroundings(surroundings) = answer { Ok(surroundings) } else { Err(mismatch()) }
    }

    fn answer(&mut self, query: &Query) -> Result<Answer> {
        if let Some(own) = &mut self.own {
            return Ok(own.answer_again(query));
        } else if self.place.is_some() {
            return self.look_for_itself(query);
        }
        let state_dir = &self.settings.state_dir;
        let asked = agent_socket::send(state_dir, &Request::Ask(query.clone()), Some(TIME_TO_ANSWER));
        let failure = match asked.and_then(|mut reply| reply.next()) {
            Ok(answer) => {
                self.has_heard_agent = true;
                return Ok(answer);
            }
            Err(Failure::NotRoot) if *query != Query::Health => {
                return Err(Failure::NotRoot.explain(state_dir).into());
            }
            Err(Failure::NoAgent) if !self.may_act => None,
            Err(Failure::NoAgent) if self.has_heard_agent => {
                Some(Failure::Unusable("it has stopped".to_owned()))
            }
            Err(Failure::NoAgent) => {
                is_locked(state_dir).then(|| Failure::Unusable("its control socket is not open".to_owned()))
            }
            Err(failure) => Some(failure),
        };
        if let Some(failure) = failure.map(|failure| failure.explain(state_dir)) {
            if self.may_act {
                return Err(AgentUnheard(failure).into());
            }
            screen::remark(&format!("portleak looks for itself, because {failure}"));
            self.agent_failure = Some(failure);
        }
        self.look_for_itself(query)
    }
}
