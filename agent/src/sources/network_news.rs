//! Hears when the host's rules, routes, links or forwarding change, and which program has changed the rules.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::net::netlink::NETFILTER;
use tokio::sync::Notify;

use super::clock;
use super::netfilter::modules;
use super::netfilter::nftables::kernel::{CHAIN_NAME, RULE_CHAIN};
use super::netlink::{Netlink, attribute};
use super::routing::Routing;
use crate::model::ruleset::until_nul;
use crate::model::{Commit, Commits, Time, text};

/// Links; then for IPv4 and IPv6 their addresses, routes, rules and settings.
const ROUTING_GROUPS: [u32; 9] = [1, 5, 7, 8, 24, 9, 11, 19, 25];
const NFTABLES_GROUP: u32 = 7;
const NEW_CHAIN: u8 = 3;
const NEW_RULE: u8 = 6;
const DELETE_RULE: u8 = 8;
const NEW_GENERATION: u8 = 15;
const PROGRAM: u16 = 3;
const MAX_CHAINS: usize = 256;
const MAX_COMMITS: usize = 2048;
/// A routing daemon may never fall silent.
const BETWEEN_ROUTE_NEWS: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Heard {
    is_new: bool,
    commits: Commits,
}

#[derive(Default)]
struct Shared {
    heard: Mutex<Heard>,
    bell: Notify,
}

#[derive(Clone)]
pub struct NetworkNews {
    shared: Arc<Shared>,
    hears_nftables: bool,
}

impl Shared {
    fn heard(&self) -> MutexGuard<'_, Heard> {
        self.heard.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ring(&self) {
        if !std::mem::replace(&mut self.heard().is_new, true) {
            self.bell.notify_one();
        }
    }

    fn add(&self, program: &str, is_legacy: bool, chains: BTreeSet<String>) {
        let now = clock::now();
        let commits = &mut self.heard().commits;
        for chain in [None].into_iter().chain(chains.into_iter().map(Some)) {
            let commit = Commit { program: program.to_owned(), is_legacy, chain };
            if commits.len() < MAX_COMMITS || commits.contains_key(&commit) {
                commits.insert(commit, now);
            }
        }
    }
}

impl NetworkNews {
    pub fn start() -> io::Result<Self> {
        let shared = Arc::new(Shared::default());
        let groups = ROUTING_GROUPS.iter().map(|group| 1 << (group - 1)).sum();
        let mut netlink = Netlink::subscribe(None, groups, 0)?;
        let own = shared.clone();
        std::thread::Builder::new().name("route-news".to_owned()).spawn(move || {
            loop {
                // To have lost some is news too.
                let _ = netlink.announcements();
                own.ring();
                std::thread::sleep(BETWEEN_ROUTE_NEWS);
            }
        })?;
        Ok(Self { shared, hears_nftables: false })
    }

    /// To subscribe would load nf_tables, so this waits until someone else has.
    pub fn hear_nftables(&mut self) {
        if self.hears_nftables || !modules::nftables_may_be_present() {
            return;
        }
        let Ok(netlink) = Netlink::subscribe(Some(NETFILTER), 1 << (NFTABLES_GROUP - 1), 4 << 20) else {
            return;
        };
        let own = self.shared.clone();
        let thread = std::thread::Builder::new().name("rule-news".to_owned());
        self.hears_nftables = thread.spawn(move || hear_commits(netlink, &own)).is_ok();
        self.shared.ring();
    }

    pub fn note_legacy_commit(&self, program: &str) {
        self.shared.add(program, true, BTreeSet::new());
        self.shared.ring();
    }

    /// Returns once after each [`Self::take`], when there is news.
    pub async fn rings(&self) {
        self.shared.bell.notified().await;
    }

    pub fn is_there(&self) -> bool {
        self.shared.heard().is_new
    }

    pub fn take(&self) {
        self.shared.heard().is_new = false;
    }

    /// All that it has heard of. Those before `kept_from` are then forgotten.
    pub fn commits(&self, kept_from: Time) -> Commits {
        let commits = &mut self.shared.heard().commits;
        let all = commits.clone();
        commits.retain(|_, time| *time >= kept_from);
        all
    }
}

/// A commit announces each change, and then who has made them.
fn hear_commits(mut netlink: Netlink, shared: &Shared) {
    let mut chains = BTreeSet::new();
    loop {
        let Ok(messages) = netlink.announcements() else {
            // Someone's commit has been lost, so no other may be taken for the only one.
            chains.clear();
            shared.add("", false, BTreeSet::new());
            shared.ring();
            continue;
        };
        for (kind, payload) in messages {
            let name = |field: u16| attribute(payload.get(4..)?, field).map(|it| text::name(until_nul(it)));
            match kind as u8 {
                NEW_GENERATION => {
                    shared.add(&name(PROGRAM).unwrap_or_default(), false, std::mem::take(&mut chains));
                    shared.ring();
                }
                _ if chains.len() >= MAX_CHAINS => {}
                NEW_CHAIN => chains.extend(name(CHAIN_NAME)),
                NEW_RULE | DELETE_RULE => chains.extend(name(RULE_CHAIN)),
                _ => {}
            }
        }
    }
}

pub fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let mut routing = Routing::open()?;
    Ok([routing.own_addresses(libc::AF_INET)?, routing.own_addresses(libc::AF_INET6)?].concat())
}
