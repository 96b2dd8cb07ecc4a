"""Real pinned maps with the layouts of Cilium's load balancer. Cilium itself does not run."""

import ipaddress
import socket
import struct
from pathlib import Path

from rig.system import defer, run, sh

DIRECTORY = Path("/sys/fs/bpf/tc/globals")
NODE_PORT, HOST_PORT, LOOPBACK = 1 << 1, 1 << 3, 1 << 11


class Map:
    def __init__(self, name: str, key_bytes: int, value_bytes: int):
        sh(f"mountpoint -q /sys/fs/bpf || mount -t bpf bpf /sys/fs/bpf; mkdir -p {DIRECTORY}")
        self.path = DIRECTORY / name
        shape = f"type hash key {key_bytes} value {value_bytes} entries 65536 flags 1 name {name[:15]}"
        run("bpftool", "map", "create", self.path, *shape.split())
        defer(self.path.unlink, missing_ok=True)

    def put(self, entries: dict[bytes, bytes]) -> None:
        lines = (
            f"map update pinned {self.path} key hex {k.hex(' ')} value hex {v.hex(' ')}\n"
            for k, v in entries.items()
        )
        run("bpftool", "batch", "file", "-", stdin="".join(lines))

    def delete(self, key: bytes) -> None:
        run("bpftool", "map", "delete", "pinned", self.path, "key", "hex", *key.hex(" ").split())

    def dump(self) -> str:
        return run("bpftool", "map", "dump", "pinned", self.path).out


class LoadBalancer:
    """The services and backends of one address family."""

    def __init__(self, family: int, backends_version: int = 3):
        self._any = bytes(4 if family == 4 else 16)
        self._backend_bytes = len(self._any) + (8 if backends_version == 3 else 4)
        self.services = Map(f"cilium_lb{family}_services_v2", len(self._any) + 8, 12)
        self.backends = Map(f"cilium_lb{family}_backends_v{backends_version}", 4, self._backend_bytes)

    def _key(self, port: int, slot: int, protocol: int) -> bytes:
        return self._any + struct.pack("!H", port) + struct.pack("=HBBxx", slot, protocol, 0)

    def add(
        self, ports: range, address: str, flags: int = HOST_PORT, protocol: int = socket.IPPROTO_TCP
    ) -> None:
        """Each port leads to port 80 of `address`. The ports double as the ids."""
        backend = ipaddress.ip_address(address).packed + struct.pack("!HB", 80, protocol)
        self.backends.put({struct.pack("=I", ports[0]): backend.ljust(self._backend_bytes, b"\0")})
        entries = {}
        for port in ports:
            end = struct.pack("!HBBxx", port, flags & 0xFF, flags >> 8)
            entries[self._key(port, 1, protocol)] = struct.pack("=IH", ports[0], 0) + end
            entries[self._key(port, 0, protocol)] = struct.pack("=IH", 0, 1) + end
        self.services.put(entries)

    def remove(self, port: int, protocol: int = socket.IPPROTO_TCP) -> None:
        for slot in (0, 1):
            self.services.delete(self._key(port, slot, protocol))
