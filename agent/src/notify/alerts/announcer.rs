//! Turns the start and the end of leaks and broken ports into announcements, without flooding anyone.

use crate::model::{About, Announcement, Change, Leak, SCHEMA, Status, Time};
use crate::report::advice::nothing_to_do;
use crate::report::alerts::{broken_line, finish, leak_line, reclaim_line, update_line};

/// So many get an announcement each before the rest are folded, and then one more every few seconds.
pub(super) type Allowance = crate::model::Allowance<50, 2>;

/// Those that get an announcement, each with the number of other ports that it stands for.
pub(super) fn fold<T>(
    allowance: &mut Allowance,
    mut items: impl Iterator<Item = (usize, T)>,
    now: Time,
) -> Vec<(T, usize)> {
    let mut kept = Vec::new();
    while let Some((_, item)) = items.next() {
        kept.push((item, if allowance.take(now) { 0 } else { items.by_ref().map(|(ports, _)| ports).sum() }));
    }
    kept
}

/// A receiver may get only leaks, so broken ports are never folded into them.
#[derive(Default)]
pub struct Announcer {
    leaks: [Allowance; 2],
    broken: [Allowance; 2],
    updates: Allowance,
    reclaims: Allowance,
}

fn announcement<'a>(
    node: &'a str,
    status: Status,
    line: String,
    about: About,
    folded: usize,
) -> Announcement<'a> {
    let ports = about.ports();
    let (text, others) = (finish(line, folded), folded + ports.count() - 1);
    Announcement {
        schema: SCHEMA,
        status,
        node,
        text,
        about,
        others,
        update: None,
        reclaim: None,
        test: false,
    }
}

/// A range ends under the id and the port that it began with, whichever port went last.
pub(super) fn about(leak: &Leak) -> About {
    About::Leak(Box::new(Leak { id: leak.id.clone(), port: leak.ports().first, ..leak.on(leak.key()) }))
}

/// The end of something that an earlier agent announced.
pub(super) fn ending<'a>(node: &'a str, mut about: About, remark: &str, folded: usize) -> Announcement<'a> {
    let remedy = nothing_to_do(about.ports().first_port());
    let line = match &mut about {
        About::Leak(leak) => {
            leak.remedy = remedy;
            leak_line(Status::Resolved, node, leak)
        }
        About::Broken(broken) => {
            broken.remedy = remedy;
            broken_line(Status::Resolved, node, broken)
        }
    };
    announcement(node, Status::Resolved, format!("{line} {remark}"), about, folded)
}

impl Announcer {
    pub fn announce<'a>(&mut self, node: &'a str, changes: &[Change], now: Time) -> Vec<Announcement<'a>> {
        let mut announcements = Vec::new();
        let allowances = self.leaks.iter_mut().zip(&mut self.broken);
        for (status, (for_leaks, for_broken)) in
            [Status::Resolved, Status::Firing].into_iter().zip(allowances)
        {
            let leaks = changes.iter().filter_map(|change| match (change, status) {
                (Change::LeakStarted(leak), Status::Firing) | (Change::LeakEnded(leak), Status::Resolved) => {
                    Some((leak.ports().count(), &**leak))
                }
                _ => None,
            });
            for (leak, folded) in fold(for_leaks, leaks, now) {
                announcements.push(announcement(
                    node,
                    status,
                    leak_line(status, node, leak),
                    about(leak),
                    folded,
                ));
            }
            let broken = changes.iter().filter_map(|change| match (change, status) {
                (Change::PortBroke(it), Status::Firing) | (Change::PortRecovered(it), Status::Resolved) => {
                    Some((it.ports().count(), it))
                }
                _ => None,
            });
            for (broken, folded) in fold(for_broken, broken, now) {
                let line = broken_line(status, node, broken);
                announcements.push(announcement(node, status, line, About::Broken(broken.clone()), folded));
            }
        }
        let worsened = changes.iter().filter_map(|change| match change {
            Change::LeakWorsened(leak, harm) => Some((leak.ports().count(), (leak, *harm))),
            _ => None,
        });
        for ((leak, harm), folded) in fold(&mut self.updates, worsened, now) {
            let line = update_line(node, leak);
            announcements.push(Announcement {
                update: Some(harm),
                ..announcement(node, Status::Firing, line, about(leak), folded)
            });
        }
        let reclaims = changes.iter().filter_map(|change| match change {
            Change::AutoReclaim(reclaim) => Some((reclaim.leak.ports().count(), reclaim)),
            _ => None,
        });
        for (reclaim, folded) in fold(&mut self.reclaims, reclaims, now) {
            let (leak, status) =
                (&reclaim.leak, if reclaim.is_still_leaked { Status::Firing } else { Status::Resolved });
            let line = reclaim_line(node, leak, &reclaim.act);
            announcements.push(Announcement {
                reclaim: Some(reclaim.act.clone()),
                ..announcement(node, status, line, about(leak), folded)
            });
        }
        announcements
    }
}
