//! Legacy iptables has no generation number and announces nothing, so this does both.

use aya_ebpf::macros::fexit;
use aya_ebpf::programs::FExitContext;
use portleak_ebpf::LEGACY_RULES;

use crate::emit::{count, emit};
use crate::kernel::{Typed, at, setting};

/// `IPT_SO_SET_REPLACE`, and the same for IPv6.
const REPLACE_TABLE: i32 = 64;

/// Only netfilter's own socket options come here, and a table is replaced with one of them.
#[fexit]
fn on_nf_setsockopt(context: FExitContext) -> i32 {
    count(LEGACY_RULES);
    let network: u32 = Typed(context.arg(0)).follow(at!(sock_net)).read(at!(net_inode));
    if context.arg::<i32>(2) == REPLACE_TABLE && network == setting!(netns) {
        emit(LEGACY_RULES, 0, |_| {});
    }
    0
}
