"""What follows from the nodes alone: the node list, who counts as Ready, and the members of each group."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property

from exporter.frozen import frozen
from exporter.model import annotations
from exporter.model.codec import encode
from exporter.model.findings import Findings
from exporter.model.go_formats import without_decomposed
from exporter.model.keys import cluster_owner, group_name
from exporter.model.objects import Node
from exporter.model.pools import Pool, Ring
from exporter.model.record import NodeChoice, NodeList
from exporter.model.route import VERSION, Group, Member
from exporter.model.selectors import parse_selector
from exporter.model.settings import Balancer, Settings
from exporter.model.values import canonical_address, is_address
from exporter.sources.backends import CONTROL_PLANE_LABELS, instance_of

_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d([.,]\d+)?(Z|[-+]\d\d:\d\d)", re.ASCII)
_EXCLUDE = "node.kubernetes.io/exclude-from-external-load-balancers"
_OLD_EXCLUDE = "alpha.service-controller.kubernetes.io/exclude-balancer"


class Nodes:
    """Each answer is worked out once. It holds until the nodes or settings change, or a node stops pretending."""

    def __init__(self, settings: Settings, nodes: Sequence[Node], now: datetime) -> None:
        self._settings, self._nodes = settings, nodes
        self.findings = Findings()
        self.pretending = _pretending(nodes, now, self.findings)
        self.listed = _node_list(settings, nodes, self.pretending, self.findings)
        self._eligible = {
            name: {node.name: node for node in nodes if not exclusion(node, balancer)}
            for name, balancer in settings.balancers.items()
        }
        self._readiness: dict[str, Readiness] = {}  # by balancer
        self._groups: dict[tuple[str, str], Group] = {}  # by balancer and name
        self._group_values: dict[tuple[str, str], str] = {}

    def eligible(self, balancer: str) -> Mapping[str, Node]:
        """Those that the balancer may use, by name."""
        return self._eligible[balancer]

    def has_address(self, address: str) -> bool:
        return address in self._addresses

    def in_pod_networks(self, address: str) -> bool:
        return address in self._pod_networks

    def for_catalog(self, service: str) -> Iterator[tuple[str, str]]:
        """The name and address of each listed node that has an instance of the service."""
        names = self._ring.pick(service, self._settings.catalog_max_instances)
        return ((name, self._listed_addresses[name]) for name in names)

    def group(self, balancer: str, selector: str, ready_only: bool) -> Group:
        """Raises ValueError for a bad selector."""
        place = balancer, group_name(selector, ready_only)
        if place not in self._groups:
            matches = parse_selector(selector).matches
            nodes = [node for node in self._eligible[balancer].values() if matches(node.labels)]
            if ready_only:
                nodes = [node for node in nodes if not self.readiness(balancer).objection(node)]
            needs_instances = self._settings.balancers[balancer].support.needs_instances
            members = tuple(_member(node, needs_instances) for node in nodes)
            self._groups[place] = Group(version=VERSION, selector=selector, ready_only=ready_only, nodes=members)
        return self._groups[place]

    def group_value(self, balancer: str, name: str) -> str:
        """What is stored for a group that `group` has given."""
        place = balancer, name
        if place not in self._group_values:
            self._group_values[place] = without_decomposed(encode(self._groups[place]))
        return self._group_values[place]

    @property
    def has_empty_group(self) -> bool:
        return not all(group.nodes for group in self._groups.values())

    def readiness(self, balancer: str) -> "Readiness":
        if balancer not in self._readiness:
            self._readiness[balancer] = _judge(self._eligible[balancer].values(), self.pretending)
        return self._readiness[balancer]

    @cached_property
    def _addresses(self) -> frozenset[str]:
        addresses = (address for node in self._nodes for address in node.addresses)
        return frozenset(map(canonical_address, filter(is_address, addresses)))

    @cached_property
    def _pod_networks(self) -> Pool:
        return Pool(network for node in self._nodes for network in node.pod_networks)

    @cached_property
    def _listed_addresses(self) -> dict[str, str]:
        return {node.name: node.addresses[0] for node in self.listed.nodes if node.addresses}

    @cached_property
    def _ring(self) -> Ring:
        return Ring(list(self._listed_addresses))


def exclusion(node: Node, balancer: Balancer) -> str | None:
    """Why no route of this balancer uses the node."""
    for label in (*(() if balancer.control_plane_nodes else CONTROL_PLANE_LABELS), _OLD_EXCLUDE):
        if label in node.labels:
            return f"labelled {label}"
    if annotations.BOOLEANS.get(node.labels.get(_EXCLUDE, "false"), True):
        return f"labelled {_EXCLUDE}"
    if node.deleting:
        return "being deleted"
    if node.scaling_down:
        return "being removed by the autoscaler"
    if not parse_selector(balancer.node_selector).matches(node.labels):
        return f"does not match the balancer's nodeSelector, {balancer.node_selector}"
    return None if any(map(is_address, node.addresses)) else "has no InternalIP"


def _member(node: Node, needs_instances: bool) -> Member:
    addresses = tuple(filter(is_address, node.addresses))
    return Member(name=node.name, addresses=addresses, **instance_of(node if needs_instances else None))


@frozen
class Readiness:
    """Judges a set of nodes. If over half are not Ready, the control plane is the likelier fault."""

    pretending: dict[str, datetime]
    not_ready: int
    total: int

    @property
    def ignored(self) -> bool:
        return self.not_ready * 2 > self.total

    def objection(self, node: Node) -> str | None:
        if node.name in self.pretending:
            return None
        if node.cordoned:
            return "cordoned"
        return None if node.ready or self.ignored else "not Ready"

    def warn_if_ignored(self, cluster_id: str, findings: Findings) -> None:
        if self.ignored:
            findings.warn(
                cluster_owner(cluster_id),
                f"{self.not_ready} of {self.total} selected nodes are not Ready, so readiness is ignored; "
                "check the control plane",
            )


def _pretending(nodes: Sequence[Node], now: datetime, findings: Findings) -> dict[str, datetime]:
    """Until when each node counts as Ready."""
    until_by_node = {}
    for node in nodes:
        findings.warn(node.owner, *annotations.misspellings(node.annotations))
        if annotations.PRETEND_READY not in node.annotations:
            continue
        until = _parse_time(node.annotations[annotations.PRETEND_READY])
        if until is None:
            findings.warn(
                node.owner,
                f"{annotations.describe(node.annotations, annotations.PRETEND_READY)}, which is ignored; "
                "write an RFC 3339 time such as 2030-01-31T12:00:00Z",
            )
        elif until > now:
            until_by_node[node.name] = until
    return until_by_node


def _judge(nodes: Collection[Node], pretending: dict[str, datetime]) -> Readiness:
    return Readiness(pretending, sum(not node.ready and node.name not in pretending for node in nodes), len(nodes))


def _node_list(
    settings: Settings, nodes: Sequence[Node], pretending: dict[str, datetime], findings: Findings
) -> NodeList:
    selectors = settings.node_selectors or ("",)
    matching = {text: [node for node in nodes if parse_selector(text).matches(node.labels)] for text in selectors}
    # Judged over all selectors together, so that one dead pool falls back to the next instead of being listed.
    selected = {node.name: node for matched in matching.values() for node in matched}
    readiness = _judge(selected.values(), pretending)
    readiness.warn_if_ignored(settings.cluster_id, findings)
    winner, listed = selectors[0], []
    for text in selectors:
        if usable := [node for node in matching[text] if not readiness.objection(node)]:
            winner, listed = text, usable
        if len(usable) > settings.node_min_count:
            break
    if nodes and not selected:
        findings.warn(
            cluster_owner(settings.cluster_id), f"no node matches nodeSelectors {list(selectors)}; check them"
        )
    return NodeList(listed, tuple(_explain(node, winner, readiness) for node in nodes))


def _explain(node: Node, selector: str, readiness: Readiness) -> NodeChoice:
    if not parse_selector(selector).matches(node.labels):
        return NodeChoice(node.name, False, f"does not match the selector in use, {selector}")
    if objection := readiness.objection(node):
        return NodeChoice(node.name, False, objection)
    if not node.addresses:
        return NodeChoice(node.name, False, "has no InternalIP")
    if node.ready and not node.cordoned:
        return NodeChoice(node.name, True, "Ready")
    if until := readiness.pretending.get(node.name):
        return NodeChoice(node.name, True, f"pretends to be Ready until {until.isoformat()}")
    return NodeChoice(node.name, True, "not Ready, like over half of the nodes, so readiness is ignored")


def _parse_time(text: str) -> datetime | None:
    try:
        return datetime.fromisoformat(text) if _RFC_3339.fullmatch(text) else None
    except ValueError:
        return None
