//! Puts an agent together from its settings, and from what the last one has left.

use std::time::Duration;

use anyhow::Result;
use tokio::sync::mpsc;

use super::agent::{Agent, Followers};
use super::answers::reporter;
use super::automatic::{AutoReclaimer, Means};
use super::history::History;
use super::look_pacing::LookPacing;
use super::saving::Saving;
use super::senses::Senses;
use super::sinks::sinks;
use crate::ledger::Ledger;
use crate::model::{AutoMemory, Health, Mode, Observation};
use crate::notify::alerts::notifier::Notifier;
use crate::notify::kubernetes::Cluster;
use crate::reclaim::automatic::Automatic;
use crate::serve::control::Command;
use crate::serve::counters::Counters;
use crate::settings::Settings;
use crate::sources::clock;
use crate::store::state::{AlertsFile, State, StateDirectory, StateWriter};

/// Where no probe tells of deaths, looks must.
const POLL: Duration = Duration::from_secs(5);

pub fn agent<S: Senses>(
    settings: &Settings,
    mut directory: StateDirectory,
    senses: S,
    probe_health: Vec<Health>,
    own_commands: mpsc::Sender<Command>,
) -> Result<Agent<S>> {
    let now = senses.now().time;
    let lasting = settings.history.as_ref().map_or(&settings.state_dir, |history| &history.directory);
    let alerts_file = AlertsFile::at(lasting, &settings.state_dir);
    let mut earlier = alerts_file.read_or_set_aside();
    let has_open_alerts = !earlier.open.is_empty();
    let mut ledger = Ledger::new(settings.node_name.clone(), settings.policy.clone());
    let mut memory = AutoMemory::default();
    if let Some(State { ledger: saved, outbox, automatic }) = directory.read_or_set_aside(now) {
        ledger.restore(saved);
        memory = automatic;
        // Both files have the calls that wait, and the state file is never the older.
        earlier.outbox = outbox;
    }
    let pacing = LookPacing::new(interval(settings, &probe_health));
    for health in probe_health {
        ledger.observe(Observation::Health(health), now);
    }
    let mut saving = Saving::new(StateWriter::start(directory, alerts_file)?);
    if has_open_alerts {
        saving.save_by(now);
    }
    let automatic = Automatic::new(settings.automatic.clone(), memory);
    let followers = Followers {
        health_log: Default::default(),
        counters: Counters::new(&automatic.kinds(Mode::DryRun)),
        watchers: Default::default(),
        history: settings.history.clone().map(|it| History::start(it, clock::boot_id())).transpose()?,
        cluster: settings
            .has_events
            .then(|| Cluster::new(settings.node_name.clone(), settings.has_node_condition)),
        notifier: Notifier::start(sinks(settings), earlier, clock::boot_id(), reporter(&ledger), now)?,
    };
    let means = Means {
        pause_file: settings.pause_file.clone(),
        state_dir: settings.state_dir.clone(),
        engines: settings.engines.clone(),
        agent: own_commands,
    };
    let reclaimer = AutoReclaimer::new(automatic, means);
    Ok(Agent {
        senses,
        ledger,
        followers,
        saving,
        reclaimer,
        pacing,
        reach: None,
        questions: Default::default(),
        ledger_ports: Default::default(),
    })
}

fn interval(settings: &Settings, probe_health: &[Health]) -> Duration {
    let misses_deaths = |health: &Health| {
        health.failure.is_some() && ["probe_exit", "probe_cgroup"].contains(&&*health.source)
    };
    if !probe_health.iter().any(misses_deaths) {
        return settings.interval;
    }
    let interval = settings.interval.min(POLL);
    log::warn!(
        "the probes do not tell of every death, so the agent polls every {} s",
        interval.as_secs_f32()
    );
    interval
}
