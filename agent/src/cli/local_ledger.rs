//! A command's own ledger, for when no agent runs. It is the agent's ledger with the agent's sources.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::runtime::Runtime;

use super::screen;
use crate::daemon::answers::answer;
use crate::ledger::{LONGEST_WITHOUT_PROGRESS, Ledger};
use crate::model::{
    Answer, BlindSpot, Depth, Explanation, Extras, ListedContainer, Observation, PortRange, PortSet, Query,
    Scan, Time, text,
};
use crate::settings::Settings;
use crate::sources::census::Census;
use crate::sources::clock;
use crate::sources::engines::Wanted;
use crate::sources::observer::{self, Observer};
use crate::sources::probes::{self, Iterators};
use crate::store::state::StateDirectory;

/// Looking on during a grace ends the wait early if the port is released.
const POLL: Duration = Duration::from_secs(2);
const SHORTEST_WAIT: Duration = Duration::from_millis(100);

pub struct LocalLedger<'a> {
    settings: &'a Settings,
    ledger: Ledger,
    observer: Observer,
    /// It looks into another network namespace than the host's.
    is_inside: bool,
    /// Taken when this is dropped.
    runtime: Option<Runtime>,
}

impl<'a> LocalLedger<'a> {
    pub fn start(settings: &'a Settings, query: &Query, is_inside: bool) -> Result<Self> {
        let mut ledger = Ledger::new(settings.node_name.clone(), settings.policy.clone());
        // An agent that has stopped may have left names behind.
        if !is_inside
            && let Ok(Some(state)) =
                StateDirectory::at(&settings.state_dir, clock::boot_id()).read(clock::now())
        {
            ledger.restore(state.ledger);
        }
        let iterators = if *query == Query::Health {
            let attached = probes::attach(&settings.disabled_hooks);
            for health in attached.health {
                ledger.observe(Observation::Health(health), clock::now());
            }
            attached.iterators
        } else {
            Iterators::alone(&settings.disabled_hooks)
        };
        let observer = Observer::start(move || Census::new(iterators), &settings.engines)?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .context("cannot start the event loop")?;
        Ok(Self { settings, ledger, observer, is_inside, runtime: Some(runtime) })
    }

    /// Waits out the grace of whatever is suspect and matters to the question.
    pub fn answer(&mut self, query: &Query) -> Answer {
        let (asked, flow_ports) = (clock::now(), self.ledger.flow_ports());
        self.look(query);
        if !self.ledger.flow_ports().is_subset(&flow_ports) {
            self.look(query);
        }
        let matters = |ledger: &Ledger, ports: PortRange| match query {
            Query::Why { subject, .. } | Query::Plan { subject, .. } => {
                subject.patterns().is_empty() || subject.is_about(ports, None)
            }
            Query::Scan => true,
            // Only a port that seems broken would be listed as something that it is not.
            Query::Ports { patterns, .. } => {
                (patterns.is_empty() || patterns.iter().any(|it| it.overlaps(ports)))
                    && ledger.faults().any(|fault| fault.ports == ports)
            }
            _ => false,
        };
        // On a busy node there is always a new suspect, so only those of the first look are waited for.
        let seen_by = clock::now();
        let limit = seen_by
            + self.settings.policy.grace
            + self.settings.policy.forward_grace
            + LONGEST_WITHOUT_PROGRESS;
        let mut has_said_why = false;
        while clock::now() < limit && !self.observer.is_stuck() {
            let undecided: Vec<(PortRange, Time)> =
                self.ledger.undecided(seen_by).filter(|(port, _)| matters(&self.ledger, *port)).collect();
            let Some(first_due) = undecided.iter().map(|(_, due)| *due).min() else { break };
            if !std::mem::replace(&mut has_said_why, true) {
                explain_wait(&undecided);
            }
            std::thread::sleep(
                first_due.since(clock::now()).clamp(SHORTEST_WAIT, POLL.max(self.observer.last_look_took)),
            );
            self.look(query);
        }
        let mut answer = answer(&self.ledger, query, observer::fresh_since(asked));
        if let Some((port, _)) = self.ledger.undecided(seen_by).find(|(port, _)| matters(&self.ledger, *port))
            && let Answer::Scan(Scan { blind, blind_spots, .. })
            | Answer::Why(Explanation { blind, blind_spots, .. }, _) = &mut answer
        {
            let reason = format!("port {port} still had no verdict when the wait ended; ask again");
            blind_spots.push(BlindSpot { source: "grace".to_owned(), reason });
            *blind = true;
        }
        answer
    }

    pub fn answer_again(&mut self, query: &Query) -> Answer {
        let asked = clock::now();
        self.look(query);
        answer(&self.ledger, query, observer::fresh_since(asked))
    }

    /// Answers from the last look.
    pub fn recall(&self, query: &Query) -> Answer {
        answer(&self.ledger, query, clock::now())
    }

    fn look(&mut self, query: &Query) {
        let unserved = matches!(query, Query::Why { .. } | Query::Plan { .. } | Query::Scan);
        let Self { ledger, observer, is_inside, runtime: Some(runtime), .. } = self else { return };
        runtime.block_on(async {
            observer.look(Extras { depth: Depth::Full, ..ledger.extras(clock::now()) });
            while observer.is_looking() && !observer.is_stuck() {
                take(ledger, observer.next().await, *is_inside);
            }
            observer.ask_engines(&Wanted { ids: ledger.interests().ids, unserved, all_starts: false });
            while observer.expects_engines() {
                take(ledger, observer.next().await, *is_inside);
            }
        });
    }
}

impl Drop for LocalLedger<'_> {
    /// A read that is stuck must not keep the command from ending.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

fn take(ledger: &mut Ledger, observations: Vec<Observation>, is_inside: bool) {
    for mut observation in observations {
        // The ports that an engine publishes are the host's.
        if let (Observation::Report(report), true) = (&mut observation, is_inside) {
            report.store = None;
            report.unserved = None;
            report.containers.iter_mut().for_each(ListedContainer::leave_out_network);
        }
        ledger.observe(observation, clock::now());
    }
}

fn explain_wait(undecided: &[(PortRange, Time)]) {
    let ports: PortSet = undecided.iter().map(|(ports, _)| *ports).collect();
    let what = match (ports.ranges(), ports.count()) {
        ([port], 1) => format!("port {port} seems"),
        (_, count) => format!("{} seem", text::count(count, "port")),
    };
    let last_due = undecided.iter().map(|(_, due)| *due).max().unwrap_or_default();
    let seconds = last_due.since(clock::now()).as_secs_f32().ceil();
    screen::remark(&format!(
        "No agent answers, and {what} to be leaked or broken: waiting up to {seconds} s for the grace to end."
    ));
}
