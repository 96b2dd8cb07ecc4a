//! Who has a listener, and what they do with a connection.

use super::{Stacks, namespaces};
use crate::model::stack::{Duty, HOST, Listener, Node, Server, StackId};
use crate::model::{ClaimReport, ClaimType, Holder, Owner, Port, State, same_host_address, text};
use crate::profiles;
use crate::profiles::profile::PortHolder;
use crate::sources::host::proc::Proc;
use crate::sources::servers;

const MAX_HOLDERS: usize = 8;
/// The descriptors that are looked at for one socket.
const MAX_DESCRIPTORS: usize = 200_000;

impl Stacks<'_> {
    pub(super) fn server_of(&self, id: StackId, listener: &Listener) -> Server {
        let port = Port { number: listener.address.port(), protocol: listener.protocol };
        let is_its = |claim: &&ClaimReport| {
            claim.r#type == ClaimType::Socket && claim.address.to_canonical() == listener.address.ip()
        };
        let claim = self.claims.on(port).copied().find(is_its).filter(|_| id == HOST);
        let holders = claim.map_or_else(|| self.holders(id, listener.inode), |claim| claim.holders.clone());
        let pauses: Option<Vec<_>> = holders.iter().map(|holder| servers::pause(holder.pid)).collect();
        let owner = claim.map_or(&self.stack(id).owner, |claim| &claim.owner).clone();
        let resident =
            owner.as_ref().and_then(|owner| self.residents.iter().find(|it| it.owner.id == owner.id));
        Server {
            tool: resident.map(|it| it.tool.clone()).unwrap_or_default(),
            owner,
            duty: self.duty(listener, claim, &holders),
            pause: pauses.and_then(|pauses| pauses.first().copied()),
            holders,
        }
    }

    fn holders(&self, id: StackId, inode: u64) -> Vec<Holder> {
        let pids = match id.checked_sub(1).and_then(|index| self.others().get(index)) {
            Some(namespace) => namespace.pids.clone(),
            None => {
                let own = namespaces::own_inode();
                namespaces::of_processes()
                    .into_iter()
                    .filter(|(_, inode)| Some(*inode) == own)
                    .map(|(pid, _)| pid)
                    .collect()
            }
        };
        let Ok(mut proc) = Proc::open() else { return Vec::new() };
        let mut budget = MAX_DESCRIPTORS;
        let holder = |pid: u32| {
            let sockets = proc.descriptors_within(&pid.to_string(), "socket", &mut budget).ok()?;
            sockets.iter().find(|(_, own)| *own == inode)?;
            let comm = text::name(proc.read_short(format_args!("{pid}/comm")).ok()?.trim_ascii_end());
            Some(Holder { pid, comm, unit: None })
        };
        pids.into_iter().filter_map(holder).take(MAX_HOLDERS).collect()
    }

    fn duty(&self, listener: &Listener, claim: Option<&ClaimReport>, holders: &[Holder]) -> Duty {
        // An engine's daemon also listens for itself, and then the socket is no container's.
        let is_for_container =
            claim.is_some_and(|claim| claim.owner.is_some() || claim.state != State::Healthy);
        let duty = |holder: &Holder| match servers::port_holder(holder.pid, &holder.comm) {
            None if is_for_container && profiles::daemon(&holder.comm).is_some() => Duty::Reserves,
            None => Duty::Serves,
            Some(PortHolder::Supervisor(_)) => Duty::Reserves,
            Some(PortHolder::ToTarget(Some(target))) => Duty::Proxies(target),
            Some(PortHolder::ToTarget(None) | PortHolder::ForInit(_)) => Duty::Hidden,
            Some(_) => {
                let keeps_family = profiles::podman::is_pasta(&holder.comm);
                self.carried(listener, claim.and_then(|claim| claim.owner.as_ref()), keeps_family)
                    .unwrap_or(Duty::Hidden)
            }
        };
        let nobodys = if claim.is_some_and(|claim| claim.state != State::Healthy) {
            Duty::Hidden
        } else {
            Duty::Serves
        };
        holders
            .iter()
            .take(MAX_HOLDERS)
            .map(duty)
            .min_by_key(|duty| *duty == Duty::Reserves)
            .unwrap_or(nobodys)
    }

    /// Where a rootless engine's helper takes the port, by what the engine lists.
    fn carried(&self, listener: &Listener, owner: Option<&Owner>, keeps_family: bool) -> Option<Duty> {
        self.residents.iter().filter(|it| owner.is_none_or(|owner| owner.id == it.owner.id)).find_map(
            |resident| {
                let published = resident.published.iter().find(|it| {
                    it.protocol == listener.protocol
                        && it.host.port() == listener.address.port()
                        && same_host_address(it.host.ip(), listener.address.ip())
                })?;
                Some(Duty::Carries {
                    stack: self.of_process(resident.pid)?,
                    port: published.container_port,
                    keeps_family,
                })
            },
        )
    }
}
