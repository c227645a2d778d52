"""The plan: everything that a run declares or reports, its outputs, and the part that each target sees."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from datetime import datetime
from functools import cached_property
from typing import Any, Literal

from exporter.frozen import frozen
from exporter.model.codec import UnreadableDocument, decode
from exporter.model.conditions import GatewayStatus
from exporter.model.findings import Finding
from exporter.model.keys import is_service_key, parse_key
from exporter.model.objects import ConfigMap, KeyPair, WithStatus
from exporter.model.published import Change, Entry, Instance
from exporter.model.record import NodeChoice
from exporter.model.route import BalancerConfig, Group, Route, backends_of, login_backends
from exporter.model.settings import Settings
from exporter.model.targets import BalancerPlan, Review
from exporter.model.values import UNASSIGNED


@frozen
class Verdict:
    """What a guard decided.

    `stop` declares nothing. `stop-up` does the same, but lets a preview through. `hold` applies all but the deletes.
    """

    guard: str
    action: Literal["stop", "stop-up", "hold"]
    reason: str
    keys: tuple[str, ...] = ()
    digest: str | None = None  # None: it cannot be approved
    command: str = ""  # the one that approves it
    approved: bool = False

    def describe(self, most_keys: int | None = None) -> str:
        if self.approved:
            return f"Approved ({self.digest}): {self.reason}"
        opening = {"stop": "Stopped", "stop-up": "`pulumi up` stops", "hold": "Held"}[self.action]
        meanwhile = " That waits until it is approved." if self.action == "hold" else ""
        lines = [f"{opening}: {self.reason}{meanwhile}", *(f"  {key}" for key in self.keys[:most_keys])]
        if most_keys is not None and len(self.keys) > most_keys:
            lines.append(f"  and {len(self.keys) - most_keys} more, which `service-exporter plan` lists")
        if self.digest:
            lines.append(f"If that is intended, approve it with: {self.command}")
        return "\n".join(lines)


@frozen
class ServedRoute:
    balancer: str
    key: str
    owner: str
    route: Route
    held: bool = False


@frozen
class Status:
    """The addresses for an object's `status.loadBalancer`."""

    subject: WithStatus
    addresses: tuple[str, ...]
    after_key: str | None  # the route to publish first
    balancer: str = ""  # whose target allocates the address, if `addresses` is CLOUD_ADDRESS


@frozen
class WriteBack:
    """The keys to patch into a ConfigMap."""

    subject: ConfigMap
    data: Mapping[str, str]
    after_key: str | None
    balancer: str = ""  # whose target allocates the address, if a value is CLOUD_ADDRESS


@frozen
class Takeover:
    """What becomes of the keys that kube-service-exporter wrote."""

    identical: tuple[str, ...] = ()
    different: Mapping[str, str] = field(default_factory=dict)  # why, by key


@frozen
class Plan:
    settings: Settings
    entries: Mapping[str, Entry]  # every key to declare, sorted
    changes: tuple[Change, ...]
    findings: tuple[Finding, ...]
    verdicts: tuple[Verdict, ...]
    instances: Mapping[str, Instance]
    instance_changes: tuple[Change, ...]
    routes: tuple[ServedRoute, ...]
    statuses: tuple[Status, ...]
    write_backs: tuple[WriteBack, ...]
    nodes: tuple[NodeChoice, ...]
    takeover: Takeover
    leftovers: tuple[str, ...]  # not written by us, and claimed by nothing
    orphans: tuple[str, ...]  # the keys and instances to delete that the state does not have
    withheld: tuple[Change, ...]  # what a hold keeps from happening
    expires: datetime | None  # when the same cluster would give another plan
    reviews: Mapping[str, Review] = field(default_factory=dict)  # by balancer
    losses: frozenset[int] = frozenset()  # the flags of the objects that its deletions are a loss to
    # By fingerprint, for the targets that take certificates themselves. No report may print them.
    key_pairs: Mapping[str, KeyPair] = field(default_factory=dict, repr=False)
    gateway_statuses: tuple[GatewayStatus, ...] = ()

    @cached_property
    def values(self) -> dict[str, str]:
        return {key: entry.value for key, entry in self.entries.items()}

    @cached_property
    def changes_by_key(self) -> dict[str, Change]:
        return {change.key: change for change in self.changes}

    @cached_property
    def finding_texts(self) -> frozenset[tuple[str, str]]:
        return frozenset((finding.object, finding.message) for finding in self.findings)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def may_make_approved_deletions(self) -> bool:
        """Whether its deletions are approved, and wait for no key that replaces them."""
        is_approved = any(verdict.approved and verdict.action == "hold" for verdict in self.verdicts)
        return is_approved and not any(change.action == "create" for change in self.changes)

    def blocked_by(self, *actions: str) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.action in actions and not verdict.approved]


# By balancer and `Route.object`: what stands for the address that a cloud allocates. A route without one is left out.
Allocations = Mapping[tuple[str, str], Any]


