"""Writes the kernel's own encoding of a guest's NAT rules to the current directory.

Run it after publish.sh. Each .bin file has a .txt file with the same rules as the tools print them.
"""

import ctypes
import socket
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

GET_TABLE, GET_CHAIN, GET_RULE, GET_SET, GET_ELEMENTS = 1, 4, 7, 10, 13
REQUEST_DUMP = 0x301
LAST_CONTROL_MESSAGE = 15
GET_INFO, GET_ENTRIES = 64, 65


def dump(kind: int, family: int = 0, attributes: bytes = b"") -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12) as netfilter:
        header = struct.pack("=IHHIIB3x", 20 + len(attributes), 10 << 8 | kind, REQUEST_DUMP, 0, 0, family)
        netfilter.send(header + attributes)
        while data := netfilter.recv(65536):
            while data:
                length, reply = struct.unpack_from("=IH", data)
                if reply <= LAST_CONTROL_MESSAGE:
                    return
                yield data[:length]
                data = data[length:]


def first_attributes(message: bytes, count: int) -> bytes:
    end = 20
    for _ in range(count):
        end += (struct.unpack_from("=H", message, end)[0] + 3) & ~3
    return message[20:end]


def nftables() -> bytes:
    messages = [*dump(GET_TABLE), *dump(GET_CHAIN), *dump(GET_RULE)]
    for a_set in dump(GET_SET):
        messages += dump(GET_ELEMENTS, a_set[16], first_attributes(a_set, 2))
    return b"".join(message for message in messages if b"filter\0" != message[24:31])


def legacy(family: int, level: int) -> bytes:
    def get(option: int, request: bytes) -> bytes:
        buffer = ctypes.create_string_buffer(request, len(request))
        length = ctypes.c_uint(len(request))
        if ctypes.CDLL(None).getsockopt(inet.fileno(), level, option, buffer, ctypes.byref(length)):
            raise OSError("getsockopt failed")
        return buffer.raw

    with socket.socket(family, socket.SOCK_DGRAM) as inet:
        info = get(GET_INFO, b"nat".ljust(84, b"\0"))
        (size,) = struct.unpack_from("=I", info, 80)
        return info + get(GET_ENTRIES, struct.pack("=32sI4x", b"nat", size) + bytes(size))[40:]


def shell(script: str) -> str:
    return subprocess.run(["bash", "-c", script], check=True, stdout=subprocess.PIPE, text=True).stdout


Path("nftables.bin").write_bytes(nftables())
Path("nftables.txt").write_text(
    shell("""iptables -t nat -S; ip6tables -t nat -S
             nft list tables | grep -vE ' (nat|filter)$' | xargs -L1 nft --stateless list""")
)
for tool, family, level in [("iptables", socket.AF_INET, 0), ("ip6tables", socket.AF_INET6, 41)]:
    shell(f"{tool}-nft-save -t nat | {tool}-legacy-restore")
    Path(f"{tool}-legacy.bin").write_bytes(legacy(family, level))
    Path(f"{tool}-legacy.txt").write_text(shell(f"{tool}-legacy -t nat -S"))
