//! Who has which port, from the looks and from the few events that the probes send unasked.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::shares::{MAX_HOLDINGS, Omissions, Shares};
use super::v1::Record;
use crate::model::{
    Call, ClaimType, Event, Happening, HistoryEvent, Holder, Moment, Owner, PortRange, Process, ProcessKey,
    Protocol, Time,
};
use crate::report::Reporter;

/// Sockets that share an address are one holding. A rule is told from another by its target.
type Key = (PortRange, IpAddr, ClaimType, Option<SocketAddr>);

struct Holding {
    id: u64,
    from: u64,
    to: Option<u64>,
    /// Of the socket, once a look has shown it.
    inode: Option<u64>,
    owner: Option<Box<Owner>>,

    is_owner_certain: bool,
    holder: Option<Arc<Process>>,
    /// A look that began earlier knows less than the last event did.
    last_event: Time,
    last_look: Time,
    is_recorded: bool,
}

#[derive(Default)]
pub struct Holdings {
    table: BTreeMap<Key, Holding>,
    /// Those whose place another has taken, until they are recorded.
    replaced: Vec<Record>,
    omissions: Omissions,
    last_id: u64,
}

impl Holding {
    fn record(&self, (ports, address, claim, target): Key) -> Record {
        Record {
            to: self.to,
            address: Some(address),
            r#type: Some(claim),
            owner: self.owner.as_deref().cloned(),
            process: self.holder.as_deref().map(Holder::from),
            detail: target.map(|target| target.to_string()),
            ..Record::new(self.id, HistoryEvent::Held, self.from, Some(ports))
        }
    }
}

impl Holdings {
    fn begin(&mut self, key: Key, at: Moment, limit: impl Fn() -> usize) -> Option<&mut Holding> {
        self.last_id += 1;
        let id = self.last_id;
        let from = at.unix_millis;
        let size = self.table.len() + self.replaced.len();
        let is_full = size >= MAX_HOLDINGS && size >= limit();
        let new = Holding {
            id,
            from,
            to: None,
            inode: None,
            owner: None,
            is_owner_certain: false,
            holder: None,
            last_event: Time(0),
            last_look: Time(0),
            is_recorded: false,
        };
        match self.table.entry(key) {
            _ if is_full => None,
            Entry::Vacant(entry) => Some(entry.insert(new)),
            Entry::Occupied(mut entry) => {
                let old = entry.insert(new);
                if old.to.is_none() || !old.is_recorded {
                    self.replaced.push(Record { to: old.to.or(Some(from)), ..old.record(key) });
                }
                Some(entry.into_mut())
            }
        }
    }

    /// Says whether it was news. `None` if there is no room for it.
    pub fn take_event(&mut self, event: &Event, now: Moment) -> Option<bool> {
        let Happening::Socket { call, protocol, address, errno: None } = event.happening else {
            return Some(false);
        };
        let key =
            (PortRange::new(protocol, address.port(), address.port()), address.ip(), ClaimType::Socket, None);
        let at = now.at(event.time);
        match (call, protocol, self.table.get_mut(&key).filter(|known| known.to.is_none())) {
            (Call::Release, _, Some(known)) => {
                known.to = Some(at.unix_millis);
                known.last_event = event.time;
                known.is_recorded = false;
            }
            (Call::Listen, _, None) | (Call::Bind, Protocol::Udp, None) => {
                let new = self.begin(key, at, || MAX_HOLDINGS)?;
                let key = ProcessKey { pid: event.pid, ..ProcessKey::default() };
                new.holder = Some(Arc::new(Process { key, comm: event.comm.clone(), ..Process::default() }));
                new.owner = event.container.clone().map(Box::new);
                new.last_event = event.time;
            }
            _ => return Some(false),
        }
        Some(true)
    }

    pub fn take_look(&mut self, reporter: Reporter, look: Moment) {
        let mut last_key = None;
        let shares = LazyCell::new(|| Shares::of(reporter));
        let mut left_out = BTreeMap::new();
        for held in reporter.holdings() {
            let owner = held.owner;
            let inode = held.socket.map(|socket| socket.inode);
            let key = (held.ports, held.address, held.claim_type, held.target);
            if held.may_be_starting || last_key.replace(key) == Some(key) {
                continue;
            }
            let is_same = |known: &Holding| {
                let is_same_owner = !known.is_owner_certain
                    || known.owner.as_ref().zip(owner).is_none_or(|(known, owner)| known.id == owner.id);
                if known.inode.is_some() {
                    known.inode == inode && is_same_owner
                } else {
                    known.to.is_none() && (inode.is_some() || is_same_owner)
                }
            };
            // A socket that is being closed has no holder any more, and may have been seen to go already.
            let holders = held.socket.into_iter().flat_map(|socket| &socket.holders);
            let holder = holders.min_by_key(|holder| (holder.key.started, holder.key.pid));
            let limit = || shares.limit(&held.party());
            let holding = match self.table.get_mut(&key) {
                Some(known) if known.last_event >= look.time => continue,
                Some(known) if known.to.is_some() && inode.is_some() && holder.is_none() => continue,
                Some(known) if is_same(known) => Some(known),
                Some(_) => self.begin(key, look, limit),
                None => self.begin(key, look.at(held.first_seen), limit),
            };
            let Some(holding) = holding else {
                *left_out.entry(held.party()).or_default() += 1;
                continue;
            };
            let holder = holder.or(holding.holder.as_ref()).cloned();
            fn name(holder: &Arc<Process>) -> (u32, &str, Option<&str>) {
                (holder.key.pid, &holder.comm, holder.unit.as_deref())
            }
            if owner.is_some_and(|owner| holding.owner.as_deref() != Some(owner)) {
                holding.owner = owner.cloned().map(Box::new);
                holding.is_recorded = false;
            }
            holding.is_owner_certain |= held.is_owner_certain;
            holding.is_recorded &=
                holding.to.is_none() && holding.holder.as_ref().map(name) == holder.as_ref().map(name);
            holding.holder = holder;
            holding.inode = inode;
            holding.to = None;
            holding.last_look = look.time;
        }
        self.omissions.take_look(left_out, look);
        for gone in self
            .table
            .values_mut()
            .filter(|it| it.to.is_none() && it.last_look.max(it.last_event) < look.time)
        {
            gone.to = Some(look.unix_millis);
            gone.is_recorded = false;
        }
    }

    /// What has changed since the last time, or with `all` everything that is open too.
    pub fn records(&mut self, all: bool, reporter: Reporter, look: Time, add: &mut dyn FnMut(Record)) {
        let mut add = |record: Record| {
            add(Record { owner: record.owner.as_ref().map(|it| reporter.identify(it)), ..record })
        };
        self.omissions.records(all, &mut add);
        std::mem::take(&mut self.replaced).into_iter().for_each(&mut add);
        self.table.retain(|key, holding| {
            if !std::mem::replace(&mut holding.is_recorded, true) || (all && holding.to.is_none()) {
                add(holding.record(*key));
            }
            holding.to.is_none() || holding.last_event >= look
        });
    }
}
