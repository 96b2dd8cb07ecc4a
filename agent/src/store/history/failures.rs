//! Failed binds, summed up by program and minute, for the history and for the log.

use std::time::Duration;

use super::v1::Record;
use crate::model::{Allowance, FailedBind, HistoryEvent, Holder, Moment, Time};
use crate::report::Reporter;
use crate::report::words::{bind_error, failed_bind};

const MAX_SUMS: usize = 64;
const SUMMED_FOR: Duration = Duration::from_secs(60);

struct Sum {
    id: u64,
    failure: FailedBind,
    pid: u32,
    first: Moment,
    last: Moment,
    count: u64,
    recorded: u64,
}

#[derive(Default)]
pub struct Failures {
    sums: Vec<Sum>,
    last_id: u64,
    log_lines: Allowance<10, 30>,
}

impl Failures {
    /// False if there is no room for it.
    pub fn add(&mut self, failure: FailedBind, pid: u32, at: Moment) -> bool {
        let is_open = |sum: &Sum| at.time < sum.first.time + SUMMED_FOR;
        self.sums.retain(|sum| is_open(sum) || sum.recorded < sum.count);
        if let Some(sum) = self.sums.iter_mut().find(|sum| sum.failure == failure && is_open(sum)) {
            sum.pid = pid;
            sum.last = at;
            sum.count += 1;
        } else if self.sums.len() < MAX_SUMS {
            self.last_id += 1;
            self.sums.push(Sum {
                id: self.last_id,
                failure,
                pid,
                first: at,
                last: at,
                count: 1,
                recorded: 0,
            });
        } else {
            return false;
        }
        true
    }

    /// A sum's start would move with the clock, and it would be counted twice. So the rest gets a new one.
    pub fn begin_anew(&mut self) {
        self.sums.retain(|sum| sum.recorded < sum.count);
        for sum in self.sums.iter_mut().filter(|sum| sum.recorded > 0) {
            self.last_id += 1;
            sum.id = self.last_id;
            sum.first = sum.last;
            sum.count -= std::mem::take(&mut sum.recorded);
        }
    }

    pub fn records(&mut self, reporter: Reporter, now: Time, add: &mut dyn FnMut(Record)) {
        for sum in self.sums.iter_mut().filter(|sum| sum.recorded < sum.count) {
            let FailedBind { port, address, cause, comm, container } = &sum.failure;
            let owner = container.as_ref().map(|container| reporter.identify(container));
            if sum.recorded == 0 && self.log_lines.take(now) {
                log::warn!("{}", failed_bind(&sum.failure, sum.pid, owner.as_ref()));
            }
            sum.recorded = sum.count;
            add(Record {
                to: Some(sum.last.unix_millis),
                address: Some(*address),
                owner,
                process: Some(Holder { pid: sum.pid, comm: comm.clone(), unit: None }),
                count: Some(sum.count),
                detail: Some(bind_error(*cause).to_owned()),
                ..Record::new(sum.id, HistoryEvent::FailedBind, sum.first.unix_millis, Some((*port).into()))
            });
        }
    }
}
