//! bind, listen, release and the passing of a socket, through fentry and fexit.
//!
//! These sit below the system call, so they also see io_uring, and fexit is the one kind of hook
//! that sees a bind fail. Where it cannot attach, `fallback_hooks` takes over.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::{fentry, fexit};
use aya_ebpf::programs::{FEntryContext, FExitContext};
use portleak_ebpf::{
    BIND, FIRST_EPHEMERAL_PORT, LISTEN, RECEIVE, REFUSED_ELSEWHERE, RELEASE, SERVER_ELSEWHERE,
};

use crate::emit::{
    count, emit, everything_is_watched, is_wanted, is_within_quota, remember_binder, remember_origin,
};
use crate::kernel::{
    AF_INET6, Address, TCP_CLOSE, TCP_LISTEN, Typed, at, exit_result, port_protocol, read_endpoint, setting,
    sock_of, unconnected_on_host,
};

const ADDRESS_IN_USE: i32 = -98;
const NOT_ALLOWED: i32 = -13;
const NO_SUCH_ADDRESS: i32 = -99;

/// The protocol of a TCP or UDP socket in the agent's network namespace.
#[inline(always)]
pub fn host_protocol(sock: Typed) -> Option<u8> {
    if sock.follow(at!(sock_net)).read::<u32>(at!(net_inode)) != setting!(netns) {
        return None;
    }
    port_protocol(sock.read(at!(sock_type)), sock.read(at!(sock_protocol)))
}

#[inline(always)]
pub fn report(kind: u8, result: i32, sock: Typed, protocol: u8) {
    count(kind);
    if result == ADDRESS_IN_USE || is_wanted(kind, protocol, sock.read(at!(sock_port))) {
        let result = if kind == RELEASE { exit_result() } else { result };
        emit(kind, result, |event| read_endpoint(&mut event.endpoint, sock.into(), protocol));
    }
}

/// A UDP client binds too, but to a port that the kernel picks.
#[inline(always)]
fn count_elsewhere(sock: Typed) {
    let is_listening = sock.read::<u8>(at!(sock_state)) == TCP_LISTEN;
    let is_udp = port_protocol(sock.read(at!(sock_type)), sock.read(at!(sock_protocol))) == Some(17);
    if is_listening || (is_udp && sock.read::<u16>(at!(sock_port)) < FIRST_EPHEMERAL_PORT) {
        count(SERVER_ELSEWHERE);
    }
}

#[inline(always)]
fn bind(context: &FExitContext) {
    let (socket, wanted, result) = (Typed(context.arg(0)), Address(context.arg(1)), context.arg::<i32>(3));
    let sock = socket.follow(at!(socket_sk));
    let Some(protocol) = host_protocol(sock) else {
        if result == ADDRESS_IN_USE
            && let Some(protocol) = port_protocol(sock.read(at!(sock_type)), sock.read(at!(sock_protocol)))
            && is_within_quota(u16::from_be(wanted.read(2)))
        {
            report_failure(REFUSED_ELSEWHERE, result, wanted, protocol);
        } else if result == 0 {
            count_elsewhere(sock);
        }
        return;
    };
    if result == 0 {
        remember_binder((bpf_get_current_pid_tgid() >> 32) as u32);
        remember_origin(socket.into());
        return report(BIND, 0, sock, protocol);
    }
    count(BIND);
    let port = u16::from_be(wanted.read(2));
    if result == ADDRESS_IN_USE
        || everything_is_watched()
        || (matches!(result, NOT_ALLOWED | NO_SUCH_ADDRESS) && port != 0 && is_within_quota(port))
    {
        report_failure(BIND, result, wanted, protocol);
    }
}

/// The socket has no address after a failure, so it comes from the caller's sockaddr.
#[inline(always)]
fn report_failure(kind: u8, result: i32, wanted: Address, protocol: u8) {
    emit(kind, result, |event| {
        let is_ipv6 = wanted.read::<u16>(0) == AF_INET6;
        event.endpoint.protocol = protocol;
        event.endpoint.is_ipv6 = is_ipv6.into();
        event.endpoint.port = u16::from_be(wanted.read(2));
        event.endpoint.address = wanted.read(if is_ipv6 { 8 } else { 4 });
    });
}

#[inline(always)]
fn listen(context: &FExitContext) {
    let sock = Typed(context.arg(0)).follow(at!(socket_sk));
    match host_protocol(sock) {
        // Two sockets with SO_REUSEADDR can both bind; the second fails here instead.
        Some(protocol) => report(LISTEN, context.arg(2), sock, protocol),
        None => count_elsewhere(sock),
    }
}

/// A program attaches to one function, so each function gets its own copy.
macro_rules! on_return {
    ($($program:ident => $handler:ident,)+) => {$(
        #[fexit]
        fn $program(context: FExitContext) -> i32 {
            $handler(&context);
            0
        }
    )+};
}

on_return! {
    on_inet_bind => bind,
    on_inet6_bind => bind,
    on_mptcp_bind => bind,
    on_inet_listen => listen,
    on_mptcp_listen => listen,
}

/// Runs when the last descriptor of a socket closes. `inet6_release` calls it too.
#[fentry]
fn on_inet_release(context: FEntryContext) -> i32 {
    let sock = Typed(context.arg(0)).follow(at!(socket_sk));
    let state: u8 = sock.read(at!(sock_state));
    let took_a_port = state == TCP_LISTEN
        || (state == TCP_CLOSE
            && sock.read::<u16>(at!(sock_port)) != 0
            && sock.read::<u16>(at!(sock_peer_port)) == 0);
    if took_a_port {
        match host_protocol(sock) {
            Some(protocol) => report(RELEASE, 0, sock, protocol),
            None => count_elsewhere(sock),
        }
    }
    0
}

/// A descriptor arrives over a Unix socket, or is taken with `pidfd_getfd`.
#[fentry]
fn on_security_file_receive(context: FEntryContext) -> i32 {
    if let Some(sock) = sock_of(Typed(context.arg(0)))
        && unconnected_on_host(sock).is_some()
    {
        count(RECEIVE);
    }
    0
}
