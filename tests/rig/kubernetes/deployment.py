"""The agent as a cluster's administrator installs it. When the case ends, nothing of it is left."""

import abc
import json
import re
from pathlib import Path

from rig import net
from rig.agent import HTTP_PORT
from rig.kubernetes import api, monitoring, node, pods
from rig.kubernetes.engines import engine
from rig.system import Json, Result, attach, defer, run

CHART = "/job/deploy/helm/portleak"
PODS = "namespaces/portleak/pods"
DAEMON_SET = "/apis/apps/v1/namespaces/portleak/daemonsets/portleak"
CAP_KILL = 1 << 5


class Deployment(abc.ABC):
    """Installed, with one agent that is Ready and scraped. Only pages from then on count."""

    def __init__(self) -> None:
        defer(_forget_the_agent)
        self._install()
        defer(_end_the_workloads)
        self.ready_pod()
        monitoring.receiver().accepted.clear()
        self.since = monitoring.now()

    @abc.abstractmethod
    def _install(self) -> None:
        """Also defers the removal."""

    def ready_pod(self) -> str:
        """Waits until the node has one agent pod, Ready and scraped, and returns its name."""

        def ready() -> str:
            found = api.get(PODS)["items"]
            assert len(found) == 1 and api.is_ready(found[0]), [pod["status"] for pod in found]
            assert "deletionTimestamp" not in found[0]["metadata"]
            assert found[0]["status"]["containerStatuses"][0]["restartCount"] == 0
            name: str = found[0]["metadata"]["name"]
            monitoring.holds(f'up{{pod="{name}", instance="{node.NAME}"}} == 1')
            return name

        name = api.patiently(ready)
        for log in Path("/var/log/pods").glob(f"portleak_{name}_*/*/*.log"):
            attach(log)
        return name

    def pod(self) -> Json:
        return api.get(f"{PODS}/{self.ready_pod()}")

    def exec(self, arguments: str, status: int | None = 0) -> Result:
        """`portleak ARGUMENTS`, in the agent's pod."""
        return api.kubectl(f"-n portleak exec daemonset/portleak -- portleak {arguments}", status)

    def pid(self) -> int:
        (pid,) = net.held_by(HTTP_PORT, "portleak")
        return pid

    def may_kill(self) -> bool:
        (effective,) = re.findall(r"CapEff:\s*(\w+)", Path(f"/proc/{self.pid()}/status").read_text())
        return bool(int(effective, 16) & CAP_KILL)

    def sees_everything(self) -> None:
        """With the capabilities that it is given no source is down, and `doctor` finds nothing wrong."""
        pod = self.ready_pod()

        def all_is_well() -> Result:
            sources = monitoring.holds(f'portleak_source_up{{pod="{pod}"}}')
            assert all(source["value"][1] == "1" for source in sources), sources
            assert engine().source in {source["metric"]["source"] for source in sources}
            return self.exec("doctor")

        api.patiently(all_is_well)

    def knows(self, pod: pods.Pod) -> None:
        """Waits until the pod serves, and the agent names it as its port's owner."""
        pod.answers()
        api.patiently(lambda: pod.name in self.exec(f"ports {pod.port}").out)

    def has_raised_nothing(self) -> None:
        unsettled = f'sum(portleak_ports{{pod="{self.ready_pod()}", state!="healthy"}})'
        api.patiently(lambda: monitoring.holds(f"{unsettled} == 0") and self.exec("scan"))
        # The counter also shows a leak that came and went between two scrapes, or under an earlier pod.
        window = f"{monitoring.now() - self.since + 1:.0f}s"
        monitoring.holds(f"sum(max_over_time(portleak_leaks_detected_total[{window}])) == 0")
        assert not monitoring.pages("firing")


class Chart(Deployment):
    def __init__(self, *values: str):
        self._values = [*values, f"podSecurityPolicy.enabled={json.dumps(api.facts()['dockershim'])}"]
        super().__init__()

    def _install(self) -> None:
        api.helm(f"install portleak {CHART} --create-namespace --set={','.join(self._values)}")
        defer(api.helm, "uninstall portleak")

    def upgrade(self, value: str) -> str:
        """Returns the pod that replaces the agent's."""
        old = self.ready_pod()
        api.helm(f"upgrade portleak {CHART} --reset-then-reuse-values --set={value}")
        api.patiently(lambda: self.ready_pod() != old)
        return self.ready_pod()


class Manifest(Deployment):
    def __init__(self, file: str = "/job/deploy/kubernetes/portleak.yaml"):
        self._file = file
        super().__init__()

    def _install(self) -> None:
        api.kubectl(f"apply --validate=strict -f {self._file}")
        # Not its namespace, which no controller here would finish deleting.
        kinds = "daemonset,resourcequota,role,service,serviceaccount"
        defer(api.kubectl, f"-n portleak delete {kinds} -l app.kubernetes.io/name=portleak")


def _end_the_workloads() -> None:
    """While the agent still runs, since the rules keep a leak's alert firing once it has gone."""
    pods.delete_all()
    api.patiently(lambda: monitoring.holds('absent(portleak_leaks > 0) and absent(ALERTS{port!=""})'))


def _forget_the_agent() -> None:
    api.patiently(lambda: not api.get(PODS)["items"] and monitoring.holds("absent(up)"))
    run("rm", "-rf", "/run/portleak", "/var/lib/portleak")
    for namespace in ("default", "shop"):
        api.call("DELETE", f"namespaces/{namespace}/events")
    condition = {"type": "HostPortLeaked", "$patch": "delete"}
    api.call("PATCH", f"nodes/{node.NAME}/status", {"status": {"conditions": [condition]}})
