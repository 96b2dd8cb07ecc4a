//! Follows the ports again when something on their way has changed, and reads the counts of lost clients.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::task::JoinHandle;

use super::answers::reporter;
use super::tracer::Tracer;
use crate::ledger::Ledger;
use crate::model::stack::{HOST, Node};
use crate::model::{Followed, LossKind, Port, Surroundings, Time, TurnedAway};
use crate::path::exposure::{Door, search_host};
use crate::report::path::exposure::bypassed;
use crate::sources::clock;
use crate::sources::network_news::{NetworkNews, own_addresses};
use crate::sources::probes::Losses;

/// Changes come in bursts.
const SETTLING: Duration = Duration::from_secs(1);
/// Each time reads every rule. So the agent rests for this long for each rule and each port, and for ten times as
/// long as it has worked.
const REST_PER_ITEM: Duration = Duration::from_millis(80);
const LONGEST_REST: Duration = Duration::from_secs(10 * 60);
/// Nothing announces a change to an ipset, to IPVS or to a container's own rules.
const RESTS_BETWEEN_ROUTINES: u32 = 30;
const SHORTEST_ROUTINE: Duration = Duration::from_secs(5 * 60);
const BETWEEN_SWEEPS: Duration = Duration::from_secs(60);

pub struct ReachWatch {
    pub news: NetworkNews,
    losses: Option<Losses>,
    job: Option<JoinHandle<Followed>>,
    /// Since when there has been cause to follow them.
    wanted: Option<Time>,
    /// Clients are being lost, or someone waits for the history.
    is_urgent: bool,
    ended: Time,
    took: Duration,
    rest: Duration,
    /// The claims and the servers in containers, as they last were.
    digest: Option<((usize, Option<Time>), u64, u64)>,
    ports: BTreeSet<Port>,
    next_sweep: Time,
}

impl ReachWatch {
    pub fn new(news: NetworkNews, losses: Option<Losses>) -> Self {
        Self {
            news,
            losses,
            job: None,
            wanted: None,
            is_urgent: false,
            ended: Time::ANY,
            took: Duration::ZERO,
            rest: Duration::ZERO,
            digest: None,
            ports: BTreeSet::new(),
            next_sweep: Time::ANY,
        }
    }

    /// The clients that have been turned away since the last time.
    pub fn take_losses(&mut self, ledger: &Ledger, now: Time) -> Vec<(TurnedAway, LossKind)> {
        let new = self.losses.as_mut().map(Losses::take).unwrap_or_default();
        let is_news = |(it, kind): &(TurnedAway, LossKind)| {
            *kind != LossKind::Netfilter
                && ledger.is_unexplained(Port { number: it.port, protocol: it.protocol })
        };
        if ledger.has_unreachable_ports() || new.iter().any(is_news) {
            self.is_urgent |= ledger.has_unreachable_ports();
            self.wanted.get_or_insert(now);
        } else if !new.is_empty() && self.ended + self.rest * 4 < now {
            // A full conntrack table looks like a rule's drop.
            self.wanted.get_or_insert(now);
        }
        new
    }

    /// After a look. `servers` grows when one comes or goes in a container.
    pub fn take_round(&mut self, ledger: &mut Ledger, ports_digest: u64, servers: u64, now: Time) {
        self.news.hear_nftables();
        let digest = (ledger.claims_digest(), ports_digest, servers);
        let before = self.digest.replace(digest);
        if before != Some(digest) {
            let ports = ledger.ports_to_follow();
            if ports != self.ports
                || before.is_none_or(|before| (before.1, before.2) != (ports_digest, servers))
            {
                self.wanted.get_or_insert(now);
            }
            self.ports = ports;
        }
        if before != Some(digest) || self.news.is_there() || self.next_sweep <= now {
            self.aim_probes(ledger, now);
        }
    }

    fn aim_probes(&mut self, ledger: &mut Ledger, now: Time) {
        self.next_sweep = now + BETWEEN_SWEEPS.max(self.rest);
        if let Some((losses, addresses)) = self.losses.as_mut().zip(own_addresses().ok()) {
            losses.count_for(&ledger.dialled(now), &addresses);
        }
    }

    pub fn hurry(&mut self) {
        self.is_urgent = true;
    }

    /// Whether something has changed that has not been followed to its end.
    pub fn is_behind(&self) -> bool {
        self.job.is_some() || self.wanted.is_some() || self.news.is_there()
    }

    /// Returns when there will be more to do.
    pub fn do_what_is_due(&mut self, ledger: &mut Ledger, now: Time) -> Option<Time> {
        if self.news.is_there() {
            self.wanted.get_or_insert(now);
        }
        if self.job.is_some() || self.digest.is_none() {
            return None;
        }
        let due = match self.wanted {
            Some(since) if self.is_urgent => since.max(self.ended + (self.took * 10).min(self.rest)),
            Some(since) => (since + SETTLING).max(self.ended + self.rest),
            None => self.ended + SHORTEST_ROUTINE.max(self.rest * RESTS_BETWEEN_ROUTINES),
        };
        if now < due {
            return Some(due);
        }
        self.wanted = None;
        self.is_urgent = false;
        self.news.take();
        self.aim_probes(ledger, now);
        let surroundings = reporter(ledger).surroundings(&[]);
        let ports = self.ports.clone();
        let news = self.news.clone();
        self.job = Some(tokio::task::spawn_blocking(move || follow(&surroundings, ports, &news)));
        None
    }

    /// Waits for the paths, or with `None` for news. Cancelling it loses nothing.
    pub async fn next(watch: &mut Option<Self>) -> Option<Followed> {
        let Some(watch) = watch else { return std::future::pending().await };
        let Some(job) = &mut watch.job else {
            watch.news.rings().await;
            return None;
        };
        let followed = job.await.ok();
        watch.job = None;
        watch.ended = clock::now();
        let followed = followed?;
        watch.took = watch.ended.since(followed.started);
        let items = u32::try_from(followed.rules + followed.ports.len()).unwrap_or(u32::MAX);
        watch.rest = (REST_PER_ITEM * items).max(watch.took * 10).clamp(SETTLING, LONGEST_REST);
        Some(followed)
    }
}

fn follow(surroundings: &Surroundings, ports: BTreeSet<Port>, news: &NetworkNews) -> Followed {
    let started = clock::now();
    let tracer = Tracer::new(surroundings);
    let node = &tracer.stacks;
    let host = node.stack(HOST);
    let doors = Door::all(node).filter(|_| host.failure.is_none());
    let search = doors.map(|doors| search_host(node, &doors, &surroundings.ports.ports));
    Followed {
        started,
        ports: ports.into_iter().map(|port| (port, tracer.usual_paths(port))).collect(),
        bypassed: search.map(|search| bypassed(&search.openings)),
        commits: news.commits(started),
        rules: host.rules.tables.iter().flat_map(|table| table.chains.values()).map(Vec::len).sum(),
    }
}
