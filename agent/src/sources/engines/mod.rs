//! Asks the engines, each on its own and with a time limit, so that one that hangs holds up no other.

mod bolt;
mod containerd;
mod cri;
mod docker;
mod docker_starts;
mod docker_store;
mod docker_unserved;
mod files;
mod podman;
mod sqlite;
mod transport;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::task::JoinSet;

use super::clock;
use super::endpoint::Endpoint;
use super::host::HOST;
use crate::model::{
    Api, ContainerId, EngineReport, EngineStore, Fate, Health, ListedContainer, Observation, Port, Problem,
    Role, Runtime, Snapshot, Time, Unserved, text,
};
use crate::profiles;

pub const TIMEOUT: Duration = Duration::from_secs(5);
const PATIENCE_WITH_THE_HUNG: Duration = Duration::from_millis(500);
const TIME_TO_START: Duration = Duration::from_secs(120);
const MAX_ENGINES: usize = 128;
const MAX_CONTAINERS: usize = 16_384;
const MAX_UNREADABLE: usize = 100;

/// What one engine answered.
#[derive(Default)]
struct Listing {
    /// `None` for root.
    user: Option<u32>,
    containers: Vec<ListedContainer>,
    lists_all_running: bool,
    sole_engine_of: Option<Runtime>,
    store: Option<EngineStore>,
    unserved: Option<Vec<Unserved>>,
    unreadable: Vec<String>,
}

/// What to ask beyond the list of running containers.
#[derive(Clone, Default)]
pub struct Wanted {
    /// These, even if they are not running.
    pub ids: Vec<ContainerId>,
    pub unserved: bool,
    /// Whether any of `ids` is being started, and the ports that each start asks for.
    pub all_starts: bool,
}

/// What is kept from one answer to the next, so that it is not read again.
#[derive(Default)]
struct Known {
    containerd: containerd::Known,
    docker: docker::Known,
    podman: podman::Known,
    unserved: docker_unserved::Known,
}

#[derive(Default)]
enum Status {
    #[default]
    NotAskedYet,
    Answers {
        containers: usize,
        unreadable: Vec<String>,
    },
    Fails(String),
    /// The socket does not serve this API.
    Absent,
}

struct Slot {
    endpoint: Endpoint,
    is_running: bool,
    status: Status,
    /// `None` while a question is out, which has it.
    known: Option<Known>,
    /// What to ask as soon as the question that is out has been answered.
    queued: Option<Wanted>,
}

struct Reply {
    /// As it was when the question was put.
    endpoint: Endpoint,
    asked: Time,
    known: Known,
    result: Result<Option<Listing>>,
}

pub struct Engines {
    named: Vec<Endpoint>,
    slots: BTreeMap<Arc<str>, Slot>,
    questions: JoinSet<Reply>,
    /// Docker's containers are running, so it is installed even if its daemon was never seen.
    expects_docker: bool,
}

impl Engines {
    pub fn new(named: &[(Api, String)]) -> Self {
        let named = named.iter().map(|(api, path)| Endpoint::named(*api, path)).collect();
        Self { named, slots: BTreeMap::new(), questions: JoinSet::new(), expects_docker: false }
    }

    /// Takes the engines that a look has found, and returns whether one is new or has restarted.
    pub fn update(&mut self, found: Vec<Endpoint>, snapshot: &Snapshot) -> bool {
        self.expects_docker = snapshot.containers.values().any(|container| {
            container.owner.runtime == Some(Runtime::Docker)
                && container.supervisor.is_some()
                && container.user.is_none()
        });
        let mut running: BTreeMap<Arc<str>, Endpoint> =
            self.named.iter().cloned().chain(found).map(|endpoint| (endpoint.name(), endpoint)).collect();
        let mut has_news = false;
        self.slots.retain(|name, slot| {
            let endpoint = running.remove(name);
            let is_same = slot.is_running
                && endpoint.as_ref().is_some_and(|now| now.listener == slot.endpoint.listener);
            slot.is_running = endpoint.is_some();
            if let Some(endpoint) = endpoint {
                has_news |= !is_same;
                if !is_same && matches!(slot.status, Status::Absent) {
                    slot.status = Status::NotAskedYet;
                }
                slot.endpoint = endpoint;
            }
            // Root's engine may be missed when it stops. A user's goes with the user.
            slot.is_running
                || (slot.endpoint.user.is_none()
                    && slot.endpoint.api != Api::Podman
                    && !matches!(slot.status, Status::Absent))
        });
        let others = self
            .slots
            .values()
            .filter(|slot| slot.is_running)
            .map(|slot| &slot.endpoint)
            .chain(running.values());
        let others =
            Vec::from_iter(others.filter(|it| it.user.is_none()).map(|it| (it.api, it.home.clone())));
        self.slots.retain(|_, slot| slot.is_running || is_missed(&slot.endpoint, &others, snapshot));
        for (name, endpoint) in running {
            if self.slots.len() < MAX_ENGINES {
                has_news = true;
                let known = Some(Known::default());
                self.slots.insert(
                    name,
                    Slot { endpoint, is_running: true, status: Status::NotAskedYet, known, queued: None },
                );
            }
        }
        has_news
    }

