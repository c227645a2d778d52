"""The pools and monitors of an AS3 application."""

import re
from typing import Any

from exporter.model.routes import Backend
from exporter.targets.cloud.assembly import Assembly
from exporter.targets.cloud.cloud_sites import Branch
from exporter.targets.cloud.members import servers_of, usable_check

CHECK_PATHS = re.compile(r"[-A-Za-z0-9._~%+,=:@/?&]+")
_MOST_RATIO = 100
_LONGEST_INTERVAL = 299  # the timeout, which spans three checks, is 900 at most
_LONGEST_NAME = 80  # with the tenant's and the application's, a path has 195 characters at most


class Application:
    """The items of the one application, by name."""

    def __init__(self, assembly: Assembly) -> None:
        self.assembly = assembly
        self.items: dict[str, dict[str, Any]] = {}

    def add(self, kind: str, name: str, item: dict[str, Any]) -> dict[str, str]:
        """Returns a pointer to it."""
        key = self._key(kind, name)
        self.items[key] = {"class": kind} | item
        return {"use": key}

    def pool_of(self, branch: Branch, udp: bool = False) -> dict[str, str]:
        name, backend = branch.name + ("/udp" if udp else ""), branch.backend
        if (key := self._key("Pool", name)) in self.items:
            return {"use": key}
        by_size: dict[tuple[int, int], list[str]] = {}
        for server in servers_of(backend, self.assembly.plan, _MOST_RATIO):
            by_size.setdefault((server.port, server.weight), []).append(server.address)
        members = [
            # Another balancer's tenant may have the same nodes, and the device keeps each address once.
            {"servicePort": port, "ratio": weight, "shareNodes": True, "serverAddresses": addresses}
            for (port, weight), addresses in sorted(by_size.items())
        ]
        monitor = "icmp" if udp and not backend.check.port else self.add("Monitor", name, _monitor(backend))
        return self.add("Pool", name, {"loadBalancingMode": "ratio-member", "monitors": [monitor], "members": members})

    def _key(self, kind: str, name: str) -> str:
        return self.assembly.cloud_name(f"{name}/{kind}", _LONGEST_NAME)


def _monitor(backend: Backend) -> dict[str, Any]:
    check = usable_check(backend.check, CHECK_PATHS)
    interval = min(check.interval or 5, _LONGEST_INTERVAL)
    common = {"interval": interval, "timeout": 3 * interval + 1, "targetPort": check.port or 0}
    if not check.path:
        return common | {"monitorType": "tcp", "send": "", "receive": ""}
    # A bracket would be Tcl to the device.
    host = check.host if check.host and "[" not in check.host else None
    request = f"HTTP/1.1\r\nHost: {host}\r\nConnection: close" if host else "HTTP/1.0"
    return common | {
        "monitorType": "http",
        "send": f"GET {check.path} {request}\r\n\r\n",
        "receive": "^HTTP/1.[01] [23]",
    }
