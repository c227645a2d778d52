"""Which namespace a request reaches, among the rules of the listeners that namespaces share."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from exporter.model.claims import Slot
from exporter.model.fields import normal_path
from exporter.model.routes import BalancerConfig, Route
from exporter.plan.contest import Holder
from exporter.plan.routing.stored import is_challenge

Site = tuple[str, int | None, str | None]  # an address, a port as in a Slot, and a host


class HostRule(NamedTuple):
    slot: Slot
    namespace: str
    holder: Holder
    is_challenge: bool  # an ACME challenge, which is answered beside the host's rules and makes it nobody's

    @property
    def site(self) -> Site:
        return self.slot.address, self.slot.port, self.slot.host


def host_rules(route: Route, holder: Holder, config: BalancerConfig) -> list[HostRule]:
    """Canaries and the balancer's default backend take nothing from another namespace, and are left out."""
    found = (
        HostRule(
            Slot(rule.match, config.address, listener.port, rule.host, normal_path(rule.path)),
            route.namespace,
            holder,
            is_challenge(rule),
        )
        for listener in route.listeners
        if listener.protocol in ("http", "https") and not listener.address
        for rule in listener.rules
        if rule.canary is None and rule.match != "fallback"
    )
    return list(dict.fromkeys(found))


def broader(site: Site) -> Site | None:
    """The site that has the requests for this one while it has no rules: a host's wildcard, or a wildcard's no host."""
    address, port, host = site
    if host is None:
        return None
    return address, port, None if host.startswith("*.") else f"*.{host.partition('.')[2]}"


class HostTable:
    def __init__(self, rules: Iterable[HostRule] = ()) -> None:
        self._rules: dict[Slot, HostRule] = {}
        self._tenants: dict[Site, dict[str, HostRule]] = {}  # each namespace's first rule
        for rule in rules:
            self.add(rule)

    def add(self, rule: HostRule) -> None:
        self._rules.setdefault(rule.slot, rule)
        if not rule.is_challenge:
            self._tenants.setdefault(rule.site, {}).setdefault(rule.namespace, rule)

    def is_on(self, site: Site, namespace: str | None = None) -> bool:
        return site in self._tenants and (namespace is None or namespace in self._tenants[site])

    def neighbour(self, site: Site | None, namespace: str) -> HostRule | None:
        """A rule that another namespace has on the site."""
        tenants = self._tenants.get(site, {}) if site else {}
        return next((rule for other, rule in tenants.items() if other != namespace), None)

    def serving(self, slot: Slot) -> HostRule | None:
        """The rule that gets the requests which a rule at `slot` would."""
        site: Site | None = (slot.address, slot.port, slot.host)
        while site and site not in self._tenants and slot not in self._rules:
            site = broader(site)
        candidates = _matching(slot._replace(host=site[2])) if site else ()
        return next(filter(None, map(self._rules.get, candidates)), None)


def _matching(slot: Slot) -> Iterator[Slot]:
    """The best match first."""
    if slot.kind == "exact":
        yield slot
    path = slot.path.rstrip("/")
    while path:
        yield slot._replace(kind="prefix", path=path)
        path = path.rpartition("/")[0]
    yield slot._replace(kind="prefix", path="/")
    yield slot._replace(kind="default", path="/")
