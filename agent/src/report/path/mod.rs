//! Puts what becomes of a connection into words: its way, what stops it, and the fix.

mod exceptions;
pub mod exposure;
pub mod headline;
mod listeners;
mod obstacles;
mod rules;

use std::net::SocketAddr;

pub use self::listeners::unpublished;
use self::obstacles::Account;
use self::rules::Quoted;
use crate::model::ruleset::Doubt;
use crate::model::stack::{Duty, HOST, Node, Server, StackId};
use crate::model::{
    ClaimReport, Path, PathBackend, PathCause, PathObstacle, PathOutcome, Reaches, Remedy, socket_covers,
};
use crate::path::connection::{
    Ending, Fork, Forked, Obstacle, Prediction, Question, Reached, Step, Unsettled,
};

/// What `from` says where no client was named.
pub const OUTSIDE: &str = "outside";
pub const ON_HOST: &str = "host";
const MAX_BACKENDS: usize = 64;

#[derive(Clone, Copy)]
pub struct Teller<'a> {
    pub node: &'a dyn Node,
    pub question: Question,
    pub from: &'a str,
    /// All that takes the port's number, on any address and for either protocol.
    pub claims: &'a [&'a ClaimReport],
}

impl<'a> Teller<'a> {
    pub fn path(self, prediction: &Prediction<'a>) -> Path {
        let ending = &prediction.endings[0];
        let accounts = self.accounts(prediction);
        let first = accounts.first().filter(|_| ending.obstacle.is_some());
        let mut path = Path {
            protocol: self.question.protocol,
            port: self.question.destination.port(),
            from: self.from.to_owned(),
            source: ending.source,
            to: self.question.destination.ip(),
            outcome: prediction.outcome,
            cause: first.map(|it| it.cause),
            reason: first.map(|it| it.reason.clone()),
            rule: first
                .and_then(|it| it.rule.clone())
                .or_else(|| self.translating_rule(ending).map(|it| it.rule)),
            reaches: ending
                .reached
                .as_ref()
                .map(|reached| self.reaches(reached))
                .or_else(|| self.aimed_at(ending)),
            steps: ending.steps.iter().map(|step| self.step(step)).collect(),
            notes: first.and_then(|it| it.note.clone()).into_iter().chain(self.loser(ending)).collect(),
            behind: Vec::new(),
            service: prediction.endings.iter().find_map(|ending| self.service(ending)),
            backends: self.backends(prediction),
            remedy: remedy(&accounts),
        };
        path.steps.extend(first.map(|it| it.step.clone()).or_else(|| self.last_step(ending)));
        let obstacle =
            |it: &Account| PathObstacle { cause: it.cause, reason: it.step.clone(), rule: it.rule.clone() };
        path.behind = accounts.iter().skip(1).map(obstacle).collect();
        self.add_doubt(&mut path, prediction);
        path
    }

    /// For the first obstacle and each that lies behind it.
    fn accounts(self, prediction: &Prediction<'a>) -> Vec<Account> {
        let endings = prediction.endings.iter().take(1).chain(&prediction.behind);
        let mut accounts = Vec::from_iter(
            endings.filter_map(|ending| Some(self.account(ending, ending.obstacle.as_ref()?))),
        );
        accounts.dedup_by(|later, first| later.step == first.step);
        accounts
    }

    fn add_doubt(self, path: &mut Path, prediction: &Prediction<'a>) {
        let unsettled = prediction.endings.iter().find_map(|ending| ending.unsettled.as_ref());
        let (reason, rule) = match (unsettled, &prediction.decider) {
            (Some(unsettled), _) => self.unsettled(unsettled),
            (None, Some(fork)) => self.decider(fork, path),
            (None, None) if path.outcome == PathOutcome::Unknown => self.unsettled(&Unsettled::TooMuch),
            (None, None) => return,
        };
        path.notes.extend(
            rule.iter()
                .filter(|it| path.cause == Some(PathCause::Filtered) && Some(&it.rule) != path.rule.as_ref())
                .map(|it| format!("The rule in doubt: {}", it.rule.text)),
        );
        if let Some(quoted) = rule.filter(|_| path.cause != Some(PathCause::Filtered)) {
            path.rule = Some(quoted.rule);
        }
        path.reason = Some(reason);
    }

