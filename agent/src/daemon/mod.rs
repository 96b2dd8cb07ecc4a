//! `portleak run`: starts the sources and the outputs, and waits on all of them in one loop.

mod agent;
pub mod answers;
mod automatic;
mod follower;
mod history;
mod look_pacing;
mod questions;
mod reach;
pub mod reclaiming;
mod requests;
mod saving;
mod senses;
pub mod sinks;
mod start;
#[cfg(test)]
mod tests;
pub mod tracer;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use self::reach::ReachWatch;
use self::senses::Kernel;
use crate::logging;
use crate::notify::kubernetes::Cluster;
use crate::serve::reading::Runner;
use crate::serve::remote::Remote;
use crate::serve::{control, http, readers};
use crate::settings::Settings;
use crate::sources::census::Census;
use crate::sources::network_news::NetworkNews;
use crate::sources::observer::Observer;
use crate::sources::probes;
use crate::sources::{clock, host};
use crate::store::state::StateDirectory;

/// At the end, how long a call that is out may take. One that is cut off is sent again after a restart.
const LAST_CALLS: Duration = Duration::from_secs(2);
const LAST_SAVE: Duration = Duration::from_secs(3);

pub fn run(settings: Settings) -> Result<()> {
    ensure!(
        host::is_privileged(),
        "the agent needs root, to load its probes and to see every process; start it with sudo"
    );

    logging::write_in_background()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.context("cannot start the event loop")?;
    let result = runtime.block_on(serve(settings));
    // The kernel detaches every probe when the process ends, and a stuck read must not delay that.
    runtime.shutdown_background();
    log::logger().flush();
    result
}

async fn serve(settings: Settings) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut directory = StateDirectory::at(&settings.state_dir, clock::boot_id());
    directory.lock()?;
    let http_listener = http::bind(settings.listen)?;
    // Before the probes, which take seconds: a command then waits, and does not think that no agent runs.
    let socket_path = control::socket_path(&settings.state_dir);
    let control_listener = control::bind(&socket_path)?;
    if let Some(name) = &settings.read_group {
        let group = host::group_id(name);
        let group = group
            .with_context(|| format!("read_group is {name}, which /etc/group lacks; give its number"))?;
        let runner = Runner::new(settings.node_name.clone(), settings.state_dir.clone());
        tokio::spawn(readers::serve(readers::bind(&settings.state_dir)?, group, runner));
    }
    let attached = probes::attach(&settings.disabled_hooks);
    log::info!(
        "portleak {} watches {}, with metrics on {}",
        control::VERSION,
        settings.node_name,
        http_listener.local_addr()?
    );

    let observer = Observer::start(move || Census::new(attached.iterators), &settings.engines)?;
    let kernel = Kernel::new(observer, attached.probes)?;
    let (page_sender, mut pages) = mpsc::channel(64);
    let (command_sender, mut commands) = mpsc::channel(64);
    let port = http_listener.local_addr()?.port();
    let remote = |key_file| {
        Arc::new(Remote::new(settings.node_name.clone(), port, key_file, settings.state_dir.clone()))
    };
    let remote = settings.read_key_file.clone().map(remote);
    let mut agent = start::agent(&settings, directory, kernel, attached.health, command_sender.clone())?;
    let news = NetworkNews::start().context("cannot listen for changes to the network")?;
    agent.reach = Some(ReachWatch::new(news, attached.losses));
    tokio::spawn(http::serve(http_listener, page_sender, remote));
    tokio::spawn(control::serve(control_listener, command_sender));

    let history_alarm = agent.followers.history.as_ref().map(|it| it.writer.alarm()).unwrap_or_default();
    loop {
        let idle = agent.do_what_is_due().since(clock::now());
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            news = agent.senses.next() => match news {
                Some(observations) => agent.take_observations(observations),
                None => agent.take_events(),
            },
            followed = ReachWatch::next(&mut agent.reach) => followed.into_iter().for_each(|it| agent.take_followed(it)),
            is_over = agent.followers.notifier.queues.attempt() => agent.take_attempt(is_over),
            has_worked = agent.saving.writer.written() => agent.saving.note_write(has_worked, clock::now()),
            Some(called) = Cluster::called(&mut agent.followers.cluster) => agent.take_api_call(called),
            Some((leak, act)) = agent.reclaimer.ended() => agent.take_reclaim(leak, act),
            () = history_alarm.notified() => {}
            Some(request) = pages.recv() => agent.serve_page(request),
            Some(command) = commands.recv() => agent.take_command(command),
            () = tokio::time::sleep(idle) => {}
        }
    }

    let _ = std::fs::remove_file(socket_path);
    let _ = std::fs::remove_file(readers::socket_path(&settings.state_dir));
    let last_calls = async {
        while agent.followers.notifier.queues.expects_answer() {
            agent.followers.notifier.queues.attempt().await;
        }
    };
    let _ = tokio::time::timeout(LAST_CALLS, last_calls).await;
    let _ = tokio::time::timeout(LAST_SAVE, agent.save_at_last()).await;
    log::info!("portleak has stopped");
    Ok(())
}
