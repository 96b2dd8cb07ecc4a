//! Netlink framing. Replies are read in place, because a dump can hold a hundred thousand
//! messages of which a few fields matter.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

pub const REQUEST: u16 = 0x1;
pub const ACK: u16 = 0x4;
pub const DUMP: u16 = 0x300;
const MULTIPART: u16 = 0x2;
const DUMP_INTERRUPTED: u16 = 0x10;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const HEADER_BYTES: usize = 16;
const NESTED: u16 = 0x8000;
const KIND_MASK: u16 = 0x3fff;
/// The kernel fills at most 32 KiB of a dump at a time.
const RECEIVE_BYTES: usize = 64 * 1024;
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Netlink {
    socket: OwnedFd,
    sequence: u32,
    buffer: Vec<u8>,
}

impl Netlink {
    /// `None` is NETLINK_ROUTE. After a failed request the socket may hold the rest of a reply, so
    /// callers open one for each look.
    pub fn open(protocol: Option<net::Protocol>) -> io::Result<Self> {
        let socket =
            net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
        set_socket_timeout(&socket, Timeout::Recv, Some(PATIENCE))?;
        Ok(Self { socket, sequence: 0, buffer: Vec::with_capacity(RECEIVE_BYTES) })
    }

    /// For the announcements of these groups, each a bit.
    pub fn subscribe(protocol: Option<net::Protocol>, groups: u32, queue_bytes: usize) -> io::Result<Self> {
        let netlink = Self::open(protocol)?;
        set_socket_timeout(&netlink.socket, Timeout::Recv, None)?;
        // With less room, more are lost in a burst.
        let _ = net::sockopt::set_socket_recv_buffer_size_force(&netlink.socket, queue_bytes);
        net::bind(&netlink.socket, &net::netlink::SocketAddrNetlink::new(0, groups))?;
        Ok(netlink)
    }

    /// Waits for the next announcements, and gives each one's type and payload.
    pub fn announcements(&mut self) -> io::Result<impl Iterator<Item = (u16, &[u8])>> {
        self.receive()?;
        Ok(messages(&self.buffer).map(|message| (message.kind, message.payload)))
    }

    fn receive(&mut self) -> io::Result<()> {
        self.buffer.clear();
        retry_on_intr(|| net::recv(&self.socket, spare_capacity(&mut self.buffer), RecvFlags::empty()))?;
        Ok(())
    }

    /// Without this, the kernel ignores the attributes that narrow a dump or aim it at another namespace.
    pub fn check_strictly(&self) -> io::Result<()> {
        let on: libc::c_int = 1;
        // SAFETY: the pointer and the length are those of `on`, which outlives the call.
        let result = unsafe {
            libc::setsockopt(
                self.socket.as_raw_fd(),
                libc::SOL_NETLINK,
                libc::NETLINK_GET_STRICT_CHK,
                (&raw const on).cast(),
                size_of_val(&on) as libc::socklen_t,
            )
        };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Sends one request and passes each reply's type and payload to `visit`. A dump that the
    /// kernel marks as inconsistent ends in `ErrorKind::Interrupted`.
    pub fn request(
        &mut self,
        kind: u16,
        flags: u16,
        payload: &[u8],
        mut visit: impl FnMut(u16, &[u8]),
    ) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let request = frame(kind, flags | REQUEST, self.sequence, payload);
        retry_on_intr(|| net::send(&self.socket, &request, SendFlags::empty()))?;
        let mut interrupted = false;
        loop {
            self.receive()?;
            for message in messages(&self.buffer).filter(|reply| reply.sequence == self.sequence) {
                interrupted |= message.flags & DUMP_INTERRUPTED != 0;
                if matches!(message.kind, ERROR | DONE) {
                    message.outcome()?;
                    return if interrupted { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) };
                }
                visit(message.kind, message.payload);
                if message.flags & MULTIPART == 0 && flags & ACK == 0 && flags & DUMP != DUMP {
                    return Ok(());
                }
            }
        }
    }

    /// Sends messages (type, flags, payload) in one datagram, which nfnetlink takes as a transaction.
    /// The kernel reports failures in order, so only the last change needs to ask for an `ACK`.
    pub fn batch(&mut self, batch: &[(u16, u16, Vec<u8>)]) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let frames = batch
            .iter()
            .flat_map(|(kind, flags, payload)| frame(*kind, flags | REQUEST, self.sequence, payload));
        let request: Vec<u8> = frames.collect();
        retry_on_intr(|| net::send(&self.socket, &request, SendFlags::empty()))?;
        loop {
            self.receive()?;
            let is_answer = |reply: &Message<'_>| reply.sequence == self.sequence && reply.kind == ERROR;
            if let Some(answer) = messages(&self.buffer).find(is_answer) {
                return answer.outcome();
            }
        }
    }
}

fn frame(kind: u16, flags: u16, sequence: u32, payload: &[u8]) -> Vec<u8> {
    let length = (HEADER_BYTES + payload.len()) as u32;
    let header: [&[u8]; 5] =
        [&length.to_ne_bytes(), &kind.to_ne_bytes(), &flags.to_ne_bytes(), &sequence.to_ne_bytes(), &[0; 4]];
    [&header.concat(), payload].concat()
}

struct Message<'a> {
    kind: u16,
    flags: u16,
    sequence: u32,
    payload: &'a [u8],
}

impl Message<'_> {
    /// The status that an ERROR or a DONE message starts with.
    fn outcome(&self) -> io::Result<()> {
        match array(self.payload, 0).map(i32::from_ne_bytes) {
            Some(code) if code < 0 => Err(io::Error::from_raw_os_error(code.saturating_neg())),
            _ => Ok(()),
        }
    }
}

fn messages(mut bytes: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let length = u32::from_ne_bytes(array(bytes, 0)?) as usize;
        let message = Message {
            kind: u16::from_ne_bytes(array(bytes, 4)?),
            flags: u16::from_ne_bytes(array(bytes, 6)?),
            sequence: u32::from_ne_bytes(array(bytes, 8)?),
            payload: bytes.get(HEADER_BYTES..length)?,
        };
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// The `N` bytes at `offset`, if they are all there.
pub fn array<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// Each attribute's type and value. It ends at the first one that does not fit.
pub fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let length = usize::from(u16::from_ne_bytes(array(bytes, 0)?));
        let attribute = (u16::from_ne_bytes(array(bytes, 2)?) & KIND_MASK, bytes.get(4..length)?);
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(attribute)
    })
}

pub fn attribute(bytes: &[u8], kind: u16) -> Option<&[u8]> {
    attributes(bytes).find(|(found, _)| *found == kind).map(|(_, value)| value)
}

pub fn put_attribute(out: &mut Vec<u8>, kind: u16, value: &[u8]) {
    out.extend_from_slice(&(4 + value.len() as u16).to_ne_bytes());
    out.extend_from_slice(&kind.to_ne_bytes());
    out.extend_from_slice(value);
    out.resize(out.len().next_multiple_of(4), 0);
}

pub fn put_nested(out: &mut Vec<u8>, kind: u16, fill: impl FnOnce(&mut Vec<u8>)) {
    let mut inner = Vec::new();
    fill(&mut inner);
    put_attribute(out, kind | NESTED, &inner);
}
