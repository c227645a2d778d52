"""Which objects and routes must be planned together. Two are tied if they have claims that clash.

Besides the claims of contests, there are claims here for whatever else one object's plan can take from another's.
"""

from collections.abc import Iterator

from exporter.model.claims import Claim
from exporter.model.fields import canonical_address, is_address
from exporter.model.pools import Pool
from exporter.model.routes import Route
from exporter.model.targets import CLOUD_ADDRESS
from exporter.plan.planner import Decided
from exporter.plan.routing.context import Context
from exporter.plan.routing.hosts import broader
from exporter.plan.routing.leases import with_addresses
from exporter.plan.routing.stored import StoredRoute
from exporter.sources.registry import SOURCES
from exporter.sources.route_certificates import takes_certificates


def unit_of(stored: StoredRoute, context: Context) -> str:
    """What comes to rest, and is woken, as one: an object with all its keys, or one route of another cluster."""
    return stored.owner if stored.cluster == context.settings.cluster_id else stored.key


def ties_of(decided: Decided) -> dict[str, set[Claim]]:
    """By unit, for all that was planned."""
    found: dict[str, set[Claim]] = {}
    for unit, claim in (*_of_records(decided), *_of_routes(decided), *_of_shown_addresses(decided)):
        found.setdefault(unit, set()).add(claim)
    return found


def wider_hosts(decided: Decided) -> Iterator[tuple[Claim, Claim]]:
    """For each host that `hostSharing` judges: a claim on its wildcard, and one that clashes with all on the host."""
    for draft in decided.balancing.drafted.drafts:
        if decided.context.settings.balancers[draft.balancer].host_sharing == "namespace":
            for host in _hosts(draft.route):
                if site := broader(("", None, host)):
                    yield Claim(("host", site[2]), draft.route.namespace), Claim(("host", host), None)


def _of_records(decided: Decided) -> Iterator[tuple[str, Claim]]:
    exports = decided.exports
    for owner, keys in exports.asked.items():
        yield from ((owner, Claim(key, owner)) for key in keys)
    yield from ((owner, Claim(key, owner)) for key, owner in exports.owners.items())
    if decided.context.settings.catalog:
        names = [(record.service.owner, record.id) for record in exports.records]
        names += [(each.owner, each.name) for each in decided.context.published.instances.values()]
        yield from ((owner, Claim(("catalog", name.lower()), owner)) for owner, name in names)


def _of_routes(decided: Decided) -> Iterator[tuple[str, Claim]]:
    context = decided.context
    # Certificates and `hostSharing` both depend on which namespaces are on a host.
    by_host = any(
        each.host_sharing == "namespace" or takes_certificates(each) for each in context.settings.balancers.values()
    )

    def beside_claims(route: Route, unit: str) -> list[Claim]:
        claims = [Claim(("lease", each), unit) for each in route.leases if each != CLOUD_ADDRESS]
        return claims + [Claim(("host", host), route.namespace) for host in (_hosts(route) if by_host else ())]

    leased: dict[str, list[str]] = {}
    for stored in context.stored_routes:
        if route := stored.occupant:
            unit = unit_of(stored, context)
            leased.setdefault(unit, []).extend(route.leases)
            yield from ((unit, claim) for claim in (*context.stored_claims(stored), *beside_claims(route, unit)))
    for draft in decided.balancing.drafted.drafts:
        route, owner = draft.route, draft.owner
        if wish := draft.wish:
            addresses = {wish.requested, wish.also_requested, *leased.get(owner, ())} - {""}
            route = with_addresses(route, addresses, Pool(context.configs[draft.balancer].shared_pool))
            if wish.sharing_key:
                yield owner, Claim(("sharing", draft.balancer, route.namespace, wish.sharing_key), owner)
        yield from (
            (owner, claim) for claim in (*context.claims_of(draft.balancer, route), *beside_claims(route, owner))
        )


def _of_shown_addresses(decided: Decided) -> Iterator[tuple[str, Claim]]:
    for target, choice in decided.balancing.drafted.claimed:
        shown = SOURCES[target.kind].shown_lease(target, choice) if choice.balancer else None
        for address in filter(is_address, shown.addresses if shown else ()):
            yield target.owner, Claim(("lease", canonical_address(address)), target.owner)


def _hosts(route: Route) -> set[str | None]:
    shared = (each for each in route.listeners if each.protocol in ("http", "https"))
    return {rule.host for each in shared for rule in each.rules if rule.host or not each.address}
