//! Every sentence, for commands and alerts alike. A [`Reporter`] turns the ledger's facts into the JSON contract's
//! types, and the other modules put those into words for one reader each.

pub mod advice;
pub mod alerts;
pub mod automatic;
mod broken;
pub mod claim_types;
pub mod cluster;
mod evidence;
pub mod foreign;
pub mod holders;
mod holdings;
mod inventory;
mod notes;
pub mod open_view;
pub mod path;
mod refusals;
pub mod screen;
pub mod show;
mod unmet;
pub mod veto;
pub mod watch;
mod why;
pub mod words;

use std::collections::BTreeMap;
use std::time::Duration;

pub use self::broken::BrokenSummary;
pub use self::holdings::{Held, Party};
use crate::ledger::Ledger;
use crate::ledger::state::{Claim, LeakRecord, LedgerChange, Obstacle, OpenLeak, Resource, Run};
use crate::model::{
    BlindSpot, BrokenPort, Call, Change, ClaimReport, ClaimType, Event, Happening, Health, Holder, Leak,
    LeakSummary, Operation, Owner, Port, PortRange, Problem, Protocol, SCHEMA, Scan, Span, State, Time,
};

/// `reclaim`'s own planner, so that advice passes the very same checks.
pub type Planner = for<'a> fn(&'a Ledger, &[&'a Claim], Time) -> Result<Vec<Operation>, Obstacle<'a>>;

#[derive(Clone, Copy)]
pub struct Reporter<'a> {
    ledger: &'a Ledger,
    planner: Planner,
}

/// The ledger's side of `/metrics`.
pub struct Gauges<'a> {
    pub leaks: Vec<LeakSummary<'a>>,
    pub broken: Vec<BrokenSummary<'a>>,
    pub ports: BTreeMap<(Protocol, State), usize>,
    pub graces: Vec<(ClaimType, Duration)>,
    pub sources: Vec<&'a Health>,
    pub turned_away: Vec<(Port, &'a str, u64)>,
    pub bypassed_ports: Option<usize>,
}

impl<'a> Reporter<'a> {
    pub fn new(ledger: &'a Ledger, planner: Planner) -> Self {
        Self { ledger, planner }
    }

