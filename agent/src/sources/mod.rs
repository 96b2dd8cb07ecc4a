//! Sources read the kernel and the engines. They report what they see and never judge it.

pub mod census;
pub mod cgroup;
mod cilium;
pub mod clock;
pub mod conntrack;
pub mod endpoint;
pub mod engines;
pub mod host;
pub mod knock;
pub mod nat;
mod netfilter;
mod netlink;
pub mod network_news;
pub mod observer;
mod pinned_map;
pub mod probes;
mod routing;
pub mod servers;
pub mod signals;
pub mod stacks;
pub mod systemd;
pub mod usage;
