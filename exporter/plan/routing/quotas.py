"""The limits on what one namespace has on a balancer. One that is over a limit keeps what it has, and cannot grow."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from exporter.model.findings import Broken
from exporter.model.routes import Route
from exporter.model.targets import CLOUD_ADDRESS
from exporter.plan.routing.context import Context
from exporter.plan.scope import Tenant
from exporter.sources.draft import Draft


class OverLimit(Broken):
    """It would take its namespace past a limit."""


@dataclass
class Usage:
    addresses: set[str] = field(default_factory=set)
    ports: int = 0
    rules: int = 0

    def add(self, other: "Usage") -> None:
        self.addresses |= other.addresses
        self.ports += other.ports
        self.rules += other.rules


def usage_of(route: Route) -> Usage:
    """A port counts once for both IP versions, and a rule once for HTTP and HTTPS."""
    usage, ports, rules = Usage(), set[object](), set[object]()
    for listener in route.listeners:
        if listener.address:
            usage.addresses.add(route.object if listener.address == CLOUD_ADDRESS else listener.address)
        if listener.port:
            ports.add((listener.protocol == "udp", listener.port))
        if listener.protocol in ("http", "https") and not listener.address:
            rules.update((listener.port, rule.host, rule.path, rule.match) for rule in listener.rules)
    usage.ports, usage.rules = len(ports), len(rules)
    return usage


class Quotas:
    """Grants growth in the order that it is asked for."""

    def __init__(self, context: Context, winners: Sequence[Draft], keeping: Collection[str]) -> None:
        """`keeping` are the keys of published routes that stay as they are."""
        self._context = context
        self._published: dict[Tenant, Usage] = {}
        self._used: dict[Tenant, Usage] = {}
        self._counted: dict[str, Usage] = {}  # by owner: what it has and asks for again
        asking = {draft.owner: draft for draft in winners}
        for stored in (each for routes in context.own_routes.values() for each in routes):
            if not stored.occupant:
                continue
            tenant, had = (stored.balancer, stored.namespace), usage_of(stored.occupant)
            _total(self._published, tenant).add(had)
            if stored.key in keeping:
                _total(self._used, tenant).add(usage_of(context.kept.get(stored.key, stored.occupant)))
            elif (draft := asking.get(stored.owner)) and draft.balancer == stored.balancer:
                asked = usage_of(draft.route)
                again = Usage(had.addresses, min(had.ports, asked.ports), min(had.rules, asked.rules))
                self._counted[stored.owner] = again
                _total(self._used, tenant).add(again)

    def take(self, owner: str, balancer: str, route: Route) -> None:
        """Raises OverLimit, and then takes nothing."""
        tenant, rest = (balancer, route.namespace), self._context.scope.rest
        asked, counted, used = usage_of(route), self._counted.get(owner) or Usage(), _total(self._used, tenant)
        published, settings = _total(self._published, tenant), self._context.settings.balancers[balancer]
        new_addresses = min(len(asked.addresses - used.addresses), len(asked.addresses) - len(counted.addresses))
        growth = Usage(asked.addresses, asked.ports - counted.ports, asked.rules - counted.rules)
        for what, more, now, before, at_rest in (
            ("addresses", new_addresses, len(used.addresses), len(published.addresses), rest.addresses.get(tenant)),
            ("ports", growth.ports, used.ports, published.ports, rest.ports[tenant]),
            ("rules", growth.rules, used.rules, published.rules, rest.rules[tenant]),
        ):
            if more <= 0 or now + more <= before or route.kind == "Default":
                continue
            limit = getattr(settings.limits_of(route.namespace), what)
            if now + more + (at_rest if isinstance(at_rest, int) else len(at_rest or ())) > limit:
                own = settings.namespace_limits.get(route.namespace)
                setting = f"namespaceLimits.{route.namespace}" if own and what in own.model_fields_set else "limits"
                raise OverLimit(
                    f"it would take the namespace {route.namespace} past its limit of {limit} {what} on balancer "
                    f"{balancer}; use fewer, or have an operator raise balancers.{balancer}.{setting}.{what}"
                )
        used.addresses -= counted.addresses - asked.addresses
        used.add(growth)


def _total(totals: dict[Tenant, Usage], tenant: Tenant) -> Usage:
    return totals.get(tenant) or totals.setdefault(tenant, Usage())