    pub fn node(self) -> &'a str {
        self.ledger.node()
    }

    pub fn scan(self) -> Scan {
        let list = |is_wanted: fn(&Claim) -> bool| -> Vec<ClaimReport> {
            self.ledger.claims().filter(|claim| is_wanted(claim)).map(|claim| self.claim(claim)).collect()
        };
        let unknown = list(|claim| claim.state == State::Unknown);
        Scan {
            schema: SCHEMA,
            node: self.ledger.node().to_owned(),
            leaks: self.ledger.leaks().keys().filter_map(|ports| self.leak_on(*ports)).collect(),
            unreachable: Vec::new(),
            broken: self.broken_ports().collect(),
            blind: self.ledger.is_blind() || !unknown.is_empty() || !self.ledger.unlisted_ports().is_empty(),
            unknown,
            releasing: list(|claim| claim.state == State::Releasing),
            ignored: list(|claim| claim.ignored_by.is_some()),
            blind_spots: self.blind_spots(),
            ports_checked: self.ledger.port_counts().into_values().sum(),
        }
    }

    pub fn gauges(self) -> Gauges<'a> {
        let ledger = self.ledger;
        let summarise = |(ports, leak): (&PortRange, &OpenLeak)| {
            ledger.summarise(*ports, *leak, &ledger.claims_of_leak(*ports))
        };
        Gauges {
            leaks: ledger.leaks().iter().filter_map(summarise).collect(),
            broken: self.broken_summaries(),
            ports: ledger.port_counts(),
            graces: ClaimType::ALL.iter().map(|claim| (*claim, ledger.policy().grace_for(*claim))).collect(),
            turned_away: ledger.ever_turned_away().collect(),
            bypassed_ports: ledger.bypassed_ports(),
            sources: ledger.sources().values().collect(),
        }
    }

    pub fn identify(self, container: &Owner) -> Owner {
        self.ledger.identify(container)
    }

    /// Every leak, as an alert has it.
    pub fn open_leaks(self) -> impl Iterator<Item = Leak> {
        self.ledger.leaks().keys().filter_map(move |ports| self.leak_on(*ports).map(for_later))
    }

    pub fn broken_ports(self) -> impl Iterator<Item = BrokenPort> {
        self.ledger.broken().filter_map(move |fault| self.broken_port(fault))
    }

    /// The container that an event is about, with all that is known of it.
    pub fn container_of(self, event: &Event) -> Option<Owner> {
        let held_for = || {
            let Happening::Socket { call, address, errno: None, .. } = event.happening else { return None };
            // A claim from before a bind is another socket.
            let is_it = |claim: &&Claim| {
                matches!(&claim.resource, Resource::Socket(socket) if socket.address == address)
                    && (call == Call::Release
                        || claim.first_seen >= event.time
                        || claim.resource.holders().iter().any(|holder| holder.key.pid == event.pid))
            };
            self.ledger.claims_on(event.port()?).filter(is_it).find_map(|claim| self.ledger.owner_of(claim))
        };
        event
            .container
            .as_ref()
            .map(|container| self.ledger.identify(container))
            .or_else(|| held_for().cloned())
    }

    /// To be called before the ledger's next observation.
    pub fn change(self, change: LedgerChange) -> Option<Change> {
        let report = |record: &LeakRecord, is_over| {
            self.leak(record.ports, record.leak, record.claims.iter().collect(), is_over)
        };
        Some(match change {
            Change::LeakStarted(record) => Change::LeakStarted(Box::new(for_later(report(&record, false)?))),
            Change::LeakWorsened(record, harm) => {
                Change::LeakWorsened(Box::new(for_later(report(&record, false)?)), harm)
            }
            Change::AutoReclaim(reclaim) => Change::AutoReclaim(reclaim),
            Change::LeakEnded(record) => Change::LeakEnded(Box::new(report(&record, true)?)),
            Change::PortBroke(fault) => {
                let mut broken = self.broken_port(&fault)?;
                broken.remedy.by_hand.clear();
                Change::PortBroke(Box::new(broken))
            }
            Change::PortRecovered(fault) => {
                let remedy = advice::nothing_to_do(fault.ports.first_port());
                Change::PortRecovered(Box::new(BrokenPort { remedy, ..self.broken_port(&fault)? }))
            }
            Change::StartRefused(conflict) => Change::StartRefused(conflict),
            Change::Reach(change) => Change::Reach(change),
            Change::Died { owner, ports } => Change::Died { owner, ports },
            Change::Released { claim, after } => Change::Released { claim, after },
            Change::BindsRefused { protocol, by_leak, count } => {
                Change::BindsRefused { protocol, by_leak, count }
            }
        })
    }

    pub fn leak_on(self, ports: PortRange) -> Option<Leak> {
        self.leak(ports, *self.ledger.leaks().get(&ports)?, self.ledger.claims_of_leak(ports), false)
    }

    fn leak(self, ports: PortRange, leak: OpenLeak, mut claims: Vec<&Claim>, is_over: bool) -> Option<Leak> {
        let summary = self.ledger.summarise(ports, leak, &claims)?;
        let port = summary.leaked_ports.ranges().first()?.first_port();
        let remedy =
            if is_over { advice::nothing_to_do(port) } else { self.remedy(port, summary.kind, &claims) };
        claims.sort_by_key(|claim| claim.resource.claim_type().place_in_leak());
        Some(Leak {
            id: summary.id(),
            kind: summary.kind,
            protocol: port.protocol,
            port: port.number,
            range: Span::of(ports),
            is_one_entry: false,
            since: summary.since.timestamp(),
            owner: summary.owner.cloned(),
            owner_restarted: summary.owner.is_some_and(|owner| self.ledger.runs().live(&owner.id).is_some()),
            blocking: summary.blocking,
            blocked: summary.blocked.clone(),
            turned_away: summary.turned_away,
            kept_down: self.kept_down(ports, &claims),
            reclaims_at: None,
            misroutes_to: summary.misroutes_to.cloned(),
            remedy,
            claims: claims.iter().map(|claim| self.claim(claim)).collect(),
        })
    }

    fn claim(self, claim: &Claim) -> ClaimReport {
        ClaimReport { evidence: self.evidence(claim), ..self.claim_without_evidence(claim) }
    }

    fn claim_without_evidence(self, claim: &Claim) -> ClaimReport {
        let ports = claim.resource.ports();
        let run = self.ledger.run_of(claim);
        let mapping = claim.resource.mapping();
        let listening = match &claim.resource {
            Resource::Socket(socket) if socket.protocol == Protocol::Tcp => Some(socket.listening),
            _ => None,
        };
        let rule =
            if let Resource::Forward(it) = &claim.resource { Some(it.rule.place.clone()) } else { None };
        ClaimReport {
            protocol: ports.protocol,
            port: ports.first,
            range: mapping.and_then(|mapping| mapping.span()),
            is_one_entry: false,
            state: claim.state,
            broken: self.ledger.breakage_of(claim),
            reason: self.reason(claim),
            r#type: claim.resource.claim_type(),
            address: claim.resource.address(),
            target: mapping.map(|mapping| mapping.target).or(claim.attribution.target),
            owner: run.map(|run| run.owner.clone()),
            owner_died: run.and_then(Run::witnessed_death).map(|at| self.ledger.now().at(at).timestamp()),
            holders: claim.resource.holders().iter().map(|process| Holder::from(&**process)).collect(),
            listening,
            rule,
            foreign: false,
            evidence: String::new(),
            details: None,
        }
    }

    fn blind_spots(self) -> Vec<BlindSpot> {
        const SHOWN: usize = 3;
        let mut spots = Vec::new();
        for health in self.ledger.sources().values() {
            let more = health.unreadable.len().checked_sub(SHOWN).filter(|more| *more > 0);
            let reasons = (health
                .failure
                .iter()
                .map(Problem::to_string)
                .chain(health.unreadable.iter().take(SHOWN).cloned()))
            .chain(more.map(|more| format!("and {more} more that cannot be read")));
            spots.extend(reasons.map(|reason| BlindSpot { source: health.source.clone(), reason }));
        }
        spots
    }
}

/// An alert may be read hours later, when a pid or a rule has become someone else's.
pub fn for_later(mut leak: Leak) -> Leak {
    leak.remedy.by_hand.clear();
    leak
}
