//! The list of ports, and where a container runs.

use super::Reporter;
use crate::ledger::state::{Claim, Fault, Run};
use crate::model::{
    Answer, ClaimReport, Detail, Details, PortPattern, Ports, Resident, SCHEMA, Surroundings, text,
};

impl Reporter<'_> {
    pub fn ports(self, patterns: &[PortPattern], detail: Detail) -> Ports {
        let is_asked = |claim: &&Claim| {
            patterns.is_empty()
                || patterns.iter().any(|it| it.is_taken_by(claim.resource.ports(), claim.resource.address()))
        };
        let report = |claim| match detail {
            Detail::Brief => self.claim_without_evidence(claim),
            Detail::Usual => self.claim(claim),
            Detail::Full => ClaimReport { details: Some(Box::new(self.details(claim))), ..self.claim(claim) },
        };
        let ports = self.ledger.claims().filter(is_asked).map(report).collect();
        let is_asked = |it: &&Fault| patterns.is_empty() || patterns.iter().any(|own| own.overlaps(it.ports));
        let broken = self.ledger.broken().filter(is_asked).filter_map(|it| self.broken_port(it)).collect();
        Ports {
            schema: SCHEMA,
            node: self.ledger.node().to_owned(),
            ports,
            broken,
            blind_spots: self.blind_spots(),
        }
    }

    /// The command adds what only the kernel knows.
    fn details(self, claim: &Claim) -> Details {
        let run = self.ledger.run_of(claim);
        let oldest_holder = claim.resource.holders().iter().map(|holder| holder.key.started).min();
        let started = oldest_holder.max(run.and_then(|run| Some(run.kernel.init?.started)));
        let since = if claim.was_seen_to_appear { Some(claim.first_seen) } else { started };
        Details {
            image: run.and_then(|run| run.engine.image.as_deref()).map(str::to_owned),
            since: since.map(|time| self.ledger.now().at(time).timestamp()),
            ..Details::default()
        }
    }

    pub fn surroundings(self, patterns: &[PortPattern]) -> Surroundings {
        let resident = |run: &Run| {
            let published = run.listed_ports().filter(|_| run.user.is_some()).copied().collect();
            Some(Resident {
                owner: run.owner.clone(),
                pid: run.kernel.init.or(run.kernel.oldest)?.pid,
                compose: run.engine.compose.clone(),
                tool: self.ledger.tool_of(Some(run)),
                published,
            })
        };
        let live = self.ledger.runs().iter().map(|(_, run)| run).filter(|run| run.is_alive());
        Surroundings {
            ports: self.ports(patterns, Detail::Brief),
            residents: live.filter_map(resident).collect(),
        }
    }

    pub fn locate(self, name: &str) -> Answer {
        let live = self.ledger.runs().iter().map(|(_, run)| run).filter(|run| run.is_alive());
        let found: Vec<(&Run, u32)> = live
            .filter(|run| run.owner.answers_to(name))
            .filter_map(|run| Some((run, run.kernel.init.or(run.kernel.oldest)?.pid)))
            .collect();
        match found[..] {
            [] => self.no_such_container(name),
            // The containers of one pod share their network.
            [(first, pid), ..] if found.iter().all(|(run, _)| run.kernel.netns == first.kernel.netns) => {
                Answer::Located { owner: first.owner.clone(), pid }
            }
            _ => Answer::SeveralContainers(found.iter().take(8).map(|(run, _)| run.owner.clone()).collect()),
        }
    }

    pub(super) fn no_such_container(self, name: &str) -> Answer {
        let names =
            self.ledger.runs().iter().flat_map(|(_, run)| [&run.owner.name, &run.owner.pod]).flatten();
        let names = names.map(|name| &**name).filter(|known| *known != name);
        Answer::NoSuchContainer { nearest: text::nearest(name, names).map(str::to_owned) }
    }
}
