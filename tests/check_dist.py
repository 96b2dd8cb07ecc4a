"""check_dist.py DIRECTORY: holds the SBOM, krew's manifest and the tarballs of a release to their formats."""

import hashlib
import json
import struct
import sys
import tarfile
from pathlib import Path

import yaml
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

POSITION_INDEPENDENT = 3
# ELF's class, byte order and machine.
MACHINES = {
    "amd64": (2, 1, 62),
    "arm64": (2, 1, 183),
    "armv7": (1, 1, 40),
    "ppc64le": (2, 1, 21),
    "s390x": (2, 2, 22),
}


def contents(tarball: Path) -> dict[str, bytes]:
    with tarfile.open(tarball) as archive:
        files = {member.name: archive.extractfile(member) for member in archive}
        return {Path(name).name: file.read() for name, file in files.items() if file}


def check_sbom(dist: Path) -> None:
    (file,) = dist.glob("*.cdx.json")
    problem = JsonStrictValidator(SchemaVersion.V1_5).validate_str(file.read_text())
    assert problem is None, problem
    sbom = json.loads(file.read_text())
    names = {component["name"] for component in sbom["components"]}
    assert {"portleak", "kubectl-portleak", "aya", "aya-ebpf", "ring", "musl"} <= names, names
    assert not {"proptest", "xtask", "syn"} & names, "it lists what only builds or tests"
    references = {component["bom-ref"] for component in sbom["components"]}
    assert {used for entry in sbom["dependencies"] for used in entry["dependsOn"]} == references


def check_krew_manifest(dist: Path) -> None:
    platforms = yaml.safe_load((dist / "portleak.yaml").read_text())["spec"]["platforms"]
    assert len(platforms) == len(list(dist.glob("kubectl-portleak-*"))) == 5
    for platform in platforms:
        archive = dist / platform["uri"].rpartition("/")[2]
        assert archive.name.endswith("-{os}-{arch}.tar.gz".format(**platform["selector"]["matchLabels"]))
        assert hashlib.sha256(archive.read_bytes()).hexdigest() == platform["sha256"]
        assert {platform["bin"], "LICENSE", "LICENSE-MIT"} <= contents(archive).keys()


def check_tarballs(dist: Path) -> None:
    for arch, machine in MACHINES.items():
        (tarball,) = dist.glob(f"portleak-*-linux-{arch}.tar.gz")
        files = contents(tarball)
        wanted = {"portleak.1", "portleak.bash", "_portleak", "portleak.fish", "portleak.service"}
        assert wanted <= files.keys(), files.keys()
        assert b"Rich Felker" in files["THIRD-PARTY-NOTICES"], "musl's licence is missing"
        program = files["portleak"]
        kind, cpu = struct.unpack_from(" <>"[program[5]] + "HH", program, 16)
        assert (program[4], program[5], cpu) == machine
        assert kind == POSITION_INDEPENDENT
        assert b"/ld-musl-" not in program, f"the program for {arch} is not static"
        for place in (b"/.cargo/", b"/.rustup/", bytes(dist.parent)):
            assert place not in program, f"the program for {arch} has the path {place!r}"


if __name__ == "__main__":
    for check in (check_sbom, check_krew_manifest, check_tarballs):
        check(Path(sys.argv[1]))
