//! Which of an engine's records are claims: those that no live container accounts for.
//!
//! One becomes a leak only if the engine still has it when asked after the grace, and it ends with the
//! daemon that held it.

use std::sync::Arc;

use foldhash::HashSet;

use super::{EndedClaims, Ledger};
use crate::ledger::state::{Claim, ClaimKey, Resource};
use crate::model::{
    ContainerId, Depth, EngineRecord, EngineReport, EngineState, EngineStore, Kept, ListedContainer, Mapping,
    PortIndex, Proxy, Reservation, Role, Runtime, Serves, Snapshot, Socket, Time, same_host_address,
};

/// What the engine with a store said last.
pub(super) struct StoreSeen {
    store: EngineStore,
    /// No second daemon of its kind runs, so its kind's proxies are its own.
    is_sole: bool,
    asked: Time,
    answered: Time,
}

impl StoreSeen {
    fn has_host_of(&self, reservation: &Reservation) -> bool {
        self.store.reservations.iter().any(|other| shares_host(other, reservation))
    }
}

impl Ledger {
    /// Returns the leaked reservations that the engine has dropped.
    pub(super) fn take_store(&mut self, report: &EngineReport, now: Time) -> EndedClaims {
        let Some(store) = &report.store else { return Vec::new() };
        let running = report.containers.iter().filter(|listed| listed.state == EngineState::Running);
        let listed: PortIndex<&ListedContainer> = running
            .flat_map(|listed| listed.published.iter().flatten().map(move |one| (one.port().into(), listed)))
            .collect();
        let stale: Vec<Reservation> =
            store.reservations.iter().filter_map(|record| self.unless_alive(record, &listed)).collect();
        let recorded: HashSet<Mapping> = stale.iter().map(|reservation| reservation.mapping).collect();
        let departed = self.drop_reservations(|_, known| match known.record.kept {
            _ if known.daemon != store.daemon => false,
            // The engine has given the port out again, so it no longer refuses it.
            Kept::InMemory => store.reservations.iter().any(|other| shares_host(other, known)),
            _ => !recorded.contains(&known.mapping),
        });
        stale.into_iter().for_each(|reservation| self.add_reservation(reservation, now));
        let seen = StoreSeen {
            store: store.clone(),
            is_sole: report.sole_engine_of.is_some(),
            asked: report.asked,
            answered: now,
        };
        if self.stores.insert(store.daemon, seen).is_none() && !self.undecided_by_daemon.is_empty() {
            self.schedule.look_deeper_at(Depth::Full, now);
        }
        departed
    }

    fn unless_alive(
        &self,
        record: &Reservation,
        listed: &PortIndex<&ListedContainer>,
    ) -> Option<Reservation> {
        let is_its = |listed: &&&ListedContainer| match &record.record.container {
            Some(id) => listed.owner.id == *id,
            None => listed.addresses.contains(&record.mapping.target.ip()),
        };
        let Some(listed) = listed.on(record.mapping.first_port()).find(is_its) else {
            let is_coming = |id: &ContainerId| self.runs.live(id).is_some() || self.starts.get(id).is_some();
            let is_starting = record.record.container.as_ref().is_some_and(is_coming);
            return (!is_starting).then(|| record.clone());
        };
        // The kernel's word comes first, but only about a run that it has shown.
        let id = &listed.owner.id;
        let has_died = self.runs.live(id).is_none()
            && self.starts.get(id).is_none()
            && self.runs.of(id).any(|(_, run)| run.is_proven_dead());
        let kept = || EngineRecord {
            kept: Kept::Container,
            container: Some(id.clone()),
            ..EngineRecord::clone(&record.record)
        };
        has_died.then(|| Reservation { record: Arc::new(kept()), ..record.clone() })
    }

    /// Brings the reservations up to a look, and returns the leaked ones that have gone.
    pub(super) fn follow_daemons(&mut self, snapshot: &Snapshot) -> EndedClaims {
        let mut in_memory = self.taken_over(snapshot);
        let is_heard = self.successor().is_some() && !self.is_silent(Runtime::Docker, None);
        let undecided = self.left_by_daemon.iter().filter(|_| snapshot.has_sole_docker && !is_heard);
        self.undecided_by_daemon = undecided.map(|old| old.mapping.ports()).collect();
        in_memory.extend(snapshot.sockets.iter().filter_map(|socket| self.only_in_memory(socket)));
        let engines = self.claims().filter_map(Claim::reservation).chain(&in_memory).map(|it| it.engine);
        let silent: HashSet<Runtime> = engines.filter(|engine| self.is_silent(*engine, None)).collect();
        let departed = self.drop_reservations(|claim, known| {
            let is_unproven = silent.contains(&known.engine)
                || (known.record.kept == Kept::InMemory && !in_memory.contains(known));
            !snapshot.is_alive(known.daemon) || (is_unproven && !claim.is_leaked())
        });
        for reservation in in_memory.into_iter().filter(|it| !silent.contains(&it.engine)) {
            self.add_reservation(reservation, snapshot.started.time);
        }
        departed
    }

