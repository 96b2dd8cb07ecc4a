//! How much the ledger takes on, so that the agent stays within the memory that its unit and its chart allow.
//! What is over a bound is told as a blind spot, and the rest is judged.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Ledger;
use crate::ledger::state::{ClaimKey, Resource};
use crate::model::{Health, Origin, Problem, Process, Role, Snapshot, Socket, short_id, source};

/// A range counts as one. With more, no rule is judged, since one that is left out may be in front of any other.
pub const MAX_FORWARDS: usize = 21_000;
const MAX_FLOWS: usize = 8192;
/// Further claims whose grace has ended are unknown, until some leaks have been freed. Rules alone cannot fill it.
pub const MAX_LEAKED_CLAIMS: usize = 22_000;
/// Those of dead containers are saved first.
pub const MAX_SAVED_CLAIMS: usize = MAX_LEAKED_CLAIMS;

/// What all claims share. Sockets get what rules and flows leave.
const PLACES: usize = 72_000;
/// A rule, or a container's socket, can leak and is saved. Anything else takes one place.
const PLACES_OF_WHAT_CAN_LEAK: usize = 3;
const FEWEST_PLACES_FOR_SOCKETS: usize = 4096;

/// A user can make up any number of containers, so only root's count apart.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Party<'a> {
    User(u32),
    Container(&'a str),
}

fn party(socket: &Socket) -> Party<'_> {
    match (&socket.origin, socket.uid.unwrap_or(0)) {
        (Origin::Container { id, .. }, 0) => Party::Container(id),
        (_, uid) => Party::User(uid),
    }
}

fn places(socket: &Socket) -> usize {
    let is_plain =
        |it: &Arc<Process>| it.role == Role::Plain && it.container.is_none() && it.isolation.is_none();
    let is_hosts = !matches!(socket.origin, Origin::Container { .. }) && socket.holders.iter().all(is_plain);
    if is_hosts { 1 } else { PLACES_OF_WHAT_CAN_LEAK }
}

/// The most that each may have, if those who want less get all that they want.
fn fair_share(wants: impl Iterator<Item = usize>, mut room: usize) -> usize {
    let mut wants = Vec::from_iter(wants);
    wants.sort_unstable();
    for (served, want) in wants.iter().enumerate() {
        let share = room / (wants.len() - served);
        if *want > share {
            return share;
        }
        room -= want;
    }
    usize::MAX
}

fn health_of<'a>(snapshot: &'a mut Snapshot, source: &str) -> &'a mut Health {
    let at = snapshot.health.iter().position(|health| health.source == source).unwrap_or_else(|| {
        snapshot.health.push(Health::new(source, Ok(String::new())));
        snapshot.health.len() - 1
    });
    &mut snapshot.health[at]
}

impl Ledger {
    /// Takes out of a look what there is no room for, as if its source had not been able to read that.
    pub(super) fn keep_within_bounds(&self, snapshot: &mut Snapshot) {
        if snapshot.forwards.len() > MAX_FORWARDS {
            let cause =
                format!("there are {} forwards, and the limit is {MAX_FORWARDS}", snapshot.forwards.len());
            let fix = "delete the stale ones by hand, or have their engine write its rules anew";
            health_of(snapshot, source::NAT).failure = Some(Problem::new(cause, fix));
            snapshot.forwards = Arc::default();
            snapshot.complete.forwards = false;
        }
        if snapshot.flows.len() > MAX_FLOWS {
            let cause =
                format!("UDP flows go to {} targets, and the limit is {MAX_FLOWS}", snapshot.flows.len());
            health_of(snapshot, source::CONNTRACK).failure = Some(Problem::without_fix(cause));
            snapshot.flows = Vec::new();
            snapshot.complete.flows = false;
        }
        let mut forwards = snapshot.forwards.len();
        if !snapshot.complete.forwards {
            forwards =
                forwards.max(self.claims().filter(|it| matches!(it.resource, Resource::Forward(_))).count());
        }
        let room = PLACES.saturating_sub(forwards * PLACES_OF_WHAT_CAN_LEAK + snapshot.flows.len());
        if snapshot.sockets.len() * PLACES_OF_WHAT_CAN_LEAK > room {
            self.share_out(room, snapshot);
        }
    }

    /// A socket that is leaked stays, so that its leak can be freed.
    fn share_out(&self, mut room: usize, snapshot: &mut Snapshot) {
        let sockets = snapshot.sockets.clone();
        let is_leaked = |socket: &Socket| {
            !self.leaks.is_empty()
                && self.claim(&ClaimKey::of_socket(socket)).is_some_and(|it| it.is_leaked())
        };
        let mut wants: BTreeMap<Party, usize> = BTreeMap::new();
        for socket in sockets.iter() {
            match is_leaked(socket) {
                true => room = room.saturating_sub(places(socket)),
                false => *wants.entry(party(socket)).or_default() += places(socket),
            }
        }
        let share = fair_share(wants.values().copied(), room.max(FEWEST_PLACES_FOR_SOCKETS));
        let Some((greediest, _)) =
            wants.into_iter().filter(|(_, want)| *want > share).max_by_key(|(_, want)| *want)
        else {
            return;
        };
        let mut given: BTreeMap<Party, usize> = BTreeMap::new();
        let (kept, left_out): (Vec<&Socket>, Vec<&Socket>) = sockets.iter().partition(|socket| {
            let given = given.entry(party(socket)).or_default();
            is_leaked(socket) || {
                *given += places(socket);
                *given <= share
            }
        });
        let whose = match greediest {
            Party::User(uid) => format!("user {uid}"),
            Party::Container(id) => format!("container {}", short_id(id)),
        };
        let line = format!("there is no room to judge {} sockets, mostly of {whose}", left_out.len());
        health_of(snapshot, source::SOCKETS).unreadable.push(line);
        let unlisted = left_out.iter().map(|socket| socket.port().into());
        snapshot.unlisted_ports = unlisted.chain(snapshot.unlisted_ports.ranges().iter().copied()).collect();
        snapshot.sockets = kept.into_iter().cloned().collect();
    }
}