    fn unsettled(self, why: &Unsettled<'a>) -> (String, Option<Quoted>) {
        let reason = match why {
            Unsettled::Action(at) => {
                let quoted = self.quote(at);
                return (format!("portleak cannot tell what {} does", quoted.place), Some(quoted));
            }
            Unsettled::Unread(problem) => problem.to_string(),
            Unsettled::RoutesUnread => "the route cannot be told".to_owned(),
            Unsettled::Closed(stack) => format!(
                "nothing stops it as far as portleak sees, but the rules and queues inside {} take sudo on the node to read",
                self.place(*stack)
            ),
            Unsettled::OutOfSight { link, address } => {
                format!("{address} may be on {}, in a place that portleak cannot look into", link.name)
            }
            Unsettled::OtherWayBack(link) => {
                format!("the reply leaves by {}, and not by the link that the client is on", link.name)
            }
            Unsettled::Relay => {
                "a program passes the connection on, and portleak cannot follow it".to_owned()
            }
            Unsettled::BpfDataPlane => {
                "the eBPF programs of Cilium or Calico handle packets here, and portleak does not read them"
                    .to_owned()
            }
            Unsettled::TooMuch => {
                "the rules are too many, or leave too many ways open, to be followed".to_owned()
            }
        };
        (reason, None)
    }

    fn decider(self, fork: &Fork<'a>, path: &Path) -> (String, Option<Quoted>) {
        let reason = match &fork.what {
            _ if fork.doubt == Doubt::Chance && !path.backends.is_empty() => {
                let failing = path.backends.iter().filter(|backend| backend.outcome.is_failure()).count();
                format!(
                    "the backend is a matter of chance, and it fails with {failing} of the {}",
                    path.backends.len()
                )
            }
            Forked::Rule(at) => {
                let quoted = self.quote(at);
                let reason = match fork.doubt {
                    Doubt::Chance => format!(
                        "whether {} matches is a matter of chance, or of the client's port",
                        quoted.place
                    ),
                    Doubt::Rate => format!("{} goes by how much traffic has come before", quoted.place),
                    Doubt::Program => format!("{} goes by a program", quoted.place),
                    Doubt::Unread => format!("portleak cannot tell whether {} matches", quoted.place),
                };
                return (reason, Some(quoted));
            }
            Forked::Order(one, other) => format!(
                "{} has the priority of {}, and the kernel does not show which runs first",
                rules::chain_name(one),
                if one == other { "conntrack or NAT".to_owned() } else { rules::chain_name(other) }
            ),
            Forked::Backend => "the backend is a matter of chance".to_owned(),
            Forked::Listener => "several sockets share the port, and the queue of one is full".to_owned(),
            Forked::DualStack => {
                "it takes sudo on the node to tell whether the socket on [::] takes IPv4".to_owned()
            }
            Forked::Xdp(link) => format!("an XDP program on {} sees the packet first", link.name),
            Forked::Eviction => {
                "the conntrack table is full, and makes room for only some connections".to_owned()
            }
        };
        (reason, None)
    }

    fn step(self, step: &Step<'a>) -> String {
        match step {
            Step::Arrives(link) => link.name.clone(),
            Step::Translated { at, to } => self.translation(at, *to),
            Step::Balanced { to } => format!("IPVS to {to}"),
            Step::Relayed { by, to } => format!("{} to {to}", holder(by)),
            Step::Leaves(link) => format!("out by {}", link.name),
        }
    }

    fn last_step(self, ending: &Ending) -> Option<String> {
        let reached = ending.reached.as_ref()?;
        Some(match (ending.outcome, &reached.server) {
            (PathOutcome::Forwarded, _) => format!("forwarded to {}, on another machine", reached.address),
            (PathOutcome::Served, Some(server)) => format!("served by {}", self.server(server)),
            (_, Some(server)) => format!("comes to {}", self.server(server)),
            (_, None) => return None,
        })
    }

    /// `httpd 812 in container shop`, or `docker-proxy 790 for container shop`
    fn server(self, server: &Server) -> String {
        let unit =
            server.holders.first().and_then(|holder| holder.unit.as_ref()).map(|unit| format!(" of {unit}"));
        let relation = if server.duty == Duty::Serves { "in" } else { "for" };
        let home = server.owner.as_ref().map(|owner| format!(" {relation} {owner}")).or(unit);
        holder(server) + &home.unwrap_or_default()
    }

    fn place(self, id: StackId) -> String {
        let stack = self.node.stack(id);
        match (&stack.owner, stack.pid) {
            _ if id == HOST => "this host".to_owned(),
            (Some(owner), _) => owner.to_string(),
            (None, Some(pid)) => format!("the network namespace of pid {pid}"),
            (None, None) => "a network namespace without a process".to_owned(),
        }
    }

