//! Chooses the clients and addresses for a port, and has each connection followed. The agent and the commands share it.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, anyhow};

use crate::model::ruleset::Family;
use crate::model::stack::{HOST, Node, StackId};
use crate::model::{
    ClaimReport, ClaimType, Path, PathOutcome, Port, PortIndex, PortPaths, Protocol, Resident, State,
    Surroundings, text,
};
use crate::path::connection::{self, Client, Manner, Question, clients};
use crate::report::path::{ON_HOST, OUTSIDE, Teller, headline};
use crate::sources::servers;
use crate::sources::stacks::Stacks;

/// Of one port's addresses, so many are dialled.
const MAX_ADDRESSES: usize = 16;
/// Of a range, `scan --strict` follows the first so many.
const MAX_OF_A_RANGE: usize = 16;

#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Outside,
    Host,
    Address(&'a str, IpAddr),
    Container(&'a str, StackId),
}

impl<'a> Origin<'a> {
    fn name(self) -> &'a str {
        match self {
            Self::Outside => OUTSIDE,
            Self::Host => ON_HOST,
            Self::Address(name, _) | Self::Container(name, _) => name,
        }
    }
}

pub struct Tracer<'a> {
    pub stacks: Stacks<'a>,
    residents: &'a [Resident],
    claims: PortIndex<&'a ClaimReport>,
}

impl<'a> Tracer<'a> {
    pub fn new(surroundings: &'a Surroundings) -> Self {
        let claims = surroundings.ports.ports.iter().map(|claim| (claim.ports(), claim)).collect();
        Self { stacks: Stacks::new(surroundings), residents: &surroundings.residents, claims }
    }

    pub fn stack_of(&self, name: &str) -> Option<StackId> {
        self.stacks.of_process(self.residents.iter().find(|it| it.owner.answers_to(name))?.pid)
    }

