//! Ending a process for `reclaim`, without ever hitting another that has its pid by now.

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::census::identify_process;
use crate::model::ProcessKey;

const TIME_TO_END_ITSELF: Duration = Duration::from_secs(3);
const TIME_TO_DIE: Duration = Duration::from_secs(10);

/// Returns the signal that ended it, or `None` if it was gone already.
pub fn end_process(process: ProcessKey) -> Result<Option<&'static str>> {
    let pid = i32::try_from(process.pid).ok().filter(|pid| *pid > 1).and_then(Pid::from_raw);
    let handle = match pidfd_open(pid.context("PID 1 is never signalled")?, PidfdFlags::empty()) {
        Err(Errno::SRCH) => return Ok(None),
        result => result.context("cannot open the process")?,
    };
    // The handle stays with the process that had the pid when it was opened, so check that one.
    if identify_process(process.pid) != Some(process) {
        return Ok(None);
    }
    // A stopped process sees the first signal only once it runs again.
    send(&handle, Signal::TERM)?;
    send(&handle, Signal::CONT)?;
    if has_ended(&handle, TIME_TO_END_ITSELF)? {
        return Ok(Some("SIGTERM"));
    }
    send(&handle, Signal::KILL)?;
    if has_ended(&handle, TIME_TO_DIE)? {
        return Ok(Some("SIGKILL"));
    }
    bail!("it has survived SIGKILL, so it is frozen or stuck in the kernel; see /proc/{}/stack", process.pid)
}

fn send(handle: &OwnedFd, signal: Signal) -> Result<()> {
    match pidfd_send_signal(handle, signal) {
        Ok(()) | Err(Errno::SRCH) => Ok(()),
        Err(Errno::PERM) => bail!("the signal is not permitted; run as root, with CAP_KILL"),
        Err(error) => Err(error).context("cannot send a signal"),
    }
}

fn has_ended(handle: &OwnedFd, patience: Duration) -> Result<bool> {
    let patience = Timespec::try_from(patience)?;
    Ok(retry_on_intr(|| poll(&mut [PollFd::new(handle, PollFlags::IN)], Some(&patience)))? > 0)
}
