"""Node groups. Membership is stable by default, and the balancer's health checks decide who is alive."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import TypeVar

from exporter.model.annotations import BOOLEANS
from exporter.model.balancer_keys import group_key, group_name
from exporter.model.fields import is_address
from exporter.model.findings import Findings
from exporter.model.go_json import without_decomposed
from exporter.model.keys import cluster_owner
from exporter.model.objects import Node
from exporter.model.published import Entry, json_object, owned
from exporter.model.routes import VERSION, Group, Member, encode
from exporter.model.selectors import parse_selector
from exporter.model.settings import Balancer
from exporter.plan.records.nodes import Readiness, judge
from exporter.plan.routing.context import Context
from exporter.sources.backends import CONTROL_PLANE_LABELS
from exporter.sources.endpoints import instance_of

T = TypeVar("T")
_EXCLUDE = "node.kubernetes.io/exclude-from-external-load-balancers"
_OLD_EXCLUDE = "alpha.service-controller.kubernetes.io/exclude-balancer"


def exclusion(node: Node, balancer: Balancer) -> str | None:
    """Why no route of this balancer uses the node."""
    for label in (*(() if balancer.control_plane_nodes else CONTROL_PLANE_LABELS), _OLD_EXCLUDE):
        if label in node.labels:
            return f"labelled {label}"
    if BOOLEANS.get(node.labels.get(_EXCLUDE, "false"), True):
        return f"labelled {_EXCLUDE}"
    if node.deleting:
        return "being deleted"
    if node.scaling_down:
        return "being removed by the autoscaler"
    if not parse_selector(balancer.node_selector).matches(node.labels):
        return f"does not match the balancer's nodeSelector, {balancer.node_selector}"
    return None if any(map(is_address, node.addresses)) else "has no InternalIP"


class Groups:
    """One balancer's groups, made as routes ask for them."""

    def __init__(self, context: Context, balancer: str, findings: Findings) -> None:
        self._context, self._balancer, self._findings = context, balancer, findings
        self._made: dict[str, Group] = {}
        self.define("", ready_only=False)

    @property
    def eligible(self) -> dict[str, Node]:
        self._context.scope.reads_nodes()
        return self._eligible

    def define(self, selector: str, ready_only: bool) -> str:
        """Raises ValueError for a bad selector."""
        name = group_name(selector, ready_only)
        if name not in self._made:
            self._made[name] = self._once(name, lambda: self._make(selector, ready_only))
        return name

    def get(self, name: str) -> Group | None:
        """A group that no draft has asked for is kept current from its published definition."""
        if name not in self._made:
            stored = self._context.published.entries.get(self.key(name))
            selector = _selector_in(stored.value) if stored else ""
            try:
                self.define(selector, name.startswith("ready"))
            except ValueError:
                return None
        return self._made.get(name)

    def entry(self, name: str) -> Entry | None:
        """What to publish for a group that a route uses."""
        cluster = cluster_owner(self._context.settings.cluster_id)
        group, last = self.get(name), self._context.published.entries.get(self.key(name))
        if group and group.ready_only:
            self._findings.found |= self._readiness[1].found
        # A tenant's selector that has lost its nodes breaks that tenant's route. It must not hold the whole cluster.
        if group and not (last and group.selector and not group.nodes and self._eligible):
            return self._once(f"{name} entry", lambda: owned(without_decomposed(encode(group)), cluster))
        return owned(last.value, cluster, held=True) if last else None

    def key(self, name: str) -> str:
        settings = self._context.settings
        return group_key(settings.kv_prefix, self._balancer, settings.cluster_id, name)

    def _once(self, name: str, make: Callable[[], T]) -> T:
        return self._context.scope.of_nodes((self._balancer, name), make)

    @cached_property
    def _eligible(self) -> dict[str, Node]:
        balancer, snapshot = self._context.settings.balancers[self._balancer], self._context.snapshot
        return self._once("eligible", lambda: {n.name: n for n in snapshot.nodes if not exclusion(n, balancer)})

    @cached_property
    def _readiness(self) -> tuple[Readiness, Findings]:
        def judged() -> tuple[Readiness, Findings]:
            context, findings = self._context, Findings()
            nodes = list(self._eligible.values())
            return judge(nodes, context.pretending, context.settings.cluster_id, findings), findings

        return self._once("readiness", judged)

    def _make(self, selector: str, ready_only: bool) -> Group:
        matches = parse_selector(selector).matches
        nodes = [node for node in self._eligible.values() if matches(node.labels)]
        if ready_only:
            nodes = [node for node in nodes if not self._readiness[0].objection(node)]
        return Group(version=VERSION, selector=selector, ready_only=ready_only, nodes=tuple(map(self._member, nodes)))

    def _member(self, node: Node) -> Member:
        named = self._context.settings.balancers[self._balancer].support.needs_instances
        addresses = tuple(filter(is_address, node.addresses))
        return Member(name=node.name, addresses=addresses, **instance_of(node if named else None))


@lru_cache(maxsize=64)
def _selector_in(value: str) -> str:
    """Cached, since a group of a thousand nodes takes milliseconds to parse."""
    selector = json_object(value).get("selector")
    return selector if isinstance(selector, str) else ""
