//! Cilium without kube-proxy. A host port is a service in its BPF maps, with no socket and no rule.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::profile::Fix;
use crate::model::Protocol;
use crate::model::text::shell_word;

pub const MAP_DIRECTORY: &str = "/sys/fs/bpf/tc/globals";
/// A backend's id, the number of slots, the service's own id, its flags, and four more bytes.
pub const SERVICE_BYTES: usize = 12;
const HOST_PORT: u8 = 1 << 3;
/// In the second byte of flags. Such a port's key has the unspecified address.
const LOOPBACK: u8 = 1 << 3;

/// The maps of one address family.
pub struct Layout {
    /// The start of each map's name.
    pub prefix: &'static str,
    address_bytes: usize,
}

pub const LAYOUTS: [Layout; 2] =
    [Layout { prefix: "cilium_lb4_", address_bytes: 4 }, Layout { prefix: "cilium_lb6_", address_bytes: 16 }];

/// What slot 0 of a host port says. Slots 1 to `backends` each name a backend.
#[derive(Debug, PartialEq, Eq)]
pub struct Frontend {
    pub host: SocketAddr,
    pub protocols: Vec<Protocol>,
    pub backends: u16,
    pub id: u16,
}

impl Layout {
    /// The address, the port, the slot, the protocol, the scope, and padding.
    pub fn key_bytes(&self) -> usize {
        self.address_bytes + 8
    }

    pub fn knows_services(version: u32) -> bool {
        version == 2
    }

    /// Both versions begin with the address and the port. Version 3 came with Cilium 1.13.
    pub fn backend_bytes(&self, version: u32) -> Option<usize> {
        match version {
            2 => Some(self.address_bytes + 4),
            3 => Some(self.address_bytes + 8),
            _ => None,
        }
    }

    /// The address and port at the start of a key or a backend.
    pub fn endpoint(&self, bytes: &[u8]) -> Option<SocketAddr> {
        let (address, rest) = bytes.split_at_checked(self.address_bytes)?;
        let address = <[u8; 4]>::try_from(address)
            .map(IpAddr::from)
            .or(<[u8; 16]>::try_from(address).map(IpAddr::from));
        Some(SocketAddr::new(address.ok()?, u16::from_be_bytes(*rest.first_chunk()?)))
    }

    /// `None` for every other entry.
    pub fn host_port(&self, key: &[u8], value: &[u8]) -> Option<Frontend> {
        let [_, _, 0, 0, protocol, 0, ..] = *key.get(self.address_bytes..)? else { return None };
        let two_bytes = |at: usize| value.get(at..)?.first_chunk().copied();
        (value.get(8)? & HOST_PORT != 0).then_some(())?;
        let mut host = self.endpoint(key)?;
        if value.get(9)? & LOOPBACK != 0 && host.ip().is_unspecified() {
            host.set_ip(if host.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
        }
        // Until Cilium 1.17 a key had no protocol, and took both.
        let protocols =
            Protocol::ALL.into_iter().filter(|it| protocol == 0 || it.number() == protocol).collect();
        let backends = u16::from_ne_bytes(two_bytes(4)?);
        Some(Frontend { host, protocols, backends, id: u16::from_be_bytes(two_bytes(6)?) })
    }

    pub fn key_of_slot(&self, frontend_key: &[u8], slot: u16) -> Vec<u8> {
        let (before, after) = frontend_key.split_at(frontend_key.len().min(self.address_bytes + 2));
        [before, &slot.to_ne_bytes(), after.get(2..).unwrap_or_default()].concat()
    }
}

/// Its agent builds the maps anew from the cluster's pods when it starts.
pub fn restart(node: &str) -> Fix {
    let on_node = shell_word(&format!("spec.nodeName={node}")).into_owned();
    Fix::new(
        "Restart this node's Cilium pod",
        &[&format!(
            "kubectl delete pod --namespace=kube-system -l k8s-app=cilium --field-selector {on_node}"
        )],
        Some("Cilium's proxies on this node, and the start of pods here, until it is back".to_owned()),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_services_id_is_in_network_order() {
        let key = [0, 0, 0, 0, 0, 80, 0, 0, 6, 0, 0, 0];
        let value = [0, 0, 0, 0, 0, 0, 0, 1, HOST_PORT, 0, 0, 0];
        assert_eq!(LAYOUTS[0].host_port(&key, &value).unwrap().id, 1);
    }
}
