"""The machine under the other cases."""

from pathlib import Path

from rig.catalog import OTHER_KERNELS, case
from rig.system import defer, run


@case(wide=[OTHER_KERNELS[0]])
def the_disk_answers_every_request() -> None:
    """Small requests in a row race with the disk's thread. Without memory barriers, 5.10 soon loses one."""
    largest = Path("/sys/block/nvme0n1/queue/max_sectors_kb")
    defer(largest.write_text, largest.read_text())
    largest.write_text("4")
    loads = [("512", 15000), ("512", 15000), ("4k", 15000), ("64k", 4000), ("256k", 1500)]
    read = ("dd", "if=/dev/nvme0n1", "of=/dev/null", "iflag=direct")
    run("xargs", "-P0", "-L1", *read, stdin="".join(f"bs={size} count={count}\n" for size, count in loads))
    assert not [line for line in run("dmesg").out.splitlines() if "nvme" in line and "timeout" in line]