    pub fn ask(&mut self, wanted: &Wanted) {
        for slot in
            self.slots.values_mut().filter(|slot| slot.is_running && !matches!(slot.status, Status::Absent))
        {
            let unserved = wanted.unserved || slot.queued.as_ref().is_some_and(|it| it.unserved);
            slot.queued = Some(Wanted { unserved, ..wanted.clone() });
            put_question(&mut self.questions, slot);
        }
    }

    /// Whether an engine that has not been failing still owes an answer.
    pub fn are_expected(&self) -> bool {
        self.expected().next().is_some()
    }

    fn expected(&self) -> impl Iterator<Item = &Arc<str>> {
        let owes = |slot: &Slot| slot.known.is_none() && !matches!(slot.status, Status::Fails(_));
        self.slots.iter().filter(move |(_, slot)| owes(slot)).map(|(name, _)| name)
    }

    /// Waits for the next answer. Cancelling it loses nothing.
    pub async fn answer(&mut self) -> Vec<Observation> {
        let Some(Ok(reply)) = self.questions.join_next().await else { return std::future::pending().await };
        let Some(slot) = self.slots.get_mut(&reply.endpoint.name()) else { return Vec::new() };
        slot.known = Some(reply.known);
        let mut report = None;
        slot.status = match reply.result {
            Ok(Some(listing)) if listing.containers.len() > MAX_CONTAINERS => {
                Status::Fails(format!("it lists more than {MAX_CONTAINERS} containers"))
            }
            Ok(Some(Listing {
                user,
                containers,
                lists_all_running,
                sole_engine_of,
                store,
                unserved,
                mut unreadable,
            })) => {
                unreadable.truncate(MAX_UNREADABLE);
                let status = Status::Answers { containers: containers.len(), unreadable };
                report = Some(EngineReport {
                    engine: reply.endpoint.identity(),
                    asked: reply.asked,
                    user,
                    lists_all_running,
                    sole_engine_of,
                    home: reply.endpoint.home.clone(),
                    containers,
                    store,
                    unserved,
                    docker: docker::daemon(&reply.endpoint),
                });
                status
            }
            Ok(None) if slot.endpoint.listener.is_some() => Status::Absent,
            Ok(None) => Status::Fails("it does not serve the CRI".to_owned()),
            Err(error) => Status::Fails(text::name(format!("{error:#}").as_bytes())),
        };
        put_question(&mut self.questions, slot);
        self.health().into_iter().chain(report.map(Observation::Report)).collect()
    }

    /// One observation for each API, however many engines speak it.
    pub fn health(&self) -> Vec<Observation> {
        Api::ALL
            .into_iter()
            .map(|api| {
                self.health_of(api)
                    .map_or(Observation::SourceGone(api.source().to_owned()), Observation::Health)
            })
            .collect()
    }

    fn health_of(&self, api: Api) -> Option<Health> {
        let (mut failures, mut details, mut all_unreadable) = (Vec::new(), Vec::new(), Vec::new());
        let mut answering = Vec::new();
        let slots = || self.slots.values().filter(|slot| slot.endpoint.api == api);
        for slot in slots() {
            let path = text::name(slot.endpoint.path.as_bytes());
            let place = slot.endpoint.user.map_or(path.clone(), |uid| format!("{path} of user {uid}"));
            match &slot.status {
                _ if !slot.is_running => {
                    failures.push(Problem::new(format!("its daemon is not running ({place})"), "start it"))
                }
                Status::Fails(failure) => failures
                    .push(Problem::new(format!("{failure} ({place})"), "see whether its daemon is well")),
                Status::Answers { containers, unreadable } => {
                    details.push(format!("{} from {place}", text::count(*containers, "container")));
                    answering.extend(slot.endpoint.user.is_none().then(|| slot.endpoint.identity()));
                    all_unreadable.extend(unreadable.iter().cloned());
                }
                Status::NotAskedYet | Status::Absent => {}
            }
        }
        if api == Api::Docker && self.expects_docker && slots().next().is_none() {
            failures.push(Problem::new(
                "it has containers, but no daemon with a Unix socket",
                "start it, or name it with --engine",
            ));
        }
        let outcome =
            failures.into_iter().next().map(Err).or((!details.is_empty()).then(|| Ok(details.join(", "))))?;
        Some(Health { unreadable: all_unreadable, answering, ..Health::new(api.source(), outcome) })
    }
}

