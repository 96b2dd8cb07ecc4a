//! A list of ports as it crosses the control socket. It has a row for each claim, so a row names no fields, and
//! an owner stands once.

use std::net::{IpAddr, SocketAddr};

use foldhash::HashMap;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{
    BlindSpot, Breakage, BrokenPort, ClaimReport, ClaimType, Details, ForwardedSpan, Holder, Owner, Ports,
    Protocol, SCHEMA, State, Timestamp,
};

/// The owners, the rows, and the rest of [`Ports`].
type List = (Vec<Owner>, Vec<Row>, String, Vec<BrokenPort>, Vec<BlindSpot>);

/// The fields of a [`ClaimReport`] that most claims have, with the owner's position.
type Row = (
    Protocol,
    u16,
    State,
    ClaimType,
    IpAddr,
    Option<usize>,
    Vec<Holder>,
    Option<bool>,
    Option<SocketAddr>,
    Option<String>,
    String,
    Option<Rare>,
);

type Rare =
    (Option<ForwardedSpan>, Option<Breakage>, Option<String>, Option<Timestamp>, bool, Option<Box<Details>>);

struct Rows<'a>(&'a [ClaimReport], &'a [Option<usize>]);

impl Serialize for Rows<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.0.iter().zip(self.1).map(|(claim, owner)| {
            let ClaimReport {
                protocol,
                port,
                range,
                is_one_entry: _,
                state,
                broken,
                reason,
                r#type,
                address,
                target,
                owner: _,
                owner_died,
                holders,
                listening,
                rule,
                foreign,
                evidence,
                details,
            } = claim;
            let holders = Vec::from_iter(holders.iter().map(|Holder { pid, comm, unit }| (pid, comm, unit)));
            let rare = Some((range, broken, reason, owner_died, foreign, details));
            let rare = rare.filter(|rare| !matches!(rare, (None, None, None, None, false, None)));
            (protocol, port, state, r#type, address, owner, holders, listening, target, rule, evidence, rare)
        }))
    }
}

pub fn serialize<S: Serializer>(ports: &Ports, out: S) -> Result<S::Ok, S::Error> {
    let Ports { schema: _, node, ports: claims, broken, blind_spots } = ports;
    let mut owners: Vec<&Owner> = Vec::new();
    let mut by_id: HashMap<&str, usize> = HashMap::default();
    let mut positions = Vec::with_capacity(claims.len());
    for claim in claims {
        positions.push(claim.owner.as_ref().map(|owner| {
            let position = by_id.entry(&owner.id).or_insert(owners.len());
            // Two runs of a container may be known by different names.
            if owners.get(*position) != Some(&owner) {
                *position = owners.len();
                owners.push(owner);
            }
            *position
        }));
    }
    (owners, Rows(claims, &positions), node, broken, blind_spots).serialize(out)
}

pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Ports, D::Error> {
    let (owners, rows, node, broken, blind_spots) = List::deserialize(input)?;
    let mut ports = Vec::with_capacity(rows.len());
    for (protocol, port, state, r#type, address, owner, holders, listening, target, rule, evidence, rare) in
        rows
    {
        let (range, broken, reason, owner_died, foreign, details) = rare.unwrap_or_default();
        let owner = owner
            .map(|at| owners.get(at).cloned().ok_or_else(|| D::Error::custom("no such owner")))
            .transpose()?;
        ports.push(ClaimReport {
            protocol,
            port,
            range,
            is_one_entry: false,
            state,
            broken,
            reason,
            r#type,
            address,
            target,
            owner,
            owner_died,
            holders,
            listening,
            rule,
            foreign,
            evidence,
            details,
        });
    }
    Ok(Ports { schema: SCHEMA, node, ports, broken, blind_spots })
}