def stack_outputs(plan: Plan, datacenter: str, allocated: Allocations | None = None) -> dict[str, Any]:
    settings = plan.settings
    records = [e for key, e in plan.entries.items() if is_service_key(settings.kv_prefix, settings.cluster_id, key)]
    outputs: dict[str, Any] = {
        "clusterId": settings.cluster_id,
        "kvPrefix": settings.kv_prefix,
        "datacenter": datacenter,
        "keys": len(plan.entries),
        "services": len({entry.flags for entry in records}),
        "nodes": sum(choice.listed for choice in plan.nodes),
        "objectsWithErrors": sorted({finding.object for finding in plan.errors}),
    }
    if settings.catalog:
        outputs["catalogInstances"] = len(plan.instances)
    if settings.balancers:
        outputs["routes"] = len(plan.routes)
        outputs["addresses"] = own_addresses(plan, allocated)
        outputs["hosts"] = _served_hosts(plan, allocated)
        outputs["firewall"] = {name: _openings(name, plan.routes) for name in settings.balancers}
    return outputs


def own_addresses(plan: Plan, allocated: Allocations | None = None) -> dict[str, list[Any]]:
    """By owner: the addresses that an object has to itself."""
    by_owner = {
        served.owner: [known for lease in served.route.leases for known in _known(lease, served, plan, allocated)]
        for served in plan.routes
    }
    return {owner: addresses for owner, addresses in by_owner.items() if addresses}


def _served_hosts(plan: Plan, allocated: Allocations | None = None) -> dict[str, list[Any]]:
    """The addresses at which each host is served."""
    by_host: dict[str, dict[Any, None]] = {}
    for served in plan.routes:
        for listener in served.route.listeners:
            addresses = _known(
                listener.address or plan.settings.balancers[served.balancer].address, served, plan, allocated
            )
            for rule in listener.rules if addresses else ():
                host = rule.host or (listener.gateway and listener.gateway.hostname)
                if host and rule.canary is None:
                    by_host.setdefault(host, {}).update(dict.fromkeys(addresses))
    return {
        host: sorted(by_host[host], key=lambda address: address if isinstance(address, str) else "")
        for host in sorted(by_host)
    }


def _known(address: str, served: ServedRoute, plan: Plan, allocated: Allocations | None) -> list[Any]:
    if not plan.settings.balancers[served.balancer].support.allocates_addresses:
        return [address]
    given = (allocated or {}).get((served.balancer, served.route.object))
    return [] if given is None else [given]


def _openings(balancer: str, routes: Sequence[ServedRoute]) -> dict[str, list[int]]:
    """The ports that a balancer dials: on nodes for traffic, on nodes for checks alone, and on pods."""
    names = ("nodePorts", "healthPorts", "podPorts", "udpNodePorts", "udpPodPorts")
    ports: dict[str, set[int | None]] = {name: set() for name in names}
    for route in (served.route for served in routes if served.balancer == balancer):
        for listener in route.listeners:
            on_nodes, on_pods = (
                ("udpNodePorts", "udpPodPorts") if listener.protocol == "udp" else ("nodePorts", "podPorts")
            )
            # A check with a port of its own is TCP, even behind a UDP listener.
            for backend in (route.backends[name] for name in backends_of([listener]) | login_backends(route.filters)):
                if backend.pods:
                    ports[on_pods].update(endpoint.port for endpoint in backend.endpoints)
                    ports["podPorts"].add(backend.check.port)
                elif backend.node_port:
                    ports[on_nodes].add(backend.node_port)
                    ports["healthPorts"].add(backend.check.port)
    ports["healthPorts"] -= ports["nodePorts"]
    return {name: sorted(port for port in ports[name] if port and port != UNASSIGNED) for name in names}


def balancer_plans(plan: Plan, consul: Callable[[], Any]) -> Iterator[BalancerPlan]:
    """Keys that a guard keeps count too, or a held route would lose its listeners."""
    settings = plan.settings
    planned = {served.key: served for served in plan.routes}
    configs: dict[str, BalancerConfig] = {}
    routes: dict[str, list[Route]] = {name: [] for name in settings.balancers}
    groups: dict[str, dict[str, Group]] = {name: {} for name in settings.balancers}
    for key, entry in plan.entries.items() if settings.balancers else ():
        if served := planned.get(key):
            routes[served.balancer].append(served.route)
        elif (place := parse_key(settings.kv_prefix, key)) and place.balancer in settings.balancers:
            with suppress(UnreadableDocument):
                if place.part == "config":
                    configs[place.balancer] = decode(BalancerConfig, entry.value)
                elif place.part == "groups":
                    groups[place.balancer][place.name] = decode(Group, entry.value)
                elif (route := decode(Route, entry.value)).listeners:
                    routes[place.balancer].append(route)
    for name in settings.balancers:
        yield BalancerPlan(name, settings, configs[name], tuple(routes[name]), groups[name], consul, plan.key_pairs)
