//! What only a closer look shows of a live holder: its socket unit, or that Podman has lost its container.

use crate::daemon::reclaiming::Ask;
use crate::model::{Answer, ClaimReport, Detail, Port, Query, Refusal, Runtime, State};
use crate::report::holders::{of_lost_container, of_socket_unit};
use crate::sources::{servers, systemd};

/// `None` where the ledger's own advice holds.
pub fn refusal(ask: Ask, port: Port) -> Option<Refusal> {
    let query = Query::Ports { patterns: vec![port.into()], detail: Detail::Brief };
    let Ok(Answer::Ports(listed)) = ask(&query) else { return None };
    for_claims(ask, &listed.ports)
}

pub fn for_claims(ask: Ask, claims: &[ClaimReport]) -> Option<Refusal> {
    let claim = claims.iter().find(|claim| claim.state == State::Healthy && !claim.holders.is_empty())?;
    if claim.holders.iter().any(|holder| holder.pid == 1) {
        let unit =
            systemd::socket_units().into_iter().find(|unit| unit.port == claim.ports().first_port())?;
        return Some(of_socket_unit(&unit, claim));
    }
    let owner = claim.owner.as_ref().filter(|owner| owner.runtime == Some(Runtime::Podman))?;
    let Ok(Answer::Located { pid, .. }) = ask(&Query::Locate(owner.id.to_string())) else { return None };
    servers::is_lost_by_podman(pid).then(|| of_lost_container(owner, pid, claim))
}
