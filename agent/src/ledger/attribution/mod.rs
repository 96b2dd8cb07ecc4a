//! Whose each claim is. Nothing here knows of a grace or sets a state.
//!
//! A claim that belongs to nobody is healthy. A dead owner that was never seen is `null` in the output.

pub mod flows;
mod forwarder;
mod holders;
mod index;
mod mappings;
mod proxies;
mod reservations;
mod sockets;

use self::forwarder::Forwarder;
use self::index::{AttributionIndex, Crio};
use super::Ledger;
use crate::ledger::state::{Attribution, Basis, Claim, Doubt, Evidence, History, Ownership, Resource};
use crate::model::{Api, Forward, Process, Role, Runtime};

/// Each stage may lean on what the earlier ones found on the same port.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    RuleOfLiveContainer,
    Socket,
    Rule,
    Reservation,
    /// Daemons do not say for whom they hold a socket.
    DaemonSocket,
    Flows,
}

fn stage(index: &AttributionIndex, resource: &Resource) -> Stage {
    let names_the_living =
        |forward: &Forward| mappings::named_live(index, forward.rule.owner.as_ref()?, &forward.mapping);
    let has = |is_it: fn(&Process) -> bool| resource.holders().iter().any(|holder| is_it(holder));
    match resource {
        Resource::Forward(forward) if names_the_living(forward).is_some() => Stage::RuleOfLiveContainer,
        Resource::Forward(_) => Stage::Rule,
        Resource::Socket(_)
            if has(Process::is_daemon) && !has(|holder| matches!(holder.role, Role::Proxy(_))) =>
        {
            Stage::DaemonSocket
        }
        Resource::Socket(_) => Stage::Socket,
        Resource::Flows(_) => Stage::Flows,
        Resource::Reservation(_) => Stage::Reservation,
    }
}

impl Ledger {
    /// For each claim in order: `None` if the last look gives no ground to attribute it anew.
    pub(super) fn attribute_all(&self) -> Vec<Option<(Attribution, History)>> {
        if !self.look.complete.processes {
            let unknown = || (Attribution::unknown(Doubt::ProcessesUnseen), History::default());
            return self.claims().map(|claim| (claim.is_new && claim.in_last_look).then(unknown)).collect();
        }
        let mut index =
            AttributionIndex::new(&self.runs, &self.starts, &self.look, self.health.get(Api::Cri.source()));
        let mut order: Vec<_> = self.claims().enumerate().filter(|(_, claim)| claim.in_last_look).collect();
        order.sort_by_cached_key(|(_, claim)| stage(&index, &claim.resource));
        let mut found = vec![None; self.claims.len()];
        for (position, claim) in order {
            let mut history = claim.history.clone();
            let attribution = attribute(&index, claim, &mut history);
            remember_owner(&index, &attribution, &mut history);
            if attribution.engine.is_some() || attribution.target.is_some() {
                index.add_sibling(claim, &attribution);
            }
            found[position] = Some((attribution, history));
        }
        found
    }
}

fn attribute(index: &AttributionIndex, claim: &Claim, history: &mut History) -> Attribution {
    match &claim.resource {
        Resource::Socket(socket) => {
            let attribution = sockets::attribute(index, claim, socket);
            history.made_in =
                history.made_in.or_else(|| sockets::made_in(index, claim, socket, &attribution));
            history.was_held |= !socket.holders.is_empty();
            attribution
        }
        Resource::Forward(Forward { mapping, rule, .. }) => {
            // Where no CRI-O runs, such a rule is kubelet's, for a container of any engine.
            let maker = rule.maker.filter(|maker| *maker != Runtime::CriO || index.crio != Crio::Absent);
            let forwarder =
                Forwarder { mark: rule.owner.as_ref(), ..Forwarder::new(index, claim, *mapping, maker) };
            let attribution = mappings::attribute(&forwarder);
            history.is_handmade = attribution.evidence == Evidence::AddedByHand;
            history.network = mappings::network_history(&forwarder, &attribution);
            attribution
        }
        Resource::Flows(flows) => flows::attribute(index, claim, flows),
        Resource::Reservation(reservation) => reservations::attribute(index, claim, reservation),
    }
}

fn remember_owner(index: &AttributionIndex, attribution: &Attribution, history: &mut History) {
    let is_workloads = attribution.basis == Basis::Workload && history.basis == Basis::Workload;
    if let Ownership::Live(key) = attribution.ownership {
        history.owner = Some(key);
        history.basis = attribution.basis;
        history.own_holders.clone_from(&attribution.own_holders);
    } else if matches!(attribution.evidence, Evidence::Starting { .. } | Evidence::AddedByHand)
        || (history.owner.is_some_and(|key| index.runs.is_alive(key)) && attribution.ownership.is_dead())
    {
        history.owner = None;
    } else if is_workloads && !attribution.own_holders.is_empty() {
        // What outlives a container goes on forking.
        history.own_holders.clone_from(&attribution.own_holders);
    }
}
