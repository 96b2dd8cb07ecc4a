//! Counts the connection attempts that fail. It never wakes the agent.

use aya_ebpf::helpers::generated::bpf_ktime_get_boot_ns;
use aya_ebpf::macros::{btf_tracepoint, fentry};
use aya_ebpf::programs::{BtfTracePointContext, FEntryContext};
use portleak_ebpf::{Endpoint, Loss, OWN_TIME_TO_LIVE, PROXIED, QUEUE_FULL};

use crate::kernel::{Address, Typed, at, setting};
use crate::maps::{ATTEMPTS, DIALLED, LOSSES};

const IPV4: u16 = 0x0800_u16.to_be();
const IPV6: u16 = 0x86dd_u16.to_be();
const TCP: u8 = 6;
const UDP: u8 = 17;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;
const STATE_BITS: u64 = 7;
const STATE_NEW: u64 = 2;
const FOR_OTHER_HOST: u8 = 3;
/// After so many seconds without a datagram, a flow is a new attempt.
const UDP_PAUSE: u32 = 30;

/// As conntrack's `struct nf_conntrack_tuple`, with ports in the network's byte order.
#[repr(C)]
#[derive(Clone, Copy)]
struct Tuple {
    source: [u32; 4],
    source_port: u16,
    family: u16,
    destination: [u32; 4],
    destination_port: u16,
    protocol: u8,
    direction: u8,
}

