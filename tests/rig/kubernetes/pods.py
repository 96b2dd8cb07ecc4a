"""The workloads: busybox web servers in the namespace `shop`, each of which answers with its name."""

from rig.kubernetes import api, node
from rig.system import Json

ALL = "namespaces/shop/pods"


class Pod:
    def __init__(self, name: str, port: int, host_network: bool = False, crashes: bool = False):
        """`port` is the one that it takes on the node."""
        self.name = name
        self.port = port
        inside = port if host_network else 80
        server = f"httpd -f -p {inside} -h /www"
        life = f"{server} & sleep 5; exit 1" if crashes else f"exec {server}"
        container = {
            "name": "server",
            "image": "localhost/busybox:1",
            "command": ["sh", "-c", f"echo {name} > /www/index.html; {life}"],
            "ports": [{"containerPort": inside, "hostPort": port}],
        }
        spec = {
            "hostNetwork": host_network,
            "tolerations": [{"key": "dedicated", "operator": "Exists"}],
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
        }
        api.call("POST", ALL, {"metadata": {"name": name, "labels": {"name": name}}, "spec": spec})

    def ready(self) -> str:
        """Waits until it is Ready, and returns its address."""
        api.patiently(lambda: api.is_ready(self._object()))
        return str(self._object()["status"]["podIP"])

    def answers(self) -> None:
        """Waits until its port on the node leads to it."""
        self.ready()
        api.patiently(lambda: node.answer(self.port) == self.name)

    def restarts(self) -> int:
        return sum(status["restartCount"] for status in self._object()["status"].get("containerStatuses", []))

    def delete(self) -> None:
        api.call("DELETE", f"{ALL}/{self.name}")
        api.patiently(lambda: self.name not in names())

    def _object(self) -> Json:
        return api.get(f"{ALL}/{self.name}")


def names() -> list[str]:
    return [pod["metadata"]["name"] for pod in api.get(ALL)["items"]]


def delete_all() -> None:
    """Waits until kubelet has finished with them."""
    api.call("DELETE", ALL)
    api.patiently(lambda: not names())
