//! Sources know the kernel and the engines. They report what they see and never judge it.

pub mod conntrack;
pub mod nat;
pub mod netlink;
