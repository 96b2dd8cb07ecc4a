//! Iterators that list the sockets which take a port.

use core::ffi::c_void;
use core::mem::size_of;

use aya_ebpf::helpers::generated::bpf_seq_write;
use portleak_ebpf::{SOCKET_KERNEL, SOCKET_LISTENING, SOCKET_RECORD_HEADER, SocketRecord};

use crate::kernel::{
    Address, TCP_LISTEN, Typed, at, read_endpoint, read_trail, sock_of, unconnected_on_host, visible_pid,
};
use crate::maps::{ORIGINS, RECORD};

/// Every descriptor of every process: the one way to see a TCP socket that is only bound, and
/// to learn all the holders of a socket in a single pass.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task_file")]
fn list_task_file(context: *const u8) -> i32 {
    let context = Typed(context);
    let (task, file) = (context.follow(8), context.follow(24));
    if file.0.is_null() || task.0.is_null() {
        return 0;
    }
    if let Some(sock) = sock_of(file) {
        describe(context, sock, task.into());
    }
    0
}

/// The protocols' own tables also hold sockets that no process has: in flight, or the kernel's.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/tcp")]
fn list_tcp(context: *const u8) -> i32 {
    describe_hashed(Typed(context))
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/udp")]
fn list_udp(context: *const u8) -> i32 {
    describe_hashed(Typed(context))
}

#[inline(always)]
fn describe_hashed(context: Typed) -> i32 {
    let sock = context.follow(8);
    if !sock.0.is_null() {
        describe(context, sock.into(), Address(0));
    }
    0
}

#[inline(always)]
fn describe(context: Typed, sock: Address, task: Address) {
    let Some((protocol, state)) = unconnected_on_host(sock) else { return };
    let Some(record) = RECORD.get_ptr_mut(0) else { return };
    // SAFETY: the slot is this CPU's, and only one iterator runs at a time.
    let record = unsafe { &mut *record };
    read_endpoint(&mut record.endpoint, sock, protocol);
    if record.endpoint.port == 0 {
        return;
    }
    let socket = sock.follow(at!(sock_socket));
    record.inode = socket.read(at!(socket_inode_number));
    record.pid = if task.is_null() { 0 } else { visible_pid(task) };
    record.flags = if state == TCP_LISTEN { SOCKET_LISTENING } else { 0 };
    if socket.follow(at!(socket_file)).is_null() {
        record.flags |= SOCKET_KERNEL;
    }
    read_origin(record, sock);

    let length = (SOCKET_RECORD_HEADER + record.origin.length as usize).min(size_of::<SocketRecord>());
    let output = context.follow(0).follow(0);
    // SAFETY: `length` is within the record. If the output is full the kernel runs us again.
    unsafe { bpf_seq_write(output.0 as *mut _, (&raw const *record).cast::<c_void>(), length as u32) };
}

#[inline(always)]
fn read_origin(record: &mut SocketRecord, sock: Address) {
    if at!(css_set_legacy) != 0
        && let Some(trail) = ORIGINS.get_ptr(record.inode)
    {
        // SAFETY: the pointer is to a live value of another map than the record's. An assignment would
        // become a call of `memmove`.
        unsafe { trail.copy_to_nonoverlapping(&raw mut record.origin, 1) };
        return;
    }
    // Before Linux 5.15 the word holds net_cls data instead once one of its low bits is set.
    let cgroup: u64 = sock.read(at!(sock_cgroup));
    read_trail(&mut record.origin, Address(if cgroup & 3 == 0 { cgroup } else { 0 }));
}
