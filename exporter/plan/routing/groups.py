"""Node groups. Membership is stable by default, and the balancer's health checks decide who is alive."""

from functools import cached_property

from exporter.model.annotations import BOOLEANS
from exporter.model.balancer_keys import group_key, group_name
from exporter.model.fields import is_address
from exporter.model.findings import Findings
from exporter.model.objects import Node
from exporter.model.routes import VERSION, Group, Member
from exporter.model.selectors import parse_selector
from exporter.model.settings import Balancer
from exporter.plan.records.nodes import judge
from exporter.plan.routing.context import Context
from exporter.sources.backends import CONTROL_PLANE_LABELS
from exporter.sources.endpoints import instance_of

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

    @cached_property
    def eligible(self) -> dict[str, Node]:
        balancer = self._context.settings.balancers[self._balancer]
        return {node.name: node for node in self._context.snapshot.nodes if not exclusion(node, balancer)}

    def define(self, selector: str, ready_only: bool) -> str:
        """Raises ValueError for a bad selector."""
        name = group_name(selector, ready_only)
        if name not in self._made:
            nodes = [node for node in self.eligible.values() if parse_selector(selector).matches(node.labels)]
            if ready_only:
                context = self._context
                readiness = judge(
                    list(self.eligible.values()), context.pretending, context.settings.cluster_id, self._findings
                )
                nodes = [node for node in nodes if not readiness.objection(node)]
            members = tuple(map(self._member, nodes))
            self._made[name] = Group(version=VERSION, selector=selector, ready_only=ready_only, nodes=members)
        return name

    def get(self, name: str) -> Group | None:
        """A group that only a held route names is kept current from its published definition."""
        if name not in self._made:
            stored = self._context.read(Group, self.key(name))
            try:
                self.define(stored.selector if stored else "", name.startswith("ready"))
            except ValueError:
                return None
        return self._made.get(name)

    def _member(self, node: Node) -> Member:
        named = self._context.settings.balancers[self._balancer].support.needs_instances
        addresses = tuple(filter(is_address, node.addresses))
        return Member(name=node.name, addresses=addresses, **instance_of(node if named else None))

    def key(self, name: str) -> str:
        settings = self._context.settings
        return group_key(settings.kv_prefix, self._balancer, settings.cluster_id, name)