/// Whether an engine that has stopped has left something. `others` are the APIs and homes of root's that run.
fn is_missed(stopped: &Endpoint, others: &[(Api, Option<Arc<str>>)], snapshot: &Snapshot) -> bool {
    let mut homes = others.iter().filter(|(api, _)| *api == stopped.api).map(|(_, home)| home).peekable();
    let mut containers = snapshot.containers.values().filter(|it| it.user.is_none());
    if homes.peek().is_some() {
        // It may only have moved to another socket.
        return !homes.any(|home| *home == stopped.home)
            && containers.any(|it| it.engine_home.is_some() && it.engine_home == stopped.home);
    }
    let is_its = |runtime: Runtime| profiles::of(runtime).source() == Some(stopped.api.source());
    let mut holders = snapshot.sockets.iter().flat_map(|socket| &socket.holders);
    // A daemon that is stopped in good order takes its socket along, unless systemd is to start it again.
    HOST.has(&stopped.path)
        || containers.any(|it| it.owner.runtime.is_some_and(is_its) || stopped.api == Api::Cri)
        || snapshot.forwards.iter().any(|forward| forward.rule.maker.is_some_and(is_its))
        || holders.any(|holder| matches!(&holder.role, Role::Proxy(proxy) if is_its(proxy.runtime)))
}

fn put_question(questions: &mut JoinSet<Reply>, slot: &mut Slot) {
    let Some(mut known) = slot.known.take_if(|_| slot.queued.is_some()) else { return };
    let (endpoint, wanted) = (slot.endpoint.clone(), slot.queued.take().unwrap_or_default());
    spawn_question(questions, endpoint.clone(), async move {
        let answer = tokio::time::timeout(TIMEOUT, list(endpoint, wanted, &mut known)).await;
        (known, answer.unwrap_or_else(|_| Err(anyhow!("no answer in {} s", TIMEOUT.as_secs()))))
    });
}

/// The question has a task of its own, so that there is a reply even if it panics.
fn spawn_question(
    questions: &mut JoinSet<Reply>,
    endpoint: Endpoint,
    question: impl Future<Output = (Known, Result<Option<Listing>>)> + Send + 'static,
) {
    let (asked, question) = (clock::now(), tokio::spawn(question));
    questions.spawn(async move {
        let bug = |_| (Known::default(), Err(anyhow!("asking it ended in a bug, which the log shows")));
        let (known, result) = question.await.unwrap_or_else(bug);
        Reply { endpoint, asked, known, result }
    });
}

async fn list(mut endpoint: Endpoint, wanted: Wanted, known: &mut Known) -> Result<Option<Listing>> {
    if endpoint.listener.is_none() && endpoint.api != Api::Podman {
        endpoint.user = transport::user_behind(&endpoint).await?;
    }
    let listing = match endpoint.api {
        Api::Docker => {
            let mut listing = docker::list(&endpoint, &wanted, &mut known.docker).await?;
            if wanted.unserved {
                listing.unserved = docker::unserved(&endpoint, &listing, &mut known.unserved).await;
            }
            Some(listing)
        }
        Api::Containerd => Some(containerd::list(&endpoint, &wanted.ids, &mut known.containerd).await?),
        Api::Cri => cri::list(&endpoint).await?,
        Api::Podman => {
            let mut own = known.podman.clone();
            let read = move |endpoint: &Endpoint| (podman::list(endpoint.user, &wanted.ids, &mut own), own);
            let listing;
            (listing, known.podman) = files::on_thread(&endpoint, read).await?;
            Some(listing)
        }
    };
    let Some(mut listing) = listing else { return Ok(None) };
    listing.user = endpoint.user;
    if endpoint.in_other_network {
        listing.store = None;
        listing.unserved = None;
        listing.containers.iter_mut().for_each(ListedContainer::leave_out_network);
    }
    Ok(Some(listing))
}

