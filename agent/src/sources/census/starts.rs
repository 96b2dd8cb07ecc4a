//! The containers whose start is under way, however long that takes.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use super::containers::Containers;
use super::tasks::{Arguments, Task, Tasks};
use crate::model::{ContainerId, Init, Owner, Runtime, StartSeen, Time, is_hex_id};
use crate::profiles::profile::{is_creating, option};
use crate::profiles::{conmon_owner, podman};
use crate::sources::clock;
use crate::sources::host::HOST;
use crate::sources::host::proc::Proc;

/// A file's time and a process's start are on two clocks.
const CLOCK_SLACK: Duration = Duration::from_secs(2);

pub type Starts = BTreeMap<ContainerId, StartSeen>;

/// Those whose shim or conmon waits for the runtime.
pub fn under_supervisors(
    proc: &mut Proc,
    tasks: &Tasks,
    arguments: &mut Arguments,
    containers: &Containers,
) -> Starts {
    let mut starts = Starts::new();
    for runtime in tasks.live().filter(|task| task.is_on_host()) {
        let is_supervisor = |parent: &&Task| parent.is_on_host() && (parent.is_shim() || parent.is_conmon());
        let Some(supervisor) = tasks.parent(runtime).filter(is_supervisor) else { continue };
        if !is_creating(&arguments.of(proc, runtime)) {
            continue;
        }
        let words = arguments.of(proc, supervisor);
        let of_shim = || Some(Owner::new(option(&words, &["-id"])?.into(), None));
        let Some(owner) = conmon_owner(&words).or_else(of_shim) else { continue };
        let user = supervisor.user(proc);
        // A pod's shim has its sandbox's id, whichever container it starts.
        let has_started = containers.by_id.get(&owner.id).is_some_and(|known| {
            matches!(known.init, Init::Running(_)) || (user.is_some() && known.user != user)
        });
        if !has_started {
            starts.insert(owner.id.clone(), StartSeen { owner, since: supervisor.key().started, user });
        }
    }
    starts
}

/// Those that have their network from root's Podman, and no conmon yet. `commands` are its processes.
pub fn under_podman(
    proc: &mut Proc,
    commands: &[&Task],
    arguments: &mut Arguments,
    containers: &Containers,
) -> Starts {
    let mut starts = Starts::new();
    let now = clock::moment();
    for name in if commands.is_empty() { Vec::new() } else { HOST.list(podman::FORWARDS) } {
        let Some(id) = name.rsplit('_').next().filter(|id| is_hex_id(id)) else { continue };
        let was_created = || podman::RUNTIME_STATES.iter().any(|states| HOST.has(&format!("{states}/{id}")));
        if containers.by_id.contains_key(id) || was_created() {
            continue;
        }
        let Ok(written) = HOST.modified(&format!("{}/{name}", podman::FORWARDS)) else { continue };
        let has_run_since = HOST.modified(&podman::pid_file(id)).is_ok_and(|recorded| recorded > written);
        let is_at_work = |command: &&&Task| {
            let started = UNIX_EPOCH + Duration::from_millis(now.at(command.key().started).unix_millis);
            // A restart policy keeps the network, and the clean-up command starts the container again.
            (!has_run_since && started <= written + CLOCK_SLACK)
                || arguments.of(proc, command).iter().any(|word| word == id)
        };
        if let Some(command) = commands.iter().filter(is_at_work).max_by_key(|command| command.key().started)
        {
            let age = written.elapsed().unwrap_or_default().as_millis() as u64;
            let since = command.key().started.max(Time(now.time.0.saturating_sub(age)));
            let owner = Owner::new(id.into(), Some(Runtime::Podman));
            starts.insert(id.into(), StartSeen { owner, since, user: None });
        }
    }
    starts
}
