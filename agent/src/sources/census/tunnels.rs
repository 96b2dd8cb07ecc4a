//! Which device one of the kernel's own UDP sockets is for.

use std::sync::Arc;

use foldhash::HashMap;

use super::origins::{MadeIn, Origins};
use super::sockets::{Found, Sockets};
use crate::model::{Origin, Owner, Protocol, Tunnel, TunnelDevice};
use crate::sources::routing::{Routing, TunnelLink};

/// By the socket's inode. Listing the links is slow among many pods, so only a new socket has it done.
#[derive(Default)]
pub struct Tunnels(HashMap<u64, Arc<Tunnel>>);

impl Tunnels {
    pub fn update(&mut self, sockets: &Sockets, origins: &mut Origins) {
        self.0.retain(|inode, _| sockets.by_inode.contains_key(inode));
        let mut links = None;
        for (inode, Found { made, protocol, address, .. }) in &sockets.by_inode {
            let MadeIn::ByKernel(made) = made else { continue };
            if *protocol != Protocol::Udp || self.0.contains_key(inode) {
                continue;
            }
            let links = links
                .get_or_insert_with(|| Routing::open().and_then(|mut it| it.tunnels()).unwrap_or_default());
            let maker = match origins.of(made) {
                Origin::Container { id, runtime, .. } => Some(Owner::new(id, runtime)),
                _ => None,
            };
            self.0.insert(*inode, Arc::new(Tunnel { device: device_on(address.port(), links), maker }));
        }
    }

    pub fn of(&self, inode: u64) -> Option<Arc<Tunnel>> {
        self.0.get(&inode).cloned()
    }
}

/// WireGuard tells its port only together with its private key, so it is not asked.
fn device_on(port: u16, links: &[TunnelLink]) -> Option<TunnelDevice> {
    let named = |port: Option<u16>| links.iter().filter(move |link| link.port == port);
    let found = named(Some(port)).next().or(named(None).next())?;
    let names: Vec<&str> = named(found.port).take(4).map(|link| link.name.as_str()).collect();
    let is_certain = found.port.is_some();
    Some(TunnelDevice {
        kind: found.kind,
        name: names.join(if is_certain { " and " } else { " or " }),
        is_certain,
    })
}
