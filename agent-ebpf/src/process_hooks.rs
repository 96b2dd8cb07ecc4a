//! The end of a process, and the start and end of a container's cgroup.

use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use aya_log_ebpf::debug;
use portleak_ebpf::{CGROUP, CONTAINER_ID_BYTES, EXIT};

use crate::emit::{count, emit, emit_in, everything_is_watched};
use crate::kernel::{Address, Typed, at, exit_result, read_cgroup_name, visible_pid};
use crate::maps::{BINDERS, WATCHED_PIDS};

/// Fires for every thread. A process has ended only when the last one goes, whichever that is.
#[btf_tracepoint]
fn on_process_exit(context: BtfTracePointContext) -> i32 {
    let task = Typed(context.arg(0));
    if task.follow(at!(task_signal)).read::<u32>(at!(signal_live)) != 0 {
        return 0;
    }
    let tgid: u32 = task.read(at!(task_tgid));
    let pid = visible_pid(task.into());
    let was_binder = BINDERS.get_ptr(tgid).is_some() && BINDERS.remove(tgid).is_ok();
    let was_watched = WATCHED_PIDS.get_ptr(pid).is_some() && WATCHED_PIDS.remove(pid).is_ok();
    if was_binder || was_watched {
        count(EXIT);
        if was_watched || everything_is_watched() {
            emit(EXIT, exit_result(), |_| ());
        }
    }
    0
}

/// Tells of a container that the agent has not met yet, whatever its engine, and so lets it ask
/// for the name while the container still has one.
#[btf_tracepoint]
fn on_cgroup_populated(context: BtfTracePointContext) -> i32 {
    let (cgroup, populated) = (Address(context.arg(0)), context.arg::<i32>(2));
    let mut name = [0; CONTAINER_ID_BYTES + 8];
    let length = read_cgroup_name(&mut name, cgroup);
    if length < 0 {
        debug!(&context, "cannot read a cgroup's name: error {}", length);
    } else if length > CONTAINER_ID_BYTES as i64 {
        count(CGROUP);
        emit_in(CGROUP, populated, cgroup, |_| ());
    }
    0
}
