"""What is left of a route that is no longer asked for, once live objects have taken over from it."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property

from exporter.model.claims import listener_claims, rule_claims
from exporter.model.objects import WithStatus
from exporter.model.routes import Route
from exporter.plan.contest import ForeignOwner, Ledger
from exporter.plan.result import ServedRoute
from exporter.plan.routing.context import Context
from exporter.plan.routing.stored import StoredRoute, is_challenge, is_solver

_Host = tuple[str, str, str | None]  # a balancer, a namespace, and a host on the listeners that are shared


class Succession:
    """An object that is gone is no incumbent against a live one of its own namespace, nor against a live status."""

    def __init__(
        self, context: Context, served: Sequence[ServedRoute], allocated: Collection[str], going: Sequence[StoredRoute]
    ) -> None:
        """`served` was planned as if `going` had gone. A route in `allocated` has its address only by chance."""
        self._context, self._going = context, going
        self._served = [each for each in served if not each.held and each.owner not in allocated]

    def is_loss(self, stored: StoredRoute) -> bool:
        """False for a finished ACME solver, and for a route whose hosts and ports its namespace still serves."""
        if stored.occupant is None or stored.balancer not in self._context.configs:
            return True
        if is_solver(stored.occupant):
            return False
        left = self._without(stored, stored.occupant, [self._by_namespace.get(stored.namespace, Ledger())])
        if left is None:
            return False
        if any(each.address or each.protocol in ("tcp", "udp") for each in left.listeners):
            return True
        # Its paths may have changed with its name. One new route on a host stands in for one that goes.
        hosts = _hosts(stored.balancer, left)
        return not all(self._hosts_gained[host] >= self._hosts_going[host] > 0 for host in hosts)

    def remainder(self, stored: StoredRoute, route: Route) -> Route | None:
        """What a guard can keep of it."""
        if stored.balancer not in self._context.configs:
            return route
        heirs = (each.get(stored.namespace, Ledger()) for each in (self._by_namespace, self._in_other_clusters))
        return self._without(stored, route, [*heirs, self._by_status])

    @cached_property
    def _by_namespace(self) -> dict[str, Ledger]:
        found: dict[str, Ledger] = {}
        wanted = {stored.namespace for stored in self._going}
        for each in (each for each in self._served if each.route.namespace in wanted):
            ledger = found.setdefault(each.route.namespace, Ledger())
            for claim in self._context.claims_of(each.balancer, each.route):
                ledger.grant(each.owner, claim)
        return found

    @cached_property
    def _in_other_clusters(self) -> dict[str, Ledger]:
        """By namespace. Agents may prefer a kept route to its heir in another cluster, although it leads nowhere."""
        found: dict[str, Ledger] = {}
        wanted = {stored.namespace for stored in self._going}
        for each in (each for each in self._context.foreign_routes if each.namespace in wanted):
            ledger = found.setdefault(each.namespace, Ledger())
            for claim in self._context.stored_claims(each):
                ledger.grant(ForeignOwner(each.owner, each.cluster), claim)
        return found

    @cached_property
    def _by_status(self) -> Ledger:
        """The claims of routes whose status shows that they were served after what Consul now holds."""
        context, found = self._context, Ledger()
        for each in self._served:
            target = context.objects.get(each.owner)
            if not (isinstance(target, WithStatus) and target.status.ours and target.status.addresses):
                continue
            is_new = each.owner not in context.own_routes
            if set(each.route.leases) <= set(target.status.addresses) if each.route.leases else is_new:
                for claim in context.claims_of(each.balancer, each.route):
                    found.grant(each.owner, claim)
        return found

    @cached_property
    def _hosts_going(self) -> Counter[_Host]:
        return Counter(host for each in self._going if each.occupant for host in _hosts(each.balancer, each.occupant))

    @cached_property
    def _hosts_gained(self) -> Counter[_Host]:
        new = (each for each in self._served if each.key not in self._context.published.entries)
        return Counter(host for each in new for host in _hosts(each.balancer, each.route))

    def _without(self, stored: StoredRoute, route: Route, takers: Sequence[Ledger]) -> Route | None:
        context = self._context
        if stored.balancer in context.allocating and route.leases:
            claims = context.claims_of(stored.balancer, route)
            return None if any(each.clash(stored.owner, claim) for each in takers for claim in claims) else route
        where, listeners = (stored.cluster, context.claim_configs[stored.balancer]), []
        for listener in route.listeners:
            needs = listener_claims(route, listener, *where)
            rules = tuple(
                rule
                for rule in listener.rules
                for claims in [(*needs, *rule_claims(route, listener, rule, *where))]
                if not any(each.clash(stored.owner, claim) for each in takers for claim in claims)
            )
            if rules:
                listeners.append(listener.model_copy(update={"rules": rules}))
        used = {rule.backend for listener in listeners for rule in listener.rules}
        backends = {name: backend for name, backend in route.backends.items() if name in used}
        return route.model_copy(update={"listeners": tuple(listeners), "backends": backends}) if listeners else None


def _hosts(balancer: str, route: Route) -> set[_Host]:
    rules = (rule for each in route.listeners if not each.address for rule in each.rules)
    return {(balancer, route.namespace, rule.host) for rule in rules if not is_challenge(rule)}
