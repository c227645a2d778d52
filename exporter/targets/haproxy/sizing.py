"""How large a balancer's HAProxy will be, worked out from one cluster's routes without rendering them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from exporter.model.routes import Backend, BalancerConfig, Group, Route
from exporter.targets.haproxy.servers import limit_within_budget

# The resident memory of an idle HAProxy, for each thing in its files. docs/performance.md has measured totals.
_BASE_BYTES = 40 << 20
_SERVER_BYTES = 6_000
_BACKEND_BYTES = 14_000
_FRONTEND_BYTES = 12_000
_CERTIFICATE_BYTES = 40_000
_ENTRY_BYTES = 1_000


@dataclass(frozen=True)
class BalancerSize:
    rules: int
    backends: int
    servers: int
    local_servers: int  # those of backends with the Local policy, which cannot do with a choice of nodes
    node_limit: int | None  # the most nodes that a backend gets without `maxBackends`, if it is fewer than all
    memory_bytes: int


def estimate_size(routes: Iterable[Route], groups: Mapping[str, Group], config: BalancerConfig) -> BalancerSize:
    rules = frontends = certificates = ranges = 0
    backends: dict[object, Backend] = {}
    for route in routes:
        rules += sum(len(listener.rules) for listener in route.listeners)
        frontends += sum(listener.port is not None for listener in route.listeners)
        certificates += len(route.certificates)
        ranges += len(route.source_ranges) + len(route.denied_ranges)
        backends.update(_backends(route))

    free: Counter[int] = Counter()
    fixed = local = 0
    for backend in backends.values():
        nodes = len(groups[backend.group].nodes) if backend.group and backend.group in groups else 0
        if not backend.group:
            fixed += len(backend.endpoints)
        elif backend.all_nodes:
            local += nodes
        elif config.max_backends:
            fixed += min(nodes, config.max_backends)
        else:
            free[nodes] += 1
    limit = limit_within_budget(free)
    servers = fixed + local + sum(min(nodes, limit or nodes) * count for nodes, count in free.items())
    memory = _BASE_BYTES + servers * _SERVER_BYTES + len(backends) * _BACKEND_BYTES + frontends * _FRONTEND_BYTES
    memory += certificates * _CERTIFICATE_BYTES + (rules + ranges) * _ENTRY_BYTES
    return BalancerSize(rules, len(backends), servers, local, limit, memory)


def _backends(route: Route) -> Iterator[tuple[object, Backend]]:
    """Each with a key that is equal where HAProxy's backend is likely to be shared."""
    shared = route.kind == "Ingress" and not route.attributes
    user = (route.namespace, hash((route.source_ranges, route.denied_ranges))) if shared else route.object
    for name, backend in route.backends.items():
        yield (user, name, backend.read_timeout, backend.connect_timeout, backend.cookie), backend