    /// Forgets the daemons that have ended. Docker empties its chain as it starts, and then takes the port
    /// and writes the rule of each stored binding. So where such a rule outlasts the record, so does the port.
    fn taken_over(&mut self, snapshot: &Snapshot) -> Vec<Reservation> {
        let ended = self.stores.extract_if(.., |daemon, _| !snapshot.is_alive(*daemon)).last();
        if let Some((_, ended)) = &ended {
            self.left_by_daemon = ended.store.reservations.to_vec();
        }
        if self.left_by_daemon.is_empty() || !snapshot.complete.forwards {
            return Vec::new();
        }
        let rules: PortIndex<&Mapping> =
            snapshot.forwards.iter().map(|rule| (rule.mapping.ports(), &rule.mapping)).collect();
        let successor = self.successor();
        let mut left = Vec::new();
        let mut taken = Vec::new();
        for old in &self.left_by_daemon {
            let has_rule = rules.on(old.mapping.first_port()).any(|rule| rule.covers(&old.mapping));
            let Some(seen) = successor else {
                // Once the next daemon has begun, it has emptied the chain, and the rule may yet come back.
                if has_rule || ended.is_none() {
                    left.push(old.clone());
                }
                continue;
            };
            let is_dead = self.claims_with_target_of(old).any(|claim| claim.attribution.ownership.is_dead());
            // A rule that has come back since the last look has no claim yet.
            if has_rule && (is_dead || !self.claims_with_target_of(old).any(Claim::is_live)) {
                left.push(old.clone());
            }
            if has_rule && is_dead && !seen.has_host_of(old) {
                taken.push(Reservation { record: Arc::default(), daemon: seen.store.daemon, ..*old });
            }
        }
        self.left_by_daemon = left;
        taken
    }

    /// The only daemon, if its last answer came before the last look.
    fn successor(&self) -> Option<&StoreSeen> {
        self.stores.values().find(|seen| seen.is_sole && seen.answered <= self.now().time)
    }

    /// Whether this is a rule that may yet show a port in a new daemon's memory. Nothing else would show it.
    pub fn awaits_new_daemon(&self, claim: &Claim) -> bool {
        matches!(claim.resource, Resource::Forward(_))
            && claim.attribution.engine == Some(Runtime::Docker)
            && self.undecided_by_daemon.covers(claim.resource.ports().first_port())
    }

    fn claims_with_target_of(&self, reservation: &Reservation) -> impl Iterator<Item = &Claim> {
        let mapping = &reservation.mapping;
        self.claims_on(mapping.first_port()).filter(|claim| claim.shares_target_with(mapping))
    }

    /// Docker ends a proxy before it releases the port, and deletes the record after that. So a proxy
    /// of its own that is there both before and after the store lacked it has its port allocated.
    fn only_in_memory(&self, socket: &Socket) -> Option<Reservation> {
        let (engine, target) = socket.holders.iter().find_map(|holder| match holder.role {
            Role::Proxy(Proxy { runtime, serves: Serves::Target(target), child_of_engine: true }) => {
                Some((runtime, target))
            }
            _ => None,
        })?;
        let claim = self.claim(&ClaimKey::of_socket(socket))?;
        let seen = self.successor().filter(|seen| claim.first_seen < seen.asked)?;
        let reservation = Reservation {
            mapping: Mapping::new(socket.protocol, socket.address, target),
            record: Arc::default(),
            engine,
            daemon: seen.store.daemon,
        };
        (claim.attribution.ownership.is_dead() && !seen.has_host_of(&reservation)).then_some(reservation)
    }

    fn add_reservation(&mut self, reservation: Reservation, now: Time) {
        let (was_seen_to_appear, resource) =
            (self.stores.contains_key(&reservation.daemon), Resource::Reservation(reservation));
        let new = || Box::new(Claim { was_seen_to_appear, ..Claim::new(resource.clone(), now) });
        self.claims.entry(resource.key()).or_insert_with(new).resource = resource.clone();
    }

    fn drop_reservations(&mut self, has_gone: impl Fn(&Claim, &Reservation) -> bool) -> EndedClaims {
        let gone =
            self.claims.extract_if(.., |_, claim| claim.reservation().is_some_and(|it| has_gone(claim, it)));
        gone.map(|(_, claim)| claim).filter(|claim| claim.is_leaked()).collect()
    }

    /// Whether its engine has yet to say, after `deadline`, that it keeps this record, or that it is not
    /// starting a container on what it has just set up.
    pub(super) fn awaits_engine(&self, claim: &Claim, deadline: Time) -> bool {
        if let Some(reservation) = claim.reservation() {
            return self.stores.get(&reservation.daemon).is_none_or(|seen| seen.asked < deadline);
        }
        let is_dockers =
            claim.attribution.engine == Some(Runtime::Docker) && !self.is_silent(Runtime::Docker, None);
        let may_be_for_a_start = is_dockers && claim.was_seen_to_appear && claim.history.owner.is_none();
        may_be_for_a_start && self.stores.values().any(|seen| seen.asked < deadline)
    }
}

fn shares_host(a: &Reservation, b: &Reservation) -> bool {
    a.mapping.first_port() == b.mapping.first_port()
        && same_host_address(a.mapping.host.ip(), b.mapping.host.ip())
}
