//! Nomad's executors. One has no child before its task is launched and after it has exited. The
//! allocation is abandoned only if no client is there to go on with it.

use std::collections::BTreeSet;

use super::daemons;
use super::tasks::{Arguments, MAX_ANCESTORS, Task, Tasks};
use crate::profiles;
use crate::sources::host::proc::Proc;

/// The allocations with an executor that has neither a task nor a client.
pub fn unattended_allocations(proc: &mut Proc, tasks: &Tasks, arguments: &mut Arguments) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for executor in profiles::ALL.into_iter().filter_map(|profile| profile.executor.as_ref()) {
        let mut clients = Vec::new();
        let mut idle = Vec::new();
        for task in tasks.live().filter(|task| task.stat.comm == executor.name) {
            let words = arguments.of(proc, task);
            if (executor.is_client)(&words) && !task.stat.is_stopped {
                clients.push(task.key());
            } else if let Some(allocation) = (executor.allocation)(&words)
                && task.user(proc).is_none()
                && !tasks.live().any(|child| child.stat.parent == task.key().pid)
            {
                idle.push((task, allocation.to_owned()));
            }
        }
        let is_client = |task: &Task| clients.contains(&task.key());
        for (task, allocation) in idle {
            // A client that has been restarted is no parent, and connects only to the executors that it knows.
            let is_attended = tasks.ancestors(task).take(MAX_ANCESTORS).any(is_client)
                || (!clients.is_empty() && daemons::has_caller(proc, task).unwrap_or(true));
            if !is_attended {
                found.insert(allocation);
            }
        }
    }
    found
}
