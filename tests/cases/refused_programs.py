"""A kernel that refuses an eBPF program for a while. A seccomp listener answers in its place."""

import ctypes
import errno
import fcntl
import os
import socket
import struct
import threading

from rig.agent import HTTP_PORT, Cli
from rig.catalog import BARE, case
from rig.metrics import Metrics
from rig.net import get
from rig.processes import Puppet
from rig.system import eventually, scratch

SYS_SECCOMP = 317  # on x86-64
SYS_BPF = 321
PROG_LOAD = 5
RECEIVE = 0xC0502100
SEND = 0xC0182101
NOTIFY = 0x7FC00000
ALLOW = 0x7FFF0000
NEW_LISTENER = 8
CONTINUE = 1


def hand_over_loads(to: int) -> None:
    """From now on, the caller's loads of programs wait for whoever is at the other end of `to`."""
    load = 0x20
    equals = 0x15
    result = 0x06
    steps = [
        (load, 0, 0, 0),
        (equals, 0, 3, SYS_BPF),
        (load, 0, 0, 16),
        (equals, 0, 1, PROG_LOAD),
        (result, 0, 0, NOTIFY),
        (result, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    listener = ctypes.CDLL(None).syscall(SYS_SECCOMP, 1, NEW_LISTENER, program)
    with socket.socket(fileno=to) as channel:
        socket.send_fds(channel, [b"."], [listener])
    os.close(listener)


def refuse_iterators(listener: int, has_room: threading.Event) -> None:
    """As the kernel does, it refuses a log without a level before it looks at the program."""
    while True:
        call = bytearray(80)
        try:
            fcntl.ioctl(listener, RECEIVE, call)
            id, pid, address = struct.unpack_from("QI28xQ", call)
            with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                level, size, name = struct.unpack("24xII16x16s", os.pread(memory.fileno(), 64, address))
            is_refused = name.startswith(b"list_") and not has_room.is_set() and (level or not size)
            answer = (-errno.ENOMEM, 0) if is_refused else (0, CONTINUE)
            fcntl.ioctl(listener, SEND, struct.pack("QqiI", id, 0, *answer))
        except OSError:
            return os.close(listener)


@case(BARE)
def an_iterator_that_was_refused_is_loaded_later() -> None:
    cli = Cli()
    has_room = threading.Event()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        agent = Puppet(lambda: hand_over_loads(theirs.fileno()), keep=[theirs.fileno()])
        (listener,) = socket.recv_fds(ours, 1, 1)[1]
    threading.Thread(target=refuse_iterators, args=(listener, has_room), daemon=True).start()
    agent.become(*cli.argv("run", "--history-dir", scratch()))
    eventually(lambda: get(HTTP_PORT, "/readyz")[0] == 200)
    (check,) = [check for check in cli.json("doctor", status=1)["checks"] if not check["ok"]]
    assert check["name"] == "iterator" and "os error 12" in check["detail"], check
    has_room.set()
    eventually(lambda: cli.json("doctor"))
    assert not Metrics(get(HTTP_PORT, "/metrics")[1]).sources_down()
