"""What differs between a node with containerd and CNI, and one with Docker under dockershim."""

import json
import signal
from pathlib import Path

from rig import net
from rig.kubernetes import api
from rig.system import run, scratch, send_signal, sh

CNI_CONFIG = Path("/etc/cni/net.d/pods.conflist")


class Containerd:
    source = "cri"
    units = ("containerd",)
    kubelet_flags = "--config /job/tests/kubernetes/kubelet.yaml"
    leak = "stale_forward"
    """What a page says of a spoiled teardown."""

    def set_up(self) -> None:
        sh("""
            rm -f /etc/cni/net.d/*
            install -D /job/tests/kubernetes/containerd.toml /etc/containerd/config.toml
            systemctl start containerd
        """)
        for image in images():
            run("ctr", "-n", "k8s.io", "images", "import", image)

    def pid(self) -> int:
        return int(run("systemctl", "show", "--value", "-p", "MainPID", "containerd").out)

    def containers(self) -> list[str]:
        return run("ctr", "-n", "k8s.io", "tasks", "ls", "-q").out.split()

    def reset_pod_network(self) -> None:
        run("rm", "-rf", "/var/lib/cni/networks")
        self.rename_pod_network("pods", "10.244.0.2")

    def rename_pod_network(self, name: str, first_address: str) -> None:
        """portmap's chains are named after the network, so it will miss those of running pods."""
        ranges = [[{"subnet": "10.244.0.0/24", "rangeStart": first_address}]]
        ipam = {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}], "ranges": ranges}
        plugins = [
            {"type": "bridge", "bridge": "cni0", "isGateway": True, "ipam": ipam},
            {"type": "portmap", "capabilities": {"portMappings": True}},
        ]
        CNI_CONFIG.parent.mkdir(parents=True, exist_ok=True)
        # A write in place, because containerd ignores a file that is moved in.
        CNI_CONFIG.write_text(json.dumps({"cniVersion": "1.0.0", "name": name, "plugins": plugins}))

    def spoil_teardown(self, pod: str, port: int) -> None:
        """The pod's rules will outlive it, and no later pod gets its address."""
        self.rename_pod_network(f"after-{pod}", f"10.244.0.{100 + port % 100}")


class Dockershim:
    """As minikube set it up. With no network plugin, Docker itself publishes host ports."""

    source = "docker"
    units = ("docker.socket", "docker", "containerd")
    # As in kubelet.yaml, which this release cannot read.
    kubelet_flags = """
        --anonymous-auth=true --authorization-mode=AlwaysAllow --image-gc-high-threshold=100 --resolv-conf=
        --pod-infra-container-image=localhost/busybox:1 --eviction-hard=memory.available<1Mi
        --runtime-request-timeout=10m --make-iptables-util-chains=false
        --feature-gates=LocalStorageCapacityIsolation=false
    """
    leak = "orphaned_proxy, held by docker-proxy"

    def set_up(self) -> None:
        sh("""
            mkdir -p /etc/docker
            echo '{"live-restore": true}' > /etc/docker/daemon.json
            systemctl start docker
        """)
        for image in images():
            run("docker", "load", "--quiet", "--input", image)

    def pid(self) -> int:
        return int(Path("/run/docker.pid").read_text())

    def containers(self, *filters: str) -> list[str]:
        return run("docker", "ps", "-q", *filters).out.split()

    def reset_pod_network(self) -> None:
        """Docker's bridge never changes."""

    def spoil_teardown(self, pod: str, port: int) -> None:
        """dockerd and the pod die together, while the pod's proxies hang."""
        containers = self.containers(f"--filter=label=io.kubernetes.pod.name={pod}")
        inits = run("docker", "inspect", "-f", "{{.State.Pid}}", *containers).out.split()
        daemon = self.pid()
        send_signal(signal.SIGSTOP, *net.holders(port))
        send_signal(signal.SIGKILL, daemon, *map(int, inits))
        api.patiently(lambda: self.pid() != daemon and run("docker", "ps"))


def engine() -> Containerd | Dockershim:
    return Dockershim() if api.facts()["dockershim"] else Containerd()


def images() -> list[Path]:
    """The agent's, and that of every other pod and of the sandboxes."""
    work = scratch()
    layer = f"sha256:{run('sha256sum', '/opt/busybox.tar').out.split()[0]}"
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "1d"]},
        "rootfs": {"type": "layers", "diff_ids": [layer]},
    }
    manifest = {"Config": "config.json", "RepoTags": ["localhost/busybox:1"], "Layers": ["busybox.tar"]}
    (work / "config.json").write_text(json.dumps(config))
    (work / "manifest.json").write_text(json.dumps([manifest]))
    sh(f"cd {work} && tar -cf image.tar config.json manifest.json -C /opt busybox.tar")
    return [Path("/job/image.tar"), work / "image.tar"]
