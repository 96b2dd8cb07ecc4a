//! Sources know the kernel and the engines. They report what they see and never judge it.

pub mod census;
pub mod clock;
pub mod conntrack;
pub mod engines;
pub mod files;
pub mod nat;
pub mod netlink;
pub mod observer;
pub mod probes;
pub mod routing;
pub mod signals;
pub mod usage;