/// What the engines say now, with nothing known from before. One that fails or is late is left out.
///
/// `hung` names those that were waited for in vain a moment ago. They are asked too, but hardly waited for.
pub async fn ask_once(
    found: Vec<Endpoint>,
    named: &[(Api, String)],
    wanted: &Wanted,
    patience: Duration,
    hung: &mut BTreeSet<Arc<str>>,
) -> Vec<EngineReport> {
    let mut engines = Engines::new(named);
    let mut reports = Vec::new();
    engines.update(found, &Snapshot::default());
    let began = tokio::time::Instant::now();
    engines.ask(wanted);
    while engines.are_expected() {
        let expected = BTreeSet::from_iter(engines.expected().cloned());
        let deadline = began + if expected.is_subset(hung) { PATIENCE_WITH_THE_HUNG } else { patience };
        let answers = tokio::time::timeout_at(deadline, engines.answer()).await;
        if began.elapsed() >= patience {
            hung.extend(expected);
        }
        let Ok(answers) = answers else { break };
        for observation in answers {
            if let Observation::Report(report) = observation {
                reports.push(report);
            }
        }
    }
    hung.retain(|name| {
        engines.slots.get(name).is_some_and(|it| !matches!(it.status, Status::Answers { .. }))
    });
    reports
}

/// Starts a container of Docker's, if its last start has failed because this port was taken.
pub async fn start(found: Vec<Endpoint>, id: &str, port: Port) -> Result<()> {
    for endpoint in found.into_iter().filter(|it| it.api == Api::Docker) {
        let wanted = Wanted { unserved: true, ..Wanted::default() };
        let listing =
            tokio::time::timeout(TIMEOUT, list(endpoint.clone(), wanted, &mut Known::default())).await;
        let mut unserved = listing.into_iter().flatten().flatten().flat_map(|it| it.unserved).flatten();
        if unserved.any(|it| *it.container.id == *id && it.wanted.port() == port && it.fate == Fate::InUse) {
            let started = tokio::time::timeout(TIME_TO_START, docker::start(&endpoint, id)).await;
            return started
                .map_err(|_| anyhow!("Docker has not finished in {} s", TIME_TO_START.as_secs()))?;
        }
    }
    Err(anyhow!("Docker no longer says that its last start has failed on {port}"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;
    use std::slice;
    use std::time::Instant;

    use super::*;

    #[tokio::test]
    async fn a_question_that_panics_is_a_failure_and_the_engine_can_be_asked_again() {
        let mut engines = Engines::new(&[(Api::Docker, "/nowhere".to_owned())]);
        engines.update(Vec::new(), &Snapshot::default());
        let slot = engines.slots.values_mut().next().unwrap();
        slot.known = None;
        spawn_question(&mut engines.questions, slot.endpoint.clone(), async { panic!("a bug") });
        let Some(Observation::Health(health)) = engines.answer().await.into_iter().next() else { panic!() };
        assert!(health.failure.unwrap().cause.contains("ended in a bug"));
        assert!(engines.slots.values().all(|slot| slot.known.is_some()));
    }

    #[tokio::test]
    async fn only_the_engine_that_hung_is_not_waited_for_again() {
        let directory = tempfile::tempdir().unwrap();
        let silent = |name| {
            let path = directory.path().join(name);
            (UnixListener::bind(&path).unwrap(), (Api::Docker, path.to_str().unwrap().to_owned()))
        };
        let ((_first, old), (_second, new)) = (silent("old.sock"), silent("new.sock"));
        let wanted = Wanted::default();
        let mut hung = BTreeSet::new();
        let patience = 2 * PATIENCE_WITH_THE_HUNG;

        ask_once(Vec::new(), slice::from_ref(&old), &wanted, patience, &mut hung).await;
        assert_eq!(hung.len(), 1);
        let began = Instant::now();
        ask_once(Vec::new(), slice::from_ref(&old), &wanted, TIMEOUT, &mut hung).await;
        assert!(began.elapsed() < TIMEOUT);
        let began = Instant::now();
        ask_once(Vec::new(), &[old, new], &wanted, patience, &mut hung).await;
        assert!(began.elapsed() >= patience);
        assert_eq!(hung.len(), 2);
    }
}
