//! portleak's kernel programs. The hooks count and wake; the iterators list sockets and processes.

#![no_std]
#![no_main]

mod drop_hooks;
mod emit;
mod fallback_hooks;
mod fingerprints;
mod iterators;
mod kernel;
mod maps;
mod process_hooks;
mod rule_hooks;
mod socket_hooks;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses an endless loop, so a program that could panic never loads.
    loop {}
}
