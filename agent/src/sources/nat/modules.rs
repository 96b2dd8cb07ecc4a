//! What the kernel has loaded. Asking a netfilter subsystem anything loads it, so this comes first.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

const NETLINK_NETFILTER: &str = "12";

/// False only if nf_tables is certainly neither loaded nor built in, and so holds no rule.
pub fn nftables_may_be_present() -> bool {
    if Path::new("/sys/module/nf_tables").exists() {
        return true;
    }
    // A kernel without this file has no modules to load.
    let Ok(loaded) = fs::read_to_string("/proc/modules") else { return true };
    if position(&loaded, "nf_tables").is_some() {
        return true;
    }
    // It can be built in only if nfnetlink is, and then the kernel has a socket of that protocol.
    let is_netfilter = |line: &str| line.split_whitespace().nth(1) == Some(NETLINK_NETFILTER);
    position(&loaded, "nfnetlink").is_none()
        && fs::read_to_string("/proc/net/netlink").map_or(true, |sockets| sockets.lines().any(is_netfilter))
        && may_be_built_in()
}

/// Where the host keeps no list, loading a module is a lesser harm than missing every rule.
fn may_be_built_in() -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    *ANSWER.get_or_init(|| {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        fs::read_to_string(format!("/proc/1/root/lib/modules/{release}/modules.builtin"))
            .map_or(true, |list| list.contains("/nf_tables.ko"))
    })
}

/// A guess at which backend hooked its NAT later, from the order in which their modules were loaded.
pub fn legacy_nat_is_newer() -> bool {
    let loaded = fs::read_to_string("/proc/modules").unwrap_or_default();
    let age = |module: &str| position(&loaded, module).unwrap_or(usize::MAX);
    age("iptable_nat") < age("nft_chain_nat")
}

/// The list starts with the newest.
fn position(loaded: &str, module: &str) -> Option<usize> {
    loaded.lines().position(|line| line.split(' ').next() == Some(module))
}
