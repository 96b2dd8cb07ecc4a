//! Whose is a port in an engine's records?

use super::index::AttributionIndex;
use crate::ledger::state::{Attribution, Basis, Claim, Evidence, Ownership, Run};
use crate::model::{Kind, Owner, Reservation};

pub fn attribute(index: &AttributionIndex, claim: &Claim, reservation: &Reservation) -> Attribution {
    let Reservation { mapping, record, engine, .. } = reservation;
    let port = mapping.first_port();
    let did_publish = |run: &Run| {
        run.owner.runtime == Some(*engine)
            && (run.publishes(mapping) || run.ports.past_mappings.iter().any(|past| past.covers(mapping)))
    };
    let sibling = index
        .siblings(port)
        .find(|sibling| sibling.engine == Some(*engine) && sibling.target_of(port) == Some(mapping.target));
    let ownership = match (&record.container, sibling) {
        (Some(id), _) => match index.runs.live(id) {
            Some((key, _)) => Ownership::Live(key),
            None => {
                Ownership::Gone(Owner { name: record.name.clone(), ..Owner::new(id.clone(), Some(*engine)) })
            }
        },
        (None, _) if claim.is_leaked() => claim.attribution.ownership.clone(),
        (None, Some(sibling)) if sibling.ownership.is_dead() => sibling.ownership.clone(),
        (None, _) => Ownership::Dead(index.last_publisher(port, did_publish)),
    };
    Attribution {
        basis: Basis::Engine,
        kind: Some(Kind::EngineReservation),
        target: Some(mapping.target),
        engine: Some(*engine),
        ..Attribution::new(ownership, Evidence::Recorded)
    }
}