    pub fn client_called<'n>(&self, name: &'n str) -> Result<Origin<'n>> {
        Ok(match name.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>() {
            Ok(address) => Origin::Address(name, address.to_canonical()),
            _ if name == ON_HOST || name == "localhost" => Origin::Host,
            _ if let Some(stack) = self.stack_of(name) => Origin::Container(name, stack),
            _ if name == OUTSIDE => Origin::Outside,
            _ => {
                let names = self.residents.iter().filter_map(|it| it.owner.name.as_deref());
                let next = text::nearest(name, names)
                    .map_or("give an address, `host`, or a container's name".to_owned(), |it| {
                        format!("the nearest is {it}")
                    });
                return Err(anyhow!(
                    "--from {name} is no address, and no container or pod of that name is running; {next}"
                ));
            }
        })
    }

    /// The client in one family, and the host's address that it would dial if it were told no other.
    fn client(&self, from: Origin, family: Family, dialled: Option<IpAddr>) -> Option<(Client, IpAddr)> {
        let node = &self.stacks;
        match from {
            Origin::Outside => clients::outside(node, family),
            Origin::Address(_, address) => {
                clients::at(node, address, dialled).filter(|_| Family::of(address) == family)
            }
            Origin::Host => {
                // An address that cannot be read is no reason to say nothing.
                let is_there =
                    family == Family::V4 || node.stack(HOST).link_with(family.loopback()).is_some();
                is_there.then_some((Client::Local { stack: HOST, address: None }, family.loopback()))
            }
            Origin::Container(_, stack) => {
                let own =
                    node.stack(stack).links.iter().find_map(|link| link.routable(family).next())?.address;
                let host = clients::outside(node, family)
                    .or_else(|| clients::at(node, own, None))
                    .map(|(_, address)| address);
                Some((Client::Local { stack, address: None }, host.or(dialled)?))
            }
        }
    }

    /// `asked` is the address that the user has named, which may stand for every address of a family.
    fn questions(&self, from: Origin, port: Port, asked: Option<IpAddr>) -> Vec<Question> {
        let mut questions = Vec::new();
        for family in
            Family::ALL.into_iter().filter(|family| asked.is_none_or(|asked| Family::of(asked) == *family))
        {
            let one = asked.filter(|asked| !asked.is_unspecified());
            let Some((client, usual)) = self.client(from, family, one) else { continue };
            let can_dial = |address: &IpAddr| {
                !address.is_loopback() || matches!(client, Client::Local { stack: HOST, .. })
            };
            let bound = self
                .claims
                .on(port)
                .map(|claim| claim.address.to_canonical())
                .filter(|it| Family::of(*it) == family);
            let bound = BTreeSet::from_iter(
                bound.filter(can_dial).map(|it| if it.is_unspecified() { usual } else { it }),
            );
            let addresses = match one {
                Some(one) => Vec::from_iter(Some(one).filter(can_dial)),
                None if bound.is_empty() => vec![usual],
                None => bound.into_iter().take(MAX_ADDRESSES).collect(),
            };
            let question = |address| Question {
                client,
                protocol: port.protocol,
                destination: SocketAddr::new(address, port.number),
            };
            questions.extend(addresses.into_iter().map(question));
        }
        questions
    }

    pub fn paths(&self, from: Origin, port: Port, asked: Option<IpAddr>) -> Vec<Path> {
        let claims = Protocol::ALL.into_iter().flat_map(|protocol| self.claims.on(Port { protocol, ..port }));
        let claims = Vec::from_iter(claims.copied());
        let tell = |question: Question| {
            let teller = Teller { node: &self.stacks, question, from: from.name(), claims: &claims };
            teller.path(&connection::predict(&self.stacks, question))
        };
        self.questions(from, port, asked).into_iter().map(tell).collect()
    }

    /// For a client outside and one on the host.
    pub fn usual_paths(&self, port: Port) -> PortPaths {
        let paths = Vec::from_iter(
            [Origin::Outside, Origin::Host].into_iter().flat_map(|from| self.paths(from, port, None)),
        );
        let mut holders = paths.iter().flat_map(|path| &path.reaches).flat_map(|it| it.holders.first());
        PortPaths {
            owner: self
                .claims
                .on(port)
                .filter(|it| it.state == State::Healthy)
                .find_map(|it| it.owner.clone()),
            is_paused: holders.any(|holder| servers::pause(holder.pid).is_some()),
            paths,
        }
    }

    /// What a client outside gets at a claim's address and first port. `None` if there can be no such client.
    pub fn outside(&self, claim: &ClaimReport) -> Option<PathOutcome> {
        let address = claim.address.to_canonical();
        let takes_packets = claim.r#type != ClaimType::Reservation && claim.listening != Some(false);
        // A socket on `::` may take IPv4 too.
        let asked = Some(address)
            .filter(|it| !(claim.r#type == ClaimType::Socket && it.is_ipv6() && it.is_unspecified()));
        let questions = self
            .questions(Origin::Outside, claim.ports().first_port(), asked)
            .into_iter()
            .filter(|_| takes_packets);
        let outcomes =
            questions.map(|question| connection::follow(&self.stacks, question, Manner::default()).outcome);
        outcomes.min_by_key(|outcome| (outcome.is_failure(), *outcome))
    }

    /// The clients that do not reach a port that a live container has published.
    pub fn unreachable(&self, claims: &[ClaimReport]) -> Vec<Path> {
        let is_published = |claim: &&ClaimReport| {
            let is_passed_on =
                claim.target.is_some() || claim.holders.iter().any(|it| servers::is_proxy(it.pid, &it.comm));
            claim.state == State::Healthy
                && claim.owner.is_some()
                && claim.owner_died.is_none()
                && is_passed_on
        };
        let ports = BTreeSet::from_iter(
            claims.iter().filter(is_published).flat_map(|claim| claim.ports().each().take(MAX_OF_A_RANGE)),
        );
        let failing = |port: Port| {
            let paths = self.usual_paths(port).paths;
            Vec::from_iter(paths.iter().filter(|path| headline::is_unreachable(path, &paths)).cloned())
        };
        ports.into_iter().flat_map(failing).collect()
    }
}
