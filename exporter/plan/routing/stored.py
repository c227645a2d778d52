"""Routes as they are published, by any cluster and any release."""

from dataclasses import dataclass

from exporter.model.balancer_keys import BalancerKey
from exporter.model.fields import ACME_PATH
from exporter.model.routes import Route, Rule, UnreadableDocument, decode, decode_claims, is_too_new
from exporter.sources.registry import SOURCES


@dataclass(frozen=True)
class StoredRoute:
    key: str
    balancer: str
    cluster: str
    owner: str
    route: Route | None  # None: junk, or of a newer version
    outline: Route | None = None  # of a newer version: enough of it for its claims

    @property
    def occupant(self) -> Route | None:
        """What its claims are read from."""
        return self.outline or self.route

    @property
    def namespace(self) -> str:
        return self.occupant.namespace if self.occupant else namespace_of(self.owner)


def read_route(key: str, place: BalancerKey, value: str) -> StoredRoute:
    try:
        route = decode(Route, value)
    except UnreadableDocument:
        route = None
    outline = decode_claims(value) if route is None or is_too_new(value) else None
    return StoredRoute(key, place.balancer, place.cluster, route_owner(place), route, outline)


def route_owner(place: BalancerKey) -> str:
    """A route's key names its object, so it needs no flags to be found. Its kind may be a later release's."""
    kind, _, name = place.name.partition("/")
    if kind == "default":
        return default_backend_owner(place.balancer)
    return f"{next((each for each in SOURCES if each.lower() == kind), kind)}/{name}"


def default_backend_owner(balancer: str) -> str:
    return f"Balancer/{balancer}"


def namespace_of(owner: str) -> str:
    """Empty for an owner that has none."""
    parts = owner.split("/")
    return parts[1] if len(parts) == 3 else ""


def is_challenge(rule: Rule) -> bool:
    return rule.path.startswith(ACME_PATH)


def is_solver(route: Route | None) -> bool:
    """Whether it does nothing but answer ACME challenges, as the Ingresses that cert-manager makes and deletes do."""
    listeners = route.listeners if route else ()
    return bool(listeners) and all(each.rules and all(map(is_challenge, each.rules)) for each in listeners)