    fn reaches(self, reached: &Reached) -> Reaches {
        let of_stack = reached.stack.and_then(|stack| self.node.stack(stack).owner.clone());
        let server = reached.server.as_ref();
        Reaches {
            address: reached.address,
            owner: server.and_then(|server| server.owner.clone()).or(of_stack),
            holders: server.map(|server| server.holders.clone()).unwrap_or_default(),
        }
    }

    /// Where NAT has sent a packet that has not got there.
    fn aimed_at(self, ending: &Ending) -> Option<Reaches> {
        let address = destination(ending)?;
        let claim =
            self.claims.iter().find(|claim| claim.target.is_some_and(|target| target.ip() == address.ip()));
        Some(Reaches { address, owner: claim.and_then(|claim| claim.owner.clone()), holders: Vec::new() })
    }

    fn backends(self, prediction: &Prediction<'a>) -> Vec<PathBackend> {
        let mut backends: Vec<PathBackend> = Vec::new();
        for ending in prediction.endings.iter().filter(|ending| destination(ending).is_some()) {
            let reaches =
                ending.reached.as_ref().map(|it| self.reaches(it)).or_else(|| self.aimed_at(ending));
            if let Some(reaches) = reaches.filter(|it| {
                backends.len() < MAX_BACKENDS
                    && backends.iter().all(|known| known.reaches.address != it.address)
            }) {
                let cause = ending.obstacle.as_ref().map(|obstacle| self.account(ending, obstacle).cause);
                backends.push(PathBackend { reaches, outcome: ending.outcome, cause });
            }
        }
        backends.sort_by_key(|backend| backend.reaches.address);
        if backends.len() > 1 { backends } else { Vec::new() }
    }

    fn translating_rule(self, ending: &Ending<'a>) -> Option<Quoted> {
        ending
            .steps
            .iter()
            .find_map(|step| if let Step::Translated { at, .. } = step { Some(self.quote(at)) } else { None })
    }

    fn service(self, ending: &Ending<'a>) -> Option<String> {
        let stopping = match &ending.obstacle {
            Some(Obstacle::Filtered(stopped)) => Some(self.quote(&stopped.at)),
            _ => None,
        };
        stopping.into_iter().chain(self.translating_rule(ending)).find_map(|quoted| quoted.service())
    }

    /// The host's own daemon that has the port, and whose clients a rule takes.
    fn loser(self, ending: &Ending) -> Option<String> {
        let to = destination(ending).filter(|_| {
            !matches!(
                ending.steps.iter().find(|it| !matches!(it, Step::Arrives(_))),
                Some(Step::Relayed { .. })
            )
        })?;
        let dialled = self.question.destination;
        let mut sockets = self.node.stack(HOST).listeners.iter().filter(|it| {
            it.protocol == self.question.protocol
                && it.address.port() == dialled.port()
                && socket_covers(it.address.ip(), dialled.ip())
        });
        let server = sockets
            .next()
            .filter(|_| to.port() != dialled.port() || self.node.stack(HOST).link_with(to.ip()).is_none())?;
        let server = Some(self.node.server(HOST, server)).filter(|it| it.duty == Duty::Serves)?;
        Some(format!("{} listens on the port, and gets none of these clients.", self.server(&server)))
    }
}

/// Where the last NAT or proxy has sent it.
fn destination(ending: &Ending) -> Option<SocketAddr> {
    ending.steps.iter().rev().find_map(|step| match step {
        Step::Translated { to, .. } | Step::Balanced { to } | Step::Relayed { to, .. } => Some(*to),
        Step::Arrives(_) | Step::Leaves(_) => None,
    })
}

fn holder(server: &Server) -> String {
    server
        .holders
        .first()
        .map_or("a socket that no process in sight has".to_owned(), |it| format!("{} {}", it.comm, it.pid))
}

/// It has the commands for the obstacles that come before the first without any.
fn remedy(accounts: &[Account]) -> Option<Remedy> {
    let mut summaries: Vec<&str> = Vec::new();
    let mut by_hand: Vec<String> = Vec::new();
    for account in accounts {
        if !summaries.contains(&&*account.fix) {
            summaries.push(&account.fix);
        }
    }
    let mut mended = Vec::from_iter(accounts.iter().take_while(|account| !account.commands.is_empty()));
    // A rule that is inserted moves those after it down.
    mended.sort_by_key(|account| std::cmp::Reverse(account.position));
    for command in mended.into_iter().flat_map(|account| &account.commands) {
        if !by_hand.contains(command) {
            by_hand.push(command.clone());
        }
    }
    (!summaries.is_empty()).then(|| Remedy {
        summary: summaries.join(". "),
        commands: Vec::new(),
        by_hand,
        reclaimable: false,
    })
}