/// The start of a TCP header. A UDP header has only the ports.
#[repr(C)]
#[derive(Clone, Copy)]
struct Transport {
    ports: [u16; 2],
    sequence: u32,
    acknowledged: u32,
    length: u8,
    flags: u8,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Packet4 {
    start: [u8; 12],
    addresses: [u32; 2],
    transport: Transport,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Packet6 {
    start: [u8; 8],
    addresses: [[u32; 4]; 2],
    transport: Transport,
}

#[btf_tracepoint]
fn on_drop(context: BtfTracePointContext) -> i32 {
    // The verifier skips the read of an argument that this kernel lacks.
    let reason = if setting!(netfilter_drop) == 0 { 0 } else { context.arg(2) };
    note(Typed(context.arg(0)), reason, None);
    0
}

/// A SYN that meets a full accept queue is freed as if it had been used, so the listener's own counts are read.
#[fentry]
fn on_tcp_conn_request(context: FEntryContext) -> i32 {
    let listener = Typed(context.arg(2));
    let waiting: u32 = listener.read(setting!(packet.sock_waiting));
    if waiting > listener.read(setting!(packet.sock_backlog)) {
        note(Typed(context.arg(3)), QUEUE_FULL, Some(listener));
    }
    0
}

/// `None` for a packet with IP options, extension headers or a fragment's offset.
#[inline(always)]
fn headers(skb: Typed) -> Option<(Tuple, Transport)> {
    let ether_type: u16 = skb.read(setting!(packet.skb_protocol));
    if ether_type != IPV4 && ether_type != IPV6 {
        return None;
    }
    let head = Address(skb.read(setting!(packet.skb_head)));
    let offset = skb.read::<u16>(setting!(packet.skb_network_header)).into();
    let (addresses, protocol, time_to_live, family, transport) = if ether_type == IPV4 {
        let Packet4 { start, addresses, transport } = head.read(offset);
        if start[0] != 0x45 || start[6] & 0x1f != 0 || start[7] != 0 {
            return None;
        }
        ([[addresses[0], 0, 0, 0], [addresses[1], 0, 0, 0]], start[9], start[8], 2, transport)
    } else {
        let Packet6 { start, addresses, transport } = head.read(offset);
        (addresses, start[6], start[7], 10, transport)
    };
    let tuple = Tuple {
        source: addresses[0],
        source_port: transport.ports[0],
        family,
        destination: addresses[1],
        destination_port: transport.ports[1],
        protocol,
        direction: 0,
    };
    // The packet that the kernel makes up for a question about a route has no time to live.
    (time_to_live != 0 && time_to_live != OWN_TIME_TO_LIVE).then_some((tuple, transport))
}

#[inline(always)]
fn note(skb: Typed, reason: u32, listener: Option<Typed>) -> Option<()> {
    let (mut tuple, transport) = headers(skb)?;
    let connection: u64 = match setting!(packet.skb_connection) {
        0 => 0,
        offset => skb.read(offset),
    };
    let is_tracked = connection > STATE_BITS;
    let stamp = match (tuple.protocol, transport.flags & (SYN | RST | ACK)) {
        (TCP, SYN) => u32::from_be(transport.sequence),
        (TCP, flags) if flags == SYN | ACK && reason != 0 && reason == setting!(netfilter_drop) => {
            core::mem::swap(&mut tuple.source, &mut tuple.destination);
            core::mem::swap(&mut tuple.source_port, &mut tuple.destination_port);
            u32::from_be(transport.acknowledged).wrapping_sub(1)
        }
        (UDP, _) if !is_tracked || connection & STATE_BITS == STATE_NEW => 0,
        _ => return None,
    };
    if is_tracked {
        // It has what the client dialled, before any NAT. A zone's template has nothing.
        let original: Tuple = Address(connection & !STATE_BITS).read(setting!(packet.connection_original));
        if original.protocol == tuple.protocol {
            tuple = original;
        }
    }
    let port = host_port(skb, &tuple, network_of(skb.into(), listener)?)?;
    if is_new_attempt(&tuple, stamp) {
        let loss = Loss { reason, port, protocol: tuple.protocol.into() };
        match LOSSES.get_ptr_mut(loss) {
            // SAFETY: the pointer is to this CPU's own slot.
            Some(count) => unsafe { *count += 1 },
            None => LOSSES.insert(loss, 1, 0).ok()?,
        }
    }
    None
}

#[inline(always)]
fn dialled(address: [u32; 4], port: u16, protocol: u8) -> Option<u32> {
    // SAFETY: both are 16 bytes, and any bytes are a value of either.
    let address = unsafe { core::mem::transmute::<[u32; 4], [u8; 16]>(address) };
    // SAFETY: the value is copied at once, and any bytes are one.
    unsafe { DIALLED.get(Endpoint { address, port, protocol, is_ipv6: 0 }).copied() }
}

#[inline(always)]
fn follow(from: Address, offset: u32) -> Option<Address> {
    Some(from.follow(offset)).filter(|to| !to.is_null())
}

/// A packet has no device before it has left, and none once TCP has it. In a UDP socket's queue that member
/// holds any number, so it is read as an `Address`.
#[inline(always)]
fn network_of(skb: Address, listener: Option<Typed>) -> Option<u32> {
    let network = match listener {
        Some(listener) => Address::from(listener).follow(at!(sock_net)),
        None => follow(skb, setting!(packet.skb_device))
            .and_then(|device| follow(device, setting!(packet.device_net)))
            .or_else(|| follow(follow(skb, setting!(packet.skb_sock))?, at!(sock_net)))?,
    };
    Some(network.read(at!(net_inode)))
}

#[inline(always)]
fn host_port(skb: Typed, tuple: &Tuple, network: u32) -> Option<u16> {
    let port = u16::from_be(tuple.destination_port);
    if network != setting!(netns) {
        // A bridge that does not know an address yet sends a copy to every container.
        let kind: u8 = skb.read(setting!(packet.skb_packet_type));
        let is_copy = if cfg!(target_endian = "big") { kind >> 5 } else { kind & 7 } == FOR_OTHER_HOST;
        return dialled(tuple.destination, port, tuple.protocol).filter(|_| !is_copy).map(|it| it as u16);
    }
    let is_loopback = tuple.family == 2 && tuple.destination[0].to_ne_bytes()[0] == 127;
    if is_loopback || dialled(tuple.destination, 0, 0).is_some() {
        return dialled([0; 4], port, tuple.protocol).map(|_| port);
    }
    dialled(tuple.destination, port, tuple.protocol).filter(|it| it & PROXIED != 0).map(|it| it as u16)
}

#[inline(always)]
fn is_new_attempt(tuple: &Tuple, sequence: u32) -> bool {
    // SAFETY: a tuple is 40 bytes without padding, aligned as the array is.
    let key = unsafe { &*(&raw const *tuple).cast::<[u32; 10]>() };
    // SAFETY: the helper takes nothing and cannot fail.
    let seconds = || (unsafe { bpf_ktime_get_boot_ns() } >> 30) as u32;
    let stamp = if tuple.protocol == TCP { sequence } else { seconds() };
    let Some(known) = ATTEMPTS.get_ptr_mut(key) else {
        return ATTEMPTS.insert(key, stamp, 0).is_ok();
    };
    // SAFETY: the pointer is to the map's value. A race between CPUs only counts an attempt twice.
    let before = unsafe { known.replace(stamp) };
    if tuple.protocol == TCP { before != stamp } else { stamp.wrapping_sub(before) > UDP_PAUSE }
}
