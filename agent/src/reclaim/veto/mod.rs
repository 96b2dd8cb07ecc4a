//! The last check before a step: it reads the node anew, and any one sign of life stops the step. It is
//! told what the step would touch and whose that is supposed to be, and nothing that the ledger has concluded.
//!
//! This file does the reading, and `signs` says what counts.

mod signs;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use self::signs::Node;
use crate::model::{Api, Intent, Mapping, Object, Role, Serves, Sign, Target};
use crate::sources::census::{Inspected, Survey};
use crate::sources::engines::{self, Wanted};
use crate::sources::knock::knock;

/// Advice waits no longer for a hung engine than the agent's answer does.
const PATIENCE_FOR_ADVICE: Duration = Duration::from_secs(2);
const MAX_IDS_ASKED: usize = 64;

pub struct Veto {
    /// Those that the settings name. The others are found.
    engines: Vec<(Api, String)>,
    pub is_automatic: bool,
    /// False for advice, plans and dry runs, which send no packet.
    will_act: bool,
    /// The engines that left the last check waiting. They would otherwise hold up every step.
    hung: RefCell<BTreeSet<Arc<str>>>,
}

impl Veto {
    pub fn by_hand(engines: &[(Api, String)], will_act: bool) -> Self {
        Self { engines: engines.to_vec(), is_automatic: false, will_act, hung: RefCell::default() }
    }

    pub fn automatic(engines: &[(Api, String)], will_act: bool) -> Self {
        Self { is_automatic: true, ..Self::by_hand(engines, will_act) }
    }

    /// For each group of steps, the first sign of life. A reading that fails stops them all.
    pub fn check(&self, groups: &[Vec<Intent>]) -> Vec<Option<Sign>> {
        let intents = Vec::from_iter(groups.iter().flatten());
        if intents.is_empty() {
            return vec![None; groups.len()];
        }
        match self.read(&intents) {
            Ok(node) => {
                groups.iter().map(|group| group.iter().find_map(|intent| node.sign(intent))).collect()
            }
            Err(error) => vec![Some(Sign::Unchecked(format!("{error:#}"))); groups.len()],
        }
    }

    /// What takes time comes first, so that the processes are as they are now.
    fn read(&self, intents: &[&Intent]) -> Result<Node> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.context("cannot start an event loop")?;
        let mut first = Survey::take()?;
        let mut mappings = touched(intents, &first.inspect(pids(intents))?);
        let targets = first.locate(&mappings.iter().map(|mapping| mapping.target.ip()).collect());
        // Who a running container is says more than its answer would, so it gets no packet.
        let runs = |it: &Target| matches!(it, Target::Sandbox(network) if first.running_in(*network).next().is_some());
        mappings.retain(|mapping| targets.get(&mapping.target.ip()).is_none_or(|all| !all.iter().all(runs)));
        let owners = BTreeSet::from_iter(intents.iter().filter_map(|intent| intent.owner.as_ref()));
        let ids = first.starts.keys().chain(owners).take(MAX_IDS_ASKED).cloned().collect();
        let wanted = Wanted { ids, unserved: false, all_starts: true };
        let patience = if self.will_act { engines::TIMEOUT } else { PATIENCE_FOR_ADVICE };
        let mut hung = self.hung.take();
        let asked = runtime.block_on(async {
            let replies = if self.will_act { knock(&mappings).await? } else { BTreeMap::new() };
            let reports = engines::ask_once(first.engines(), &self.engines, &wanted, patience, &mut hung);
            anyhow::Ok((replies, reports.await))
        });
        // A read of an engine's files may hang.
        runtime.shutdown_background();
        let (replies, reports) = asked?;
        self.hung.replace(hung);

        let mut survey = Survey::take()?;
        let processes = survey.inspect(pids(intents))?;
        let addresses = touched(intents, &processes).iter().map(|mapping| mapping.target.ip()).collect();
        let targets = survey.locate(&addresses);
        let leases = survey.leases(&addresses);
        let listings = signs::Listings::of(reports);
        Ok(Node { survey, processes, targets, leases, replies, listings, is_automatic: self.is_automatic })
    }
}

fn pids(intents: &[&Intent]) -> BTreeSet<u32> {
    let pid = |intent: &&Intent| if let Object::Process(pid) = intent.object { Some(pid) } else { None };
    intents.iter().filter_map(pid).collect()
}

/// The traffic that the steps would cut off: that of the rules and flows, and that of the proxies.
fn touched(intents: &[&Intent], processes: &BTreeMap<u32, Inspected>) -> Vec<Mapping> {
    let own = intents
        .iter()
        .filter_map(|intent| if let Object::Traffic(it) = intent.object { Some(it) } else { None });
    own.chain(processes.values().flat_map(forwarded_by)).collect()
}

fn forwarded_by(found: &Inspected) -> Vec<Mapping> {
    match &found.process.role {
        Role::Proxy(proxy) if let Serves::Target(target) = proxy.serves => {
            found.sockets.iter().map(|(protocol, host)| Mapping::new(*protocol, *host, target)).collect()
        }
        _ => Vec::new(),
    }
}
