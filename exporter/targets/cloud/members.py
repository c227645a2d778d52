"""The servers of a backend, and how they are checked."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from exporter.model.features import Effect, Objection
from exporter.model.fields import UNASSIGNED
from exporter.model.findings import quoted
from exporter.model.routes import Backend, HealthCheck, Route
from exporter.model.subset import Ring
from exporter.model.targets import BalancerPlan


class CloudServer(NamedTuple):
    address: str
    port: int
    weight: int
    provider_id: str
    label: str  # its node's name, or its address


def servers_of(backend: Backend, plan: BalancerPlan, most_weight: int, family: str | None = None) -> list[CloudServer]:
    """`family` overrides the Service's preference among a node's addresses."""
    found = [CloudServer(e.address, e.port, e.weight, e.provider_id, e.address) for e in backend.endpoints]
    group = plan.groups.get(backend.group or "")
    if group and backend.node_port:
        wants_v6 = (family or backend.family) == "IPv6"
        nodes = {node.name: node for node in group.nodes if node.addresses}
        names = list(nodes)
        if plan.config.max_backends and not backend.all_nodes:
            names = Ring(names).pick(f"{backend.service}:{backend.service_port}", plan.config.max_backends)
        for name in names:
            address = min(nodes[name].addresses, key=lambda each: (":" in each) != wants_v6)
            found.append(CloudServer(address, backend.node_port, 1, nodes[name].provider_id, name))
    # Two nodes can report one address, and a cloud refuses the same server twice.
    distinct = {(each.address, each.port): each for each in reversed(found) if each.port != UNASSIGNED}
    return _scaled(sorted(distinct.values()), most_weight)


def _scaled(servers: Sequence[CloudServer], most: int) -> list[CloudServer]:
    heaviest = max([most, *(each.weight for each in servers)])
    return [each._replace(weight=max(1, round(each.weight * most / heaviest))) for each in servers]


def usable_check(check: HealthCheck, paths: re.Pattern[str]) -> HealthCheck:
    """A TCP check, if the cloud takes no such path."""
    port = None if check.port == UNASSIGNED else check.port
    if check.path and not paths.fullmatch(check.path):
        return check.model_copy(update={"path": None, "host": None, "port": port})
    return check.model_copy(update={"port": port})


def unusable_checks(route: Route, paths: re.Pattern[str], rule: str) -> Iterator[Objection]:
    """`rule` says in words what `paths` match."""
    for backend in route.backends.values():
        if backend.check.path and not paths.fullmatch(backend.check.path):
            problem = f"{backend.service} gets a TCP check in place of {quoted(backend.check.path)}"
            yield Objection(f"{problem}; use a health-check path {rule}", Effect.WARN)


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
