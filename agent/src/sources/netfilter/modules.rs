//! What the kernel has loaded. Asking a netfilter subsystem anything loads it, so this comes first.

use std::sync::OnceLock;

use crate::sources::host;

const NETLINK_NETFILTER: &str = "12";

/// False only if nf_tables is certainly neither loaded nor built in, and so holds no rule.
pub fn nftables_may_be_present() -> bool {
    if host::exists("/sys/module/nf_tables") {
        return true;
    }
    // A kernel without this file has no modules to load.
    let Ok(loaded) = host::read_text("/proc/modules") else { return true };
    if position(&loaded, "nf_tables").is_some() {
        return true;
    }
    // It can be built in only if nfnetlink is, and then the kernel has a socket of that protocol.
    let is_netfilter = |line: &str| line.split_whitespace().nth(1) == Some(NETLINK_NETFILTER);
    position(&loaded, "nfnetlink").is_none()
        && host::read_text("/proc/net/netlink").map_or(true, |sockets| sockets.lines().any(is_netfilter))
        && may_be_built_in()
}

/// Where the host keeps no list, loading a module is a lesser harm than missing every rule.
fn may_be_built_in() -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    *ANSWER.get_or_init(|| {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        host::HOST
            .read(&format!("/lib/modules/{release}/modules.builtin"), 4 << 20)
            .map_or(true, |list| String::from_utf8_lossy(&list).contains("/nf_tables.ko"))
    })
}

/// A guess at which backend hooked its NAT later, from the order in which their modules were loaded.
pub fn legacy_nat_is_newer() -> bool {
    let loaded = host::read_text("/proc/modules").unwrap_or_default();
    let age = |module: &str| position(&loaded, module).unwrap_or(usize::MAX);
    age("iptable_nat") < age("nft_chain_nat")
}

/// The list starts with the newest.
fn position(loaded: &str, module: &str) -> Option<usize> {
    loaded.lines().position(|line| line.split(' ').next() == Some(module))
}
